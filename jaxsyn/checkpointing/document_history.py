"""training_documents.json: hashes of the documents that a checkpoint was trained on, which `evaluate` excludes."""

from collections.abc import Collection
from pathlib import Path

from jaxsyn.data.documents import Document
from jaxsyn.errors import UserError
from jaxsyn.storage import versioned_json
from jaxsyn.storage.fingerprint import compute_fingerprint

FILE_NAME = "training_documents.json"
FORMAT_VERSION = 1


def get_document_keys(document: Document) -> set[str]:
    """Returns the text hash of `document`, to match a moved file, and its path hash, to match an edited file."""
    return {document.fingerprint, compute_fingerprint(str(document.path.resolve()))}


def read_trained_keys(*checkpoint_directories: Path | None) -> set[str]:
    """Returns the union of the document keys in `checkpoint_directories`, which are workdirs, exports or None."""
    document_keys: set[str] = set()
    for checkpoint_directory in filter(None, checkpoint_directories):
        history_path = checkpoint_directory / FILE_NAME
        if not history_path.exists():
            continue
        history = versioned_json.read_versioned_json(history_path, version=FORMAT_VERSION)
        try:
            document_keys.update(history["keys"])
        except (KeyError, TypeError):
            raise UserError(
                f'{history_path} is damaged: "keys" must be a list of strings, not {history.get("keys")!r}'
            ) from None
    return document_keys


def write_trained_keys(output_directory: Path, document_keys: Collection[str]) -> None:
    """Writes `document_keys` to `output_directory`. Writes no file if `document_keys` is empty."""
    if document_keys:
        versioned_json.write_versioned_json(
            output_directory / FILE_NAME, {"keys": sorted(document_keys)}, version=FORMAT_VERSION
        )
