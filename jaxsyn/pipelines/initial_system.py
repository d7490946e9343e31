"""Resolution of a run's configuration and initial weights from its overrides, `train.init` and its workdir."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxsyn.checkpointing import export_metadata
from jaxsyn.checkpointing.finetuned_weights import FinetunedWeights, open_finetuned_weights
from jaxsyn.checkpointing.model_files import ModelFiles
from jaxsyn.checkpointing.workdir import Workdir
from jaxsyn.config import resolution
from jaxsyn.config.schema import Algorithm, Config, validate_settings
from jaxsyn.errors import UserError
from jaxsyn.system import System

ConfigOverrides = Sequence[Mapping[str, Any]]  # in order of increasing precedence

_INHERITED_KEY_PREFIXES = ("system_message", "model.name", "model.format", "train.method", "postfix.", "lora.")


def has_override(config_overrides: ConfigOverrides, config_key: str) -> bool:
    """Returns whether any of `config_overrides` sets the dotted `config_key`."""
    return any(config_key in validate_settings(settings) for settings in config_overrides)


def resolve_initial_system(
    algorithm: Algorithm, config_overrides: ConfigOverrides, workdir: Workdir
) -> tuple[Config, System]:
    """Returns the resolved config, and the base model with the weights of `train.init` if that key is set.

    Raises:
        UserError: If the config conflicts with `train.init` or with the run in `workdir`.
    """
    config = resolution.resolve_config(algorithm, *config_overrides)
    initial_weights = None
    if config.train.init:
        initial_weights = open_finetuned_weights(config.train.init)
        if initial_weights.path == workdir.path:
            raise UserError(f"train.init and --workdir are both {workdir.path}; they must be different directories")
        inherited_settings = {
            config_key: config_value
            for config_key, config_value in initial_weights.settings.items()
            if config_key.startswith(_INHERITED_KEY_PREFIXES)
        }
        config = resolution.resolve_config(algorithm, inherited_settings, *config_overrides)
        _check_adapter_is_compatible(config, initial_weights)

    stored_config = workdir.read_config() if workdir.has_run_metadata() else None
    if stored_config and config.grpo.minutes:  # the first launch chose the steps, possibly on other hardware
        config = config.replace_step_count(stored_config.train.steps)
    # `create_run_plan` checks `system_message` later, because the model or the rows may supply its value.
    system_message = stored_config.system_message if stored_config else config.system_message
    workdir.check_settings(dataclasses.replace(config, system_message=system_message), algorithm)
    if stored_config and stored_config.model.name == config.model.name:
        # The stored revision is used because the Hub may have a newer revision.
        model_files = ModelFiles(config.model.name, workdir.read_metadata().revision)
    elif initial_weights:
        model_files = initial_weights.open_base_model(config.model.name)
    else:
        model_files = ModelFiles(config.model.name)
    has_system_message = initial_weights or has_override(config_overrides, "system_message")
    if not has_system_message and (metadata := export_metadata.read_export_metadata(model_files.directory)):
        config = dataclasses.replace(config, system_message=metadata.system_message)
    # `model_files.name` is absolute for a local model, so the checkpoint loads from any working directory.
    model_config = dataclasses.replace(config.model, name=model_files.name)
    config = dataclasses.replace(config, model=model_config)
    return config, System(config.model, config.system_message, model_files, initial_weights)


def _check_adapter_is_compatible(config: Config, initial_weights: FinetunedWeights) -> None:
    requested_settings = config.to_settings()
    stored_settings = Config.from_settings(initial_weights.settings).to_settings()
    for config_key in ("train.method", *initial_weights.adapter.structural_keys):
        requested_value = requested_settings[config_key]
        stored_value = stored_settings[config_key]
        if config_key == "lora.targets":
            is_equal = sorted(requested_value) == sorted(stored_value)
        else:
            is_equal = requested_value == stored_value
        if not is_equal:
            raise UserError(
                f"train.init has {config_key}={stored_value!r}, not {requested_value!r}. Omit {config_key} to continue "
                "training that checkpoint, or export the checkpoint and set model.name to the export directory"
            )
