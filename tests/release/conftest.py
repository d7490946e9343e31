import tarfile

import pytest

from .commands import ARCHIVE_PATH, read_json


@pytest.fixture(autouse=True)
def release_directory(tmp_path, monkeypatch):
    """A new copy of the files that release 0.1 wrote, as the working directory."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def expected_outputs(release_directory):
    """The outputs that `write_fixtures.py` recorded with release 0.1."""
    return read_json(release_directory / "expected.json")
