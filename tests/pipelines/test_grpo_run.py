"""Tests of `jaxsyn.grpo` from its command line and from the API."""

import json
import shutil
from statistics import fmean

import pytest

from jaxsyn import api, grpo
from jaxsyn.errors import UserError
from jaxsyn.grounding.rollouts import REFUSAL_DEMONSTRATION
from tests.helpers import devices
from tests.helpers.grpo_runs import write_grpo_inputs
from tests.helpers.jsonl_files import write_jsonl
from tests.helpers.tiny_models import SHORT_RUN_SETTINGS, read_metrics


def read_samples(workdir, step):
    return json.loads((workdir / "samples" / f"{step}.json").read_text())["samples"]


def test_resumed_postfix_run_repeats_the_samples_and_metrics_of_an_uninterrupted_run(tiny_model, tmp_path):
    settings = SHORT_RUN_SETTINGS | write_grpo_inputs(tmp_path)
    settings |= {"model.name": tiny_model, "train.method": "postfix", "train.checkpoint_every": 2}
    settings |= {"grpo.rewards": f"grounding,{settings['grpo.rewards']}:0.1", "grpo.no_evidence": 0.5}
    flags = [f"--config.{config_key}={config_value}" for config_key, config_value in settings.items()]
    workdir, resumed_workdir = tmp_path / "uninterrupted", tmp_path / "resumed"
    assert grpo.main([*flags, f"--workdir={workdir}"]) == 0
    shutil.copytree(workdir, resumed_workdir)
    shutil.rmtree(resumed_workdir / "checkpoints" / "3")
    shutil.rmtree(resumed_workdir / "samples")
    assert grpo.main([*flags, f"--workdir={resumed_workdir}"]) == 0

    assert [path.name for path in (resumed_workdir / "samples").iterdir()] == ["3.json"]
    assert read_samples(resumed_workdir, 3) == read_samples(workdir, 3)
    assert read_metrics(resumed_workdir)[2] | {"seconds": 0} == read_metrics(workdir)[2] | {"seconds": 0}
    assert read_metrics(workdir)[2]["gradient_norm"] > 0
    demonstrations = [
        sample for step in (1, 2, 3) for sample in read_samples(workdir, step) if sample["is_demonstration"]
    ]
    assert {(sample["variant"], sample["response"]) for sample in demonstrations} == {
        ("no_evidence", REFUSAL_DEMONSTRATION)
    }

    (tmp_path / "checksum.py").write_text("def reward(rollouts):\n    return [0] * len(rollouts)")
    with pytest.raises(UserError, match="not the same training data"):
        api.grpo(settings, workdir=workdir)


def test_training_raises_a_reward_function(tmp_path):
    def count_lowercase_letters(rollouts):
        return [sum("a" <= character <= "z" for character in rollout.response) for rollout in rollouts]

    settings = devices.make_settings(devices.save_model_and_data(tmp_path), "lora", "grpo")
    settings |= {"grpo.rewards": f"{settings['grpo.rewards']}:0", "grpo.beta": 0, "grpo.samples": 8, "train.steps": 30}
    api.grpo(settings, workdir=tmp_path / "run", rewards=[count_lowercase_letters])
    rewards = [row["reward"] for row in read_metrics(tmp_path / "run")]
    assert fmean(rewards[-5:]) > 2 * fmean(rewards[:5])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.alpha": 0.5}, "grpo.beta"),
        ({"grpo.samples": 1}, "grpo.samples must be from 2"),
        ({"grpo.judge": "llm"}, "grpo.judge=llm requires an LLM endpoint"),
        ({"grpo.rewards": "absent.py"}, "absent.py"),
        ({"data.train": "prompts.jsonl"}, "--config.data.reference=prompts.jsonl"),
        ({"data.reference": "bare.jsonl"}, "no prompt with a 'context'"),
    ],
)
def test_invalid_run_is_rejected_before_weights_load(tiny_model, tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    messages = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": "Who wrote Emma?"}]
    write_jsonl(tmp_path / "bare.jsonl", [{"messages": messages}])
    with pytest.raises(UserError, match=message):
        api.plan_run("grpo", {"model.name": tiny_model}, overrides, tmp_path / "run")


def test_memory_plan_grows_with_the_samples_of_a_prompt(tiny_model, tmp_path):
    settings = write_grpo_inputs(tmp_path) | {"model.name": tiny_model, "data.reference_tokens": 100}
    lengths = [
        api.plan_run("grpo", settings, {"grpo.samples": count}, tmp_path / "run").get_workload().max_sequence_length
        for count in (2, 10)
    ]
    assert lengths[1] - lengths[0] == 800
