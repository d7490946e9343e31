"""Tests of the LettuceDetect judge: a random ModernBERT against transformers, and windows with a lookup classifier."""

import itertools
import random
import types

import numpy as np
import pytest

from jaxsyn import api
from jaxsyn.grounding.judges.lettucedetect import LettuceDetectJudge
from jaxsyn.grounding.verdicts import Claim, Verdict
from jaxsyn.inference import encoder
from tests.helpers.tiny_encoders import MODERNBERT_CONFIG, compute_hf_logits, save_tiny_encoder

LABELS = {0: "LABEL_0", 1: "LABEL_1"}
CONTEXT = "The ferry leaves Pier 4 at 7:40.\n\nTickets cost {5} euros."
# The results of `PromptUtils.format_context([CONTEXT], question, "en")` in lettucedetect 0.2.3.
PROMPTS_BY_QUERY = {
    "": f"Summarize the following text:\npassage 1: {CONTEXT}\noutput:",
    "When {exactly}?": f"""Briefly answer the following question:
When {{exactly}}?
Bear in mind that your response should be strictly based on the following 1 passages:
passage 1: {CONTEXT}
In case the passages do not contain the necessary information to answer the question, please reply with: \
"Unable to answer based on given passages."
output:""",
}


@pytest.fixture(scope="module")
def tokenizer():
    """A byte-level tokenizer with ModernBERT's pair template, and a token for each word from " w0" to " w399"."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(r" ?\w+"), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["[PAD]", "[CLS]", "[SEP]"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*PROMPTS_BY_QUERY.values(), format_words(range(400))], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, cls_token="[CLS]", sep_token="[SEP]")


@pytest.fixture
def load_lookup_judge(tokenizer, monkeypatch):
    """A function that returns a judge for which a token is supported if its prompt has it, and the judge's inputs."""
    inputs = []

    def classify_tokens(token_id_lists):
        inputs.extend(token_id_lists)
        for token_ids in token_id_lists:
            is_supported = np.isin(token_ids, token_ids[: token_ids.index(tokenizer.sep_token_id)])
            yield np.log(np.where(is_supported[:, None], [0.9, 0.1], [0.2, 0.8]))

    def load_judge(max_input_tokens=128, model_name="lookup", id2label=LABELS):
        fake_encoder = types.SimpleNamespace(
            tokenizer=tokenizer, id2label=id2label, max_input_tokens=max_input_tokens, classify_tokens=classify_tokens
        )
        monkeypatch.setattr(encoder, "load_encoder", lambda *_, **__: fake_encoder)
        return LettuceDetectJudge(model_name), inputs

    return load_judge


def format_words(word_indices):
    return "".join(f" w{word_index}" for word_index in word_indices)


def test_verdicts_match_transformers(tokenizer, tmp_path):
    config = MODERNBERT_CONFIG | {"vocab_size": len(tokenizer), "id2label": LABELS, "max_position_embeddings": 256}
    hf_model = save_tiny_encoder(tmp_path, config, head="token")
    tokenizer.save_pretrained(tmp_path)
    response = "The ferry leaves Pier 9 at noon, and costs 5 dollars."
    judge = LettuceDetectJudge(str(tmp_path), dtype="float32")

    verdicts = judge.judge([Claim(CONTEXT, response, query) for query in PROMPTS_BY_QUERY])

    assert judge.name == f"lettucedetect:{tmp_path}"
    response_tokens = [tokenizer.decode([token_id]) for token_id in tokenizer.encode(response)[1:-1]]
    for verdict, prompt in zip(verdicts, PROMPTS_BY_QUERY.values(), strict=True):
        logits = compute_hf_logits(hf_model, tokenizer.encode(prompt, response))[-len(response_tokens) - 1 : -1]
        runs = itertools.groupby(zip(logits.argmax(-1).tolist(), response_tokens, strict=True), lambda pair: pair[0])
        expected_texts = ["".join(token for _, token in run) for is_unsupported, run in runs if is_unsupported]
        assert len(expected_texts) > 1
        assert [span.text for span in verdict.ungrounded] == expected_texts
        assert verdict.probability == pytest.approx(logits.softmax(-1)[:, 1].max().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("document_column", "query"), [("context", ""), ("article", ""), ("context", "When {exactly}?")]
)
def test_score_sends_row_in_lettucedetect_format(load_lookup_judge, tokenizer, document_column, query):
    judge, inputs = load_lookup_judge()
    row = {document_column: CONTEXT, "response": " Pier 4 w7"} | ({"query": query} if query else {})
    [scored_row] = api.score([row], judge=judge)
    assert inputs == [tokenizer.encode(PROMPTS_BY_QUERY[query], row["response"])]
    assert (scored_row["hallucinated"], scored_row["ungrounded"]) == (True, [" w7"])


@pytest.mark.parametrize("seed", range(10))
def test_token_is_supported_if_any_window_supports_it(load_lookup_judge, seed):
    rng = random.Random(seed)
    max_input_tokens = rng.randrange(100, 200)
    judge, inputs = load_lookup_judge(max_input_tokens)
    claims = []
    expected_span_texts = []
    for _ in range(8):
        context_words = rng.sample(range(400), rng.choice([0, 5, rng.randrange(400)]))
        response_words = rng.sample(context_words, min(len(context_words), rng.choice([3, 400])))
        for _ in range(rng.randrange(3)):
            response_words.insert(rng.randint(0, len(response_words)), rng.randrange(400))
        claims.append(Claim(format_words(context_words), format_words(response_words), rng.choice(["", "When?"])))
        runs = itertools.groupby(response_words, context_words.__contains__)
        expected_span_texts.append([format_words(run) for is_supported, run in runs if not is_supported])

    verdicts = judge.judge(claims)

    assert max(map(len, inputs)) <= max_input_tokens
    for claim, verdict, span_texts in zip(claims, verdicts, expected_span_texts, strict=True):
        assert [claim.response[span.start : span.end] for span in verdict.ungrounded] == span_texts
        assert verdict.hallucinated == bool(span_texts)
        assert verdict.probability == pytest.approx(0.8 if span_texts else 0.1 if claim.response else 0)


def test_windows_overlap_and_keep_template_query_and_response(load_lookup_judge, tokenizer):
    judge, inputs = load_lookup_judge()
    judge.judge([Claim(format_words(range(400)), "Soon.", "When {exactly}?")])
    prefix, suffix = PROMPTS_BY_QUERY["When {exactly}?"].split(CONTEXT)
    texts = [tokenizer.decode(token_ids) for token_ids in inputs]
    assert all(text.startswith(f"[CLS]{prefix}") and text.endswith(f"{suffix}[SEP]Soon.[SEP]") for text in texts)
    assert all(any(format_words(range(start, start + 8)) in text for text in texts) for start in range(393))


def test_input_length_is_limited_to_training_length(load_lookup_judge):
    judge, inputs = load_lookup_judge(max_input_tokens=8192)
    judge.judge([Claim(format_words(range(400)) * 12, " w1")])
    assert list(map(len, inputs)) == [4096, 4096]


def test_special_tokens_in_user_text_are_encoded_as_text(load_lookup_judge, tokenizer):
    judge, inputs = load_lookup_judge()
    judge.judge([Claim("A [SEP] B", "[CLS] [SEP]", "[PAD]?")])
    assert [token_id for token_id in inputs[0] if token_id <= 2] == [1, 2, 2]


def test_spans_of_multibyte_characters_do_not_overlap(load_lookup_judge):
    judge, _ = load_lookup_judge()
    [verdict] = judge.judge([Claim("The ferry \u0082", " ferry€ ferry")])  # supports the middle byte of "€"
    assert [(span.text, span.start, span.end) for span in verdict.ungrounded] == [("€", 6, 7)]


def test_long_query_or_other_script_is_unjudged_without_affecting_other_claims(load_lookup_judge):
    claims = [Claim(CONTEXT, " Pier", format_words(range(200))), Claim(CONTEXT, "Пором"), Claim(CONTEXT, " Pier")]
    verdicts = load_lookup_judge(model_name="owner/lookup-en-v1")[0].judge(claims)
    assert [verdict.hallucinated for verdict in verdicts] == [None, None, False]
    assert "the query" in verdicts[0].error
    assert "only English" in verdicts[1].error
    assert load_lookup_judge(model_name="owner/multilingual")[0].judge(claims)[1].hallucinated


def test_empty_response_needs_no_model_call(load_lookup_judge):
    judge, inputs = load_lookup_judge()
    assert judge.judge([Claim(CONTEXT, "")]) == [Verdict(False, probability=0.0)]
    assert judge.judge([]) == inputs == []


def test_model_with_other_classes_is_rejected(load_lookup_judge):
    with pytest.raises(api.UserError, match="has 3 token classes"):
        load_lookup_judge(id2label=dict(enumerate("OBI")))
