"""Tests of write errors in the output directory of an export."""

import numpy as np
import pytest

from jaxsyn.errors import UserError
from jaxsyn.exporting import destination, shards
from tests.helpers.file_limits import limit_file_size


def test_write_error_includes_output_path_and_leaves_no_files(tmp_path):
    weight = np.zeros((500, 500), np.float32)
    with (
        pytest.raises(UserError, match=r"cannot write the export .*output.*File too large"),
        limit_file_size(weight.nbytes // 2),
        destination.create_output_directory(tmp_path / "output") as temporary_directory,
    ):
        shards.write_shards(temporary_directory, [("weight", weight)])
    assert not list(tmp_path.iterdir())
