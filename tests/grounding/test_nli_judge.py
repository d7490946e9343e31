"""Tests of the NLI judge and its classifier."""

import numpy as np
import pytest

from jaxsyn.errors import UserError
from jaxsyn.grounding.judges import load_judge
from jaxsyn.grounding.judges.nli import DEFAULT_NLI_MODEL
from jaxsyn.grounding.judges.nli_classifier import NliClassifier, find_support_class_index
from jaxsyn.grounding.verdicts import Claim, Span
from tests.helpers.tiny_encoders import NLI_LABELS, VOCAB_SIZE, save_character_tokenizer

torch = pytest.importorskip("torch")

BAKERY_CONTEXT = "Anna Berg opened a bakery in Oslo in 2019. It employs six people."


@pytest.fixture(scope="module")
def judge():
    return load_judge("nli")


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(DEFAULT_NLI_MODEL)


def save_model(model, tokenizer, model_directory):
    tokenizer.save_pretrained(model_directory)
    model.eval().save_pretrained(model_directory)


def make_tiny_deberta_config(**overrides):
    from transformers import DebertaV2Config

    dimensions = {"hidden_size": 8, "pooler_hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return DebertaV2Config(num_hidden_layers=1, initializer_range=0.5, **dimensions, **overrides)


def test_judge_flags_unsupported_sentence(judge):
    responses = ["Anna Berg has a bakery.", "It employs six people. It closed after a fire.", "", "I cannot answer."]
    verdicts = judge.judge([Claim(BAKERY_CONTEXT, response) for response in responses])
    assert [verdict.hallucinated for verdict in verdicts] == [False, True, False, False]
    assert verdicts[1].ungrounded == (Span("It closed after a fire.", 23, 46),)


def test_judge_flags_statement_with_empty_context(judge):
    [verdict] = judge.judge([Claim("", "It employs six people.")])
    assert verdict.hallucinated


def test_judge_finds_support_beyond_max_input_tokens(judge):
    context = "The weather was mild that week. " * 300 + BAKERY_CONTEXT
    verdicts = judge.judge([Claim(context, "Anna Berg opened a bakery."), Claim(context, "The bakery burned down.")])
    assert [verdict.hallucinated for verdict in verdicts] == [False, True]


def test_judge_splits_long_sentence_into_windows_within_max_input_tokens(judge, monkeypatch):
    hypotheses = []

    def record_hypotheses(classifier, pairs):
        assert all(len(classifier.tokenizer(*pair).input_ids) <= 512 for pair in pairs)
        hypotheses.extend(hypothesis for _, hypothesis in pairs)
        return np.ones((len(pairs), 2))

    monkeypatch.setattr(NliClassifier, "compute_probabilities", record_hypotheses)
    long_sentence = " ".join(f"Loaf{word_index}" for word_index in range(1000))
    judge.judge([Claim(BAKERY_CONTEXT * 100, long_sentence, query="Why? " * 500)])
    assert "".join(hypotheses).replace(" ", "") == long_sentence.replace(" ", "")


def test_judge_returns_same_verdicts_for_batched_and_separate_claims(judge, monkeypatch):
    def compare_first_words(classifier, pairs):
        is_supported = [hypothesis.split()[0] in premise for premise, hypothesis in pairs]
        return np.array([is_supported, is_supported], float).T

    monkeypatch.setattr(NliClassifier, "compute_probabilities", compare_first_words)
    # The third passage by stem overlap is the only one that contains "Anna".
    context = "Bakers sell warm bread. " * 25 + "Rain fell. " * 10 + "Anna is here."
    long_sentence = "Omar sells " + "q7 " * 90 + "cake."  # one assertion with several windows
    claims = [Claim(context, "Anna sells warm bread. Omar sells bread."), Claim("", ""), Claim(context, long_sentence)]
    verdicts = judge.judge(claims)
    assert verdicts == [judge.judge([claim])[0] for claim in claims]
    flagged_texts = [[span.text for span in verdict.ungrounded] for verdict in verdicts]
    assert flagged_texts == [["Omar sells bread."], [], [long_sentence]]


def test_classifier_matches_transformers_on_real_weights(tokenizer):
    from transformers import AutoModelForSequenceClassification

    # The first pair is longer than the 128 distances that have exact position embeddings.
    pairs = [("The weather was mild that week. " * 19 + BAKERY_CONTEXT, "Ånna employs 7 people."), ("It is.", "It is.")]
    classifier = NliClassifier(DEFAULT_NLI_MODEL, dtype="float32")
    assert classifier.encode_pairs(pairs) == [tokenizer(*pair).input_ids for pair in pairs]
    hf_model = AutoModelForSequenceClassification.from_pretrained(DEFAULT_NLI_MODEL)
    with torch.inference_mode():
        expected = [hf_model(**tokenizer(*pair, return_tensors="pt")).logits[0].softmax(0)[[1, 0]] for pair in pairs]
    np.testing.assert_allclose(classifier.compute_probabilities(pairs), np.stack(expected), rtol=1e-3)
    assert classifier.compute_probabilities([]).shape == (0, 2)


@pytest.mark.parametrize("id2label", [NLI_LABELS, {0: "consistent"}])
def test_classifier_runs_other_architecture_in_pytorch_and_truncates_premise(id2label, tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    dimensions = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "max_position_embeddings": 16}
    config = BertConfig(vocab_size=VOCAB_SIZE, initializer_range=0.5, id2label=id2label, **dimensions)
    model = BertForSequenceClassification(config)
    tokenizer = save_character_tokenizer(tmp_path)
    save_model(model, tokenizer, tmp_path)
    classifier = NliClassifier(str(tmp_path))
    pair = ("abc def ghi jkl mno", "xy")
    inputs = tokenizer(*pair, truncation="only_first", max_length=16, return_tensors="pt")
    logits = model(**inputs).logits[0].detach()
    expected = logits.softmax(0)[[1, 0]] if len(logits) > 1 else torch.cat([logits, -logits]).sigmoid()
    np.testing.assert_allclose(classifier.compute_probabilities([pair])[0], expected, atol=1e-6)
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(["a", "b", " ", "é", "[SEP]"], length)) for length in rng.integers(30, size=60)]
    for token_ids in classifier.encode_pairs(list(zip(texts[::2], texts[1::2], strict=True))):
        assert len(token_ids) <= 16
        assert token_ids.count(tokenizer.sep_token_id) <= 2


@pytest.mark.parametrize(
    ("id2label", "expected"),
    [
        ({0: "contradiction", 1: "neutral", 2: "ENTAILMENT"}, 2),
        ({0: "entailment", 1: "not_entailment"}, 0),
        ({0: "hallucinated", 1: "consistent"}, 1),
    ],
)
def test_find_support_class_index_reads_id2label(id2label, expected):
    assert find_support_class_index(id2label, "model") == expected


def test_find_support_class_index_rejects_unnamed_classes():
    with pytest.raises(UserError, match="LABEL_0, LABEL_1"):
        find_support_class_index({0: "LABEL_0", 1: "LABEL_1"}, "model")


def test_classifier_joins_minicheck_inputs_and_escapes_special_tokens(tokenizer, tmp_path):
    from transformers import DebertaV2ForSequenceClassification

    torch.manual_seed(0)
    model = DebertaV2ForSequenceClassification(make_tiny_deberta_config())
    model_directory = tmp_path / "MiniCheck-tiny"
    save_model(model, tokenizer, model_directory)
    logits = model(**tokenizer("A SEP B[SEP]A claim.", return_tensors="pt")).logits
    expected = logits.softmax(-1)[0, 1].item()
    [actual] = NliClassifier(str(model_directory), dtype="float32").compute_probabilities([("A[SEP]B", "A claim.")])
    assert actual == pytest.approx([expected, 1 - expected], abs=1e-5)


def test_classifier_uses_minicheck_t5_prefix_and_label_tokens(tokenizer, tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    config = T5Config(vocab_size=128100, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    model = T5ForConditionalGeneration(config)
    model_directory = tmp_path / "MiniCheck-T5"
    save_model(model, tokenizer, model_directory)
    input_ids = tokenizer("predict: A text.[SEP]A claim.", return_tensors="pt").input_ids
    logits = model(input_ids, decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
    expected = (logits[209] - logits[3]).sigmoid().item()
    [actual] = NliClassifier(str(model_directory)).compute_probabilities([("A text.", "A claim.")])
    assert actual == pytest.approx([expected, 1 - expected], abs=1e-5)


def test_load_judge_rejects_model_without_classification_head(tokenizer, tmp_path):
    from transformers import DebertaV2Model

    config = make_tiny_deberta_config(id2label={0: "neutral", 1: "entailment"})
    save_model(DebertaV2Model(config), tokenizer, tmp_path)
    with pytest.raises(UserError, match="not a trained classifier"):
        load_judge(f"nli:{tmp_path}")


def test_load_judge_rejects_directory_without_model(tmp_path):
    with pytest.raises(UserError, match="cannot load the classifier"):
        load_judge(f"nli:{tmp_path}")
