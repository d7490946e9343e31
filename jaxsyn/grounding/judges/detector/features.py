"""The features of each assertion of a response: encoder probabilities, term overlap and exact checks."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxsyn.grounding.exact_checks import ExactChecker, Mismatch
from jaxsyn.grounding.judges.detector.evidence_index import Evidence, EvidenceIndex
from jaxsyn.grounding.judges.nli_classifier import NliClassifier
from jaxsyn.grounding.non_answers import is_question
from jaxsyn.grounding.verdicts import Claim, Span
from jaxsyn.text.assertions import Assertion, find_assertions
from jaxsyn.text.normalization import split_sentences
from jaxsyn.text.plain_text import convert_to_plain_text

_MISMATCH_KINDS = ("name", "number", "conflict")
FEATURE_NAMES = (
    "bias",
    "support_logit",
    "contradiction_logit",
    "uncovered_fraction",
    "log_novel_term_count",
    "log_term_count",
    *(f"has_{mismatch_kind}_mismatch" for mismatch_kind in _MISMATCH_KINDS),
    "log_assertion_count",  # a negative weight offsets the pooled sum, so that length alone flags no response
)
_MIN_PROBABILITY = 1e-4  # bounds the logits, whose extremes are sensitive to rounding
_MAX_FRAGMENT_WORDS = 5
_MAX_QUESTION_CHARACTERS = 300


@dataclasses.dataclass(frozen=True)
class PreparedAssertion:
    """An assertion with all inputs of its features except the encoder's output.

    Attributes:
        span: The assertion's range in the response.
        hypothesis: The text that the encoder checks against `evidence.premise`.
        evidence: The retrieved part of the context.
        mismatches: The failed exact checks inside `span`.
    """

    span: Span
    hypothesis: str
    evidence: Evidence
    mismatches: tuple[Mismatch, ...]


def prepare_assertions(claims: Sequence[Claim]) -> list[list[PreparedAssertion]]:
    """Returns the assertions of each response, except those that are whole sentences of its context."""
    assertion_lists = []
    for (context, query), claim_group in itertools.groupby(claims, lambda claim: (claim.context, claim.query)):
        query_sentences = [sentence.text for sentence in split_sentences(query)]
        # A statement in the query is evidence, but a question does not assert its content.
        query_statements = [sentence for sentence in query_sentences if not is_question(sentence)]
        questions = [sentence for sentence in query_sentences if is_question(sentence)]
        evidence_index = EvidenceIndex("\n".join([convert_to_plain_text(context), *query_statements]))
        exact_checker = ExactChecker(f"{context}\n{query}")
        question = f"{questions[-1][-_MAX_QUESTION_CHARACTERS:].removesuffix('?')}?" if questions else ""
        assertion_lists += [
            _prepare_response(claim.response, question, evidence_index, exact_checker) for claim in claim_group
        ]
    return assertion_lists


def compute_features(
    assertion_lists: Sequence[Sequence[PreparedAssertion]], classifier: NliClassifier
) -> list[Float[np.ndarray, "assertion feature"]]:
    """Returns the values of `FEATURE_NAMES` for each list of assertions. The encoder runs once per distinct pair."""
    pairs = list(dict.fromkeys(map(get_pair, itertools.chain.from_iterable(assertion_lists))))
    probabilities = classifier.compute_probabilities(pairs).astype(np.float64)
    probabilities = np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    logits_by_pair = dict(zip(pairs, np.log(probabilities / (1 - probabilities)), strict=True))
    return [
        np.reshape(
            [
                _make_feature_row(assertion, logits_by_pair[get_pair(assertion)], len(assertions))
                for assertion in assertions
            ],
            (len(assertions), len(FEATURE_NAMES)),
        )
        for assertions in assertion_lists
    ]


def get_pair(assertion: PreparedAssertion) -> tuple[str, str]:
    """Returns the premise and the hypothesis of `assertion`."""
    return assertion.evidence.premise, assertion.hypothesis


def _prepare_response(
    response: str, question: str, evidence_index: EvidenceIndex, exact_checker: ExactChecker
) -> list[PreparedAssertion]:
    assertions = find_assertions(response)
    start_offsets = [assertion.start for assertion in assertions]
    mismatches_by_assertion: dict[Assertion, list[Mismatch]] = {assertion: [] for assertion in assertions}
    sentences = split_sentences(response)
    for mismatch in exact_checker.find_mismatches(response):
        assertion_index = bisect.bisect_right(start_offsets, mismatch.start) - 1
        if assertion_index >= 0 and mismatch.start < assertions[assertion_index].end:
            assertion = assertions[assertion_index]
        else:  # a heading, a list introduction or a refusal can also contain an invented name or number
            sentence_index = bisect.bisect_right(sentences, mismatch.start, key=lambda sentence: sentence.start) - 1
            assertion = Assertion(*sentences[max(sentence_index, 0)] if sentences else (response, 0, len(response)))
        mismatches_by_assertion.setdefault(assertion, []).append(mismatch)

    prepared_assertions = []
    for assertion, mismatches in sorted(mismatches_by_assertion.items(), key=lambda item: item[0].start):
        hypothesis = assertion.text
        is_fragment = len(hypothesis.split()) <= _MAX_FRAGMENT_WORDS  # its meaning depends on the surrounding text
        if not is_fragment and evidence_index.has_sentence(hypothesis):
            continue
        is_short_answer = is_fragment and (len(assertions) == 1 or hypothesis.rstrip(".!").lower() in ("yes", "no"))
        if question and is_short_answer:
            hypothesis = f"{question} {hypothesis}"
        span = Span(response[assertion.start : assertion.end], assertion.start, assertion.end)
        evidence = evidence_index.select_evidence(hypothesis)
        prepared_assertions.append(PreparedAssertion(span, hypothesis, evidence, tuple(mismatches)))
    return prepared_assertions


def _make_feature_row(
    assertion: PreparedAssertion, encoder_logits: Float[np.ndarray, " 2"], assertion_count: int
) -> list[float]:
    mismatch_kinds = {mismatch.kind for mismatch in assertion.mismatches}
    return [
        1.0,
        *encoder_logits,
        1 - assertion.evidence.premise_coverage,
        math.log1p(assertion.evidence.novel_term_count),
        math.log1p(assertion.evidence.term_count),
        *(float(mismatch_kind in mismatch_kinds) for mismatch_kind in _MISMATCH_KINDS),
        math.log(assertion_count),
    ]
