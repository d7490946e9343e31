"""Packing for flash attention: one row per device, with its root-to-leaf paths (see `kernels.flash_attention`)."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxsyn.data.packing import (
    PackedBatch,
    PackedRow,
    Packer,
    TokenizedExample,
    group_examples,
    make_packed_batch,
    round_up_to_bucket,
)

MAX_PADDING_FACTOR = 2  # path_count × path_length is at most this multiple of `tokens_per_device`
_PATH_ENTRY_COST = 0.04  # the cost of gathering one path entry, relative to the forward pass of one token
_MAX_PADDING_COST_FRACTION = 0.05  # the maximum cost of padding to a coarse shape, as a fraction of `compile_cost`


class BatchShape(NamedTuple):
    """The static sizes of a micro-batch. Each distinct shape is one compiled program."""

    token_count: int
    path_count: int
    path_length: int

    @property
    def path_entry_count(self) -> int:
        return self.path_count * self.path_length

    @property
    def cost(self) -> float:
        """The compute cost of one row, in tokens."""
        return self.token_count + _PATH_ENTRY_COST * self.path_count * self.path_length


@dataclasses.dataclass(frozen=True)
class PathPacker(Packer):
    """A packer that fills one row per device to `tokens_per_device` with sequences of similar length.

    Attributes:
        shapes: The shapes that micro-batches are padded to, as accumulated by `select_length_buckets`.
    """

    shapes: tuple[BatchShape, ...] = ()

    def pack_rows(self, examples: Sequence[TokenizedExample], group_size: int = 1) -> list[PackedRow]:
        """Returns `shard_count` rows per micro-batch, possibly empty, in descending order of sequence length."""
        groups, group_lengths, prefix_length = group_examples(examples, group_size)
        path_lengths = [max(len(example.input_ids) for example in group.values()) for group in groups]
        path_counts = [len({tuple(example.input_ids) for example in group.values()}) for group in groups]
        group_queue = collections.deque(sorted(range(len(groups)), key=lambda group_index: -path_lengths[group_index]))
        token_capacity = max(self.tokens_per_device - prefix_length, 1)
        remaining_token_count = int(group_lengths.sum())
        rows: list[PackedRow] = []
        while group_queue:
            # The remaining tokens are distributed evenly over the minimum number of micro-batches.
            batch_count = math.ceil(remaining_token_count / token_capacity / self.shard_count)
            target_token_count = remaining_token_count / batch_count if batch_count > 1 else math.inf
            max_path_count = self._max_path_entry_count // _round_up_to_power_of_two(path_lengths[group_queue[0]])
            row_examples: list[dict[int, TokenizedExample]] = [{} for _ in range(self.shard_count)]
            row_lengths, row_path_counts = np.zeros((2, self.shard_count), int)
            while group_queue:
                group_length = group_lengths[group_queue[0]]
                path_count = path_counts[group_queue[0]]
                has_capacity = row_lengths + group_length <= token_capacity
                has_capacity &= row_path_counts + path_count <= max_path_count
                has_capacity &= row_lengths.sum() + group_length / 2 <= target_token_count
                candidate_indices = np.flatnonzero(has_capacity | (row_path_counts == 0))
                if not candidate_indices.size:
                    break
                row_index = candidate_indices[row_lengths[candidate_indices].argmin()]
                row_examples[row_index] |= groups[group_queue.popleft()]
                row_lengths[row_index] += group_length
                row_path_counts[row_index] += path_count
            remaining_token_count -= row_lengths.sum()
            rows += map(PackedRow, row_examples)
        return rows

    def select_length_buckets(self, rows: Sequence[PackedRow], repeat_count: float = 1) -> "PathPacker":
        """Returns a packer with shapes added for `rows`, which are processed `repeat_count` times.

        Similar shapes are merged if the additional padding costs less than a compilation.
        """
        compile_cost = self.compile_cost / repeat_count
        batch_counts = collections.Counter(shape for _, shape in self._split_rows(rows))
        for shape, batch_count in list(batch_counts.items()):
            existing_shape = self._find_shape(shape)
            if existing_shape and batch_count * (existing_shape.cost - shape.cost) < compile_cost / len(batch_counts):
                del batch_counts[shape]
        while merges := list(self._iter_merges(batch_counts)):
            padding_cost, merged_shape, shape_pair = min(merges)
            if padding_cost > compile_cost:
                break
            batch_count = sum(batch_counts.pop(shape) for shape in shape_pair)
            batch_counts[merged_shape] += batch_count
        shapes = list(self.shapes)
        for shape, batch_count in batch_counts.items():
            coarse_shape = self._get_coarse_shape(shape)
            padding_cost = batch_count * (coarse_shape.cost - shape.cost)
            shapes.append(coarse_shape if padding_cost < _MAX_PADDING_COST_FRACTION * compile_cost else shape)
        return dataclasses.replace(self, shapes=tuple(dict.fromkeys(shapes)))

    def iter_micro_batches(self, rows: Sequence[PackedRow]) -> Iterator[tuple[Sequence[PackedRow], PackedBatch]]:
        """Splits the result of `pack_rows` into micro-batches, and yields the rows and the arrays of each."""
        for batch_rows, min_shape in self._split_rows(rows):
            shape = self._find_shape(min_shape) or self._get_coarse_shape(min_shape)
            yield batch_rows, make_packed_batch_with_paths(batch_rows, shape)

    @property
    def _max_path_entry_count(self) -> int:
        return MAX_PADDING_FACTOR * self.tokens_per_device

    def _split_rows(self, rows: Sequence[PackedRow]) -> Iterator[tuple[Sequence[PackedRow], BatchShape]]:
        """Yields the rows of each micro-batch, and the minimum shape that contains those rows."""
        for start_index in range(0, len(rows), self.shard_count):
            batch_rows = rows[start_index : start_index + self.shard_count]
            yield batch_rows, _merge_shapes(*map(_get_row_shape, batch_rows))

    def _find_shape(self, min_shape: BatchShape) -> BatchShape | None:
        """Returns the lowest-cost element of `shapes` that contains `min_shape`, if any."""
        candidate_shapes = (shape for shape in self.shapes if _merge_shapes(shape, min_shape) == shape)
        return min(candidate_shapes, key=lambda shape: shape.cost, default=None)

    def _iter_merges(
        self, batch_counts: collections.Counter[BatchShape]
    ) -> Iterator[tuple[float, BatchShape, tuple[BatchShape, BatchShape]]]:
        """Yields the padding cost, the merged shape and the pair, for each pair of adjacent shapes that may be merged.

        The merged shape has at most `_max_path_entry_count` path entries, or as many as the larger shape of the pair.
        """
        sorted_shapes = sorted(batch_counts, key=lambda shape: (shape.path_length, shape.token_count))
        for shape_pair in itertools.pairwise(sorted_shapes):
            merged_shape = _merge_shapes(*shape_pair)
            max_entry_count = max(self._max_path_entry_count, *(shape.path_entry_count for shape in shape_pair))
            if merged_shape.path_entry_count <= max_entry_count:
                padding_cost = sum(batch_counts[shape] * (merged_shape.cost - shape.cost) for shape in shape_pair)
                yield padding_cost, merged_shape, shape_pair

    def _get_coarse_shape(self, shape: BatchShape) -> BatchShape:
        """Rounds `shape` up to a coarse bucket, whose compiled program other steps and jobs are likely to reuse."""
        token_count = round_up_to_bucket(shape.token_count, buckets_per_octave=2, min_step=1024)
        token_count = min(token_count, self.tokens_per_device)
        if token_count < shape.token_count:  # a sequence is longer than `tokens_per_device`
            token_count = round_up_to_bucket(shape.token_count, buckets_per_octave=8)
        path_length = max(min(_round_up_to_power_of_two(shape.path_length), token_count), shape.path_length)
        path_count = round_up_to_bucket(shape.path_count, buckets_per_octave=1, min_step=1)
        path_count = max(path_count, MAX_PADDING_FACTOR * token_count // path_length)
        path_count = min(path_count, self._max_path_entry_count // path_length)
        return BatchShape(token_count, max(path_count, shape.path_count), path_length)


def make_packed_batch_with_paths(rows: Sequence[PackedRow], shape: BatchShape) -> PackedBatch:
    """Pads `rows` to `shape`, and returns them as arrays that include `paths` and `path_indices`."""
    paths = np.full((len(rows), shape.path_count, shape.path_length), -1, np.int32)
    path_indices = np.full((len(rows), shape.token_count), -1, np.int32)
    for row_index, row in enumerate(rows):
        # Reversed, so that `path_indices` of a shared token refers to the first path that contains it.
        for path_index, trie_path in reversed(list(enumerate(_get_leaf_paths(row)))):
            paths[row_index, path_index, : len(trie_path)] = trie_path
            path_indices[row_index, trie_path] = path_index * shape.path_length + np.arange(len(trie_path))
    return make_packed_batch(rows, shape.token_count)._replace(paths=paths, path_indices=path_indices)


def _merge_shapes(*shapes: BatchShape) -> BatchShape:
    """Returns the smallest shape that contains all of `shapes`."""
    return BatchShape(*(max(dimension_sizes) for dimension_sizes in zip(*shapes, strict=True)))


def _get_leaf_paths(row: PackedRow) -> list[np.ndarray]:
    """Returns the paths that are not a prefix of another path. `row.paths` is sorted, so one pass suffices."""
    paths = [trie_path for trie_path in row.paths.values() if len(trie_path)]
    return [
        trie_path
        for trie_path, next_path in itertools.zip_longest(paths, paths[1:], fillvalue=np.zeros(0))
        if len(next_path) < len(trie_path) or next_path[len(trie_path) - 1] != trie_path[-1]
    ]


def _round_up_to_power_of_two(path_length: int) -> int:
    return round_up_to_bucket(path_length, buckets_per_octave=1, min_step=128)


def _get_row_shape(row: PackedRow) -> BatchShape:
    paths = _get_leaf_paths(row)
    token_count = round_up_to_bucket(row.length, buckets_per_octave=32, min_step=128)
    path_length = round_up_to_bucket(max(map(len, paths), default=1), buckets_per_octave=8, min_step=128)
    return BatchShape(token_count, max(len(paths), 1), path_length)
