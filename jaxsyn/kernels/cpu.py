"""Kernels that avoid the slow code paths of XLA's CPU compiler."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxsyn.kernels.optimized import OptimizedKernels

_MAX_SWAPPED_PRODUCT_ROWS = 32  # float32 inputs with at most this many rows become the right operand of a product
_MAX_REDUCTION_WIDTH = 32  # `compute_row_max` splits a longer axis into at most this many slices


@dataclasses.dataclass(frozen=True, kw_only=True)
class CpuKernels(OptimizedKernels):
    """Kernels for a CPU. The attributes below work around the bfloat16 handling of XLA before JAX 0.12.

    Attributes:
        uses_uint16_storage: Whether stacked weights, saved activations and the KV cache hold bfloat16 values as uint16.
            XLA otherwise converts an entire buffer to float32 to slice or update it, in every loop iteration.
        copies_transposed_operands: Whether `compute_transposed_product` materializes its transposed operand. XLA
            otherwise computes that product in float32.
    """

    kv_page_size: int | None = 128  # a decode step reads only the pages that are in use
    is_padding_expensive: bool = True
    uses_uint16_storage: bool = True
    copies_transposed_operands: bool = True

    def get_activation_dtype(self, dtype: DTypeLike) -> jnp.dtype:
        return jnp.dtype(jnp.float32)  # conversions to bfloat16 cost more than the memory traffic that they save

    def get_storage_dtype(self, dtype: DTypeLike) -> jnp.dtype:
        is_bitcast = self.uses_uint16_storage and jnp.dtype(dtype) == jnp.bfloat16
        return jnp.dtype(jnp.uint16 if is_bitcast else dtype)

    def to_storage(self, array: Any) -> Any:
        return array.view(self.get_storage_dtype(array.dtype))

    def from_storage(self, array: Any) -> Any:
        return array.view(jnp.bfloat16) if array.dtype == jnp.uint16 else array

    def multiply_by_weight(self, inputs: Float[Array, "... I"], weight: Float[Array, "O I"]) -> Float[Array, "... O"]:
        input_size = inputs.shape[-1]
        if inputs.dtype != jnp.float32 or inputs.size > _MAX_SWAPPED_PRODUCT_ROWS * input_size:
            return super().multiply_by_weight(inputs, weight)
        # The matmul library repacks its right operand. Repacking `weight` costs more than a product of few rows.
        transposed_outputs = jax.lax.dot_general(weight, inputs.reshape(-1, input_size), (((1,), (1,)), ((), ())))
        return jax.lax.optimization_barrier(transposed_outputs).T.reshape(*inputs.shape[:-1], -1)

    def compute_logits(
        self, hidden_states: Float[Array, "... D"], output_embedding: Float[Array, "V D"]
    ) -> Float[Array, "... V"]:
        return self.multiply_by_weight(hidden_states, output_embedding.astype(hidden_states.dtype))

    def compute_transposed_product(
        self, lhs: Float[Array, "... T M"], rhs: Float[Array, "... T N"]
    ) -> Float[Array, "... M N"]:
        if not self.copies_transposed_operands:
            return super().compute_transposed_product(lhs, rhs)
        if lhs.shape[-1] > rhs.shape[-1]:  # copy the smaller operand
            return jax.lax.optimization_barrier(self.compute_transposed_product(rhs, lhs)).swapaxes(-1, -2)
        transposed_lhs = lhs.swapaxes(-1, -2)
        transposed_lhs = jax.lax.optimization_barrier(transposed_lhs.ravel()).reshape(transposed_lhs.shape)
        return self.apply_einsum("...mt,...tn->...mn", transposed_lhs, rhs)

    def compute_row_max(self, values: Float[Array, "... N"]) -> Float[Array, "... 1"]:
        axis_length = values.shape[-1]
        if axis_length <= _MAX_REDUCTION_WIDTH:
            return super().compute_row_max(values)
        # XLA vectorizes an elementwise maximum of slices, but not a reduction, which is nine times slower.
        slice_width = max(_MAX_REDUCTION_WIDTH, -(-axis_length // _MAX_REDUCTION_WIDTH))
        # The last two slices may overlap.
        start_indices = (
            min(start_index, axis_length - slice_width) for start_index in range(0, axis_length, slice_width)
        )
        slices = (values[..., start_index : start_index + slice_width] for start_index in start_indices)
        return self.compute_row_max(functools.reduce(jnp.maximum, slices))

    def map_heads(self, function: Callable[..., Array], *operands: Array | None) -> Array:
        # The scores of one head fit in the processor's cache, which halves the time of DeBERTa's attention.
        stacked_heads = jax.tree.map(lambda operand: jnp.moveaxis(operand, -2, 0), operands)
        outputs = jax.lax.map(lambda heads: function(*heads), stacked_heads)
        return jnp.moveaxis(outputs, 0, -2)

    def _transpose_heads(self, array: Float[Array, "B T K D"]) -> Float[Array, "B K T D"]:
        # Without the barrier, XLA fuses the transpose into the following product, which then runs in float32.
        row_count, row_length, num_key_value_heads, head_dim = array.shape
        flat_heads = array.swapaxes(1, 2).reshape(row_count, num_key_value_heads, -1)
        return jax.lax.optimization_barrier(flat_heads).reshape(row_count, num_key_value_heads, row_length, head_dim)
