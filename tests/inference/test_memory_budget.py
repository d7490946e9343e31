"""Tests for the division of free memory between prefill batches and the key-value cache."""

import pytest

from jaxsyn.data.packing import Packer
from jaxsyn.inference.memory_budget import limit_prefill_tokens
from jaxsyn.runtime.backend import GB


@pytest.mark.parametrize(
    ("free_bytes", "expected"), [(80 * GB, Packer(2048, 8192)), (8 * GB, Packer(1000, 1000)), (0, Packer(256, 256))]
)
def test_limit_prefill_tokens_bounds_batch_by_free_memory(free_bytes, expected):
    packer = Packer(tokens_per_row=2048, tokens_per_device=8192)
    assert limit_prefill_tokens(packer, entry_bytes=10**6, free_bytes=free_bytes) == expected
