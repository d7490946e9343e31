"""Unoptimized `jax.numpy` kernels with automatic differentiation: the reference for tests of the optimized kernels."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxsyn.kernels import quantization
from jaxsyn.kernels.interface import MASK_VALUE, AttentionLayout, Kernels, WindowSize
from jaxsyn.kernels.quantization import QuantizedArray


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReferenceKernels(Kernels):
    """Kernels that compute in float32 and materialize every intermediate result."""

    def get_activation_dtype(self, dtype: DTypeLike) -> jnp.dtype:
        return jnp.dtype(jnp.float32)

    def apply_linear(
        self, inputs: Float[Array, "... I"], weight: Float[Array, "O I"] | QuantizedArray
    ) -> Float[Array, "... O"]:
        if isinstance(weight, QuantizedArray):
            weight = quantization.dequantize_weight(weight, inputs.dtype)
        rounded_weight = weight.astype(inputs.dtype).astype(jnp.float32)
        return jnp.matmul(inputs.astype(jnp.float32), rounded_weight.T, precision="highest")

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
        group_size = queries.shape[2] // keys.shape[2]
        keys = jnp.repeat(keys.astype(jnp.float32), group_size, axis=2)
        values = jnp.repeat(values.astype(jnp.float32), group_size, axis=2)
        scores = jnp.einsum("bqhd,bthd->bhqt", queries.astype(jnp.float32), keys, precision="highest")
        mask = layout.make_mask(window_size, is_causal=is_causal)
        scores = jnp.where(mask[:, None], scores * queries.shape[-1] ** -0.5, MASK_VALUE)
        outputs = jnp.einsum("bhqt,bthd->bqhd", self.apply_softmax(scores), values, precision="highest")
        return outputs.astype(queries.dtype)

    def apply_softmax(self, scores: Float[Array, "... N"]) -> Float[Array, "... N"]:
        return jax.nn.softmax(scores)

    def apply_log_softmax(self, logits: Float[Array, "... N"]) -> Float[Array, "... N"]:
        return jax.nn.log_softmax(logits)
