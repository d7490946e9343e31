"""The download and validation of a model's files in Hugging Face's format, independent of the model family."""

import abc
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxsyn.checkpointing import tensor_files
from jaxsyn.checkpointing.tensor_files import StoredTensor
from jaxsyn.errors import UserError
from jaxsyn.models.parameter_spec import ParameterSpecs
from jaxsyn.storage import versioned_json

_WEIGHT_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class PretrainedFiles(abc.ABC):
    """The files of a model, from a directory or the Hugging Face Hub. Weights are downloaded on first use.

    Attributes:
        name: The Hub id, or the absolute path of a local model.
        revision: The Hub commit; None for a local model.
        is_local: Whether `name` is a path.
        directory: The model directory, or its snapshot in the Hub cache.
    """

    IS_AUXILIARY = False  # whether the loaded weights are subtracted from the cache budget of every language model

    def __init__(self, model_name: str, revision: str | None, metadata_patterns: Sequence[str]) -> None:
        """Finds the directory `model_name`, or downloads the files that match `metadata_patterns` from the Hub."""
        self.is_local = Path(model_name).expanduser().is_dir()
        if not self.is_local and not self._is_hub_id(model_name):
            raise UserError(
                f"no such model directory: {model_name}. A Hugging Face id has the form owner/model, where owner is "
                "not a local directory"
            )
        if self.is_local:
            self.directory = Path(model_name).expanduser().resolve()
            self.name = str(self.directory)
        else:
            self.name = model_name
            self.directory = self._download_snapshot(revision, metadata_patterns, shows_progress=False)
        self.revision = None if self.is_local else self.directory.name

    @abc.abstractmethod
    def get_parameter_specs(self, *, is_fused: bool = False) -> ParameterSpecs:
        """Returns the parameters that config.json implies. With `is_fused`, fusable weights are concatenated."""

    @functools.cached_property
    def tensors(self) -> dict[str, list[StoredTensor]]:
        """The validated tensors by parameter path: a tensor per layer if stacked, otherwise a single tensor."""
        tensors_by_name: dict[str, StoredTensor] = {}
        for weight_path in self._fetch_weight_files():
            tensors_by_name |= tensor_files.read_tensor_index(weight_path)
        self._inspect_tensors(tensors_by_name)
        return {
            parameter_path: [
                self._get_valid_tensor(tensors_by_name, tensor_name, parameter_spec.layer_shape)
                for tensor_name in parameter_spec.get_hf_names()
            ]
            for parameter_path, parameter_spec in self.get_parameter_specs().items()
        }

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Returns the JSON object in `directory / file_name`, or an empty dictionary if the file does not exist."""
        return versioned_json.read_json_object(self.directory / file_name) if self._has_file(file_name) else {}

    @abc.abstractmethod
    def _inspect_tensors(self, tensors_by_name: dict[str, StoredTensor]) -> None:
        """Applies the family's checks and aliases to `tensors_by_name`, before the specs are matched against it."""

    def _is_hub_id(self, model_name: str) -> bool:
        return bool(_HUB_ID_PATTERN.fullmatch(model_name)) and not Path(model_name).parent.is_dir()

    def format_offline_hint(self) -> str:
        """Returns the last sentence of the error message for a model that is neither cached nor downloadable."""
        return "Without a network connection, pass a local directory."

    def _has_file(self, file_name: str) -> bool:
        return (self.directory / file_name).exists()

    def _get_valid_tensor(
        self, tensors_by_name: dict[str, StoredTensor], tensor_name: str, expected_shape: tuple[int, ...]
    ) -> StoredTensor:
        if tensor_name not in tensors_by_name:
            raise UserError(f"the weights of {self.name} lack the tensor {tensor_name}, which config.json requires")
        tensor = tensors_by_name[tensor_name]
        tensor_files.check_weight_dtype(tensor_name, tensor)
        if tensor.shape != expected_shape:
            raise UserError(
                f"{tensor_name} of {self.name} has shape {tensor.shape}, but config.json implies {expected_shape}"
            )
        return tensor

    def _fetch_weight_files(self) -> list[Path]:
        """Returns the single weight file or its shards, downloading them if necessary. Prefers safetensors."""
        for file_name in _WEIGHT_FILE_NAMES:
            index_file_name = f"{file_name}.index.json"
            self._download_files([file_name, index_file_name])
            if self._has_file(file_name):
                return [self.directory / file_name]
            weight_map = self.read_json(index_file_name).get("weight_map", {})
            if shard_names := sorted(set(weight_map.values())):
                if not all(map(self._has_file, shard_names)):
                    self._download_files(shard_names)
                return [self.directory / shard_name for shard_name in shard_names]
        message = f"{self.name} has no weights: expected {' or '.join(_WEIGHT_FILE_NAMES)}, or their shards"
        raise UserError(message if self.is_local else f"{message}. {self.format_offline_hint()}")

    def _download_files(self, file_names: Sequence[str]) -> None:
        if not self.is_local:
            is_cached = any(self._has_file(file_name) for file_name in file_names if "index" not in file_name)
            self._download_snapshot(self.revision, file_names, shows_progress=not is_cached)

    def _download_snapshot(self, revision: str | None, file_patterns: Sequence[str], *, shows_progress: bool) -> Path:
        """Downloads the files that match `file_patterns` to the Hub cache, and returns the snapshot directory."""
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

        hub_id = self.name
        if shows_progress:
            enable_progress_bars()
        else:
            disable_progress_bars()
        try:
            return Path(snapshot_download(hub_id, revision=revision, allow_patterns=list(file_patterns)))
        except errors.GatedRepoError:
            raise UserError(
                f"{hub_id} is gated: request access at https://huggingface.co/{hub_id}, then run `hf auth login` or "
                "set HF_TOKEN"
            ) from None
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
            raise UserError(
                f"cannot download {hub_id} from the Hugging Face Hub: {str(error).splitlines()[0]}\nCheck the name. "
                f"If the model is gated or private, request access at https://huggingface.co/{hub_id} and run "
                f"`hf auth login`. {self.format_offline_hint()}"
            ) from None
