"""A streaming reader of the cells of an xlsx worksheet, with their number formats, merged ranges and error values."""

import collections
import dataclasses
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.records.cell_escaping import from_xlsx_cell
from jaxsyn.records.number_formats import Temporal, format_value

_FULL_CALCULATION_ON_LOAD_PATTERN = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")


@dataclasses.dataclass(frozen=True)
class TypedCell:
    """A cell that is not plain text. `str` returns its displayed text.

    Attributes:
        value: A number, boolean, date or time; an error such as "#N/A"; or None for a formula with no saved result.
        number_format: The cell's format code.
        coordinate: The cell's address, such as "B2".
    """

    value: Any
    number_format: str
    coordinate: str

    def __str__(self) -> str:
        if isinstance(self.value, bool):
            return str(self.value).upper()
        if isinstance(self.value, int | float | Temporal):
            return format_value(self.value, self.number_format)
        return self.value or ""

    def to_record_value(self, source_location: str, column_name: str, *, is_field: bool) -> Any:
        """Returns the displayed text if `is_field` is true, and otherwise the stored value."""
        cell_description = f"{source_location}: cell {self.coordinate} (column {column_name!r})"
        if self.value is None:
            raise UserError(
                f"{cell_description} is a formula with no saved result; open, recalculate and save the "
                "workbook in a spreadsheet program"
            )
        if not is_field:
            return str(self.value).removesuffix(" 00:00:00") if isinstance(self.value, Temporal) else self.value
        if isinstance(self.value, str):
            raise UserError(
                f"{cell_description} contains the error value {self.value}; correct the cell or delete the row"
            )
        return str(self)


def read_rows(sheet: Any) -> Iterator[list[str | TypedCell]]:
    """Yields every row of a read-only openpyxl worksheet from row 1, with "" for an empty cell."""
    sheet.reset_dimensions()  # some programs store incorrect dimensions, which would omit rows
    for row in sheet.iter_rows():
        yield [_read_cell(cell) for cell in row]


def read_resolved_rows(workbook_path: Path, sheet: Any) -> Iterator[list[str | TypedCell]]:
    """Yields the rows of `read_rows`, with a merged cell repeated in each of its rows and uncalculated formulas marked.

    A merged cell is not repeated across columns: a merged title would be detected as a header.
    """
    from openpyxl.utils import get_column_letter

    merged_ranges, uncalculated_columns = _scan_sheet(workbook_path, sheet)
    active_merges: dict[int, tuple[int, str | TypedCell]] = {}  # the last row number and the value, by column index
    for row_number, cells in enumerate(read_rows(sheet), 1):
        replacement_cells = {
            column_index: cell
            for column_index, (last_row_number, cell) in active_merges.items()
            if row_number <= last_row_number
        }
        for column_index in uncalculated_columns.get(row_number, ()):
            replacement_cells[column_index] = TypedCell(
                None, "General", f"{get_column_letter(column_index + 1)}{row_number}"
            )
        # A row that only continues merged cells is not a separate record.
        if row_number in uncalculated_columns or any(cell != "" for cell in cells):
            for column_index, cell in replacement_cells.items():
                cells += [""] * (column_index + 1 - len(cells))
                cells[column_index] = cell
        for column_index, last_row_number in merged_ranges.get(row_number, ()):
            active_merges[column_index] = (last_row_number, cells[column_index] if column_index < len(cells) else "")
        yield cells


def _read_cell(cell: Any) -> str | TypedCell:
    if cell.value is None:
        return ""
    if isinstance(cell.value, str) and cell.data_type != "e":
        return from_xlsx_cell(cell.value)
    return TypedCell(cell.value, cell.number_format, cell.coordinate)


def _scan_sheet(workbook_path: Path, sheet: Any) -> tuple[dict[int, list[tuple[int, int]]], dict[int, list[int]]]:
    """Parses the sheet's XML for the merged ranges and formulas, which openpyxl's streaming mode omits.

    Returns:
        The column index and last row number of each merged range, and the column indices of formulas with no result,
        both by row number.
    """
    from openpyxl.utils import coordinate_to_tuple, range_boundaries
    from openpyxl.xml.constants import ARC_WORKBOOK, SHEET_MAIN_NS
    from openpyxl.xml.functions import iterparse

    namespace = f"{{{SHEET_MAIN_NS}}}"
    merged_ranges = collections.defaultdict(list)
    uncalculated_columns = collections.defaultdict(list)
    row_number = 0
    with zipfile.ZipFile(workbook_path) as archive, archive.open(sheet._worksheet_path) as sheet_file:
        # XlsxWriter stores 0 as the result of every formula, and requests a recalculation on load.
        requires_recalculation = ARC_WORKBOOK in archive.namelist() and _FULL_CALCULATION_ON_LOAD_PATTERN.search(
            archive.read(ARC_WORKBOOK)
        )
        for _, element in iterparse(sheet_file):
            if element.tag == f"{namespace}mergeCell":
                first_column_number, first_row_number, _, last_row_number = range_boundaries(element.get("ref"))
                merged_ranges[first_row_number].append((first_column_number - 1, last_row_number))
            elif element.tag == f"{namespace}row":
                row_number = int(float(element.get("r", row_number + 1)))
                column_number = 0
                for cell in element:
                    column_number = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else column_number + 1
                    if cell.find(f"{namespace}f") is None or cell.get("t") == "inlineStr":
                        continue
                    formula_result = cell.findtext(f"{namespace}v")
                    is_empty_string = formula_result == "" and cell.get("t") == "str"
                    if (not formula_result and not is_empty_string) or (
                        requires_recalculation and formula_result == "0"
                    ):
                        uncalculated_columns[row_number].append(column_number - 1)
                element.clear()
    return merged_ranges, uncalculated_columns
