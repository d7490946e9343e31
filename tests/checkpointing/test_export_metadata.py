"""Tests of reading jaxsyn.json."""

import pytest

from jaxsyn.checkpointing.export_metadata import read_export_metadata
from jaxsyn.errors import UserError


@pytest.mark.parametrize(
    ("file_text", "expected_message"),
    [('{"format_version": 2}', "newer jaxsyn"), ('{"format_version": 1}', "is damaged")],
)
def test_read_export_metadata_rejects_invalid_file(tmp_path, file_text, expected_message):
    (tmp_path / "jaxsyn.json").write_text(file_text)
    with pytest.raises(UserError, match=expected_message):
        read_export_metadata(tmp_path)
