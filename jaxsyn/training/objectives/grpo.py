"""Group Relative Policy Optimization (Shao et al. 2024), with one update per batch of samples as in TRL's default."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxsyn.config.schema import GrpoConfig
from jaxsyn.data.packing import PackedBatch, TokenizedExample
from jaxsyn.models.llama.modeling import LlamaModel
from jaxsyn.runtime import compilation, sharding
from jaxsyn.training.dataset import count_tokens
from jaxsyn.training.objectives import logprobs
from jaxsyn.training.objectives.batching import BatchingConfig, fit_packer, pack_micro_batches
from jaxsyn.training.objectives.interface import Batch, Metrics, ModelParams, ObjectiveState
from jaxsyn.training.objectives.rollout_source import RolloutSource

_STD_EPSILON = 1e-4


class GrpoMicroBatch(NamedTuple):
    """Packed samples, with the reference model's log-probability of each target if the KL term is enabled."""

    packed_batch: PackedBatch
    ref_logprobs: Float[Any, "rows length"] | None = None


class GrpoLossInputs(NamedTuple):
    """The advantage of each packed sequence, and the weight of each of its tokens in the loss. Padding has weight 0."""

    advantages: Float[ArrayLike, " sequences"]
    token_weights: Float[ArrayLike, " sequences"]


class GrpoObjective:
    """The `Objective` of `jaxsyn.grpo`. A batch depends only on its step and the parameters, so resumption is exact."""

    def __init__(
        self,
        model: LlamaModel,
        rollout_source: RolloutSource,
        config: GrpoConfig,
        *,
        batching: BatchingConfig,
        reference_params: Mapping[str, Any],
    ) -> None:
        """Fits the micro-batch shapes to the first prompts. `reference_params` is used only if `config.beta` > 0."""
        self._model = model
        self._rollout_source = rollout_source
        self._config = config
        self._reference_params = reference_params
        self._sequence_count = rollout_source.prompt_count * config.samples
        self._packer, self._sample_batches = fit_packer(
            batching,
            rollout_source.get_approximate_sequences,
            batch_size=rollout_source.prompt_count,
            group_size=config.samples,
        )
        self._compute_logprobs = functools.partial(
            logprobs.compute_token_logprobs, model, temperature=config.temperature
        )
        self._batch_sharding = sharding.get_batch_sharding(model.mesh)
        self._reference_program = compilation.jit(self._compute_logprobs, out_shardings=self._batch_sharding)

    def init_state(self) -> ObjectiveState:
        """Returns an empty state."""
        return {}

    def build_batch(
        self, step_index: int, params: ModelParams, objective_state: ObjectiveState
    ) -> tuple[Batch, ObjectiveState]:
        """Samples and scores the replies of the zero-based `step_index` with `params`."""
        config = self._config
        sequences, rewards, is_answer, metrics = self._rollout_source.collect_samples(step_index, params)
        advantages = compute_advantages(rewards, uses_std=config.scale_rewards)
        target_counts = np.reshape([sequence.target_count for sequence in sequences], rewards.shape)
        if config.keep_length:  # a refusal is short, so the trend would cancel its penalty or its reward
            advantages = np.where(is_answer, remove_length_trend(advantages * is_answer, target_counts), advantages)
        token_weights = compute_token_weights(target_counts, config.loss, self._rollout_source.max_new_tokens)

        # Without the KL term, a group of equal rewards has no gradient. A step requires one micro-batch.
        has_signal = np.count_nonzero(advantages, axis=1) > 0
        is_packed_group = has_signal | bool(config.beta)
        is_packed_group[0] |= not is_packed_group.any()
        sequence_indices = np.flatnonzero(np.repeat(is_packed_group, config.samples))
        packed_sequences = [sequences[sequence_index] for sequence_index in sequence_indices]
        padding = (0, self._sequence_count - len(sequence_indices))
        loss_inputs = GrpoLossInputs(
            *(np.pad(np.float32(values).ravel()[sequence_indices], padding) for values in (advantages, token_weights))
        )
        metrics |= {"groups_with_signal": float(has_signal.mean())}
        token_count = sum(map(count_tokens, sequences))
        return Batch(self._make_micro_batches(packed_sequences), loss_inputs, token_count, metrics), objective_state

    def get_batch_specs(self) -> Batch:
        """Returns a batch with one micro-batch of each shape to precompile."""
        micro_batches = []
        for packed_batch in sharding.shard_batch(self._sample_batches, self._model.mesh):
            logprobs_spec = jax.ShapeDtypeStruct(packed_batch.labels.shape, np.float32, sharding=self._batch_sharding)
            micro_batches.append(GrpoMicroBatch(packed_batch, logprobs_spec if self._config.beta else None))
        return Batch(micro_batches, GrpoLossInputs(*np.zeros((2, self._sequence_count), np.float32)), token_count=0)

    def compute_loss(
        self,
        params: ModelParams,
        micro_batch: GrpoMicroBatch,
        loss_inputs: GrpoLossInputs,
        *,
        dropout_key: PRNGKeyArray,
    ) -> Metrics:
        """Returns one micro-batch's contribution to "loss", and to "kl" if `config.beta` > 0."""
        packed_batch, ref_logprobs = micro_batch
        is_target = packed_batch.sequence_ids >= 0

        def sum_weighted_tokens(token_values: Array, sequence_weights: ArrayLike) -> Array:
            sequence_sums = logprobs.compute_sequence_sums(token_values, packed_batch, self._sequence_count)
            return jnp.sum(sequence_sums * sequence_weights)

        token_logprobs = jnp.where(is_target, self._compute_logprobs(params.merge_params(), packed_batch), 0)
        # The samples are from the current policy, so this importance ratio is 1 and is never clipped.
        ratios = jnp.exp(token_logprobs - jax.lax.stop_gradient(token_logprobs))
        loss = -sum_weighted_tokens(ratios, jnp.multiply(loss_inputs.advantages, loss_inputs.token_weights))
        if ref_logprobs is None:
            return {"loss": loss}
        log_ratios = jnp.where(is_target, ref_logprobs, 0) - token_logprobs
        kl = sum_weighted_tokens(ratios * (jnp.expm1(log_ratios) - log_ratios), loss_inputs.token_weights)
        return {"loss": loss + self._config.beta * kl, "kl": kl}

    def _make_micro_batches(self, sequences: Sequence[TokenizedExample]) -> list[GrpoMicroBatch]:
        host_batches = pack_micro_batches(self._packer, sequences, group_size=self._config.samples)
        packed_batches = sharding.shard_batch(host_batches, self._model.mesh)
        if not self._config.beta:
            return list(map(GrpoMicroBatch, packed_batches))
        reference_params = dict(self._reference_params)
        return [
            GrpoMicroBatch(packed_batch, self._reference_program(reference_params, packed_batch))
            for packed_batch in packed_batches
        ]


def compute_advantages(
    rewards: Float[np.ndarray, "prompts samples"], *, uses_std: bool
) -> Float[np.ndarray, "prompts samples"]:
    """Returns each reward minus its group's mean, optionally over the group's standard deviation. NaN yields 0."""
    advantages = np.zeros_like(rewards)
    for group_rewards, group_advantages in zip(rewards, advantages, strict=True):
        is_scored = ~np.isnan(group_rewards)
        scores = group_rewards[is_scored]
        if len(set(scores)) > 1:
            divisor = scores.std(ddof=1) + _STD_EPSILON if uses_std else 1
            group_advantages[is_scored] = (scores - scores.mean()) / divisor
    return advantages


def remove_length_trend(
    advantages: Float[np.ndarray, "prompts samples"], lengths: Int[np.ndarray, "prompts samples"]
) -> Float[np.ndarray, "prompts samples"]:
    """Returns the residuals of a regression of `advantages` on the lengths within each group. Zeros stay zero.

    A judge passes short replies more often, and the credit for detail favors long ones, so the raw advantages change
    the policy's length.
    """
    has_advantage = advantages != 0
    sample_counts = np.maximum(has_advantage.sum(axis=1, keepdims=True), 1)
    mean_lengths = (lengths * has_advantage).sum(axis=1, keepdims=True) / sample_counts
    length_deviations = (lengths - mean_lengths) * has_advantage
    if not length_deviations.any():
        return advantages
    slope = np.sum(advantages * length_deviations) / np.sum(length_deviations**2)
    return advantages - slope * length_deviations


def compute_token_weights(target_counts: np.ndarray, loss_type: str, max_new_tokens: int) -> np.ndarray:
    """Returns the weight of each sequence's tokens under TRL's `loss_type`: "dapo", "grpo" or "dr_grpo"."""
    mean_lengths = {"dapo": target_counts.mean(), "grpo": target_counts, "dr_grpo": max_new_tokens}[loss_type]
    return np.ones(target_counts.shape) / (target_counts.size * np.maximum(mean_lengths, 1))
