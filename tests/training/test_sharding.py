"""Compares training on 8 simulated devices with training on one device.

tests/runtime/test_distributed.py covers LoRA, DPO and grouped-query attention on 4 devices.
"""

import json

import pytest

from tests.helpers import devices
from tests.helpers.tiny_models import read_metrics
from tests.training import multi_device_worker
from tests.training.multi_device_worker import SHARDING_CASES


@pytest.fixture(scope="module")
def setup_directory(tmp_path_factory):
    """The directory with the model, the data and the workdirs of `SHARDING_CASES` for each device count."""
    root_directory = devices.save_model_and_data(tmp_path_factory.mktemp("sharding"), num_key_value_heads=4)
    worker_process = devices.start_python_process(["-m", multi_device_worker.__name__, root_directory], device_count=8)
    try:
        for case_name, case_options in SHARDING_CASES.items():
            devices.run_case(
                **devices.make_case(root_directory, root_directory / "one_device" / case_name, **case_options)
            )
    finally:
        [exit_code], [worker_output] = devices.wait_for_processes([worker_process])
    assert exit_code == 0, worker_output
    return root_directory


@pytest.fixture(scope="module")
def measurements(setup_directory):
    return json.loads((setup_directory / "measurements.json").read_text())


def read_teacher_completions(workdir):
    cache_paths = sorted((workdir / "reference").iterdir())
    return sorted(
        completion for cache_path in cache_paths for completion in json.loads(cache_path.read_text())["answers"]
    )


def read_evaluation_samples(workdir):
    return json.loads((workdir / "summary.json").read_text())["check"]["samples"]


def assert_resumed_run_matches(workdir, setup_directory):
    # The first two rows include the original run's timings, so they match only if steps 1 and 2 were not rerun.
    assert read_metrics(workdir)[:2] == read_metrics(setup_directory / "eight_devices" / "full")[:2]
    devices.assert_runs_match(workdir, setup_directory / "one_device" / "full")


@pytest.mark.parametrize("case_name", SHARDING_CASES)
def test_training_on_eight_devices_matches_one_device(setup_directory, case_name):
    devices.assert_runs_match(setup_directory / "eight_devices" / case_name, setup_directory / "one_device" / case_name)


def test_generation_on_eight_devices_matches_one_device(setup_directory):
    actual_workdir = setup_directory / "eight_devices" / "postfix"
    expected_workdir = setup_directory / "one_device" / "postfix"
    expected_completions = read_teacher_completions(expected_workdir)
    expected_samples = read_evaluation_samples(expected_workdir)
    assert len(set(map(tuple, expected_completions))) > 1 and len(expected_samples) == 3
    assert read_teacher_completions(actual_workdir) == expected_completions
    assert read_evaluation_samples(actual_workdir) == expected_samples


# The model has 9 matrices. Full fine-tuning adds two moments for each.
@pytest.mark.parametrize(
    ("case_name", "expected_fraction", "matrix_count"), [("postfix", 1 / 4, 9), ("full", 1 / 8, 3 * 9)]
)
def test_training_shards_every_matrix_evenly(measurements, case_name, expected_fraction, matrix_count):
    actual_fractions = [
        shard_fraction
        for array_path, shard_fraction in measurements["shard_fractions"][case_name].items()
        if any(matrix_name in array_path for matrix_name in ("_proj", "embed", "lm_head"))
    ]
    assert actual_fractions == [expected_fraction] * matrix_count


def test_checkpoint_from_eight_devices_resumes_on_one_device(setup_directory, tmp_path):
    workdir = tmp_path / "run"
    multi_device_worker.copy_workdir_without_last_checkpoint(setup_directory / "eight_devices" / "full", workdir)
    devices.run_case(**devices.make_case(setup_directory, workdir, mesh_shape=(1, 1, 1), **SHARDING_CASES["full"]))
    assert_resumed_run_matches(workdir, setup_directory)


def test_checkpoint_from_eight_devices_resumes_on_two_devices(setup_directory):
    assert_resumed_run_matches(setup_directory / "two_devices" / "full", setup_directory)


def test_fsdp_gathers_weights_per_layer_and_no_activations(measurements):
    all_gathers = measurements["all_gathers"]
    shapes_in_loops = {
        tuple(axis_size for axis_size in shape if axis_size > 1) for shape, is_in_loop in all_gathers if is_in_loop
    }
    weight_shapes = {(256, 512), (512, 256), (768, 512), (512, 768)}
    lora_shapes = {(32, 512)}
    assert weight_shapes <= shapes_in_loops <= weight_shapes | lora_shapes
    layer_count = 7
    assert not [shape for shape, _ in all_gathers if layer_count in shape]
