"""Selection of the shape of a decode batch and its cache, from the requests and the free memory."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxsyn.data.packing import round_up_to_bucket
from jaxsyn.inference.scheduler import MAX_QUERY_LENGTH, Request, RequestGroup

_MAX_SAMPLES_PER_SLOT = 16
_MAX_LENGTH_RATIO = 4  # of the longest to the shortest request in a batch, if memory limits the number of slots
_CAPACITY_STEP = 128
_COARSE_CAPACITY_STEP = 1024
_COARSE_SLOT_COUNTS = (4, 16, 64)


class BatchPlan(NamedTuple):
    """The static sizes of a decode batch."""

    slot_count: int
    capacity: int  # cache entries per row
    sample_count: int  # samples per slot


@dataclasses.dataclass(frozen=True)
class BatchLimits:
    """The limits on the size of a decode batch, per shard.

    Attributes:
        shard_count: The number of shards along the batch axis.
        max_sequence_count: The maximum number of samples that are decoded concurrently.
        max_entry_count: The maximum number of cache entries over all rows.
        memory_bound_token_count: A step with at most this many tokens is memory-bound, so draft tokens add no latency.
        is_padding_free: Whether attention skips unused slots and entries. Shapes are then rounded up coarsely, so that
            fewer programs are compiled.
        prefill_token_count: The size of the prefill batch whose memory is already excluded from `max_entry_count`.
        entries_per_prefill_token: The memory of each prompt token beyond `prefill_token_count`, in cache entries.
    """

    shard_count: int
    max_sequence_count: int
    max_entry_count: int
    memory_bound_token_count: int
    is_padding_free: bool
    prefill_token_count: int = 0
    entries_per_prefill_token: float = 0

    def get_query_length(self, plan: BatchPlan, variant_count: int) -> int:
        """Returns the number of tokens per sample in a decode step: the last token and the draft tokens."""
        if plan.sample_count > 1:
            return 1
        row_count = plan.slot_count * variant_count // self.shard_count
        return min(max(self.memory_bound_token_count // row_count, 1), MAX_QUERY_LENGTH)

    def round_slot_count(self, group_count: int) -> int:
        """Rounds `group_count` up to a power of two per shard."""
        groups_per_shard = max(math.ceil(group_count / self.shard_count), 1)
        if self.is_padding_free and groups_per_shard <= _COARSE_SLOT_COUNTS[-1]:
            return self.shard_count * next(
                slot_count for slot_count in _COARSE_SLOT_COUNTS if slot_count >= groups_per_shard
            )
        return self.shard_count * round_up_to_bucket(groups_per_shard, buckets_per_octave=1, min_step=1)

    def plan_batches(self, requests: Sequence[Request]) -> list[tuple[BatchPlan, list[RequestGroup]]]:
        """Groups the samples of each prompt, and returns each batch's plan and groups, shortest requests first.

        If memory limits the number of slots, requests of very different lengths are assigned to separate batches.
        """
        groups = _group_samples(requests, self.shard_count)
        batches = []
        while groups:
            plan = self._plan_batch(groups)
            is_memory_limited = plan.slot_count < min(len(groups), self._get_max_slot_count(plan.sample_count))
            min_entry_count = max(map(_count_entries, groups)) / _MAX_LENGTH_RATIO if is_memory_limited else 0
            batch_groups = [group for group in groups if _count_entries(group) > min_entry_count]
            groups = [group for group in groups if _count_entries(group) <= min_entry_count]
            batches.append((self._plan_batch(batch_groups), batch_groups))
        return batches[::-1]

    def _get_max_slot_count(self, sample_count: int) -> int:
        return self.shard_count * max(self.max_sequence_count // sample_count, 1)

    def _count_available_entries(self, groups: Sequence[RequestGroup]) -> int:
        """Returns the cache entry count per shard and prompt variant that fits during the longest prompt's prefill."""
        max_prompt_length = max(len(group[0].prompt_variants[0]) for group in groups)
        excess_token_count = max(max_prompt_length - self.prefill_token_count, 0)
        entry_count = self.max_entry_count - int(excess_token_count * self.entries_per_prefill_token)
        return entry_count // len(groups[0][0].prompt_variants)

    def _plan_batch(self, groups: Sequence[RequestGroup]) -> BatchPlan:
        sample_count = len(groups[0])
        min_capacity = max(map(_count_entries, groups))
        available_entry_count = self._count_available_entries(groups)
        slot_count = min(self.round_slot_count(len(groups)), self._get_max_slot_count(sample_count))
        coarse_capacity = round_up_to_bucket(min_capacity, buckets_per_octave=1, min_step=_COARSE_CAPACITY_STEP)
        if self.is_padding_free and slot_count * coarse_capacity <= self.shard_count * available_entry_count:
            return BatchPlan(slot_count, coarse_capacity, sample_count)
        buckets_per_octave = 4 if self.is_padding_free else 2
        capacity = round_up_to_bucket(min_capacity, buckets_per_octave=buckets_per_octave, min_step=_CAPACITY_STEP)
        max_slot_count = self.shard_count * max(available_entry_count // capacity, 1)
        if max_slot_count < slot_count:  # rounds with equal numbers of requests minimize the idle slots
            round_count = math.ceil(len(groups) / max_slot_count)
            slot_count = self.shard_count * math.ceil(len(groups) / round_count / self.shard_count)
        return BatchPlan(slot_count, capacity, sample_count)


def _group_samples(requests: Sequence[Request], shard_count: int) -> list[RequestGroup]:
    """Splits runs of identical prompts into groups of equal size, with at least one group per shard if possible."""
    prompt_runs = itertools.groupby(requests, key=lambda request: (request.prompt_variants, request.max_new_tokens))
    common_divisor = math.gcd(*(len(list(prompt_run)) for _, prompt_run in prompt_runs))
    max_group_size = max(min(_MAX_SAMPLES_PER_SLOT, len(requests) // shard_count), 1)
    group_size = max(
        candidate_size for candidate_size in range(1, max_group_size + 1) if common_divisor % candidate_size == 0
    )
    return [requests[start_index : start_index + group_size] for start_index in range(0, len(requests), group_size)]


def _count_entries(group: RequestGroup) -> int:
    """Returns the number of entries that `group` requires in a cache row."""
    return max(map(len, group[0].prompt_variants)) + len(group) * group[0].max_new_tokens
