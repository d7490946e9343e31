"""Tests for assembling a model from a system."""

import dataclasses
import threading
from unittest import mock

import jax
import numpy as np
import pytest

from jaxsyn import api
from jaxsyn.checkpointing.pretrained import WeightLoader
from jaxsyn.data.types import Prompt
from jaxsyn.inference import loading
from jaxsyn.inference.flash_cache import FlashCache
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.kernels.gpu import GpuKernels
from jaxsyn.models.adapters import FullFinetuning
from jaxsyn.runtime.backend import GB, create_cpu_backend, create_gpu_backend
from tests.helpers.forward import compute_jaxsyn_logits

GREEDY_SAMPLING = Sampling(temperature=0, max_new_tokens=6)
TIMEOUT_SECONDS = 60


def test_load_model_with_gpu_backend_matches_cpu_replies(generator, tiny_model):
    backend = create_gpu_backend(1, GB, flash_implementation="xla")
    gpu_generator = loading.load_model(api.describe(tiny_model, dtype="float32"), backend=backend)
    assert gpu_generator.engine.programs.cache_type is FlashCache
    assert api.generate(gpu_generator, "Hi", GREEDY_SAMPLING) == api.generate(generator, "Hi", GREEDY_SAMPLING)


def test_load_model_rejects_flash_kernels_on_cpu_backend(tiny_model):
    kernels = GpuKernels(flash_implementation="xla")
    with pytest.raises(ValueError, match="use flash attention"):
        loading.load_model(api.describe(tiny_model), backend=create_cpu_backend(1, GB), kernels=kernels)


def test_load_model_rejects_quantization_of_full_checkpoint(tiny_model):
    system = api.describe(tiny_model, quantization="int4")
    system = dataclasses.replace(system, finetuned_weights=mock.Mock(adapter=FullFinetuning()))
    with pytest.raises(api.UserError, match="quantization=int4 applies to a model's weight files"):
        loading.load_model(system)


def test_load_model_returns_before_base_weights_are_read(tiny_checkpoint, monkeypatch):
    load_returned_event = threading.Event()
    load_params = WeightLoader.load_params

    def load_params_after_event(loader):
        assert load_returned_event.wait(TIMEOUT_SECONDS)
        return load_params(loader)

    monkeypatch.setattr(WeightLoader, "load_params", load_params_after_event)
    generator = loading.load_model(api.describe(checkpoint=tiny_checkpoint, dtype="float32"))
    load_returned_event.set()
    assert dict(generator.params).keys() >= {"embed_tokens", "postfix"}


def test_load_model_frees_idle_caches_of_other_models(generator, tiny_model):
    def count_cache_arrays():
        return sum(array.ndim == 6 for array in jax.live_arrays())

    api.generate(generator, "Hi", GREEDY_SAMPLING)
    assert count_cache_arrays() == 2
    api.load(tiny_model, dtype="float32")
    assert count_cache_arrays() == 0


def test_postfix_of_token_embeddings_matches_text_in_system_message(generator, tiny_checkpoint):
    postfix_text = " one two three four five six seven eight nine ten"
    postfix = generator.params["embed_tokens"][
        np.array(generator.chat_format.tokenizer.encode_escaped_text(postfix_text))
    ]
    postfix_generator = api.load(checkpoint=tiny_checkpoint, dtype="float32")
    postfix_generator = dataclasses.replace(postfix_generator, params={**postfix_generator.params, "postfix": postfix})
    system_message = generator.chat_format.system_message + postfix_text
    base_chat_format = api.describe(checkpoint=tiny_checkpoint, system_message=system_message).original().chat
    prompt = Prompt.from_text("Hi")
    actual = compute_jaxsyn_logits(postfix_generator, postfix_generator.chat_format.encode_prompt(prompt))
    expected = compute_jaxsyn_logits(generator, base_chat_format.encode_prompt(prompt))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
