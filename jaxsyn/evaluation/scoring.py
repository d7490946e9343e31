"""Streaming computation of metrics for rows that already contain a response."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from jaxsyn import progress
from jaxsyn.data.rows import logged_replies
from jaxsyn.data.rows.reader import READER_VERSION, RowReader
from jaxsyn.evaluation import statistics
from jaxsyn.evaluation.gate import Gate, OutcomeCounts
from jaxsyn.evaluation.results import FORMAT_VERSION
from jaxsyn.grounding import entities, judges, response_metrics
from jaxsyn.grounding.cache_keys import get_cache_key
from jaxsyn.grounding.entities.interface import EntityRecognizer
from jaxsyn.grounding.response_metrics import (
    JUDGE_BATCH_SIZE,
    JUDGE_METRIC_NAMES,
    METRICS,
    MIN_COVERAGE,
    MetricAccumulator,
    ScoredRow,
    ScoringInput,
)
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.records import reader, writers
from jaxsyn.records.record import Record
from jaxsyn.records.resumable_writer import ResumableWriter
from jaxsyn.text import overlap

T = TypeVar("T")

_METRIC_FIELDS = frozenset(metric.field_name for metric in METRICS.values())
_OPTIONAL_VERDICT_FIELDS = ("hallucination_probability", "ungrounded_evidence")
_NAMES_TASK_FIELDS = ("exact_match", "invented_names")
_REFERENCE_ANSWER_FIELDS = ("rouge_1", "rouge_2", "rouge_l", "reference_recall")


@dataclasses.dataclass(frozen=True)
class ScoreSummary:
    """The aggregate metrics of a scored file.

    Attributes:
        judge_name: The name of the judge.
        response_count: The number of rows.
        judged_count: The number of rows that have a verdict. An empty response requires no judge call.
        judged_nonempty_count: The number of verdicts that the judge produced.
        means: The mean of each metric, by its name in results.json. A withheld metric is None.
        standard_error: The standard error of the hallucination rate.
        first_error_message: The error of the first row that has no verdict.
        gate_failure: How the rows exceed `max_hallucination_rate`, or "" if they do not or it is not set.
    """

    judge_name: str
    response_count: int
    judged_count: int
    judged_nonempty_count: int
    means: dict[str, float | None]
    standard_error: float | None
    first_error_message: str
    gate_failure: str = ""


def score(
    rows: Iterable[Mapping[str, Any]], *, judge: Judge | None = None, recogniser: EntityRecognizer | None = None
) -> Iterator[ScoredRow]:
    """Yields each row, in order, with its metric fields added. `rows` is consumed lazily, one batch at a time.

    Args:
        rows: Rows with a response and its evidence in any layout, and optionally `reference` and a list of `answers`.
        judge: The hallucination judge. The default is `judges.DEFAULT_JUDGE`, which is loaded once per process.
        recogniser: The entity recognizer. The default is `BuiltinRecognizer`.

    Yields:
        Rows whose `hallucinated` field is None if the judge failed or there is no response to judge.
    """
    judge = judge or judges.get_default_judge()
    recognizer = recogniser or entities.load_recogniser("builtin")
    records = (
        row if isinstance(row, Record) else Record(row, f"row {row_number}") for row_number, row in enumerate(rows, 1)
    )
    row_reader = RowReader("score")
    for batch in iterate_batches(records):
        scoring_inputs, error_messages = zip(*(_parse_record(record, row_reader) for record in batch), strict=True)
        metric_rows = response_metrics.compute_response_metrics(scoring_inputs, judge, recognizer)
        for record, metric_fields, error_message in zip(batch, metric_rows, error_messages, strict=True):
            if error_message:
                metric_fields |= get_unjudged_fields(error_message)
            # Otherwise a row that is scored again could combine this verdict with another judge's probability.
            stale_fields = {field_name: None for field_name in _OPTIONAL_VERDICT_FIELDS if field_name in record}
            yield record.merge_fields(stale_fields | metric_fields)


def score_file(
    source: str | Path,
    output: str | Path,
    *,
    judge: Judge | None = None,
    recogniser: EntityRecognizer | None = None,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    settings: Any = None,
    max_hallucination_rate: float | None = None,
) -> ScoreSummary:
    """Writes the scored rows of `source` to `output` in constant memory, resuming an interrupted run.

    Args:
        source: A file, directory or Hub dataset of rows, as for `score`.
        output: The output file.
        judge: The hallucination judge. The default is `judges.DEFAULT_JUDGE`, which is loaded once per process.
        recogniser: The entity recognizer. The default is `BuiltinRecognizer`.
        columns: Maps field names to the column names of `source`.
        limit: The maximum number of rows to score.
        settings: Any other values that affect the verdicts. A run resumes only if `settings` is unchanged.
        max_hallucination_rate: The maximum fraction of hallucinated, empty and unjudged rows; see `gate_failure`.
    """
    gate = Gate(max_hallucination_rate)
    judge = judge or judges.get_default_judge()
    recognizer = recogniser or entities.load_recogniser("builtin")

    def read_source_records() -> Iterator[Record]:
        return itertools.islice(reader.read_records(source, columns=columns), limit)

    writers.check_output_path(output, [source])
    row_reader = RowReader("score")
    # Every row is validated before the first judge call, which may be billed.
    row_count = sum(1 for _ in map(row_reader.read_row, read_source_records()))
    row_reader.log_layouts(source)
    resume_key = {
        "score": FORMAT_VERSION,
        "judge": get_cache_key(judge),
        "recogniser": get_cache_key(recognizer),
        "settings": settings,
        "columns": columns,
        "limit": limit,
        "reader": READER_VERSION,
    }
    with ResumableWriter(output, resume_key=resume_key, input_sources=[source]) as writer:
        remaining_records = itertools.islice(read_source_records(), writer.completed_row_count, None)
        scored_rows = score(remaining_records, judge=judge, recogniser=recognizer)
        for scored_row in progress.create_progress_bar(
            row_count, "row", initial=writer.completed_row_count, description="scoring", items=scored_rows
        ):
            writer.add_row(scored_row)
        scoring_inputs = (_parse_record(record, row_reader)[0] for record in read_source_records())
        input_output_pairs = zip(scoring_inputs, writer.read_rows(), strict=True)
        return _summarize_scores(
            progress.create_progress_bar(row_count, "row", description="aggregating", items=input_output_pairs),
            judge.name,
            gate,
        )


def get_unjudged_fields(error_message: str) -> ScoredRow:
    """Returns the verdict fields of a row that has no response to judge."""
    return {"hallucinated": None, "faithful_answer": None, "judge_error": error_message}


def iterate_batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Yields consecutive lists of up to `JUDGE_BATCH_SIZE` of `items`."""
    item_iterator = iter(items)
    while batch := list(itertools.islice(item_iterator, JUDGE_BATCH_SIZE)):
        yield batch


def _summarize_scores(
    input_output_pairs: Iterable[tuple[ScoringInput, Mapping[str, Any]]], judge_name: str, gate: Gate
) -> ScoreSummary:
    """Aggregates scored rows, whose values are strings if they were read back from a CSV file."""
    accumulator = MetricAccumulator()
    bleu_accumulator = overlap.BleuAccumulator()
    response_count = judged_nonempty_count = hallucinated_count = 0
    first_error_message = ""
    for batch in iterate_batches(input_output_pairs):
        response_count += len(batch)
        reference_answers, responses = [], []
        for scoring_input, scored_row in batch:
            field_names = _get_applicable_fields(scoring_input)
            metric_fields = {field_name: _parse_cell(scored_row.get(field_name)) for field_name in field_names}
            accumulator.add_row(metric_fields)
            first_error_message = first_error_message or scored_row["judge_error"] or ""
            judged_nonempty_count += metric_fields["hallucinated"] is not None and not metric_fields["empty"]
            hallucinated_count += bool(metric_fields["hallucinated"])
            if scoring_input.reference_answer and "rouge_l" in field_names:
                reference_answers.append(scoring_input.reference_answer)
                responses.append(scoring_input.claim.response)
        bleu_accumulator.add_batch(reference_answers, responses)

    metric_means = accumulator.compute_means()
    means: dict[str, float | None] = {**metric_means}
    if "rouge_l" in means:
        means["bleu"] = bleu_accumulator.compute_score()
    judged_count = accumulator.judged_count
    standard_error = None
    if judged_count and judged_count >= MIN_COVERAGE * response_count:
        standard_error = statistics.compute_standard_error(metric_means["hallucination_rate"], judged_count)
    else:
        means |= dict.fromkeys(JUDGE_METRIC_NAMES)
    outcome_counts = OutcomeCounts(
        row_count=response_count,
        hallucinated_count=hallucinated_count,
        empty_count=judged_count - judged_nonempty_count,
        unjudged_count=response_count - judged_count,
    )
    return ScoreSummary(
        judge_name=judge_name,
        response_count=response_count,
        judged_count=judged_count,
        judged_nonempty_count=judged_nonempty_count,
        means=means,
        standard_error=standard_error,
        first_error_message=first_error_message,
        gate_failure=gate.describe_rate_failure(outcome_counts),
    )


def _get_applicable_fields(scoring_input: ScoringInput) -> set[str]:
    """Returns the metric fields that `score` computes for `scoring_input`. Other columns are the user's data."""
    field_names = set(_METRIC_FIELDS.difference(_NAMES_TASK_FIELDS))
    if not overlap.tokenize_words(scoring_input.reference_answer or ""):
        field_names.difference_update(_REFERENCE_ANSWER_FIELDS)
    if not scoring_input.gold_answers:
        field_names.remove("correct")
    if scoring_input.is_truncated is None:
        field_names.remove("cut_off")
    return field_names


def _parse_record(record: Record, row_reader: RowReader) -> tuple[ScoringInput, str]:
    """Returns the scoring input of `record`, and an error message if it has no response to judge."""
    conversation = row_reader.read_row(record)
    [response] = conversation.completions
    gold_answers = _parse_cell(record.get("answers"))
    if not (isinstance(gold_answers, list) and all(isinstance(answer, str) for answer in gold_answers)):
        gold_answers = []
    reply = logged_replies.make_reply(response, record, "response")
    claim = response_metrics.make_claim(conversation.to_example(), response.content)
    return ScoringInput(claim, conversation.reference_answer, tuple(gold_answers), reply.is_truncated), reply.error


def _parse_cell(cell_value: Any) -> Any:
    """Parses a number, boolean or list that a table stores as a string. Returns None for any other string."""
    if not isinstance(cell_value, str):
        return cell_value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell_value if cell_value.startswith("[") else cell_value.lower())
    return None
