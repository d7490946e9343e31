"""Exports a checkpoint as a Hugging Face model or a PEFT adapter."""

import logging
from pathlib import Path
from typing import Any

from jaxsyn.checkpointing import document_history, peft_adapter, peft_config
from jaxsyn.checkpointing.export_metadata import ExportMetadata, write_export_metadata
from jaxsyn.checkpointing.finetuned_weights import FinetunedWeights
from jaxsyn.checkpointing.model_files import ModelFiles
from jaxsyn.config.constants import BRIEF_SYSTEM_MESSAGE, DEFAULT_SYSTEM_MESSAGE
from jaxsyn.errors import UserError
from jaxsyn.exporting import destination, evaluation_section, licenses, model_card, shards, tokenizer
from jaxsyn.exporting.serving_commands import ServingConfig
from jaxsyn.exporting.weights import MergedWeights, get_base_dtype, get_serving_dtype
from jaxsyn.records.record import truncate_repr
from jaxsyn.storage import atomic_write
from jaxsyn.system import System, describe

logger = logging.getLogger(__name__)

EXPORT_FORMATS = ("hf", "peft")
EXPORT_DTYPES = ("auto", "float32", "bfloat16", "float16")

_OMITTED_MODEL_KEYS = ("_name_or_path", "auto_map")
# Repetition penalties discourage quoting the context, and are not applied in training or evaluation.
_OMITTED_GENERATION_KEYS = ("repetition_penalty", "no_repeat_ngram_size", "_from_model_config")


def export(
    checkpoint: str | Path,
    output: str | Path,
    *,
    format: str = "hf",
    dtype: str = "auto",
    results: str | Path | None = None,
    model: str | Path | None = None,
    chat_format: str | None = None,
    system_message: str | None = None,
) -> Path:
    """Exports a checkpoint atomically, and returns the absolute path of `output`.

    Args:
        checkpoint: A training workdir, whose last checkpoint is exported, or a PEFT LoRA directory.
        output: A new or empty directory.
        format: "hf" for a complete model, or "peft" for a LoRA adapter.
        dtype: The dtype of the weights; "auto" is lossless.
        results: The workdir of an evaluation of `checkpoint`, to summarize in the model card.
        model: Overrides the location of the checkpoint's base model.
        chat_format: Overrides the checkpoint's chat format.
        system_message: Overrides the checkpoint's default system message.
    """
    for option_name, option_value, choices in (("format", format, EXPORT_FORMATS), ("dtype", dtype, EXPORT_DTYPES)):
        if option_value not in choices:
            raise UserError(f"{option_name} must be one of {', '.join(choices)}, not {option_value!r}")
    output_directory = destination.resolve_output_directory(output)
    system = describe(model, checkpoint, format=chat_format, system_message=system_message)
    model_files = system.files
    if not (finetuned_weights := system.finetuned_weights):
        raise UserError(f"checkpoint must be a training workdir or a PEFT LoRA directory, not {checkpoint!r}")
    if format == "peft" and not finetuned_weights.adapter.supports_peft_export:
        raise UserError(
            f"format=peft supports only LoRA, but {checkpoint} has "
            f"train.method={finetuned_weights.adapter.method}: use --format=hf"
        )
    finetuned_weights.check_base_model(model_files)
    evaluation_text = evaluation_section.format_evaluation_section(system, results) if results else None
    if system_message is None and system.system_message not in ("", DEFAULT_SYSTEM_MESSAGE, BRIEF_SYSTEM_MESSAGE):
        logger.warning(
            "The chat template and the model card contain the checkpoint's system message, %s. If it is private, "
            "set --system_message before publishing the export.",
            truncate_repr(system.system_message),
        )

    with destination.create_output_directory(output_directory) as temporary_directory:
        postfix_token_ids = tokenizer.write_tokenizer(system, temporary_directory)
        if format == "peft":
            _write_peft_adapter(
                model_files, finetuned_weights, temporary_directory, dtype="float32" if dtype == "auto" else dtype
            )
        else:
            _write_model(
                model_files,
                MergedWeights(model_files, finetuned_weights, postfix_token_ids, dtype=dtype),
                temporary_directory,
            )
        generation_config = _build_generation_config(system, postfix_token_ids)
        atomic_write.write_json(temporary_directory / "generation_config.json", generation_config)
        export_metadata = ExportMetadata(system.system_message, system.model_config.format, model_files.fingerprint)
        write_export_metadata(temporary_directory, export_metadata)
        document_keys = document_history.read_trained_keys(model_files.directory, finetuned_weights.path)
        document_history.write_trained_keys(temporary_directory, document_keys)
        card_text = model_card.format_model_card(
            finetuned_weights,
            _build_serving_config(system, finetuned_weights, is_peft=format == "peft", dtype=dtype),
            model_type=model_files.hf_config["model_type"],
            evaluation_text=evaluation_text,
        )
        atomic_write.write_text(temporary_directory / "README.md", card_text)
        licenses.copy_license_files(model_files, temporary_directory)
    return output_directory


def _write_model(model_files: ModelFiles, merged_weights: MergedWeights, output_directory: Path) -> None:
    shards.write_shards(output_directory, merged_weights.iter_tensors())
    hf_config = {key: value for key, value in model_files.hf_config.items() if key not in _OMITTED_MODEL_KEYS}
    hf_config |= {
        "vocab_size": merged_weights.vocab_size,
        "tie_word_embeddings": merged_weights.tie_word_embeddings,
        "dtype": merged_weights.serving_dtype,
        "torch_dtype": merged_weights.serving_dtype,  # the key that transformers 4 reads
    }
    atomic_write.write_json(output_directory / "config.json", hf_config)


def _write_peft_adapter(
    model_files: ModelFiles, finetuned_weights: FinetunedWeights, output_directory: Path, *, dtype: str
) -> None:
    trainable_specs = finetuned_weights.adapter.get_trainable_specs(model_files.architecture)
    tensors = (
        (peft_adapter.TENSOR_NAME_PREFIX + hf_name, matrix.astype(dtype))
        for parameter_path, parameter_spec in trainable_specs.items()
        for hf_name, matrix in zip(
            parameter_spec.get_hf_names(),
            finetuned_weights.read_parameter(parameter_path, parameter_spec.shape),
            strict=True,
        )
    )
    shards.write_safetensors(output_directory / peft_adapter.WEIGHT_FILE_NAMES[0], tensors)
    lora_config = finetuned_weights.lora_config
    adapter_config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model_files.name,
        "revision": model_files.revision,
        "r": lora_config.rank,
        "lora_alpha": int(lora_config.alpha) if lora_config.alpha.is_integer() else lora_config.alpha,
        "lora_dropout": lora_config.dropout,
        "target_modules": sorted(lora_config.targets),
        "bias": "none",
        "inference_mode": True,
    }
    atomic_write.write_json(output_directory / peft_config.FILE_NAME, adapter_config)


def _build_generation_config(system: System, postfix_token_ids: list[int]) -> dict[str, Any]:
    """Returns the base model's generation config with all stop tokens, and with the postfix tokens suppressed."""
    base_config = system.files.read_json("generation_config.json")
    generation_config = {key: value for key, value in base_config.items() if key not in _OMITTED_GENERATION_KEYS}
    end_of_turn_id = system.chat.end_of_turn_id
    additional_stop_ids = (system.files.stop_token_ids | system.chat.stop_ids) - {end_of_turn_id}
    generation_config["eos_token_id"] = [end_of_turn_id, *sorted(additional_stop_ids)]
    if postfix_token_ids:
        generation_config["suppress_tokens"] = [*(generation_config.get("suppress_tokens") or []), *postfix_token_ids]
    return generation_config


def _build_serving_config(
    system: System, finetuned_weights: FinetunedWeights, *, is_peft: bool, dtype: str
) -> ServingConfig:
    model_files = system.files
    disabled_tokenizer_options = []
    if not tokenizer.is_bos_token_first(system.chat):
        disabled_tokenizer_options.append("add_bos_token")
    if is_peft and tokenizer.is_prefix_space_unused(system.chat):  # a complete model's GGUF has this setting
        disabled_tokenizer_options.append("add_space_prefix")
    return ServingConfig(
        dtype=get_base_dtype(model_files)
        if is_peft
        else get_serving_dtype(model_files, finetuned_weights.adapter, dtype),
        system_message=system.system_message,
        lora_rank=finetuned_weights.lora_config.rank if is_peft else None,
        hub_id=None if model_files.is_local else model_files.name,
        revision=model_files.revision,
        disabled_tokenizer_options=tuple(disabled_tokenizer_options),
    )
