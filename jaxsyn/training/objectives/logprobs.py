"""Per-token and per-sequence log-probabilities of packed batches.

A row of a per-token array lists that row's targets from index 0, aligned with `PackedBatch.labels`. Its values are
unspecified where `PackedBatch.sequence_ids` is -1.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsyn.data.packing import PackedBatch, Packer, TokenizedExample
from jaxsyn.kernels import cross_entropy
from jaxsyn.kernels.cross_entropy import TeacherTargets
from jaxsyn.models.llama import modeling
from jaxsyn.models.llama.modeling import LlamaModel
from jaxsyn.runtime import compilation, sharding
from jaxsyn.runtime.partitioning import BATCH_AXES
from jaxsyn.runtime.sharding import Params

_SCORING_CHUNK_SIZE = 256  # sequences; a constant, because it is part of the compiled shape


def compute_target_hidden_states(
    model: LlamaModel, params: Params, packed_batch: PackedBatch, *, dropout_key: PRNGKeyArray | None = None
) -> Float[Array, "rows length hidden"]:
    """Runs the model and returns the final hidden state that predicts each target."""
    hidden_states, _ = modeling.apply_model_to_batch(model, params, packed_batch, dropout_key=dropout_key)
    logits_indices = packed_batch.logits_indices[..., None]
    target_states = jnp.take_along_axis(hidden_states.astype(jnp.float32), logits_indices, axis=1)
    return target_states.astype(hidden_states.dtype)


def compute_token_losses(
    model: LlamaModel,
    params: Params,
    packed_batch: PackedBatch,
    *,
    dropout_key: PRNGKeyArray | None = None,
    temperature: float = 1,
    teacher_targets: TeacherTargets | None = None,
    teacher_params: Mapping[str, Any] | None = None,
) -> Float[Array, "rows length"]:
    """Computes the loss of each target without materializing all logits.

    Args:
        model: The model to run.
        params: All parameters of `model`.
        packed_batch: The inputs and labels.
        dropout_key: The key of LoRA's dropout, or None to disable dropout.
        temperature: The divisor of the model's logits.
        teacher_targets: The teacher's final hidden states, if any target is a teacher distribution.
        teacher_params: The parameters with the teacher's output embedding. Required if `teacher_targets` is set.

    Returns:
        KL(teacher ‖ model) where `teacher_targets.mask` is set, and the label's negative log-likelihood elsewhere.
    """
    hidden_states = compute_target_hidden_states(model, params, packed_batch, dropout_key=dropout_key)
    if temperature != 1:
        hidden_states /= temperature  # the logits are linear in the hidden states
    # The constraint also applies to the gradient. Without the constraint, every device would compute all rows.
    hidden_states = sharding.constrain_sharding(hidden_states, model.mesh, BATCH_AXES)
    teacher_embedding = None
    if teacher_targets is not None and teacher_params is not None:
        teacher_embedding = _gather_output_embedding(model, dict(teacher_params))
    return cross_entropy.compute_token_losses(
        model.kernels,
        hidden_states,
        _gather_output_embedding(model, params),
        labels=packed_batch.labels,
        target_count=(packed_batch.sequence_ids >= 0).sum(axis=1).max(),
        teacher=teacher_targets,
        teacher_embedding=teacher_embedding,
    )


def compute_token_logprobs(
    model: LlamaModel,
    params: Params,
    packed_batch: PackedBatch,
    *,
    dropout_key: PRNGKeyArray | None = None,
    temperature: float = 1,
) -> Float[Array, "rows length"]:
    """Runs the model and returns the log-probability of each label at `temperature`."""
    return -compute_token_losses(model, params, packed_batch, dropout_key=dropout_key, temperature=temperature)


def compute_sequence_sums(
    token_values: Float[Array, "rows length"], packed_batch: PackedBatch, sequence_count: int
) -> Float[Array, " sequence_count"]:
    """Sums `token_values` over each sequence's targets. The sum is 0 for a sequence of another micro-batch."""
    is_in_sequence = packed_batch.sequence_ids[..., None] == jnp.arange(sequence_count)
    return jnp.where(is_in_sequence, token_values[..., None], 0).sum(axis=(0, 1))


class SequenceScorer:
    """A jitted program that sums the log-probabilities of each of `sequence_count` sequences, without gradients."""

    def __init__(self, model: LlamaModel, sequence_count: int) -> None:
        self._model = model
        replicated_sharding = sharding.get_replicated_sharding(model.mesh)
        self._zero_logprobs = sharding.shard_array(np.zeros(sequence_count, np.float32), replicated_sharding)
        self._program = compilation.Program(self._add_logprobs, out_shardings=replicated_sharding)

    def precompile_program(self, params: Mapping[str, Any], packed_batch: PackedBatch) -> None:
        """Starts compiling for the shape of `packed_batch`. `params` may be `PendingParams`."""
        self._program.start_compilation(self._zero_logprobs, params, packed_batch)

    def score_micro_batches(
        self, params: Mapping[str, Any], packed_batches: Sequence[PackedBatch]
    ) -> Float[Array, " sequence_count"]:
        """Returns the log-probability of each sequence in the sharded `packed_batches`, indexed by sequence id."""
        sequence_logprobs = self._zero_logprobs
        for packed_batch in packed_batches:
            sequence_logprobs = self._program(sequence_logprobs, dict(params), packed_batch)
        return sequence_logprobs

    def _add_logprobs(self, sequence_logprobs: Array, params: Params, packed_batch: PackedBatch) -> Array:
        token_logprobs = compute_token_logprobs(self._model, params, packed_batch)
        return sequence_logprobs + compute_sequence_sums(token_logprobs, packed_batch, len(sequence_logprobs))


def score_sequences(
    model: LlamaModel,
    params: Mapping[str, Any],
    sequences: Sequence[TokenizedExample],
    *,
    packer: Packer,
    group_size: int = 1,
) -> Float[np.ndarray, " sequences"]:
    """Packs and scores any number of sequences.

    Args:
        model: The model to run.
        params: All parameters of `model`.
        sequences: The sequences to score; at least one.
        packer: The packer, whose shapes are fitted to `sequences`.
        group_size: The number of consecutive sequences that share a row, such as 2 for preference pairs.

    Returns:
        The sum of the log-probabilities of each sequence's targets.
    """
    scorer = _get_chunk_scorer(model)
    logprob_chunks = []
    for start_index in range(0, len(sequences), _SCORING_CHUNK_SIZE):
        sequence_chunk = sequences[start_index : start_index + _SCORING_CHUNK_SIZE]
        rows = packer.pack_rows(sequence_chunk, group_size)
        packed_batches = [
            packed_batch for _, packed_batch in packer.select_length_buckets(rows).iter_micro_batches(rows)
        ]
        chunk_logprobs = scorer.score_micro_batches(params, sharding.shard_batch(packed_batches, model.mesh))
        logprob_chunks.append(np.asarray(chunk_logprobs)[: len(sequence_chunk)])
    return np.concatenate(logprob_chunks)


@functools.cache
def _get_chunk_scorer(model: LlamaModel) -> SequenceScorer:
    return SequenceScorer(model, _SCORING_CHUNK_SIZE)


def _gather_output_embedding(model: LlamaModel, params: Params) -> Float[Array, "vocab hidden"]:
    return sharding.gather_output_embedding(modeling.get_output_embedding(params), model.mesh)
