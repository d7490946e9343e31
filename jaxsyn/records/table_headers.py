"""Detection of a table's header row below any title or export metadata, and conversion of its rows to dictionaries."""

import collections
import dataclasses
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.records.column_names import FieldPredicate

logger = logging.getLogger(__name__)

NumberedRow = tuple[int, Sequence[Any]]  # a row's line number and its cells
LocatedRows = Iterator[tuple[str, dict[str, Any]]]  # each row's source location and its cells by column name

MAX_HEADER_SEARCH_ROWS = 20
_MAX_FIELD_NAME_LENGTH = 199
# A column label has at most 61 characters, contains a letter and does not end with sentence punctuation.
_LABEL_PATTERN = re.compile(r"(?=.*[^\W\d]).{0,60}[^.?!\n]")


@dataclasses.dataclass(frozen=True)
class _RowShape:
    line_number: int
    nonempty_cell_count: int
    width: int  # the number of cells up to the last non-empty cell
    field_count: int
    has_only_labels: bool


def assign_column_names(
    file_path: Path, rows: Iterable[NumberedRow], is_field: FieldPredicate, *, is_delimited: bool
) -> LocatedRows:
    """Detects the header of `rows`, and yields each non-empty row below the header as a dictionary.

    Args:
        file_path: The table's file, for source locations.
        rows: All rows of the table.
        is_field: Returns whether a column name is recognized.
        is_delimited: Whether the file is delimited text, in which a single-cell row is a parsing error.

    Raises:
        UserError: If two columns have the same name, or a row does not match the header.
    """
    rows = skip_empty_rows(rows)
    leading_rows = list(itertools.islice(rows, MAX_HEADER_SEARCH_ROWS))
    if not leading_rows:
        return
    header_index = find_header_index(leading_rows, is_field)
    header_line_number, header_cells = leading_rows[header_index]
    column_names = [str(cell).strip() for cell in header_cells]
    if header_index:
        logger.info("%s: the header is on line %d; the preceding lines are skipped", file_path, header_line_number)
    for column_name, occurrence_count in collections.Counter(column_names).items():
        if column_name and occurrence_count > 1:
            raise UserError(
                f"{file_path}:{header_line_number}: two columns are named {column_name!r}; rename one column"
            )
    column_count = len(column_names)
    for line_number, cells in itertools.chain(leading_rows[header_index + 1 :], rows):
        has_extra_cells = _count_nonempty_cells(cells[column_count:]) > 0
        # Some programs omit trailing empty cells, but a single cell is a comment or follows an unquoted line break.
        is_fragment = is_delimited and len(cells) == 1 < _count_nonempty_cells(column_names)
        if has_extra_cells or is_fragment:
            raise UserError(
                f"{file_path}:{line_number}: the row has {len(cells)} cell(s) but the header on line "
                f"{header_line_number} has {column_count}; name every column, and quote text that contains the "
                "delimiter or a line break"
            )
        if cells == header_cells and column_count > 1:  # concatenated files repeat the header
            continue
        named_cells = itertools.zip_longest(column_names, cells[:column_count], fillvalue="")
        row = {
            column_name or f"column_{column_number}": cell
            for column_number, (column_name, cell) in enumerate(named_cells, 1)
            if column_name or cell != ""
        }
        yield f"{file_path}:{line_number}", row


def find_header_index(rows: Sequence[NumberedRow], is_field: FieldPredicate) -> int:
    """Returns the header's index in `rows`, which are a table's first non-empty rows.

    The first row is the header unless its shape indicates a preamble to a later row. Field names alone are
    insufficient, because data rows also contain words such as "summary".
    """
    row_shapes = [_measure_row(row, is_field) for row in rows]
    header_index = 0
    for row_index in range(1, len(row_shapes)):
        if _is_preamble(
            row_shapes[header_index],
            row_shapes[row_index],
            previous_row=row_shapes[row_index - 1],
            following_rows=row_shapes[row_index + 1 :],
        ):
            header_index = row_index
    return header_index


def skip_empty_rows(rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    """Returns an iterator over the rows that have a non-empty cell."""
    return (row for row in rows if any(map(_is_nonempty, row[1])))


def count_fields(cells: Iterable[Any], is_field: FieldPredicate) -> int:
    """Returns the number of cells that contain a recognized column name."""
    return sum(isinstance(cell, str) and len(cell) <= _MAX_FIELD_NAME_LENGTH and is_field(cell) for cell in cells)


def _count_nonempty_cells(cells: Iterable[Any]) -> int:
    return sum(map(_is_nonempty, cells))


def _is_nonempty(cell: Any) -> bool:
    return not isinstance(cell, str) or (bool(cell) and not cell.isspace())


def _is_label(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_LABEL_PATTERN.fullmatch(cell.strip()))


def _measure_row(row: NumberedRow, is_field: FieldPredicate) -> _RowShape:
    line_number, cells = row
    nonempty_cells = {column_index: cell for column_index, cell in enumerate(cells) if _is_nonempty(cell)}
    return _RowShape(
        line_number=line_number,
        nonempty_cell_count=len(nonempty_cells),
        width=max(nonempty_cells, default=-1) + 1,
        field_count=count_fields(cells, is_field),
        has_only_labels=all(map(_is_label, nonempty_cells.values())),
    )


def _is_preamble(
    row: _RowShape, candidate_header: _RowShape, *, previous_row: _RowShape, following_rows: Sequence[_RowShape]
) -> bool:
    """Returns whether `row` is a title or metadata above `candidate_header`.

    `previous_row` and `following_rows` are the non-empty rows before and after `candidate_header`.
    """
    if not candidate_header.field_count:
        return not row.field_count and row.nonempty_cell_count == 1 < candidate_header.nonempty_cell_count
    if row.width < candidate_header.width:
        if candidate_header.field_count != row.field_count:
            return candidate_header.field_count > row.field_count
        # If most following rows are not wider than `row`, `candidate_header` is data with an unquoted delimiter.
        wider_row_count = sum(row_shape.width > row.width for row_shape in following_rows)
        return candidate_header.has_only_labels and (
            row.nonempty_cell_count == 1 or 2 * wider_row_count > len(following_rows)
        )
    if not row.field_count:
        return candidate_header.has_only_labels or not row.has_only_labels or row.nonempty_cell_count == 1
    is_after_empty_row = candidate_header.line_number > previous_row.line_number + 1 and previous_row.has_only_labels
    return (
        is_after_empty_row
        and row.field_count == 1 < candidate_header.field_count == candidate_header.nonempty_cell_count
    )
