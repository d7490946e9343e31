"""The matrix product with a quantized weight, and its gradient with respect to the inputs."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsyn.kernels import quantization
from jaxsyn.kernels.interface import Kernels
from jaxsyn.kernels.quantization import QuantizedArray

_FORWARD_SUBSCRIPTS = "...i,oi->...o"
_BACKWARD_SUBSCRIPTS = "...o,oi->...i"


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply_quantized_linear(
    kernels: Kernels, inputs: Float[Array, "... I"], weight: QuantizedArray
) -> Float[Array, "... O"]:
    """Returns `inputs @ weight.T` in the activation dtype. Only `inputs` has a gradient.

    fp8 also quantizes the inputs per token, and multiplies in 8 bits. The integer modes dequantize the weight.
    """
    if weight.mode != "fp8":
        return _apply_dequantized_linear(kernels, inputs, weight, subscripts=_FORWARD_SUBSCRIPTS)
    input_values, input_scales = quantization.quantize_rows(inputs, "fp8")
    activation_dtype = kernels.get_activation_dtype(inputs.dtype)
    product = kernels.apply_einsum(_FORWARD_SUBSCRIPTS, input_values, weight.values, activation_dtype)
    # The unscaled product is the saved activation, so that XLA fuses the scaling into its consumers.
    outputs = kernels.tag_activation(product) * kernels.tag_activation(input_scales) * weight.scales[:, 0]
    return outputs.astype(activation_dtype)


def _apply_linear_forward(
    kernels: Kernels, inputs: Array, weight: QuantizedArray
) -> tuple[Array, tuple[QuantizedArray, Array]]:
    dtype_placeholder = jnp.zeros((), inputs.dtype)  # residuals must be arrays
    return apply_quantized_linear.fun(kernels, inputs, weight), (weight, dtype_placeholder)


def _apply_linear_backward(
    kernels: Kernels, residuals: tuple[QuantizedArray, Array], output_grad: Array
) -> tuple[Array, None]:
    weight, dtype_placeholder = residuals
    dtype = dtype_placeholder.dtype
    if weight.mode != "fp8":
        input_grad = _apply_dequantized_linear(
            kernels, output_grad.astype(dtype), weight, subscripts=_BACKWARD_SUBSCRIPTS
        )
        return input_grad.astype(dtype), None
    grad_values, grad_scales = quantization.quantize_rows(output_grad * weight.scales[:, 0], "fp8")
    activation_dtype = kernels.get_activation_dtype(dtype)
    product = kernels.apply_einsum(_BACKWARD_SUBSCRIPTS, grad_values, weight.values, activation_dtype)
    return (product * grad_scales).astype(dtype), None


apply_quantized_linear.defvjp(_apply_linear_forward, _apply_linear_backward)


def _apply_dequantized_linear(kernels: Kernels, inputs: Array, weight: QuantizedArray, *, subscripts: str) -> Array:
    # Without the dependency on `inputs`, XLA may hoist the dequantization of all layers, even out of a decode loop.
    inputs, weight = jax.lax.optimization_barrier((inputs, weight))
    dense_weight = quantization.dequantize_weight(weight, inputs.dtype)
    return kernels.apply_einsum(subscripts, inputs, dense_weight, kernels.get_activation_dtype(inputs.dtype))
