"""Tests of the `jaxsyn` console script and of `python -m jaxsyn`."""

import importlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import jaxsyn
from jaxsyn import __main__ as entry_point

REPOSITORY_ROOT = Path(__file__).parent.parent
PROJECT_METADATA = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
PROBE_COMMAND_SOURCE = '''"""Prints its arguments.

Further details.
"""
import sys

if __name__ == "__main__":
    import local_module
    print(sys.argv[1:], local_module.VALUE, sys.modules["__main__"].__file__)
    sys.exit(3)
'''


def run_python(*arguments, working_directory=REPOSITORY_ROOT):
    process = subprocess.run([sys.executable, *arguments], cwd=working_directory, capture_output=True, text=True)
    return process.returncode, process.stdout, process.stderr


def run_main(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["jaxsyn", *arguments])
    return entry_point.main()


@pytest.mark.parametrize("arguments", [[], ["--help"], ["-h"]])
def test_help_lists_each_module_with_main_function(arguments, monkeypatch, capsys):
    assert run_main(monkeypatch, *arguments) == 0
    help_text = " ".join(capsys.readouterr().out.split())
    for module_path in (REPOSITORY_ROOT / "jaxsyn").glob("[a-z]*.py"):
        module = importlib.import_module(f"jaxsyn.{module_path.stem}")
        assert (f"{module_path.stem} {module.__doc__.splitlines()[0]}" in help_text) == hasattr(module, "main")


def test_help_imports_no_dependency():
    exit_status, output, _ = run_python("-S", "-m", "jaxsyn")  # -S omits site-packages from sys.path
    assert exit_status == 0
    assert "\n  train " in output


def test_version_matches_project_metadata(monkeypatch, capsys):
    assert run_main(monkeypatch, "--version") == 0
    assert capsys.readouterr().out == f"jaxsyn {PROJECT_METADATA['version']}\n"


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("trian", "unknown command 'trian'; did you mean 'train'?\n"),
        ("human-check", "did you mean 'human_check'?\n"),
        ("api", "unknown command 'api'\n"),
        ("--config=orca", "expected a command before the flag --config\n"),
    ],
)
def test_invalid_command_is_rejected(argument, expected_message, monkeypatch, capsys):
    assert run_main(monkeypatch, argument) == 1
    assert expected_message in capsys.readouterr().err


def test_command_error_matches_module_error():
    actual_result = run_python("-m", "jaxsyn", "train", "--config.train.stepz=1")
    assert actual_result == run_python("-m", "jaxsyn.train", "--config.train.stepz=1")
    assert actual_result[0] == 1
    assert "did you mean 'train.steps'" in actual_result[2]


@pytest.mark.parametrize("interpreter_flags", [[], ["-u"]])
@pytest.mark.parametrize("arguments", [["jaxsyn"], ["jaxsyn", "export", "--help"]])
def test_closed_output_pipe_prints_no_traceback(interpreter_flags, arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as output_pipe:
        command = [sys.executable, *interpreter_flags, "-m", *arguments]
        process = subprocess.run(command, cwd=REPOSITORY_ROOT, stdout=output_pipe, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (141, b"")


def test_console_script_discovers_new_command_and_runs_it_as_module(tmp_path, monkeypatch):
    package_directory = tmp_path / "site" / "jaxsyn"
    package_directory.mkdir(parents=True)
    for module in (jaxsyn, entry_point):
        shutil.copy(module.__file__, package_directory)
    shutil.copytree(REPOSITORY_ROOT / "jaxsyn" / "cli", package_directory / "cli")
    (package_directory / "probe.py").write_text(PROBE_COMMAND_SOURCE)
    (tmp_path / "local_module.py").write_text("VALUE = 7")
    module_name, function_name = PROJECT_METADATA["scripts"]["jaxsyn"].split(":")
    script_path = tmp_path / "site" / "console_script.py"
    script_path.write_text(f"from {module_name} import {function_name}\nraise SystemExit({function_name}())")
    monkeypatch.setenv("PYTHONPATH", str(package_directory.parent))

    assert run_python(script_path, working_directory=tmp_path)[1].endswith("\n  probe  Prints its arguments.\n")
    arguments = ["--version", "two words"]
    expected_result = (3, f"{arguments} 7 {package_directory / 'probe.py'}\n", "")
    assert run_python("-m", "jaxsyn.probe", *arguments, working_directory=tmp_path) == expected_result
    assert run_python(script_path, "probe", *arguments, working_directory=tmp_path) == expected_result
