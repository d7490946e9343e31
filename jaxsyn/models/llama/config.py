"""The hyperparameters and parameter specs of Llama, Mistral and Qwen models. This module does not import JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsyn.config.constants import ATTENTION_PROJECTIONS, MLP_PROJECTIONS, PROJECTIONS
from jaxsyn.errors import UserError
from jaxsyn.models.parameter_spec import ParameterSpec, ParameterSpecs
from jaxsyn.runtime.partitioning import LAYER_AXIS

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
FUSED_PROJECTIONS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
ROW_PARALLEL_PROJECTIONS = ("o_proj", "down_proj")  # tensor parallelism shards their inputs, not their outputs
NO_WINDOW = 2**30  # the sliding-window size of a layer with full attention
EMBEDDING_PATH = "embed_tokens"
OUTPUT_EMBEDDING_PATH = "lm_head"
POSTFIX_PATH = "postfix"
EMBEDDING_HF_NAME = "model.embed_tokens.weight"
OUTPUT_EMBEDDING_HF_NAME = "lm_head.weight"
_LAYER_NORMS = ("input_layernorm", "post_attention_layernorm")
_QK_NORMS = ("q_norm", "k_norm")


@dataclasses.dataclass(frozen=True)
class LlamaConfig:
    """The hyperparameters of a model in the Llama family.

    Attributes:
        vocab_size: The number of rows of the embeddings.
        hidden_size: The size of the residual stream.
        intermediate_size: The size of the MLP's hidden layer.
        num_hidden_layers: The number of decoder layers.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of key-value heads.
        head_dim: The size of an attention head.
        rms_norm_eps: The epsilon of RMSNorm.
        max_position_embeddings: The maximum number of positions.
        rope_frequencies: The `head_dim / 2` rotary frequencies after scaling, in radians per position.
        sliding_windows: The window size of each layer, or `NO_WINDOW`.
        tie_word_embeddings: Whether the output embedding is the input embedding.
        modules_with_bias: The projections that have a bias.
        has_qk_norm: Whether queries and keys are normalized per head.
        is_checkpoint_bfloat16: Whether config.json declares bfloat16 weights.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    max_position_embeddings: int
    rope_frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    sliding_windows: tuple[int, ...] = dataclasses.field(repr=False)
    tie_word_embeddings: bool = False
    modules_with_bias: tuple[str, ...] = ()
    has_qk_norm: bool = False
    is_checkpoint_bfloat16: bool = False

    @classmethod
    def from_hf_config(cls, hf_config: Mapping[str, Any]) -> "LlamaConfig":
        """Parses the contents of a Hugging Face config.json.

        Raises:
            UserError: If a required key is missing, or if an option that affects the logits is not supported.
        """
        _validate_hf_config(hf_config)
        is_qwen3 = hf_config["model_type"] == "qwen3"
        try:
            hidden_size = hf_config["hidden_size"]
            num_attention_heads = hf_config["num_attention_heads"]
            head_dim = hf_config.get("head_dim") or (128 if is_qwen3 else hidden_size // num_attention_heads)
            return cls(
                vocab_size=hf_config["vocab_size"],
                hidden_size=hidden_size,
                intermediate_size=hf_config["intermediate_size"],
                num_hidden_layers=hf_config["num_hidden_layers"],
                num_attention_heads=num_attention_heads,
                num_key_value_heads=hf_config.get("num_key_value_heads") or num_attention_heads,
                head_dim=head_dim,
                rms_norm_eps=hf_config.get("rms_norm_eps", 1e-6),
                max_position_embeddings=hf_config.get("max_position_embeddings", 2048),
                rope_frequencies=_compute_rope_frequencies(hf_config, head_dim),
                sliding_windows=_parse_sliding_windows(hf_config),
                tie_word_embeddings=hf_config.get("tie_word_embeddings", False),
                modules_with_bias=_parse_biased_projections(hf_config),
                has_qk_norm=is_qwen3,
                is_checkpoint_bfloat16=(hf_config.get("dtype") or hf_config.get("torch_dtype")) == "bfloat16",
            )
        except KeyError as error:
            raise UserError(f"the model's config.json lacks the required key {error}") from None

    @property
    def parameter_count(self) -> int:
        """The total number of pretrained parameter values."""
        return sum(spec.size for spec in self.get_parameter_specs().values())

    def supports_tensor_parallelism(self, shard_count: int) -> bool:
        """Returns whether `shard_count` divides both `num_key_value_heads` and `intermediate_size`."""
        return self.num_key_value_heads % shard_count == 0 and self.intermediate_size % shard_count == 0

    def get_projection_shape(self, projection_name: str) -> tuple[int, int]:
        """Returns the (output_size, input_size) of one layer's weight of `projection_name`."""
        query_size = self.num_attention_heads * self.head_dim
        key_size = self.num_key_value_heads * self.head_dim
        return {
            "q_proj": (query_size, self.hidden_size),
            "k_proj": (key_size, self.hidden_size),
            "v_proj": (key_size, self.hidden_size),
            "o_proj": (self.hidden_size, query_size),
            "gate_proj": (self.intermediate_size, self.hidden_size),
            "up_proj": (self.intermediate_size, self.hidden_size),
            "down_proj": (self.hidden_size, self.intermediate_size),
        }[projection_name]

    def get_parameter_specs(self, *, is_fused: bool = False) -> ParameterSpecs:
        """Returns the pretrained parameters. With `is_fused`, `FUSED_PROJECTIONS` replace their source projections."""
        specs = self._get_layer_specs()
        embedding_shape = (self.vocab_size, self.hidden_size)
        embedding_axes = ("vocab", "hidden")
        specs[EMBEDDING_PATH] = ParameterSpec(embedding_shape, embedding_axes, EMBEDDING_HF_NAME)
        specs["norm/weight"] = ParameterSpec((self.hidden_size,), (None,), "model.norm.weight")
        if not self.tie_word_embeddings:
            specs[OUTPUT_EMBEDDING_PATH] = ParameterSpec(embedding_shape, embedding_axes, OUTPUT_EMBEDDING_HF_NAME)
        if not is_fused:
            return specs
        for fused_name, projection_names in FUSED_PROJECTIONS.items():
            source_paths = tuple(map(get_weight_path, projection_names))
            source_specs = [specs.pop(source_path) for source_path in source_paths]
            output_size = sum(spec.layer_shape[0] for spec in source_specs)
            specs[get_weight_path(fused_name)] = dataclasses.replace(
                source_specs[0],
                shape=(self.num_hidden_layers, output_size, self.hidden_size),
                hf_name=None,
                source_paths=source_paths,
            )
        return specs

    def _get_layer_specs(self) -> ParameterSpecs:
        specs = {}
        for projection_name in PROJECTIONS:
            is_row_parallel = projection_name in ROW_PARALLEL_PROJECTIONS
            matrix_axes = get_projection_axes(projection_name) if is_row_parallel else ("output_features", None)
            specs[get_weight_path(projection_name)] = ParameterSpec(
                shape=(self.num_hidden_layers, *self.get_projection_shape(projection_name)),
                logical_axes=(LAYER_AXIS, *matrix_axes),
                hf_name=f"{get_hf_module_name(projection_name)}.weight",
                is_quantizable=True,
            )
        vector_parameters = [
            (projection_name, "bias", self.get_projection_shape(projection_name)[0])
            for projection_name in self.modules_with_bias
        ]
        vector_parameters += [(norm_name, "weight", self.hidden_size) for norm_name in _LAYER_NORMS]
        if self.has_qk_norm:
            vector_parameters += [(norm_name, "weight", self.head_dim) for norm_name in _QK_NORMS]
        for module_name, parameter_name, vector_size in vector_parameters:
            specs[f"layers/{module_name}/{parameter_name}"] = ParameterSpec(
                shape=(self.num_hidden_layers, vector_size),
                logical_axes=(LAYER_AXIS, None),
                hf_name=f"{get_hf_module_name(module_name)}.{parameter_name}",
            )
        return specs


def get_weight_path(projection_name: str) -> str:
    """Returns the parameter path of the stacked weight of `projection_name`."""
    return f"layers/{projection_name}/weight"


def get_projection_axes(projection_name: str) -> tuple[str, str]:
    """Returns the logical axes of the outputs and of the inputs of `projection_name`."""
    return ("hidden", "features") if projection_name in ROW_PARALLEL_PROJECTIONS else ("features", "hidden")


def get_hf_module_name(module_name: str, layer_index: int | str = "{layer_index}") -> str:
    """Returns the Hugging Face name of a layer's projection or norm; without `layer_index`, as a format string."""
    if module_name in _LAYER_NORMS:
        return f"model.layers.{layer_index}.{module_name}"
    parent_name = "mlp" if module_name in MLP_PROJECTIONS else "self_attn"
    return f"model.layers.{layer_index}.{parent_name}.{module_name}"


def _validate_hf_config(hf_config: Mapping[str, Any]) -> None:
    model_type = hf_config.get("model_type")
    if model_type not in MODEL_TYPES:
        raise UserError(f"model_type {model_type!r} is not supported: use one of {', '.join(MODEL_TYPES)}")
    for class_name in hf_config.get("architectures") or ():
        if not class_name.endswith("ForCausalLM"):
            raise UserError(f"architecture {class_name} is not supported: use a causal language model")
    if hf_config.get("quantization_config"):
        raise UserError(
            f"quantization_config is not supported: use the model's unquantized weights "
            f"(quantization_config={hf_config['quantization_config']!r:.200})"
        )
    if hf_config.get("hidden_act", "silu") != "silu":
        raise UserError(f"hidden_act {hf_config['hidden_act']!r} is not supported: use a model with 'silu'")


def _parse_biased_projections(hf_config: Mapping[str, Any]) -> tuple[str, ...]:
    model_type = hf_config["model_type"]
    if model_type == "qwen2":
        return ("q_proj", "k_proj", "v_proj")
    projection_names: tuple[str, ...] = ()
    if hf_config.get("attention_bias") and model_type != "mistral":
        projection_names += ATTENTION_PROJECTIONS
    if hf_config.get("mlp_bias") and model_type == "llama":
        projection_names += MLP_PROJECTIONS
    return projection_names


def _parse_sliding_windows(hf_config: Mapping[str, Any]) -> tuple[int, ...]:
    model_type = hf_config["model_type"]
    num_hidden_layers = hf_config["num_hidden_layers"]
    uses_sliding_window = model_type == "mistral" or (model_type != "llama" and hf_config.get("use_sliding_window"))
    if not uses_sliding_window:
        return (NO_WINDOW,) * num_hidden_layers
    window_size = hf_config.get("sliding_window", 4096) or NO_WINDOW
    if layer_types := hf_config.get("layer_types"):  # transformers loads Mistral with `layer_types` as Ministral
        return tuple(window_size if layer_type == "sliding_attention" else NO_WINDOW for layer_type in layer_types)
    first_sliding_index = 0 if model_type == "mistral" else hf_config.get("max_window_layers", 28)
    return tuple(
        window_size if layer_index >= first_sliding_index else NO_WINDOW for layer_index in range(num_hidden_layers)
    )


def _compute_rope_frequencies(hf_config: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    rope_config = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    if any(isinstance(rope_setting, dict) for rope_setting in rope_config.values()):
        raise UserError(
            f"per-layer rope_parameters {rope_config} are not supported: use a model with one RoPE configuration"
        )
    rotary_factor = rope_config.get("partial_rotary_factor") or hf_config.get("partial_rotary_factor") or 1
    if rotary_factor != 1:
        raise UserError(
            f"partial_rotary_factor {rotary_factor} is not supported: use a model with partial_rotary_factor 1"
        )
    theta = rope_config.get("rope_theta") or hf_config.get("rope_theta") or 10_000.0
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    rope_type = rope_config.get("rope_type") or rope_config.get("type") or "default"
    if rope_type == "linear":
        frequencies /= rope_config["factor"]
    elif rope_type == "llama3":
        # High frequencies are unchanged, low frequencies are divided by `factor`, and intermediate frequencies are
        # interpolated.
        period_counts = rope_config["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        period_count_range = [rope_config["low_freq_factor"], rope_config["high_freq_factor"]]
        unscaled_fractions = np.interp(period_counts, period_count_range, [0, 1])
        frequencies *= unscaled_fractions + (1 - unscaled_fractions) / rope_config["factor"]
    elif rope_type != "default":
        raise UserError(f"rope_type {rope_type!r} is not supported: use one of default, linear, llama3")
    return tuple(frequencies.tolist())
