"""Tests of when the teacher generates completions and when it reads cached completions."""

import json
from unittest import mock

import pytest

from jaxsyn import api
from jaxsyn.data.types import Reply
from jaxsyn.inference.generator import TextGenerator
from jaxsyn.runtime.backend import GB, create_cpu_backend
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.training.objectives.teacher_cache import TeacherCache, TeacherConfig

REFERENCE_PROMPTS = [api.Prompt.from_text(f"Question {prompt_index}?") for prompt_index in range(64)]
TEACHER_SAMPLING = api.Sampling(max_new_tokens=4)
FIRST_PROMPT_INDICES = [16, 36, 27]


@pytest.fixture(scope="module")
def generator(tiny_model):
    return api.load(tiny_model, dtype="float32")


@pytest.fixture
def generated_batches():
    """The batches passed to a fake `TextGenerator.generate`, whose completion of a prompt is that prompt's index."""
    batches = []

    def generate_replies(generator, prompts, sampling, prompt_indices):
        batches.append(prompt_indices)
        return [Reply("", "length", 0, (prompt_index,)) for prompt_index in prompt_indices]

    with mock.patch.object(TextGenerator, "generate", generate_replies):
        yield batches


def create_teacher_cache(generator, cache_directory, step_count):
    config = TeacherConfig(
        sampling=TEACHER_SAMPLING,
        student_chat_format=generator.chat_format,
        max_length=256,
        prompts_per_step=1,
        step_count=step_count,
        model_fingerprint="model",
        cache_directory=cache_directory,
    )
    return TeacherCache(generator, REFERENCE_PROMPTS, config, create_cpu_backend(1, GB))


def list_first_token_ids(teacher_cache, position_count):
    return [teacher_cache.get_student_sequence(position).completion_ids[0] for position in range(position_count)]


def test_first_step_generates_only_first_batch_of_completions(generator, generated_batches, tmp_path):
    teacher_cache = create_teacher_cache(generator, tmp_path / "reference", step_count=100)
    for position in range(100):
        teacher_cache.get_approximate_sequence(position)
    teacher_cache.get_student_sequence(0)
    assert generated_batches == [(FIRST_PROMPT_INDICES[0],)]


def test_resumed_run_reads_stored_completions(generator, generated_batches, tmp_path):
    for _ in range(2):
        teacher_cache = create_teacher_cache(generator, tmp_path / "reference", step_count=3)
        assert list_first_token_ids(teacher_cache, 3) == FIRST_PROMPT_INDICES
        assert generated_batches == [(16,), (36, 27)]


def test_resumed_run_reads_longer_batch_of_release_0_1(generator, generated_batches, tmp_path):
    long_run_teacher_cache = create_teacher_cache(generator, tmp_path / "long_run", step_count=8)
    stored_batch = list_first_token_ids(long_run_teacher_cache, 8)[1:]
    prompt_ids = [
        [generator.chat_format.encode_prompt(REFERENCE_PROMPTS[prompt_index])] for prompt_index in stored_batch
    ]
    cache_key = compute_fingerprint("model", TEACHER_SAMPLING, None, stored_batch, prompt_ids)
    stored_completions = [[1000 + prompt_index] for prompt_index in stored_batch]
    (tmp_path / f"{cache_key}.json").write_text(json.dumps({"format_version": 1, "answers": stored_completions}))
    assert list_first_token_ids(create_teacher_cache(generator, tmp_path, step_count=3), 3) == [16, 1036, 1027]
