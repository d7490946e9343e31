"""Directory listing and path validation."""

from pathlib import Path

from jaxsyn.errors import UserError

_HIDDEN_PREFIXES = (".", "~$")  # Microsoft Office prefixes its lock files with "~$"


def list_visible_files(directory: Path) -> list[Path]:
    """Returns the sorted paths of all files under `directory`, excluding hidden files and hidden directories."""
    return sorted(
        file_path
        for file_path in directory.rglob("*")
        if file_path.is_file()
        and not any(
            path_component.startswith(_HIDDEN_PREFIXES) for path_component in file_path.relative_to(directory).parts
        )
    )


def check_parent_directories(output_path: Path) -> None:
    """Raises `UserError` if an ancestor of `output_path` is a regular file."""
    for ancestor_path in output_path.parents:
        if ancestor_path.is_file():
            raise UserError(
                f"{ancestor_path} is a file, so it cannot be a parent directory of {output_path.name}; change the path"
            )
