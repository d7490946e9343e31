"""DeBERTa-v2 and DeBERTa-v3 in Flax. Dimension names are those of `models.encoder`, with R relative positions."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsyn.kernels.disentangled_attention import apply_disentangled_attention
from jaxsyn.models.deberta.config import DebertaConfig
from jaxsyn.models.encoder import ACTIVATIONS, EncoderBatch, EncoderModel, EncoderModule
from jaxsyn.models.encoder_config import EMBEDDING_PATH
from jaxsyn.models.layers import upcast_weight

# The projected relative position embeddings for each of `DebertaConfig.position_terms`.
PositionProjections = dict[str, Float[Array, "*layers R H D"]]


class DebertaLayer(EncoderModule):
    """A post-norm transformer layer with disentangled attention."""

    config: DebertaConfig

    def __call__(
        self,
        hidden_states: Float[Array, "B T D"],
        token_mask: Bool[Array, "B T"],
        position_projections: PositionProjections,
        *,
        is_first_token_only: bool = False,
    ) -> Float[Array, "B Q D"]:
        """Returns the outputs of all tokens (Q = T), or of the first token (Q = 1) if `is_first_token_only`."""
        config = self.config
        row_length = hidden_states.shape[1]
        relative_indices = config.compute_relative_indices(np.arange(-row_length, row_length + 1))
        distance_tables = {term: projection[relative_indices] for term, projection in position_projections.items()}
        query_states = hidden_states[:, :1] if is_first_token_only else hidden_states
        attention_outputs = apply_disentangled_attention(
            self.kernels,
            self._project_heads("q_proj", query_states),
            self._project_heads("k_proj", hidden_states),
            self._project_heads("v_proj", hidden_states),
            key_mask=token_mask,
            position_keys=distance_tables.get("c2p"),
            position_queries=distance_tables.get("p2c"),
            scale=config.attention_scale,
        )
        attention_outputs = self.apply_linear("o_proj", attention_outputs.reshape(*query_states.shape[:2], -1))
        hidden_states = self.apply_norm("attention_norm", query_states + attention_outputs)
        mlp_states = ACTIVATIONS[config.hidden_act](self.apply_linear("up_proj", hidden_states).astype(jnp.float32))
        return self.apply_norm("mlp_norm", hidden_states + self.apply_linear("down_proj", mlp_states))

    def project_positions(self, relative_embeddings: Float[Array, "R D"]) -> PositionProjections:
        """Returns this layer's position keys ("c2p") and position queries ("p2c")."""
        return {
            term: self._project_heads(self.config.get_position_projection_name(term), relative_embeddings)
            for term in self.config.position_terms
        }

    @nn.nowrap
    def _project_heads(self, module_name: str, inputs: Float[Array, "... I"]) -> Float[Array, "... H D"]:
        outputs = self.apply_linear(module_name, inputs).astype(self.dtype)
        return outputs.reshape(*inputs.shape[:-1], self.config.num_attention_heads, self.config.head_dim)


class DebertaModel(EncoderModel):
    """DeBERTa with a sequence or token classification head."""

    config: DebertaConfig

    def compute_constants(self) -> PositionProjections:
        """Returns the position projections of all layers, which cost as much as 85 tokens in DeBERTa-v3."""
        if not self.config.position_terms:
            return {}
        relative_embeddings: Array = self.get_variable("params", "embed_distances")
        if self.config.has_relative_norm:
            relative_embeddings = self.apply_norm("distance_norm", relative_embeddings)
        layer = self.create_layer(DebertaLayer)
        return jax.lax.map(
            lambda layer_params: layer.apply({"params": layer_params}, relative_embeddings, method="project_positions"),
            self.get_variable("params", "layers"),
        )

    def __call__(self, batch: EncoderBatch, constants: PositionProjections) -> Array:
        config = self.config
        token_mask = jnp.arange(batch.token_ids.shape[1]) < batch.lengths[:, None]
        embeddings = self._embed_tokens(batch)
        conv_outputs = self._apply_convolution(embeddings, token_mask) if config.conv_kernel_size else None
        layer = self.create_layer(DebertaLayer)

        def apply_layer(hidden_states: Array, layer_index: Array, layer_params: Any, projections: Any) -> Array:
            layer_arguments = ({"params": layer_params}, hidden_states, token_mask, projections)

            def update_all_tokens() -> Array:
                return layer.apply(*layer_arguments)

            def update_first_token() -> Array:
                return hidden_states.at[:, :1].set(layer.apply(*layer_arguments, is_first_token_only=True))

            if config.head == "sequence":  # the head reads only the first token
                outputs = jax.lax.cond(
                    layer_index == config.num_hidden_layers - 1, update_first_token, update_all_tokens
                )
            else:
                outputs = update_all_tokens()
            if conv_outputs is None:
                return outputs
            return jnp.where(layer_index == 0, self.apply_norm("conv_norm", outputs + conv_outputs), outputs)

        hidden_states = self.scan_layers(apply_layer, embeddings, self.get_variable("params", "layers"), constants)
        if config.head == "sequence":
            hidden_states = ACTIVATIONS[config.head_act](self.apply_linear("head_proj", hidden_states[:, 0]))
        return self.apply_linear("classifier", hidden_states)

    @nn.nowrap
    def _embed_tokens(self, batch: EncoderBatch) -> Float[Array, "B T D"]:
        config = self.config
        embeddings = self.look_up_embeddings(EMBEDDING_PATH, batch.token_ids)
        if config.position_biased_input:
            embeddings += self.look_up_embeddings("embed_positions", jnp.arange(batch.token_ids.shape[1]))
        if config.type_vocab_size > 0:
            embeddings += self.look_up_embeddings("embed_token_types", batch.token_type_ids)
        if config.embedding_size != config.hidden_size:
            embeddings = self.apply_linear("embed_proj", embeddings)
        return self.apply_norm("embed_norm", embeddings)

    @nn.nowrap
    def _apply_convolution(
        self, embeddings: Float[Array, "B T D"], token_mask: Bool[Array, "B T"]
    ) -> Float[Array, "B T D"]:
        params: Any = self.get_variable("params", "conv")
        outputs = jax.lax.conv_general_dilated(
            jnp.where(token_mask[..., None], embeddings, 0).astype(jnp.float32),
            upcast_weight(self.kernels, params["weight"], self.dtype),
            window_strides=(1,),
            padding="SAME",
            dimension_numbers=("NWC", "OIW", "NWC"),
            feature_group_count=self.config.conv_groups,
            precision="highest",
        )
        return ACTIVATIONS[self.config.conv_act](outputs + upcast_weight(self.kernels, params["bias"], self.dtype))
