"""JSON files that record the version of their format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.storage import atomic_write

VERSION_KEY = "format_version"


def write_versioned_json(json_path: str | Path, json_object: Mapping[str, Any], *, version: int) -> None:
    """Atomically writes `json_object` to `json_path`, with `version` under `VERSION_KEY`."""
    atomic_write.write_json(json_path, {VERSION_KEY: version, **json_object})


def read_versioned_json(json_path: Path, *, version: int, remedy_hint: str = "") -> dict[str, Any]:
    """Returns the JSON object in `json_path`, without `VERSION_KEY`.

    Args:
        json_path: The JSON file.
        version: The supported format version.
        remedy_hint: The remedy in the error message for a version mismatch; defaults to upgrading jaxsyn.

    Raises:
        UserError: If the file is not a JSON object, or has a different version.
    """
    json_object = read_json_object(json_path)
    stored_version = json_object.pop(VERSION_KEY, None)
    if stored_version != version:
        raise UserError(
            f"{json_path} has format version {stored_version}, but this release reads version {version}; "
            f"{remedy_hint or 'install a newer jaxsyn'}"
        )
    return json_object


def read_json_object(json_path: Path) -> dict[str, Any]:
    """Returns the JSON object in `json_path`, and raises `UserError` if the file has any other content."""
    try:
        json_object = json.loads(json_path.read_bytes())
    except ValueError as error:
        raise UserError(f"{json_path} is damaged: {error}") from None
    if not isinstance(json_object, dict):
        raise UserError(f"{json_path} is damaged: expected a JSON object, not {type(json_object).__name__}")
    return json_object
