"""adapter_config.json of a PEFT LoRA adapter: its supported options, and each module's rank and scale."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxsyn.errors import UserError
from jaxsyn.storage import versioned_json

FILE_NAME = "adapter_config.json"

_DEFAULT_RANK_AND_ALPHA = 8
_DEFAULT_TARGET_MODULES = ["q_proj", "v_proj"]
_SUPPORTED_OPTIONS = {
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern"),
}
# These options have no effect on a trained adapter of linear layers, or configure an option that is rejected.
_IGNORED_OPTIONS = {
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "merge_weights", "fan_in_fan_out"),
    *("ensure_weight_tying", "eva_config", "megatron_core", "qalora_group_size"),
}
# Any other option must be falsy. Other initializations, such as PiSSA, modify the base model's weights.
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "orthogonal", "eva"),
}


class PeftConfig:
    """The validated options of an adapter. A `module_name` has the form `model.layers.3.self_attn.q_proj`."""

    def __init__(self, adapter_directory: Path) -> None:
        self.path = adapter_directory / FILE_NAME
        self.peft_options = versioned_json.read_json_object(self.path)
        self._check_options()

    def is_target(self, module_name: str) -> bool:
        """Returns whether PEFT applies LoRA to `module_name`."""
        if _matches_module(self.peft_options.get("exclude_modules") or [], module_name):
            return False
        target_modules = self.peft_options.get("target_modules") or _DEFAULT_TARGET_MODULES
        if isinstance(target_modules, str):
            return target_modules == "all-linear" or _matches_module(target_modules, module_name)
        layer_indices = self.peft_options.get("layers_to_transform")
        layer_index = int(module_name.split(".")[2])
        is_target_layer = layer_indices in (None, []) or layer_index in np.atleast_1d(layer_indices)
        return module_name in target_modules or (is_target_layer and _matches_module(target_modules, module_name))

    def get_rank(self, module_name: str) -> int:
        return self._get_module_option(module_name, "r", "rank_pattern")

    def compute_scale(self, module_name: str) -> float:
        """Returns alpha / rank, or alpha / sqrt(rank) with `use_rslora`."""
        rank = self.get_rank(module_name)
        divisor = math.sqrt(rank) if self.peft_options.get("use_rslora") else rank
        return self._get_module_option(module_name, "lora_alpha", "alpha_pattern") / divisor

    def _get_module_option(self, module_name: str, option_name: str, overrides_name: str) -> Any:
        """Returns the first value in the option `overrides_name` that matches `module_name`, else `option_name`."""
        for module_pattern, option_value in dict(self.peft_options.get(overrides_name) or {}).items():
            if re.fullmatch(rf"(.*\.)?({module_pattern})", module_name):
                return option_value
        return self.peft_options.get(option_name, _DEFAULT_RANK_AND_ALPHA)

    def _check_options(self) -> None:
        restricted_names = self.peft_options.keys() - _SUPPORTED_OPTIONS - _IGNORED_OPTIONS
        # `peft_type` is checked first, because a non-LoRA type is the root cause of any other unsupported option.
        for option_name in sorted(
            restricted_names, key=lambda restricted_name: (restricted_name != "peft_type", restricted_name)
        ):
            option_value = self.peft_options[option_name]
            if option_value and option_value not in _ALLOWED_VALUES.get(option_name, ()):
                raise UserError(
                    f"{self.path}: {option_name}={json.dumps(option_value)} is not supported. If possible, merge "
                    "the adapter with PEFT and pass the merged model as --model or model.name"
                )


def _matches_module(module_selector: str | list[str], module_name: str) -> bool:
    """Returns whether `module_selector`, a regular expression or a list of name suffixes, matches `module_name`."""
    if isinstance(module_selector, str):
        return bool(re.fullmatch(module_selector, module_name))
    return any(f".{module_name}".endswith(f".{suffix}") for suffix in module_selector)
