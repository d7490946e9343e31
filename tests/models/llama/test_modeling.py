"""The logits and greedy completions of each model family, compared with transformers."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from jaxsyn import api
from jaxsyn.checkpointing.model_files import ModelFiles
from tests.helpers.forward import compute_hf_logits, compute_jaxsyn_logits, generate_hf_greedy_token_ids, load_hf_model
from tests.helpers.tiny_models import SMOLLM2_MODEL_ID, save_tiny_model

LLAMA3_ROPE_PARAMETERS = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODEL_VARIANTS = {
    "llama2": ("llama", {"tie_word_embeddings": False, "num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE_PARAMETERS, "head_dim": 16}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 40, "tie_word_embeddings": False}),
    "ministral": (
        "ministral",
        {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8},
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16}),
}
TOKEN_IDS = np.random.default_rng(0).integers(0, 49152, 300).tolist()
PROMPT_TEXT = "Tell me about the harbour, its boats and its birds. " * 9


def convert_to_pytorch_shards(model_directory):
    """Replaces model.safetensors by two .bin shards, with a column-major tensor and a legacy `inv_freq` buffer."""
    tensors = safetensors.torch.load_file(model_directory / "model.safetensors")
    column_major_name = "model.layers.0.mlp.up_proj.weight"
    tensors[column_major_name] = tensors[column_major_name].T.contiguous().T
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    weight_map = {
        tensor_name: f"pytorch_model-{tensor_index % 2}.bin" for tensor_index, tensor_name in enumerate(tensors)
    }
    for shard_name in set(weight_map.values()):
        torch.save(
            {tensor_name: tensors[tensor_name] for tensor_name in tensors if weight_map[tensor_name] == shard_name},
            model_directory / shard_name,
        )
    (model_directory / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (model_directory / "model.safetensors").unlink()


@pytest.mark.parametrize("variant_name", MODEL_VARIANTS)
def test_model_matches_transformers(variant_name, tmp_path):
    model_type, overrides = MODEL_VARIANTS[variant_name]
    model_directory = save_tiny_model(tmp_path, model_type, **overrides)
    if model_type == "ministral":  # the published checkpoints declare "mistral"
        config_path = model_directory / "config.json"
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"model_type": "mistral"}))
    model = api.load(model_directory, dtype="float32")
    hf_model = load_hf_model(model_directory)
    actual_logits = compute_jaxsyn_logits(model, TOKEN_IDS)
    assert np.abs(actual_logits - compute_hf_logits(hf_model, TOKEN_IDS)).max() < 1e-4
    [completion] = api.generate(model, PROMPT_TEXT, api.Sampling(0, max_new_tokens=8))
    prompt_ids = model.chat_format.encode_prompt(api.Prompt.from_text(PROMPT_TEXT))
    assert completion.token_ids == generate_hf_greedy_token_ids(hf_model, prompt_ids, 8)


def test_pytorch_shards_load_same_weights_as_safetensors(tiny_model, tmp_path):
    model_directory = shutil.copytree(tiny_model, tmp_path / "model")
    convert_to_pytorch_shards(model_directory)
    actual_params = api.load(model_directory, dtype="float32").params
    for parameter_path, expected_weight in api.load(tiny_model, dtype="float32").params.items():
        np.testing.assert_array_equal(actual_params[parameter_path], expected_weight)
    assert ModelFiles(str(model_directory)).fingerprint == ModelFiles(str(tiny_model)).fingerprint


def test_smollm2_matches_transformers():
    model = api.load(SMOLLM2_MODEL_ID, dtype="float32")
    hf_model = load_hf_model(SMOLLM2_MODEL_ID)
    prompt_texts = ["What is the capital of France?", "Summarise: the ferry left Oban at nine and reached Mull at ten."]
    encoded_prompts = [
        model.chat_format.encode_prompt(api.Prompt.from_text(prompt_text)) for prompt_text in prompt_texts
    ]
    actual_logits = compute_jaxsyn_logits(model, encoded_prompts[1])
    np.testing.assert_allclose(actual_logits, compute_hf_logits(hf_model, encoded_prompts[1]), atol=1e-3)
    completions = api.generate(model, prompt_texts, api.Sampling(0, max_new_tokens=20))
    expected_ids = [generate_hf_greedy_token_ids(hf_model, prompt_ids, 20) for prompt_ids in encoded_prompts]
    assert [completion.token_ids for completion in completions] == expected_ids
    assert "Paris" in completions[0].text


def test_row_above_materialization_limit_matches_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxsyn.kernels.blocked_attention._MAX_BLOCK_COUNT", 3)  # each block is compiled separately
    model_directory = save_tiny_model(tmp_path, vocab_size=512, max_position_embeddings=4096)
    token_ids = [token_id % 512 for token_id in TOKEN_IDS * 9]
    actual = compute_jaxsyn_logits(api.load(model_directory, dtype="float32"), token_ids)
    np.testing.assert_allclose(actual, compute_hf_logits(load_hf_model(model_directory), token_ids), atol=1e-3)


def test_bfloat16_logits_approximate_float32_logits(tiny_model):
    actual = compute_jaxsyn_logits(api.load(tiny_model, dtype="bfloat16"), TOKEN_IDS)
    expected = compute_hf_logits(load_hf_model(tiny_model), TOKEN_IDS)
    assert 1e-4 < np.abs(actual - expected).mean() < 0.03 * expected.std()


def test_distinct_output_embedding_overrides_tied_config(tmp_path):
    model_directory = save_tiny_model(tmp_path, vocab_size=512)
    weights_path = model_directory / "model.safetensors"
    tensors = {tensor_name: tensor.clone() for tensor_name, tensor in safetensors.torch.load_file(weights_path).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    safetensors.torch.save_file(tensors, weights_path, {"format": "pt"})
    token_ids = list(range(32))
    actual = compute_jaxsyn_logits(api.load(model_directory, dtype="float32"), token_ids)
    np.testing.assert_allclose(actual, compute_hf_logits(load_hf_model(model_directory), token_ids), atol=1e-4)
