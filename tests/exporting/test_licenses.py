"""Tests of copying a Hub model's license files."""

import fnmatch
import types
from unittest import mock

import pytest

from jaxsyn.exporting import licenses

LICENSE_FILE_NAMES = {"LICENSE.txt", "Notice", "USE_POLICY.md"}


@pytest.fixture
def hub_files(tmp_path_factory):
    snapshot_directory = tmp_path_factory.mktemp("snapshot")
    return types.SimpleNamespace(is_local=False, name="owner/model", revision="abc", directory=snapshot_directory)


def test_copy_license_files_downloads_only_license_files(hub_files, tmp_path, monkeypatch):
    def download_snapshot(hub_id, revision, allow_patterns):
        assert (hub_id, revision) == ("owner/model", "abc")
        for pattern in allow_patterns:
            for file_name in fnmatch.filter([*LICENSE_FILE_NAMES, "model.safetensors"], pattern):
                (hub_files.directory / file_name).touch()

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    licenses.copy_license_files(hub_files, tmp_path)
    for license_directory in (hub_files.directory, tmp_path):
        assert {file_path.name for file_path in license_directory.iterdir()} == LICENSE_FILE_NAMES


def test_copy_license_files_logs_failed_download(hub_files, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=ConnectionError("offline")))
    licenses.copy_license_files(hub_files, tmp_path)
    assert "Cannot download the license files of owner/model (offline)" in caplog.text
