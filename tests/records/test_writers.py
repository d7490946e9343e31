"""Tests of escaping, type inference and atomicity in `write_records`."""

import csv

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsyn.records.reader import read_records
from jaxsyn.records.writers import write_records

FILE_SUFFIXES = ["jsonl", "jsonl.gz", "json", "csv", "tsv.gz", "xlsx", "parquet"]
ESCAPING_TEST_STRINGS = [
    "=1+1",
    "+A1",
    "- item",
    "@SUM(1)",
    " =1",
    "\t=1",
    "'=1",
    "''@",
    "'a",
    "-5",
    "#N/A",
    "\x1b[0m",
    "_x0041_",
    "ї\n",
]


@pytest.mark.parametrize("file_suffix", FILE_SUFFIXES)
def test_write_records_round_trips_formula_prefixes_and_control_characters(tmp_path, file_suffix):
    rows = [{"response": cell_text, "=column": "x"} for cell_text in ESCAPING_TEST_STRINGS]
    write_records(tmp_path / f"a.{file_suffix}", iter(rows))
    assert list(read_records(tmp_path / f"a.{file_suffix}")) == rows


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.text("'\"=+-@,;\t\n 1_xé\u2028", max_size=6), min_size=1, max_size=5), st.sampled_from(["csv", "tsv"])
)
def test_write_records_round_trips_arbitrary_text_in_delimited_files(tmp_path_factory, cell_texts, file_suffix):
    output_path = tmp_path_factory.getbasetemp() / f"texts.{file_suffix}"
    rows = [{"response": cell_text, "id": "a"} for cell_text in cell_texts]
    write_records(output_path, rows)
    assert list(read_records(output_path)) == rows


def test_write_records_escapes_formulas(tmp_path):
    rows = [{"=name": cell_text} for cell_text in ESCAPING_TEST_STRINGS if cell_text != "-5"]
    write_records(tmp_path / "a.csv", rows)
    write_records(tmp_path / "a.xlsx", rows)
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as csv_file:
        assert not [cell for (cell,) in csv.reader(csv_file) if cell.lstrip()[0] in "=+-@"]
    assert {cell.data_type for (cell,) in openpyxl.load_workbook(tmp_path / "a.xlsx").active} == {"s"}


def test_write_records_supports_heterogeneous_columns_and_types(tmp_path):
    rows = [{"id": 1, "spans": [], "score": 1}] * 3000  # more than one Parquet batch
    rows.append({"id": "x", "spans": [{"end": 2}], "score": 0.5, "new_column": True})
    write_records(tmp_path / "a.parquet", rows)
    write_records(tmp_path / "a.csv", rows)
    parquet_rows = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert (parquet_rows[0], parquet_rows[-1]) == ({"id": "1", "spans": [], "score": 1.0, "new_column": None}, rows[-1])
    assert list(read_records(tmp_path / "a.csv"))[-1] == {
        "id": "x",
        "spans": '[{"end": 2}]',
        "score": "0.5",
        "new_column": "True",
    }


def test_write_records_preserves_existing_file_after_exception(tmp_path):
    output_path = tmp_path / "a.jsonl"
    original_rows = [{"prompt": "a"}, {"prompt": "b"}]
    write_records(output_path, original_rows)
    with pytest.raises(ZeroDivisionError):
        write_records(output_path, ({"a": 1 / divisor} for divisor in (1, 0)))
    assert list(read_records(output_path)) == original_rows
    assert list(tmp_path.iterdir()) == [output_path]
