"""Continuous batching over a persistent key-value cache."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from jaxsyn.data.packing import Packer
from jaxsyn.inference.batch_planning import BatchLimits
from jaxsyn.inference.decode_batch import DecodeBatch
from jaxsyn.inference.decode_loop import DecodeSettings, make_decode_settings
from jaxsyn.inference.memory_budget import compute_entry_bytes
from jaxsyn.inference.programs import get_generation_programs
from jaxsyn.inference.sampling_params import ContextAwareDecodingConfig, Sampling
from jaxsyn.inference.scheduler import Request
from jaxsyn.models.llama.modeling import LlamaModel
from jaxsyn.runtime import auxiliary_weights

_BATCHES_PER_WINDOW = 8  # the number of batches of requests that are read ahead to determine the cache size


class Engine:
    """A decode engine for any weights of `model`'s shape. Its cache persists between calls.

    Attributes:
        model: The model to sample from.
        stop_ids: The token ids that finish a request.
        packer: The packer of prefill batches.
        limits: The limits on the size of a decode batch.
        reserved_bytes: The per-device memory of the weights, which other engines exclude from their cache budget.
        programs: The compiled programs of `model`.
    """

    def __init__(
        self,
        model: LlamaModel,
        stop_ids: Collection[int],
        *,
        packer: Packer,
        limits: BatchLimits,
        reserved_bytes: int = 0,
    ) -> None:
        self.model = model
        self.stop_ids = stop_ids
        self.packer = packer
        self.limits = limits
        self.reserved_bytes = reserved_bytes
        self.programs = get_generation_programs(model)
        self._idle_batch: DecodeBatch | None = None
        _live_engines.add(self)

    def release_cache(self) -> None:
        """Frees the cache of the previous call. A call in progress is not affected."""
        self._idle_batch = None

    def complete_requests(
        self,
        params: Mapping[str, Any],
        requests: Iterable[Request],
        sampling: Sampling,
        *,
        context_aware_config: ContextAwareDecodingConfig | None = None,
    ) -> Iterator[Request]:
        """Generates the output tokens of `requests`, and yields each request in input order when it is finished.

        Args:
            params: The weights of `model`, which may still be loading.
            requests: The requests, each with 2 prompt variants if `context_aware_config` is set, and otherwise 1.
            sampling: The temperature and `top_p`. Each request has its own seed and `max_new_tokens`.
            context_aware_config: The parameters of context-aware decoding, or None to disable it.

        Raises:
            UserError: If the model's logits are not finite.
        """
        settings = make_decode_settings(sampling, context_aware_config, self.stop_ids)
        variant_count = 2 if context_aware_config else 1
        output_queue: collections.deque[Request] = collections.deque()
        for _ in self._run_requests(params, requests, settings, variant_count=variant_count, output_queue=output_queue):
            while output_queue and output_queue[0].is_finished:
                yield output_queue.popleft()
        yield from output_queue

    def _run_requests(
        self,
        params: Mapping[str, Any],
        requests: Iterable[Request],
        settings: DecodeSettings,
        *,
        variant_count: int,
        output_queue: collections.deque[Request],
    ) -> Iterator[None]:
        """Decodes `requests`, appending each request to `output_queue` when read. Yields after each host sync."""
        # This call owns the cache while it runs, so a concurrent or abandoned call cannot corrupt the cache.
        batch, self._idle_batch = self._idle_batch, None
        release_idle_caches()
        limits = self._get_available_limits()
        for request_window in self._read_windows(requests):
            output_queue.extend(request_window)
            unfinished_requests = [request for request in request_window if not request.is_finished]
            for plan, groups in limits.plan_batches(unfinished_requests):
                if batch and not batch.supports_plan(plan, variant_count):
                    yield from batch.drain_slots(params, settings)
                    batch = None
                batch = batch or DecodeBatch(self.programs, self.packer, limits, plan=plan, variant_count=variant_count)
                yield from batch.admit_groups(params, groups, settings)
                if limits.is_padding_free:  # later batches reuse the shapes that have been compiled
                    self.packer = batch.packer
            yield
        if batch:
            # The last sync does not yield: `_idle_batch` must be set even if the caller stops at the last request.
            yield from itertools.takewhile(
                lambda _: batch.scheduler.active_slot_count, batch.drain_slots(params, settings)
            )
        self._idle_batch = batch

    def _get_available_limits(self) -> BatchLimits:
        """Returns `limits` reduced by the `reserved_bytes` of all other engines, and by the weights of encoders."""
        if not self.limits.is_padding_free:  # only a padding-free cache is sized to fill the device
            return self.limits
        reserved_bytes = sum(engine.reserved_bytes for engine in _live_engines if engine is not self)
        reserved_bytes += auxiliary_weights.count_live_bytes()
        max_entry_count = self.limits.max_entry_count - reserved_bytes // compute_entry_bytes(self.model)
        return dataclasses.replace(self.limits, max_entry_count=max(max_entry_count, 0))

    def _read_windows(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """Splits `requests` into read-ahead windows, if possible without separating the samples of a prompt."""
        window_size = _BATCHES_PER_WINDOW * self.limits.max_sequence_count * self.limits.shard_count
        request_window: list[Request] = []
        for request in requests:
            is_new_prompt = request_window and request.prompt_variants != request_window[-1].prompt_variants
            if len(request_window) >= (window_size if is_new_prompt else 2 * window_size):
                yield request_window
                request_window = []
            request_window.append(request)
        yield request_window


_live_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def release_idle_caches() -> None:
    """Frees the caches that are not in use, in all engines of this process."""
    for engine in list(_live_engines):
        engine.release_cache()
