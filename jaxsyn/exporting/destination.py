"""Validates and atomically creates the output directory of an export."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxsyn.checkpointing.workdir import Workdir
from jaxsyn.errors import UserError
from jaxsyn.storage import atomic_write, paths


def resolve_output_directory(output: str | Path) -> Path:
    """Returns the absolute path of `output`, after checking that an export to it would overwrite no existing file."""
    output_path = Path(output).expanduser().resolve()
    paths.check_parent_directories(output_path)
    if output_path.exists() and (not output_path.is_dir() or any(output_path.iterdir())):
        raise UserError(f"--output={output} exists and is not an empty directory: choose a new directory")
    if output_path == Path.cwd() or output_path.is_mount():
        raise UserError(f"--output={output} is the current directory or a mount point: choose a new subdirectory")
    for workdir in map(Workdir, output_path.parents):
        if output_path.is_relative_to(workdir.checkpoints_directory) and workdir.has_run_metadata():
            raise UserError(f"--output={output} is inside a training run's checkpoints: choose another directory")
    return output_path


@contextlib.contextmanager
def create_output_directory(output_directory: Path) -> Iterator[Path]:
    """Yields a temporary directory that is renamed to `output_directory` on success. I/O errors become `UserError`."""
    busy_message = f"another export is writing {output_directory}"
    try:
        with atomic_write.create_directory(output_directory, busy_message=busy_message) as temporary_directory:
            yield temporary_directory
    except OSError as error:
        raise UserError(f"cannot write the export {output_directory}, so no files were created: {error}") from None
