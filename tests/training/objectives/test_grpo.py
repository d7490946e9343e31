"""Compares the GRPO advantages, loss and gradients with TRL's, on the samples that jaxsyn draws."""

import dataclasses
import json
import math

import numpy as np
import pytest

from jaxsyn.grounding import rollouts
from jaxsyn.training.objectives.grpo import compute_advantages, remove_length_trend
from jaxsyn.training.objectives.rollout_source import RolloutSource
from tests.helpers.forward import load_hf_model
from tests.helpers.grpo_runs import write_grpo_inputs
from tests.training.first_step import FirstStep

LORA_TARGETS = ["q_proj", "v_proj", "down_proj"]
# The first group has equal rewards, and the second an unscored sample.
REWARDS = [1.0, 1.0, 1.0, 0.2, None, 0.9, 0.0, 0.5, 2.0]
PROMPT_COUNT = 3
SAMPLE_COUNT = 3
MAX_NEW_TOKENS = 6


def create_trl_trainer(model_directory, output_directory, sequences, trl_options):
    """Returns a trainer that receives `sequences` as its samples, and computes the rest itself."""
    import datasets
    import peft
    import transformers
    import trl

    arguments = trl.GRPOConfig(
        output_directory,
        per_device_train_batch_size=len(REWARDS),
        num_generations=SAMPLE_COUNT,
        max_completion_length=MAX_NEW_TOKENS,
        temperature=0.7,
        bf16=False,
        use_cpu=True,
        **trl_options,
    )
    return trl.GRPOTrainer(
        load_hf_model(model_directory),
        reward_funcs=lambda **_: REWARDS,
        rollout_func=lambda *_: {
            "prompt_ids": [list(sequence.prompt_ids) for sequence in sequences],
            "completion_ids": [list(sequence.completion_ids) for sequence in sequences],
            "logprobs": None,
        },
        args=arguments,
        train_dataset=datasets.Dataset.from_list([{"prompt": "unused"}]),
        processing_class=transformers.AutoTokenizer.from_pretrained(model_directory),
        peft_config=peft.LoraConfig(r=4, lora_alpha=16, target_modules=LORA_TARGETS),
    )


@pytest.mark.parametrize(
    ("overrides", "trl_options"),
    [
        ({}, {}),
        ({"grpo.loss": "grpo", "grpo.beta": 0.3}, {"loss_type": "grpo", "beta": 0.3}),
        ({"grpo.loss": "dr_grpo", "grpo.scale_rewards": False}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    ],
    ids=["default", "grpo_with_kl", "dr_grpo"],
)
def test_loss_and_gradients_match_trl(tiny_model, tmp_path, monkeypatch, overrides, trl_options):
    collect_samples = RolloutSource.collect_samples
    sequences = []

    def collect_uneven_samples(*arguments):
        samples = collect_samples(*arguments)
        sequences[:] = [  # a random model never stops early
            sequence._replace(completion_ids=sequence.completion_ids[: 2 + sequence_index % 5])
            for sequence_index, sequence in enumerate(samples.sequences)
        ]
        return samples._replace(sequences=sequences)

    monkeypatch.setattr(RolloutSource, "collect_samples", collect_uneven_samples)
    settings = write_grpo_inputs(tmp_path, f"def reward(rollouts):\n    return {REWARDS}") | overrides
    settings |= {
        "train.batch_size": PROMPT_COUNT,
        "train.micro_batch_tokens": 192,
        "data.reference_tokens": MAX_NEW_TOKENS,
        "lora.targets": ",".join(LORA_TARGETS),
    }
    first_step = FirstStep(tiny_model, tmp_path, settings, "grpo")
    assert len(first_step.batch.micro_batches) > 1
    gradients, metrics = first_step.compute_gradients()
    trainer = create_trl_trainer(tiny_model, tmp_path, sequences, trl_options)

    def get_tensor(hf_name):
        return trainer.model.get_parameter(f"base_model.model.{hf_name.removesuffix('.weight')}.default.weight")

    first_step.copy_params_to_torch(get_tensor)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    trl_inputs = trainer._generate_and_score_completions([{"prompt": "unused"} for _ in sequences])
    expected_loss = trainer.compute_loss(trainer.model, trl_inputs)
    expected_loss.backward()
    assert metrics["loss"] == pytest.approx(expected_loss.item(), rel=1e-3, abs=1e-6)
    first_step.assert_gradients_match_torch(gradients, get_tensor)
    logged_samples = json.loads((first_step.plan.workdir.path / "samples" / "1.json").read_text())["samples"]
    assert [sample["reward"] for sample in logged_samples] == REWARDS


@pytest.mark.parametrize("seed", range(5))
def test_advantages_are_centered_and_invariant_to_the_reward_scale(seed):
    rng = np.random.default_rng(seed)
    rewards = np.where(rng.random((20, 4)) < 0.3, math.nan, rng.integers(0, 3, (20, 4)))
    advantages = compute_advantages(rewards, uses_std=True)
    assert advantages.any()
    assert not advantages[np.isnan(rewards)].any()
    np.testing.assert_allclose(advantages.sum(axis=1), 0, atol=1e-9)
    np.testing.assert_allclose(compute_advantages(10 * rewards - 3, uses_std=True), advantages, atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_advantages_without_length_trend_are_least_squares_residuals(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(5, 64, (6, 4))
    rewards = rng.random((6, 4)) - lengths / 64
    rewards[0], rewards[1, 2] = 1, math.nan
    advantages = compute_advantages(rewards, uses_std=True)
    has_advantage = advantages != 0
    group_indicators = np.eye(6)[np.nonzero(has_advantage)[0]]
    features = np.column_stack([group_indicators, lengths[has_advantage]])
    expected = advantages.copy()
    expected[has_advantage] -= features @ np.linalg.lstsq(features, advantages[has_advantage])[0]
    np.testing.assert_allclose(remove_length_trend(advantages, lengths), expected, atol=1e-9)
    np.testing.assert_array_equal(remove_length_trend(advantages, np.full((6, 4), 64)), advantages)


@pytest.mark.parametrize(
    ("variant", "shortest_response", "expected"),
    [
        ("original", "In 1990.", [-0.5, 1, -0.5]),
        ("original", rollouts.REFUSAL_DEMONSTRATION, [-3, 1.5, 1.5]),
        ("original", " ", [-3, 1.5, 1.5]),
        ("no_evidence", "In 1990.", [-3, 1, 2]),
    ],
)
def test_keep_length_removes_the_trend_only_from_answers(
    tiny_model, tmp_path, monkeypatch, variant, shortest_response, expected
):
    sample_groups = rollouts.sample_groups
    responses = [shortest_response, "In 1991.", "In 1992."]

    def sample_uneven_groups(*arguments, **options):
        for group in sample_groups(*arguments, **options):
            yield [
                dataclasses.replace(sample, response=response, token_ids=(5,) * token_count, variant=variant)
                for token_count, (sample, response) in enumerate(zip(group, responses, strict=True), 1)
            ]

    monkeypatch.setattr(rollouts, "sample_groups", sample_uneven_groups)
    settings = write_grpo_inputs(tmp_path, f"def reward(rollouts):\n    return {[0, 4, 5] * PROMPT_COUNT}")
    settings |= {"train.batch_size": PROMPT_COUNT, "grpo.keep_length": True, "grpo.scale_rewards": False}
    advantages = FirstStep(tiny_model, tmp_path, settings, "grpo").batch.loss_inputs.advantages
    np.testing.assert_allclose(advantages, expected * PROMPT_COUNT, atol=1e-6)
