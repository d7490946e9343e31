"""Kernel selection for each backend."""

import pytest

from jaxsyn.kernels.cpu import CpuKernels
from jaxsyn.kernels.gpu import GpuKernels
from jaxsyn.kernels.selection import select_kernels
from jaxsyn.runtime.backend import GB, create_cpu_backend, create_gpu_backend


@pytest.mark.parametrize(
    ("backend_options", "head_dim", "dtype", "expected_implementation"),
    [
        ({}, 128, "bfloat16", "cudnn"),
        ({}, 128, "float32", None),
        ({}, 256, "bfloat16", None),
        ({}, 12, "bfloat16", None),
        ({"has_bfloat16": False}, 64, "bfloat16", None),
        ({"flash_implementation": None}, 64, "bfloat16", None),
        ({"flash_implementation": "xla"}, 12, "float32", "xla"),
    ],
)
def test_select_kernels_uses_flash_attention_where_supported(backend_options, head_dim, dtype, expected_implementation):
    actual = select_kernels(create_gpu_backend(1, 80 * GB, **backend_options), head_dim=head_dim, dtype=dtype)
    expected = GpuKernels(flash_implementation=expected_implementation)
    assert actual == expected
    assert hash(actual) == hash(expected)


def test_select_kernels_does_not_copy_sharded_operands_on_cpu():
    kernels = select_kernels(create_cpu_backend(4, GB), head_dim=64, dtype="bfloat16")
    assert isinstance(kernels, CpuKernels)
    assert not kernels.copies_transposed_operands
