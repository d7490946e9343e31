"""Tests for `python -m jaxsyn.generate`."""

import subprocess
import sys

import pytest

from jaxsyn import api, generate
from jaxsyn.inference.generator import TextGenerator
from tests.helpers.jsonl_files import write_jsonl

INTERRUPTED_EXIT_STATUS = 130


def test_generate_command_preserves_rows_and_reports_overlong_prompts(tiny_model, tmp_path, capsys):
    input_rows = [
        {"id": 1, "prompt": "Hi", "response": "old"},
        {"id": 2, "prompt": "word " * 3000},
        {"id": 3, "prompt": "Yo"},
    ]
    input_path = write_jsonl(tmp_path / "input.jsonl", input_rows)
    output_path = tmp_path / "output.jsonl"
    flags = [f"--model={tiny_model}", f"--input={input_path}", f"--output={output_path}", "--dtype=float32"]
    assert generate.main([*flags, "--max_new_tokens=3"]) == 0
    output_rows = list(api.read_records(output_path))
    actual = [(row["id"], row["finish"], bool(row["response"])) for row in output_rows]
    assert actual == [(1, "length", True), (2, "too_long", False), (3, "length", True)]
    assert output_rows[0]["response_original"] == "old"
    assert "1 prompts are too long" in capsys.readouterr().out


def test_generate_command_does_not_add_pytorch_to_sys_modules(tiny_model, tmp_path):
    input_path = write_jsonl(tmp_path / "input.jsonl", [{"prompt": "Hi"}])
    script = (
        "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules));"
        "runpy.run_module('jaxsyn.generate', run_name='__main__')"
    )
    flags = [f"--model={tiny_model}", f"--input={input_path}", f"--output={tmp_path}/output.jsonl"]
    stdout = subprocess.check_output([sys.executable, "-c", script, *flags, "--max_new_tokens=1"], text=True)
    assert stdout.split()[-1] == "False"


def test_generate_command_resumes_with_identical_output_after_interrupt(tiny_model, tmp_path, monkeypatch):
    input_path = write_jsonl(tmp_path / "input.jsonl", [{"prompt": f"Row {row_index}"} for row_index in range(6)])
    expected_path = tmp_path / "expected.jsonl"
    actual_path = tmp_path / "actual.jsonl"
    flags = [f"--model={tiny_model}", f"--input={input_path}", "--max_new_tokens=3", "--dtype=float32"]
    assert generate.main([*flags, f"--output={expected_path}"]) == 0
    original_generate = TextGenerator.generate
    start_indices = []

    def generate_responses_until_interrupt(generator, prompts, sampling, *, prompt_indices):
        start_indices.append(prompt_indices[0])
        replies = original_generate(generator, prompts, sampling, prompt_indices=prompt_indices)
        for reply_index, reply in enumerate(replies):
            if reply_index == 4:
                raise KeyboardInterrupt
            yield reply

    monkeypatch.setattr(TextGenerator, "generate", generate_responses_until_interrupt)
    assert generate.main([*flags, f"--output={actual_path}"]) == INTERRUPTED_EXIT_STATUS
    assert generate.main([*flags, f"--output={actual_path}"]) == 0
    assert start_indices == [0, 4]
    assert actual_path.read_text() == expected_path.read_text()


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("--temperature=-1", "temperature"),
        ("--top_p=0", "top_p"),
        ("--checkpoint=nonexistent", "nonexistent"),
        ("--x", "'x'"),
    ],
)
def test_generate_command_reports_invalid_flag(tiny_model, tmp_path, capsys, flag, expected_message):
    input_path = write_jsonl(tmp_path / "input.jsonl", [{"prompt": "Hi"}])
    flags = [f"--model={tiny_model}", f"--input={input_path}", f"--output={tmp_path}/output.jsonl"]
    assert generate.main([*flags, flag]) == 1
    assert expected_message in capsys.readouterr().err
