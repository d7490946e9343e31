"""The directory of a training run: its stored config and metadata, and the checks for resuming. Imports no JAX."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxsyn.config.schema import Algorithm, Config, Settings, flatten_settings
from jaxsyn.errors import UserError
from jaxsyn.storage import atomic_write, file_lock, versioned_json

FORMAT_VERSION = 1
RUN_FILE_NAME = "run.json"
PARAMS_ITEM_NAME = "weights"  # the Orbax item, and subdirectory of a checkpoint, with the trainable parameters

_CONFIG_FILE_NAME = "config.json"
# Exists while config.json and run.json are written, so that the workdir is usable after a crash between the writes.
_MARKER_FILE_NAME = ".jaxsyn"
_OUTPUT_FILE_NAMES = (
    _CONFIG_FILE_NAME,
    "metrics.jsonl",
    "summary.json",
    "checkpoints",
    "tensorboard",
    "reference",
    "samples",
)
_NFS_CACHE_SECONDS = 70  # NFS clients cache a negative lookup for up to 60 seconds
_MAX_REPORTED_DIFFERENCES = 4
# These keys may change when a run resumes. The model and the data are compared by fingerprint instead of by name.
_RESUME_MUTABLE_KEY_PREFIXES = (
    "algorithm",  # compared as "command"
    "mesh.",
    "eval.",
    "model.name",
    "model.dtype",
    "train.init",
    "train.checkpoint_every",
    "train.micro_batch_tokens",
)
_DATA_SOURCE_KEYS = ("data.train", "data.names", "data.reference")
_JSON_KEYS_BY_FIELD = {
    "algorithm": "stage",
    "base_model_fingerprint": "base_model",
    "revision": "revision",
    "chat_format_fingerprint": "chat_format",
    "training_data_fingerprint": "training_data",
    "reference_data_fingerprint": "reference_data",
    "initial_weights_fingerprint": "initial_weights",
    "total_steps": "steps",
}


@dataclasses.dataclass(frozen=True)
class RunMetadata:
    """The properties of a run that are not derived from its config, as stored in run.json."""

    algorithm: Algorithm
    base_model_fingerprint: str
    revision: str | None  # the Hub commit of the base model; None for a local model
    chat_format_fingerprint: str
    training_data_fingerprint: str
    reference_data_fingerprint: str
    initial_weights_fingerprint: str
    total_steps: int

    def to_json_object(self) -> dict[str, Any]:
        return {json_key: getattr(self, field_name) for field_name, json_key in _JSON_KEYS_BY_FIELD.items()}


class Workdir:
    """The directory of one training run. `path` need not exist."""

    def __init__(self, workdir_path: str | Path) -> None:
        self.path = Path(workdir_path).expanduser().resolve()
        self.checkpoints_directory = self.path / "checkpoints"

    def has_run_metadata(self) -> bool:
        return (self.path / RUN_FILE_NAME).exists()

    def read_config(self) -> Config:
        self._read_run_file()  # checks the format version, since a newer config may have unknown keys
        settings = flatten_settings(self.read_json(_CONFIG_FILE_NAME))
        settings.setdefault("train.truncate", True)  # release 0.1 had no such key, and always truncated
        settings.setdefault("eval.judge", "builtin")  # the only judge of a training run in release 0.1
        return Config.from_settings(settings)

    def read_settings(self) -> Settings:
        """Returns the validated config by dotted key, with defaults for the keys that it omits."""
        return self.read_config().to_settings()

    def read_metadata(self) -> RunMetadata:
        run_fields = self._read_run_file()
        try:
            field_values = {field_name: run_fields[json_key] for field_name, json_key in _JSON_KEYS_BY_FIELD.items()}
        except KeyError as error:
            raise UserError(f"{self.path / RUN_FILE_NAME} is damaged: the key {error} is missing") from None
        return RunMetadata(**field_values)

    def read_max_length(self) -> int | None:
        """Returns the `max_length` that filtered the run's rows, or None if release 0.1 started the run."""
        return self._read_run_file().get("max_length")

    def read_json(self, file_name: str) -> dict[str, Any]:
        return versioned_json.read_json_object(self.path / file_name)

    def get_step_directory(self, step: int) -> Path:
        return self.checkpoints_directory / str(step)

    def list_checkpoint_steps(self) -> list[int]:
        """Returns the sorted steps of the complete checkpoints. The name of a partial checkpoint has a suffix."""
        directory_names = (step_directory.name for step_directory in self.checkpoints_directory.glob("*"))
        return sorted(int(directory_name) for directory_name in directory_names if directory_name.isdigit())

    def check_settings(self, config: Config, algorithm: Algorithm) -> None:
        """Raises `UserError` if the directory has a run with other settings, or files that a run would overwrite."""
        if self.has_run_metadata():
            stored_settings = _get_immutable_settings(self.read_config(), self.read_metadata().algorithm)
            differences = [
                f"{config_key} is {stored_settings[config_key]!r} in the workdir and {config_value!r} in this command"
                for config_key, config_value in _get_immutable_settings(config, algorithm).items()
                if stored_settings[config_key] != config_value
            ]
            self._raise_on_differences(differences)
        elif file_names := self._find_conflicting_files():
            raise UserError(
                f"{self.path} contains {file_names[0]}, but no jaxsyn run: choose an empty or new --workdir"
            )

    def check_metadata(self, metadata: RunMetadata) -> None:
        """Raises `UserError` if the directory has a run whose metadata differs in any field except `revision`."""
        if self.has_run_metadata():
            stored_values = self.read_metadata().to_json_object()
            differences = [
                f"not the same {json_key.replace('_', ' ')} ({json_key} is {stored_values[json_key]!r} in "
                f"{RUN_FILE_NAME} and {metadata_value!r} in this command)"
                for json_key, metadata_value in metadata.to_json_object().items()
                if json_key != "revision" and stored_values[json_key] != metadata_value
            ]
            self._raise_on_differences(differences)

    def check_shared_file_system(self, config: Config, metadata: RunMetadata) -> None:
        """Checks that this process reads the run that process 0 wrote in `lock_workdir`."""
        deadline = time.monotonic() + _NFS_CACHE_SECONDS
        while not self.has_run_metadata():
            if time.monotonic() > deadline:
                raise UserError(
                    f"--workdir={self.path} must be the same directory, on a shared file system, for every process"
                )
            time.sleep(1)
        self.check_settings(config, metadata.algorithm)
        self.check_metadata(metadata)

    @contextlib.contextmanager
    def lock_workdir(self, config: Config, metadata: RunMetadata, max_length: int) -> Iterator[None]:
        """Locks and validates the workdir, and writes config.json and run.json. A resumed run ignores `max_length`."""
        with file_lock.hold_lock(self.path / ".lock", busy_message=f"another process is training in {self.path}"):
            self.check_settings(config, metadata.algorithm)
            self.check_metadata(metadata)
            run_fields = metadata.to_json_object()
            run_fields["max_length"] = self.read_max_length() if self.has_run_metadata() else max_length
            marker_path = self.path / _MARKER_FILE_NAME
            marker_path.touch()
            atomic_write.write_json(self.path / _CONFIG_FILE_NAME, dataclasses.asdict(config))
            versioned_json.write_versioned_json(self.path / RUN_FILE_NAME, run_fields, version=FORMAT_VERSION)
            marker_path.unlink()
            yield

    def _read_run_file(self) -> dict[str, Any]:
        return versioned_json.read_versioned_json(self.path / RUN_FILE_NAME, version=FORMAT_VERSION)

    def _find_conflicting_files(self) -> list[str]:
        """Returns the existing files that a run would overwrite. Other files, such as a job's log, are allowed."""
        if (self.path / _MARKER_FILE_NAME).exists():
            return []
        return [file_name for file_name in _OUTPUT_FILE_NAMES if (self.path / file_name).exists()]

    def _raise_on_differences(self, differences: list[str]) -> None:
        if not differences:
            return
        difference_summary = "; ".join(differences[:_MAX_REPORTED_DIFFERENCES])
        error_message = (
            f"{self.path} contains a different run: {difference_summary}. Choose another --workdir. That run's "
            f"settings are --config={self.path / _CONFIG_FILE_NAME}."
        )
        if self.list_checkpoint_steps():
            error_message += f" To start from that run's weights, also pass --config.train.init={self.path}"
        raise UserError(error_message)


def _get_immutable_settings(config: Config, algorithm: Algorithm) -> Settings:
    """Returns the settings that must not change when a run resumes, with `algorithm` under the key "command"."""
    settings = {
        config_key: config_value
        for config_key, config_value in config.to_settings().items()
        if not config_key.startswith(_RESUME_MUTABLE_KEY_PREFIXES) and config_key not in _DATA_SOURCE_KEYS
    }
    return {"command": algorithm} | settings
