"""Sequence packing with prefix sharing: tokens that several sequences start with are computed once.

A row is the trie of its sequences in depth-first order. Token j is then attended to by exactly the tokens with indices
in [j, attention_end_indices[j]). This single array represents packed sequences, the system message that a batch
shares, and the prompt of a preference pair.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:  # importing jaxtyping would increase the start-up time of every command
    from jaxtyping import Int

    _TokenArray: TypeAlias = Int[Any, "rows length"]  # a NumPy array, a device array or a `jax.ShapeDtypeStruct`

TokenIds = Sequence[int]


class TokenizedExample(NamedTuple):
    """A prompt and the completion that the loss is computed on.

    Attributes:
        loss_mask: One flag per completion token, false for the user and tool messages between two assistant messages.
            If `loss_mask` is empty, every completion token is a target.
    """

    prompt_ids: TokenIds
    completion_ids: TokenIds = ()
    loss_mask: Sequence[bool] = ()

    @property
    def target_indices(self) -> Int[np.ndarray, " targets"]:
        """The indices in `completion_ids` of the tokens that contribute to the loss."""
        return np.flatnonzero(self.loss_mask) if len(self.loss_mask) else np.arange(len(self.completion_ids))

    @property
    def target_count(self) -> int:
        return len(self.target_indices)

    @property
    def input_ids(self) -> list[int]:
        """The prompt and the completion without the last token, which has no label."""
        return [*self.prompt_ids, *self.completion_ids][:-1]


class PackedBatch(NamedTuple):
    """A micro-batch of packed rows.

    `logits_indices`, `labels` and `sequence_ids` have one entry per target, left-aligned in each row.

    Attributes:
        positions: The position of each token in its own sequence.
        attention_end_indices: For each token, the exclusive end index of the tokens that attend to it.
        logits_indices: The index of the token whose logits predict the target.
        labels: The token id of the target.
        sequence_ids: The index of the example that contains the target; -1 is padding.
        paths: For flash attention only: the token indices of each root-to-leaf path; -1 is padding.
        path_indices: For flash attention only: each token's first index in its row's flattened `paths`; -1 is padding.
    """

    token_ids: _TokenArray
    positions: _TokenArray
    attention_end_indices: _TokenArray
    logits_indices: _TokenArray
    labels: _TokenArray
    sequence_ids: _TokenArray
    paths: Int[Any, "rows path_count path_length"] = None
    path_indices: _TokenArray = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The static sizes, which select the compiled program: (rows, length) and any (path_count, path_length)."""
        path_shape = () if self.paths is None else self.paths.shape[1:]
        return (*self.token_ids.shape, *path_shape)


class PackedRow:
    """The trie of several examples' input ids.

    Attributes:
        examples: The examples by sequence id.
        token_ids: The nodes of the trie in depth-first order.
        paths: For each sequence id, the indices in `token_ids` of the example's input ids, in lexicographic order.
        length: The minimum padded length, the larger of the token count and the target count.
    """

    def __init__(self, examples: dict[int, TokenizedExample]) -> None:
        self.examples = examples
        self.token_ids: list[int] = []
        self.paths: dict[int, np.ndarray] = {}
        previous_input_ids: list[int] = []
        trie_path = np.zeros(0, np.int32)
        sequences = sorted((example.input_ids, sequence_id) for sequence_id, example in examples.items())
        for input_ids, sequence_id in sequences:
            prefix_length = get_common_prefix_length(previous_input_ids, input_ids)
            start_index = len(self.token_ids)
            self.token_ids += input_ids[prefix_length:]
            trie_path = np.r_[trie_path[:prefix_length], np.arange(start_index, len(self.token_ids))]
            self.paths[sequence_id] = trie_path
            previous_input_ids = input_ids
        self.length = max(len(self.token_ids), sum(example.target_count for example in examples.values()))


def get_common_prefix_length(left_ids: TokenIds, right_ids: TokenIds) -> int:
    """Returns the number of leading token ids that are equal in both sequences."""
    id_pairs = enumerate(zip(left_ids, right_ids, strict=False))
    mismatch_indices = (token_index for token_index, (left_id, right_id) in id_pairs if left_id != right_id)
    return next(mismatch_indices, min(len(left_ids), len(right_ids)))


def make_packed_batch(rows: Sequence[PackedRow], padded_length: int) -> PackedBatch:
    """Pads `rows` to `padded_length` tokens, and returns them as (len(rows), padded_length) int32 arrays."""
    batch = PackedBatch(*np.zeros((6, len(rows), padded_length), np.int32))
    # Distinct indices for padding, because the gradient's atomic additions would contend for a repeated index.
    batch.logits_indices[:] = np.arange(padded_length)
    batch.attention_end_indices[:] = np.arange(1, padded_length + 1)
    batch.sequence_ids[:] = -1
    for row_index, row in enumerate(rows):
        batch.token_ids[row_index, : len(row.token_ids)] = row.token_ids
        target_offset = 0
        for sequence_id, trie_path in row.paths.items():
            example = row.examples[sequence_id]
            batch.positions[row_index, trie_path] = np.arange(len(trie_path))
            # `row.paths` is sorted, so the last assignment to a shared token has the largest end index.
            batch.attention_end_indices[row_index, trie_path] = trie_path.max(initial=0) + 1
            target_indices = example.target_indices
            target_slice = slice(target_offset, target_offset + len(target_indices))
            batch.logits_indices[row_index, target_slice] = trie_path[len(example.prompt_ids) - 1 + target_indices]
            batch.labels[row_index, target_slice] = np.asarray(example.completion_ids)[target_indices]
            batch.sequence_ids[row_index, target_slice] = sequence_id
            target_offset = target_slice.stop
    return batch


def group_examples(
    examples: Sequence[TokenizedExample], group_size: int
) -> tuple[list[dict[int, TokenizedExample]], Int[np.ndarray, " groups"], int]:
    """Splits `examples` into groups of `group_size` consecutive examples, each of which must be packed into one row.

    Returns:
        Each group's examples by sequence id; each group's packed length without the prefix that all examples share;
        and the length of that prefix.
    """
    groups: dict[object, dict[int, TokenizedExample]] = {}
    for start_index in range(0, len(examples), group_size):
        member_examples = examples[start_index : start_index + group_size]
        has_completion = any(len(example.completion_ids) for example in member_examples)
        # Groups of identical prompts without completions are merged, so that a repeated prompt is computed once.
        group_key = start_index if has_completion else tuple(tuple(example.prompt_ids) for example in member_examples)
        groups.setdefault(group_key, {}).update(enumerate(member_examples, start_index))
    sequences = [example.input_ids for example in examples]
    prefix_length = get_common_prefix_length(min(sequences), max(sequences))
    group_lengths = np.array([PackedRow(group).length - prefix_length for group in groups.values()])
    return list(groups.values()), group_lengths, prefix_length


def round_up_to_bucket(length: int, *, buckets_per_octave: int = 16, min_step: int = 32) -> int:
    """Rounds `length` up to one of `buckets_per_octave` lengths between powers of two, at least `min_step` apart."""
    octave_start = 2 ** (max(int(length), 1).bit_length() - 1)
    bucket_step = max(min_step, octave_start // buckets_per_octave)
    return max(-(-length // bucket_step), 1) * bucket_step


def select_bucket_lengths(row_lengths: Sequence[int], compile_cost: float, min_step: int = 32) -> tuple[int, ...]:
    """Returns, in ascending order, the lengths that rows of `row_lengths` are padded to.

    Each length is compiled separately, so a length is added only if it saves more than `compile_cost` padding tokens.
    """
    rounded_lengths = np.array([round_up_to_bucket(row_length, min_step=min_step) for row_length in row_lengths])
    bucket_lengths = {int(rounded_lengths.max())}
    padded_lengths = np.full_like(rounded_lengths, rounded_lengths.max())

    def count_saved_tokens(bucket_length: int) -> int:
        is_shortened = (rounded_lengths <= bucket_length) & (padded_lengths > bucket_length)
        return int(np.sum((padded_lengths - bucket_length)[is_shortened]))

    while True:
        saved_token_count, bucket_length = max(
            (count_saved_tokens(candidate_length), int(candidate_length)) for candidate_length in set(rounded_lengths)
        )
        if saved_token_count <= compile_cost:
            return tuple(sorted(bucket_lengths))
        bucket_lengths.add(bucket_length)
        is_within_bucket = rounded_lengths <= bucket_length
        padded_lengths = np.where(is_within_bucket, np.minimum(padded_lengths, bucket_length), padded_lengths)


@dataclasses.dataclass(frozen=True)
class Packer:
    """A policy for packing examples into rows, and rows into micro-batches.

    Attributes:
        tokens_per_row: The target row length. A longer group of examples is packed into a separate row.
        tokens_per_device: The token budget of one device in a micro-batch.
        shard_count: The number of rows in a micro-batch is a multiple of `shard_count`.
        compile_cost: The duration of one compilation, as the number of tokens that a device computes in that time.
        bucket_lengths: The lengths that rows are padded to, as set by `select_length_buckets`.
        length_step: Every padded length is a multiple of `length_step`.
    """

    tokens_per_row: int
    tokens_per_device: int
    shard_count: int = 1
    compile_cost: float = 3000
    bucket_lengths: tuple[int, ...] = ()
    length_step: int = 32

    def pack_rows(self, examples: Sequence[TokenizedExample], group_size: int = 1) -> list[PackedRow]:
        """Returns rows of balanced lengths, longest first, with each `group_size` consecutive examples in one row."""
        groups, group_lengths, prefix_length = group_examples(examples, group_size)
        token_capacity = max(self.tokens_per_row - prefix_length, 1)
        rows_per_shard = max(
            math.ceil(np.minimum(group_lengths, token_capacity).sum() / token_capacity / self.shard_count), 1
        )
        while (
            row_index_by_group := _assign_groups(group_lengths, rows_per_shard * self.shard_count, token_capacity)
        ) is None:
            rows_per_shard += 1 + rows_per_shard // 16  # geometric growth bounds the number of retries
        row_examples: list[dict[int, TokenizedExample]] = [{} for _ in range(rows_per_shard * self.shard_count)]
        for group_index, row_index in row_index_by_group.items():
            row_examples[row_index] |= groups[group_index]
        return sorted(map(PackedRow, filter(None, row_examples)), key=lambda row: -row.length)

    def select_length_buckets(self, rows: Sequence[PackedRow], repeat_count: float = 1) -> Packer:
        """Returns a packer whose padded shapes minimize the cost of processing `rows` `repeat_count` times."""
        compile_cost = self.compile_cost * self.shard_count / repeat_count
        bucket_lengths = select_bucket_lengths([row.length for row in rows], compile_cost, self.length_step)
        return dataclasses.replace(self, bucket_lengths=bucket_lengths)

    def iter_micro_batches(self, rows: Sequence[PackedRow]) -> Iterator[tuple[Sequence[PackedRow], PackedBatch]]:
        """Splits the result of `pack_rows` into micro-batches, and yields the rows and the arrays of each."""
        while rows:
            padded_length = self._get_padded_length(rows[0].length)
            rows_per_device = min(
                max(self.tokens_per_device // padded_length, 1), math.ceil(len(rows) / self.shard_count)
            )
            # Rounding down to a power of two limits the number of compiled shapes.
            row_count = self.shard_count * 2 ** (rows_per_device.bit_length() - 1)
            batch_rows, rows = rows[:row_count], rows[row_count:]
            padding_rows = [PackedRow({})] * (row_count - len(batch_rows))
            yield batch_rows, make_packed_batch([*batch_rows, *padding_rows], padded_length)

    def _get_padded_length(self, row_length: int) -> int:
        candidate_lengths = (bucket_length for bucket_length in self.bucket_lengths if bucket_length >= row_length)
        return next(candidate_lengths, round_up_to_bucket(row_length, buckets_per_octave=8, min_step=self.length_step))


def _assign_groups(group_lengths: np.ndarray, row_count: int, token_capacity: int) -> dict[int, int] | None:
    """Assigns each group, longest first, to the currently shortest row.

    Returns:
        The row index of each group index, or None if adding a group to a non-empty row would exceed `token_capacity`.
    """
    row_index_by_group = {}
    row_lengths = np.zeros(row_count, int)
    for group_index in np.argsort(-group_lengths, kind="stable").tolist():
        row_index = int(row_lengths.argmin())
        if row_lengths[row_index] and row_lengths[row_index] + group_lengths[group_index] > token_capacity:
            return None
        row_index_by_group[group_index] = row_index
        row_lengths[row_index] += group_lengths[group_index]
    return row_index_by_group
