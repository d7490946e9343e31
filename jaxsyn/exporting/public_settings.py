"""The settings that a model card lists: those that the run used, without the values that may be private."""

import re
from typing import Any

from jaxsyn.checkpointing.finetuned_weights import FinetunedWeights
from jaxsyn.config import data_usage
from jaxsyn.config.schema import Algorithm, Config, Settings

_REDACTED_VALUE = "(not published)"
_BUILTIN_SOURCES = ("names", "embellishments", "faker", "names-dataset", "builtin")
_SOURCE_KEYS = ("train.init", "data.train", "data.names", "data.reference", "data.columns", "data.reference_columns")
_PATH_PATTERN = re.compile(r"[/\\]|\.py\b")
# The card states the first three elsewhere, and the others do not determine the weights.
_OMITTED_KEYS = (
    "algorithm",
    "model.name",
    "system_message",
    "grpo.minutes",
    "train.checkpoint_every",
    "train.micro_batch_tokens",
    "mesh.",
    "eval.",
)


def get_public_settings(finetuned_weights: FinetunedWeights) -> Settings:
    """Returns the settings that affected `finetuned_weights`, with paths and the names of datasets redacted."""
    settings = finetuned_weights.settings
    if not finetuned_weights.algorithm:  # a PEFT directory records no training settings
        return {key: value for key, value in settings.items() if key.startswith("lora.")}
    omitted_keys = (
        *_OMITTED_KEYS,
        *finetuned_weights.adapter.unused_config_prefixes,
        *_find_unused_keys(settings, finetuned_weights.algorithm),
    )
    return {
        key: _REDACTED_VALUE if _is_private(key, value) else value
        for key, value in settings.items()
        if value not in (None, "", ()) and key not in omitted_keys and f"{key.partition('.')[0]}." not in omitted_keys
    }


def _find_unused_keys(settings: Settings, algorithm: Algorithm) -> list[str]:
    """Returns the keys that the algorithm and its data do not read. A key that ends in "." is a whole section."""
    config = Config.from_settings(settings)
    is_syntra = algorithm == "train"
    uses_names_task = data_usage.uses_names_task(config, algorithm)
    uses_reference = data_usage.uses_reference_rows(config, algorithm)
    uses_train_source = algorithm == "dpo" or config.train.alpha > 0
    uses_kl_loss = is_syntra and uses_reference
    is_used_by_key = {
        "dpo.": algorithm == "dpo",
        "dpo.label_smoothing": settings["dpo.loss"] != "ipo",
        "grpo.": algorithm == "grpo",
        "train.alpha": is_syntra,
        "train.context_weight": uses_kl_loss,
        "train.truncate": uses_reference or not uses_names_task,
        "postfix.init": not settings["train.init"],
        "lora.dropout": is_syntra,
        "data.train": uses_train_source,
        "data.columns": uses_train_source and not uses_names_task,
        "data.names": uses_names_task,
        "data.names_per_list": uses_names_task,
        "data.reference": uses_reference,
        "data.reference_columns": uses_reference,
        "data.reference_share": uses_train_source and uses_kl_loss,
        "data.reference_tokens": uses_reference,
    }
    return [key for key, is_used in is_used_by_key.items() if not is_used]


def _is_private(key: str, value: Any) -> bool:
    if key in _SOURCE_KEYS:
        return value not in _BUILTIN_SOURCES
    items = value if isinstance(value, tuple) else (value,)
    return any(isinstance(item, str) and _PATH_PATTERN.search(item) for item in items)
