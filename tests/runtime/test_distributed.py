"""Tests of multi-process jobs: cluster detection, preemption and resumption. All connections use loopback."""

import json
import os
import signal
import subprocess
import time
from unittest import mock

import pytest

from jaxsyn import dpo, train
from jaxsyn.checkpointing.workdir import Workdir
from jaxsyn.runtime.distributed import ClusterConfig, detect_cluster, initialize_distributed
from jaxsyn.training.metrics_logger import MetricsLogger
from tests.helpers import devices
from tests.helpers.tiny_models import read_metrics

SLURM_STEP_ENVIRONMENT = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "6",
    "SLURM_STEP_NUM_TASKS": "6",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NODELIST": "gpu[03-04,09]-ib,other",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3)",
    "SLURM_PROCID": "3",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "1",
}
SIGTERM_EXIT_CODE = 128 + signal.SIGTERM
CHECKPOINT_INTERVAL = 4
# After its peer is killed, a process exits only when the heartbeat times out.
SHORT_HEARTBEAT_SCRIPT = """
from jaxsyn import dpo
from jaxsyn.runtime import distributed
distributed._HEARTBEAT_TIMEOUT_SECONDS = 6
raise SystemExit(dpo.main())
"""


def detect_slurm_cluster(**environment_overrides):
    return detect_cluster(None, None, None, environment=SLURM_STEP_ENVIRONMENT | environment_overrides)


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"},
        SLURM_STEP_ENVIRONMENT | {"SLURM_STEP_NUM_TASKS": "1"},
        {"KUBERNETES_SERVICE_HOST": "x"},
    ],
    ids=["empty", "batch_script", "single_task", "kubernetes"],
)
def test_detect_cluster_returns_none_outside_multi_task_step(environment):
    assert detect_cluster(None, None, None, environment=environment) is None


def test_detect_cluster_prefers_flags_to_environment():
    assert detect_cluster(None, 1, None, environment=SLURM_STEP_ENVIRONMENT) is None
    assert detect_cluster("a:1", 2, 0, environment={}) == ClusterConfig("a:1", 2, 0)
    assert detect_cluster("a:1", None, None, environment=SLURM_STEP_ENVIRONMENT) == ClusterConfig("a:1", 6, 3, (1,))


@pytest.mark.parametrize(
    ("has_terminal", "environment_overrides", "expected_process_id"),
    [
        (True, {}, None),  # a command entered in `srun --ntasks=6 --pty bash`
        (False, {}, 0),  # `srun python` or `srun script.sh` inside that shell
        (False, {"SLURM_PROCID": "3"}, 3),
        (True, {"SLURM_TASK_PID": str(os.getpid())}, 0),  # `srun --pty python`
    ],
    ids=["shell", "nested_task_0", "nested_task_3", "pty_task"],
)
def test_detect_cluster_distinguishes_interactive_shell_from_tasks(
    tmp_path, has_terminal, environment_overrides, expected_process_id
):
    environment = {"SLURM_PTY_PORT": "40405", "SLURM_PROCID": "0", "SLURM_TASK_PID": "0"} | environment_overrides
    with mock.patch.object(os, "ctermid", return_value=os.devnull if has_terminal else str(tmp_path / "missing")):
        cluster = detect_slurm_cluster(**environment)
    assert (cluster and cluster.process_id) == expected_process_id


@pytest.mark.parametrize(
    ("node_list", "expected_host"), [("gpu[03-04,09]-ib,x", "gpu03-ib"), ("a,b", "a"), ("r[1,3]n[07-9]", "r1n07")]
)
def test_detect_cluster_uses_first_node_as_coordinator(node_list, expected_host):
    assert detect_slurm_cluster(SLURM_STEP_NODELIST=node_list).coordinator.split(":")[0] == expected_host


@pytest.mark.parametrize(
    ("environment_overrides", "expected_device_ids"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "4,1(x2)", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, None),  # 1 task on this node
        ({"CUDA_VISIBLE_DEVICES": "4,5"}, (1,)),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, (2, 3)),
        ({"CUDA_VISIBLE_DEVICES": "5"}, None),  # bound by Slurm
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, None),
    ],
)
def test_detect_cluster_divides_node_gpus_among_tasks(environment_overrides, expected_device_ids):
    assert detect_slurm_cluster(**environment_overrides).local_device_ids == expected_device_ids


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--coordinator=127.0.0.1:9"], "give all of"),
        (["--coordinator=127.0.0.1", "--num_processes=2", "--process_id=0"], "host:port"),
        (["--coordinator=127.0.0.1:9", "--num_processes=2", "--process_id=2"], "from 0 to 1"),
        (["--devices=4"], "--dry_run"),
    ],
)
def test_train_command_rejects_invalid_cluster_flags(flags, expected_message, capsys):
    assert train.main(flags) == 1
    assert expected_message in capsys.readouterr().err


def test_initialize_distributed_disables_jax_cluster_detection():
    with (
        mock.patch("jax.distributed.initialize") as initialize_mock,
        mock.patch.dict(os.environ),
        initialize_distributed(ClusterConfig("127.0.0.1:9", 2, 0)),
    ):
        assert initialize_mock.call_args.kwargs["cluster_detection_method"] == "deactivate"
        assert initialize_mock.call_args.kwargs["coordinator_bind_address"] == "127.0.0.1:9"


def count_logged_steps(workdir):
    metrics_path = workdir / "metrics.jsonl"
    return metrics_path.read_text().count("\n") if metrics_path.exists() else 0


def get_last_checkpoint_step(workdir):
    return Workdir(workdir).list_checkpoint_steps()[-1]


def interrupt_two_process_job(arguments, workdir, *, step, signal_number):
    """Runs Python with `arguments` in 2 processes of 2 devices, and signals process 1 once `step` is logged."""
    cluster_flags = [
        "--config.mesh.data=2",
        "--config.mesh.fsdp=2",
        "--num_processes=2",
        f"--coordinator=127.0.0.1:{devices.find_free_port()}",
    ]
    processes = [
        devices.start_python_process([*arguments, *cluster_flags, f"--process_id={process_id}"], device_count=2)
        for process_id in range(2)
    ]
    deadline = time.monotonic() + devices.PROCESS_TIMEOUT_SECONDS
    while count_logged_steps(workdir) < step and time.monotonic() < deadline:
        if any(process.poll() is not None for process in processes):
            break
        time.sleep(0.05)
    processes[1].send_signal(signal_number)
    return devices.wait_for_processes(processes)


def run_one_dpo_step(flags):
    """Runs the DPO command in this process, raising SIGTERM after its first step. Returns the exit code."""
    original_log_step = MetricsLogger.log_step

    def log_step_and_raise_sigterm(metrics_logger, step_metrics):
        original_log_step(metrics_logger, step_metrics)
        signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(MetricsLogger, "log_step", log_step_and_raise_sigterm):
        return dpo.main(flags)


def test_two_process_job_resumes_after_sigterm_and_sigkill_and_matches_one_device(tmp_path):
    setup_directory = devices.save_model_and_data(tmp_path)
    workdir = tmp_path / "run"
    # A constant learning rate makes a prefix of a long run comparable with a short run.
    config_overrides = {
        "train.schedule": "constant",
        "train.warmup": 0,
        "train.learning_rate": 1e-3,
        "train.checkpoint_every": CHECKPOINT_INTERVAL,
    }
    settings = devices.make_settings(setup_directory, "lora", "dpo") | config_overrides | {"train.steps": 10**6}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    flags = [f"--config={tmp_path / 'config.json'}", f"--workdir={workdir}"]

    exit_codes, process_outputs = interrupt_two_process_job(
        ["-m", "jaxsyn.dpo", *flags], workdir, step=1, signal_number=signal.SIGTERM
    )
    assert exit_codes == [SIGTERM_EXIT_CODE] * 2, process_outputs
    assert "on 4 CPU" in process_outputs[0] and "on 4 CPU" not in process_outputs[1]
    preempted_step = get_last_checkpoint_step(workdir)
    assert preempted_step == count_logged_steps(workdir)

    kill_step = preempted_step + CHECKPOINT_INTERVAL + 2
    exit_codes, process_outputs = interrupt_two_process_job(
        ["-c", SHORT_HEARTBEAT_SCRIPT, *flags], workdir, step=kill_step, signal_number=signal.SIGKILL
    )
    assert exit_codes[0] != 0 and exit_codes[1] == -signal.SIGKILL, process_outputs
    assert f"Resuming after step {preempted_step} " in process_outputs[0]
    checkpoint_step = get_last_checkpoint_step(workdir)
    assert preempted_step < checkpoint_step <= count_logged_steps(workdir) <= checkpoint_step + CHECKPOINT_INTERVAL

    assert run_one_dpo_step(flags) == SIGTERM_EXIT_CODE
    step_count = get_last_checkpoint_step(workdir)
    assert [row["step"] for row in read_metrics(workdir)] == list(range(1, step_count + 1))
    expected_workdir = tmp_path / "uninterrupted"
    config_overrides |= {"train.steps": step_count, "train.checkpoint_every": step_count}
    devices.run_case(**devices.make_case(setup_directory, expected_workdir, "lora", "dpo", **config_overrides))
    devices.assert_runs_match(workdir, expected_workdir)


@pytest.mark.parametrize(
    ("srun_script", "restart_count", "expected_exit_code", "is_requeued"),
    [
        ("exit 0", 0, 0, False),
        ("exit 1", 0, 1, False),
        ("exit 143", 3, 143, True),
        ("exit 143", 50, 143, False),
        ("kill -TERM $PPID; exit 143", 0, 143, False),  # scancel also signals the batch script
    ],
)
def test_sbatch_example_requeues_only_after_time_limit(
    tmp_path, srun_script, restart_count, expected_exit_code, is_requeued
):
    for command_name, stub_script in {"srun": srun_script, "scontrol": ""}.items():
        stub_path = tmp_path / command_name
        stub_path.write_text(f'#!/bin/bash\nprintf "%s\\n" "$@" > {stub_path}.args\n{stub_script}\n')
        stub_path.chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "77",
        "SLURM_RESTART_COUNT": str(restart_count),
    }
    command = ["bash", devices.REPOSITORY_ROOT / "examples" / "train.sbatch", "dpo", "--workdir=a b"]
    assert subprocess.run(command, env=environment, check=False).returncode == expected_exit_code
    assert (tmp_path / "srun.args").read_text().splitlines()[-3:] == ["-m", "jaxsyn.dpo", "--workdir=a b"]
    scontrol_calls = [arguments_path.read_text() for arguments_path in tmp_path.glob("scontrol.args")]
    assert scontrol_calls == (["requeue\n77\n"] if is_requeued else [])
