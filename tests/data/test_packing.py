"""Tests for packing examples into rows with shared prefixes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsyn.data.packing import PackedRow, Packer, TokenizedExample, select_bucket_lengths

TOKEN_IDS_STRATEGY = st.lists(st.integers(1, 3), min_size=1, max_size=30)
PAIRS_STRATEGY = st.lists(st.tuples(*[TOKEN_IDS_STRATEGY] * 3), min_size=1, max_size=12)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(PAIRS_STRATEGY, st.integers(32, 128), st.sampled_from([1, 2, 3]))
def test_packer_limits_attention_of_each_target_to_its_prefix(preference_pairs, tokens_per_row, shard_count):
    examples = [
        TokenizedExample(prompt_ids, completion_ids)
        for prompt_ids, *completions in preference_pairs
        for completion_ids in completions
    ]
    packer = Packer(tokens_per_row, tokens_per_device=256, shard_count=shard_count)
    actual_targets = [[] for _ in examples]
    for _, batch in packer.iter_micro_batches(packer.pack_rows(examples, group_size=2)):
        assert len(batch.token_ids) % shard_count == 0
        for row_index, target_index in np.argwhere(batch.sequence_ids >= 0):
            sequence_id = batch.sequence_ids[row_index, target_index]
            assert sequence_id ^ 1 in batch.sequence_ids[row_index]  # both sequences of a pair are in one row
            query_index = batch.logits_indices[row_index, target_index]
            key_indices = np.flatnonzero(batch.attention_end_indices[row_index, : query_index + 1] > query_index)
            assert batch.positions[row_index, key_indices].tolist() == list(range(len(key_indices)))
            prefix_ids = batch.token_ids[row_index, key_indices].tolist()
            actual_targets[sequence_id].append((prefix_ids, batch.labels[row_index, target_index]))
    expected_targets = [
        [(prompt_ids + completion_ids[:label_index], label) for label_index, label in enumerate(completion_ids)]
        for prompt_ids, completion_ids, _ in examples
    ]
    assert actual_targets == expected_targets


def test_packed_row_stores_common_prefix_once():
    prompt_ids = list(range(100))
    row = PackedRow({0: TokenizedExample(prompt_ids, [7, 8, 2]), 1: TokenizedExample(prompt_ids, [7, 9, 9, 2])})
    assert row.token_ids == [*prompt_ids, 7, 8, 9, 9]


def test_select_bucket_lengths_adds_buckets_as_compile_cost_decreases():
    row_lengths = np.random.default_rng(0).integers(300, 2000, 100)
    coarse_buckets = select_bucket_lengths(row_lengths, compile_cost=10_000)
    fine_buckets = select_bucket_lengths(row_lengths, compile_cost=30)
    assert len(coarse_buckets) <= 4 < len(fine_buckets) < 40
    padded_lengths = [
        min(bucket_length for bucket_length in fine_buckets if bucket_length >= row_length)
        for row_length in row_lengths
    ]
    assert sum(padded_lengths) < 1.05 * row_lengths.sum()
