"""ModernBERT in Flax. Dimension names are those of `models.encoder`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsyn.kernels.bidirectional_attention import apply_bidirectional_attention
from jaxsyn.models import layers
from jaxsyn.models.encoder import ACTIVATIONS, EncoderBatch, EncoderModel, EncoderModule
from jaxsyn.models.encoder_config import EMBEDDING_PATH
from jaxsyn.models.layers import RopeTables
from jaxsyn.models.modernbert.config import ModernBertConfig


class ModernBertLayer(EncoderModule):
    """A pre-norm transformer layer with global or sliding-window attention, and a gated MLP."""

    config: ModernBertConfig

    def __call__(
        self,
        hidden_states: Float[Array, "B T D"],
        lengths: Int[Array, " B"],
        rope_tables: RopeTables,
        *,
        is_first_layer: Bool[Array, ""],
        is_local: Bool[Array, ""],
    ) -> Float[Array, "B T D"]:
        """Returns the updated `hidden_states`. The first layer does not normalize the inputs of its attention."""
        config = self.config
        attention_inputs = hidden_states
        if config.num_hidden_layers > 1:
            normalized_states = self.apply_norm("attention_norm", hidden_states)
            attention_inputs = jnp.where(is_first_layer, hidden_states, normalized_states)
        heads = self.apply_linear("qkv_proj", attention_inputs).reshape(*hidden_states.shape[:2], -1, config.head_dim)
        queries, keys, values = jnp.split(heads, 3, axis=2)
        operands = (
            layers.apply_rope(queries, rope_tables).astype(self.dtype),
            layers.apply_rope(keys, rope_tables).astype(self.dtype),
            values.astype(self.dtype),
        )

        def apply_attention(window_size: int | None) -> Array:
            return apply_bidirectional_attention(
                self.kernels, operands, lengths, mesh=self.mesh, window_size=window_size
            )

        # The window size of a kernel is static, so layers that share a scan select their kernel with a conditional.
        outputs = jax.lax.cond(is_local, lambda: apply_attention(config.window_size), lambda: apply_attention(None))
        hidden_states += self.apply_linear("o_proj", outputs.reshape(hidden_states.shape))
        mlp_states = self.apply_linear("gate_up_proj", self.apply_norm("mlp_norm", hidden_states))
        gate_states, up_states = jnp.split(mlp_states.astype(jnp.float32), 2, axis=-1)
        return hidden_states + self.apply_linear("down_proj", ACTIVATIONS[config.hidden_act](gate_states) * up_states)


class ModernBertModel(EncoderModel):
    """ModernBERT with a sequence or token classification head."""

    config: ModernBertConfig

    def __call__(self, batch: EncoderBatch, constants: Any) -> Array:
        config = self.config
        lengths = jnp.asarray(batch.lengths)
        positions = jnp.arange(batch.token_ids.shape[1])[None]
        global_rope_tables = self._compute_rope_tables(positions, config.global_rope_theta)
        local_rope_tables = self._compute_rope_tables(positions, config.local_rope_theta)
        layer = self.create_layer(ModernBertLayer)
        stacked_params: dict[str, Any] = dict(self.get_variable("params", "layers"))
        norm_params = stacked_params.pop("attention_norm", {})  # starts at the second layer

        def apply_layer(hidden_states: Array, layer_index: Array, layer_params: Any, is_local: Array) -> Array:
            layer_norm_params = jax.tree.map(lambda stack: stack[jnp.maximum(layer_index - 1, 0)], norm_params)
            variables = {"params": layer_params | {"attention_norm": layer_norm_params}}
            rope_tables = jax.lax.cond(is_local, lambda: local_rope_tables, lambda: global_rope_tables)
            return layer.apply(
                variables, hidden_states, lengths, rope_tables, is_first_layer=layer_index == 0, is_local=is_local
            )

        hidden_states = self.apply_norm("embed_norm", self.look_up_embeddings(EMBEDDING_PATH, batch.token_ids))
        hidden_states = self.scan_layers(apply_layer, hidden_states, stacked_params, jnp.array(config.is_local_layer))
        hidden_states = self.apply_norm("norm", hidden_states)
        if config.head == "sequence" and config.classifier_pooling == "cls":
            hidden_states = hidden_states[:, 0]
        elif config.head == "sequence":
            token_mask = (positions < lengths[:, None])[..., None]
            hidden_states = hidden_states.mean(axis=1, dtype=jnp.float32, where=token_mask)
        hidden_states = ACTIVATIONS[config.head_act](self.apply_linear("head_proj", hidden_states))
        return self.apply_linear("classifier", self.apply_norm("head_norm", hidden_states))

    @nn.nowrap
    def _compute_rope_tables(self, positions: Int[Array, "1 T"], theta: float) -> RopeTables:
        head_dim = self.config.head_dim
        frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
        return layers.compute_rope_tables(positions, tuple(frequencies.tolist()))
