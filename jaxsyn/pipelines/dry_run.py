"""Validation and memory planning of a run from config.json, the tokenizer and the data, without weights or writes."""

import dataclasses
import logging
from pathlib import Path

from jaxsyn.checkpointing.workdir import Workdir
from jaxsyn.config import resolution
from jaxsyn.config.schema import Algorithm
from jaxsyn.pipelines import dry_run_formatting, run_plan
from jaxsyn.pipelines.initial_system import ConfigOverrides, has_override
from jaxsyn.pipelines.run_plan import RunPlan
from jaxsyn.runtime import initialization
from jaxsyn.runtime.backend import BackendConfig, create_planned_gpu_backend
from jaxsyn.training import memory_planning
from jaxsyn.training.memory_estimate import MemoryPlan

logger = logging.getLogger(__name__)

_DEFAULT_GPU_MEMORY_GB = 80


@dataclasses.dataclass(frozen=True)
class DryRunReport:
    """A run plan with its memory plan on `backend`. `str()` formats the report."""

    plan: RunPlan
    backend: BackendConfig
    memory_plan: MemoryPlan

    def __str__(self) -> str:
        return dry_run_formatting.format_report(self.plan, self.backend, self.memory_plan)


def build_dry_run_report(
    algorithm: Algorithm,
    config_overrides: ConfigOverrides,
    workdir: str | Path,
    *,
    device_count: int | None = None,
    device_memory_gb: float | None = None,
) -> DryRunReport:
    """Plans a run for `device_count` GPUs of `device_memory_gb`, or for the local devices if both are None.

    Raises:
        UserError: For every config, data or memory error that the run would raise before loading weights.
    """
    requested_backend = None
    if device_count is not None or device_memory_gb is not None:
        requested_backend = create_planned_gpu_backend(
            1 if device_count is None else device_count,
            _DEFAULT_GPU_MEMORY_GB if device_memory_gb is None else device_memory_gb,
        )
    config_overrides = _clear_missing_checkpoint(algorithm, config_overrides)
    plan = run_plan.create_run_plan(algorithm, config_overrides, workdir)
    if requested_backend:
        backend = requested_backend
        plan = plan.fit_to_backend(backend)
    else:
        plan, backend = _fit_to_local_backend(plan)
    memory_plan = memory_planning.plan_memory(plan.get_workload(), backend)
    return DryRunReport(plan, backend, memory_plan)


def _clear_missing_checkpoint(algorithm: Algorithm, config_overrides: ConfigOverrides) -> ConfigOverrides:
    """Unsets a `train.init` that has no checkpoint yet, if `model.name` is set, so that a later run can be planned."""
    checkpoint_path = resolution.resolve_config(algorithm, *config_overrides).train.init
    if not checkpoint_path or not has_override(config_overrides, "model.name"):
        return config_overrides
    workdir = Workdir(checkpoint_path)
    is_missing = not workdir.path.exists() or (workdir.has_run_metadata() and not workdir.list_checkpoint_steps())
    if not is_missing:
        return config_overrides
    logger.warning(
        "train.init: %s has no checkpoint yet, and the run requires a checkpoint. Planning without train.init.",
        checkpoint_path,
    )
    return [*config_overrides, {"train.init": ""}]


def _fit_to_local_backend(plan: RunPlan) -> tuple[RunPlan, BackendConfig]:
    """Plans for the local devices, or for GPUs if the local CPU has too little memory, as on a cluster's login node."""
    local_backend = initialization.initialize_backend()
    try:
        return plan.fit_to_backend(local_backend), local_backend
    except memory_planning.InsufficientMemoryError as error:
        if not local_backend.has_shared_memory:
            raise
        single_gpu_backend = create_planned_gpu_backend(1, _DEFAULT_GPU_MEMORY_GB)
        gpu_count = memory_planning.find_min_device_count(plan.get_workload(), single_gpu_backend)
        if not gpu_count:
            raise
        logger.warning("On this machine, %s", error)
        logger.warning(
            "Planning for %d GB GPUs instead; set --devices and --device_memory to plan for other GPUs.",
            _DEFAULT_GPU_MEMORY_GB,
        )
        gpu_backend = create_planned_gpu_backend(gpu_count, _DEFAULT_GPU_MEMORY_GB)
        return plan.fit_to_backend(gpu_backend), gpu_backend
