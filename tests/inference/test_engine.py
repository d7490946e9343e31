"""Tests for continuous batching, the key-value cache and the reuse of compiled programs."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
import scipy.special

from jaxsyn import api
from jaxsyn.config.constants import PROJECTIONS
from jaxsyn.data.types import Prompt
from jaxsyn.inference import decode_batch
from jaxsyn.inference.sampling_params import ContextAwareDecodingConfig, Sampling
from jaxsyn.inference.scheduler import Request, Scheduler
from jaxsyn.models.adapters import LoraAdapter
from jaxsyn.runtime.compilation import Program
from tests.helpers.forward import compute_hf_logits, compute_jaxsyn_logits, load_hf_model

GREEDY_SAMPLING = Sampling(temperature=0, max_new_tokens=6)


@pytest.fixture
def compilation_counts():
    """The number of compilations during the test by program name, including loads from the persistent cache."""
    counts_by_program = collections.Counter()

    def record_event(event, duration_seconds, **metadata):
        if event == "/jax/core/compile/backend_compile_duration":
            counts_by_program[metadata["fun_name"]] += 1

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield counts_by_program
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture
def postfix_generator(tiny_checkpoint):
    return api.load(checkpoint=tiny_checkpoint, dtype="float32")


@pytest.fixture
def lora_generator(generator):
    """A copy of `generator` with random LoRA weights for all projections."""
    rng = np.random.default_rng(0)
    adapter = LoraAdapter(rank=4, alpha=4, dropout=0, targets=PROJECTIONS)
    specs = adapter.get_trainable_specs(generator.engine.model.config)
    lora_params = {parameter_path: np.float32(rng.normal(0, 0.2, spec.shape)) for parameter_path, spec in specs.items()}
    return dataclasses.replace(generator, params={**generator.params, **lora_params})


def test_engine_output_is_independent_of_batch_composition(generator, monkeypatch, record_calls):
    monkeypatch.setattr(decode_batch, "_EXPECTED_PROGRAM_USE_COUNT", 10**6)  # forces the batch to shrink
    shrink_calls = record_calls(Scheduler, "shrink_slots")
    questions = [f"Question {prompt_index}: " + "and so on " * (prompt_index * 7 % 130) for prompt_index in range(45)]
    batch_replies = api.generate(generator, questions, GREEDY_SAMPLING)
    assert len({reply.token_ids for reply in batch_replies}) > 10
    assert [slot_count for _, slot_count in shrink_calls] == [16]
    for prompt_index in (0, 18, 44):
        assert api.generate(generator, questions[prompt_index], GREEDY_SAMPLING) == [batch_replies[prompt_index]]


@pytest.mark.parametrize("fixture_name", ["postfix_generator", "lora_generator"])
def test_cached_decoding_matches_full_forward_pass(request, fixture_name):
    generator = request.getfixturevalue(fixture_name)
    prompt = Prompt.from_text("word " * 60)
    [reply] = generator.generate([prompt], Sampling(temperature=0, max_new_tokens=40))
    page_size = generator.engine.model.kernels.kv_page_size
    assert reply.prompt_tokens < page_size < reply.prompt_tokens + 40  # the reply spans two pages
    logits = compute_jaxsyn_logits(generator, [*generator.chat_format.encode_prompt(prompt), *reply.token_ids])[-41:-1]
    assert reply.token_ids == tuple(logits.argmax(axis=1))


def test_samples_of_one_prompt_share_slot_and_match_hf_logprobs(generator, tiny_model, record_calls):
    prompts = [generator.chat_format.encode_prompt(Prompt.from_text("word " * word_count)) for word_count in (3, 70)]
    sampling = Sampling(temperature=0.8, top_p=0.9)

    def complete_requests(request_indices):
        requests = [
            Request([prompts[request_index // 3]], max_new_tokens=20, seed=(0, request_index))
            for request_index in request_indices
        ]
        return list(generator.engine.complete_requests(generator.params, requests, sampling))

    add_group_calls = record_calls(Scheduler, "add_group")
    requests = complete_requests(range(6))
    assert [len(group) for _, group in add_group_calls] == [3, 3]
    assert len({tuple(request.output_token_ids) for request in requests}) == 6
    assert complete_requests([4])[0].output_token_ids == requests[4].output_token_ids
    hf_model = load_hf_model(tiny_model)
    for request in requests:
        logits = compute_hf_logits(hf_model, [*request.prompt_variants[0], *request.output_token_ids])[-21:-1]
        expected = scipy.special.log_softmax(logits / sampling.temperature, axis=1)[range(20), request.output_token_ids]
        np.testing.assert_allclose(request.logprobs, expected, atol=1e-4)


def test_engine_reuses_programs_and_cache_across_sampling_params_and_weights(
    create_isolated_generator, compilation_counts, record_calls
):
    generator = create_isolated_generator()
    program_calls = record_calls(Program, "__call__")
    negated_params = {**generator.params, "norm/weight": -generator.params["norm/weight"]}
    replies = [
        *api.generate(generator, "Hi", GREEDY_SAMPLING),
        *api.generate(generator, "Hi", Sampling(temperature=0.7, top_p=0.5, max_new_tokens=9, seed=1)),
        *api.generate(dataclasses.replace(generator, params=negated_params), "Hi", GREEDY_SAMPLING),
    ]
    assert len({reply.token_ids for reply in replies}) == 3
    assert sum(program is generator.engine.programs.allocate_cache for program, *_ in program_calls) == 1
    assert compilation_counts["jit(prefill_prompts)"] == 1
    assert compilation_counts["jit(decode_tokens)"] == 1


def test_engine_compiles_at_most_six_programs_for_100_prompt_lengths(create_isolated_generator, compilation_counts):
    questions = [f"{word_count} " + "word " * word_count for word_count in range(1, 400, 4)]
    api.generate(create_isolated_generator(), questions, GREEDY_SAMPLING)
    prefill_count = compilation_counts["jit(prefill_prompts)"]
    decode_count = compilation_counts["jit(decode_tokens)"]
    assert min(prefill_count, decode_count) >= 1
    assert prefill_count + decode_count <= 6


@pytest.mark.parametrize("context_aware_config", [None, ContextAwareDecodingConfig(0.5, uses_min_p_mask=True)])
def test_engine_rejects_non_finite_logits(generator, context_aware_config):
    params = {**generator.params, "embed_tokens": generator.params["embed_tokens"].at[40_000, 3].set(np.nan)}
    nan_generator = dataclasses.replace(generator, params=params, context_aware_config=context_aware_config)
    with pytest.raises(api.UserError, match="logits are not finite"):
        api.generate(nan_generator, {"context": "The ferry left.", "query": "Did it?"}, GREEDY_SAMPLING)


def test_engine_yields_first_reply_before_admitting_all_prompts(generator, record_calls):
    add_group_calls = record_calls(Scheduler, "add_group")
    prompts = (Prompt.from_text(f"Row {prompt_index}") for prompt_index in range(200))
    next(generator.generate(prompts, GREEDY_SAMPLING))
    assert 0 < len(add_group_calls) <= 64
