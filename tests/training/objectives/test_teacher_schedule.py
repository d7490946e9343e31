"""Tests of the order of the reference prompts and of their generation batches."""

import numpy as np
import pytest

from jaxsyn.training.objectives.teacher_schedule import TeacherSchedule

PROMPT_COUNT = 300
CPU_BATCH_SIZES = {"batch_size": 64, "first_batch_size": 1}
GPU_BATCH_SIZES = {"batch_size": 256, "first_batch_size": 256}


def make_schedule(batch_sizes, position_count=2 * PROMPT_COUNT):
    return TeacherSchedule(PROMPT_COUNT, seed=0, position_count=position_count, **batch_sizes)


def list_prompt_indices(schedule, position_count):
    return [schedule.get_prompt_index(position) for position in range(position_count)]


def test_prompt_order_is_independent_of_batch_sizes():
    expected = list_prompt_indices(make_schedule(CPU_BATCH_SIZES), 2 * PROMPT_COUNT)
    assert expected[:3] == [16, 36, 27]  # the order of release 0.1 on a CPU
    first_epoch, second_epoch = expected[:PROMPT_COUNT], expected[PROMPT_COUNT:]
    assert first_epoch != second_epoch
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(PROMPT_COUNT))
    assert list_prompt_indices(make_schedule(GPU_BATCH_SIZES), 2 * PROMPT_COUNT) == expected


@pytest.mark.parametrize(
    ("batch_sizes", "position_count", "expected_sizes"),
    [
        (CPU_BATCH_SIZES, 600, [1, 7, 56, 64, 64, 64, 44]),
        (GPU_BATCH_SIZES, 600, [256, 44]),
        (CPU_BATCH_SIZES, 3, [1, 2]),
        (GPU_BATCH_SIZES, 70, [70]),
    ],
)
def test_batches_partition_only_the_prompts_of_the_run(batch_sizes, position_count, expected_sizes):
    schedule = make_schedule(batch_sizes, position_count)
    prompt_indices = list_prompt_indices(schedule, min(position_count, PROMPT_COUNT))
    batches = list(dict.fromkeys(map(schedule.get_batch, prompt_indices)))
    assert list(map(len, batches)) == expected_sizes
    assert [prompt_index for batch in batches for prompt_index in batch] == prompt_indices


def test_release_0_1_batches_extend_past_the_end_of_the_run():
    schedule = make_schedule(CPU_BATCH_SIZES, position_count=3)
    cpu_batch, gpu_batch = schedule.list_release_0_1_batches(36)
    assert list(cpu_batch) == list_prompt_indices(schedule, 8)[1:]
    assert list(gpu_batch) == np.random.default_rng((0, 0, 0)).permutation(256).tolist()
