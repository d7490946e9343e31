"""Resolution of a source argument to local files or to a Hugging Face hub dataset."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.storage import paths

logger = logging.getLogger(__name__)

_TEXT_FORMATS = ("jsonl", "json", "csv", "tsv")
FILE_FORMATS = (*_TEXT_FORMATS, "parquet", "xlsx")
FORMAT_HINT = "use .jsonl, .json, .csv or .tsv (each also with .gz), .parquet or .xlsx"
DOCUMENT_SUFFIXES = (".txt", ".md", ".markdown")
_DOCUMENT_HINT = ". Plain documents are supported by generate, evaluate --task=custom and train's data.reference"

_HUB_ID_PATTERN = re.compile(
    r"(?P<prefix>hf:)?(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[\w.-]+))?(@(?P<split>[\w.-]+))?"
)
_XLSUM_PATTERN = re.compile(r"xlsum:(?P<language>[a-z_]+)(@(?P<split>\w+))?")
_SPLITS_BY_ALIAS = {
    "train": "train",
    "test": "test",
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
}
_METADATA_FILE_NAMES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}


@dataclasses.dataclass(frozen=True)
class HubDataset:
    """A dataset on the Hugging Face hub.

    Attributes:
        repository_id: The repository ID.
        split: The split that the source argument specifies, or None.
        load_options: Additional keyword arguments of `datasets.load_dataset`.
    """

    repository_id: str
    split: str | None
    load_options: dict[str, str]

    def read_rows(self, default_split: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the source location and values of each row of `self.split`, or else of `default_split`."""
        import datasets

        split_name = self.split or default_split
        try:
            rows = datasets.load_dataset(self.repository_id, split=split_name, **self.load_options)
        except Exception as error:  # the hub client, the HTTP client and Arrow have no common exception type
            error_summary = str(error).strip().partition("\n")[0]
            raise UserError(
                f"cannot load the {split_name} split of {self.repository_id} from the Hugging Face hub: "
                f"{error_summary} (without network access, download its files on another machine and pass their path)"
            ) from error
        for row_number, row in enumerate(rows, 1):
            yield f"{self.repository_id}@{split_name}:{row_number}", row


def parse_hub_dataset(data_source: str | Path) -> HubDataset | None:
    """Parses `[hf:]OWNER/NAME[:CONFIG][@SPLIT]` or `xlsum:LANGUAGE[@SPLIT]`, and returns None for a local path."""
    if isinstance(data_source, Path) or Path(data_source).exists():
        return None
    if source_match := _XLSUM_PATTERN.fullmatch(data_source):
        # XL-Sum's main branch contains a loading script, which `datasets` does not support.
        load_options = {"revision": "refs/convert/parquet", "data_dir": source_match["language"]}
        return HubDataset("csebuetnlp/xlsum", source_match["split"], load_options)
    source_match = _HUB_ID_PATTERN.fullmatch(data_source)
    if source_match and (source_match["prefix"] or not _is_probable_path(Path(source_match["name"]))):
        load_options = {"name": source_match["config"]} if source_match["config"] else {}
        return HubDataset(source_match["name"], source_match["split"], load_options)
    return None


def _is_probable_path(candidate_path: Path) -> bool:
    """Returns whether `candidate_path` has a file extension or an existing parent.

    This check prevents a hub request for a mistyped path.
    """
    return (
        candidate_path.parent.is_dir() or candidate_path.suffix[1:].isalpha() or bool(get_file_format(candidate_path))
    )


def get_file_format(file_path: Path) -> str | None:
    """Returns the member of `FILE_FORMATS` that matches the extension of `file_path`, or None."""
    file_name = file_path.name.lower()
    extension = Path(file_name.removesuffix(".gz")).suffix[1:]
    file_format = extension.replace("ndjson", "jsonl")
    supported_formats = _TEXT_FORMATS if file_name.endswith(".gz") else FILE_FORMATS
    return file_format if file_format in supported_formats else None


def is_document_file(file_path: Path) -> bool:
    """Returns whether `file_path` has the extension of a plain-text or Markdown document."""
    return file_path.suffix.lower() in DOCUMENT_SUFFIXES


def get_existing_path(data_source: str | Path) -> Path:
    """Returns `data_source` as a path with "~" expanded, and raises `UserError` if the path does not exist."""
    source_path = Path(data_source).expanduser()
    if not str(data_source) or not source_path.exists():
        is_valid_hub_id = (
            isinstance(data_source, str) and _HUB_ID_PATTERN.fullmatch(data_source) and not get_file_format(source_path)
        )
        hint = f" (for a dataset on the Hugging Face hub, use hf:{data_source})" if is_valid_hub_id else ""
        raise UserError(f"{data_source or 'an empty path'}: no such file or directory{hint}")
    return source_path


def infer_split(relative_path: Path) -> str | None:
    """Returns the split in a path such as `ukrainian_val.jsonl` or `train/0000.parquet`, or None."""
    path_words = re.findall(r"[a-z]+", str(relative_path).lower())
    return next((_SPLITS_BY_ALIAS[word] for word in reversed(path_words) if word in _SPLITS_BY_ALIAS), None)


def list_data_files(data_source: str | Path, split_name: str) -> list[Path]:
    """Returns the data files at `data_source`. Files that are named by split are filtered by `split_name`."""
    source_path = get_existing_path(data_source)
    if source_path.is_dir():
        return _select_split_files(source_path, _find_data_files(source_path), split_name)
    if not get_file_format(source_path):
        hint = _DOCUMENT_HINT if is_document_file(source_path) else ""
        raise UserError(f"{source_path}: not a format that jaxsyn reads rows from; {FORMAT_HINT}{hint}")
    return [source_path]


def _find_data_files(data_directory: Path) -> list[Path]:
    visible_files = paths.list_visible_files(data_directory)
    data_files = [
        file_path
        for file_path in visible_files
        if get_file_format(file_path) and file_path.name not in _METADATA_FILE_NAMES
    ]
    if not data_files:
        hint = _DOCUMENT_HINT if any(map(is_document_file, visible_files)) else ""
        raise UserError(f"{data_directory}: the directory contains no data file; {FORMAT_HINT}{hint}")
    return data_files


def _select_split_files(data_directory: Path, data_files: list[Path], split_name: str) -> list[Path]:
    splits_by_file = {file_path: infer_split(file_path.relative_to(data_directory)) for file_path in data_files}
    canonical_split = _SPLITS_BY_ALIAS.get(split_name, split_name)
    split_files = [file_path for file_path in data_files if splits_by_file[file_path] == canonical_split]
    available_splits = set(filter(None, splits_by_file.values()))
    if not split_files and len(available_splits) > 1:
        raise UserError(
            f"{data_directory} contains {' and '.join(sorted(available_splits))} files but no {split_name} file; "
            "pass the path of the file to read"
        )
    if 0 < len(split_files) < len(data_files):
        logger.info(
            "%s: reading only the %s split (%d of %d files)",
            data_directory,
            split_name,
            len(split_files),
            len(data_files),
        )
    return split_files or data_files
