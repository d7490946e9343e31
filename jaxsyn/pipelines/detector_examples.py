"""The training data of the detector: labeled responses, their folds, and labeled premise-hypothesis pairs."""

import collections
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxsyn import progress
from jaxsyn.evaluation.labeled_datasets import LabeledExample
from jaxsyn.grounding.judges.detector import features
from jaxsyn.grounding.judges.detector.features import PreparedAssertion
from jaxsyn.grounding.judges.nli_classifier import NliClassifier
from jaxsyn.grounding.response_metrics import JUDGE_BATCH_SIZE
from jaxsyn.training.encoder_finetuning import LabeledPair

_MAX_SUPPORTED_RATIO = 2.5  # the number of supported pairs in an epoch, per unsupported pair of the same dataset


class PreparedExample(NamedTuple):
    """A labeled response, and those of its assertions that the encoder checks."""

    example: LabeledExample
    assertions: list[PreparedAssertion]


def prepare_examples(examples: Sequence[LabeledExample]) -> list[PreparedExample]:
    """Returns `examples` with their assertions."""
    return list(map(PreparedExample, examples, features.prepare_assertions([example.claim for example in examples])))


def count_minority_documents(prepared_examples: Sequence[PreparedExample]) -> tuple[int, bool]:
    """Returns the minimum over classes of the number of documents with an assertion to check, and that class."""
    labeled_contexts = {
        (example.is_hallucinated, example.claim.context) for example, assertions in prepared_examples if assertions
    }
    document_counts = collections.Counter(label for label, _ in labeled_contexts)
    return min((document_counts[label], label) for label in (False, True))


def split_into_folds(
    prepared_examples: Sequence[PreparedExample], fold_count: int, seed: int
) -> list[list[PreparedExample]]:
    """Returns folds that are stratified by dataset and class. The responses to one document share a fold."""
    examples_by_context = collections.defaultdict(list)
    for prepared in prepared_examples:
        examples_by_context[prepared.example.claim.context].append(prepared)
    document_groups = list(examples_by_context.values())
    random.Random(seed).shuffle(document_groups)
    document_groups.sort(
        key=lambda group: sorted({(example.dataset_name, example.is_hallucinated) for example, _ in group})
    )
    return [
        [prepared for group in document_groups[fold_index::fold_count] for prepared in group]
        for fold_index in range(fold_count)
    ]


def compute_feature_matrices(
    classifier: NliClassifier, prepared_examples: Sequence[PreparedExample]
) -> list[np.ndarray]:
    """Returns the features of each example, with shape (assertion_count, feature_count)."""
    feature_matrices = []
    with progress.create_progress_bar(len(prepared_examples), "response", description="encoding") as progress_bar:
        for start_index in range(0, len(prepared_examples), JUDGE_BATCH_SIZE):
            batch = prepared_examples[start_index : start_index + JUDGE_BATCH_SIZE]
            feature_matrices += features.compute_features([prepared.assertions for prepared in batch], classifier)
            progress_bar.update(len(batch))
    return feature_matrices


def label_pairs(
    classifier: NliClassifier, prepared_examples: Sequence[PreparedExample], head_weights: np.ndarray
) -> dict[str, list[LabeledPair]]:
    """Returns the distinct labeled pairs of each dataset.

    An assertion is unsupported if it overlaps a hallucinated range. A hallucinated response without ranges contributes
    only the assertion with the highest logit under `head_weights`.
    """
    pairs_by_dataset = collections.defaultdict(list)
    unlocated_examples = []
    for prepared in prepared_examples:
        example = prepared.example
        if example.is_hallucinated and not example.hallucinated_ranges:
            unlocated_examples += [prepared] if prepared.assertions else []
            continue
        for assertion in prepared.assertions:
            span = assertion.span
            is_supported = not any(start < span.end and span.start < end for start, end in example.hallucinated_ranges)
            pairs_by_dataset[example.dataset_name].append(LabeledPair(features.get_pair(assertion), is_supported))
    feature_matrices = compute_feature_matrices(classifier, unlocated_examples)
    for (example, assertions), feature_matrix in zip(unlocated_examples, feature_matrices, strict=True):
        top_pair = features.get_pair(assertions[np.argmax(feature_matrix @ head_weights)])
        pairs_by_dataset[example.dataset_name].append(LabeledPair(top_pair, is_supported=False))
    return {dataset_name: list(dict.fromkeys(pairs)) for dataset_name, pairs in pairs_by_dataset.items()}


def sample_epochs(pairs_by_dataset: dict[str, list[LabeledPair]], epoch_count: int, seed: int) -> list[LabeledPair]:
    """Returns shuffled epochs, each with all unsupported pairs and a new sample of the supported pairs."""
    rng = random.Random(seed)
    epochs: list[list[LabeledPair]] = [[] for _ in range(epoch_count)]
    for labeled_pairs in pairs_by_dataset.values():
        unsupported_pairs = [labeled_pair for labeled_pair in labeled_pairs if not labeled_pair.is_supported]
        supported_pairs = [labeled_pair for labeled_pair in labeled_pairs if labeled_pair.is_supported]
        rng.shuffle(supported_pairs)
        sample_size = math.ceil(_MAX_SUPPORTED_RATIO * len(unsupported_pairs)) or len(supported_pairs)
        for epoch in epochs:
            epoch += unsupported_pairs + supported_pairs[:sample_size]
            supported_pairs = supported_pairs[sample_size:] + supported_pairs[:sample_size]
    return [labeled_pair for epoch in epochs for labeled_pair in rng.sample(epoch, len(epoch))]
