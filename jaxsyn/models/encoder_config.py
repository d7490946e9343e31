"""The hyperparameters and parameter specs that the encoder families share. This module does not import JAX."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from jaxsyn.errors import UserError
from jaxsyn.models.parameter_spec import ParameterSpec, ParameterSpecs
from jaxsyn.runtime.partitioning import LAYER_AXIS

HeadType = Literal["sequence", "token"]
ACTIVATION_NAMES = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "tanh")
EMBEDDING_PATH = "embed_tokens"
_DEFAULT_LABEL_COUNT = 2  # transformers omits `id2label` from config.json for two unnamed labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig(abc.ABC):
    """The hyperparameters of an encoder with a classification head.

    Attributes:
        head: Whether the model has logits for each sequence or for each token.
        labels: The name of each class.
        vocab_size: The number of rows of the token embedding.
        hidden_size: The size of the residual stream.
        intermediate_size: The size of the MLP's hidden layer.
        num_hidden_layers: The number of encoder layers.
        num_attention_heads: The number of attention heads.
        head_dim: The size of an attention head.
        max_position_embeddings: The maximum sequence length.
        layer_norm_eps: The epsilon of layer normalization.
        hidden_act: The activation of the MLP, one of `ACTIVATION_NAMES`.
        head_act: The activation of the classification head, one of `ACTIVATION_NAMES`.
    """

    head: HeadType
    labels: tuple[str, ...]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    head_dim: int
    max_position_embeddings: int
    layer_norm_eps: float
    hidden_act: str
    head_act: str

    @classmethod
    @abc.abstractmethod
    def from_hf_config(cls, hf_config: Mapping[str, Any], head: HeadType) -> "EncoderConfig":
        """Parses the contents of a Hugging Face config.json.

        Raises:
            UserError: If a required key is missing, or if an option that affects the logits is not supported.
        """

    @abc.abstractmethod
    def get_parameter_specs(self) -> ParameterSpecs:
        """Returns the pretrained parameters, including those of the head."""

    def make_module_specs(
        self,
        module_path: str,
        hf_name: str,
        weight_shape: tuple[int, ...],
        *,
        has_bias: bool = True,
        first_layer_index: int = 0,
    ) -> ParameterSpecs:
        """Returns the specs of the weight and the bias of a linear layer, a convolution or a norm.

        Args:
            module_path: The prefix of the parameter paths.
            hf_name: The Hugging Face module name. If it contains `{layer_index}`, the parameters are stacked.
            weight_shape: The shape of one layer's weight, which starts with the output size.
            has_bias: Whether the module has a bias.
            first_layer_index: The first layer that has the module.
        """
        is_stacked = "{layer_index}" in hf_name
        stack_shape = (self.num_hidden_layers - first_layer_index,) if is_stacked else ()
        stack_axes = (LAYER_AXIS,) if is_stacked else ()
        shapes = {"weight": weight_shape, "bias": weight_shape[:1]} if has_bias else {"weight": weight_shape}
        specs = {}
        for parameter_name, shape in shapes.items():
            layer_axes = ("hidden", None) if len(shape) == 2 else (None,) * len(shape)
            specs[f"{module_path}/{parameter_name}"] = ParameterSpec(
                (*stack_shape, *shape),
                (*stack_axes, *layer_axes),
                f"{hf_name}.{parameter_name}",
                first_layer_index=first_layer_index,
            )
        return specs


def parse_shared_fields(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of `EncoderConfig` whose config.json keys are the same in all families."""
    size_keys = (
        *("vocab_size", "hidden_size", "intermediate_size"),
        *("num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
    )
    if missing_keys := [key for key in size_keys if key not in hf_config]:
        raise UserError(f"the model's config.json lacks the required key {missing_keys[0]!r}")
    return {key: hf_config[key] for key in size_keys} | {"labels": parse_labels(hf_config)}


def parse_activation(hf_config: Mapping[str, Any], key: str, default: str = "gelu") -> str:
    """Returns the activation name under `key`, and raises UserError if it is not in `ACTIVATION_NAMES`."""
    activation_name = hf_config.get(key, default)
    if activation_name not in ACTIVATION_NAMES:
        raise UserError(
            f"{key} {activation_name!r} is not supported: use a model with one of {', '.join(ACTIVATION_NAMES)}"
        )
    return activation_name


def parse_labels(hf_config: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the name of each class."""
    id2label = {int(class_index): str(label) for class_index, label in (hf_config.get("id2label") or {}).items()}
    label_count = len(id2label) or hf_config.get("num_labels", _DEFAULT_LABEL_COUNT)
    return tuple(id2label.get(class_index, f"LABEL_{class_index}") for class_index in range(label_count))
