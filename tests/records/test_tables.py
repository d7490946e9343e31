"""Tests of formatted values, error values, formulas and merged cells in xlsx workbooks."""

import re
import zipfile

import openpyxl
import pytest

from jaxsyn.errors import UserError
from jaxsyn.records import tables

FIELD_NAMES = {"context", "query", "response", "summary", "answer"}


def is_field(column_name):
    return column_name.strip().lower() in FIELD_NAMES


def save_workbook(xlsx_path, rows, *, merged_ranges=(), number_formats=None):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    for coordinate, number_format in (number_formats or {}).items():
        workbook.active[coordinate].number_format = number_format
    workbook.save(xlsx_path)
    return xlsx_path


def replace_archive_content(xlsx_path, pattern, replacement):
    with zipfile.ZipFile(xlsx_path) as archive:
        content_by_member_name = {member_name: archive.read(member_name) for member_name in archive.namelist()}
    with zipfile.ZipFile(xlsx_path, "w") as archive:
        for member_name, member_content in content_by_member_name.items():
            archive.writestr(member_name, re.sub(pattern, replacement, member_content))


def read_workbook(xlsx_path):
    return [row for _, row in tables.read_xlsx_rows(xlsx_path, is_field)]


def test_read_xlsx_rows_formats_only_field_columns(tmp_path):
    rows = [["response", "answer", "rate", "lookup"], [0.154, True, 0.154, "#N/A"]]
    xlsx_path = save_workbook(tmp_path / "a.xlsx", rows, number_formats={"A2": "0%", "C2": "0%"})
    assert read_workbook(xlsx_path) == [{"response": "15%", "answer": "TRUE", "rate": 0.154, "lookup": "#N/A"}]


def test_read_xlsx_rows_reports_coordinate_of_error_value(tmp_path):
    xlsx_path = save_workbook(tmp_path / "a.xlsx", [["query", "context"], ["Why?", "Doc."], ["How?", "#REF!"]])
    with pytest.raises(UserError, match=r"a.xlsx:3: cell B3 \(column 'context'\) contains the error value #REF!"):
        read_workbook(xlsx_path)


@pytest.mark.parametrize(
    ("cell_xml", "expected_response"),
    [
        (b"><f>A2</f><v></v>", None),
        (b"><f>A2</f><v>0</v>", None),  # XlsxWriter's placeholder
        (b' t="str"><f>A2</f>', None),
        (b' t="str"><f>A2</f><v></v>', ""),
        (b' t="str"><f>A2</f><v>Why?</v>', "Why?"),
    ],
)
def test_read_xlsx_rows_requires_saved_formula_result(tmp_path, cell_xml, expected_response):
    xlsx_path = save_workbook(tmp_path / "a.xlsx", [["query", "response"], ["Why?", "=A2"]])
    replace_archive_content(xlsx_path, rb'<c r="B2".*?</c>', b'<c r="B2"' + cell_xml + b"</c>")
    if expected_response is None:
        with pytest.raises(UserError, match=r"cell B2 .* is a formula with no saved result"):
            read_workbook(xlsx_path)
    else:
        assert read_workbook(xlsx_path) == [{"query": "Why?", "response": expected_response}]


def test_read_xlsx_rows_accepts_calculated_zero(tmp_path):
    xlsx_path = save_workbook(tmp_path / "a.xlsx", [["query", "response"], ["Why?", "=1-1"]])
    replace_archive_content(xlsx_path, rb"</f><v ?(/>|></v>)", b"</f><v>0</v>")
    replace_archive_content(xlsx_path, rb'fullCalcOnLoad="1"', b"")
    assert read_workbook(xlsx_path) == [{"query": "Why?", "response": "0"}]


def test_read_xlsx_rows_repeats_merged_cell_in_each_row(tmp_path):
    rows = [["Summary"], ["query", "context"], ["Who?", "First."], ["When?"], ["Why?", "Second."], [], ["How?"]]
    xlsx_path = save_workbook(tmp_path / "a.xlsx", rows, merged_ranges=["A1:B1", "B3:B4", "A5:A6", "B5:B6"])
    expected_rows = [("Who?", "First."), ("When?", "First."), ("Why?", "Second."), ("How?", "")]
    assert [tuple(row.values()) for row in read_workbook(xlsx_path)] == expected_rows
