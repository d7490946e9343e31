"""A decode batch: prompts are prefilled in packed rows, and inserted into the cache as slots become free."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsyn.data.packing import PackedBatch, PackedRow, Packer, TokenizedExample
from jaxsyn.inference.batch_planning import BatchLimits, BatchPlan
from jaxsyn.inference.cache_layout import CacheShape
from jaxsyn.inference.decode_loop import DecodeSettings, KvCache
from jaxsyn.inference.programs import GenerationPrograms
from jaxsyn.inference.scheduler import DecodeInputs, RequestGroup, Scheduler
from jaxsyn.models.llama.modeling import KeysValues
from jaxsyn.runtime.sharding import Params, shard_batch

_EXPECTED_PROGRAM_USE_COUNT = 8  # later calls reuse a program, as do later runs through the compilation cache
_REFILL_DIVISOR = 16  # the decode loop returns to the host when more than 1/16 of the slots are free


class _PrefillPrompt(NamedTuple):
    group: RequestGroup
    variant_token_indices: list[np.ndarray]  # each prompt variant's indices in the flattened prefill batch


class _PrefillBatch(NamedTuple):
    packed_batch: PackedBatch
    prompts: list[_PrefillPrompt]

    @property
    def max_prompt_length(self) -> int:
        return self.packed_batch.shape[-1]


class DecodeBatch:
    """A key-value cache and the requests that are assigned to its rows.

    Attributes:
        packer: The prefill packer, which accumulates the shapes that have been compiled.
        scheduler: The state of the slots.
    """

    def __init__(
        self, programs: GenerationPrograms, packer: Packer, limits: BatchLimits, *, plan: BatchPlan, variant_count: int
    ) -> None:
        self.packer = packer
        self.scheduler = Scheduler(plan.slot_count, variant_count, plan.sample_count)
        self._programs = programs
        self._limits = limits
        self._plan = plan
        self._cache: KvCache | None = None

    @property
    def _cache_shape(self) -> CacheShape:
        return CacheShape(self._plan.slot_count * self.scheduler.variant_count, self._plan.capacity)

    def supports_plan(self, plan: BatchPlan, variant_count: int) -> bool:
        """Returns whether this batch can run `plan`. To avoid draining, an active batch may have surplus slots."""
        max_slot_count = math.inf if self.scheduler.active_slot_count else plan.slot_count
        return (
            plan.sample_count == self._plan.sample_count
            and variant_count == self.scheduler.variant_count
            and plan.slot_count <= self._plan.slot_count <= max_slot_count
            and plan.capacity <= self._plan.capacity
        )

    def admit_groups(
        self, params: Mapping[str, Any], groups: Sequence[RequestGroup], settings: DecodeSettings
    ) -> Iterator[None]:
        """Prefills `groups`, and decodes until each group has a slot. Yields after each host sync."""
        scheduler = self.scheduler
        prefill_batches = self._pack_prompts(groups)
        self._precompile_programs(params, prefill_batches, settings)
        params = dict(params)  # blocks until `PendingParams` are loaded
        if self._cache is None:
            self._cache = self._programs.allocate_cache(self._cache_shape)
        min_active_slot_count = scheduler.slot_count - scheduler.slot_count // _REFILL_DIVISOR
        for prefill_batch in prefill_batches:
            packed_batch = shard_batch(prefill_batch.packed_batch, self._programs.model.mesh)
            keys_values = self._programs.prefill_prompts(params, packed_batch)
            prompts = prefill_batch.prompts
            while prompts:
                while not (free_slot_count := scheduler.slot_count - scheduler.active_slot_count):
                    self._decode_tokens(params, settings, min_active_slot_count)
                    yield
                self._insert_prompts(keys_values, prompts[:free_slot_count], prefill_batch.max_prompt_length)
                prompts = prompts[free_slot_count:]
            del keys_values  # frees the memory before the next prefill batch's keys and values are allocated

    def drain_slots(self, params: Mapping[str, Any], settings: DecodeSettings) -> Iterator[None]:
        """Decodes until every slot is free. Yields after each host sync."""
        scheduler = self.scheduler
        while scheduler.active_slot_count:
            slot_count = self._limits.round_slot_count(scheduler.active_slot_count)
            if self._should_shrink_slots(slot_count):
                self._cache = self._programs.select_rows(self._cache, scheduler.shrink_slots(slot_count))
                self._plan = self._plan._replace(slot_count=slot_count)
            # The largest power of two that is at most half of `scheduler.slot_count`.
            next_slot_count = 2 ** (scheduler.slot_count // 2).bit_length() // 2
            shrinks_later = scheduler.active_slot_count > next_slot_count and self._should_shrink_slots(next_slot_count)
            self._decode_tokens(dict(params), settings, next_slot_count + 1 if shrinks_later else 1)
            yield

    def _should_shrink_slots(self, slot_count: int) -> bool:
        """Returns whether shrinking to `slot_count` slots saves more time than compiling that batch shape takes."""
        scheduler = self.scheduler
        # With several shards, moving slots between devices would require several times the cache's memory.
        if self._limits.is_padding_free or self._limits.shard_count > 1 or slot_count > scheduler.slot_count // 2:
            return False
        tokens_per_slot = scheduler.variant_count * scheduler.sample_count * scheduler.max_remaining_tokens
        saved_token_count = (scheduler.slot_count - slot_count) * tokens_per_slot
        return saved_token_count * _EXPECTED_PROGRAM_USE_COUNT >= self.packer.compile_cost

    def _decode_tokens(self, params: Params, settings: DecodeSettings, min_active_slot_count: int) -> None:
        settings = settings._replace(min_active_slot_count=np.int32(min_active_slot_count))
        outputs, self._cache = self._programs.decode_tokens(params, self._cache, self._build_inputs(), settings)
        self.scheduler.apply_outputs(jax.device_get(outputs), set(settings.stop_ids.tolist()))

    def _build_inputs(self) -> DecodeInputs:
        query_length = self._limits.get_query_length(self._plan, self.scheduler.variant_count)
        return self.scheduler.build_inputs(query_length, self._plan.capacity)

    def _pack_prompts(self, groups: Sequence[RequestGroup]) -> list[_PrefillBatch]:
        """Packs each prompt without its last token, which is the input of the first decode step.

        Groups are packed in chunks of the maximum batch size, so that requests finish approximately in order.
        """
        chunk_size = self._limits.max_sequence_count * self._limits.shard_count
        chunks = [groups[start_index : start_index + chunk_size] for start_index in range(0, len(groups), chunk_size)]
        chunk_rows = []
        for chunk in chunks:
            examples = [TokenizedExample(variant) for group in chunk for variant in group[0].prompt_variants]
            chunk_rows.append(self.packer.pack_rows(examples, self.scheduler.variant_count))
        self.packer = self.packer.select_length_buckets(list(itertools.chain.from_iterable(chunk_rows)))
        return [
            self._make_prefill_batch(chunk, batch_rows, packed_batch)
            for chunk, rows in zip(chunks, chunk_rows, strict=True)
            for batch_rows, packed_batch in self.packer.iter_micro_batches(rows)
        ]

    def _make_prefill_batch(
        self, groups: Sequence[RequestGroup], rows: Sequence[PackedRow], packed_batch: PackedBatch
    ) -> _PrefillBatch:
        variant_count = self.scheduler.variant_count
        row_length = packed_batch.token_ids.shape[1]
        prompts = []
        for row_index, row in enumerate(rows):
            for group_index in sorted({sequence_id // variant_count for sequence_id in row.paths}):
                sequence_ids = range(group_index * variant_count, (group_index + 1) * variant_count)
                token_indices = [row_index * row_length + row.paths[sequence_id] for sequence_id in sequence_ids]
                prompts.append(_PrefillPrompt(groups[group_index], token_indices))
        return _PrefillBatch(packed_batch, prompts)

    def _insert_prompts(
        self, keys_values: KeysValues, prompts: Sequence[_PrefillPrompt], max_prompt_length: int
    ) -> None:
        """Assigns a slot to each prompt, and copies its prefilled entries from `keys_values` to the cache."""
        insertions: list[tuple[int, np.ndarray]] = []
        for prompt in prompts:
            row_indices = self.scheduler.add_group(prompt.group)
            insertions += zip(row_indices, prompt.variant_token_indices, strict=True)
        chunk_size = self._programs.cache_type.PROMPTS_PER_INSERT
        for start_index in range(0, len(insertions), chunk_size):
            insert_indices = self._make_insert_indices(
                insertions[start_index : start_index + chunk_size], max_prompt_length
            )
            self._cache = self._programs.insert_prompts(self._cache, keys_values, *insert_indices)

    def _make_insert_indices(
        self, insertions: Sequence[tuple[int, np.ndarray]], max_prompt_length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Converts (cache row index, token indices) pairs to the padded index arguments of `insert_prompts`."""
        prompt_count = self._programs.cache_type.PROMPTS_PER_INSERT
        token_indices = np.zeros((prompt_count, max_prompt_length), np.int32)
        row_indices = np.arange(prompt_count, dtype=np.int32) + self._cache_shape.row_count  # padding is out of bounds
        for prompt_index, (row_index, prompt_token_indices) in enumerate(insertions):
            row_indices[prompt_index] = row_index
            token_indices[prompt_index, : len(prompt_token_indices)] = prompt_token_indices
        return token_indices, row_indices

    def _precompile_programs(
        self, params: Mapping[str, Any], prefill_batches: Sequence[_PrefillBatch], settings: DecodeSettings
    ) -> None:
        """Starts compiling the programs concurrently, without waiting for `params` to load."""
        programs = self._programs
        cache_specs = programs.get_cache_specs(self._cache_shape)
        programs.decode_tokens.start_compilation(params, cache_specs, self._build_inputs(), settings)
        programs.allocate_cache.start_compilation(self._cache_shape)
        batches_by_shape = {prefill_batch.packed_batch.shape: prefill_batch for prefill_batch in prefill_batches}
        for prefill_batch in batches_by_shape.values():
            programs.prefill_prompts.start_compilation(
                params, shard_batch(prefill_batch.packed_batch, programs.model.mesh)
            )
            prefill_specs = programs.get_prefill_specs(prefill_batch.packed_batch)
            insert_indices = self._make_insert_indices([], prefill_batch.max_prompt_length)
            programs.insert_prompts.start_compilation(cache_specs, prefill_specs, *insert_indices)
