"""Tests of `--config` flags and of start-up imports, through the commands."""

import subprocess
import sys

import pytest

from jaxsyn import api, dpo, train


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("--config.train.stpes=5", "did you mean 'train.steps'"),
        ("--config.train.steps=0", "train.steps must be from 1"),
        ("--config=missing.py", "the shipped configs are distillation, grounded"),
        ("steps=5", "unexpected argument"),
    ],
)
@pytest.mark.parametrize("command", [train, dpo])
def test_command_rejects_invalid_setting_before_loading_model(command, argument, expected_message, tmp_path, capsys):
    assert command.main([argument, "--config.model.name=/no/such/model", f"--workdir={tmp_path}/run"]) == 1
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize(("flag_value", "expected_exit_code"), [("true", 0), ("false", 1)])
def test_boolean_override_controls_truncation(tiny_model, tmp_path, capsys, flag_value, expected_exit_code):
    data_path = tmp_path / "rows.csv"
    csv_rows = [f"{row_index} {'word ' * 300},Why?,Because." for row_index in range(20)]
    data_path.write_text("\n".join(["context,query,completion", *csv_rows]))
    arguments = [
        "--dry_run",
        f"--workdir={tmp_path}/run",
        f"--config.model.name={tiny_model}",
        f"--config.data.train={data_path}",
        "--config.train.alpha=1",
        "--config.train.max_length=128",
        f"--config.train.truncate={flag_value}",
    ]
    assert train.main(arguments) == expected_exit_code
    if expected_exit_code:
        assert "train.max_length" in capsys.readouterr().err


def test_api_import_and_help_do_not_import_large_dependencies():
    script = """
import importlib, sys, jaxsyn.api
for command_name in "train dpo corrupt generate score evaluate export calibrate human_check".split():
    assert importlib.import_module(f"jaxsyn.{command_name}").main(["--help"]) == 0
print({"jax", "transformers", "datasets", "spacy", "openai", "torch", "scipy"} & set(sys.modules))
"""
    script_output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert script_output.splitlines()[-1] == "set()"
    assert all(callable(getattr(api, public_name)) for public_name in api.__all__)
