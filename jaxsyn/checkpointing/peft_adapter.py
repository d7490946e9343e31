"""Converts a PEFT LoRA adapter to jaxsyn's LoRA parameters, which have one rank and one scale for all layers.

Lower ranks and layers without LoRA are padded with zeros in both A and B. The padding has zero gradient, so further
training preserves the adapter's structure. Each module's scale is multiplied into its B matrix.
"""

import re
from pathlib import Path

import numpy as np

from jaxsyn.checkpointing import tensor_files
from jaxsyn.checkpointing.peft_config import PeftConfig
from jaxsyn.config.constants import PROJECTIONS
from jaxsyn.config.schema import Settings
from jaxsyn.errors import UserError
from jaxsyn.models.adapters import get_lora_paths
from jaxsyn.models.llama.config import LlamaConfig, get_hf_module_name

WEIGHT_FILE_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
TENSOR_NAME_PREFIX = "base_model.model."

_TENSOR_NAME_PATTERN = re.compile(
    rf"{re.escape(TENSOR_NAME_PREFIX)}(?P<module>model\.layers\.\d+\.\w+\.(?P<projection>{'|'.join(PROJECTIONS)}))"
    r"\.lora_[AB]\.weight"
)
_MODULE_OPTION_NAMES = (
    *("target_modules", "exclude_modules", "layers_to_transform"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern"),
)
_MATRICES_BY_PATH = {
    parameter_path: (projection, matrix_name)
    for projection in PROJECTIONS
    for parameter_path, matrix_name in zip(get_lora_paths(projection), ("lora_A", "lora_B"), strict=True)
}


class PeftAdapter:
    """A PEFT LoRA directory. The constructor validates the config and the tensor names, and reads no tensor data."""

    def __init__(self, adapter_directory: Path) -> None:
        self.config = PeftConfig(adapter_directory)
        self.weight_path = _find_weight_file(adapter_directory)
        self._tensors = tensor_files.read_tensor_index(self.weight_path)
        try:
            self._projections_by_module = self._find_target_modules()
            ranks = [self.config.get_rank(module_name) for module_name in self._projections_by_module]
            scales = [self.config.compute_scale(module_name) for module_name in self._projections_by_module]
        except (re.error, TypeError, ValueError, ZeroDivisionError) as error:
            option_summary = ", ".join(
                f"{option_name}={option_value!r}"
                for option_name, option_value in self.config.peft_options.items()
                if option_name in _MODULE_OPTION_NAMES
            )
            raise UserError(
                f"{self.config.path} has an invalid target, rank or alpha ({option_summary}): {error}"
            ) from None
        if not self._projections_by_module:
            target_modules = self.config.peft_options.get("target_modules")
            raise UserError(f"{self.weight_path} has no LoRA weights for target_modules={target_modules!r}")
        self._max_rank = max(ranks)
        self._max_scale = max(scales)

    def to_settings(self) -> Settings:
        """Returns the config keys of the equivalent jaxsyn adapter."""
        return {
            "train.method": "lora",
            "lora.rank": self._max_rank,
            "lora.alpha": round(self._max_scale * self._max_rank, 10),
            "lora.dropout": self.config.peft_options.get("lora_dropout") or 0,
            "lora.targets": [
                projection for projection in PROJECTIONS if projection in self._projections_by_module.values()
            ],
        }

    def check_architecture(self, architecture: LlamaConfig) -> None:
        """Raises `UserError` unless the tensor names and shapes match the config for `architecture`."""
        expected_shapes = self._get_expected_shapes(architecture)
        error_hint = "check that the adapter was trained on this base model"
        for tensor_name, expected_shape in expected_shapes.items():
            if tensor_name not in self._tensors:
                raise UserError(f"{self.weight_path} lacks the tensor {tensor_name}: {error_hint}")
            if self._tensors[tensor_name].shape != expected_shape:
                raise UserError(
                    f"{tensor_name} in {self.weight_path} has shape {self._tensors[tensor_name].shape}, but the "
                    f"model and {self.config.path.name} imply {expected_shape}: {error_hint}"
                )
        for module_name in self._projections_by_module:
            if _format_tensor_name(module_name, "lora_A") not in expected_shapes:
                raise UserError(f"{self.weight_path} adapts {module_name}, which the model does not have: {error_hint}")

    def read_parameter(self, parameter_path: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the LoRA matrix at `parameter_path` in float32, stacked by layer and zero-padded to `shape`."""
        projection, matrix_name = _MATRICES_BY_PATH[parameter_path]
        parameter = np.zeros(shape, np.float32)
        for layer_index in range(shape[0]):
            module_name = get_hf_module_name(projection, layer_index)
            if module_name not in self._projections_by_module:
                continue
            matrix = self._tensors[_format_tensor_name(module_name, matrix_name)].read_array().astype(np.float32)
            if matrix_name == "lora_B":
                matrix *= self.config.compute_scale(module_name) / self._max_scale
            row_count, column_count = matrix.shape
            parameter[layer_index, :row_count, :column_count] = matrix
        return parameter

    def _find_target_modules(self) -> dict[str, str]:
        """Returns the projection of each target module that has tensors, by module name."""
        projections_by_module = {}
        for tensor_name, tensor in sorted(self._tensors.items()):
            if not (match := _TENSOR_NAME_PATTERN.fullmatch(tensor_name)):
                raise UserError(
                    f"{self.weight_path} contains {tensor_name}, but only LoRA on {', '.join(PROJECTIONS)} is supported"
                )
            tensor_files.check_weight_dtype(tensor_name, tensor)
            if self.config.is_target(match["module"]):
                projections_by_module[match["module"]] = match["projection"]
        return projections_by_module

    def _get_expected_shapes(self, architecture: LlamaConfig) -> dict[str, tuple[int, int]]:
        shapes_by_tensor_name = {}
        for projection in PROJECTIONS:
            output_size, input_size = architecture.get_projection_shape(projection)
            for layer_index in range(architecture.num_hidden_layers):
                module_name = get_hf_module_name(projection, layer_index)
                if self.config.is_target(module_name):
                    rank = self.config.get_rank(module_name)
                    shapes_by_tensor_name[_format_tensor_name(module_name, "lora_A")] = (rank, input_size)
                    shapes_by_tensor_name[_format_tensor_name(module_name, "lora_B")] = (output_size, rank)
        return shapes_by_tensor_name


def _find_weight_file(adapter_directory: Path) -> Path:
    for file_name in WEIGHT_FILE_NAMES:
        if (adapter_directory / file_name).exists():
            return adapter_directory / file_name
    raise UserError(f"{adapter_directory} has no {' or '.join(WEIGHT_FILE_NAMES)}")


def _format_tensor_name(module_name: str, matrix_name: str) -> str:
    return f"{TENSOR_NAME_PREFIX}{module_name}.{matrix_name}.weight"
