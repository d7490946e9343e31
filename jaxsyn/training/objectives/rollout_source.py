"""The samples of a GRPO step: selection of the prompts, generation with the current policy, and scoring."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxsyn.data.packing import Packer, TokenizedExample
from jaxsyn.errors import UserError
from jaxsyn.grounding import rollouts
from jaxsyn.grounding.question_variants import VariantMixture
from jaxsyn.grounding.rewards import RewardFunction
from jaxsyn.grounding.rollouts import Rollout
from jaxsyn.inference.engine import Engine
from jaxsyn.inference.generator import TextGenerator
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.runtime import distributed
from jaxsyn.storage import versioned_json
from jaxsyn.training.dataset import TrainingDataset
from jaxsyn.training.objectives.interface import ModelParams

_FORMAT_VERSION = 1
_TYPICAL_LENGTH_FRACTION = 0.75  # of `max_new_tokens`, for fitting the micro-batch shapes


class ScoredSamples(NamedTuple):
    """The sequences of a step, group by group, with their rewards (NaN if unscored) and the step's metrics.

    `is_answer` is False for a refusal, an empty reply, and every sample of a prompt that expects a refusal.
    """

    sequences: list[TokenizedExample]
    rewards: Float[np.ndarray, "prompts samples"]
    is_answer: Bool[np.ndarray, "prompts samples"]
    metrics: dict[str, float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutSource:
    """The producer of each step's scored samples. All processes generate, and process 0 computes the rewards.

    Attributes:
        dataset: The user's prompts.
        variant_mixture: The edits of the prompts.
        engine: The decode engine.
        packer: The packer that each step's prefill starts from.
        merge_params: Returns the weights for generation from the frozen and the trainable weights.
        sampling: The sampling parameters.
        prompt_count: The number of prompts in a step.
        sample_count: The number of samples per prompt.
        get_reward_function: Returns the same reward function at each call. Only process 0 calls it.
        log_directory: The directory of one JSON file per step, with its samples and their rewards.
    """

    dataset: TrainingDataset
    variant_mixture: VariantMixture
    engine: Engine
    packer: Packer
    merge_params: Callable[..., Mapping[str, Any]]
    sampling: Sampling
    prompt_count: int
    sample_count: int
    get_reward_function: Callable[[], RewardFunction]
    log_directory: Path

    @property
    def max_new_tokens(self) -> int:
        return self.sampling.max_new_tokens

    def get_approximate_sequences(self, step_index: int) -> list[TokenizedExample]:
        """Returns the prompts of `step_index` with placeholder completions that share no prefix."""
        completion_length = max(round(_TYPICAL_LENGTH_FRACTION * self.max_new_tokens), 1)
        prompts = (self.dataset.chat_format.encode_prompt(rollout.prompt) for rollout in self._get_inputs(step_index))
        return [
            TokenizedExample(prompt_ids, [sample_index] * completion_length)
            for prompt_ids in prompts
            for sample_index in range(self.sample_count)
        ]

    def collect_samples(self, step_index: int, params: ModelParams) -> ScoredSamples:
        """Samples `params` on the prompts of the zero-based `step_index`, and scores the samples."""
        chat_format = self.dataset.chat_format
        self.engine.packer = self.packer  # shapes that earlier steps added would change a resumed run's rounding
        generator = TextGenerator(self.engine, self.merge_params(params.frozen, params.trainable), chat_format)
        groups = list(
            rollouts.sample_groups(
                generator,
                self._get_inputs(step_index),
                self.sampling,
                sample_count=self.sample_count,
                start_index=step_index * self.prompt_count,
            )
        )
        self.engine.release_cache()  # the memory plan does not include the KV cache
        samples = [sample for group in groups for sample in group]
        rewards = distributed.broadcast_from_primary(lambda: list(self.get_reward_function()(samples)))
        if step_index == 0:
            _check_first_rewards(samples, rewards)
        if jax.process_index() == 0:
            self._write_samples(step_index + 1, samples, rewards)
        sequences = []
        for group in groups:
            prompt_ids = chat_format.encode_prompt(group[0].prompt)
            sequences += [TokenizedExample(prompt_ids, sample.token_ids) for sample in group]
        reward_array = np.array(rewards, float).reshape(len(groups), -1)
        is_answer = np.reshape(list(map(_is_answer, samples)), reward_array.shape)
        return ScoredSamples(sequences, reward_array, is_answer, _compute_metrics(samples, rewards))

    def _get_inputs(self, step_index: int) -> list[Rollout]:
        inputs = []
        max_prompt_length = self.dataset.max_length - self.max_new_tokens
        chat_format = self.dataset.chat_format
        for position in range(step_index * self.prompt_count, (step_index + 1) * self.prompt_count):
            conversation = self.dataset.get_example(self.dataset.get_example_index(position))
            # Only a run with `train.truncate` has longer prompts.
            prompt, _ = chat_format.truncate_and_encode_prompt(conversation.prompt, max_prompt_length)
            original = Rollout.from_conversation(dataclasses.replace(conversation, prompt=prompt))
            variant = self.variant_mixture.select_variant(original, position)
            inputs.append(variant if len(chat_format.encode_prompt(variant.prompt)) <= max_prompt_length else original)
        return inputs

    def _write_samples(self, step_number: int, samples: Sequence[Rollout], rewards: Sequence[float | None]) -> None:
        field_names = ("source_location", "variant", "query", "expected_answer", "response", "is_demonstration")
        rows = [
            {field_name: getattr(sample, field_name) for field_name in field_names} | {"reward": reward}
            for sample, reward in zip(samples, rewards, strict=True)
        ]
        versioned_json.write_versioned_json(
            self.log_directory / f"{step_number}.json", {"samples": rows}, version=_FORMAT_VERSION
        )


def _is_answer(sample: Rollout) -> bool:
    return sample.variant != "no_evidence" and bool(sample.response.strip()) and not sample.is_refusal


def _check_first_rewards(samples: Sequence[Rollout], rewards: Sequence[float | None]) -> None:
    """Raises UserError if the rewards suggest that the run cannot score the user's own prompts."""
    original_rewards = [reward for sample, reward in zip(samples, rewards, strict=True) if sample.variant == "original"]
    if not any(original_rewards) and 2 * original_rewards.count(None) > len(rewards):
        raise UserError(
            f"{original_rewards.count(None)} of the {len(rewards)} samples of the first step have no reward: check "
            "that grpo.judge reads the language of data.reference, and that grpo.rewards return numbers"
        )


def _compute_metrics(samples: Sequence[Rollout], rewards: Sequence[float | None]) -> dict[str, float]:
    """Returns means over the policy's own samples. A metric without samples in this step is omitted."""
    values_by_metric: dict[str, list[float]] = {}
    for sample, reward in zip(samples, rewards, strict=True):
        sample_values: dict[str, float] = {
            "completion_tokens": len(sample.token_ids),
            "truncated": sample.is_truncated,
            "unscored": reward is None,
        }
        if reward is not None:
            sample_values |= {"reward": reward, f"reward/{sample.variant}": reward}
        if sample.variant != "no_evidence":
            sample_values["refusals"] = sample.is_refusal
        if not sample.is_demonstration:
            for metric_name, sample_value in sample_values.items():
                values_by_metric.setdefault(metric_name, []).append(sample_value)
    return {metric_name: fmean(values) for metric_name, values in values_by_metric.items()}
