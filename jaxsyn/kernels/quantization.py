"""Conversion of frozen projection weights to and from fp8, int8 and int4."""

import math

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from jaxsyn.runtime.backend import INT4_GROUP_SIZE

_INT4_REFIT_COUNT = 3
_MAX_VALUES = {"fp8": 448, "int8": 127, "int4": 15}


@flax.struct.dataclass
class QuantizedArray:
    """A quantized weight of shape (O, I), or a stack of such weights.

    Attributes:
        values: (O, I) in fp8 or int8. For int4, (O, I / 2) bytes: column i in the low bits, and column
            i + group_size / 2 of the same group in the high bits.
        scales: (O, 1), or (O, group_count) for int4.
        offsets: For int4, the value of level 0 in each group; otherwise None.
        mode: "fp8", "int8" or "int4".
    """

    values: Shaped[Array, "... O N"]
    scales: Float[Array, "... O G"]
    offsets: Float[Array, "... O G"] | None
    mode: str = flax.struct.field(pytree_node=False)


def quantize_weight(weight: Float[Array, "O I"], mode: str) -> QuantizedArray:
    """Quantizes `weight`: fp8 and int8 with a scale per row, int4 with a scale and an offset per group."""
    if mode == "int4":
        return _quantize_int4(weight)
    values, scales = quantize_rows(weight, mode)
    return QuantizedArray(values, scales, None, mode)


def dequantize_weight(weight: QuantizedArray, dtype: DTypeLike) -> Float[Array, "O I"]:
    """Returns the values that `weight` represents, in `dtype`."""
    if weight.offsets is None:
        return (weight.values.astype(jnp.float32) * weight.scales).astype(dtype)
    packed_levels = weight.values.reshape(*weight.scales.shape, 1, -1)
    levels = (packed_levels >> jnp.array([[0], [4]], jnp.uint8)) & 15
    scales, offsets = (array.astype(jnp.float32)[..., None, None] for array in (weight.scales, weight.offsets))
    return (levels * scales + offsets).astype(dtype).reshape(len(packed_levels), -1)


def quantize_rows(array: Float[Array, "... N"], mode: str) -> tuple[Shaped[Array, "... N"], Float[Array, "... 1"]]:
    """Returns `array` in "fp8" or "int8", scaled to the full range along the last axis, and the float32 scales."""
    array = array.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(array).max(axis=-1, keepdims=True), 1e-30) / _MAX_VALUES[mode]
    scaled_array = array * jax.lax.reciprocal(scales)
    if mode == "fp8":
        return scaled_array.astype(jnp.float8_e4m3fn), scales
    return jnp.round(scaled_array).astype(jnp.int8), scales


def round_to_bfloat16(array: Array) -> Array:
    """Rounds `array` to bfloat16 precision without changing its dtype. XLA may remove an equivalent pair of casts."""
    return jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7)


def _quantize_int4(weight: Float[Array, "O I"]) -> QuantizedArray:
    row_count, column_count = weight.shape
    max_level = _MAX_VALUES["int4"]
    groups = weight.astype(jnp.float32).reshape(row_count, -1, math.gcd(column_count, INT4_GROUP_SIZE))

    def round_to_levels(scales: Array, offsets: Array) -> Array:
        return jnp.clip(jnp.round((groups - offsets) / scales), 0, max_level)

    def refit_groups(_: Array, scales_and_offsets: tuple[Array, Array]) -> tuple[Array, Array]:
        """Fits each group's scale and offset to its current levels by least squares."""
        levels = round_to_levels(*scales_and_offsets)
        mean_level = levels.mean(axis=-1, keepdims=True)
        variance = jnp.square(levels - mean_level).sum(axis=-1, keepdims=True)
        covariance = ((levels - mean_level) * groups).sum(axis=-1, keepdims=True)
        scales = jnp.where(variance > 0, covariance / variance, 1)
        return scales, groups.mean(axis=-1, keepdims=True) - scales * mean_level

    minima = groups.min(axis=-1, keepdims=True)
    maxima = groups.max(axis=-1, keepdims=True)
    initial_scales = jnp.where(maxima > minima, (maxima - minima) / max_level, 1)
    scales, offsets = jax.lax.fori_loop(0, _INT4_REFIT_COUNT, refit_groups, (initial_scales, minima))
    scales = round_to_bfloat16(scales)
    offsets = round_to_bfloat16(offsets)
    low_nibbles, high_nibbles = jnp.split(round_to_levels(scales, offsets).astype(jnp.uint8), 2, axis=-1)
    values = (low_nibbles | high_nibbles << 4).reshape(row_count, -1)
    return QuantizedArray(values, scales[..., 0].astype(jnp.bfloat16), offsets[..., 0].astype(jnp.bfloat16), "int4")
