"""Kernels for NVIDIA GPUs."""

import dataclasses

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxsyn.kernels import flash_attention
from jaxsyn.kernels.interface import AttentionLayout, WindowSize
from jaxsyn.kernels.optimized import OptimizedKernels


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuKernels(OptimizedKernels):
    """Kernels for a GPU. They also run on a CPU unless `flash_implementation` is "cudnn"."""

    loss_chunk_size: int = 256
    min_query_count: int = 2  # for a product with one row, XLA transposes a copy of the KV cache in every step

    def get_activation_dtype(self, dtype: DTypeLike) -> jnp.dtype:
        return jnp.dtype(dtype)  # elementwise operations are limited by memory bandwidth

    def apply_attention(
        self,
        queries: Float[Array, "B T H D"],
        keys: Float[Array, "B T K D"],
        values: Float[Array, "B T K D"],
        layout: AttentionLayout,
        *,
        mesh: Mesh,
        window_size: WindowSize = None,
        is_causal: bool = True,
    ) -> Float[Array, "B T H D"]:
        if not self.uses_flash_attention:
            return super().apply_attention(
                queries, keys, values, layout, mesh=mesh, window_size=window_size, is_causal=is_causal
            )
        static_window_size = None if window_size is None else int(window_size)
        return flash_attention.apply_flash_attention(
            self, (queries, keys, values), layout, mesh=mesh, window_size=static_window_size, is_causal=is_causal
        )
