"""Tests of preference pair sampling on the synthetic tasks."""

import json
import re

import pytest

from jaxsyn import api, sample_pairs
from jaxsyn.data.packing import Packer, TokenizedExample
from tests.data.tasks.synthetic.test_mixture import CUSTOM_TASK_CODE
from tests.helpers.fake_systems import FakeSystem

SAMPLES_PER_PROMPT = 4


def generate_text(prompt, request_index):
    """Returns only correct samples for every third prompt, and correct and incorrect samples for all other prompts."""
    pier_number = re.search(r"\d+", prompt.context)[0]
    prompt_index, sample_index = divmod(request_index, SAMPLES_PER_PROMPT)
    answer = f"Pier {pier_number}."
    if prompt_index % 3 == 0:
        return answer
    samples = ["The other one.", answer, f"Pier {pier_number}, in Bergen.", f"It leaves from Pier {pier_number}."]
    return samples[sample_index]


def test_sample_pairs_resumes_and_rejects_hallucination_of_similar_length(tmp_path):
    task_path = tmp_path / "custom.py"
    task_path.write_text(CUSTOM_TASK_CODE)
    output_path = tmp_path / "pairs.jsonl"
    pair_options = {"tasks": str(task_path), "prompts": 9}

    def generate_text_until_failure(prompt, request_index):
        if request_index >= 18:
            raise RuntimeError("simulated failure")
        return generate_text(prompt, request_index)

    with pytest.raises(RuntimeError, match="simulated failure"):
        api.sample_pairs(FakeSystem("model", generate_text_until_failure), output_path, **pair_options)
    resumed_system = FakeSystem("model", generate_text)
    assert api.sample_pairs(resumed_system, output_path, **pair_options) == {str(task_path): 6}
    assert resumed_system.prompt_indices == list(range(16, 36))
    for row in map(json.loads, output_path.read_text().splitlines()):
        pier_number = re.search(r"\d+", row["context"])[0]
        assert row["chosen"] == f"It leaves from Pier {pier_number}."
        assert row["rejected"] == f"Pier {pier_number}, in Bergen."
        assert row["invented"] == ["Bergen"]


def test_sample_pairs_command_fails_without_correct_samples(tiny_model, tmp_path, capsys):
    flags = [f"--model={tiny_model}", f"--output={tmp_path / 'pairs.csv'}", "--prompts=2", "--max_new_tokens=2"]
    assert sample_pairs.main([*flags, "--tasks=records"]) == 1
    assert "no prompt has both" in capsys.readouterr().err
    assert not (tmp_path / "pairs.csv").exists()


def test_pack_rows_stores_repeated_sample_prompts_once():
    prompts = [[first_token_id, *range(60)] for first_token_id in (1, 2, 3)]
    rows = Packer(64, 64).pack_rows([TokenizedExample(prompt_ids) for prompt_ids in prompts * SAMPLES_PER_PROMPT])
    assert sorted(sorted(row.paths) for row in rows) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]
    assert [row.length for row in rows] == [60] * 3
