"""Tests of the Python snippets in release 0.1's user docs, with a small model and reduced example and token counts."""

import random
import shutil
from pathlib import Path

from jaxsyn import api

from . import commands


def run_snippet(snippet_name, substitutions=None):
    """Executes snippets/SNIPPET_NAME.py with each key of `substitutions` replaced, and returns its globals."""
    snippet_path = Path("snippets", f"{snippet_name}.py")
    source_code = snippet_path.read_text()
    for original_text, replacement_text in (substitutions or {}).items():
        assert source_code.count(original_text) == 1, f"{snippet_path} must contain {original_text!r} exactly once"
        source_code = source_code.replace(original_text, replacement_text)
    namespace = {"release_test_api": api}
    exec(compile(source_code, snippet_path, "exec"), namespace)
    return namespace


def test_every_snippet_has_a_test():
    for snippet_path in Path("snippets").iterdir():
        assert f"test_{snippet_path.stem}_snippet_runs" in globals()


def test_config_0_snippet_runs():
    config = run_snippet("config_0")["get_config"]()
    assert config["model.name"] == "Qwen/Qwen2.5-7B-Instruct"
    assert config["model.format"] == "auto"
    assert len(config) > 2


def test_evaluation_0_snippet_runs():
    shutil.copytree("runs/postfix", "checkpoints/run")
    substitutions = {
        "limit=50, names_per_list=20": "limit=3, names_per_list=1",
        '"eval")': f'"eval", sampling=release_test_api.Sampling(max_new_tokens={commands.MAX_NEW_TOKENS}))',
        'checkpoint="checkpoints/run"': 'checkpoint="checkpoints/run", dtype="float32"',
    }
    assert run_snippet("evaluation_0", substitutions)["results"]["systems"]["run"]["verdict"]


def test_judges_0_snippet_runs(capsys):
    run_snippet("judges_0")
    assert "checked.csv" in capsys.readouterr().out


def test_python_0_snippet_runs():
    substitutions = {
        '{"train.steps": 200}': repr(commands.POSTFIX_SETTINGS),
        'load(checkpoint="checkpoints/notebook"': 'load(checkpoint="checkpoints/notebook", dtype="float32"',
        'describe(checkpoint="checkpoints/notebook"': 'describe(checkpoint="checkpoints/notebook", dtype="float32"',
        "max_new_tokens=32": f"max_new_tokens={commands.MAX_NEW_TOKENS}",
        "api.Sampling()": f"api.Sampling(max_new_tokens={commands.MAX_NEW_TOKENS})",
    }
    namespace = run_snippet("python_0", substitutions)
    assert "exact_match" in namespace["summary"].after
    assert namespace["results"]["systems"]["notebook"]["verdict"]


def test_serving_0_snippet_runs():
    commands.run_command(*commands.get_export_arguments("postfix_hf", "my-model"))
    run_snippet("serving_0")


def test_synthetic_0_snippet_runs():
    problem = run_snippet("synthetic_0")["problem"](random.Random(0))
    assert isinstance(problem, api.Problem)
    assert problem.needs[0] in problem.answer
