"""Readers of labeled responses: RAGTruth, FaithBench, SummEdits, XEnt, QAGS, MEMERAG, or a user's table."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.grounding.verdicts import Claim
from jaxsyn.records import reader, sources
from jaxsyn.records.record import Record, truncate_repr
from jaxsyn.storage import paths

logger = logging.getLogger(__name__)

_LABEL_VALUES = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


@dataclasses.dataclass(frozen=True)
class LabeledExample:
    """A response with its ground-truth label.

    Attributes:
        dataset_name: The dataset under which the example's metrics are reported.
        claim: The response with its context and query.
        is_hallucinated: The ground-truth label of `claim`.
        source_location: The file and line that the example was read from.
        is_published: Whether the example is from a public dataset rather than a user's table.
        hallucinated_ranges: The (start, end) offsets of all unsupported text in the response; empty if unknown.
    """

    dataset_name: str
    claim: Claim
    is_hallucinated: bool
    source_location: str
    is_published: bool = True
    hallucinated_ranges: tuple[tuple[int, int], ...] = ()


def assign_split(document: str) -> str:
    """Returns "test" or "development" from the hash of `document`, so all responses to it share a split."""
    digest = hashlib.sha256(" ".join(document.split()).encode()).digest()
    return "test" if digest[0] % 2 else "development"


def parse_label(record: Record, column_name: str) -> bool:
    """Returns the boolean in the non-blank cell `record[column_name]`, or raises UserError."""
    label = _LABEL_VALUES.get(str(record[column_name]).strip().lower())
    if label is None:
        raise UserError(
            f"{record.source_location}: {column_name!r} must be true/false, yes/no, 1/0 or blank, "
            f"not {truncate_repr(record[column_name])}"
        )
    return label


def read_labeled_examples(
    data_source: str | Path, column_mapping: Mapping[str, str] | None = None
) -> Iterator[LabeledExample]:
    """Yields the examples of `data_source` (a file, directory or Hub dataset), detecting the schema of each row."""
    unlabeled_count = 0
    for record in _read_source_records(data_source, column_mapping):
        label_column = record.find_column("hallucinated")
        if label_column is None:
            yield from _parse_published_record(record)
        elif record.has_value(label_column):
            yield _parse_user_record(record, label_column, Path(data_source).name)
        else:
            unlabeled_count += 1
    if unlabeled_count:
        logger.info("%s: skipped %d rows whose label is blank", data_source, unlabeled_count)


def _read_source_records(data_source: str | Path, column_mapping: Mapping[str, str] | None) -> Iterator[Record]:
    source_path = Path(data_source).expanduser()
    if (source_path / "source_info.jsonl").is_file():
        yield from _join_ragtruth_files(source_path)
        return
    # `assign_split` determines the split, so a directory's train and test files are both read.
    file_paths = paths.list_visible_files(source_path) if source_path.is_dir() else []
    data_paths = [file_path for file_path in file_paths if sources.get_file_format(file_path)]
    if not data_paths:
        yield from reader.read_records(data_source, columns=column_mapping)
    for data_path in data_paths:
        yield from reader.read_records(data_path, columns=column_mapping)


def _join_ragtruth_files(dataset_directory: Path) -> Iterator[Record]:
    """Joins RAGTruth's two original files on `source_id`, into the schema of FaithJudge's copy."""
    source_records = reader.read_records(dataset_directory / "source_info.jsonl", required=("source_id", "source_info"))
    source_info_by_id = {str(record["source_id"]): record["source_info"] for record in source_records}
    for record in reader.read_records(dataset_directory / "response.jsonl", required=("source_id",)):
        source_id = str(record["source_id"])
        if source_id not in source_info_by_id:
            raise UserError(f"{record.source_location}: source_info.jsonl has no source_id {source_id}")
        yield Record({"source": source_info_by_id[source_id], "responses": [record]}, record.source_location)


def _parse_user_record(record: Record, label_column: str, dataset_name: str) -> LabeledExample:
    label = parse_label(record, label_column)
    query = record.get_text("query") if record.has_value("query") else ""
    claim = Claim(record.get_nonblank_text("context"), record.get_text("response"), query)
    hallucinated_ranges = _locate_hallucinated_text(record, claim.response) if label else ()
    return LabeledExample(
        dataset_name, claim, label, record.source_location, is_published=False, hallucinated_ranges=hallucinated_ranges
    )


def _locate_hallucinated_text(record: Record, response: str) -> tuple[tuple[int, int], ...]:
    """Returns the range in `response` of each line of the optional column `hallucinated_text`."""
    if not record.has_value("hallucinated_text"):
        return ()
    text_ranges = []
    for line in filter(None, map(str.strip, record.get_text("hallucinated_text").splitlines())):
        start_offset = response.find(line)
        if start_offset < 0:
            raise UserError(
                f"{record.source_location}: 'hallucinated_text' has {truncate_repr(line)}, which the response lacks: "
                "copy the text exactly, or leave the cell blank"
            )
        text_ranges.append((start_offset, start_offset + len(line)))
    return tuple(text_ranges)


def _parse_published_record(record: Record) -> list[LabeledExample]:
    for dataset_name, (field_names, parse_record) in _PUBLISHED_SCHEMAS.items():
        if field_names <= record.keys():
            try:
                return list(parse_record(record))
            except (KeyError, TypeError, AttributeError) as error:
                raise UserError(
                    f"{record.source_location}: the row does not match the schema of {dataset_name} ({error!r})"
                ) from error
    raise record.make_missing_column_error("'hallucinated' label", "hallucinated")


def _parse_ragtruth_record(record: Record) -> Iterator[LabeledExample]:
    source_info = record["source"]
    query = ""
    if isinstance(source_info, str):
        task_name, context = "summaries", source_info
    elif "passages" in source_info:
        task_name, context = "QA", _get_nested_text(source_info, "passages", record)
        query = _get_nested_text(source_info, "question", record)
    else:
        task_name, context = "data-to-text", json.dumps(source_info, ensure_ascii=False)
    for response in record["responses"]:
        claim = Claim(context, _get_nested_text(response, "response", record), query)
        text_ranges = tuple((span["start"], span["end"]) for span in response["labels"] if "start" in span)
        yield LabeledExample(
            f"RAGTruth {task_name}",
            claim,
            bool(response["labels"]),
            record.source_location,
            hallucinated_ranges=text_ranges,
        )


def _parse_faithbench_record(record: Record) -> Iterator[LabeledExample]:
    """Labels a summary as hallucinated if any span is "Unwanted"; "Benign" and "Questionable" are ignored."""
    is_hallucinated = any(label.startswith("Unwanted") for span in record["annotations"] for label in span["label"])
    claim = Claim(record.get_text("source"), record.get_text("summary"))
    yield LabeledExample("FaithBench", claim, is_hallucinated, record.source_location)


def _parse_summedits_record(record: Record) -> Iterator[LabeledExample]:
    is_hallucinated = {0: True, 1: False}[record["label"]]
    claim = Claim(record.get_text("doc"), record.get_text("summary"))
    yield LabeledExample("SummEdits", claim, is_hallucinated, record.source_location)


def _parse_xent_record(record: Record) -> Iterator[LabeledExample]:
    """Labels a summary as hallucinated if any entity is absent from the article, even a factual entity."""
    is_hallucinated = any(entity["label"] != "Non-hallucinated" for entity in record["entities"])
    claim = Claim(record.get_text("source"), record.get_text("prediction"))
    yield LabeledExample("XEnt", claim, is_hallucinated, record.source_location)


def _parse_qags_record(record: Record) -> Iterator[LabeledExample]:
    """Labels a summary as hallucinated if the majority vote on any sentence is "no"."""
    sentences = record["summary_sentences"]
    sentence_votes = [[vote["response"] for vote in sentence["responses"]] for sentence in sentences]
    is_hallucinated = any(votes.count("no") > votes.count("yes") for votes in sentence_votes)
    summary = " ".join(_get_nested_text(sentence, "sentence", record) for sentence in sentences)
    yield LabeledExample("QAGS", Claim(record.get_text("article"), summary), is_hallucinated, record.source_location)


def _parse_memerag_record(record: Record) -> Iterator[LabeledExample]:
    """Labels an answer as hallucinated if any sentence is "Not Supported"."""
    is_hallucinated = any(sentence["factuality"] == "Not Supported" for sentence in record["answer"])
    context = "\n\n".join(_get_nested_text(passage, "text", record) for passage in record["context"])
    response = " ".join(_get_nested_text(sentence, "sentence", record) for sentence in record["answer"])
    claim = Claim(context, response, record.get_text("query"))
    yield LabeledExample("MEMERAG", claim, is_hallucinated, record.source_location)


def _get_nested_text(nested_object: Any, field_name: str, parent_record: Record) -> str:
    return Record(nested_object.items(), parent_record.source_location).get_text(field_name)


_PUBLISHED_SCHEMAS = {
    "RAGTruth": ({"source", "responses"}, _parse_ragtruth_record),
    "FaithBench": ({"source", "summary", "annotations"}, _parse_faithbench_record),
    "SummEdits": ({"doc", "summary", "label", "edit_types"}, _parse_summedits_record),
    "XEnt": ({"source", "prediction", "entities"}, _parse_xent_record),
    "QAGS": ({"article", "summary_sentences"}, _parse_qags_record),
    "MEMERAG": ({"query_id", "query", "context", "answer"}, _parse_memerag_record),
}
