"""Layers that model families share. Dimension names are those of `kernels.interface`.

The modules read their parameters from the "params" collection and have no initializers: weights are always loaded.
"""

from typing import Any, Protocol

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxsyn.kernels import quantization
from jaxsyn.kernels.interface import AttentionLayout, Kernels

# The cosines and sines of the rotary angles.
RopeTables = tuple[Float[Array, "B T 1 D/2"], Float[Array, "B T 1 D/2"]]


class Attention(Protocol):
    """A pytree that computes one layer's attention, within packed rows or over a KV cache."""

    def __call__(
        self,
        queries: Float[Array, "B T H D"],
        keys: Float[Array, "B T K D"],
        values: Float[Array, "B T K D"],
        layer_index: Any,
        window_size: Any,
        /,
    ) -> tuple[Float[Array, "B T H D"], tuple[Array, Array]]:
        """Returns the attention outputs, and the keys and values that the model returns for this layer."""


@flax.struct.dataclass
class PackedAttention:
    """The `Attention` within packed rows. It returns the layer's keys and values in their storage dtype."""

    layout: AttentionLayout
    kernels: Kernels = flax.struct.field(pytree_node=False)
    mesh: Mesh = flax.struct.field(pytree_node=False)
    is_causal: bool = flax.struct.field(pytree_node=False, default=True)

    def __call__(
        self, queries: Array, keys: Array, values: Array, layer_index: Any, window_size: Any
    ) -> tuple[Array, tuple[Array, Array]]:
        outputs = self.kernels.apply_attention(
            queries, keys, values, self.layout, mesh=self.mesh, window_size=window_size, is_causal=self.is_causal
        )
        return outputs, (self.kernels.to_storage(keys), self.kernels.to_storage(values))


class RMSNorm(nn.Module):
    """Root-mean-square normalization over the last axis, in float32. `dtype` is the precision of the weight."""

    epsilon: float
    dtype: Any
    kernels: Kernels

    def __call__(self, inputs: Float[Array, "... D"]) -> Float[Array, "... D"]:
        inputs = inputs.astype(jnp.float32)
        inverse_rms = jax.lax.rsqrt(jnp.mean(jnp.square(inputs), axis=-1, keepdims=True) + self.epsilon)
        return inputs * inverse_rms * upcast_weight(self.kernels, self.get_variable("params", "weight"), self.dtype)


class LoRALinear(nn.Module):
    """A linear layer with the parameter `weight`, and optionally `bias`, `lora_A` and `lora_B`.

    Dropout applies to the inputs of `lora_A` if the "dropout" collection has a `seed` or a "dropout" PRNG key exists.
    """

    kernels: Kernels
    lora_scale: float
    lora_dropout: float

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "... I"], fused_outputs: Float[Array, "... O"] | None = None
    ) -> Float[Array, "... O"]:
        """Returns the outputs in the activation dtype.

        Args:
            inputs: The inputs in the compute dtype.
            fused_outputs: This layer's slice of a fused product, which replaces the product with `weight`.
        """
        kernels = self.kernels
        params = jax.tree.map(kernels.from_storage, self.variables["params"])
        outputs = kernels.apply_linear(inputs, params["weight"]) if fused_outputs is None else fused_outputs
        if "bias" in params:
            outputs += upcast_weight(kernels, params["bias"], inputs.dtype).astype(outputs.dtype)
        if "lora_A" not in params:
            return outputs
        if self.has_variable("dropout", "seed"):  # unrolled layers receive seeds that were generated together
            inputs = kernels.apply_dropout(inputs, self.lora_dropout, self.get_variable("dropout", "seed"))
        elif self.has_rng("dropout"):
            inputs = kernels.apply_dropout(inputs, self.lora_dropout, jax.random.bits(self.make_rng("dropout"), (2,)))
        lora_hidden_states = kernels.apply_linear(inputs, params["lora_A"]) * self.lora_scale
        lora_hidden_states = kernels.save_activation(lora_hidden_states.astype(inputs.dtype))
        return outputs + kernels.apply_linear(lora_hidden_states, params["lora_B"])


def upcast_weight(kernels: Kernels, weight: Array, dtype: DTypeLike) -> Array:
    """Returns `weight`, which may be in its storage dtype, in float32 with at most the precision of `dtype`.

    The rounding gives a float32 trainable weight the same effect as its later copy in `dtype`.
    """
    if weight.dtype == jnp.float32 and jnp.dtype(dtype) == jnp.bfloat16:
        return quantization.round_to_bfloat16(weight)
    return kernels.from_storage(weight).astype(jnp.float32)


def compute_rope_tables(positions: Int[Array, "B T"], frequencies: tuple[float, ...]) -> RopeTables:
    """Returns the cosine and the sine of each product of a position and a frequency, in float32."""
    angles = positions[..., None, None] * jnp.array(frequencies, jnp.float32)
    return jnp.cos(angles), jnp.sin(angles)


def apply_rope(heads: Float[Array, "B T H D"], rope_tables: RopeTables) -> Float[Array, "B T H D"]:
    """Applies the rotary position embedding, which rotates each pair of features (i, i + D / 2)."""
    cos, sin = rope_tables
    first_half, second_half = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first_half * cos - second_half * sin, second_half * cos + first_half * sin], axis=-1)
