"""The task of a user's rows or chat logs, which is read lazily so that memory does not grow with the file."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxsyn.data.rows import cells, logged_replies
from jaxsyn.data.rows.logged_replies import LOGGED_COLUMN
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.tasks import loaders
from jaxsyn.data.types import Example
from jaxsyn.errors import UserError
from jaxsyn.records.column_names import MESSAGE_COLUMNS
from jaxsyn.records.reader import read_records
from jaxsyn.records.record import Record

logger = logging.getLogger(__name__)

MAX_GROUP_COUNT = 100
BLANK_GROUP = "(blank)"
_CONTROL_OR_SPACE_PATTERN = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")  # a group is printed in a terminal


class CustomTask:
    """The examples of a file, directory or Hub dataset of rows. Each iteration reads the source again.

    Args:
        data: The source of the rows, in any layout.
        response_columns: The columns that contain replies to evaluate. "logged" is a chat log's final assistant turn,
            or else the row's response column.
        group_by: A column whose values partition the results. "metadata.topic" is a field of an object.
        columns: Maps field names to the column names of `data`.
        limit: The maximum number of rows.

    Raises:
        UserError: If a row is invalid, or if no row has a value in `group_by` or in one of `response_columns`.
    """

    def __init__(
        self,
        data: str | Path | None,
        *,
        response_columns: Sequence[str] = (),
        group_by: str | None = None,
        columns: Mapping[str, str] | None = None,
        limit: int | None = None,
    ) -> None:
        if isinstance(response_columns, str) or not all(response_columns):
            raise UserError(f"response_columns must be a list of column names, not {response_columns!r}")
        if limit is not None and limit < 1:
            raise UserError(f"limit must be at least 1, not {limit}")
        self.group_by = group_by
        self._data_source = loaders.resolve_source("custom", data)
        self._response_columns = tuple(response_columns)
        self._column_mapping = columns
        # Later iterations ignore the rows that are appended to a log during the evaluation.
        self._row_count = self._validate_rows(limit)

    def __len__(self) -> int:
        return self._row_count

    def __iter__(self) -> Iterator[Example]:
        row_reader = self._create_row_reader()
        return (self._read_example(record, row_reader) for record in self._read_records(self._row_count))

    def _create_row_reader(self) -> RowReader:
        return RowReader("score" if self._response_columns else "evaluate", response_columns=self._response_columns)

    def _read_records(self, max_row_count: int | None) -> Iterator[Record]:
        required_columns = [column_name for column_name in self._response_columns if column_name != LOGGED_COLUMN]
        records = read_records(self._data_source, columns=self._column_mapping, required=required_columns, split="test")
        return itertools.islice(records, max_row_count)

    def _read_example(self, record: Record, row_reader: RowReader) -> Example:
        example = loaders.assign_source_group(row_reader.read_example(record))
        return dataclasses.replace(example, group=_read_group(record, self.group_by)) if self.group_by else example

    def _validate_rows(self, max_row_count: int | None) -> int:
        """Parses every row, logs the layouts and the replies that are not evaluated, and returns the row count."""
        row_reader = self._create_row_reader()
        row_count = unevaluated_row_count = 0
        unevaluated_columns: dict[str, None] = {}
        absent_columns = set(self._response_columns)
        groups: set[str] = set()
        for record in self._read_records(max_row_count):
            example = self._read_example(record, row_reader)
            row_count += 1
            absent_columns -= {column_name for column_name, reply in example.logged_replies if not reply.error}
            if column_names := self._find_unevaluated_columns(record):
                unevaluated_row_count += 1
                unevaluated_columns |= dict.fromkeys(column_names)
            groups.add(example.group)
            if len(groups) > MAX_GROUP_COUNT:
                raise UserError(
                    f"{record.source_location}: group_by={self.group_by!r} has more than {MAX_GROUP_COUNT} distinct "
                    "values; specify a column of categories"
                )
        if absent_columns:
            raise UserError(
                f"{self._data_source}: no row has a text response in {min(absent_columns)!r}. --response_columns takes "
                f"column names, or {LOGGED_COLUMN!r} for a chat log's final assistant turn; the last row has the "
                f"columns {record.format_column_names()}"
            )
        if groups == {BLANK_GROUP}:
            raise UserError(
                f"{self._data_source}: no row has a value in group_by={self.group_by!r}; the last row has the columns "
                f"{record.format_column_names()}"
            )
        row_reader.log_layouts(self._data_source)
        if unevaluated_columns:
            logger.warning(
                f"{self._data_source}: {unevaluated_row_count:,} of {row_count:,} rows contain a logged reply that is "
                "not evaluated (a final assistant turn serves as the reference answer). To evaluate it, specify "
                f"--response_columns={','.join([*self._response_columns, *unevaluated_columns])}"
            )
        return row_count

    def _find_unevaluated_columns(self, record: Record) -> list[str]:
        column_names = logged_replies.find_response_columns(record)
        evaluated_columns = {record.find_column(column_name) or column_name for column_name in self._response_columns}
        if evaluated_columns.intersection(MESSAGE_COLUMNS):
            evaluated_columns.add(LOGGED_COLUMN)
        unevaluated_columns = [column_name for column_name in column_names if column_name not in evaluated_columns]
        is_first_column_logged = LOGGED_COLUMN in evaluated_columns and LOGGED_COLUMN not in column_names
        return unevaluated_columns[1:] if is_first_column_logged else unevaluated_columns


def detect_response_columns(
    data: str | Path | None, *, columns: Mapping[str, str] | None = None, limit: int | None = None
) -> list[str]:
    """Returns the `response_columns` of the logged replies in `data`, or [] if no row contains a reply."""
    response_columns = []
    records = read_records(loaders.resolve_source("custom", data), columns=columns, split="test")
    for record in itertools.islice(records, limit):
        if len(column_names := logged_replies.find_response_columns(record)) > 1:
            return column_names
        if column_names:
            response_columns = [LOGGED_COLUMN]
    return response_columns


def _read_group(record: Record, column_path: str) -> str:
    """Returns the value at `column_path` as text. A list, such as a list of tags, is one group."""
    column_name, *field_names = [column_path] if record.find_column(column_path) else column_path.split(".")
    cell_value: Any = record.get(record.find_column(column_name) or column_name)
    for field_name in field_names:
        cell_value = cells.decode_cell(cell_value)
        cell_value = cell_value.get(field_name) if isinstance(cell_value, dict) else None
    elements = cell_value if isinstance(cell_value, list) else [cell_value]
    group_text = ", ".join(str(element) for element in elements if element is not None)
    return _CONTROL_OR_SPACE_PATTERN.sub(" ", group_text).strip() or BLANK_GROUP
