"""The hyperparameters and parameter specs of DeBERTa-v2 and DeBERTa-v3. This module does not import JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsyn.models.encoder_config import EMBEDDING_PATH, EncoderConfig, HeadType, parse_activation, parse_shared_fields
from jaxsyn.models.parameter_spec import ParameterSpec, ParameterSpecs

_EMBEDDINGS_HF_NAME = "deberta.embeddings"
_ENCODER_HF_NAME = "deberta.encoder"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DebertaConfig(EncoderConfig):
    """The hyperparameters of a model whose `model_type` is "deberta-v2", which includes DeBERTa-v3.

    Attributes:
        embedding_size: The size of the input embeddings. They are projected if it differs from `hidden_size`.
        type_vocab_size: The number of token types; 0 if the model ignores token types.
        position_biased_input: Whether absolute position embeddings are added to the input.
        position_terms: The relative position terms of an attention score: "c2p" (content to position), "p2c", or both.
        attention_scale: The factor of the sum of all terms of an attention score.
        share_att_key: Whether relative positions use the query and key projections of the content.
        position_buckets: The number of logarithmic distance buckets per direction; 0 for exact distances.
        max_relative_positions: The distance at which the relative position embeddings saturate.
        has_relative_norm: Whether the relative position embeddings are normalized.
        conv_kernel_size: The width of the convolution that is parallel to the first layer; 0 for no convolution.
        conv_groups: The number of feature groups of the convolution.
        conv_act: The activation of the convolution.
    """

    embedding_size: int
    type_vocab_size: int
    position_biased_input: bool
    position_terms: tuple[str, ...]
    attention_scale: float
    share_att_key: bool
    position_buckets: int
    max_relative_positions: int
    has_relative_norm: bool
    conv_kernel_size: int
    conv_groups: int
    conv_act: str

    @classmethod
    def from_hf_config(cls, hf_config: Mapping[str, Any], head: HeadType) -> "DebertaConfig":
        fields = parse_shared_fields(hf_config)
        head_dim = hf_config.get("attention_head_size", fields["hidden_size"] // fields["num_attention_heads"])
        position_terms = tuple(term for term in ("c2p", "p2c") if term in _parse_options(hf_config, "pos_att_type"))
        max_relative_positions = max(hf_config.get("max_relative_positions", 0), 0)
        return cls(
            **fields,
            head=head,
            head_dim=head_dim,
            layer_norm_eps=hf_config.get("layer_norm_eps", 1e-7),
            hidden_act=parse_activation(hf_config, "hidden_act"),
            head_act=parse_activation(hf_config, "pooler_hidden_act"),
            embedding_size=hf_config.get("embedding_size", fields["hidden_size"]),
            type_vocab_size=hf_config.get("type_vocab_size", 0),
            position_biased_input=hf_config.get("position_biased_input", True),
            position_terms=position_terms if hf_config.get("relative_attention") else (),
            # transformers counts the terms of `pos_att_type` even if `relative_attention` is false.
            attention_scale=(head_dim * (1 + len(position_terms))) ** -0.5,
            share_att_key=hf_config.get("share_att_key", False),
            position_buckets=max(hf_config.get("position_buckets", 0), 0),
            max_relative_positions=max_relative_positions or fields["max_position_embeddings"],
            has_relative_norm="layer_norm" in _parse_options(hf_config, "norm_rel_ebd"),
            conv_kernel_size=max(hf_config.get("conv_kernel_size", 0), 0),
            conv_groups=hf_config.get("conv_groups", 1),
            conv_act=parse_activation(hf_config, "conv_act", "tanh"),
        )

    @property
    def relative_embedding_count(self) -> int:
        """The number of rows of the relative position embedding."""
        return 2 * (self.position_buckets or self.max_relative_positions)

    def get_position_projection_name(self, position_term: str) -> str:
        """Returns the name of the layer's module that projects the relative position embeddings for `position_term`."""
        content_name = "k_proj" if position_term == "c2p" else "q_proj"
        return content_name if self.share_att_key else f"position_{content_name}"

    def compute_relative_indices(self, distances: np.ndarray) -> np.ndarray:
        """Returns the row of the relative position embedding for each distance, query position minus key position."""
        buckets = distances
        if exact_count := self.position_buckets // 2:
            # float32, as in transformers: the precision determines the bucket of a distance at a boundary.
            log_distances = np.log(np.maximum(np.abs(distances), exact_count) / exact_count, dtype=np.float32)
            log_range = np.log((self.max_relative_positions - 1) / exact_count, dtype=np.float32)
            log_buckets = np.ceil(log_distances / log_range * (exact_count - 1)).astype(int) + exact_count
            buckets = np.where(np.abs(distances) <= exact_count, distances, np.sign(distances) * log_buckets)
        return np.clip(buckets + self.relative_embedding_count // 2, 0, self.relative_embedding_count - 1)

    def get_parameter_specs(self) -> ParameterSpecs:
        hidden_size = self.hidden_size
        specs = self._get_embedding_specs() | self._get_layer_specs()
        if self.position_terms:
            specs["embed_distances"] = ParameterSpec(
                (self.relative_embedding_count, hidden_size), (None, None), f"{_ENCODER_HF_NAME}.rel_embeddings.weight"
            )
            if self.has_relative_norm:
                specs |= self.make_module_specs("distance_norm", f"{_ENCODER_HF_NAME}.LayerNorm", (hidden_size,))
        if self.conv_kernel_size:
            kernel_shape = (hidden_size, hidden_size // self.conv_groups, self.conv_kernel_size)
            specs |= self.make_module_specs("conv", f"{_ENCODER_HF_NAME}.conv.conv", kernel_shape)
            specs |= self.make_module_specs("conv_norm", f"{_ENCODER_HF_NAME}.conv.LayerNorm", (hidden_size,))
        if self.head == "sequence":
            specs |= self.make_module_specs("head_proj", "pooler.dense", (hidden_size, hidden_size))
        return specs | self.make_module_specs("classifier", "classifier", (len(self.labels), hidden_size))

    def _get_embedding_specs(self) -> ParameterSpecs:
        embeddings = [
            (EMBEDDING_PATH, "word_embeddings", self.vocab_size),
            (
                "embed_positions",
                "position_embeddings",
                self.max_position_embeddings if self.position_biased_input else 0,
            ),
            ("embed_token_types", "token_type_embeddings", self.type_vocab_size),
        ]
        specs = {
            path: ParameterSpec(
                (row_count, self.embedding_size), (None, "hidden"), f"{_EMBEDDINGS_HF_NAME}.{hf_name}.weight"
            )
            for path, hf_name, row_count in embeddings
            if row_count > 0
        }
        if self.embedding_size != self.hidden_size:
            shape = (self.hidden_size, self.embedding_size)
            specs |= self.make_module_specs("embed_proj", f"{_EMBEDDINGS_HF_NAME}.embed_proj", shape, has_bias=False)
        return specs | self.make_module_specs("embed_norm", f"{_EMBEDDINGS_HF_NAME}.LayerNorm", (self.hidden_size,))

    def _get_layer_specs(self) -> ParameterSpecs:
        hidden_size = self.hidden_size
        projection_shape = (self.num_attention_heads * self.head_dim, hidden_size)
        modules = {
            "q_proj": ("attention.self.query_proj", projection_shape),
            "k_proj": ("attention.self.key_proj", projection_shape),
            "v_proj": ("attention.self.value_proj", projection_shape),
            "o_proj": ("attention.output.dense", projection_shape[::-1]),
            "attention_norm": ("attention.output.LayerNorm", (hidden_size,)),
            "up_proj": ("intermediate.dense", (self.intermediate_size, hidden_size)),
            "down_proj": ("output.dense", (hidden_size, self.intermediate_size)),
            "mlp_norm": ("output.LayerNorm", (hidden_size,)),
        }
        if not self.share_att_key and "c2p" in self.position_terms:
            modules["position_k_proj"] = ("attention.self.pos_key_proj", projection_shape)
        if not self.share_att_key and "p2c" in self.position_terms:
            modules["position_q_proj"] = ("attention.self.pos_query_proj", projection_shape)
        specs: ParameterSpecs = {}
        for module_name, (hf_name, weight_shape) in modules.items():
            layer_hf_name = f"{_ENCODER_HF_NAME}.layer.{{layer_index}}.{hf_name}"
            specs |= self.make_module_specs(f"layers/{module_name}", layer_hf_name, weight_shape)
        return specs


def _parse_options(hf_config: Mapping[str, Any], key: str) -> list[str]:
    """Returns the list under `key`, which config.json may also store as a string with the separator "|"."""
    options = hf_config.get(key) or []
    return [option.strip() for option in options.lower().split("|")] if isinstance(options, str) else options
