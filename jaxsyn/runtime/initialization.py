"""Process-wide settings of glibc and JAX, and detection of the local backend. JAX is imported on first use."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
from pathlib import Path

from jaxsyn.errors import UserError
from jaxsyn.runtime import backend
from jaxsyn.runtime.backend import GPU_MEMORY_FRACTION, BackendConfig

logger = logging.getLogger(__name__)

_NVIDIA_DEVICE_FILES = ("/dev/nvidia0", "/dev/nvidiactl")
_PRE_AMPERE_CAPABILITY_PREFIXES = ("5.", "6.", "7.")
_MIN_CACHED_COMPILE_SECONDS = 0.05
# The `mallopt` parameters of <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


@functools.cache
def initialize_backend() -> BackendConfig:
    """Applies the process-wide settings, starts JAX, and returns the configuration of its devices.

    Raises:
        UserError: If a Slurm job has GPUs that JAX cannot use, or if a GPU does not report its memory.
    """
    import jax

    set_gpu_memory_fraction()
    limit_malloc_arenas()
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # CPU programs then run on the calling thread
    cpu_features = _read_cpu_features()
    _enable_compilation_cache(cpu_features)
    if jax.default_backend() == "cpu":
        _retain_freed_memory()
        report_unused_gpu()
        host_memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return backend.create_cpu_backend(
            jax.device_count(),
            host_memory_bytes // jax.local_device_count(),
            has_bfloat16=any("bf16" in feature for feature in cpu_features),
        )
    device = jax.local_devices()[0]
    memory_bytes = (device.memory_stats() or {}).get("bytes_limit", 0)
    if not memory_bytes:
        raise UserError(f"JAX reports no memory limit for device {device}: unset XLA_PYTHON_CLIENT_ALLOCATOR")
    compute_capability = str(getattr(device, "compute_capability", ""))
    return backend.create_gpu_backend(
        jax.device_count(),
        memory_bytes,
        has_bfloat16=not compute_capability.startswith(_PRE_AMPERE_CAPABILITY_PREFIXES),
        flash_implementation=backend.get_default_flash_implementation(),
    )


def limit_malloc_arenas() -> None:
    """Restricts glibc to its main arena, the only arena that retains large freed blocks.

    Entry points call this function before the first thread starts, as later threads would reuse that thread's arena.
    """
    _set_malloc_option(_M_ARENA_MAX, 1)


def set_gpu_memory_fraction() -> None:
    """Sets the GPU memory fraction that JAX preallocates, unless it is already set. Must precede JAX's first use."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX fails to start if both variables are set
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))


def report_unused_gpu() -> None:
    """Logs a warning if the machine has an NVIDIA GPU. Requires that JAX has selected the CPU backend.

    Raises:
        UserError: If Slurm allocated GPUs to this job, and the environment does not explicitly select the CPU.
    """
    if os.environ.get("JAX_PLATFORMS") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    message_suffix = (
        "but JAX detects only the CPU. Install the GPU build with `pip install 'jax[cuda13]'` (jaxsyn's cuda extra); "
        "if it is installed, check the driver with nvidia-smi. To select the CPU explicitly, set JAX_PLATFORMS=cpu."
    )
    if os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS"):
        raise UserError(f"Slurm allocated GPUs to this job, {message_suffix}")
    if any(Path(device_file).exists() for device_file in _NVIDIA_DEVICE_FILES):
        logger.warning("This machine has an NVIDIA GPU, %s", message_suffix)


def _retain_freed_memory() -> None:
    """Disables `mmap` and trimming in glibc. Remapping the buffers in every step costs a third of the CPU time."""
    _set_malloc_option(_M_MMAP_MAX, 0)
    _set_malloc_option(_M_TRIM_THRESHOLD, 2**31 - 1)


def _set_malloc_option(option_id: int, option_value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option_id, option_value)


def _read_cpu_features() -> list[str]:
    """Returns the sorted words of the feature line of /proc/cpuinfo, or an empty list if that line is missing."""
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    return next((sorted(line.split()) for line in lines if line.startswith(("flags", "Features"))), [])


def _enable_compilation_cache(cpu_features: list[str]) -> None:
    """Enables JAX's persistent compilation cache, unless `jax_compilation_cache_dir` is already set."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # Compiled code depends on the CPU's features, and nodes with different CPUs may share a home directory.
    feature_hash = hashlib.sha256(" ".join(cpu_features).encode()).hexdigest()[:8]
    cache_root = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    cache_directory = cache_root / "jaxsyn" / f"compiled-{feature_hash}"
    with contextlib.suppress(OSError):  # with a read-only home directory, the cache stays disabled
        cache_directory.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_CACHED_COMPILE_SECONDS)
