"""The SynTra objective: likelihood on task examples, and KL divergence from the base model on reference prompts."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, PRNGKeyArray

from jaxsyn.data.packing import PackedBatch, TokenizedExample
from jaxsyn.kernels.cross_entropy import TeacherTargets
from jaxsyn.models.llama.modeling import LlamaModel
from jaxsyn.runtime import sharding
from jaxsyn.training.dataset import TrainingDataset, count_tokens
from jaxsyn.training.objectives import logprobs
from jaxsyn.training.objectives.batching import BatchingConfig, fit_packer, pack_micro_batches
from jaxsyn.training.objectives.interface import Batch, Metrics, ModelParams, ObjectiveState
from jaxsyn.training.objectives.teacher_cache import TeacherCache


@dataclasses.dataclass(frozen=True)
class SyntraConfig:
    """The settings of the SynTra objective.

    Attributes:
        alpha: The weight of the NLL term; the KL term has weight 1 - `alpha`. `alpha` = 1 disables the KL term.
        task_count: The number of task examples in a step.
        reference_count: The number of reference prompts in a step.
    """

    alpha: float
    task_count: int
    reference_count: int

    @property
    def batch_size(self) -> int:
        """The number of sequences in a step."""
        return self.task_count + self.reference_count


class SyntraMicroBatch(NamedTuple):
    """Packed sequences, with the teacher's hidden states at the targets of the reference sequences."""

    packed_batch: PackedBatch
    teacher_targets: TeacherTargets | None = None


class SyntraLossInputs(NamedTuple):
    """The type of each sequence of a step, and the step's number of targets of each type."""

    is_reference: Bool[ArrayLike, " sequences"]
    task_token_count: Float[ArrayLike, ""]
    reference_token_count: Float[ArrayLike, ""]


class SyntraObjective:
    """The `Objective` of `jaxsyn.train`. In each step, the task sequences precede the reference sequences."""

    def __init__(
        self,
        model: LlamaModel,
        dataset: TrainingDataset,
        config: SyntraConfig,
        *,
        batching: BatchingConfig,
        teacher: TeacherCache | None = None,
    ) -> None:
        """Fits the micro-batch shapes to the first steps. `teacher` is required if `config.reference_count` > 0."""
        self._model = model
        self._dataset = dataset
        self._config = config
        self._teacher = teacher
        self._packer, self._sample_batches = fit_packer(
            batching, self._get_approximate_sequences, batch_size=config.batch_size
        )

    def init_state(self) -> ObjectiveState:
        """Returns an empty state: each batch depends only on its step."""
        return {}

    def build_batch(
        self, step_index: int, params: ModelParams, objective_state: ObjectiveState
    ) -> tuple[Batch, ObjectiveState]:
        """Returns the batch of the zero-based `step_index`, and `objective_state` unchanged."""
        sequences = self.get_sequences(step_index)
        micro_batches = [
            SyntraMicroBatch(
                sharding.shard_batch(packed_batch, self._model.mesh),
                self._gather_teacher_states(packed_batch, step_index),
            )
            for packed_batch in pack_micro_batches(self._packer, sequences)
        ]
        loss_inputs = self._make_loss_inputs([sequence.target_count for sequence in sequences])
        return Batch(micro_batches, loss_inputs, sum(map(count_tokens, sequences))), objective_state

    def get_batch_specs(self) -> Batch:
        """Returns a batch with one micro-batch of each shape to precompile."""
        micro_batches = []
        for packed_batch in sharding.shard_batch(self._sample_batches, self._model.mesh):
            teacher_specs = self._teacher.get_state_specs(packed_batch.labels.shape) if self._teacher else None
            micro_batches.append(SyntraMicroBatch(packed_batch, teacher_specs))
        return Batch(micro_batches, self._make_loss_inputs([1] * self._config.batch_size), token_count=0)

    def compute_loss(
        self,
        params: ModelParams,
        micro_batch: SyntraMicroBatch,
        loss_inputs: SyntraLossInputs,
        *,
        dropout_key: PRNGKeyArray,
    ) -> Metrics:
        """Returns the metrics of `compute_syntra_loss` for one micro-batch."""
        return compute_syntra_loss(
            params, micro_batch, loss_inputs, dropout_key=dropout_key, model=self._model, alpha=self._config.alpha
        )

    def get_sequences(self, step_index: int) -> list[TokenizedExample]:
        """Returns the sequences of `step_index`, generating the teacher's completions if they are not cached."""
        sequences = self._get_task_sequences(step_index)
        if self._teacher:
            sequences += map(self._teacher.get_student_sequence, self._get_reference_positions(step_index))
        return sequences

    def _get_approximate_sequences(self, step_index: int) -> list[TokenizedExample]:
        """Returns sequences with approximately the lengths of `get_sequences`, from the teacher's first batch."""
        sequences = self._get_task_sequences(step_index)
        if self._teacher:
            sequences += map(self._teacher.get_approximate_sequence, self._get_reference_positions(step_index))
        return sequences

    def _get_task_sequences(self, step_index: int) -> list[TokenizedExample]:
        task_count = self._config.task_count
        positions = range(step_index * task_count, (step_index + 1) * task_count)
        return [self._dataset.encode_position(position)[0] for position in positions]

    def _get_reference_positions(self, step_index: int) -> range:
        reference_count = self._config.reference_count
        return range(step_index * reference_count, (step_index + 1) * reference_count)

    def _gather_teacher_states(self, packed_batch: PackedBatch, step_index: int) -> TeacherTargets | None:
        if not self._teacher:
            return None
        reference_indices = packed_batch.sequence_ids - self._config.task_count
        first_position = self._get_reference_positions(step_index).start
        return self._teacher.gather_states(np.where(reference_indices >= 0, first_position + reference_indices, -1))

    def _make_loss_inputs(self, target_counts: Sequence[int]) -> SyntraLossInputs:
        is_reference = np.arange(len(target_counts)) >= self._config.task_count
        token_counts = np.array(target_counts, np.float32)
        return SyntraLossInputs(is_reference, token_counts[~is_reference].sum(), token_counts[is_reference].sum())


def compute_syntra_loss(
    params: ModelParams,
    micro_batch: SyntraMicroBatch,
    loss_inputs: SyntraLossInputs,
    *,
    dropout_key: PRNGKeyArray,
    model: LlamaModel,
    alpha: float,
) -> Metrics:
    """Computes one micro-batch's contribution to `alpha` × NLL + (1 - `alpha`) × KL.

    With `model` and `alpha` bound, this is a `LossFunction`. The teacher's output embedding is that of `params.frozen`.

    Returns:
        "loss", "nll" and "kl". The NLL is a mean over the step's task targets, and the KL over its reference targets.
    """
    packed_batch, teacher_targets = micro_batch
    token_losses = logprobs.compute_token_losses(
        model,
        params.merge_params(),
        packed_batch,
        dropout_key=dropout_key,
        teacher_targets=teacher_targets,
        teacher_params=params.frozen,
    )
    is_reference = loss_inputs.is_reference
    sequence_losses = logprobs.compute_sequence_sums(token_losses, packed_batch, jnp.size(is_reference))
    nll = jnp.where(is_reference, 0, sequence_losses).sum() / jnp.maximum(loss_inputs.task_token_count, 1)
    kl = jnp.where(is_reference, sequence_losses, 0).sum() / jnp.maximum(loss_inputs.reference_token_count, 1)
    return {"loss": alpha * nll + (1 - alpha) * kl, "nll": nll, "kl": kl}
