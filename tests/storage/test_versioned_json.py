"""Tests of JSON files with a format version."""

import json

import pytest

from jaxsyn.errors import UserError
from jaxsyn.storage.versioned_json import read_versioned_json, write_versioned_json


def test_versioned_json_round_trips(tmp_path):
    json_path = tmp_path / "run.json"
    write_versioned_json(json_path, {"steps": 3}, version=1)
    assert json.loads(json_path.read_text()) == {"format_version": 1, "steps": 3}
    assert read_versioned_json(json_path, version=1) == {"steps": 3}


@pytest.mark.parametrize(
    ("file_content", "remedy_hint", "expected_message"),
    [
        ('{"format_version": 2}', "", "run.json has format version 2, .* version 1; install a newer jaxsyn"),
        ("{}", "rerun the command", "format version None, .*; rerun the command"),
        ('{"format_ver', "", "run.json is damaged"),
        ("[1]", "", "run.json is damaged: expected a JSON object, not list"),
    ],
)
def test_read_versioned_json_rejects_invalid_content(tmp_path, file_content, remedy_hint, expected_message):
    json_path = tmp_path / "run.json"
    json_path.write_text(file_content)
    with pytest.raises(UserError, match=expected_message):
        read_versioned_json(json_path, version=1, remedy_hint=remedy_hint)
