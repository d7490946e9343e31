"""The subprocess of test_sharding.py, which runs all 8-device cases with one JAX initialization.

Usage: python -m tests.training.multi_device_worker SETUP_DIRECTORY
"""

import dataclasses
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import jax

from jaxsyn.runtime import initialization, sharding
from jaxsyn.training.train_step import TrainStep
from tests.helpers import devices, tracing

SHARDING_CASES = {
    "postfix": {"method": "postfix", "loss_type": "syntra", "eval.examples": 3},
    "full": {"method": "full", "loss_type": "supervised", "train.checkpoint_every": 2},
    "grpo": {"method": "lora", "loss_type": "grpo"},
}
_PARALLEL_CASE_OVERRIDES = {
    "postfix": {"mesh_shape": (2, 2, 2), "simulates_gpu": True},
    "full": {"mesh_shape": (1, 4, 2)},
    "grpo": {"mesh_shape": (2, 2, 2), "simulates_gpu": True},
}


def copy_workdir_without_last_checkpoint(source_workdir, target_workdir):
    """Copies the finished "full" run in `source_workdir` to `target_workdir`, which resumes after step 2."""
    shutil.copytree(source_workdir, target_workdir)
    shutil.rmtree(target_workdir / "checkpoints" / "3")


def measure_shard_fractions(case_arguments):
    """Runs the case `case_arguments`, and returns by path the per-device fraction of each parameter and moment."""
    shard_fractions = {}
    run_step = TrainStep.run_step

    def record_and_run_step(train_step, frozen_params, train_state, batch, step_index):
        for key_path, array in jax.tree.leaves_with_path({"frozen": frozen_params, "state": train_state}):
            shard_size = max(shard.data.size for shard in array.addressable_shards)
            shard_fractions[jax.tree_util.keystr(key_path)] = shard_size / array.size
        return run_step(train_step, frozen_params, train_state, batch, step_index)

    with mock.patch.object(TrainStep, "run_step", record_and_run_step):
        devices.run_case(**case_arguments)
    return shard_fractions


def resume_training_on_two_devices(setup_directory):
    workdir = setup_directory / "two_devices" / "full"
    copy_workdir_without_last_checkpoint(setup_directory / "eight_devices" / "full", workdir)
    with devices.use_backend(dataclasses.replace(initialization.initialize_backend(), device_count=2)):
        devices.run_case(**devices.make_case(setup_directory, workdir, mesh_shape=(1, 2, 1), **SHARDING_CASES["full"]))


def find_fsdp_all_gathers():
    """Returns the all-gathers in the compiled LoRA step of a 7-layer model with fsdp=2 and tensor=2."""
    traced_step = tracing.trace_train_step(
        tracing.make_llama_config(512, 1536, 7, num_attention_heads=4, vocab_size=2000),
        tracing.make_run_config("lora"),
        sharding.create_mesh((1, 2, 2)),
        rows_per_device=1,
        row_length=96,
        remat_token_threshold=0,
    )
    return tracing.find_all_gathers(traced_step.lower().compile().as_text())


def main(setup_directory):
    shard_fractions = {}
    for case_name, case_options in SHARDING_CASES.items():
        workdir = setup_directory / "eight_devices" / case_name
        case_arguments = devices.make_case(
            setup_directory, workdir, **case_options, **_PARALLEL_CASE_OVERRIDES[case_name]
        )
        shard_fractions[case_name] = measure_shard_fractions(case_arguments)
    resume_training_on_two_devices(setup_directory)
    measurements = {"shard_fractions": shard_fractions, "all_gathers": find_fsdp_all_gathers()}
    (setup_directory / "measurements.json").write_text(json.dumps(measurements))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
