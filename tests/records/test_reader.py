"""Tests of `read_records` across file formats, invalid files, directories and hub datasets."""

import csv
import datetime
import gzip
import io
import json
import subprocess
import sys
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsyn.errors import UserError
from jaxsyn.records import json_files, text_files
from jaxsyn.records.reader import read_records

SAMPLE_ROWS = [
    {"context": 'Zoë said "go", then left; it rained.\nA second line.', "query": "Who left?", "Team Name": "Sales"},
    {"context": "Київ is large, and old.", "query": "summary", "Team Name": "text"},
]
JSONL_TEXT = "".join(json.dumps(row) + "\n" for row in SAMPLE_ROWS)


def format_table(delimiter=",", header=tuple(SAMPLE_ROWS[0])):
    text_buffer = io.StringIO()
    csv.writer(text_buffer, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *(row.values() for row in SAMPLE_ROWS)]
    )
    return text_buffer.getvalue()


def write_file(parent_directory, file_name, file_content):
    file_path = parent_directory / file_name
    file_path.parent.mkdir(parents=True, exist_ok=True)
    file_path.write_bytes(file_content if isinstance(file_content, bytes) else file_content.encode())
    return file_path


def save_workbook(xlsx_path, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    for sheet_title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(sheet_title)
        for row in rows:
            sheet.append(row)
    workbook.save(xlsx_path)
    return xlsx_path


CONTENT_BY_FILE_NAME = {
    "plain.jsonl": JSONL_TEXT,
    "windows.jsonl": "\ufeff" + JSONL_TEXT.replace("\n", "\r\n\r\n"),
    "keys.ndjson": JSONL_TEXT.replace('"context"', '" Context"'),
    "compressed.jsonl.gz": gzip.compress(JSONL_TEXT.encode()),
    "list.json": json.dumps(SAMPLE_ROWS, indent=2),
    "lines.json": JSONL_TEXT,
    "wrapped.json": json.dumps({"version": 1, "data": SAMPLE_ROWS}),
    "by_column.json": json.dumps(
        {
            column_name: {str(row_index): row[column_name] for row_index, row in enumerate(SAMPLE_ROWS)}
            for column_name in SAMPLE_ROWS[0]
        }
    ),
    "plain.csv": format_table(),
    "UPPER.CSV": format_table(),
    "excel.csv": "\ufeff" + format_table(";").replace("\n", "\r\n"),
    "separator_line.csv": "sep=;\n" + format_table(";"),
    "tabs.csv": format_table("\t"),
    "plain.tsv": format_table("\t"),
    "header.csv": format_table(header=(" CONTEXT ", "Query", "Team Name ")),
    "title.csv": "Summary\nExported, by the help desk\n,,\n" + format_table() + ",,\n\n",
    "compressed.csv.gz": gzip.compress(format_table().encode()),
}


@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_read_records_parses_text_format_variants(tmp_path, file_name):
    assert list(read_records(write_file(tmp_path, file_name, CONTENT_BY_FILE_NAME[file_name]))) == SAMPLE_ROWS


def test_read_records_parses_parquet_and_xlsx(tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist(SAMPLE_ROWS), tmp_path / "a.parquet")
    sheet_rows = [["Tickets"], [], list(SAMPLE_ROWS[0]), *(list(row.values()) for row in SAMPLE_ROWS)]
    xlsx_path = save_workbook(tmp_path / "a.xlsx", notes=[["About", "this file"]], tickets=sheet_rows)
    assert list(read_records(tmp_path / "a.parquet")) == list(read_records(xlsx_path)) == SAMPLE_ROWS
    assert [record.source_location for record in read_records(xlsx_path)] == [f"{xlsx_path}:4", f"{xlsx_path}:5"]


def test_read_records_converts_xlsx_numbers_and_dates_in_fields_to_text(tmp_path):
    xlsx_path = save_workbook(
        tmp_path / "a.xlsx", a=[["query", "reference", "id"], [datetime.date(2020, 3, 1), 1984, 7]]
    )
    assert list(read_records(xlsx_path)) == [{"query": "2020-03-01", "reference": "1984", "id": 7}]


def test_read_records_rejects_ambiguous_sheets(tmp_path):
    with pytest.raises(UserError, match="'a', 'b'"):
        list(read_records(save_workbook(tmp_path / "a.xlsx", a=[["prompt"], ["x"]], b=[["prompt"], ["y"]])))


def test_read_records_sets_source_location_to_first_line_of_row(tmp_path):
    for file_name, line_numbers in {"plain.csv": [2, 4], "list.json": [2, 7], "windows.jsonl": [1, 3]}.items():
        input_path = write_file(tmp_path, file_name, CONTENT_BY_FILE_NAME[file_name])
        assert [record.source_location for record in read_records(input_path)] == [
            f"{input_path}:{line_number}" for line_number in line_numbers
        ]


@pytest.mark.parametrize(
    ("file_name", "file_content", "expected_message"),
    [
        ("a.csv", "prompt\nfine\ncafé\n".encode("cp1252"), "a.csv:3: not UTF-8"),
        ("a.csv", "prompt\nx\n".encode("utf-16"), "a.csv:1: not UTF-8"),
        ("a.json", '[\n{"prompt": "é"}]'.encode("cp1252"), "a.json:2: not UTF-8"),
        ("a.csv", "prompt,id\nx,1\nwell, no,2\n", "a.csv:3: the row has 3 cell"),
        ("a.csv", "prompt,id\nbroken\nline,1\n", "a.csv:2: the row has 1 cell"),
        ("a.csv", 'prompt,id\n"open,1\nx,2\n', "a.csv:2: a quoted cell"),
        ("a.csv", "prompt,Prompt\nx,y\n", "two columns match the field 'prompt'"),
        ("a.csv", "prompt,id,id\nx,1,2\n", "a.csv:1: two columns are named 'id'"),
        ("a.csv", "prompt\n", "no rows"),
        ("a.csv", "Body,Question\nx,y\n", "a.csv:2: no 'prompt'.*'Body'.*--columns"),
        ("a.jsonl", '{"prompt": "x"}\n{"prompt": \n', "a.jsonl:2: not valid JSON"),
        ("a.jsonl", '"x"\n', "a.jsonl:1: a row must be an object"),
        ("a.jsonl", '{"prompt": "x", "prompt": "y"}', "a.jsonl:1: the key 'prompt' appears twice"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "a.jsonl:1: .*unpaired surrogate"),
        ("a.jsonl", "[" * 100_000, "a.jsonl:1: .*nested too deeply"),
        ("a.json", '[{"prompt": "x"},\n{"prompt": "y"}\n{"prompt": "z"}]', "a.json:3: not valid JSON"),
        ("a.json", '[{"prompt": "x"},\n', "a.json:2: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "x"}\n')[:-9], "corrupt gzip"),
        ("a.xlsx", "prompt\nx\n", "cannot be read as an xlsx"),
        ("a.parquet", "prompt\nx\n", "cannot be read as a Parquet"),
        ("a.xls", "x", "not a format"),
    ],
    ids=lambda argument_value: argument_value[:30] if isinstance(argument_value, str) else "bytes",
)
def test_read_records_reports_location_and_cause_for_invalid_file(tmp_path, file_name, file_content, expected_message):
    with pytest.raises(UserError, match=expected_message):
        list(read_records(write_file(tmp_path, file_name, file_content), required=["prompt"]))


@pytest.mark.parametrize(
    ("file_name", "content_template"),
    [("a.csv", 'prompt\n"%s"\n'), ("a.jsonl", '{"prompt": "%s"}'), ("a.json", '[{"prompt": "%s"}]')],
)
def test_read_records_enforces_max_row_length(tmp_path, file_name, content_template):
    assert (
        len(next(read_records(write_file(tmp_path, file_name, content_template % ("x" * 3_000_000))))["prompt"])
        == 3_000_000
    )
    with pytest.raises(UserError, match="longer than the limit"):
        list(
            read_records(
                write_file(tmp_path, file_name, content_template % ("x" * (text_files.MAX_ROW_CHARACTERS + 1)))
            )
        )


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(), st.lists, max_leaves=10
)
JSON_ROWS = st.lists(st.fixed_dictionaries({"a": JSON_VALUES}), min_size=1, max_size=5)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(JSON_ROWS, st.integers(1, 40), st.sampled_from([None, 1]))
def test_read_records_decodes_json_for_any_chunk_length(tmp_path_factory, rows, chunk_length, indent):
    input_path = write_file(tmp_path_factory.getbasetemp(), "chunks.json", json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(json_files, "_CHUNK_CHARACTERS", chunk_length)
        assert list(read_records(input_path)) == rows


@pytest.mark.parametrize("file_suffix", ["jsonl", "json", "csv"])
def test_read_records_peak_memory_is_below_quarter_of_file_size(tmp_path, file_suffix):
    row_json = json.dumps({"prompt": "word " * 2000})
    content_by_suffix = {
        "jsonl": f"{row_json}\n" * 3000,
        "json": f"[{','.join([row_json] * 3000)}]",
        "csv": "prompt\n" + f"{row_json[12:-2]}\n" * 3000,
    }
    input_path = write_file(tmp_path, f"a.{file_suffix}", content_by_suffix[file_suffix])
    tracemalloc.start()
    row_count = sum(1 for _ in read_records(input_path))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == 3000
    assert peak_bytes < input_path.stat().st_size / 4


def test_read_records_sorts_directory_files_and_filters_by_split(tmp_path):
    for file_name in ("all/b.csv", "all/a/1.csv", "all/.hidden.csv", "all/notes.md", "set/train.csv", "set/x_val.csv"):
        write_file(tmp_path, file_name, f"prompt\n{file_name}\n")
    assert [row["prompt"] for row in read_records(tmp_path / "all")] == ["all/a/1.csv", "all/b.csv"]
    assert [row["prompt"] for row in read_records(tmp_path / "set", split="validation")] == ["set/x_val.csv"]
    with pytest.raises(UserError, match="no test file"):
        read_records(tmp_path / "set", split="test")


@pytest.mark.parametrize("mistyped_path", ["patients/smith", "data/trian.jsonl", "rows", ""])
def test_read_records_does_not_query_hub_for_mistyped_path(tmp_path, monkeypatch, mistyped_path):
    (tmp_path / "patients").mkdir()  # without this directory, patients/smith is a hub ID
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)  # makes `import datasets` raise ImportError
    with pytest.raises(UserError, match="no such file"):
        read_records(mistyped_path)


def test_read_records_passes_hub_id_to_load_dataset(tmp_path, monkeypatch):
    """Runs `datasets.load_dataset` on a local directory with the hub's layout instead of a download."""
    import datasets

    write_file(tmp_path, "set/data/test.jsonl", JSONL_TEXT)
    original_load_dataset = datasets.load_dataset
    load_calls = []

    def load_local_dataset(dataset_id, split, **load_options):
        load_calls.append((dataset_id, split, load_options))
        return original_load_dataset(str(tmp_path / "set"), split=split, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_local_dataset)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert (
        list(read_records("hf:owner/set:v2@test")) == list(read_records("xlsum:ukrainian", split="test")) == SAMPLE_ROWS
    )
    assert load_calls == [
        ("owner/set", "test", {"name": "v2"}),
        ("csebuetnlp/xlsum", "test", {"revision": "refs/convert/parquet", "data_dir": "ukrainian"}),
    ]
    with pytest.raises(UserError, match="cannot load the train split of rajpurkar/squad"):
        list(read_records("rajpurkar/squad"))


def test_read_records_imports_no_large_dependency_for_text_formats(tmp_path):
    input_paths = [
        str(write_file(tmp_path, file_name, CONTENT_BY_FILE_NAME[file_name]))
        for file_name in ("plain.csv", "plain.jsonl")
    ]
    script = (
        "import sys, jaxsyn.data.tasks\nfrom jaxsyn.records.reader import read_records\n"
        f"for path in {input_paths}: list(read_records(path))\n"
        "print({'datasets', 'pyarrow', 'openpyxl', 'numpy', 'faker', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
