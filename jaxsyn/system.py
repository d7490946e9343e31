"""The description of a model that generates replies: base model, chat format, system message and checkpoint."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from jaxsyn.checkpointing import export_metadata, fingerprints
from jaxsyn.checkpointing.finetuned_weights import FinetunedWeights, open_finetuned_weights
from jaxsyn.checkpointing.model_files import ModelFiles
from jaxsyn.config.constants import DEFAULT_SYSTEM_MESSAGE, MAX_CONTEXT_WEIGHT
from jaxsyn.config.schema import ModelConfig, validate_settings
from jaxsyn.errors import UserError
from jaxsyn.models.adapters import Adapter
from jaxsyn.runtime import initialization
from jaxsyn.tokenization.chat_format import ChatFormat


@dataclasses.dataclass(frozen=True)
class System:
    """A base model with optional fine-tuned weights. The tokenizer and the weights are read on first use.

    Attributes:
        model_config: The model's name, dtype, chat format and quantization.
        system_message: The system message for prompts without a system message.
        files: The base model's files.
        finetuned_weights: The checkpoint; None for the base model alone.
        context_weight: The weight of context-aware decoding; 0 selects standard decoding.
    """

    model_config: ModelConfig
    system_message: str
    files: ModelFiles
    finetuned_weights: FinetunedWeights | None = None
    context_weight: float = 0

    def __post_init__(self) -> None:
        if not 0 <= self.context_weight <= MAX_CONTEXT_WEIGHT:
            raise UserError(f"context_weight must be between 0 and {MAX_CONTEXT_WEIGHT}, not {self.context_weight}")

    @property
    def label(self) -> str:
        """The name in reports: the checkpoint's directory name or "original", and "+cad" for context-aware decoding."""
        base_label = self.checkpoint.name if self.checkpoint else "original"
        return f"{base_label}+cad" if self.context_weight else base_label

    @property
    def checkpoint(self) -> Path | None:
        return self.finetuned_weights.path if self.finetuned_weights else None

    @property
    def adapter(self) -> Adapter | None:
        """The adapter that `finetuned_weights` belong to; None for the base model alone."""
        return self.finetuned_weights.adapter if self.finetuned_weights else None

    @property
    def model_name(self) -> str:
        return self.files.name

    @property
    def max_length(self) -> int:
        """The context length in tokens, from config.json or else from the tokenizer."""
        if self.files.hf_config:
            return self.files.architecture.max_position_embeddings
        return self.chat.tokenizer.hf_tokenizer.model_max_length

    @functools.cached_property
    def chat(self) -> ChatFormat:
        postfix_length = self.adapter.postfix_length if self.adapter else 0
        return self.files.load_chat_format(self.model_config.format, self.system_message, postfix_length=postfix_length)

    @functools.cached_property
    def fingerprint_fields(self) -> dict[str, Any]:
        """All values that determine the replies, except the sampling parameters. Stored in cache keys and results."""
        if self.finetuned_weights:
            self.finetuned_weights.check_base_model(self.files)
        return {
            "model": self.files.fingerprint,
            "weights": self.finetuned_weights.fingerprint if self.finetuned_weights else None,
            "format": fingerprints.compute_chat_format_fingerprint(self.chat),
            "system_message": self.system_message,
            "model_content": self.files.content_hash,
            "dtype": self.model_config.dtype,
            "quantization": self.model_config.quantization,
            "context_weight": self.context_weight or 0,  # 0 and 0.0 have different JSON encodings
        }

    def original(self) -> "System":
        """Returns this system without its fine-tuned weights."""
        if not self.finetuned_weights:
            return self
        return System(self.model_config, self.system_message, self.files, context_weight=self.context_weight)

    def with_context_weight(self, context_weight: float) -> "System":
        """Returns a copy with context-aware decoding at `context_weight`, or with standard decoding if it is 0."""
        return dataclasses.replace(self, context_weight=context_weight or 0)


def describe(
    model: str | Path | None = None,
    checkpoint: str | Path | None = None,
    *,
    dtype: str = "auto",
    quantization: str = "none",
    format: str | None = None,
    system_message: str | None = None,
    context_weight: float = 0,
) -> System:
    """Returns a `System`, without importing JAX or reading weights.

    Args:
        model: A Hugging Face id or a directory. Defaults to the checkpoint's base model, or else to `DEFAULT_MODEL`.
        checkpoint: A training workdir or a PEFT LoRA directory.
        dtype: The compute dtype.
        quantization: The quantization mode of the base model's weights.
        format: The chat format. Defaults to the checkpoint's, or else to "auto".
        system_message: Defaults to the checkpoint's or the exported model's, or else to `DEFAULT_SYSTEM_MESSAGE`.
        context_weight: The weight of context-aware decoding; 0 selects standard decoding.
    """
    initialization.limit_malloc_arenas()  # must precede the threads that downloads and the tokenizer start
    finetuned_weights = open_finetuned_weights(checkpoint) if checkpoint else None
    requested_settings = {
        "model.name": model,
        "model.dtype": dtype,
        "model.format": format,
        "model.quantization": quantization,
        "system_message": system_message,
    }
    overrides = validate_settings(
        {
            setting_key: setting_value
            for setting_key, setting_value in requested_settings.items()
            if setting_value is not None
        }
    )
    system_message = overrides.pop("system_message", None)
    model_overrides = {
        setting_key.removeprefix("model."): setting_value for setting_key, setting_value in overrides.items()
    }
    model_config = dataclasses.replace(
        finetuned_weights.model_config if finetuned_weights else ModelConfig(), **model_overrides
    )
    model_files = (
        finetuned_weights.open_base_model(model_config.name) if finetuned_weights else ModelFiles(model_config.name)
    )
    if system_message is None:
        metadata = finetuned_weights or export_metadata.read_export_metadata(model_files.directory)
        system_message = metadata.system_message if metadata else DEFAULT_SYSTEM_MESSAGE
    return System(model_config, system_message, model_files, finetuned_weights, context_weight=context_weight or 0)
