"""Tests of the metrics and file formats after resuming the interrupted training workdirs of release 0.1."""

from pathlib import Path

import pytest

from . import commands
from .assertions import assert_json_compatible
from .commands import read_json, read_jsonl, run_command


@pytest.mark.parametrize("run_name", commands.TRAINING_RUNS)
def test_resumed_run_losses_match_release(run_name, expected_outputs):
    workdir, expected_run = Path("runs", run_name), expected_outputs["runs"][run_name]
    stored_metrics = read_jsonl(workdir / "metrics.jsonl")
    assert len(stored_metrics) == commands.INTERRUPTED_STEP
    teacher_cache_inodes = {cache_path: cache_path.stat().st_ino for cache_path in workdir.glob("reference/*.json")}
    assert bool(teacher_cache_inodes) == (run_name == "postfix")

    run_command(*commands.get_training_arguments(run_name))

    metrics = read_jsonl(workdir / "metrics.jsonl")
    # These rows include the step durations, so a restart from step 0 would not reproduce them.
    assert metrics[: commands.INTERRUPTED_STEP] == stored_metrics
    assert_json_compatible(metrics, expected_run["metrics"], "metrics.jsonl")
    assert metrics[-1].keys() >= stored_metrics[-1].keys()
    for file_name, expected_content in expected_run["json_files"].items():
        assert_json_compatible(read_json(workdir / file_name), expected_content, file_name)
    checkpoint_layout = commands.read_checkpoint_layout(workdir / "checkpoints" / str(commands.TOTAL_STEPS))
    assert_json_compatible(checkpoint_layout, expected_run["checkpoint"], "checkpoint")
    # A cache miss would add a file under another fingerprint, or replace an existing file.
    teacher_cache = {cache_path.name: read_json(cache_path) for cache_path in workdir.glob("reference/*.json")}
    assert teacher_cache == expected_run["teacher_cache"]
    assert {cache_path: cache_path.stat().st_ino for cache_path in teacher_cache_inodes} == teacher_cache_inodes


# test_outputs.py checks the replies of the postfix checkpoint.
@pytest.mark.parametrize("run_name", ["lora_dpo", "full"])
def test_checkpoint_replies_match_release(run_name, expected_outputs):
    assert (
        commands.generate_greedy_replies(checkpoint=f"runs/{run_name}") == expected_outputs["runs"][run_name]["replies"]
    )
