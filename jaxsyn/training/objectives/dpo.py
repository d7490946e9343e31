"""The Direct Preference Optimization objective (Rafailov et al. 2023), with the IPO loss as an option."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxsyn.config.schema import DpoConfig
from jaxsyn.data.packing import PackedBatch, TokenizedExample
from jaxsyn.models.llama.modeling import LlamaModel
from jaxsyn.runtime import compilation, sharding
from jaxsyn.training.dataset import TrainingDataset, count_tokens
from jaxsyn.training.objectives import logprobs
from jaxsyn.training.objectives.batching import BatchingConfig, fit_packer, pack_micro_batches
from jaxsyn.training.objectives.interface import Batch, Metrics, ModelParams, ObjectiveState

_REF_LOGPROBS_KEY = "reference_logps"  # stored in checkpoints


class DpoLossInputs(NamedTuple):
    """The reference log-probabilities of a step's chosen and rejected completions, and its number of chosen targets."""

    ref_logprobs: Float[Any, "pairs 2"]
    chosen_token_count: Float[ArrayLike, ""]


class DpoObjective:
    """The `Objective` of `jaxsyn.dpo`. In each step, sequences alternate between chosen and rejected.

    A pair's reference log-probabilities are computed in the first epoch from the micro-batch that trains on the pair,
    so that the policy and the reference model have the same rounding. The objective state caches the values for
    later epochs.
    """

    def __init__(
        self,
        model: LlamaModel,
        dataset: TrainingDataset,
        config: DpoConfig,
        *,
        batch_size: int,
        batching: BatchingConfig,
        reference_params: Mapping[str, Any],
    ) -> None:
        """Fits the micro-batch shapes to the first steps, and starts compiling the reference model's forward pass.

        Args:
            model: The model of both the policy and the reference model.
            dataset: The preference pairs.
            config: The hyperparameters of the loss.
            batch_size: The number of pairs in a step.
            batching: The settings that determine the micro-batch shapes.
            reference_params: All parameters of the reference model; may be `PendingParams`.
        """
        self._model = model
        self._dataset = dataset
        self._config = config
        self._batch_size = batch_size
        self._pair_count = dataset.example_count or 0
        self._reference_params = reference_params
        self._replicated_sharding = sharding.get_replicated_sharding(model.mesh)
        self._write_pair_logprobs = compilation.jit(_write_pair_logprobs, out_shardings=self._replicated_sharding)
        self._read_pair_logprobs = compilation.jit(_read_pair_logprobs, out_shardings=self._replicated_sharding)
        self._scorer = logprobs.SequenceScorer(model, 2 * batch_size)
        self._packer, sample_batches = fit_packer(batching, self.get_sequences, batch_size=batch_size, group_size=2)
        self._sample_batches = sharding.shard_batch(sample_batches, model.mesh)
        for packed_batch in self._sample_batches:
            self._scorer.precompile_program(reference_params, packed_batch)

    def init_state(self) -> ObjectiveState:
        """Returns a zero table of reference log-probabilities, of shape (pairs in the dataset, 2)."""
        ref_logprob_table = np.zeros((self._pair_count, 2), np.float32)
        return {_REF_LOGPROBS_KEY: sharding.shard_array(ref_logprob_table, self._replicated_sharding)}

    def build_batch(
        self, step_index: int, params: ModelParams, objective_state: ObjectiveState
    ) -> tuple[Batch, ObjectiveState]:
        """Returns the batch of the zero-based `step_index`, and a state with its reference log-probabilities."""
        sequences = self.get_sequences(step_index)
        host_batches = pack_micro_batches(self._packer, sequences, group_size=2)
        packed_batches = sharding.shard_batch(host_batches, self._model.mesh)
        positions = self._get_positions(step_index)
        pair_indices = np.array([self._dataset.get_example_index(position) for position in positions])
        is_first_epoch = np.array(positions) < self._pair_count
        ref_logprob_table = objective_state[_REF_LOGPROBS_KEY]
        if is_first_epoch.any():
            write_indices = np.where(is_first_epoch, pair_indices, self._pair_count)
            ref_logprob_table = self._write_pair_logprobs(
                ref_logprob_table, write_indices, self._compute_ref_logprobs(packed_batches)
            )
        chosen_token_count = sum(sequence.target_count for sequence in sequences[::2])
        loss_inputs = DpoLossInputs(
            self._read_pair_logprobs(ref_logprob_table, pair_indices), np.float32(chosen_token_count)
        )
        batch = Batch(packed_batches, loss_inputs, sum(map(count_tokens, sequences)))
        return batch, {_REF_LOGPROBS_KEY: ref_logprob_table}

    def get_batch_specs(self) -> Batch:
        """Returns a batch with one micro-batch of each shape to precompile."""
        logprobs_spec = jax.ShapeDtypeStruct((self._batch_size, 2), np.float32, sharding=self._replicated_sharding)
        return Batch(self._sample_batches, DpoLossInputs(logprobs_spec, np.float32(1)), token_count=0)

    def compute_loss(
        self, params: ModelParams, micro_batch: PackedBatch, loss_inputs: DpoLossInputs, *, dropout_key: PRNGKeyArray
    ) -> Metrics:
        """Runs the policy on one micro-batch and returns the metrics of `compute_dpo_loss`."""
        token_logprobs = logprobs.compute_token_logprobs(
            self._model, params.merge_params(), micro_batch, dropout_key=dropout_key
        )
        sequence_count = 2 * self._batch_size
        policy_logprobs = logprobs.compute_sequence_sums(token_logprobs, micro_batch, sequence_count)
        target_counts = logprobs.compute_sequence_sums(jnp.ones_like(token_logprobs), micro_batch, sequence_count)
        return compute_dpo_loss(
            policy_logprobs.reshape(-1, 2), target_counts.reshape(-1, 2), loss_inputs, config=self._config
        )

    def get_sequences(self, step_index: int) -> list[TokenizedExample]:
        """Returns the chosen and rejected sequences of each pair of the step `step_index`."""
        positions = self._get_positions(step_index)
        return [sequence for position in positions for sequence in self._dataset.encode_position(position)]

    def _get_positions(self, step_index: int) -> range:
        return range(step_index * self._batch_size, (step_index + 1) * self._batch_size)

    def _compute_ref_logprobs(self, packed_batches: Sequence[PackedBatch]) -> Float[Array, " sequences"]:
        return self._scorer.score_micro_batches(self._reference_params, packed_batches)


def compute_dpo_loss(
    policy_logprobs: Float[Array, "pairs 2"],
    target_counts: Float[Array, "pairs 2"],
    loss_inputs: DpoLossInputs,
    *,
    config: DpoConfig,
) -> Metrics:
    """Computes one micro-batch's contribution to the DPO or IPO loss.

    Args:
        policy_logprobs: The log-probabilities of each pair's chosen and rejected completions.
        target_counts: The length of each completion. Like `policy_logprobs`, 0 for the pairs of other micro-batches.
        loss_inputs: The reference log-probabilities and the normalizer of the NLL term.
        config: The hyperparameters of the loss.

    Returns:
        "loss", "nll", and the "rewards/*" and "logps/*" metrics of TRL's `DPOTrainer`.
    """
    is_in_micro_batch = target_counts[:, 0] > 0

    def average_pair_values(pair_values: Array) -> Array:
        return jnp.where(is_in_micro_batch, pair_values, 0).sum() / len(pair_values)

    log_ratios = policy_logprobs - loss_inputs.ref_logprobs
    chosen_rewards, rejected_rewards = config.beta * log_ratios.T
    margins = chosen_rewards - rejected_rewards
    if config.loss == "ipo":
        mean_log_ratios = log_ratios / jnp.maximum(target_counts, 1)
        pair_losses = jnp.square(mean_log_ratios[:, 0] - mean_log_ratios[:, 1] - 1 / (2 * config.beta))
    else:
        label_smoothing = config.label_smoothing
        pair_losses = (1 - label_smoothing) * jax.nn.softplus(-margins) + label_smoothing * jax.nn.softplus(margins)
    nll = -policy_logprobs[:, 0].sum() / loss_inputs.chosen_token_count
    return {
        "loss": average_pair_values(pair_losses) + config.nll_weight * nll,
        "nll": nll,
        "rewards/chosen": average_pair_values(chosen_rewards),
        "rewards/rejected": average_pair_values(rejected_rewards),
        "rewards/margins": average_pair_values(margins),
        "rewards/accuracies": average_pair_values(chosen_rewards > rejected_rewards),
        "logps/chosen": average_pair_values(policy_logprobs[:, 0]),
        "logps/rejected": average_pair_values(policy_logprobs[:, 1]),
    }


def _write_pair_logprobs(
    ref_logprob_table: Float[Array, "dataset 2"],
    pair_indices: Int[Array, " pairs"],
    sequence_logprobs: Float[Array, " sequences"],
) -> Float[Array, "dataset 2"]:
    """Overwrites the rows `pair_indices` of `ref_logprob_table`, skipping indices that are out of bounds."""
    return ref_logprob_table.at[pair_indices].set(sequence_logprobs.reshape(-1, 2), mode="drop")


def _read_pair_logprobs(
    ref_logprob_table: Float[Array, "dataset 2"], pair_indices: Int[Array, " pairs"]
) -> Float[Array, "pairs 2"]:
    return ref_logprob_table[pair_indices]
