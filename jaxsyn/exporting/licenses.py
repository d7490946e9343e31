"""Copies the base model's license, notice and use policy, which licenses such as Llama's require in a derivative."""

import logging
import shutil
from pathlib import Path

from jaxsyn.checkpointing.model_files import ModelFiles

logger = logging.getLogger(__name__)

_NAME_PREFIXES = ("LICENSE", "LICENCE", "NOTICE", "USE_POLICY")


def copy_license_files(model_files: ModelFiles, output_directory: Path) -> None:
    """Copies the files whose names start with one of `_NAME_PREFIXES`, in any case, to `output_directory`."""
    if not model_files.is_local:
        _download_license_files(model_files)
    for file_path in model_files.directory.iterdir():
        if file_path.name.upper().startswith(_NAME_PREFIXES) and file_path.is_file():
            shutil.copyfile(file_path, output_directory / file_path.name)


def _download_license_files(model_files: ModelFiles) -> None:
    """Downloads the license files to the snapshot directory, because `ModelFiles` does not download license files."""
    import huggingface_hub

    # The Hub's patterns are case-sensitive.
    allow_patterns = ["".join(f"[{letter}{letter.lower()}]" for letter in prefix) + "*" for prefix in _NAME_PREFIXES]
    allow_patterns.append("config.json")  # already cached; the client warns when no file matches
    try:
        huggingface_hub.snapshot_download(
            model_files.name, revision=model_files.revision, allow_patterns=allow_patterns
        )
    except Exception as error:  # the Hub client and its HTTP library have no common exception class
        logger.warning(
            "Cannot download the license files of %s (%s). Copy them into the export before you distribute it.",
            model_files.name,
            str(error).strip().partition("\n")[0],
        )
