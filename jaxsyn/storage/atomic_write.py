"""Atomic writes of files and directories: write to a temporary path, fsync, and rename."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxsyn.storage import file_lock, json_encoding


@contextlib.contextmanager
def open_file(output_path: str | Path) -> Iterator[IO[bytes]]:
    """Yields a temporary binary file that replaces `output_path` on a normal exit, preserving the permissions."""
    output_path = Path(output_path).expanduser().resolve()
    output_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = output_path.with_name(f".{output_path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary_path.open("xb") as temporary_file:
            if output_path.exists():
                shutil.copymode(output_path, temporary_path)
            yield temporary_file
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
        temporary_path.replace(output_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(output_path: str | Path, text: str) -> None:
    """Atomically writes `text` to `output_path` as UTF-8."""
    with open_file(output_path) as output_file:
        output_file.write(text.encode())


def write_json(output_path: str | Path, json_value: Any) -> None:
    """Atomically writes `json_value` to `output_path` as indented JSON."""
    write_text(output_path, json_encoding.to_json(json_value, indent=2) + "\n")


@contextlib.contextmanager
def create_directory(output_directory: Path, *, busy_message: str) -> Iterator[Path]:
    """Yields a temporary directory that is renamed to `output_directory`, unless the context raises.

    Args:
        output_directory: The destination, which must not exist or must be an empty directory.
        busy_message: The error message if another process is creating `output_directory`.

    Raises:
        UserError: If another process is creating `output_directory`.
        OSError: If a write fails, or if `output_directory` is not empty on exit.
    """
    temporary_directory = output_directory.with_name(f".{output_directory.name}.jaxsyn-partial")
    lock_path = Path(f"{temporary_directory}.lock")
    with file_lock.hold_lock(lock_path, busy_message=busy_message, delete_on_release=True):
        try:
            shutil.rmtree(temporary_directory, ignore_errors=True)  # may remain from a killed process
            temporary_directory.mkdir()
            if output_directory.exists():
                shutil.copymode(output_directory, temporary_directory)
            yield temporary_directory
            for file_path in filter(Path.is_file, temporary_directory.rglob("*")):
                with file_path.open("rb") as written_file:
                    os.fsync(written_file.fileno())
            temporary_directory.rename(output_directory)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
