"""The devices of a job and the tuning values that depend on their type. This module does not import JAX."""

import dataclasses
import os
from pathlib import Path
from typing import Literal

from jaxsyn.data.packing import Packer
from jaxsyn.data.path_packing import PathPacker
from jaxsyn.errors import UserError

GB = 10**9
GPU_MEMORY_FRACTION = 0.9  # preallocated by JAX, whose default is 0.75; CUDA and NCCL use the remainder
MAX_SAVED_ATTENTION_LENGTH = 1024  # the attention probabilities of longer rows are recomputed in the backward pass
INT4_GROUP_SIZE = 32  # weights per scale and offset
_MAX_CUDNN_HEAD_DIM = 128
_REFERENCE_TOKEN_THRESHOLD = 256  # a larger `data.reference_tokens` selects `_MIN_TEACHER_BATCH_SIZE`
_MIN_TEACHER_BATCH_SIZE = 64
_PACKER_SAMPLE_STEP_COUNT = 32

FlashImplementation = Literal["cudnn", "xla"]

_CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")
_BFLOAT16_SPEEDUP = 3
_MAX_EFFECTIVE_CORE_COUNT = 8  # decoding is limited by memory bandwidth


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackendConfig:
    """A set of identical devices, as created by `create_cpu_backend` or `create_gpu_backend`.

    Attributes:
        platform: The device type, which selects the kernels.
        device_count: The number of devices across all hosts.
        memory_bytes: The usable memory of one device.
        has_bfloat16: Whether the devices have native bfloat16 matrix multiplication.
        flash_implementation: The `implementation` of `jax.nn.dot_product_attention`, or None for blocked attention.
        device_label: The noun for one device in messages.
        has_shared_memory: Whether the devices divide the host's memory, so that more devices add no capacity.
        has_async_dispatch: Whether a jitted call returns before its computation has finished.
        row_tokens: The target length of a packed row with blocked attention, whose cost is quadratic in that length.
        device_tokens: The default number of tokens per device in a micro-batch.
        loss_chunk_size: The number of tokens per row whose logits are materialized at a time.
        kv_cache_memory_fraction: The fraction of the free memory for the KV cache, with blocked attention.
        max_decode_sequences: The maximum decode batch size, with blocked attention.
        memory_bound_float32_tokens: The value of `get_memory_bound_token_count` for float32.
        activation_copy_count: The number of micro-batches whose temporary buffers are resident at a time.
        live_layer_count: The peak temporary memory of one layer, as a multiple of its saved activations.
        precompiled_step_count: The number of steps whose batch shapes are precompiled; None for all sampled steps.
        packer_sample_bounds: The minimum and maximum of `get_packer_sample_size`.
        max_teacher_batch_size: The maximum of `get_teacher_batch_size`.
        uses_short_first_teacher_batch: Whether the first teacher batch has only the prompts of the first step.
        compile_flops: The FLOPs that a device executes in the compilation time of one shape.
        bfloat16_compile_flops: The value of `compile_flops` for native bfloat16 operands.
        float32_flops_per_second: The approximate rate that all devices together sustain in a training run.
    """

    platform: Literal["cpu", "gpu"]
    device_count: int
    memory_bytes: int
    has_bfloat16: bool
    flash_implementation: FlashImplementation | None
    device_label: str
    has_shared_memory: bool
    has_async_dispatch: bool
    row_tokens: int
    device_tokens: int
    loss_chunk_size: int
    kv_cache_memory_fraction: float
    max_decode_sequences: int
    memory_bound_float32_tokens: int
    activation_copy_count: int
    live_layer_count: int
    precompiled_step_count: int | None
    packer_sample_bounds: tuple[int, int]
    max_teacher_batch_size: int
    uses_short_first_teacher_batch: bool
    compile_flops: float
    bfloat16_compile_flops: float
    float32_flops_per_second: float

    @property
    def device_name(self) -> str:
        """The device type in messages: "CPU" or "GPU"."""
        return self.platform.upper()

    @property
    def is_accelerator(self) -> bool:
        """Whether the devices are fast enough for optional training, such as that of the detector's encoder."""
        return self.platform == "gpu"

    def resolve_dtype(self, dtype: str) -> str:
        """Returns `dtype`, with "auto" replaced by bfloat16 if the devices support it and by float32 otherwise."""
        if dtype != "auto":
            return dtype
        return "bfloat16" if self.has_bfloat16 else "float32"

    def estimate_flops_per_second(self, dtype: str) -> float:
        """Returns the approximate rate of a training run in `dtype`, which may be "auto"."""
        return self.float32_flops_per_second * (_BFLOAT16_SPEEDUP if self._uses_native_bfloat16(dtype) else 1)

    def _uses_native_bfloat16(self, dtype: str) -> bool:
        return self.has_bfloat16 and self.resolve_dtype(dtype) == "bfloat16"

    def supports_flash_attention(self, head_dim: int, dtype: str) -> bool:
        """Returns whether `flash_implementation` accepts attention heads of size `head_dim` in `dtype`."""
        if self.flash_implementation != "cudnn":
            return self.flash_implementation is not None
        is_supported_head_dim = head_dim <= _MAX_CUDNN_HEAD_DIM and head_dim % 8 == 0
        return self._uses_native_bfloat16(dtype) and is_supported_head_dim

    def get_memory_bound_token_count(self, dtype: str) -> int:
        """Returns the number of tokens up to which the duration of a decode step is approximately constant."""
        return self.memory_bound_float32_tokens if dtype == "float32" else 32

    def get_teacher_batch_size(self, reference_tokens: int) -> int:
        """Returns the number of reference prompts per generation request of the teacher, a multiple of 64."""
        return _MIN_TEACHER_BATCH_SIZE if reference_tokens > _REFERENCE_TOKEN_THRESHOLD else self.max_teacher_batch_size

    def get_packer_sample_size(self, batch_size: int) -> int:
        """Returns the number of examples to which the packer's shapes are fitted, for steps of `batch_size`."""
        min_sample_size, max_sample_size = self.packer_sample_bounds
        return min(max(_PACKER_SAMPLE_STEP_COUNT * batch_size, min_sample_size), max_sample_size)

    def create_packer(
        self, *, dtype: str, head_dim: int, parameter_count: int, shard_count: int, device_tokens: int | None = None
    ) -> Packer:
        """Returns the packer whose micro-batches match the attention kernel for `head_dim` and `dtype`.

        Args:
            dtype: The compute dtype.
            head_dim: The size of an attention head.
            parameter_count: The number of parameters, which converts the compilation time to a number of tokens.
            shard_count: The number of shards of the batch dimension.
            device_tokens: The tokens per device in a micro-batch; defaults to `self.device_tokens`.
        """
        compile_flops = self.bfloat16_compile_flops if self._uses_native_bfloat16(dtype) else self.compile_flops
        compile_cost = compile_flops / (2 * parameter_count)
        device_tokens = device_tokens or self.device_tokens
        if self.supports_flash_attention(head_dim, dtype):
            return PathPacker(device_tokens, device_tokens, shard_count, compile_cost)
        return Packer(min(self.row_tokens, device_tokens), device_tokens, shard_count, compile_cost)


def create_cpu_backend(device_count: int, memory_bytes: int, *, has_bfloat16: bool = True) -> BackendConfig:
    """Returns the configuration of `device_count` CPU devices with `memory_bytes` each."""
    return BackendConfig(
        platform="cpu",
        device_count=device_count,
        memory_bytes=memory_bytes,
        has_bfloat16=has_bfloat16,
        flash_implementation=None,
        device_label="CPU device",
        has_shared_memory=True,
        has_async_dispatch=False,
        row_tokens=768,  # attention dominates the cost, so one short row per micro-batch is fastest
        device_tokens=768,
        loss_chunk_size=64,
        kv_cache_memory_fraction=0.15,  # other processes use the same memory
        max_decode_sequences=32,
        memory_bound_float32_tokens=8,
        activation_copy_count=2,  # glibc does not immediately reuse a freed aligned block
        live_layer_count=5,
        precompiled_step_count=1,  # compilation for later steps would compete with the first step for cores
        packer_sample_bounds=(96, 96),
        max_teacher_batch_size=64,
        uses_short_first_teacher_batch=True,  # generation time is proportional to the batch size
        compile_flops=1e11,
        bfloat16_compile_flops=6e11,
        float32_flops_per_second=6e10 * min(_count_cores(), _MAX_EFFECTIVE_CORE_COUNT),
    )


def create_gpu_backend(
    device_count: int,
    memory_bytes: int,
    *,
    has_bfloat16: bool = True,
    flash_implementation: FlashImplementation | None = "cudnn",
) -> BackendConfig:
    """Returns the configuration of `device_count` GPUs with `memory_bytes` each.

    With `flash_implementation="xla"`, the GPU code path also runs on a CPU.
    """
    return BackendConfig(
        platform="gpu",
        device_count=device_count,
        memory_bytes=memory_bytes,
        has_bfloat16=has_bfloat16,
        flash_implementation=flash_implementation,
        device_label="GPU",
        has_shared_memory=False,
        has_async_dispatch=True,
        row_tokens=2048,
        device_tokens=8192,
        loss_chunk_size=256,
        kv_cache_memory_fraction=0.5,
        max_decode_sequences=256,
        memory_bound_float32_tokens=32,
        activation_copy_count=1,
        live_layer_count=3,
        precompiled_step_count=None,
        packer_sample_bounds=(1, 1024),  # a micro-batch has many examples, so its shape needs a larger sample
        max_teacher_batch_size=256,
        uses_short_first_teacher_batch=False,
        compile_flops=2e15,
        bfloat16_compile_flops=2e15,
        float32_flops_per_second=1.5e13 * device_count,
    )


def create_planned_gpu_backend(device_count: int, memory_gigabytes: float) -> BackendConfig:
    """Returns the configuration of `device_count` hypothetical Ampere or newer GPUs of `memory_gigabytes` each."""
    if not (1 <= device_count <= 4096 and 1 <= memory_gigabytes <= 10_000):
        raise UserError(
            f"cannot plan for {device_count} device(s) of {memory_gigabytes:g} GB: --devices must be from 1 to "
            "4,096 and --device_memory from 1 to 10,000"
        )
    memory_bytes = int(memory_gigabytes * GB * GPU_MEMORY_FRACTION)
    return create_gpu_backend(device_count, memory_bytes, flash_implementation=get_default_flash_implementation())


def get_default_flash_implementation() -> FlashImplementation | None:
    """Returns "cudnn", or None if the environment variable JAXSYN_NO_CUDNN is set."""
    return None if os.environ.get("JAXSYN_NO_CUDNN") else "cudnn"


def _count_cores() -> float:
    """Returns the number of cores that the process may run on, or its container's quota if that is lower."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = _CPU_QUOTA_PATH.read_text().split() if _CPU_QUOTA_PATH.exists() else ("max", "")
    return core_count if quota == "max" else min(core_count, int(quota) / int(period))


def get_item_size(dtype: str) -> int:
    """Returns the bytes per element of `dtype`, which is "float32" or "bfloat16"."""
    return 4 if dtype == "float32" else 2
