"""Resolution of a `Config` from an algorithm's defaults, config files and overrides."""

from collections.abc import Mapping
from typing import Any

from jaxsyn.config import constants, schema
from jaxsyn.config.schema import Algorithm, Config, Settings
from jaxsyn.errors import UserError

_ALGORITHM_DEFAULTS: dict[Algorithm, Settings] = {
    "train": {},
    "dpo": {
        "train.method": "lora",
        "train.steps": 14,
        "train.batch_size": 8,
        "data.train": "embellishments",
        "eval.examples": 64,
    },
    "grpo": {
        "system_message": constants.BRIEF_SYSTEM_MESSAGE,
        "train.method": "lora",
        "train.alpha": 0,
        "train.steps": 20,
        "train.batch_size": 8,
        "train.checkpoint_every": 5,
        "data.reference_tokens": 96,
        "eval.examples": 24,
        "eval.max_new_tokens": 96,
    },
}
# By algorithm and method. A postfix in the "train" algorithm uses the default of `TrainConfig`.
_DEFAULT_LEARNING_RATES = {
    "train": {"lora": 2e-4, "full": 2e-5},
    "dpo": {"postfix": 3e-3, "lora": 3e-4, "full": 2e-6},
    "grpo": {"postfix": 3e-3, "lora": 3e-4, "full": 2e-6},
}
_MUTUALLY_EXCLUSIVE_KEYS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}


def select_algorithm(command: Algorithm, *config_overrides: Mapping[str, Any]) -> Algorithm:
    """Returns the algorithm that the key `algorithm` selects, or else that of the training `command`."""
    settings: Settings = {}
    for overrides in config_overrides:
        settings |= schema.validate_settings(overrides)
    algorithm = settings.get("algorithm") or command
    if command == "dpo" and algorithm != command:
        raise UserError(f"the config has algorithm={algorithm}: run it with jaxsyn train, not jaxsyn dpo")
    return algorithm


def resolve_config(algorithm: Algorithm, *config_overrides: Mapping[str, Any]) -> Config:
    """Returns the config that results from applying `config_overrides` to the defaults of `algorithm`.

    Args:
        algorithm: The training command.
        *config_overrides: Nested or dotted settings, in increasing order of precedence.

    Raises:
        UserError: If a key or a value is invalid, or two values are incompatible.
    """
    algorithm = select_algorithm(algorithm, *config_overrides)
    settings = dict(_ALGORITHM_DEFAULTS[algorithm])
    for overrides in config_overrides:
        _apply_overrides(settings, schema.validate_settings(overrides))
    method = settings.get("train.method", "postfix")
    if learning_rate := _DEFAULT_LEARNING_RATES[algorithm].get(method):
        settings.setdefault("train.learning_rate", learning_rate)
    config = Config.from_settings(settings)
    _check_compatibility(config, algorithm)
    return config


def _apply_overrides(settings: Settings, overrides: Settings) -> None:
    """Updates `settings` with `overrides`, and clears the earlier values that `overrides` invalidates."""
    for config_key, excluded_key in _MUTUALLY_EXCLUSIVE_KEYS.items():
        if overrides.get(config_key):
            settings[excluded_key] = settings["grpo.minutes"] = None
    previous_method = settings.get("train.method")
    if previous_method and overrides.get("train.method", previous_method) != previous_method:
        settings.pop("train.learning_rate", None)  # the methods' learning rates differ by orders of magnitude
    settings.update(overrides)


def _check_compatibility(config: Config, algorithm: Algorithm) -> None:
    train_config = config.train
    if (train_config.steps is None) == (train_config.epochs is None):
        raise UserError(
            f"set exactly one of train.steps and train.epochs, not train.steps={train_config.steps} and "
            f"train.epochs={train_config.epochs}"
        )
    if train_config.method == "full" and config.model.quantization != "none":
        raise UserError(
            f"model.quantization={config.model.quantization} applies to frozen weights, but train.method=full "
            "freezes no weights: use train.method=lora or postfix, or model.quantization=none"
        )
    if algorithm == "dpo" and config.dpo.loss == "ipo" and config.dpo.label_smoothing:
        raise UserError(
            f"dpo.label_smoothing={config.dpo.label_smoothing} is not supported with dpo.loss=ipo: "
            "use dpo.loss=sigmoid or dpo.label_smoothing=0"
        )
    if config.grpo.minutes and (algorithm != "grpo" or train_config.epochs):
        raise UserError(f"grpo.minutes={config.grpo.minutes} applies only to GRPO, with train.steps as its maximum")
    if algorithm == "grpo" and config.grpo.keep_length and train_config.batch_size * config.grpo.samples <= 2:
        raise UserError(
            "grpo.keep_length requires more than 2 samples in a step: increase "
            f"train.batch_size={train_config.batch_size} or grpo.samples={config.grpo.samples}"
        )
    if algorithm == "grpo" and train_config.alpha:
        raise UserError(f"train.alpha={train_config.alpha} does not apply to GRPO, whose KL term has weight grpo.beta")
    if algorithm != "dpo" and train_config.alpha < 1 and not config.data.reference:
        raise UserError(
            f"train.alpha={train_config.alpha} requires data.reference, which is empty: set data.reference, or "
            "use train.alpha=1"
        )
