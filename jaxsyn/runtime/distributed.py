"""Detection, start-up and host-level collectives of a multi-process job. JAX is imported on first use.

Only command-line flags or Slurm's environment variables define a cluster; there is no network discovery.
"""

import contextlib
import dataclasses
import json
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxsyn.errors import TrainingInterrupted, UserError
from jaxsyn.runtime.backend import BackendConfig

logger = logging.getLogger(__name__)

_INITIALIZATION_TIMEOUT_SECONDS = 900  # each process reads and validates the data before it connects
_HEARTBEAT_TIMEOUT_SECONDS = 60  # all processes exit if any process sends no heartbeat for this duration
_MIN_COORDINATOR_PORT = 61_000  # above Linux's ephemeral port range
_COORDINATOR_PORT_COUNT = 4507
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_MEBIBYTE = 2**20


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """The arguments of `jax.distributed.initialize` for one process.

    Attributes:
        coordinator: The host:port of process 0.
        num_processes: The number of processes in the job.
        process_id: The index of this process.
        local_device_ids: The indices of this process's GPUs among the visible GPUs; None selects all GPUs.
    """

    coordinator: str
    num_processes: int
    process_id: int
    local_device_ids: tuple[int, ...] | None = None


def detect_cluster(
    coordinator: str | None, num_processes: int | None, process_id: int | None, *, environment: Mapping[str, str]
) -> ClusterConfig | None:
    """Returns the cluster that the flags and Slurm's variables define, or None for a single process.

    Flags that are not None override the values in `environment`.

    Raises:
        UserError: If the flags are incomplete outside a Slurm step, or if `coordinator` or `process_id` is invalid.
    """
    if num_processes == 1:
        return None
    slurm_cluster = _detect_slurm_cluster(environment)
    flags = {"coordinator": coordinator, "num_processes": num_processes, "process_id": process_id}
    overrides: dict[str, Any] = {
        flag_name: flag_value for flag_name, flag_value in flags.items() if flag_value is not None
    }
    if slurm_cluster:
        cluster = dataclasses.replace(slurm_cluster, **overrides)
    elif overrides == flags:
        cluster = ClusterConfig(**overrides)
    elif overrides:
        missing_flags = ", ".join(f"--{flag_name}" for flag_name in flags if flag_name not in overrides)
        raise UserError(
            f"missing {missing_flags}: give all of --coordinator, --num_processes and --process_id, or start the job "
            "with srun"
        )
    else:
        return None
    address_match = re.fullmatch(r".+:(\d+)", cluster.coordinator)
    if not address_match or not 0 < int(address_match[1]) < 2**16:
        raise UserError(f"--coordinator must be the host:port of process 0, not {cluster.coordinator!r}")
    if not 0 <= cluster.process_id < cluster.num_processes:
        raise UserError(f"--process_id must be from 0 to {cluster.num_processes - 1}, not {cluster.process_id}")
    return cluster


def _detect_slurm_cluster(environment: Mapping[str, str]) -> ClusterConfig | None:
    # SLURM_NTASKS is unsuitable: a batch script also sets it for commands that it runs without srun.
    task_count = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if task_count == 1 or _is_in_interactive_shell(environment):
        return None
    is_single_node = environment["SLURM_STEP_NUM_NODES"] == "1"
    coordinator_host = "127.0.0.1" if is_single_node else _parse_first_host(environment["SLURM_STEP_NODELIST"])
    # Jobs and steps that share a node need different ports.
    port_offset = int(environment["SLURM_JOB_ID"]) * 16 + int(environment["SLURM_STEP_ID"])
    coordinator_port = _MIN_COORDINATOR_PORT + port_offset % _COORDINATOR_PORT_COUNT
    process_id = int(environment["SLURM_PROCID"])
    return ClusterConfig(
        f"{coordinator_host}:{coordinator_port}", task_count, process_id, _assign_local_devices(environment)
    )


def _is_in_interactive_shell(environment: Mapping[str, str]) -> bool:
    """Returns whether this process was started from the shell of `srun --pty bash`, and so has no peer processes.

    The tasks of an `srun` inside that shell inherit SLURM_PTY_PORT, but have no controlling terminal.
    """
    is_task_process = environment.get("SLURM_TASK_PID") == str(os.getpid())  # as in `srun --pty python ...`
    if "SLURM_PTY_PORT" not in environment or environment["SLURM_PROCID"] != "0" or is_task_process:
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _parse_first_host(node_list: str) -> str:
    """Returns the first host of Slurm's `node_list`: `gpu03-ib` for `gpu[03-05,09]-ib,cpu01`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _assign_local_devices(environment: Mapping[str, str]) -> tuple[int, ...] | None:
    """Returns this task's indices in an even partition of the node's GPUs, or None to use all visible GPUs."""
    node_groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # as in 4(x2),3
    task_counts = [int(task_count) for task_count, node_count in node_groups for _ in range(int(node_count or 1))]
    local_task_count = task_counts[int(environment["SLURM_NODEID"])]
    if local_task_count == 1 or "SLURM_GPUS_PER_TASK" in environment:
        return None
    visible_devices = environment.get("CUDA_VISIBLE_DEVICES")
    devices_per_task = 1 if visible_devices is None else len(visible_devices.split(",")) // local_task_count
    first_device_index = int(environment["SLURM_LOCALID"]) * devices_per_task
    return tuple(range(first_device_index, first_device_index + devices_per_task)) or None


@contextlib.contextmanager
def initialize_distributed(cluster: ClusterConfig | None) -> Iterator[None]:
    """Connects this process to `cluster`, if any. Enter this context before JAX's first computation.

    An unexpected exception in the context terminates the process immediately with exit status 1.
    """
    if cluster is None:
        yield
        return
    import jax

    coordinator_host = cluster.coordinator.rpartition(":")[0]
    # Coordinator traffic must not use the site's HTTP proxy.
    os.environ["no_grpc_proxy"] = coordinator_host  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # runtime.preemption handles SIGTERM
    logger.info(
        "Waiting for %d processes at %s (--num_processes=1 runs a single process).",
        cluster.num_processes,
        cluster.coordinator,
    )
    jax.distributed.initialize(
        cluster.coordinator,
        cluster.num_processes,
        cluster.process_id,
        cluster.local_device_ids,
        cluster_detection_method="deactivate",  # otherwise JAX queries Kubernetes and cloud metadata servers
        initialization_timeout=_INITIALIZATION_TIMEOUT_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        coordinator_bind_address=cluster.coordinator if coordinator_host in _LOOPBACK_HOSTS else None,
    )
    try:
        yield
    except (UserError, TrainingInterrupted, OSError):
        raise
    except Exception:
        traceback.print_exc()
        print(
            f"error: process {cluster.process_id} failed; if the cause above is a lost connection, another process "
            "terminated first. The same command resumes from the last checkpoint.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # a normal exit would block on the shutdown barrier, and then abort


def get_minimum_across_hosts(backend: BackendConfig) -> BackendConfig:
    """Returns `backend` with the minimum of `memory_bytes` and `has_bfloat16` over all processes.

    Processes that derived different execution plans from these values would deadlock.
    """
    import jax

    if jax.process_count() == 1:
        return backend
    from jax.experimental import multihost_utils

    local_values = np.array([backend.memory_bytes // _MEBIBYTE, backend.has_bfloat16], np.int32)
    memory_mebibytes, has_bfloat16 = multihost_utils.process_allgather(local_values).min(axis=0).tolist()
    return dataclasses.replace(backend, memory_bytes=memory_mebibytes * _MEBIBYTE, has_bfloat16=bool(has_bfloat16))


def broadcast_from_primary(compute_value: Callable[[], Any]) -> Any:
    """Calls `compute_value` on process 0, and returns its JSON-serializable result on every process.

    Raises:
        UserError: On every process, if `compute_value` raises it.
    """
    import jax

    if jax.process_count() == 1:
        return compute_value()
    from jax.experimental import multihost_utils

    try:
        local_result = {"value": compute_value() if jax.process_index() == 0 else None}
    except UserError as error:  # the other processes would otherwise block in the collective
        local_result = {"error": str(error)}
    local_bytes = np.frombuffer(json.dumps(local_result).encode(), np.uint8)
    byte_count = int(multihost_utils.broadcast_one_to_all(np.int32(len(local_bytes))))
    received_bytes = multihost_utils.broadcast_one_to_all(np.resize(local_bytes, byte_count))
    primary_result = json.loads(received_bytes.astype(np.uint8).tobytes())
    if "error" in primary_result:
        raise UserError(primary_result["error"])
    return primary_result["value"]
