"""Tests of reading safetensors and PyTorch .bin files."""

import os

import numpy as np
import pytest
import safetensors.torch
import torch

from jaxsyn.checkpointing.tensor_files import read_tensor_index
from jaxsyn.errors import UserError

COMMON_DTYPES = ["float32", "bfloat16", "int8", "uint8", "int32", "bool"]


@pytest.mark.parametrize(
    ("file_name", "save_tensors", "dtypes"),
    [
        ("model.safetensors", safetensors.torch.save_file, [*COMMON_DTYPES, "float8_e4m3fn", "float8_e5m2"]),
        ("pytorch_model.bin", torch.save, COMMON_DTYPES),
    ],
)
def test_read_tensor_index_returns_tensors_of_every_dtype(tmp_path, file_name, save_tensors, dtypes):
    expected = {dtype: torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)) for dtype in dtypes}
    save_tensors(expected, tmp_path / file_name)
    actual = read_tensor_index(tmp_path / file_name)
    assert actual.keys() == expected.keys()
    for dtype, tensor in actual.items():
        assert tensor.dtype.name == dtype
        np.testing.assert_array_equal(tensor.read_array().astype(np.float32), expected[dtype].float())


def test_read_tensor_index_rejects_sub_byte_dtype(tmp_path):
    header = b'{"weight": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}'
    weight_path = tmp_path / "model.safetensors"
    weight_path.write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(UserError, match=r"weight in .* unsupported dtype F4"):
        read_tensor_index(weight_path)


def test_read_tensor_index_rejects_truncated_file(tmp_path):
    weight_path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"weight": torch.zeros(100)}, weight_path)
    os.truncate(weight_path, 200)
    with pytest.raises(UserError, match="download it again"):
        read_tensor_index(weight_path)


def test_read_tensor_index_does_not_run_pickled_code(tmp_path):
    marker_directory = tmp_path / "marker"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    torch.save({"weight": DirectoryCreator()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="mkdir"):
        read_tensor_index(tmp_path / "pytorch_model.bin")
    assert not marker_directory.exists()
