"""The inputs, base classes and layers that the encoder families share.

Dimension names are those of `kernels.interface`, with C classes. As in `models.layers`, there are no initializers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxsyn.kernels.interface import Kernels
from jaxsyn.models.layers import LoRALinear, upcast_weight
from jaxsyn.runtime.sharding import Params

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # `jax.nn.gelu` uses erfc, which is slower on a CPU.
    "gelu": lambda inputs: 0.5 * inputs * (1 + jax.lax.erf(inputs * 0.5**0.5)),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


class EncoderBatch(NamedTuple):
    """One right-padded sequence per row.

    Attributes:
        token_ids: The token ids. The ids of padding do not affect the logits.
        token_type_ids: The token types, which only a model with token type embeddings reads.
        lengths: The number of tokens of each row, at least 1.
    """

    token_ids: Int[Array | np.ndarray, "B T"]
    token_type_ids: Int[Array | np.ndarray, "B T"]
    lengths: Int[Array | np.ndarray, " B"]


def make_encoder_batch(
    token_id_lists: Sequence[Sequence[int]],
    shape: tuple[int, int],
    token_type_lists: Sequence[Sequence[int]] | None = None,
) -> EncoderBatch:
    """Pads the sequences to `shape` = (row_count, row_length). An unused row has one token with the id 0."""
    batch = EncoderBatch(np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.ones(shape[0], np.int32))
    for row_index, token_ids in enumerate(token_id_lists):
        batch.token_ids[row_index, : len(token_ids)] = token_ids
        batch.lengths[row_index] = len(token_ids)
        if token_type_lists is not None:
            batch.token_type_ids[row_index, : len(token_ids)] = token_type_lists[row_index]
    return batch


class EncoderModule(nn.Module):
    """The base class of an encoder and of its layers. A linear layer applies LoRA if it has `lora_A` and `lora_B`.

    Attributes:
        config: The `EncoderConfig` of the family.
        dtype: The compute dtype, which is the dtype of the operands of matrix products.
        mesh: The device mesh.
        kernels: The implementations of the numerical operations.
        frozen_layer_count: The number of first layers that, like the embeddings before them, receive no gradient.
    """

    config: Any
    dtype: Any
    mesh: Mesh
    kernels: Kernels
    frozen_layer_count: int = 0

    @nn.nowrap
    def apply_linear(self, module_name: str, inputs: Float[Array, "... I"]) -> Float[Array, "... O"]:
        """Applies the linear layer `module_name`, and returns its outputs in the activation dtype."""
        linear = LoRALinear(self.kernels, lora_scale=1.0, lora_dropout=0.0, parent=None)
        outputs: Any = linear.apply({"params": self.get_variable("params", module_name)}, inputs.astype(self.dtype))
        return outputs

    @nn.nowrap
    def apply_norm(self, module_name: str, inputs: Float[Array, "... D"]) -> Float[Array, "... D"]:
        """Applies the layer normalization `module_name` in float32, and returns the activation dtype."""
        params: Params = self.get_variable("params", module_name)
        inputs = inputs.astype(jnp.float32)
        centered_inputs = inputs - inputs.mean(axis=-1, keepdims=True)
        variance = jnp.square(centered_inputs).mean(axis=-1, keepdims=True)
        outputs = centered_inputs * jax.lax.rsqrt(variance + self.config.layer_norm_eps)
        outputs *= upcast_weight(self.kernels, params["weight"], self.dtype)
        if "bias" in params:
            outputs += upcast_weight(self.kernels, params["bias"], self.dtype)
        return outputs.astype(self.kernels.get_activation_dtype(self.dtype))

    @nn.nowrap
    def look_up_embeddings(self, embedding_name: str, indices: Any) -> Float[Array, "... D"]:
        """Returns the rows `indices` of the embedding `embedding_name`, in float32."""
        embedding = self.kernels.to_storage(self.get_variable("params", embedding_name))
        return upcast_weight(self.kernels, jnp.take(embedding, indices, axis=0, mode="clip"), self.dtype)


class EncoderModel(EncoderModule):
    """An encoder with a classification head. `apply_encoder` runs it."""

    def __call__(self, batch: EncoderBatch, constants: Any) -> Array:
        """Returns the logits of `batch`. `constants` is the result of `compute_constants`."""
        raise NotImplementedError

    def compute_constants(self) -> Any:
        """Returns the intermediate results that depend only on the parameters."""
        return {}

    @nn.nowrap
    def create_layer(self, layer_class: type[EncoderModule]) -> Any:
        """Returns an unbound `layer_class` with the attributes of this model."""
        return layer_class(self.config, self.dtype, self.mesh, self.kernels, parent=None)

    @nn.nowrap
    def scan_layers(self, apply_layer: Callable[..., Array], hidden_states: Array, *stacked_inputs: Any) -> Array:
        """Calls `apply_layer(hidden_states, layer_index, *layer_inputs)` for each layer.

        If all layers are differentiated, their activations are rematerialized.
        """

        def scan_body(hidden_states: Array, layer_inputs: tuple) -> tuple[Array, None]:
            return apply_layer(hidden_states, *layer_inputs), None

        layer_indices = jnp.arange(self.config.num_hidden_layers)
        scan_inputs = (layer_indices, *stacked_inputs)
        if not self.frozen_layer_count:
            return jax.lax.scan(jax.checkpoint(scan_body, prevent_cse=False), hidden_states, scan_inputs)[0]
        frozen_inputs = jax.tree.map(lambda stack: stack[: self.frozen_layer_count], scan_inputs)
        hidden_states = jax.lax.scan(scan_body, *jax.lax.stop_gradient((hidden_states, frozen_inputs)))[0]
        trained_inputs = jax.tree.map(lambda stack: stack[self.frozen_layer_count :], scan_inputs)
        return jax.lax.scan(scan_body, hidden_states, trained_inputs, unroll=True)[0]


def compute_encoder_constants(model: EncoderModel, params: Params) -> Any:
    """Returns the `constants` of `apply_encoder`, which are valid until `params` changes."""
    return model.apply({"params": unflatten_dict(params, sep="/")}, method="compute_constants")


def apply_encoder(
    model: EncoderModel, params: Params, batch: EncoderBatch, constants: Any = None
) -> Float[Array, "B C"] | Float[Array, "B T C"]:
    """Runs the forward pass, without dropout. It is differentiable with respect to `params`.

    Args:
        model: The model.
        params: The parameters by path. A linear layer such as "layers/o_proj" may also have the parameters `lora_A`
            of shape (layer_count, rank, I) and `lora_B` of shape (layer_count, O, rank).
        batch: The token ids.
        constants: The result of `compute_encoder_constants`, or None to compute it, as a gradient requires.

    Returns:
        The float32 logits of each row or of each token, depending on `model.config.head`. The logits of a padding token
        are finite but unspecified.
    """
    if constants is None:
        constants = compute_encoder_constants(model, params)
    logits: Any = model.apply({"params": unflatten_dict(params, sep="/")}, batch, constants)
    return logits.astype(jnp.float32)
