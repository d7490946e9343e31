"""The trainable parameters, initialization and merging of each fine-tuning method."""

import jax
import numpy as np
import pytest

from jaxsyn.config.schema import LoraConfig, PostfixConfig
from jaxsyn.data.packing import PackedRow, TokenizedExample, make_packed_batch
from jaxsyn.kernels.cpu import CpuKernels
from jaxsyn.kernels.reference import ReferenceKernels
from jaxsyn.models.adapters import FullFinetuning, LoraAdapter, PostfixAdapter, create_adapter
from jaxsyn.models.llama.config import LlamaConfig
from jaxsyn.models.llama.modeling import LlamaModel, apply_model_to_batch
from jaxsyn.runtime import sharding
from tests.helpers.tiny_models import TINY_HF_CONFIG

LLAMA_CONFIG = LlamaConfig.from_hf_config(TINY_HF_CONFIG | {"model_type": "llama", "vocab_size": 16})
LORA_ADAPTER = LoraAdapter(rank=4, alpha=12, dropout=0.2, targets=("v_proj", "down_proj"))


def make_random_params(specs):
    rng = np.random.default_rng(len(specs))
    return {parameter_path: 0.2 * rng.standard_normal(spec.shape, np.float32) for parameter_path, spec in specs.items()}


def merge_params(adapter, base_params, trained_params):
    merged_params = dict(base_params)
    for parameter_path, spec in LLAMA_CONFIG.get_parameter_specs().items():
        if merge_layer := adapter.create_merge_function(
            LLAMA_CONFIG, parameter_path, lambda parameter_path, _: trained_params[parameter_path]
        ):
            base_layers = base_params[parameter_path].reshape(spec.layer_count, *spec.layer_shape)
            merged_layers = [merge_layer(layer_index, weight) for layer_index, weight in enumerate(base_layers)]
            merged_params[parameter_path] = np.reshape(merged_layers, spec.shape)
    return merged_params


def compute_hidden_states(model, params):
    batch = make_packed_batch([PackedRow({0: TokenizedExample(range(9))})], 8)
    return jax.jit(lambda params: apply_model_to_batch(model, params, batch)[0])(params)


@pytest.mark.parametrize(
    ("method", "expected_adapter", "expected_prefixes"),
    [
        ("postfix", PostfixAdapter(5, "text"), ("lora.",)),
        ("lora", LORA_ADAPTER, ("postfix.",)),
        ("full", FullFinetuning(), ("postfix.", "lora.")),
    ],
)
def test_create_adapter_uses_only_its_config_section(method, expected_adapter, expected_prefixes):
    lora_config = LoraConfig(rank=4, alpha=12, dropout=0.2, targets=("v_proj", "down_proj"))
    adapter = create_adapter(method, PostfixConfig(length=5, init="text"), lora_config)
    assert adapter == expected_adapter
    assert adapter.unused_config_prefixes == expected_prefixes
    assert adapter.postfix_length == (5 if method == "postfix" else 0)
    assert (adapter.lora_scale, adapter.lora_dropout) == ((3, 0.2) if method == "lora" else (1, 0))


@pytest.mark.parametrize(("postfix_length", "expected_indices"), [(2, [0, 1]), (5, [0, 1, 2, 0, 1])])
def test_postfix_initialization_repeats_or_truncates_embeddings(postfix_length, expected_indices):
    embeddings = np.arange(3 * LLAMA_CONFIG.hidden_size, dtype=np.float16).reshape(3, -1)
    embeddings_by_text = {"text": embeddings}
    actual = PostfixAdapter(postfix_length, "text").initialize_parameters(
        LLAMA_CONFIG, seed=0, embed_text=embeddings_by_text.get
    )
    np.testing.assert_array_equal(actual["postfix"], np.float32(embeddings[expected_indices]), strict=True)


def test_lora_initialization_is_seeded_and_has_zero_update():
    params = LORA_ADAPTER.initialize_parameters(LLAMA_CONFIG, seed=3, embed_text=None)
    expected_a = np.float32(np.random.default_rng(3).uniform(-1, 1, (2, 4, 64)) / np.sqrt(64))
    np.testing.assert_array_equal(params["layers/down_proj/lora_A"], expected_a, strict=True)
    np.testing.assert_array_equal(params["layers/v_proj/lora_B"], np.zeros((2, 16, 4), np.float32), strict=True)
    assert params.keys() == LORA_ADAPTER.get_trainable_specs(LLAMA_CONFIG).keys()


def test_lora_specs_use_peft_tensor_names():
    spec = LORA_ADAPTER.get_trainable_specs(LLAMA_CONFIG)["layers/down_proj/lora_B"]
    assert spec.get_hf_names() == [f"model.layers.{layer_index}.mlp.down_proj.lora_B.weight" for layer_index in (0, 1)]


def test_merged_lora_weights_match_unmerged_model():
    base_params = make_random_params(LLAMA_CONFIG.get_parameter_specs())
    lora_params = make_random_params(LORA_ADAPTER.get_trainable_specs(LLAMA_CONFIG))
    model = LlamaModel(LLAMA_CONFIG, "float32", sharding.create_mesh(), CpuKernels(), LORA_ADAPTER.lora_scale)
    expected = compute_hidden_states(model, base_params | lora_params)
    merged_params = merge_params(LORA_ADAPTER, base_params, lora_params)
    actual = compute_hidden_states(model.clone(kernels=ReferenceKernels()), merged_params)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_full_finetuning_merge_function_replaces_every_parameter():
    expected = make_random_params(FullFinetuning().get_trainable_specs(LLAMA_CONFIG))
    base_params = {parameter_path: np.zeros_like(weight) for parameter_path, weight in expected.items()}
    np.testing.assert_equal(merge_params(FullFinetuning(), base_params, expected), expected)
