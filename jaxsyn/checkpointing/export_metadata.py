"""jaxsyn.json: the metadata of an export that has no field in Hugging Face's formats."""

import dataclasses
from pathlib import Path

from jaxsyn.errors import UserError
from jaxsyn.storage import versioned_json

FILE_NAME = "jaxsyn.json"
FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class ExportMetadata:
    """The content of jaxsyn.json. The field names are the JSON keys.

    Attributes:
        system_message: The default system message.
        format: The `model.format` that the base model was fine-tuned with.
        base_fingerprint: The `ModelFiles.fingerprint` of the base model.
    """

    system_message: str
    format: str
    base_fingerprint: str


def write_export_metadata(export_directory: Path, metadata: ExportMetadata) -> None:
    versioned_json.write_versioned_json(
        export_directory / FILE_NAME, dataclasses.asdict(metadata), version=FORMAT_VERSION
    )


def read_export_metadata(export_directory: Path) -> ExportMetadata | None:
    """Returns the metadata in `export_directory`, or None if jaxsyn did not write that directory."""
    metadata_path = export_directory / FILE_NAME
    if not metadata_path.exists():
        return None
    field_values = versioned_json.read_versioned_json(metadata_path, version=FORMAT_VERSION)
    try:
        return ExportMetadata(**field_values)
    except TypeError as error:
        raise UserError(f"{metadata_path} is damaged: {error}") from None
