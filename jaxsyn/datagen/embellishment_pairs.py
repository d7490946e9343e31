"""Generation of preference pairs whose rejected summary adds an unsupported detail about an entity.

The outcome of each article is appended to a resumable edit log. The pairs and the counts are computed from that log, so
an interrupted run and an uninterrupted run have the same results.
"""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxsyn.clients.llm_settings import LlmSettings
from jaxsyn.clients.openai_client import LlmClient
from jaxsyn.data.prompts import build_summary_prompt
from jaxsyn.data.tasks.summaries import PAPER_MIN_WORDS, has_min_words, read_summary_records
from jaxsyn.datagen.articles import Article, check_reference_columns, generate_summaries, read_articles
from jaxsyn.datagen.editors import Edit, Editor, EditRequest, LlmEditor, OfflineEditor
from jaxsyn.datagen.embellishment import SkipReason, validate_edit
from jaxsyn.errors import UserError
from jaxsyn.grounding.entities import load_recogniser
from jaxsyn.grounding.entities.interface import EntityRecognizer
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.progress import create_progress_bar
from jaxsyn.records import writers
from jaxsyn.records.record import preserve_conflicting_column
from jaxsyn.records.resumable_writer import ResumableWriter
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.system import System

logger = logging.getLogger(__name__)

PAIR_TYPES = ("auto", "paper", "minimal")
EDIT_LOG_VERSION = 1
_OFFLINE_BATCH_SIZE = 8
_LLM_REQUESTS_PER_WORKER = 4  # the batch size is this multiple of LlmSettings.concurrency
_TRL_RESERVED_COLUMNS = ("messages", "completion", "label")  # these columns change TRL's inferred dataset type

# A row of the edit log. The key "dropped" holds a SkipReason if the article produces no pair.
_Outcome = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class CorruptionReport:
    """The result of `corrupt`.

    Attributes:
        articles: The number of input articles.
        pairs: The number of pairs written.
        dropped: The number of dropped articles for each reason.
        kind: The pair type, "paper" or "minimal".
        recogniser: The name of the entity recognizer.
        editor: The name of the editor.
        edits: The path of the edit log, which has one row for each article.
    """

    articles: int
    pairs: int
    dropped: dict[str, int]
    kind: str
    recogniser: str
    editor: str
    edits: Path

    def __str__(self) -> str:
        heading = f"{self.pairs:,} {self.kind} pairs from {self.articles:,} articles"
        lines = [f"{heading} (entities: {self.recogniser}; editor: {self.editor})"]
        lines += [f"{article_count:>8,} dropped: {skip_reason}" for skip_reason, article_count in self.dropped.items()]
        return "\n".join([*lines, f"Each article's outcome is in {self.edits}"])


def corrupt(
    source: str | Path,
    output: str | Path,
    *,
    system: System | None = None,
    sampling: Sampling | None = None,
    max_length: int = 512,
    entities: str = "builtin",
    llm: LlmSettings | None = None,
    pairs: str = "auto",
    min_words: int | None = None,
    conversational: bool = False,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
) -> CorruptionReport:
    """Writes preference pairs to `output` and returns their counts. The same arguments resume an interrupted run.

    Args:
        source: A file, directory, hub ID or "xlsum:LANGUAGE" with the articles.
        output: The output file.
        system: The model that generates the summaries to edit. If None, the `response` column is edited, or the
            reference summary if there is no such column.
        sampling: The sampling parameters of `system`. `sampling.seed` also seeds the offline editor.
        max_length: The maximum prompt length of `system`, in tokens.
        entities: The entity recognizer, as for `load_recogniser`.
        llm: The endpoint of the LLM editor. If None, the offline editor is used.
        pairs: The chosen summary is the reference for "paper", and the unedited summary for "minimal". "auto" selects
            "paper" if there are both reference and generated summaries.
        min_words: The minimum word count of a reference summary; by default 20 for paper pairs, and 0 otherwise.
        conversational: Whether to write message lists instead of strings.
        split: The split of `source`; by default "alignment" for XL-Sum, and "all" otherwise.
        columns: The column name of each field, where it differs from the default.
        limit: The maximum number of articles to read.

    Raises:
        UserError: If an argument or a row is invalid, or if no article produces a pair.
    """
    sampling = sampling or Sampling()
    _validate_arguments(pair_type=pairs, max_article_count=limit, max_length=max_length, min_words=min_words)
    output = writers.check_output_path(output, [source])
    split = split or ("alignment" if str(source).startswith("xlsum:") else "all")
    records = list(itertools.islice(read_summary_records(source, split, columns=columns), limit))
    articles = read_articles(records, source)

    uses_response_column = not system and any("response" in record for record in records)
    has_generated_summaries = bool(system) or uses_response_column
    if pairs == "auto":
        has_references = any(article.has_reference for article in articles)
        pairs = "paper" if has_generated_summaries and has_references else "minimal"
    if min_words is None:
        min_words = PAPER_MIN_WORDS if pairs == "paper" else 0
    if pairs == "paper" or min_words > 0 or not has_generated_summaries:
        check_reference_columns(articles)
        min_words = max(min_words, 1)
    eligibility_mask = [has_min_words(article.reference_summary, min_words) for article in articles]
    input_summaries = [
        article.record.get_text("response").strip() if uses_response_column else article.reference_summary
        for article in articles
    ]

    recognizer = load_recogniser(entities)
    client = LlmClient(llm) if llm else None
    editor: Editor = LlmEditor(client) if client else OfflineEditor(sampling.seed)
    article_fingerprints = [
        compute_fingerprint(article.text, summary) for article, summary in zip(articles, input_summaries, strict=True)
    ]
    run_identity = {  # the keys are part of the stored fingerprint
        "version": EDIT_LOG_VERSION,
        "articles": compute_fingerprint(article_fingerprints, eligibility_mask),
        "summariser": system and [system.fingerprint_fields, sampling, max_length],
        "recogniser": [entities, recognizer.name],
        "editor": [llm.url, llm.model, llm.max_tokens, llm.reasoning_effort] if llm else sampling.seed,
    }
    edit_log_path = output.with_name(f"{output.name}.edits.jsonl")
    with ResumableWriter(edit_log_path, resume_key=run_identity, input_sources=[source]) as edit_log:
        resume_index = edit_log.completed_row_count
        pending_indices = [
            article_index for article_index in range(resume_index, len(articles)) if eligibility_mask[article_index]
        ]
        pending_articles = [articles[article_index] for article_index in pending_indices]
        summaries: Iterable[str] = (input_summaries[article_index] for article_index in pending_indices)
        if system and pending_articles:
            summary_count = sum(eligibility_mask[:resume_index])
            summaries = generate_summaries(
                pending_articles, system, sampling, max_length=max_length, start_index=summary_count
            )
        batch_size = _LLM_REQUESTS_PER_WORKER * llm.concurrency if llm else _OFFLINE_BATCH_SIZE
        pending_outcomes = _edit_summaries(
            pending_articles, summaries, recognizer=recognizer, editor=editor, batch_size=batch_size
        )
        try:
            _write_outcomes(edit_log, articles, eligibility_mask=eligibility_mask, pending_outcomes=pending_outcomes)
        finally:
            if client:
                client.log_usage()
        outcomes = list(edit_log.read_rows())

    skip_counts = _count_skip_reasons(outcomes)
    report = CorruptionReport(
        articles=len(articles),
        pairs=len(articles) - sum(skip_counts.values()),
        dropped=skip_counts,
        kind=pairs,
        recogniser=recognizer.name,
        editor=editor.name,
        edits=edit_log.output_path,
    )
    if SkipReason.EDITOR_FAILED in skip_counts:
        logger.warning("to retry the failed editor requests, delete %s and rerun the command", edit_log.output_path)
    if not report.pairs:
        raise UserError(f"no article produced a pair, so {output} was not written\n{report}")
    pair_rows = (
        _make_pair_row(article, outcome, report, is_conversational=conversational)
        for article, outcome in zip(articles, outcomes, strict=True)
        if "dropped" not in outcome
    )
    writers.write_records(output, pair_rows)
    return report


def _validate_arguments(
    *, pair_type: str, max_article_count: int | None, max_length: int, min_words: int | None
) -> None:
    if pair_type not in PAIR_TYPES:
        raise UserError(f"--pairs must be one of {', '.join(PAIR_TYPES)}, not {pair_type!r}")
    for flag_name, flag_value, min_value in (
        ("limit", max_article_count, 1),
        ("max_length", max_length, 1),
        ("min_words", min_words, 0),
    ):
        if flag_value is not None and flag_value < min_value:
            raise UserError(f"--{flag_name} must be at least {min_value}, not {flag_value}")


def _edit_summaries(
    articles: Sequence[Article],
    summaries: Iterable[str],
    *,
    recognizer: EntityRecognizer,
    editor: Editor,
    batch_size: int,
) -> Iterator[_Outcome]:
    """Yields the outcome of editing the summary of each article."""
    article_summary_pairs = zip(articles, summaries, strict=True)
    while batch := list(itertools.islice(article_summary_pairs, batch_size)):
        entity_lists = recognizer.extract_entities([summary for _, summary in batch])
        requests = [
            EditRequest(article.text, summary, entities)
            for (article, summary), entities in zip(batch, entity_lists, strict=True)
        ]
        edits = iter(editor.edit_summaries([request for request in requests if request.entities]))
        for request in requests:
            if request.entities:
                yield _make_outcome(request, next(edits))
            else:
                yield _make_outcome(request, SkipReason.NO_ENTITY if request.summary else SkipReason.NO_SUMMARY)


def _make_outcome(request: EditRequest, edit: Edit | SkipReason) -> _Outcome:
    if isinstance(edit, SkipReason):
        return {"summary": request.summary, "dropped": edit}
    # An addition that is absent from the full article is also absent from the summarizer's truncated article.
    validation_result = validate_edit(request.article, request.summary, edit.text)
    outcome_key = "dropped" if isinstance(validation_result, SkipReason) else "addition"
    return {"summary": request.summary, "entity": edit.entity.text, "edited": edit.text, outcome_key: validation_result}


def _write_outcomes(
    edit_log: ResumableWriter,
    articles: Sequence[Article],
    *,
    eligibility_mask: Sequence[bool],
    pending_outcomes: Iterator[_Outcome],
) -> None:
    """Appends a row for each article that is not in `edit_log`. `pending_outcomes` has only eligible articles."""
    article_indices = range(edit_log.completed_row_count, len(articles))
    progress_bar = create_progress_bar(len(articles), "article", initial=article_indices.start, items=article_indices)
    for article_index in progress_bar:
        outcome = next(pending_outcomes) if eligibility_mask[article_index] else {"dropped": SkipReason.SHORT_REFERENCE}
        edit_log.add_row({"where": articles[article_index].record.source_location, **outcome})


def _count_skip_reasons(outcomes: Sequence[_Outcome]) -> dict[str, int]:
    """Returns the nonzero count of each skip reason, in the order of `SkipReason`."""
    reason_counts = collections.Counter(outcome.get("dropped") for outcome in outcomes)
    return {reason.value: reason_counts[reason] for reason in SkipReason if reason_counts[reason]}


def _make_pair_row(
    article: Article, outcome: _Outcome, report: CorruptionReport, *, is_conversational: bool
) -> dict[str, Any]:
    """Returns the output row of a pair, followed by the input columns other than the article's text."""

    def format_message(role: str, message_text: str) -> str | list[dict[str, str]]:
        return [{"role": role, "content": message_text}] if is_conversational else message_text

    chosen_summary = article.reference_summary if report.kind == "paper" else outcome["summary"]
    pair_row = {
        "prompt": format_message("user", build_summary_prompt(article.text).text),
        "chosen": format_message("assistant", chosen_summary),
        "rejected": format_message("assistant", outcome["edited"]),
        "context": article.text,
        "entity": outcome["entity"],
        "addition": outcome["addition"],
        "recogniser": report.recogniser,
        "editor": report.editor,
    }
    input_fields = {column: cell_value for column, cell_value in article.record.items() if cell_value != article.text}
    conflicting_columns = [column for column in input_fields if column in pair_row or column in _TRL_RESERVED_COLUMNS]
    pair_row |= {column: cell_value for column, cell_value in input_fields.items() if column not in conflicting_columns}
    for column in conflicting_columns:
        preserve_conflicting_column(pair_row, column, input_fields[column])
    return pair_row
