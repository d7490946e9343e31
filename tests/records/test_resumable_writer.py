"""Tests of resumption, output reuse and locking in `ResumableWriter`."""

import json
import signal
import subprocess
import sys

import pytest

from jaxsyn.errors import UserError
from jaxsyn.records.reader import read_records
from jaxsyn.records.resumable_writer import ResumableWriter


def write_remaining_rows(output_path, rows, *, run_id="a", interrupt_index=None, input_paths=()):
    """Appends the uncompleted `rows` to `output_path`, and returns the number of rows that earlier runs completed."""
    with ResumableWriter(output_path, resume_key={"run": run_id}, input_sources=input_paths) as writer:
        for row_index in range(writer.completed_row_count, len(rows)):
            if row_index == interrupt_index:
                raise KeyboardInterrupt
            writer.add_row(rows[row_index])
    return writer.completed_row_count


def make_rows(row_count, prompt_prefix="a"):
    return [{"prompt": f"{prompt_prefix}{row_index}"} for row_index in range(row_count)]


def test_writer_resumes_after_sigkill_with_truncated_append_log_line(tmp_path):
    output_path = tmp_path / "a.csv"
    rows = [None, *make_rows(5)]
    script = (
        "import os, signal\nfrom jaxsyn.records.resumable_writer import ResumableWriter\n"
        f"with ResumableWriter({str(output_path)!r}, resume_key={{'run': 'a'}}) as writer:\n"
        f"    for row in {rows[:3]}: writer.add_row(row)\n"
        "    os.kill(os.getpid(), signal.SIGKILL)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert not output_path.exists()
    with next(tmp_path.glob(".*.partial")).open("a") as append_log_file:
        append_log_file.write('{"prompt": "a')
    assert write_remaining_rows(output_path, rows) == 3
    assert list(read_records(output_path)) == make_rows(5)
    assert not list(tmp_path.glob(".*.partial"))


def test_writer_uses_separate_append_log_per_resume_key(tmp_path):
    output_path = tmp_path / "a.jsonl"
    with pytest.raises(KeyboardInterrupt):
        write_remaining_rows(output_path, make_rows(4), interrupt_index=2)
    assert write_remaining_rows(output_path, make_rows(4, "b"), run_id="b") == 0
    assert list(read_records(output_path)) == make_rows(4, "b")
    assert write_remaining_rows(output_path, make_rows(4)) == 2
    assert list(read_records(output_path)) == make_rows(4)


def test_writer_reuses_output_only_if_input_and_output_are_unchanged(tmp_path):
    output_path = tmp_path / "a.jsonl"
    input_path = tmp_path / "in.csv"
    rows = [None, *make_rows(3)]
    input_path.write_text("1")
    assert [
        write_remaining_rows(output_path, rows[:row_count], input_paths=[input_path]) for row_count in (2, 2, 4, 4)
    ] == [0, 2, 2, 4]
    assert list(read_records(output_path)) == make_rows(3)
    input_path.write_text("2")
    assert write_remaining_rows(output_path, rows, input_paths=[input_path]) == 0
    output_path.unlink()
    assert write_remaining_rows(output_path, rows, input_paths=[input_path]) == 0


def test_writer_rejects_concurrent_writer(tmp_path):
    with ResumableWriter(tmp_path / "a.jsonl", resume_key={}) as first_writer:
        with pytest.raises(UserError, match="another run"):
            write_remaining_rows(tmp_path / "a.jsonl", make_rows(1, "b"))
        first_writer.add_row({"prompt": "a0"})
    assert list(read_records(tmp_path / "a.jsonl")) == make_rows(1)


def test_writer_constructor_rejects_invalid_output_path(tmp_path):
    input_path = tmp_path / "in.csv"
    input_path.write_text("prompt\nx\n")
    (tmp_path / "link.csv").symlink_to(input_path)
    for output_name, input_paths, expected_message in [
        ("link.csv", [input_path], "is the input"),
        ("out.csv", [tmp_path], "inside the input directory"),
        ("out.txt", [], "not a format"),
        (".", [], "is a directory"),
    ]:
        with pytest.raises(UserError, match=expected_message):
            ResumableWriter(tmp_path / output_name, resume_key={}, input_sources=input_paths)


def test_writer_falls_back_to_jsonl_when_cell_exceeds_xlsx_limit(tmp_path):
    rows = [{"context": "x" * 40_000}]
    with pytest.raises(UserError, match=r"'context' of row 1.*saved in"):
        write_remaining_rows(tmp_path / "a.xlsx", rows)
    assert list(read_records(next(tmp_path.glob("a.xlsx.*.jsonl")))) == rows
    assert not (tmp_path / "a.xlsx").exists()


def test_writer_reuses_output_of_earlier_release(tmp_path):
    output_path = tmp_path / "a.jsonl"
    output_path.write_text('{"prompt": "a0"}\n')
    completion_marker = {"version": 1, "key": "6afb217acad1b1f1", "done": 2, "written": 1, "output": "d5cb3b7ad8420a7e"}
    (tmp_path / ".a.jsonl.done").write_text(json.dumps(completion_marker))
    assert write_remaining_rows(output_path, [*make_rows(1), None]) == 2
