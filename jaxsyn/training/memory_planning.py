"""Selection of the mesh, micro-batch size and rematerialization that fit in device memory. Imports no JAX."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from jaxsyn.config.schema import MeshConfig
from jaxsyn.errors import UserError
from jaxsyn.runtime import partitioning
from jaxsyn.runtime.backend import GB, BackendConfig
from jaxsyn.runtime.partitioning import MeshShape
from jaxsyn.training.memory_estimate import MemoryPlan, TrainingWorkload, estimate_memory

_SAVED_TOKENS_DECREMENT = 256  # the granularity of the search for `MemoryPlan.remat_token_threshold`
_MAX_MICRO_BATCH_HALVINGS = 5
_MAX_DEVICE_COUNT_DOUBLINGS = 8


class InsufficientMemoryError(UserError):
    """The error for a run that exceeds the device memory with every mesh and micro-batch size."""


def plan_memory(workload: TrainingWorkload, backend: BackendConfig) -> MemoryPlan:
    """Returns the fastest feasible plan: without remat if possible, then the least FSDP, then the most tokens.

    Raises:
        InsufficientMemoryError: No plan is feasible.
        UserError: `workload.mesh` is incompatible with the model or the device count.
    """
    candidate_plans = list(_iter_candidate_plans(workload, backend))
    for plan in candidate_plans:
        if plan.is_feasible:
            return _maximize_saved_tokens(plan, workload, backend) if plan.uses_remat else plan
    smallest_plan = min(candidate_plans, key=lambda plan: plan.total_bytes)
    raise InsufficientMemoryError(
        f"this run does not fit: it needs {smallest_plan.total_bytes / GB:.1f} GB on each of {backend.device_count} "
        f"{backend.device_label}(s) ({smallest_plan.format_breakdown()}), and "
        f"{smallest_plan.available_bytes / GB:.1f} GB are usable. "
        f"Try {' or '.join(_iter_memory_suggestions(workload, backend))}."
    )


def find_min_device_count(workload: TrainingWorkload, backend: BackendConfig) -> int | None:
    """Returns the minimum `backend.device_count` with a feasible plan for `workload`, or None if no candidate fits.

    The candidates are the product of the axes that `workload.mesh` fixes, times a power of two.
    """
    fixed_device_count = math.prod(axis_size or 1 for axis_size in dataclasses.astuple(workload.mesh))
    for exponent in range(_MAX_DEVICE_COUNT_DOUBLINGS + 1):
        device_count = fixed_device_count * 2**exponent
        candidate_backend = dataclasses.replace(backend, device_count=device_count)
        with contextlib.suppress(UserError):  # `workload.mesh` is incompatible with `device_count`
            if any(plan.is_feasible for plan in _iter_candidate_plans(workload, candidate_backend)):
                return device_count
    return None


def _maximize_saved_tokens(plan: MemoryPlan, workload: TrainingWorkload, backend: BackendConfig) -> MemoryPlan:
    """Increases `plan.remat_token_threshold` to the memory limit, since few micro-batches reach `peak_tokens`."""
    for token_count in range(plan.peak_tokens - _SAVED_TOKENS_DECREMENT, 0, -_SAVED_TOKENS_DECREMENT):
        short_workload = dataclasses.replace(
            workload, max_sequence_length=min(workload.max_sequence_length, token_count)
        )
        short_plan = estimate_memory(
            short_workload, backend, plan.mesh_shape, micro_batch_tokens=token_count, uses_remat=False
        )
        if short_plan.is_feasible and token_count >= backend.row_tokens:
            activation_bytes = max(plan.activation_bytes, short_plan.activation_bytes)
            return dataclasses.replace(plan, remat_token_threshold=token_count, activation_bytes=activation_bytes)
    return plan


def _iter_memory_suggestions(workload: TrainingWorkload, backend: BackendConfig) -> Iterator[str]:
    """Yields the changes that would reduce the memory use per device, for the error message."""
    default_mesh_workload = dataclasses.replace(workload, mesh=MeshConfig())
    if backend.has_shared_memory:
        yield "a GPU"
    elif device_count := find_min_device_count(default_mesh_workload, backend):
        mesh_note = "" if workload.mesh == MeshConfig() else " with the default mesh"
        yield f"{device_count} such device(s){mesh_note}"
    if workload.adapter.trains_base_weights:
        yield "train.method=lora"
    elif workload.model.quantization != "int4":
        yield "model.quantization=int4"
    if backend.resolve_dtype(workload.model.dtype) == "float32":
        yield "model.dtype=bfloat16"
    yield "a lower train.micro_batch_tokens" if workload.micro_batch_tokens else "a lower train.max_length"
    yield "a smaller model"


def _iter_candidate_plans(workload: TrainingWorkload, backend: BackendConfig) -> Iterator[MemoryPlan]:
    """Yields a plan for each combination of remat, mesh shape and micro-batch size, fastest first."""
    for uses_remat in (False, True):
        for mesh_shape in _list_mesh_shapes(workload, backend.device_count):
            for token_count in _list_micro_batch_sizes(workload, backend):
                yield estimate_memory(
                    workload, backend, mesh_shape, micro_batch_tokens=token_count, uses_remat=uses_remat
                )


def _list_micro_batch_sizes(workload: TrainingWorkload, backend: BackendConfig) -> list[int]:
    if workload.micro_batch_tokens:
        return [workload.micro_batch_tokens]
    token_counts = [backend.device_tokens // 2**exponent for exponent in range(_MAX_MICRO_BATCH_HALVINGS + 1)]
    min_token_count = workload.padded_sequence_length
    return [token_count for token_count in token_counts if token_count >= min_token_count] or [backend.device_tokens]


def _list_mesh_shapes(workload: TrainingWorkload, device_count: int) -> list[MeshShape]:
    """Returns the mesh shapes of `device_count` devices that match `workload.mesh`, in order of increasing FSDP."""
    mesh, architecture = workload.mesh, workload.architecture
    tensor_size = mesh.tensor or 1
    if mesh.data and mesh.fsdp and not mesh.tensor:
        tensor_size = max(device_count // (mesh.data * mesh.fsdp), 1)
    if not architecture.supports_tensor_parallelism(tensor_size):
        raise UserError(
            f"mesh.tensor={tensor_size} must divide the model's {architecture.num_key_value_heads} key-value heads "
            f"and its intermediate size of {architecture.intermediate_size}"
        )
    mesh_shapes = []
    for fsdp_size in partitioning.list_divisors(device_count):
        data_size, remainder = divmod(device_count, fsdp_size * tensor_size)
        if not remainder and mesh.data in (None, data_size) and mesh.fsdp in (None, fsdp_size):
            mesh_shapes.append((data_size, fsdp_size, tensor_size))
    if not mesh_shapes:
        axis_sizes = " × ".join(str(axis_size or "auto") for axis_size in dataclasses.astuple(mesh))
        raise UserError(
            f"mesh.data × mesh.fsdp × mesh.tensor ({axis_sizes}) must equal the {device_count} device(s) present: "
            "change or omit these keys"
        )
    return mesh_shapes
