"""Content hashes that are stable across processes and releases."""

import hashlib
import json
from pathlib import Path
from typing import Any

from jaxsyn.storage import json_encoding, paths

_HEX_DIGIT_COUNT = 16


def compute_fingerprint(*values: Any) -> str:
    """Returns a truncated SHA-256 digest of `values`, serialized by `json_encoding.to_json` with sorted keys.

    The field names and values of a dataclass affect the digest. Its class name, module and field order do not.
    """
    json_values = json.loads(json_encoding.to_json(values))
    canonical_json = json.dumps(json_values, sort_keys=True)
    return hashlib.sha256(canonical_json.encode()).hexdigest()[:_HEX_DIGIT_COUNT]


def compute_source_fingerprint(path_or_id: str | Path) -> str:
    """Returns a hash of the file or directory at `path_or_id`, or of the string itself if it is not a local path."""
    source_path = Path(path_or_id).expanduser()
    if source_path.is_dir():
        file_fingerprints = [
            (file_path.relative_to(source_path).as_posix(), compute_source_fingerprint(file_path))
            for file_path in paths.list_visible_files(source_path)
        ]
        return compute_fingerprint(file_fingerprints)
    if source_path.is_file():
        with source_path.open("rb") as source_file:
            return hashlib.file_digest(source_file, "sha256").hexdigest()[:_HEX_DIGIT_COUNT]
    return compute_fingerprint(str(path_or_id))
