"""The fine-tuning methods: their trainable parameters, initialization and merging. This module does not import JAX."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from jaxsyn.config.schema import LoraConfig, PostfixConfig
from jaxsyn.models.llama.config import (
    POSTFIX_PATH,
    LlamaConfig,
    get_hf_module_name,
    get_projection_axes,
    get_weight_path,
)
from jaxsyn.models.parameter_spec import ParameterSpec, ParameterSpecs
from jaxsyn.runtime.partitioning import LAYER_AXIS

_METHOD_CONFIG_PREFIXES = ("postfix.", "lora.")

# Maps a text to the input embeddings of its tokens, of shape (token_count, hidden_size).
TextEmbedder = Callable[[str], np.ndarray]
# Maps the path and shape of a trained parameter to its float32 value.
ParameterReader = Callable[[str, tuple[int, ...]], np.ndarray]
# Maps a layer index and that layer's base tensor to the fine-tuned tensor in float32.
MergeFunction = Callable[[int, np.ndarray], np.ndarray]


class Adapter(abc.ABC):
    """A fine-tuning method and its hyperparameters.

    Attributes:
        method: The value of `train.method`.
        description: The human-readable name of the method.
        trains_base_weights: Whether the trainable parameters replace the pretrained parameters.
        has_postfix: Whether prompts contain trainable virtual tokens.
        supports_peft_export: Whether PEFT has a format for the trainable parameters.
        tolerates_rounding: Whether rounding the merged weights to the base model's dtype preserves the update.
        structural_keys: The config keys whose values must equal a checkpoint's values to continue its training.
    """

    method: ClassVar[str]
    description: ClassVar[str]
    trains_base_weights: ClassVar[bool] = False
    has_postfix: ClassVar[bool] = False
    supports_peft_export: ClassVar[bool] = False
    tolerates_rounding: ClassVar[bool] = False
    structural_keys: ClassVar[tuple[str, ...]] = ()

    @property
    def postfix_length(self) -> int:
        """The number of virtual tokens."""
        return 0

    @property
    def lora_scale(self) -> float:
        """The factor of the low-rank update."""
        return 1.0

    @property
    def lora_dropout(self) -> float:
        """The dropout rate of the inputs of the low-rank update."""
        return 0.0

    @property
    def unused_config_prefixes(self) -> tuple[str, ...]:
        """The prefixes of the config keys that apply only to other methods."""
        return tuple(prefix for prefix in _METHOD_CONFIG_PREFIXES if prefix != f"{self.method}.")

    @abc.abstractmethod
    def get_trainable_specs(self, config: LlamaConfig) -> ParameterSpecs:
        """Returns the parameters that are stored in float32, differentiated, optimized and checkpointed."""

    @abc.abstractmethod
    def initialize_parameters(
        self, config: LlamaConfig, *, seed: int, embed_text: TextEmbedder
    ) -> dict[str, np.ndarray]:
        """Returns the initial float32 value of each parameter that the method adds to the base model, by path."""

    @abc.abstractmethod
    def create_merge_function(
        self, config: LlamaConfig, parameter_path: str, read_parameter: ParameterReader
    ) -> MergeFunction | None:
        """Returns the `MergeFunction` for the base parameter at `parameter_path`, or None if it is unchanged."""


@dataclasses.dataclass(frozen=True)
class PostfixAdapter(Adapter):
    """Trainable embeddings of `length` virtual tokens after the system message, initialized from `initial_text`."""

    length: int
    initial_text: str

    method = "postfix"
    description = "a postfix"
    has_postfix = True
    tolerates_rounding = True
    structural_keys = ("postfix.length",)

    @property
    def postfix_length(self) -> int:
        return self.length

    def get_trainable_specs(self, config: LlamaConfig) -> ParameterSpecs:
        return {POSTFIX_PATH: ParameterSpec((self.length, config.hidden_size), (None, None))}

    def initialize_parameters(
        self, config: LlamaConfig, *, seed: int, embed_text: TextEmbedder
    ) -> dict[str, np.ndarray]:
        """Returns the embeddings of `initial_text`, repeated or truncated to `length` tokens."""
        embeddings = embed_text(self.initial_text)
        token_indices = np.resize(np.arange(len(embeddings)), self.length)
        return {POSTFIX_PATH: embeddings[token_indices].astype(np.float32)}

    def create_merge_function(
        self, config: LlamaConfig, parameter_path: str, read_parameter: ParameterReader
    ) -> MergeFunction | None:
        """Returns None: the exporter adds the virtual tokens to the vocabulary, and no existing value changes."""
        return None


@dataclasses.dataclass(frozen=True)
class LoraAdapter(Adapter):
    """The update `alpha / rank * B @ A` to the weight of each projection in `targets`."""

    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]

    method = "lora"
    description = "LoRA"
    supports_peft_export = True
    structural_keys = ("lora.rank", "lora.alpha", "lora.targets")

    @property
    def lora_scale(self) -> float:
        return self.alpha / self.rank

    @property
    def lora_dropout(self) -> float:
        return self.dropout

    def get_trainable_specs(self, config: LlamaConfig) -> ParameterSpecs:
        specs = {}
        for projection_name in sorted(self.targets):
            output_size, input_size = config.get_projection_shape(projection_name)
            output_axis, input_axis = get_projection_axes(projection_name)
            hf_module_name = get_hf_module_name(projection_name)
            a_path, b_path = get_lora_paths(projection_name)
            specs[a_path] = ParameterSpec(
                shape=(config.num_hidden_layers, self.rank, input_size),
                logical_axes=(LAYER_AXIS, None, input_axis),
                hf_name=f"{hf_module_name}.lora_A.weight",
            )
            specs[b_path] = ParameterSpec(
                shape=(config.num_hidden_layers, output_size, self.rank),
                logical_axes=(LAYER_AXIS, output_axis, None),
                hf_name=f"{hf_module_name}.lora_B.weight",
            )
        return specs

    def initialize_parameters(
        self, config: LlamaConfig, *, seed: int, embed_text: TextEmbedder
    ) -> dict[str, np.ndarray]:
        """Returns PEFT's initialization: A is uniform within ±1 / sqrt(input_size), and B is zero."""
        rng = np.random.default_rng(seed)
        specs = self.get_trainable_specs(config)
        parameters = {parameter_path: np.zeros(spec.shape, np.float32) for parameter_path, spec in specs.items()}
        for projection_name in sorted(set(self.targets)):
            a_path, _ = get_lora_paths(projection_name)
            a_shape = specs[a_path].shape
            parameters[a_path][:] = rng.uniform(-1, 1, a_shape) / math.sqrt(a_shape[-1])
        return parameters

    def create_merge_function(
        self, config: LlamaConfig, parameter_path: str, read_parameter: ParameterReader
    ) -> MergeFunction | None:
        projection_names_by_path = {
            get_weight_path(projection_name): projection_name for projection_name in self.targets
        }
        if parameter_path not in projection_names_by_path:
            return None
        specs = self.get_trainable_specs(config)
        lora_paths = get_lora_paths(projection_names_by_path[parameter_path])
        lora_a, lora_b = (read_parameter(lora_path, specs[lora_path].shape) for lora_path in lora_paths)

        def merge_layer(layer_index: int, base_weight: np.ndarray) -> np.ndarray:
            return base_weight.astype(np.float32) + (lora_b[layer_index] * self.lora_scale) @ lora_a[layer_index]

        return merge_layer


@dataclasses.dataclass(frozen=True)
class FullFinetuning(Adapter):
    """Training of all pretrained parameters."""

    method = "full"
    description = "full tuning"
    trains_base_weights = True

    def get_trainable_specs(self, config: LlamaConfig) -> ParameterSpecs:
        return config.get_parameter_specs()

    def initialize_parameters(
        self, config: LlamaConfig, *, seed: int, embed_text: TextEmbedder
    ) -> dict[str, np.ndarray]:
        """Returns no parameters: the caller loads the pretrained weights in float32."""
        return {}

    def create_merge_function(
        self, config: LlamaConfig, parameter_path: str, read_parameter: ParameterReader
    ) -> MergeFunction | None:
        spec = config.get_parameter_specs()[parameter_path]
        layer_weights = read_parameter(parameter_path, spec.shape).reshape(spec.layer_count, *spec.layer_shape)
        return lambda layer_index, _: layer_weights[layer_index]


def create_adapter(method: str, postfix_config: PostfixConfig, lora_config: LoraConfig) -> Adapter:
    """Returns the adapter for `method`, a value of `train.method`, with the settings of its config section."""
    adapters = (
        PostfixAdapter(postfix_config.length, postfix_config.init),
        LoraAdapter(lora_config.rank, lora_config.alpha, lora_config.dropout, tuple(lora_config.targets)),
        FullFinetuning(),
    )
    return {adapter.method: adapter for adapter in adapters}[method]


def get_lora_paths(projection_name: str) -> tuple[str, str]:
    """Returns the parameter paths of the matrices A and B of `projection_name`."""
    return f"layers/{projection_name}/lora_A", f"layers/{projection_name}/lora_B"
