"""Tests of atomic file and directory writes."""

import json
import stat

import pytest

from jaxsyn.errors import UserError
from jaxsyn.storage import atomic_write


def test_write_json_creates_parent_directories_and_encodes_nan_as_null(tmp_path):
    output_path = tmp_path / "new" / "metrics.json"
    atomic_write.write_json(output_path, {"loss": float("nan")})
    assert json.loads(output_path.read_text()) == {"loss": None}


def test_write_text_preserves_permissions(tmp_path):
    output_path = tmp_path / "private.txt"
    output_path.touch(mode=0o600)
    atomic_write.write_text(output_path, "new")
    assert output_path.read_text() == "new"
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600


def test_create_directory_renames_on_exit_and_discards_stale_files(tmp_path):
    output_directory = tmp_path / "export"
    stale_directory = tmp_path / ".export.jaxsyn-partial"
    stale_directory.mkdir()
    (stale_directory / "stale.txt").touch()
    with atomic_write.create_directory(output_directory, busy_message="busy") as temporary_directory:
        (temporary_directory / "weights.bin").touch()
        assert not output_directory.exists()
    assert sorted(tmp_path.rglob("*")) == [output_directory, output_directory / "weights.bin"]


def test_create_directory_deletes_all_files_after_exception(tmp_path):
    with (
        pytest.raises(KeyboardInterrupt),
        atomic_write.create_directory(tmp_path / "export", busy_message="busy") as temporary_directory,
    ):
        (temporary_directory / "weights.bin").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


def test_create_directory_does_not_replace_nonempty_directory(tmp_path):
    output_directory = tmp_path / "export"
    with pytest.raises(OSError), atomic_write.create_directory(output_directory, busy_message="busy"):
        output_directory.mkdir()
        (output_directory / "notes.txt").touch()
    assert sorted(tmp_path.rglob("*")) == [output_directory, output_directory / "notes.txt"]


def test_create_directory_rejects_concurrent_writer_without_deleting_files(tmp_path):
    output_directory = tmp_path / "export"
    with atomic_write.create_directory(output_directory, busy_message="busy") as temporary_directory:
        (temporary_directory / "weights.bin").touch()
        with (
            pytest.raises(UserError, match="busy"),
            atomic_write.create_directory(output_directory, busy_message="busy"),
        ):
            pass
    assert (output_directory / "weights.bin").exists()
