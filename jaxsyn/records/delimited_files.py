"""A streaming reader of CSV and TSV files, with delimiter detection."""

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxsyn.errors import UserError
from jaxsyn.records import cell_escaping, table_headers, text_files
from jaxsyn.records.column_names import FieldPredicate
from jaxsyn.records.table_headers import LocatedRows, NumberedRow
from jaxsyn.records.text_files import MAX_ROW_CHARACTERS

_DELIMITERS = ",;\t|"


def read_delimited_rows(file_path: Path, is_field: FieldPredicate, default_delimiter: str) -> LocatedRows:
    """Yields the source location and the cells by column name of each data row.

    Args:
        file_path: The delimited text file.
        is_field: Returns whether a column name is recognized.
        default_delimiter: The delimiter to use unless another delimiter produces a header with a higher score.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    candidate_delimiters = dict.fromkeys(default_delimiter + _DELIMITERS)
    headers_by_delimiter = {
        delimiter: _detect_header(file_path, delimiter, is_field) for delimiter in candidate_delimiters
    }
    delimiter = max(
        headers_by_delimiter,
        key=lambda candidate_delimiter: _score_header(headers_by_delimiter[candidate_delimiter], is_field),
    )
    header_line_number, column_names = headers_by_delimiter[delimiter]
    column_count = len(column_names)
    has_space_after_delimiter = column_count > 1 and all(
        column_name.startswith(" ") for column_name in column_names[1:]
    )
    rows = _parse_rows(file_path, delimiter, skip_initial_space=has_space_after_delimiter)
    # Tab- and pipe-delimited files are often written without quoting. A quoted header indicates that quoting is used.
    if delimiter in "\t|" and column_count > 1 and not _read_line(file_path, header_line_number).startswith('"'):
        rows = _reject_merged_lines(file_path, rows, delimiter, column_count=column_count)
    yield from table_headers.assign_column_names(file_path, rows, is_field, is_delimited=True)


def _detect_header(file_path: Path, delimiter: str, is_field: FieldPredicate) -> NumberedRow:
    """Returns the header that results from parsing with `delimiter`, or (0, []) if no row can be parsed."""
    rows = table_headers.skip_empty_rows(_parse_rows(file_path, delimiter, skip_initial_space=False))
    leading_rows: list[NumberedRow] = []
    with contextlib.suppress(UserError):  # a wrong delimiter causes quoting errors
        leading_rows.extend(itertools.islice(rows, table_headers.MAX_HEADER_SEARCH_ROWS))
    if not leading_rows:
        return 0, []
    return leading_rows[table_headers.find_header_index(leading_rows, is_field)]


def _score_header(header: NumberedRow, is_field: FieldPredicate) -> tuple[int, ...]:
    """Returns a sort key that ranks by recognized names, multiple columns, an earlier line and the column count."""
    line_number, column_names = header
    field_count = table_headers.count_fields([column_name.strip(' "') for column_name in column_names], is_field)
    return field_count, len(column_names) > 1, -line_number, len(column_names)


def _parse_rows(file_path: Path, delimiter: str, *, skip_initial_space: bool) -> Iterator[NumberedRow]:
    lines = text_files.read_lines(file_path)
    csv_reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=skip_initial_space)
    line_number = 1
    try:
        for cells in csv_reader:
            yield line_number, [cell_escaping.from_csv_cell(cell) for cell in cells]
            line_number = csv_reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise UserError(
                f"{file_path}:{line_number}: a cell is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
            ) from None
        raise UserError(
            f"{file_path}:{line_number}: a quoted cell is not closed properly ({error}); "
            "double each quote inside a cell"
        ) from None


def _read_line(file_path: Path, line_number: int) -> str:
    return next(itertools.islice(text_files.read_lines(file_path), line_number - 1, None))


def _reject_merged_lines(
    file_path: Path, rows: Iterable[NumberedRow], delimiter: str, *, column_count: int
) -> Iterator[NumberedRow]:
    """Yields `rows`, and raises `UserError` for a quoted cell that spans lines of which each is a complete row."""
    for line_number, cells in rows:
        row_text = delimiter.join(cells)
        physical_lines = [line for line in row_text.split("\n") if line.strip()]
        if len(physical_lines) > 1 and all(line.count(delimiter) == column_count - 1 for line in physical_lines):
            last_line_number = line_number + row_text.count("\n")
            raise UserError(
                f"{file_path}:{line_number}: a quote opens a cell that ends on line {last_line_number}, but each of "
                f"those lines is also a complete row of {column_count} cells. If the quote is text, enclose its cell "
                "in quotes and double the quote. If the lines are one cell, enclose the column names in quotes too"
            )
        yield line_number, cells
