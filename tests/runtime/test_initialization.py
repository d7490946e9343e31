"""Tests of GPU-related process settings, and of the modules that must be importable without JAX."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from jaxsyn.errors import UserError
from jaxsyn.runtime import initialization


def test_report_unused_gpu_warns_or_raises_unless_cpu_is_selected(tmp_path, caplog):
    with mock.patch.object(initialization, "_NVIDIA_DEVICE_FILES", [tmp_path]), mock.patch.dict(os.environ, clear=True):
        initialization.report_unused_gpu()
        assert "jax[cuda" in caplog.text
        os.environ["SLURM_JOB_GPUS"] = "0"
        with pytest.raises(UserError, match="detects only the CPU"):
            initialization.report_unused_gpu()
        os.environ["JAX_PLATFORMS"] = "cpu"
        initialization.report_unused_gpu()
        assert len(caplog.records) == 1


@pytest.mark.parametrize(
    "environment", [{}, {"XLA_CLIENT_MEM_FRACTION": "0.5"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}]
)
def test_set_gpu_memory_fraction_preserves_user_setting(environment):
    with mock.patch.dict(os.environ, environment, clear=True):
        initialization.set_gpu_memory_fraction()
        assert dict(os.environ) == (environment or {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"})


def test_planning_modules_and_limit_malloc_arenas_do_not_import_jax():
    script = (
        "import sys, jaxsyn.models.adapters, jaxsyn.models.memory, jaxsyn.runtime.distributed;"
        "from jaxsyn.runtime import initialization; initialization.limit_malloc_arenas();"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
