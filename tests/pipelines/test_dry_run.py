"""Tests of the dry run's validation and device selection."""

import re
import shutil

import pytest

from jaxsyn import api, dpo, train
from jaxsyn.config_files import list_shipped_configs, read_config
from jaxsyn.runtime import initialization
from jaxsyn.runtime.backend import GB, create_cpu_backend
from tests.helpers.jsonl_files import write_jsonl
from tests.pipelines.planning import PREFERENCE_ROWS


def copy_model_files(model_name, configs_directory, model_directory):
    """Copies the config.json and tokenizer that substitute for `model_name`, and returns `model_directory`."""
    is_vicuna = "vicuna" in model_name
    shutil.copytree(configs_directory / ("vicuna-13b-v1.3" if is_vicuna else "Llama-2-7b-chat-hf"), model_directory)
    if not is_vicuna and "13b" in model_name:
        (model_directory / "config.json").unlink()  # the copy may be read-only
        shutil.copyfile(configs_directory / "Llama-2-13b-chat-hf" / "config.json", model_directory / "config.json")
    return model_directory


@pytest.mark.parametrize(
    ("flags", "expected_pattern"),
    [
        (["--devices=1", "--config.train.method=full"], r"does not fit.*Try 4 such device.*train.method=lora"),
        (["--device_memory=24"], r"does not fit.*Try 2 such device"),
        (["--devices=2", "--device_memory=24", "--config.mesh.data=2"], "2 such device.s. with the default mesh"),
        (["--devices=4", "--config.mesh.fsdp=3"], "must equal the 4"),
        (["--devices=3", "--config.mesh.tensor=3"], "must divide"),
        (["--devices=0"], "cannot plan for 0"),
        (["--device_memory=nan"], "cannot plan"),
        (["--config.data.train=missing.jsonl"], "missing.jsonl"),
    ],
)
def test_dry_run_rejects_infeasible_run_with_specific_error(run_dry_run, flags, expected_pattern):
    exit_code, command_output = run_dry_run(train, "--config.train.alpha=1", *flags)
    assert exit_code == 1
    assert re.search(expected_pattern, command_output), command_output


def test_dry_run_plans_for_gpus_if_cpu_memory_is_insufficient(run_dry_run, monkeypatch):
    monkeypatch.setattr(initialization, "initialize_backend", lambda: create_cpu_backend(1, 16 * GB))
    exit_code, command_output = run_dry_run(train, "--config.train.alpha=1")
    assert exit_code == 0
    assert "does not fit" in command_output
    assert "1 GPU, in bfloat16" in command_output


def test_dry_run_ignores_missing_initial_checkpoint(run_dry_run):
    exit_code, command_output = run_dry_run(dpo, "--devices=1", "--config.train.init=checkpoints/later")
    assert exit_code == 0
    assert "has no checkpoint yet" in command_output
    assert "Its rejected answer" in command_output


@pytest.mark.parametrize("config_name", list_shipped_configs())
def test_dry_run_fits_shipped_config_in_80_gb_devices(config_name, public_data, tiny_model, tmp_path):
    settings = read_config(config_name)
    model_name = settings.get("model.name", "SmolLM2")
    if "SmolLM2" in model_name:
        model_directory = tiny_model
    else:
        model_directory = copy_model_files(model_name, public_data / "model-configs", tmp_path / "model")
    overrides = {"model.name": model_directory, "eval.examples": 4}
    if settings.get("data.train", "names") not in ("names", "embellishments"):
        overrides["data.train"] = write_jsonl(tmp_path / "rows.jsonl", PREFERENCE_ROWS)
    if settings.get("data.reference", "builtin") != "builtin":
        overrides["data.reference"] = write_jsonl(tmp_path / "reference.jsonl", PREFERENCE_ROWS)
    device_count = 4 if settings.get("train.method") == "full" else 1
    algorithm = "dpo" if "dpo" in config_name else "train"

    report = api.dry_run(
        algorithm, config_name, overrides, workdir=tmp_path / "run", devices=device_count, device_memory=80
    )
    parameter_count = report.plan.initial_system.files.architecture.parameter_count
    weight_bytes_per_device = 2 * parameter_count / device_count  # bfloat16
    memory_plan = report.memory_plan
    assert weight_bytes_per_device < memory_plan.total_bytes <= memory_plan.available_bytes <= 80 * GB
    assert f"{parameter_count:,} parameters" in str(report)
    assert f"{memory_plan.total_bytes / GB:.1f} GB per device" in str(report)
