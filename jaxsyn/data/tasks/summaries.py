"""Articles and summaries, with the splits and the length filter of Galeshchuk's entity-embellishment paper."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxsyn.errors import UserError
from jaxsyn.records import sources
from jaxsyn.records.reader import read_records
from jaxsyn.records.record import Record

PAPER_MIN_WORDS = 20


@dataclasses.dataclass(frozen=True)
class _SplitSlice:
    """The rows `[start_index:stop_index]` of a published split."""

    published_split: str
    start_index: int = 0
    stop_index: int | None = None


_PAPER_SPLITS = {
    "train": _SplitSlice("train", stop_index=10_000),
    "test": _SplitSlice("test", stop_index=3_000),
    "alignment": _SplitSlice("test", start_index=3_000),
    "validation": _SplitSlice("validation"),
}
SPLITS = (*_PAPER_SPLITS, "all")


def has_min_words(summary: str | None, min_words: int = PAPER_MIN_WORDS) -> bool:
    """Returns whether `summary` passes the paper's filter, which removes a DPO bias toward short gold summaries."""
    return len((summary or "").split()) >= min_words


def read_summary_records(
    data_source: str | Path, split_name: str = "all", *, columns: Mapping[str, str] | None = None
) -> Iterator[Record]:
    """Yields the records of `split_name`, one of `SPLITS`.

    XL-Sum (`xlsum:LANGUAGE` or its published files) is sliced as in the paper: "train" is the first 10,000 rows of
    its train split, "test" the first 3,000 rows of its test split, and "alignment" the remaining test rows. For any
    other dataset, the entire matching split is read ("validation" for "alignment"). "all" is never sliced.

    Raises:
        UserError: If `split_name` is unknown or has no rows.
    """
    if split_name not in SPLITS:
        raise UserError(f"there is no split {split_name!r}; choose from {', '.join(SPLITS)}")
    split_slice = _PAPER_SPLITS.get(split_name, _SplitSlice("train"))
    records = read_records(data_source, columns=columns, split=split_slice.published_split)
    first_record = next(records)
    records = itertools.chain([first_record], records)
    if not _is_published_xlsum_split(data_source, first_record, split_slice.published_split):
        # The entire test split of other datasets is used for evaluation, so "alignment" must not use that split.
        yield from (
            read_records(data_source, columns=columns, split="validation") if split_name == "alignment" else records
        )
        return
    has_records = False
    for record in itertools.islice(records, split_slice.start_index, split_slice.stop_index):
        has_records = True
        yield record
    if not has_records:
        raise UserError(
            f"{data_source}: the {split_name} split starts after row {split_slice.start_index:,}, "
            "but there are no more rows"
        )


def _is_published_xlsum_split(data_source: str | Path, first_record: Record, published_split: str) -> bool:
    """Returns whether `data_source` is the published XL-Sum split, as opposed to a subset or another dataset."""
    if hub_dataset := sources.parse_hub_dataset(data_source):
        return str(data_source).startswith("xlsum:") and hub_dataset.split is None
    file_path = Path(first_record.source_location.rpartition(":")[0])
    has_xlsum_columns = set(first_record) >= {"id", "url", "title", "summary", "text"}
    is_xlsum_record = has_xlsum_columns and "bbc." in str(first_record["url"])
    return is_xlsum_record and sources.infer_split(Path(file_path.name)) == published_split
