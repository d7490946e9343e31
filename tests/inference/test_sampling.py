"""Tests for token sampling and its parameters."""

import functools

import jax
import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

from jaxsyn.inference.sampling import sample_tokens
from jaxsyn.inference.sampling_params import ContextAwareDecodingConfig, Sampling
from jaxsyn.kernels.cpu import CpuKernels
from jaxsyn.storage.fingerprint import compute_fingerprint

SAMPLE_COUNT = 20_000
VOCAB_SIZE = 600


@pytest.fixture(scope="module")
def jitted_sampler():
    return jax.jit(functools.partial(sample_tokens, CpuKernels()))


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.7, 0.8), (2.0, 0.3), (1.0, 1e-6)])
def test_sample_tokens_matches_hf_distribution(jitted_sampler, temperature, top_p):
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(0, 3, VOCAB_SIZE))
    expected = TopPLogitsWarper(top_p)(None, torch.tensor(logits[None] / temperature)).softmax(-1)[0].numpy()
    uniforms = np.float32([[0, 0], [1, 1], *rng.random((SAMPLE_COUNT - 2, 2))])
    token_ids, _ = jitted_sampler(np.tile(logits, (SAMPLE_COUNT, 1)), uniforms, temperature=temperature, top_p=top_p)
    actual = np.bincount(token_ids, minlength=VOCAB_SIZE) / SAMPLE_COUNT
    assert not actual[expected == 0].any()
    assert np.all(np.abs(actual - expected) <= 5 * np.sqrt(expected / SAMPLE_COUNT) + 2 / SAMPLE_COUNT)


def test_sampling_params_fingerprint_matches_released_value():
    context_aware_config = ContextAwareDecodingConfig(0.5, uses_min_p_mask=True)
    assert compute_fingerprint(Sampling(), context_aware_config.to_stored_dict()) == "935e004b5db2bafe"
