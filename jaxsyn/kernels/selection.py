"""Selection of the kernels for a backend."""

import jax

from jaxsyn.kernels.cpu import CpuKernels
from jaxsyn.kernels.gpu import GpuKernels
from jaxsyn.kernels.interface import Kernels
from jaxsyn.runtime.backend import BackendConfig


def select_kernels(backend: BackendConfig, *, head_dim: int, dtype: str) -> Kernels:
    """Returns the fastest kernels on `backend` for a model with heads of size `head_dim` that computes in `dtype`."""
    if backend.platform == "cpu":
        needs_bfloat16_workarounds = jax.__version_info__ < (0, 12)
        return CpuKernels(
            loss_chunk_size=backend.loss_chunk_size,
            uses_uint16_storage=needs_bfloat16_workarounds,
            # With several devices, the copy would all-gather the rows.
            copies_transposed_operands=needs_bfloat16_workarounds and backend.device_count == 1,
        )
    uses_flash_attention = backend.supports_flash_attention(head_dim, dtype)
    return GpuKernels(
        loss_chunk_size=backend.loss_chunk_size,
        flash_implementation=backend.flash_implementation if uses_flash_attention else None,
    )
