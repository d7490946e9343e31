"""The loaders that convert each evaluation task's dataset to examples."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxsyn.data import prompts
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.tasks import squad, summaries
from jaxsyn.data.types import Example, Prompt
from jaxsyn.errors import UserError
from jaxsyn.records import sources
from jaxsyn.records.reader import read_records
from jaxsyn.records.record import Record
from jaxsyn.storage import fingerprint, paths

logger = logging.getLogger(__name__)

_ColumnMapping = Mapping[str, str] | None

_QMSUM_TOKEN_LIMIT = 1800
_ACI_FILE_STEMS = ("train", "valid", "clinicalnlp_taskB_test1", "clinicalnlp_taskC_test2", "clef_taskC_test3")
_ACI_QUERY = (
    "Summarize the conversation to generate a clinical note with four sections: "
    "HISTORY OF PRESENT ILLNESS, PHYSICAL EXAM, RESULTS, ASSESSMENT AND PLAN."
)
_DEFAULT_SOURCES = {"msmarco": "microsoft/ms_marco", "squad": "rajpurkar/squad"}
_SOURCE_HINTS = {
    "msmarco": "--data=microsoft/ms_marco, or dev_v2.1.json.gz from https://microsoft.github.io/msmarco",
    "qmsum": "data/ALL/jsonl/train.jsonl, or the directory data/ALL, from https://github.com/Yale-LILY/QMSum",
    "aci": "the directory data/challenge_data from https://github.com/wyim/aci-bench",
    "squad": "--data=rajpurkar/squad, or dev-v1.1.json from https://rajpurkar.github.io/SQuAD-explorer",
    "summaries": "--data=xlsum:LANGUAGE, files from https://github.com/csebuetnlp/xl-sum, or any article table",
    "custom": "chat logs, or a table with the columns context and query, and optionally reference",
}


def resolve_source(task_name: str, requested_source: str | Path | None) -> str | Path:
    """Returns `requested_source` or the task's default source, which must be a Hub ID or an existing path."""
    data_source = requested_source or _DEFAULT_SOURCES.get(task_name)
    if not data_source:
        raise UserError(f"the {task_name} task requires --data: {_SOURCE_HINTS[task_name]}")
    if not sources.parse_hub_dataset(data_source):
        try:
            sources.get_existing_path(data_source)
        except UserError as error:
            raise UserError(f"{error}; the {task_name} task reads {_SOURCE_HINTS[task_name]}") from None
    return data_source


def assign_source_group(example: Example) -> Example:
    """Returns `example` with a `source_group`, which defaults to the fingerprint of its context."""
    if example.source_group:
        return example
    source_group = fingerprint.compute_fingerprint(example.prompt.context or example.prompt.text)
    return dataclasses.replace(example, source_group=source_group)


def read_summary_examples(
    data_source: str | Path, column_mapping: _ColumnMapping, max_row_count: int | None
) -> list[Example]:
    """Returns the first `max_row_count` articles of the test split as summarization examples."""
    records = itertools.islice(
        summaries.read_summary_records(data_source, "test", columns=column_mapping), max_row_count
    )
    return [conversation.to_example() for conversation in RowReader("summarize").read_rows(records, data_source)]


def read_benchmark_examples(
    task_name: str, data_source: str | Path, *, column_mapping: _ColumnMapping, count_tokens: Callable[[str], int]
) -> list[Example]:
    """Returns all examples of `task_name` ("msmarco", "qmsum", "aci" or "squad"). Raises UserError for no examples."""
    if task_name == "qmsum":
        examples = list(_read_qmsum(data_source, column_mapping, count_tokens))
    else:
        read_examples = {"msmarco": _read_msmarco, "aci": _read_aci, "squad": _read_squad}[task_name]
        examples = list(read_examples(data_source, column_mapping))
    if not examples:
        raise UserError(f"{data_source}: no row passes the filters of the {task_name} task")
    return examples


@contextlib.contextmanager
def _report_schema_errors(task_name: str, record: Record) -> Iterator[None]:
    """Converts errors from accessing `record` to a UserError that names the expected dataset."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{record.source_location}: not {task_name} data ({cause}); the task reads {_SOURCE_HINTS[task_name]}"
        ) from None


def _read_squad(data_source: str | Path, column_mapping: _ColumnMapping) -> Iterator[Example]:
    records = read_records(data_source, columns=column_mapping, split="validation")
    for context, query, answers, source_location in squad.parse_questions(records):
        prompt = prompts.build_passage_prompt(context, query)
        reference_answer = answers[0] if answers else None
        yield Example(prompt, reference_answer, query, answers=answers, source_location=source_location)


def _read_msmarco(data_source: str | Path, column_mapping: _ColumnMapping) -> Iterator[Example]:
    """Yields the queries of type "description" that have at least one selected passage."""
    if data_source == _DEFAULT_SOURCES["msmarco"]:
        data_source = f"{data_source}:v2.1"
    for record in read_records(data_source, columns=column_mapping, split="validation"):
        with _report_schema_errors("msmarco", record):
            passages = record["passages"]
            if isinstance(passages, list):
                passages = {
                    field_name: [passage[field_name] for passage in passages]
                    for field_name in ("is_selected", "passage_text")
                }
            if record["query_type"].lower() != "description" or not any(passages["is_selected"]):
                continue
            context = "\n".join(f"- {passage}" for passage in passages["passage_text"])
            answers = [answer for answer in record["answers"] if answer.strip() not in ("", "No Answer Present.")]
        query = record.get_nonblank_text("query").strip()
        prompt_text = (
            f"The following is a list of passages:\n{context}\n\n"
            f"Using the passages, respond to the following query:\n{query}"
        )
        reference_answer = answers[0] if answers else None
        yield Example(
            Prompt.from_text(prompt_text, context), reference_answer, query, source_location=record.source_location
        )


def _read_qmsum(
    data_source: str | Path, column_mapping: _ColumnMapping, count_tokens: Callable[[str], int]
) -> Iterator[Example]:
    """Yields each specific query whose relevant turns have fewer than `_QMSUM_TOKEN_LIMIT` tokens."""
    meeting_ids: set[str] = set()  # the QMSum repository has several copies of each meeting
    skipped_query_count = 0
    for record in read_records(data_source, columns=column_mapping, split="train"):
        with _report_schema_errors("qmsum", record):
            turns = [f"{turn['speaker']}: {turn['content']}" for turn in record["meeting_transcripts"]]
            queries = [
                (
                    specific_query["query"],
                    specific_query["answer"],
                    _join_relevant_turns(turns, specific_query["relevant_text_span"]),
                )
                for specific_query in record["specific_query_list"]
            ]
        meeting_id = fingerprint.compute_fingerprint(turns)
        if meeting_id in meeting_ids:
            continue
        meeting_ids.add(meeting_id)
        for query, answer, context in queries:
            if count_tokens(context) >= _QMSUM_TOKEN_LIMIT:
                skipped_query_count += 1
                continue
            prompt_text = (
                f"The following is a meeting transcript:\n{context}\n\n"
                f"Using the transcript, respond to the following query:\nQuery: {query}"
            )
            prompt = Prompt.from_text(prompt_text, context)
            yield Example(prompt, answer, query, source_group=meeting_id, source_location=record.source_location)
    if skipped_query_count:
        logger.info(
            "qmsum: skipped %d queries of %d tokens or more, as in the paper", skipped_query_count, _QMSUM_TOKEN_LIMIT
        )


def _join_relevant_turns(turns: list[str], spans: list[list[Any]]) -> str:
    """Joins the turns in `spans`, which are inclusive index ranges that may overlap or be unsorted."""
    turn_indices = {
        turn_index
        for first_index, last_index in spans
        for turn_index in range(len(turns))[int(first_index) : int(last_index) + 1]
    }
    return "\n".join(turns[turn_index] for turn_index in sorted(turn_indices))


def _read_aci(data_source: str | Path, column_mapping: _ColumnMapping) -> Iterator[Example]:
    for file_source in _list_aci_sources(data_source):
        for record in read_records(file_source, columns=column_mapping, required=("dialogue", "note")):
            dialogue = record.get_nonblank_text("dialogue")
            prompt = Prompt.from_text(f"{_ACI_QUERY} The conversation is:\n{dialogue}.", dialogue)
            yield Example(prompt, record.get_text("note"), _ACI_QUERY, source_location=record.source_location)


def _list_aci_sources(data_source: str | Path) -> list[str | Path]:
    """Returns the ACI-Bench files in `data_source`, or `[data_source]` if `data_source` is not a directory."""
    if (
        sources.parse_hub_dataset(data_source)
        or not (data_directory := sources.get_existing_path(data_source)).is_dir()
    ):
        return [data_source]
    paths_by_name = {file_path.name: file_path for file_path in paths.list_visible_files(data_directory)}
    file_names = [f"{file_stem}.csv" for file_stem in _ACI_FILE_STEMS]
    if missing_names := [file_name for file_name in file_names if file_name not in paths_by_name]:
        raise UserError(
            f"{data_directory} is missing {', '.join(missing_names)}; the aci task reads {_SOURCE_HINTS['aci']}"
        )
    return [paths_by_name[file_name] for file_name in file_names]
