"""The hyperparameters and parameter specs of ModernBERT. This module does not import JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.models.encoder_config import EMBEDDING_PATH, EncoderConfig, HeadType, parse_activation, parse_shared_fields
from jaxsyn.models.parameter_spec import ParameterSpec, ParameterSpecs

_POOLING_TYPES = ("cls", "mean")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModernBertConfig(EncoderConfig):
    """The hyperparameters of a model whose `model_type` is "modernbert".

    Attributes:
        is_local_layer: Whether each layer has sliding-window attention rather than global attention.
        window_size: The exclusive upper bound on the distance between a query and a key in a local layer.
        global_rope_theta: The RoPE base of the global layers.
        local_rope_theta: The RoPE base of the local layers.
        classifier_pooling: The input of the sequence head: the first token ("cls") or the "mean" of all tokens.
        norm_bias: Whether the norms have a bias.
        attention_bias: Whether the attention projections have a bias.
        mlp_bias: Whether the MLP projections have a bias.
        classifier_bias: Whether the hidden layer of the head has a bias.
    """

    is_local_layer: tuple[bool, ...]
    window_size: int
    global_rope_theta: float
    local_rope_theta: float
    classifier_pooling: str
    norm_bias: bool
    attention_bias: bool
    mlp_bias: bool
    classifier_bias: bool

    @classmethod
    def from_hf_config(cls, hf_config: Mapping[str, Any], head: HeadType) -> "ModernBertConfig":
        fields = parse_shared_fields(hf_config)
        pooling_type = hf_config.get("classifier_pooling", "cls")
        if pooling_type not in _POOLING_TYPES:
            raise UserError(f"classifier_pooling {pooling_type!r} is not supported: use a model with 'cls' or 'mean'")
        global_rope_theta = _parse_rope_theta(hf_config, "full_attention", hf_config.get("global_rope_theta", 160_000))
        # In transformers 4, an explicit null selects the global base.
        legacy_local_theta = hf_config.get("local_rope_theta", 10_000) or global_rope_theta
        return cls(
            **fields,
            head=head,
            head_dim=fields["hidden_size"] // fields["num_attention_heads"],
            layer_norm_eps=hf_config.get("norm_eps", 1e-5),
            hidden_act=parse_activation(hf_config, "hidden_activation"),
            head_act=parse_activation(hf_config, "classifier_activation"),
            is_local_layer=_parse_local_layers(hf_config),
            window_size=hf_config.get("local_attention", 128) // 2 + 1,
            global_rope_theta=global_rope_theta,
            local_rope_theta=_parse_rope_theta(hf_config, "sliding_attention", legacy_local_theta),
            classifier_pooling=pooling_type,
            norm_bias=hf_config.get("norm_bias", False),
            attention_bias=hf_config.get("attention_bias", False),
            mlp_bias=hf_config.get("mlp_bias", False),
            classifier_bias=hf_config.get("classifier_bias", False),
        )

    def get_parameter_specs(self) -> ParameterSpecs:
        hidden_size = self.hidden_size
        layer_name = "model.layers.{layer_index}"
        modules = {
            "embed_norm": ("model.embeddings.norm", (hidden_size,), self.norm_bias),
            "layers/attention_norm": (f"{layer_name}.attn_norm", (hidden_size,), self.norm_bias),
            "layers/qkv_proj": (f"{layer_name}.attn.Wqkv", (3 * hidden_size, hidden_size), self.attention_bias),
            "layers/o_proj": (f"{layer_name}.attn.Wo", (hidden_size, hidden_size), self.attention_bias),
            "layers/mlp_norm": (f"{layer_name}.mlp_norm", (hidden_size,), self.norm_bias),
            "layers/gate_up_proj": (f"{layer_name}.mlp.Wi", (2 * self.intermediate_size, hidden_size), self.mlp_bias),
            "layers/down_proj": (f"{layer_name}.mlp.Wo", (hidden_size, self.intermediate_size), self.mlp_bias),
            "norm": ("model.final_norm", (hidden_size,), self.norm_bias),
            "head_proj": ("head.dense", (hidden_size, hidden_size), self.classifier_bias),
            "head_norm": ("head.norm", (hidden_size,), self.norm_bias),
            "classifier": ("classifier", (len(self.labels), hidden_size), True),
        }
        embedding_name = "model.embeddings.tok_embeddings.weight"
        specs = {EMBEDDING_PATH: ParameterSpec((self.vocab_size, hidden_size), (None, "hidden"), embedding_name)}
        for module_path, (hf_name, weight_shape, has_bias) in modules.items():
            # The first layer has no attention norm, because its input is the output of `embed_norm`.
            first_layer_index = 1 if module_path == "layers/attention_norm" else 0
            if first_layer_index < self.num_hidden_layers:
                specs |= self.make_module_specs(
                    module_path, hf_name, weight_shape, has_bias=has_bias, first_layer_index=first_layer_index
                )
        return specs


def _parse_local_layers(hf_config: Mapping[str, Any]) -> tuple[bool, ...]:
    if layer_types := hf_config.get("layer_types"):
        return tuple(layer_type == "sliding_attention" for layer_type in layer_types)
    global_period = hf_config.get("global_attn_every_n_layers", 3)
    return tuple(layer_index % global_period != 0 for layer_index in range(hf_config["num_hidden_layers"]))


def _parse_rope_theta(hf_config: Mapping[str, Any], layer_type: str, default_theta: float) -> float:
    rope_config = (hf_config.get("rope_parameters") or {}).get(layer_type) or {}
    rope_config = rope_config | (hf_config.get("rope_scaling") or {})
    rope_type = rope_config.get("rope_type") or rope_config.get("type") or "default"
    if rope_type != "default":
        raise UserError(f"rope_type {rope_type!r} is not supported: use a ModernBERT model without RoPE scaling")
    return float(rope_config.get("rope_theta", default_theta))
