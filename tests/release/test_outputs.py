"""`generate`, `score`, `corrupt` and `sample_pairs` write the rows that release 0.1 wrote, and reuse its caches."""

import socket
from pathlib import Path

import pytest

from . import commands
from .assertions import assert_json_compatible
from .commands import read_jsonl, run_command


@pytest.fixture
def blocked_connections(monkeypatch):
    """Fails every connection attempt, so that an LLM answer can come only from the cache."""

    def refuse_connection(_socket, address):
        raise ConnectionRefusedError(f"LLM cache miss: the test blocks the connection to {address}")

    monkeypatch.setattr(socket.socket, "connect", refuse_connection)


def test_interrupted_generate_rows_match_release():
    """`generate` restarts from the first row, as documented in CHANGELOG.md."""
    assert list(Path("outputs").glob(".interrupted.jsonl.*.partial"))

    run_command(*commands.GENERATE_ARGUMENTS, "--output=outputs/interrupted.jsonl")

    assert read_jsonl("outputs/interrupted.jsonl") == read_jsonl("outputs/completed.jsonl")


@pytest.mark.usefixtures("blocked_connections")
@pytest.mark.parametrize("output_name", commands.get_row_commands(llm_url=""))
def test_command_rows_match_release_without_llm_requests(output_name, expected_outputs):
    arguments = commands.get_row_commands(expected_outputs["llm_url"])[output_name]

    run_command(*arguments, f"--output=new_outputs/{output_name}.jsonl")

    # For `corrupt`, the pattern also matches the log of edits, which has the drop reasons.
    expected_paths = list(Path("outputs").glob(f"{output_name}.jsonl*"))
    assert len(expected_paths) == (2 if arguments[0] == "corrupt" else 1)
    for expected_path in expected_paths:
        assert_json_compatible(
            read_jsonl(Path("new_outputs", expected_path.name)), read_jsonl(expected_path), expected_path.name
        )


@pytest.mark.usefixtures("blocked_connections")
@pytest.mark.parametrize("output_name", ["pairs_offline", "pairs_llm"])
def test_completed_corrupt_run_is_not_repeated(output_name, expected_outputs):
    log_path = Path(f"outputs/{output_name}.jsonl.edits.jsonl")
    original_inode = log_path.stat().st_ino

    run_command(
        *commands.get_row_commands(expected_outputs["llm_url"])[output_name], f"--output=outputs/{output_name}.jsonl"
    )

    assert log_path.stat().st_ino == original_inode


def test_failed_edit_drop_reason_matches_release():
    """Failed answers are not cached, so "editor gave no answer" is the only drop reason missing from the archive."""
    with commands.serve_mock_llm(lambda _: "") as llm_url:
        run_command(*commands.get_row_commands(llm_url)["pairs_llm"], "--output=failed.jsonl", expected_status=1)

    assert {row["dropped"] for row in read_jsonl("failed.jsonl.edits.jsonl")} == {"editor gave no answer"}


def test_sample_pairs_accepts_every_released_task_and_matches_release():
    run_command(*commands.SAMPLE_PAIRS_ARGUMENTS, "--output=new_pairs.jsonl")

    assert_json_compatible(read_jsonl("new_pairs.jsonl"), read_jsonl("outputs/sampled_pairs.jsonl"))
