"""Tests of header detection and quoting in delimited text files."""

import pytest

from jaxsyn.errors import UserError
from jaxsyn.records import delimited_files
from jaxsyn.records.writers import write_records

FIELD_NAMES = {"context", "query", "prompt", "response", "article", "summary", "text", "source", "question", "answer"}


def is_field(column_name):
    return column_name.strip().lower() in FIELD_NAMES


def parse_delimited_text(tmp_path, file_content, delimiter=","):
    input_path = tmp_path / "rows"
    input_path.write_text(file_content)
    return [row for _, row in delimited_files.read_delimited_rows(input_path, is_field, delimiter)]


@pytest.mark.parametrize(
    ("preamble", "header_line", "data_lines"),
    [
        ("", ",id,context,query,kind,task", ["0,1,Doc.,Why?,news,qa", "1,2,Doc.,How?,article,summary"]),
        ("", "id,prompt,kind,task", ["a,Greet me,article,summary", "b,Hi,news,qa"]),
        ("", "prompt,kind", ["question,answer", "Hi,greeting"]),
        ("", "prompt,kind", ['"Two\nlines",news', "question,answer"]),
        ("", "context,query,", ["Doc.,Why?,summary", "Doc.,How?,"]),
        ("", "Body,Ask,kind,task", ["Doc.,Why?,article,summary", "Doc.,How?,news,qa"]),
        ("Summary\n", "id,prompt", ["1,Hi", "2,text"]),
        ("Source,help desk,\n", "id,prompt,team", ["1,Hi,a", "2,Bye,b"]),
        ("Source,help desk\n\n", "context,query", ["Doc.,Why?", "Doc.,How?"]),
        ("Exported,2024-05-03\n", "prompt,2023", ["Hi,1", "Bye,2"]),
        ("Tickets\n", "prompt", ["Hi", "summary"]),
    ],
)
def test_read_delimited_rows_detects_header_without_skipping_data_rows(tmp_path, preamble, header_line, data_lines):
    actual_rows = parse_delimited_text(tmp_path, preamble + "\n".join([header_line, *data_lines]))
    assert len(actual_rows) == len(data_lines)
    assert set(header_line.split(",")) - {""} <= set(actual_rows[0])


def test_read_delimited_rows_rejects_row_with_unquoted_delimiter(tmp_path):
    with pytest.raises(UserError, match="rows:2: the row has 3 cell"):
        parse_delimited_text(tmp_path, "prompt,id\nsummary, please,a\nHi,b\n")


@pytest.mark.parametrize("delimiter", ["\t", "|"])
@pytest.mark.parametrize(
    "file_content",
    ['context;query\n"Go, he said.;Who?\n\nIt is 5";How long?\n', 'context;query;id\n"Go;Who?;1\n\nA pipe;5";2\n'],
)
def test_read_delimited_rows_rejects_quotes_that_merge_rows(tmp_path, file_content, delimiter):
    with pytest.raises(UserError, match=r"rows:2: a quote opens a cell that ends on line 4"):
        parse_delimited_text(tmp_path, file_content.replace(";", delimiter))


def test_read_delimited_rows_parses_multiline_cells(tmp_path):
    assert parse_delimited_text(tmp_path, 'context\tquery\n"a\nb"\tq\n', "\t") == [{"context": "a\nb", "query": "q"}]
    assert parse_delimited_text(tmp_path, 'context,query\n"a,b\nc",q\n') == [{"context": "a,b\nc", "query": "q"}]
    rows = [{"context": "a\tb\nc", "query": "q"}]
    write_records(tmp_path / "output.tsv", rows)
    assert parse_delimited_text(tmp_path, (tmp_path / "output.tsv").read_text(), "\t") == rows
