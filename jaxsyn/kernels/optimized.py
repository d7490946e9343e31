"""The implementation that the CPU and GPU kernels share."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxsyn.kernels import blocked_attention, quantized_linear
from jaxsyn.kernels.interface import AttentionLayout, Kernels, WindowSize
from jaxsyn.kernels.quantization import QuantizedArray


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizedKernels(Kernels):
    """Kernels whose matrix products use the compute dtype in the forward and the backward pass."""

    def apply_linear(
        self, inputs: Float[Array, "... I"], weight: Float[Array, "O I"] | QuantizedArray
    ) -> Float[Array, "... O"]:
        if isinstance(weight, QuantizedArray):
            return quantized_linear.apply_quantized_linear(self, inputs, weight)
        return _apply_dense_linear(self, inputs, weight)

    def multiply_by_weight(self, inputs: Float[Array, "... I"], weight: Float[Array, "O I"]) -> Float[Array, "... O"]:
        """Computes the forward pass of `apply_linear` for a dense `weight` in the dtype of `inputs`."""
        return self.apply_einsum("...i,oi->...o", inputs, weight, self.get_activation_dtype(inputs.dtype))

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
        row_count, row_length, _, head_dim = queries.shape
        mask = layout.make_mask(window_size, is_causal=is_causal)
        # The query heads that share a key-value head become additional rows of one matrix product.
        grouped_queries = queries.reshape(row_count, row_length, keys.shape[2], -1, head_dim).swapaxes(1, 2)
        outputs = blocked_attention.apply_blocked_attention(
            self, is_causal, grouped_queries, self._transpose_heads(keys), self._transpose_heads(values), mask
        )
        return outputs.swapaxes(1, 2).reshape(queries.shape)

    def apply_softmax(self, scores: Float[Array, "... N"]) -> Float[Array, "... N"]:
        exponentials = jnp.exp(scores - self.compute_row_max(scores))
        return exponentials * jax.lax.reciprocal(exponentials.sum(axis=-1, keepdims=True))

    def apply_log_softmax(self, logits: Float[Array, "... N"]) -> Float[Array, "... N"]:
        shifted_logits = logits - self.compute_row_max(logits)
        return shifted_logits - jnp.log(jnp.exp(shifted_logits).sum(axis=-1, keepdims=True))

    def _transpose_heads(self, array: Float[Array, "B T K D"]) -> Float[Array, "B K T D"]:
        return array.swapaxes(1, 2)


# Autodiff would multiply a float32 output gradient without casting it, at half the throughput or less.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply_dense_linear(
    kernels: OptimizedKernels, inputs: Float[Array, "... I"], weight: Float[Array, "O I"]
) -> Float[Array, "... O"]:
    return kernels.multiply_by_weight(inputs, weight.astype(inputs.dtype))


def _apply_dense_linear_forward(
    kernels: OptimizedKernels, inputs: Array, weight: Array
) -> tuple[Array, tuple[Array, Array]]:
    return _apply_dense_linear.fun(kernels, inputs, weight), (inputs, weight)


def _apply_dense_linear_backward(
    kernels: OptimizedKernels, residuals: tuple[Array, Array], output_grad: Array
) -> tuple[Array, Array]:
    inputs, weight = residuals
    output_size, input_size = weight.shape
    output_grad = output_grad.astype(inputs.dtype)
    activation_dtype = kernels.get_activation_dtype(inputs.dtype)
    input_grad = kernels.apply_einsum("...o,oi->...i", output_grad, weight.astype(inputs.dtype), activation_dtype)
    # For a frozen weight, dead-code elimination removes `weight_grad`.
    weight_grad = kernels.compute_transposed_product(
        output_grad.reshape(-1, output_size), inputs.reshape(-1, input_size)
    )
    return input_grad.astype(inputs.dtype), weight_grad.astype(weight.dtype)


_apply_dense_linear.defvjp(_apply_dense_linear_forward, _apply_dense_linear_backward)
