"""Tests for speculative decoding with draft tokens from prompt lookup."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsyn import api
from jaxsyn.inference import decode_loop
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.inference.scheduler import Scheduler


def propose_reference_draft_tokens(token_ids, draft_count):
    """Returns the draft tokens of one row by exhaustive n-gram search."""
    for ngram_length in (4, 3, 2, 1):
        for end_index in range(len(token_ids) - 1, ngram_length - 1, -1):
            if token_ids[end_index - ngram_length : end_index] == token_ids[-ngram_length:]:
                return (token_ids[end_index:] * draft_count)[:draft_count]
    return token_ids[-1:] * draft_count


def test_correct_draft_tokens_reduce_step_count_without_changing_reply(
    generator, create_isolated_generator, record_calls, monkeypatch
):
    question = "word " * 50
    sampling = Sampling(temperature=1, max_new_tokens=90)
    sync_calls = record_calls(Scheduler, "apply_outputs")
    [expected] = api.generate(create_isolated_generator(memory_bound_token_count=1), question, sampling)
    assert [outputs.token_counts.tolist() for _, outputs, _ in sync_calls] == [[16]] * 5 + [[10]]
    assert api.generate(generator, question, sampling) == [expected]

    def propose_four_correct_tokens(history, history_lengths, draft_count):
        output_indices = history_lengths[:, None] - expected.prompt_tokens + np.arange(draft_count)
        return jnp.array(expected.token_ids).take(output_indices, mode="clip").at[:, 4:].set(7)

    sync_calls.clear()
    monkeypatch.setattr(decode_loop, "propose_draft_tokens", propose_four_correct_tokens)
    assert api.generate(create_isolated_generator(), question, sampling) == [expected]
    assert [outputs.token_counts.tolist() for _, outputs, _ in sync_calls] == [[80], [10]]


def test_propose_draft_tokens_continues_most_recent_longest_suffix_match():
    rng = np.random.default_rng(0)
    history = rng.integers(0, 4, (300, 40))
    history_lengths = rng.integers(1, 41, 300)
    actual = jax.jit(decode_loop.propose_draft_tokens, static_argnums=2)(history, history_lengths, 5).tolist()
    expected = [
        propose_reference_draft_tokens(token_ids[:history_length], 5)
        for token_ids, history_length in zip(history.tolist(), history_lengths, strict=True)
    ]
    assert actual == expected
