"""The memory of a model's weights and KV cache, and the mesh for generation. This module does not import JAX."""

from jaxsyn.errors import UserError
from jaxsyn.models.llama.config import LlamaConfig
from jaxsyn.runtime import partitioning
from jaxsyn.runtime.backend import GB, INT4_GROUP_SIZE, BackendConfig, get_item_size
from jaxsyn.runtime.partitioning import MeshShape

# An int4 group also stores a bfloat16 scale and offset.
_QUANTIZED_ITEM_SIZES = {"fp8": 1, "int8": 1, "int4": 0.5 + 4 / INT4_GROUP_SIZE}
_TARGET_WEIGHT_MEMORY_FRACTION = 0.6  # the remainder is for the KV cache and activations
_MAX_WEIGHT_MEMORY_FRACTION = 0.95


def estimate_weight_bytes(config: LlamaConfig, dtype: str, quantization: str, mesh_shape: MeshShape = (1, 1, 1)) -> int:
    """Returns the bytes of frozen weights per device, for the compute dtype `dtype` and the mode `quantization`."""
    total_bytes = 0.0
    for spec in config.get_parameter_specs().values():
        if spec.is_quantizable and quantization != "none":
            item_size = _QUANTIZED_ITEM_SIZES[quantization]
        else:
            storage_dtype = spec.select_storage_dtype(dtype, is_checkpoint_bfloat16=config.is_checkpoint_bfloat16)
            item_size = get_item_size(storage_dtype)
        total_bytes += item_size * spec.compute_shard_size(mesh_shape)
    return int(total_bytes)


def compute_kv_bytes_per_token(config: LlamaConfig, dtype: str) -> int:
    """Returns the bytes of one token's keys and values in all layers."""
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * get_item_size(dtype)


def select_generation_mesh(config: LlamaConfig, backend: BackendConfig, *, dtype: str, quantization: str) -> MeshShape:
    """Returns the mesh shape with the most replicas of the model that fit in memory.

    Within a replica, tensor parallelism is preferred to FSDP, which all-gathers the weights in every decode step.

    Raises:
        UserError: If the weights do not fit when sharded over all devices.
    """
    weight_bytes = estimate_weight_bytes(config, dtype, quantization)
    target_bytes = _TARGET_WEIGHT_MEMORY_FRACTION * backend.memory_bytes
    shard_counts = partitioning.list_divisors(backend.device_count)
    shard_count = next(
        (candidate_count for candidate_count in shard_counts if weight_bytes / candidate_count < target_bytes),
        backend.device_count,
    )
    if weight_bytes / shard_count > _MAX_WEIGHT_MEMORY_FRACTION * backend.memory_bytes:
        quantization_hint = "" if quantization == "int4" else "--quantization=int4, "
        raise UserError(
            f"the model's weights take {weight_bytes / GB:.0f} GB with dtype={dtype} and quantization={quantization}, "
            f"which exceeds the capacity of {backend.device_count} device(s) of {backend.memory_bytes / GB:.0f} GB: "
            f"use {quantization_hint}more devices or a smaller model"
        )
    tensor_axis_size = max(filter(config.supports_tensor_parallelism, partitioning.list_divisors(shard_count)))
    return backend.device_count // shard_count, shard_count // tensor_axis_size, tensor_axis_size
