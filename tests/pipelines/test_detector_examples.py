import collections

from jaxsyn.evaluation.labeled_datasets import LabeledExample
from jaxsyn.grounding.verdicts import Claim
from jaxsyn.pipelines import detector_examples
from jaxsyn.training.encoder_finetuning import LabeledPair


def test_only_an_assertion_that_overlaps_a_marked_range_is_unsupported():
    claim = Claim("Mara built a bridge in spring.", "A bridge was built. It was painted red.")
    example = LabeledExample("rows", claim, True, "row 1", hallucinated_ranges=((35, 38),))
    [labeled_pairs] = detector_examples.label_pairs(None, detector_examples.prepare_examples([example]), None).values()
    assert [(hypothesis, label) for (_, hypothesis), label in labeled_pairs] == [
        ("A bridge was built.", True),
        ("It was painted red.", False),
    ]


def test_folds_partition_the_documents():
    examples = [
        LabeledExample("rows", Claim(f"Document {row_index % 11}.", "A fact."), row_index % 3 == 0, "row")
        for row_index in range(40)
    ]
    folds = detector_examples.split_into_folds(detector_examples.prepare_examples(examples), 3, seed=0)
    assert sum(map(len, folds)) == len(examples)
    assert sorted(len({example.claim.context for example, _ in fold}) for fold in folds) == [3, 4, 4]


def test_each_epoch_has_all_unsupported_pairs_and_new_supported_pairs():
    labeled_pairs = [LabeledPair(("premise", str(pair_index)), pair_index >= 4) for pair_index in range(100)]
    pair_counts = collections.Counter(detector_examples.sample_epochs({"rows": labeled_pairs}, 2, seed=0))
    assert [pair_counts[labeled_pair] for labeled_pair in labeled_pairs[:4]] == [2] * 4
    assert [count for labeled_pair, count in pair_counts.items() if labeled_pair.is_supported] == [1] * 20
