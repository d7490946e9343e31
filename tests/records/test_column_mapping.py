"""Tests of the `--columns` mapping."""

import pytest

from jaxsyn.errors import UserError
from jaxsyn.records.column_mapping import parse_columns
from jaxsyn.records.reader import read_records


def test_column_mapping_copies_columns_and_preserves_overwritten_values(tmp_path):
    csv_path = tmp_path / "a.csv"
    csv_path.write_text("Report\nMy Body,query,Ask\nb,old,new\n")
    actual = list(read_records(csv_path, columns=parse_columns(["Context=my body", "query=Ask"])))
    assert actual == [{"My Body": "b", "Ask": "new", "context": "b", "query": "new", "query_original": "old"}]


def test_column_mapping_rejects_missing_column(tmp_path):
    csv_path = tmp_path / "a.csv"
    csv_path.write_text("Body,query\na,b\n")
    with pytest.raises(UserError, match="names 'Missing'"):
        list(read_records(csv_path, columns={"context": "Missing"}))


@pytest.mark.parametrize("mapping_specs", [["context"], ["=Body"], ["query=a", "query=b"], ["refrence=Gold"]])
def test_parse_columns_rejects_invalid_specs(mapping_specs):
    with pytest.raises(UserError, match="--columns"):
        parse_columns(mapping_specs)
