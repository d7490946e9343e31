"""Division of a device's free memory between prefill batches and the key-value cache."""

import dataclasses

from jaxsyn.data.packing import Packer
from jaxsyn.inference.batch_planning import BatchLimits
from jaxsyn.inference.programs import select_cache_type
from jaxsyn.models.llama.modeling import LlamaModel
from jaxsyn.models.memory import compute_kv_bytes_per_token
from jaxsyn.runtime.backend import BackendConfig
from jaxsyn.runtime.sharding import count_batch_shards

_MIN_PREFILL_TOKEN_COUNT = 256
_PREFILL_MEMORY_DIVISOR = 8  # two prefill batches can be live, so each is limited to 1/8 of `free_bytes`
_MAX_PADDING_FREE_SEQUENCE_COUNT = 512
_PADDING_FREE_MEMORY_FRACTION = 0.9
_SAMPLING_BYTES_PER_LOGIT = 24


def compute_entry_bytes(model: LlamaModel) -> int:
    """Returns the bytes of one token's keys and values, over all layers, on one device."""
    return compute_kv_bytes_per_token(model.config, model.dtype) // model.mesh.shape["tensor"]


def limit_prefill_tokens(packer: Packer, entry_bytes: int, free_bytes: int) -> Packer:
    """Returns `packer` with limits that keep a prefill batch's keys and values within 1/8 of `free_bytes`."""
    max_token_count = max(free_bytes // _PREFILL_MEMORY_DIVISOR // entry_bytes, _MIN_PREFILL_TOKEN_COUNT)
    token_count = min(packer.tokens_per_device, max_token_count)
    tokens_per_row = min(packer.tokens_per_row, token_count)
    return dataclasses.replace(packer, tokens_per_row=tokens_per_row, tokens_per_device=token_count)


def compute_batch_limits(
    model: LlamaModel, backend: BackendConfig, *, free_bytes: int, prefill_token_count: int
) -> BatchLimits:
    """Returns the decode batch limits for `free_bytes` per device and prefill batches of `prefill_token_count`."""
    config = model.config
    entry_bytes = compute_entry_bytes(model)
    # A prefill batch's keys and values, and one layer's activations, are live at the same time as the cache.
    prefill_token_bytes = entry_bytes + 8 * (config.intermediate_size + 2 * config.hidden_size)
    is_padding_free = select_cache_type(model.kernels).IS_PADDING_FREE
    if is_padding_free:  # unused entries cost no time, so the cache may use all the remaining memory
        max_sequence_count = _MAX_PADDING_FREE_SEQUENCE_COUNT
        # Asynchronous dispatch can allocate the keys and values of a second prefill batch.
        prefill_bytes = prefill_token_count * (prefill_token_bytes + entry_bytes)
        sampling_bytes = max_sequence_count * _SAMPLING_BYTES_PER_LOGIT * config.vocab_size
        cache_bytes = max(_PADDING_FREE_MEMORY_FRACTION * free_bytes - prefill_bytes - sampling_bytes, 0)
    else:
        max_sequence_count = backend.max_decode_sequences
        cache_bytes = free_bytes * backend.kv_cache_memory_fraction
    return BatchLimits(
        shard_count=count_batch_shards(model.mesh),
        max_sequence_count=max_sequence_count,
        max_entry_count=int(cache_bytes // entry_bytes),
        memory_bound_token_count=backend.get_memory_bound_token_count(model.dtype),
        is_padding_free=is_padding_free,
        prefill_token_count=prefill_token_count,
        entries_per_prefill_token=prefill_token_bytes / entry_bytes,
    )
