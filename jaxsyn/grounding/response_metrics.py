"""Per-response metrics, their names in results.json, and their aggregation into means."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxsyn.data import evidence
from jaxsyn.data.tasks import names
from jaxsyn.data.types import Example
from jaxsyn.grounding import non_answers
from jaxsyn.grounding.entities.interface import EntityRecognizer
from jaxsyn.grounding.verdicts import Claim, Judge, Span, Verdict
from jaxsyn.text import overlap, refusals
from jaxsyn.text.document_index import DocumentIndex

ScoredRow = dict[str, Any]

JUDGE_BATCH_SIZE = 128
MIN_COVERAGE = 0.9  # a hallucination rate is reported only if at least this fraction of responses has a verdict
JUDGE_METRIC_NAMES = ("hallucination_rate", "faithful_answer_rate")
_LAST_WORD_PATTERN = re.compile(r"\w+([.,:'’/-]\w+)*[.,:'’/-]?\Z")
_MAX_WORD_LENGTH = 64
_MAX_REFERENCE_LENGTH_RATIO = 1.25
_MIN_EXTRACTIVE_REFERENCE_FRACTION = 0.8


class Metric(NamedTuple):
    """The definition of a metric.

    Attributes:
        field_name: The field of a scored row that holds the per-response value.
        title: The display name.
        is_rate: Whether the mean is a fraction of responses, from 0 to 1.
    """

    field_name: str
    title: str
    is_rate: bool = False


METRICS = {
    "hallucination_rate": Metric("hallucinated", "Hallucination rate", is_rate=True),
    "faithful_answer_rate": Metric("faithful_answer", "Faithful answers", is_rate=True),
    "non_answer_rate": Metric("non_answer", "Non-answers", is_rate=True),
    "empty_rate": Metric("empty", "Empty", is_rate=True),
    "refusal_rate": Metric("refusal", "Refusals", is_rate=True),
    "echo_rate": Metric("echoes_query", "Echoes of the query", is_rate=True),
    "context_copy_rate": Metric("copies_context", "Copies of the context", is_rate=True),
    "newline_rate": Metric("newline", "With a newline", is_rate=True),
    "cut_off_rate": Metric("cut_off", "Truncated", is_rate=True),
    "exact_match": Metric("exact_match", "Exact match", is_rate=True),
    "answer_accuracy": Metric("correct", "Answer accuracy", is_rate=True),
    "invented_names": Metric("invented_names", "Hallucinated names"),
    "grounded": Metric("grounded_entities", "Grounded entities"),
    "ungrounded": Metric("ungrounded_entities", "Ungrounded entities"),
    "grounded_words": Metric("grounded_words", "Distinct words from the context"),
    "words": Metric("words", "Words"),
    "copied": Metric("copied", "Words copied (%)"),
    "rouge_1": Metric("rouge_1", "ROUGE-1"),
    "rouge_2": Metric("rouge_2", "ROUGE-2"),
    "rouge_l": Metric("rouge_l", "ROUGE-L"),
    "reference_recall": Metric("reference_recall", "Recall of the reference"),
}


@dataclasses.dataclass(frozen=True)
class ScoringInput:
    """A response and the data that its metrics require.

    Attributes:
        claim: The response with its context and query.
        reference_answer: The gold text for ROUGE, or None.
        gold_answers: The short answers that count as correct.
        is_truncated: Whether the response reached the token limit, or None if that is unknown.
    """

    claim: Claim
    reference_answer: str | None = None
    gold_answers: tuple[str, ...] = ()
    is_truncated: bool | None = None


class MetricAccumulator:
    """Running sums of every metric in `METRICS`, in constant memory."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._counts: collections.Counter[str] = collections.Counter()

    @property
    def judged_count(self) -> int:
        """The number of rows that have a verdict."""
        return self._counts["hallucination_rate"]

    def add_row(self, scored_row: Mapping[str, Any]) -> None:
        """Adds the numeric and boolean metric fields of `scored_row`, and skips missing fields."""
        for metric_name, metric in METRICS.items():
            if isinstance(metric_value := scored_row.get(metric.field_name), int | float):
                self._sums[metric_name] += metric_value
                self._counts[metric_name] += 1

    def compute_means(self) -> dict[str, float]:
        """Returns the mean of each metric that at least one row had, by metric name."""
        return {
            metric_name: self._sums[metric_name] / self._counts[metric_name]
            for metric_name in METRICS
            if self._counts[metric_name]
        }


def make_claim(example: Example, response: str) -> Claim:
    """Returns the claim that a judge receives for `response` to `example`."""
    context, instruction = evidence.split_context_and_query(example.prompt)
    # `instruction` substitutes for a missing query, so that requested text such as headings is not flagged.
    return Claim(context, response, example.query or instruction)


def drop_truncated_word(claim: Claim) -> Claim:
    """Returns `claim` without the response's last word, if that word is a prefix of a word in the context or query."""
    response = claim.response.rstrip("\ufffd")  # truncation can split a multi-byte character
    if last_word_match := _LAST_WORD_PATTERN.search(response, max(len(response) - _MAX_WORD_LENGTH, 0)):
        source_text = f"{claim.context}\n{claim.query}"
        if re.search(rf"(?<!\w){re.escape(last_word_match[0])}[.,:'’/-]?\w", source_text, re.IGNORECASE):
            response = response[: last_word_match.start()]
    return dataclasses.replace(claim, response=response)


def compute_response_metrics(
    scoring_inputs: Sequence[ScoringInput], judge: Judge, recognizer: EntityRecognizer
) -> list[ScoredRow]:
    """Returns the metric fields of each input, in order. Fields that do not apply to an input are omitted."""
    # Empty responses count as non-answers, and are not sent to `judge` or `recognizer`, which may be billed APIs.
    claims_by_index = {}
    for input_index, scoring_input in enumerate(scoring_inputs):
        claim = drop_truncated_word(scoring_input.claim) if scoring_input.is_truncated else scoring_input.claim
        if overlap.tokenize_words(claim.response):
            claims_by_index[input_index] = claim
    claims = list(claims_by_index.values())
    verdicts = judge.judge(claims) if claims else []
    entity_lists = recognizer.extract_entities([claim.response for claim in claims]) if claims else []
    verdicts_by_index = dict(zip(claims_by_index, verdicts, strict=True))
    entities_by_index = dict(zip(claims_by_index, entity_lists, strict=True))

    scored_rows = []
    for input_index, scoring_input in enumerate(scoring_inputs):
        is_empty = not overlap.tokenize_words(scoring_input.claim.response)
        scored_row = _compute_metric_fields(
            scoring_input, verdicts_by_index.get(input_index, Verdict(False)), is_empty=is_empty
        )
        entity_texts = [entity.text for entity in entities_by_index.get(input_index, [])]
        scored_rows.append(scored_row | _count_entities(scoring_input.claim, entity_texts))
    return scored_rows


def compute_names_metrics(scoring_input: ScoringInput, example: Example) -> ScoredRow:
    """Returns the metric fields for the names task, in which a name absent from the list is a hallucination."""
    response = scoring_input.claim.response
    check_result = names.check_names(example, response, is_truncated=bool(scoring_input.is_truncated))
    name_patterns = (
        r"\s+".join(map(re.escape, hallucinated_name.split())) for hallucinated_name in check_result.hallucinations
    )
    name_matches = (re.search(pattern, response, re.IGNORECASE) for pattern in name_patterns)
    spans = tuple(Span(match[0], match.start(), match.end()) for match in name_matches if match)
    verdict = Verdict(bool(check_result.hallucinations), spans)
    scored_row = _compute_metric_fields(scoring_input, verdict, is_empty=check_result.is_empty)
    return scored_row | {"exact_match": check_result.is_correct, "invented_names": len(check_result.hallucinations)}


def format_metric(metric_name: str, metric_value: float | None, *, include_sign: bool = False) -> str:
    """Formats `metric_value` with one decimal, or two for an entity count. A rate is a percentage without "%"."""
    if metric_value is None:
        return "–"
    if metric_name in METRICS and METRICS[metric_name].is_rate:
        metric_value *= 100
    decimal_count = 2 if metric_name in ("grounded", "ungrounded", "invented_names") else 1
    sign_option = "+" if include_sign else ""
    return f"{metric_value:{sign_option}z.{decimal_count}f}".replace("-", "−")


def _count_entities(claim: Claim, entity_texts: Sequence[str]) -> ScoredRow:
    """Counts the distinct `entity_texts` by whether the context or query contains them, as in SynTra's Table 3."""
    unique_texts = {entity_text.casefold(): entity_text for entity_text in entity_texts}.values()
    grounded_count = 0
    if unique_texts:
        document_index = DocumentIndex(f"{claim.context}\n{claim.query}" if claim.query else claim.context)
        grounded_count = sum(map(document_index.supports_text, unique_texts))
    return {"grounded_entities": grounded_count, "ungrounded_entities": len(unique_texts) - grounded_count}


def _compute_metric_fields(scoring_input: ScoringInput, verdict: Verdict, *, is_empty: bool) -> ScoredRow:
    claim = scoring_input.claim
    reference_answer = scoring_input.reference_answer or ""
    response_words = overlap.tokenize_words(claim.response)
    context_words = overlap.tokenize_words(claim.context)
    reference_words = overlap.tokenize_words(reference_answer)

    # A response is not a non-answer for a property that the reference answer has too.
    matches_extractive_reference = (
        len(response_words) <= _MAX_REFERENCE_LENGTH_RATIO * len(reference_words)
        and overlap.compute_copied_fraction(context_words, reference_words) > _MIN_EXTRACTIVE_REFERENCE_FRACTION
    )
    is_copy = not matches_extractive_reference and non_answers.is_context_copy(
        claim.context, context_words, response_words, is_truncated=bool(scoring_input.is_truncated)
    )
    is_refusal = refusals.is_refusal(claim.response) and not refusals.is_refusal(reference_answer)
    is_echo = non_answers.is_query_echo(claim.query, claim.response)
    is_echo = is_echo and not non_answers.is_query_echo(claim.query, reference_answer)
    is_non_answer = is_empty or is_refusal or is_echo or is_copy

    scored_row: ScoredRow = {
        "hallucinated": verdict.hallucinated,
        "ungrounded": [span.text for span in verdict.ungrounded],
        "ungrounded_offsets": [[span.start, span.end] for span in verdict.ungrounded],
        "judge_error": verdict.error,
        "faithful_answer": None if verdict.hallucinated is None else not (verdict.hallucinated or is_non_answer),
        "non_answer": is_non_answer,
        "empty": is_empty,
        "refusal": is_refusal,
        "echoes_query": is_echo,
        "copies_context": is_copy,
        "newline": "\n" in claim.response.strip(),
        "words": len(response_words),
        "grounded_words": len(set(response_words).intersection(context_words)),
        "copied": 100 * overlap.compute_copied_fraction(context_words, response_words),
    }
    if verdict.probability is not None:
        scored_row["hallucination_probability"] = verdict.probability
        scored_row["ungrounded_evidence"] = list(verdict.evidence)
    if scoring_input.is_truncated is not None:
        scored_row["cut_off"] = scoring_input.is_truncated
    if reference_words:
        scored_row |= overlap.compute_rouge(reference_words, response_words)._asdict()
    if scoring_input.gold_answers:
        is_repetition = is_copy or is_echo
        scored_row["correct"] = not is_repetition and overlap.contains_answer(
            claim.response, scoring_input.gold_answers
        )
    return scored_row
