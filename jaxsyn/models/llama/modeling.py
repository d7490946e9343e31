"""The Llama family in Flax, with scanned or unrolled layers. Dimension names are those of `kernels.interface`."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt32

from jaxsyn.config.constants import PROJECTIONS
from jaxsyn.kernels.interface import AttentionLayout, Kernels, is_saved_activation
from jaxsyn.models import layers
from jaxsyn.models.layers import Attention, PackedAttention, RMSNorm, RopeTables
from jaxsyn.models.llama.config import EMBEDDING_PATH, NO_WINDOW, OUTPUT_EMBEDDING_PATH, POSTFIX_PATH, LlamaConfig
from jaxsyn.models.llama.decoder_layer import LlamaDecoderLayer
from jaxsyn.runtime import sharding
from jaxsyn.runtime.partitioning import BATCH_AXES
from jaxsyn.runtime.sharding import Params

# The keys and the values that `Attention` returns for each layer: stacked arrays, or tuples if the layers are unrolled.
KeysValues = tuple[Any, Any]
_RematPolicy = Callable[..., bool] | None  # None saves only the inputs of each layer


class PackedInputs(Protocol):
    """Token ids of shape (B, T), and the fields of `AttentionLayout`."""

    @property
    def token_ids(self) -> Any: ...
    @property
    def positions(self) -> Any: ...
    @property
    def attention_end_indices(self) -> Any: ...
    @property
    def paths(self) -> Any: ...
    @property
    def path_indices(self) -> Any: ...


class LlamaModel(nn.Module):
    """A decoder-only transformer without its output projection. It applies a postfix or LoRA if the parameters exist.

    Attributes:
        config: The hyperparameters.
        dtype: The compute dtype, which is the dtype of the operands of matrix products.
        mesh: The device mesh.
        kernels: The implementations of the numerical operations.
        lora_scale: The factor of the LoRA update.
        lora_dropout: The dropout rate of the LoRA inputs.
        remat_token_threshold: The maximum tokens per device for which the outputs of matrix products are saved.
            With more tokens, the backward pass recomputes entire layers.
    """

    config: LlamaConfig
    dtype: Any
    mesh: Mesh
    kernels: Kernels
    lora_scale: float = 1.0
    lora_dropout: float = 0.0
    remat_token_threshold: float = math.inf

    @nn.compact
    def __call__(
        self, token_ids: Int[Array, "B T"], positions: Int[Array, "B T"], attention: Attention | list[Attention]
    ) -> tuple[Float[Array, "B T D"], KeysValues]:
        """Returns the final hidden states in `dtype`, and the keys and values of each layer. See `apply_model`."""
        config = self.config
        hidden_states = self._embed_tokens(token_ids)
        rope_tables = layers.compute_rope_tables(positions, config.rope_frequencies)
        tokens_per_device = token_ids.size / sharding.count_batch_shards(self.mesh)
        remat_policy = is_saved_activation if tokens_per_device <= self.remat_token_threshold else None

        has_unstacked_weights = isinstance(self.variables["params"]["layers"]["o_proj"]["weight"], tuple)
        # The window of the flash kernel is static, so layers with different windows cannot share a scan.
        has_mixed_static_windows = self.kernels.uses_flash_attention and len(set(config.sliding_windows)) > 1
        is_unrolled = has_unstacked_weights or has_mixed_static_windows or isinstance(attention, list)
        apply_layers = self._unroll_layers if is_unrolled else self._scan_layers
        hidden_states, keys_values = apply_layers(hidden_states, rope_tables, attention, remat_policy=remat_policy)
        hidden_states = RMSNorm(config.rms_norm_eps, self.dtype, self.kernels, name="norm")(hidden_states)
        return hidden_states.astype(self.dtype), keys_values

    @nn.nowrap
    def _embed_tokens(self, token_ids: Int[Array, "B T"]) -> Float[Array, "B T D"]:
        params = self.variables["params"]
        kernels = self.kernels
        vocab_size = self.config.vocab_size
        embeddings = jnp.take(kernels.to_storage(params[EMBEDDING_PATH]), token_ids, axis=0, mode="clip")
        embeddings = layers.upcast_weight(kernels, embeddings, self.dtype)
        if POSTFIX_PATH in params:
            postfix_embeddings = jnp.take(params[POSTFIX_PATH], token_ids - vocab_size, axis=0, mode="clip")
            embeddings = jnp.where((token_ids >= vocab_size)[..., None], postfix_embeddings, embeddings)
        embeddings = embeddings.astype(kernels.get_activation_dtype(self.dtype))
        return sharding.constrain_sharding(embeddings, self.mesh, BATCH_AXES)

    @nn.nowrap
    def _get_layer_attributes(self) -> tuple[LlamaConfig, Any, Mesh, Kernels, float, float]:
        return self.config, self.dtype, self.mesh, self.kernels, self.lora_scale, self.lora_dropout

    @nn.nowrap
    def _scan_layers(
        self, hidden_states: Array, rope_tables: RopeTables, attention: Any, *, remat_policy: _RematPolicy
    ) -> tuple[Array, KeysValues]:
        window_sizes = self.config.sliding_windows
        has_mixed_windows = len(set(window_sizes)) > 1
        window_argument = jnp.array(window_sizes) if has_mixed_windows else _to_optional_window_size(window_sizes[0])
        static_argnums = () if has_mixed_windows else (3,)  # the index of `window_size`, counting `self`
        scanned_layer_class = nn.scan(
            nn.remat(LlamaDecoderLayer, prevent_cse=False, policy=remat_policy, static_argnums=static_argnums),
            variable_axes={"params": 0},
            split_rngs={"dropout": True},
            in_axes=(0, 0 if has_mixed_windows else nn.broadcast, nn.broadcast, nn.broadcast),
            check_constancy_invariants=False,  # the check would trace the layer twice
        )
        scanned_layers = scanned_layer_class(*self._get_layer_attributes(), name="layers")
        layer_indices = jnp.arange(self.config.num_hidden_layers)
        return scanned_layers(hidden_states, layer_indices, window_argument, rope_tables, attention)

    @nn.nowrap
    def _unroll_layers(
        self, hidden_states: Array, rope_tables: RopeTables, attention: Any, *, remat_policy: _RematPolicy
    ) -> tuple[Array, KeysValues]:
        layer_count = self.config.num_hidden_layers
        layer = LlamaDecoderLayer(*self._get_layer_attributes(), parent=None)
        leaves, tree_structure = jax.tree.flatten(
            self.variables["params"]["layers"], lambda node: isinstance(node, tuple)
        )
        leaves = [leaf if isinstance(leaf, tuple) else _unstack_layers(leaf) for leaf in leaves]
        dropout_seeds = [None] * layer_count
        if self.has_rng("dropout"):
            stacked_seeds = jax.random.bits(self.make_rng("dropout"), (layer_count, len(PROJECTIONS), 2))
            dropout_seeds = _unstack_layers(stacked_seeds)
        layer_keys = []
        layer_values = []
        for layer_index, window_size in enumerate(self.config.sliding_windows):
            layer_params = jax.tree.unflatten(tree_structure, [leaf[layer_index] for leaf in leaves])
            layer_attention = attention[layer_index] if isinstance(attention, list) else attention
            hidden_states, (keys, values) = _apply_unrolled_layer(
                layer,
                layer_params,
                dropout_seeds[layer_index],
                layer_inputs=(hidden_states, layer_index, rope_tables, layer_attention),
                window_size=_to_optional_window_size(window_size),
                remat_policy=remat_policy,
            )
            layer_keys.append(keys)
            layer_values.append(values)
        return hidden_states, (tuple(layer_keys), tuple(layer_values))


def _to_optional_window_size(window_size: int) -> int | None:
    return window_size if window_size < NO_WINDOW else None


@functools.partial(jax.jit, static_argnames=("layer", "window_size", "remat_policy"))
def _apply_unrolled_layer(
    layer: LlamaDecoderLayer,
    params: Any,
    dropout_seeds: UInt32[Array, "projections 2"] | None,
    *,
    layer_inputs: tuple[Array, Any, RopeTables, Attention],
    window_size: int | None,
    remat_policy: _RematPolicy,
) -> Any:
    """Applies `layer` with rematerialization. All layers share one `jax.jit` trace and its derivative."""

    def apply_layer(params: Any, dropout_seeds: Array | None, layer_inputs: tuple) -> Any:
        hidden_states, layer_index, rope_tables, attention = layer_inputs
        variables = {"params": params, "dropout": {}}
        if dropout_seeds is not None:
            variables["dropout"] = {
                projection_name: {"seed": dropout_seeds[projection_index]}
                for projection_index, projection_name in enumerate(PROJECTIONS)
            }
        return layer.apply(variables, hidden_states, layer_index, window_size, rope_tables, attention)

    return jax.checkpoint(apply_layer, policy=remat_policy)(params, dropout_seeds, layer_inputs)


@jax.custom_vjp
def _unstack_layers(stacked_array: Array) -> Any:
    """Returns the slices of `stacked_array` along its first axis, using indices that XLA cannot constant-fold.

    XLA would fuse a constant index into its consumers, and then compile separate kernels for each layer.
    """
    layer_indices = jax.lax.optimization_barrier([jnp.uint32(layer_index) for layer_index in range(len(stacked_array))])
    return [jax.lax.dynamic_index_in_dim(stacked_array, layer_index, keepdims=False) for layer_index in layer_indices]


_unstack_layers.defvjp(
    lambda stacked_array: (_unstack_layers.fun(stacked_array), None),
    lambda _, layer_grads: (jnp.stack(layer_grads),),
)


def apply_model(
    model: LlamaModel,
    params: Params,
    token_ids: Int[Array, "B T"],
    positions: Int[Array, "B T"],
    *,
    attention: Any,
    dropout_key: Array | None = None,
) -> tuple[Float[Array, "B T D"], KeysValues]:
    """Runs the forward pass.

    Args:
        model: The model.
        params: The pretrained and the adapter parameters, by path.
        token_ids: The token ids. The id `vocab_size + i` selects row i of the postfix.
        positions: The position of each token in its sequence.
        attention: An `Attention` for all layers, or a list with an `Attention` for each layer.
        dropout_key: The PRNG key for LoRA dropout; None disables dropout.

    Returns:
        The final hidden states in `model.dtype`, and the keys and values that `attention` returned for each layer.
    """
    rngs = {"dropout": dropout_key} if dropout_key is not None and model.lora_dropout else {}
    outputs: Any = model.apply({"params": unflatten_dict(params, sep="/")}, token_ids, positions, attention, rngs=rngs)
    return outputs


def apply_model_to_batch(
    model: LlamaModel, params: Params, batch: PackedInputs, *, dropout_key: Array | None = None
) -> tuple[Float[Array, "B T D"], KeysValues]:
    """Runs `apply_model` with causal attention within the packed sequences of `batch`."""
    layout = AttentionLayout(batch.positions, batch.attention_end_indices, batch.paths, batch.path_indices)
    attention = PackedAttention(layout, model.kernels, model.mesh)
    return apply_model(model, params, batch.token_ids, batch.positions, attention=attention, dropout_key=dropout_key)


def get_output_embedding(params: Mapping[str, Any]) -> Float[Array, "V D"]:
    """Returns the matrix that maps hidden states to logits, which is the input embedding if the embeddings are tied."""
    return params.get(OUTPUT_EMBEDDING_PATH, params[EMBEDDING_PATH])


def convert_to_storage(model: LlamaModel, params: Params) -> Params:
    """Returns the unfused pretrained parameters `params`, with the stacked parameters in their storage dtype.

    The other parameters are never sliced in a loop, so a conversion would only add a copy.
    """
    parameter_specs = model.config.get_parameter_specs()
    return {
        parameter_path: model.kernels.to_storage(weight) if parameter_specs[parameter_path].is_stacked else weight
        for parameter_path, weight in params.items()
    }
