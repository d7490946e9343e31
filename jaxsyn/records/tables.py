"""Streaming readers of the binary table formats, xlsx and Parquet."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.records import table_headers, worksheets
from jaxsyn.records.column_names import FieldPredicate
from jaxsyn.records.table_headers import LocatedRows, NumberedRow

_PARQUET_BATCH_SIZE = 256


def read_xlsx_rows(file_path: Path, is_field: FieldPredicate) -> LocatedRows:
    """Yields the source location and the cells by column name of each data row of a workbook's selected sheet."""
    import openpyxl

    with _translate_read_errors(file_path, "an xlsx workbook"), warnings.catch_warnings(action="ignore"):
        workbook = openpyxl.load_workbook(file_path, read_only=True, data_only=True)
    with contextlib.closing(workbook):
        sheet = _select_sheet(file_path, workbook, is_field)
        if sheet is None:
            return
        rows = _enumerate_sheet_rows(file_path, worksheets.read_resolved_rows(file_path, sheet))
        for source_location, row in table_headers.assign_column_names(file_path, rows, is_field, is_delimited=False):
            for column_name, cell in row.items():
                if isinstance(cell, worksheets.TypedCell):
                    row[column_name] = cell.to_record_value(
                        source_location, column_name, is_field=is_field(column_name)
                    )
            yield source_location, row


def read_parquet_rows(file_path: Path) -> LocatedRows:
    """Yields the source location and the cells by column name of each row of a Parquet file."""
    import pyarrow.parquet

    with (
        _translate_read_errors(file_path, "a Parquet file"),
        pyarrow.parquet.ParquetFile(file_path, pre_buffer=False) as parquet_file,
    ):
        rows = (row for batch in parquet_file.iter_batches(batch_size=_PARQUET_BATCH_SIZE) for row in batch.to_pylist())
        for row_number, row in enumerate(rows, 1):
            yield f"{file_path}:{row_number}", row


def _select_sheet(file_path: Path, workbook: Any, is_field: FieldPredicate) -> Any:
    """Returns the visible sheet whose header has the most recognized names, or None if all visible sheets are empty."""
    field_counts_by_title = {}
    for sheet in workbook.worksheets:
        rows = table_headers.skip_empty_rows(_enumerate_sheet_rows(file_path, worksheets.read_rows(sheet)))
        leading_rows = list(itertools.islice(rows, table_headers.MAX_HEADER_SEARCH_ROWS))
        if leading_rows and sheet.sheet_state == "visible":
            _, header_cells = leading_rows[table_headers.find_header_index(leading_rows, is_field)]
            field_counts_by_title[sheet.title] = table_headers.count_fields(header_cells, is_field)
    if not field_counts_by_title:
        return None
    max_field_count = max(field_counts_by_title.values())
    sheet_titles = [
        sheet_title for sheet_title, field_count in field_counts_by_title.items() if field_count == max_field_count
    ]
    if len(sheet_titles) > 1:
        raise UserError(
            f"{file_path}: the sheets {', '.join(map(repr, sheet_titles))} have equally many recognized columns; "
            "hide or delete all but one sheet"
        )
    return workbook[sheet_titles[0]]


def _enumerate_sheet_rows(file_path: Path, rows: Iterator[Sequence[Any]]) -> Iterator[NumberedRow]:
    for row_number in itertools.count(1):
        # The `yield` is outside this block so that the caller's warnings are not suppressed.
        with _translate_read_errors(file_path, "an xlsx workbook"), warnings.catch_warnings(action="ignore"):
            cells = next(rows, None)
        if cells is None:
            return
        yield row_number, cells


@contextlib.contextmanager
def _translate_read_errors(file_path: Path, format_description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the zip, XML and Arrow libraries have no common exception type
        raise UserError(f"{file_path}: cannot be read as {format_description}: {error}") from error
