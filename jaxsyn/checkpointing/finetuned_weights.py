"""Fine-tuned weights and their settings, from a training workdir or a PEFT directory. Imports JAX only to restore."""

import abc
import dataclasses
import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from jaxsyn.checkpointing import export_metadata, peft_config
from jaxsyn.checkpointing.model_files import ModelFiles
from jaxsyn.checkpointing.peft_adapter import PeftAdapter
from jaxsyn.checkpointing.workdir import PARAMS_ITEM_NAME, Workdir
from jaxsyn.config.constants import DEFAULT_SYSTEM_MESSAGE
from jaxsyn.config.schema import (
    Algorithm,
    DataConfig,
    LoraConfig,
    ModelConfig,
    PostfixConfig,
    Settings,
    validate_settings,
)
from jaxsyn.errors import UserError
from jaxsyn.models.adapters import Adapter, create_adapter
from jaxsyn.storage.fingerprint import compute_fingerprint, compute_source_fingerprint

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jaxsyn.runtime.sharding import Params

logger = logging.getLogger(__name__)

ConfigSection = TypeVar("ConfigSection")

_UNKNOWN_MODEL_NAME = "an unnamed model"


@dataclasses.dataclass(frozen=True)
class TrainingProgress:
    """The step of a checkpoint, and the number of steps in its run. The field names are keys in results.json."""

    step: int
    total_steps: int

    @property
    def is_finished(self) -> bool:
        return self.step >= self.total_steps

    def format_warning(self, checkpoint_name: str) -> str:
        return (
            f"{checkpoint_name} is unfinished: these weights are from step {self.step:,} of {self.total_steps:,}. "
            "Rerun its training command to resume."
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FinetunedWeights(abc.ABC):
    """The trainable parameters of an adapter, on disk.

    Attributes:
        path: The workdir or PEFT directory.
        settings: The validated settings by dotted key. A PEFT directory has only `system_message`, `model.name`,
            `model.format`, `train.method` and the `lora` section.
        fingerprint: A hash that changes with the weights.
        base_fingerprint: The `ModelFiles.fingerprint` of the base model, if it was recorded.
        revision: The Hub commit of the base model, if it was recorded.
        algorithm: The training command; None for a PEFT directory.
        progress: The step of the checkpoint; None for a PEFT directory.
    """

    path: Path
    settings: Settings = dataclasses.field(repr=False)
    fingerprint: str
    base_fingerprint: str | None
    revision: str | None
    algorithm: Algorithm | None = None
    progress: TrainingProgress | None = None

    @property
    def system_message(self) -> str:
        return self.settings["system_message"]

    @property
    def model_config(self) -> ModelConfig:
        return self._build_section(ModelConfig, "model.")

    @property
    def lora_config(self) -> LoraConfig:
        return self._build_section(LoraConfig, "lora.")

    @property
    def data_config(self) -> DataConfig:
        return self._build_section(DataConfig, "data.")

    @functools.cached_property
    def adapter(self) -> Adapter:
        postfix_config = self._build_section(PostfixConfig, "postfix.")
        return create_adapter(self.settings["train.method"], postfix_config, self.lora_config)

    def open_base_model(self, model_name: str | None = None) -> ModelFiles:
        """Returns the files of the recorded base model and revision, or of `model_name` if it is another model."""
        recorded_name = self.model_config.name
        if model_name not in (None, recorded_name):
            return ModelFiles(str(model_name))
        if recorded_name == _UNKNOWN_MODEL_NAME:
            raise UserError(f"{self.path} has no base_model_name_or_path: pass --model or model.name")
        return ModelFiles(recorded_name, self.revision)

    def check_base_model(self, base_model_files: ModelFiles) -> None:
        """Raises `UserError` if these weights were trained on a different model from `base_model_files`."""
        if self.base_fingerprint not in (None, base_model_files.fingerprint):
            raise UserError(
                f"{self.path} was fine-tuned on {self.model_config.name}, but {base_model_files.name} now has other "
                "weights: pass the original base model as --model or model.name"
            )

    def restore_params(self, base_model_files: ModelFiles, mesh: "Mesh", dtype: str = "float32") -> "Params":
        """Checks `base_model_files`, and returns the trainable parameters in `dtype`, sharded over `mesh`."""
        import jax

        from jaxsyn.runtime.sharding import get_sharding

        self.check_base_model(base_model_files)
        array_specs = {
            parameter_path: jax.ShapeDtypeStruct(
                parameter_spec.shape,
                dtype,
                sharding=get_sharding(mesh, parameter_spec.logical_axes, parameter_spec.shape),
            )
            for parameter_path, parameter_spec in self.adapter.get_trainable_specs(
                base_model_files.architecture
            ).items()
        }
        return self._restore_arrays(array_specs)

    def read_params(self, base_model_files: ModelFiles) -> dict[str, np.ndarray]:
        """Returns the trainable parameters for `base_model_files` as float32 NumPy arrays, by path."""
        parameter_specs = self.adapter.get_trainable_specs(base_model_files.architecture)
        return {
            parameter_path: self.read_parameter(parameter_path, parameter_spec.shape)
            for parameter_path, parameter_spec in parameter_specs.items()
        }

    @abc.abstractmethod
    def read_parameter(self, parameter_path: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the parameter at `parameter_path` as a float32 NumPy array of `shape`, without importing JAX."""

    @abc.abstractmethod
    def _restore_arrays(self, array_specs: dict[str, Any]) -> "Params":
        """Returns device arrays with the shapes, dtypes and shardings of `array_specs`."""

    def _build_section(self, section_class: type[ConfigSection], key_prefix: str) -> ConfigSection:
        section_keys = [config_key for config_key in self.settings if config_key.startswith(key_prefix)]
        return section_class(
            **{config_key.removeprefix(key_prefix): self.settings[config_key] for config_key in section_keys}
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _OrbaxWeights(FinetunedWeights):
    step_directory: Path

    def read_parameter(self, parameter_path: str, shape: tuple[int, ...]) -> np.ndarray:
        # An Orbax partial restore would import JAX and initialize its backend, which `export` does not otherwise need.
        import tensorstore

        item_store = {"driver": "file", "path": f"{self.step_directory / PARAMS_ITEM_NAME}/"}
        array_store = {"driver": "ocdbt", "base": item_store, "path": parameter_path.replace("/", ".")}
        try:
            array = tensorstore.open({"driver": "zarr", "kvstore": array_store}, read=True, shape=shape).result()
            return array.read().result()
        except ValueError as error:
            raise UserError(
                f"cannot read {parameter_path} from the checkpoint {self.step_directory}: {str(error)[:300]}"
            ) from None

    def _restore_arrays(self, array_specs: dict[str, Any]) -> "Params":
        from jaxsyn.checkpointing import manager

        return manager.restore_item(self.step_directory, PARAMS_ITEM_NAME, array_specs)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _PeftWeights(FinetunedWeights):
    peft_adapter: PeftAdapter = dataclasses.field(repr=False)

    def check_base_model(self, base_model_files: ModelFiles) -> None:
        self.peft_adapter.check_architecture(base_model_files.architecture)
        super().check_base_model(base_model_files)

    def read_parameter(self, parameter_path: str, shape: tuple[int, ...]) -> np.ndarray:
        return self.peft_adapter.read_parameter(parameter_path, shape)

    def _restore_arrays(self, array_specs: dict[str, Any]) -> "Params":
        from jaxsyn.runtime.sharding import shard_array

        return {
            parameter_path: shard_array(
                self.read_parameter(parameter_path, array_spec.shape).astype(array_spec.dtype), array_spec.sharding
            )
            for parameter_path, array_spec in array_specs.items()
        }


def open_finetuned_weights(checkpoint_directory: str | Path) -> FinetunedWeights:
    """Opens the last checkpoint of a training workdir, or a PEFT LoRA directory, without reading the weights."""
    workdir = Workdir(checkpoint_directory)
    if not workdir.path.is_dir():
        raise UserError(f"no such checkpoint directory: {checkpoint_directory}")
    if workdir.has_run_metadata():
        return _open_workdir(workdir)
    if (workdir.path / peft_config.FILE_NAME).exists():
        return _open_peft_directory(workdir.path)
    error_message = (
        f"{checkpoint_directory} is not a training workdir or PEFT directory: it has no run.json or "
        f"{peft_config.FILE_NAME}"
    )
    if (workdir.path / "config.json").exists():
        error_message += "; pass a complete model as --model or model.name"
    raise UserError(error_message)


def _open_workdir(workdir: Workdir) -> FinetunedWeights:
    settings = workdir.read_settings()
    metadata = workdir.read_metadata()
    if not (checkpoint_steps := workdir.list_checkpoint_steps()):
        raise UserError(f"{workdir.path} has no checkpoint yet: run its training command again")
    progress = TrainingProgress(checkpoint_steps[-1], metadata.total_steps)
    if not progress.is_finished:
        logger.warning("%s", progress.format_warning(str(workdir.path)))
    step_directory = workdir.get_step_directory(progress.step)
    return _OrbaxWeights(
        path=workdir.path,
        settings=settings,
        # The manifest lists the data files, whose names are unique to each save.
        fingerprint=compute_source_fingerprint(step_directory / PARAMS_ITEM_NAME / "manifest.ocdbt"),
        base_fingerprint=metadata.base_model_fingerprint,
        revision=metadata.revision,
        algorithm=metadata.algorithm,
        progress=progress,
        step_directory=step_directory,
    )


def _open_peft_directory(adapter_directory: Path) -> FinetunedWeights:
    peft_adapter = PeftAdapter(adapter_directory)
    peft_options = peft_adapter.config.peft_options
    metadata = export_metadata.read_export_metadata(adapter_directory)
    settings = {
        "system_message": metadata.system_message if metadata else DEFAULT_SYSTEM_MESSAGE,
        "model.name": peft_options.get("base_model_name_or_path") or _UNKNOWN_MODEL_NAME,
        "model.format": metadata.format if metadata else "auto",
    }
    return _PeftWeights(
        path=adapter_directory,
        settings=validate_settings(settings | peft_adapter.to_settings()),
        fingerprint=compute_fingerprint(peft_options, compute_source_fingerprint(peft_adapter.weight_path)),
        base_fingerprint=metadata.base_fingerprint if metadata else None,
        revision=peft_options.get("revision"),
        peft_adapter=peft_adapter,
    )
