"""Packing of a step's sequences into micro-batches with few distinct shapes."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from jaxsyn.data.packing import PackedBatch, Packer, TokenizedExample
from jaxsyn.runtime.backend import BackendConfig


@dataclasses.dataclass(frozen=True)
class BatchingConfig:
    """The settings that determine a run's micro-batch shapes.

    Attributes:
        packer: The packer before its shapes are fitted to the data.
        backend: The backend configuration, which sets the number of steps to sample and to precompile.
        step_count: The total number of steps, over which each compilation is amortized.
    """

    packer: Packer
    backend: BackendConfig
    step_count: int


def fit_packer(
    batching_config: BatchingConfig,
    get_sequences: Callable[[int], Sequence[TokenizedExample]],
    *,
    batch_size: int,
    group_size: int = 1,
) -> tuple[Packer, list[PackedBatch]]:
    """Fits the shapes of `batching_config.packer` to the first steps of a run.

    Args:
        batching_config: The packer, backend and length of the run.
        get_sequences: Returns the sequences of a zero-based step.
        batch_size: The number of examples in a step.
        group_size: The number of consecutive sequences that must share a row.

    Returns:
        The fitted packer, and one micro-batch of each shape to precompile.
    """
    sample_size = batching_config.backend.get_packer_sample_size(batch_size)
    sampled_step_count = min(batching_config.step_count, math.ceil(sample_size / batch_size))
    rows_by_step = [
        batching_config.packer.pack_rows(get_sequences(step_index), group_size)
        for step_index in range(sampled_step_count)
    ]
    sampled_rows = [row for rows in rows_by_step for row in rows]
    packer = batching_config.packer.select_length_buckets(
        sampled_rows, repeat_count=batching_config.step_count / sampled_step_count
    )
    batches_by_shape = {
        packed_batch.shape: packed_batch
        for rows in rows_by_step[: batching_config.backend.precompiled_step_count]
        for _, packed_batch in packer.iter_micro_batches(rows)
    }
    return packer, list(batches_by_shape.values())


def pack_micro_batches(packer: Packer, sequences: Sequence[TokenizedExample], group_size: int = 1) -> list[PackedBatch]:
    """Returns the micro-batches of `sequences` on the host. Each `group_size` consecutive sequences share a row."""
    rows = packer.pack_rows(sequences, group_size)
    return [packed_batch for _, packed_batch in packer.iter_micro_batches(rows)]
