"""Tests for packing examples with the root-to-leaf paths that flash attention requires."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsyn.data.packing import TokenizedExample
from jaxsyn.data.path_packing import MAX_PADDING_FACTOR, PathPacker
from jaxsyn.runtime.backend import create_planned_gpu_backend

TOKEN_IDS_STRATEGY = st.lists(st.integers(1, 3), min_size=1, max_size=200)
PAIRS_STRATEGY = st.lists(st.tuples(*[TOKEN_IDS_STRATEGY] * 3), min_size=1, max_size=12)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(PAIRS_STRATEGY, st.sampled_from([1, 2, 3]))
def test_path_packer_maps_each_target_to_path_with_its_prefix(preference_pairs, shard_count):
    examples = [
        TokenizedExample(prompt_ids, completion_ids)
        for prompt_ids, *completions in preference_pairs
        for completion_ids in completions
    ]
    packer = PathPacker(tokens_per_row=512, tokens_per_device=512, shard_count=shard_count)
    rows = packer.pack_rows(examples, group_size=2)
    actual_targets = [[] for _ in examples]
    for _, batch in packer.select_length_buckets(rows[:shard_count]).iter_micro_batches(rows):
        assert len(batch.token_ids) == shard_count
        for row_index, target_index in np.argwhere(batch.sequence_ids >= 0):
            sequence_id = batch.sequence_ids[row_index, target_index]
            assert sequence_id ^ 1 in batch.sequence_ids[row_index]  # both sequences of a pair are in one row
            query_index = batch.logits_indices[row_index, target_index]
            path_index, position = divmod(batch.path_indices[row_index, query_index], batch.paths.shape[2])
            prefix_ids = batch.token_ids[row_index, batch.paths[row_index, path_index, : position + 1]].tolist()
            actual_targets[sequence_id].append((prefix_ids, batch.labels[row_index, target_index]))
    expected_targets = [
        [(prompt_ids + completion_ids[:label_index], label) for label_index, label in enumerate(completion_ids)]
        for prompt_ids, completion_ids, _ in examples
    ]
    assert actual_targets == expected_targets


@pytest.mark.parametrize(("shard_count", "batch_size", "step_count"), [(1, 8, 100), (1, 512, 2), (8, 128, 12)])
def test_path_packer_bounds_shape_count_and_padding_for_mixed_lengths(shard_count, batch_size, step_count):
    rng = np.random.default_rng(0)
    sequence_lengths = np.minimum(rng.lognormal(6, 0.8, (step_count, batch_size)).astype(int) + 2, 4096)
    backend = create_planned_gpu_backend(shard_count, 80)
    packer = backend.create_packer(
        dtype="bfloat16", head_dim=64, parameter_count=1_100_000_000, shard_count=shard_count
    )
    step_rows = [
        packer.pack_rows(
            [TokenizedExample(rng.integers(1, 999, sequence_length).tolist()) for sequence_length in step_lengths]
        )
        for step_lengths in sequence_lengths
    ]
    sample_rows = [row for rows in step_rows[: min(32, 1024 // batch_size)] for row in rows]
    packer = packer.select_length_buckets(sample_rows, repeat_count=30)
    batches = [batch for rows in step_rows for _, batch in packer.iter_micro_batches(rows)]
    assert len({batch.shape for batch in batches}) <= 10
    assert sum(batch.token_ids.size for batch in batches) < 1.6 * sequence_lengths.sum()
    assert max(batch.paths[0].size for batch in batches) <= MAX_PADDING_FACTOR * packer.tokens_per_device
