"""Tests of the files that a run writes, and of resuming an interrupted run."""

import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from jaxsyn import api, dpo, train
from jaxsyn.checkpointing.manager import CheckpointManager
from jaxsyn.errors import UserError
from jaxsyn.training.objectives.dpo import DpoObjective
from tests.helpers.devices import save_model_and_data
from tests.helpers.jsonl_files import write_jsonl
from tests.helpers.tiny_models import read_metrics, save_tiny_model, train_tiny_model
from tests.pipelines.short_runs import COMPLETION_ROWS, make_flags, write_training_data

POLL_INTERVAL_SECONDS = 0.002


def read_metrics_without_timing(workdir):
    return [row | {"seconds": None} for row in read_metrics(workdir)]


def read_files(root_directory):
    return {file_path: file_path.read_bytes() for file_path in root_directory.rglob("*") if file_path.is_file()}


def count_logged_steps(workdir):
    metrics_path = workdir / "metrics.jsonl"
    return metrics_path.read_text().count("\n") if metrics_path.exists() else 0


def has_partial_checkpoint(workdir):
    """Returns whether a checkpoint directory has the suffix that Orbax removes when it commits the checkpoint."""
    return any(workdir.glob("checkpoints/[0-9]*.*"))


def run_and_kill_training(flags, should_kill):
    """Runs `jaxsyn.train` in a subprocess, and sends SIGKILL as soon as `should_kill()` is true."""
    with subprocess.Popen([sys.executable, "-m", "jaxsyn.train", *flags]) as process:
        try:
            while process.poll() is None and not should_kill():
                time.sleep(POLL_INTERVAL_SECONDS)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL


def test_run_writes_config_metrics_and_summary_once(tiny_model, tmp_path, capsys):
    flags = make_flags(tiny_model, tmp_path, {"eval.examples": 3, "eval.max_new_tokens": 4})
    assert train.main(flags) == 0
    summary_text = capsys.readouterr().out
    assert "Replies with a hallucinated name" in summary_text
    assert "before:" in summary_text
    assert json.loads((tmp_path / "config.json").read_text())["train"]["steps"] == 3
    metric_rows = read_metrics(tmp_path)
    assert [(row["step"], row["examples"]) for row in metric_rows] == [(1, 4), (2, 4), (3, 4)]
    for row in metric_rows:
        assert row["loss"] == pytest.approx((row["nll"] + row["kl"]) / 2)
        assert row["tokens"] > 400
    assert b"gradient_norm" in next((tmp_path / "tensorboard").iterdir()).read_bytes()

    expected_files = read_files(tmp_path)
    assert train.main(flags) == 0
    assert capsys.readouterr().out == summary_text
    assert read_files(tmp_path) == expected_files


def test_run_resumes_after_sigkill_with_identical_metrics(tmp_path):
    # A byte-level vocabulary and short rows minimize the start-up and compilation time of each of the four runs.
    setup_directory = save_model_and_data(tmp_path / "setup")
    model_directory = setup_directory / "model"
    overrides = {
        "system_message": "Be brief.",
        "model.format": "chatml",
        "model.dtype": "bfloat16",
        "data.train": setup_directory / "rows.jsonl",
        "data.reference": setup_directory / "reference.jsonl",
        "train.method": "lora",
        "train.steps": 14,
        "train.checkpoint_every": 2,
        "lora.targets": "q_proj",
    }
    expected_workdir = tmp_path / "uninterrupted"
    assert train.main(make_flags(model_directory, expected_workdir, overrides)) == 0

    workdir = tmp_path / "interrupted"
    flags = make_flags(model_directory, workdir, overrides)
    run_and_kill_training(flags, lambda: count_logged_steps(workdir) >= 4 and has_partial_checkpoint(workdir))
    # The second process resumes the run, and logs metrics after its last checkpoint.
    run_and_kill_training(flags, lambda: count_logged_steps(workdir) >= 7)
    assert train.main(flags) == 0
    assert read_metrics_without_timing(workdir) == read_metrics_without_timing(expected_workdir)
    assert sorted(checkpoint_path.name for checkpoint_path in (workdir / "checkpoints").iterdir()) == ["12", "14"]


@pytest.mark.usefixtures("cached_tokenizer")
@pytest.mark.parametrize("algorithm", ["train", "dpo"])
def test_run_resumes_in_third_epoch_with_identical_weights(tiny_model, tmp_path, monkeypatch, algorithm):
    overrides = write_training_data(algorithm, tmp_path)
    overrides |= {"train.alpha": 1, "train.steps": 9, "train.checkpoint_every": 3}
    expected_workdir = train_tiny_model(tiny_model, tmp_path / "uninterrupted", overrides, algorithm)
    save_checkpoint = CheckpointManager.save_checkpoint

    def interrupt_last_save(manager, step, **checkpoint_items):
        if step == 9:
            raise KeyboardInterrupt
        save_checkpoint(manager, step, **checkpoint_items)

    workdir = tmp_path / "interrupted"
    with monkeypatch.context() as scoped_monkeypatch, pytest.raises(KeyboardInterrupt):
        scoped_monkeypatch.setattr(CheckpointManager, "save_checkpoint", interrupt_last_save)
        train_tiny_model(tiny_model, workdir, overrides, algorithm)
    monkeypatch.setattr(DpoObjective, "_compute_ref_logprobs", lambda *args: pytest.fail("ref_logps were recomputed"))
    train_tiny_model(tiny_model, workdir, overrides, algorithm)

    assert read_metrics_without_timing(workdir) == read_metrics_without_timing(expected_workdir)
    expected_params = api.load(checkpoint=expected_workdir).params
    for parameter_path, actual_weight in api.load(checkpoint=workdir).params.items():
        np.testing.assert_array_equal(actual_weight, expected_params[parameter_path])


def test_run_rejects_workdir_of_different_run_without_modifying_files(tiny_model, tmp_path, capsys):
    model_directory = shutil.copytree(tiny_model, tmp_path / "model")
    overrides = write_training_data("train", tmp_path) | {"train.alpha": 1}
    workdir = train_tiny_model(model_directory, tmp_path / "run", overrides)
    expected_files = read_files(workdir)

    def assert_run_is_rejected(expected_message, command_module=train, changed_settings=None):
        assert command_module.main(make_flags(model_directory, workdir, overrides | (changed_settings or {}))) == 1
        assert expected_message in capsys.readouterr().err
        assert read_files(workdir) == expected_files

    assert_run_is_rejected("train.learning_rate", changed_settings={"train.learning_rate": 0.5})
    assert_run_is_rejected("different run", command_module=dpo)
    write_jsonl(overrides["data.train"], COMPLETION_ROWS[1:])
    assert_run_is_rejected("training data")
    save_tiny_model(model_directory, seed=1)
    assert_run_is_rejected("base model")
    with pytest.raises(UserError, match="other weights"):
        api.load(checkpoint=workdir)
    (model_directory / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    assert_run_is_rejected("chat format")
    assert train.main(make_flags(model_directory, workdir=model_directory)) == 1
    assert "no jaxsyn run" in capsys.readouterr().err
