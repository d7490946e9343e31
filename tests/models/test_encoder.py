"""Tests of DeBERTa and ModernBERT against transformers."""

import json
from unittest import mock

import jax
import numpy as np
import pytest

from jaxsyn.errors import UserError
from jaxsyn.inference.encoder import load_encoder
from jaxsyn.models.deberta.config import DebertaConfig
from jaxsyn.models.encoder import apply_encoder, make_encoder_batch
from jaxsyn.models.modernbert.config import ModernBertConfig
from jaxsyn.runtime.backend import GB, create_gpu_backend
from tests.helpers.tiny_encoders import (
    DEBERTA_V3_CONFIG,
    MODERNBERT_CONFIG,
    compute_hf_logits,
    sample_token_ids,
    save_tiny_encoder,
)

torch = pytest.importorskip("torch")

LENGTHS = (50, 1, 17)
BASE_SIZES = {
    "vocab_size": 1000,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
}
DEBERTA_V2_CONFIG = DEBERTA_V3_CONFIG | {
    "share_att_key": False,
    "position_buckets": -1,
    "norm_rel_ebd": "none",
    "conv_kernel_size": 3,
    "conv_groups": 2,
    "conv_act": "gelu",
    "embedding_size": 12,
    "type_vocab_size": 2,
    "position_biased_input": True,
}
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
VARIANTS = {
    "deberta-v2": (DEBERTA_V2_CONFIG, "sequence"),
    "deberta-p2c": (DEBERTA_V3_CONFIG | {"pos_att_type": ["p2c"], "share_att_key": False}, "sequence"),
    "deberta-absolute": ({"model_type": "deberta-v2", "pos_att_type": "c2p", "hidden_act": "gelu_new"}, "token"),
    "modernbert-token": (MODERNBERT_CONFIG | BIASES, "token"),
    "modernbert-mean": (MODERNBERT_CONFIG | {"classifier_pooling": "mean", "local_attention": 40}, "sequence"),
    "modernbert-one-layer": (MODERNBERT_CONFIG | {"num_hidden_layers": 1, "classifier_activation": "silu"}, "sequence"),
}


@pytest.mark.parametrize("variant_name", VARIANTS)
def test_logits_match_transformers(variant_name, tmp_path):
    config, head = VARIANTS[variant_name]
    hf_model = save_tiny_encoder(tmp_path, config, head)
    encoder = load_encoder(str(tmp_path), head, dtype="float32")
    token_id_lists = sample_token_ids(LENGTHS)
    token_type_lists = sample_token_ids(LENGTHS, vocab_size=2)
    batch = make_encoder_batch(token_id_lists, (4, 53), token_type_lists)
    logits = np.asarray(jax.jit(apply_encoder, static_argnums=0)(encoder.model, encoder.params, batch))
    assert np.isfinite(logits).all()
    for row_index, token_ids in enumerate(token_id_lists):
        token_type_ids = token_type_lists[row_index] if "type_vocab_size" in config else None
        expected = compute_hf_logits(hf_model, token_ids, token_type_ids).detach()
        actual = logits[row_index, : len(token_ids)] if head == "token" else logits[row_index]
        np.testing.assert_allclose(actual, expected, atol=3e-5)


@pytest.mark.parametrize("config", [DEBERTA_V3_CONFIG, MODERNBERT_CONFIG], ids=["deberta", "modernbert"])
def test_gradients_match_transformers(config, tmp_path):
    hf_model = save_tiny_encoder(tmp_path, config)
    encoder = load_encoder(str(tmp_path), "sequence", dtype="float32")
    token_id_lists = [[token_id + 1 for token_id in ids] for ids in sample_token_ids(LENGTHS, vocab_size=60)]
    batch = make_encoder_batch(token_id_lists, (3, 53))
    grads = jax.jit(jax.grad(lambda params: (apply_encoder(encoder.model, params, batch) ** 2).sum()))(encoder.params)
    sum((compute_hf_logits(hf_model, token_ids) ** 2).sum() for token_ids in token_id_lists).backward()
    expected_grads = {name: weight.grad.numpy() for name, weight in hf_model.named_parameters()}
    for parameter_path, spec in encoder.model.config.get_parameter_specs().items():
        expected = np.stack([expected_grads.pop(name) for name in spec.get_hf_names()]).reshape(spec.shape)
        np.testing.assert_allclose(grads[parameter_path], expected, atol=2e-4, rtol=1e-3, err_msg=parameter_path)
    assert not expected_grads


@pytest.mark.parametrize("config", [DEBERTA_V2_CONFIG, MODERNBERT_CONFIG], ids=["deberta", "modernbert"])
def test_gpu_path_matches_transformers_in_bfloat16_and_lowers_for_cuda(config, tmp_path):
    hf_model = save_tiny_encoder(tmp_path, config)
    token_id_lists = sample_token_ids(LENGTHS)
    batch = make_encoder_batch(token_id_lists, (3, 64))
    encoder = load_encoder(str(tmp_path), "sequence", backend=create_gpu_backend(1, GB, flash_implementation="xla"))
    actual = jax.jit(apply_encoder, static_argnums=0)(encoder.model, encoder.params, batch)
    expected = [compute_hf_logits(hf_model, token_ids).detach() for token_ids in token_id_lists]
    np.testing.assert_allclose(actual, np.stack(expected), atol=0.1)

    encoder = load_encoder(str(tmp_path), "sequence", backend=create_gpu_backend(1, GB))
    compute_gradient = jax.jit(jax.grad(lambda params: apply_encoder(encoder.model, params, batch).sum()))
    cudnn_module = "jax._src.cudnn.fused_attention_stablehlo"  # its checks require an installed GPU
    with (
        mock.patch(f"{cudnn_module}.check_cudnn_version", return_value=91_000),
        mock.patch(f"{cudnn_module}.check_compute_capability", return_value=True),
    ):
        program_text = compute_gradient.trace(encoder.params).lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in program_text
    assert ("SoftmaxBackward" in program_text) == (config is MODERNBERT_CONFIG)


@pytest.mark.parametrize(("bucket_count", "max_distance"), [(256, 512), (128, 512), (256, 1024), (32, 100)])
def test_relative_indices_match_transformers(bucket_count, max_distance):
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    hf_config = BASE_SIZES | {"position_buckets": bucket_count, "max_relative_positions": max_distance}
    distances = np.arange(-2048, 2049)
    buckets = make_log_bucket_position(torch.tensor(distances), bucket_count, max_distance).long()
    actual = DebertaConfig.from_hf_config(hf_config, "token").compute_relative_indices(distances)
    np.testing.assert_array_equal(actual, (buckets + bucket_count).clamp(0, 2 * bucket_count - 1))


def test_modernbert_config_reads_keys_of_transformers_4_and_5():
    import transformers

    legacy_config = BASE_SIZES | {"global_attn_every_n_layers": 2, "global_rope_theta": 7.0, "local_rope_theta": 3.0}
    current_config = json.loads(transformers.ModernBertConfig(**legacy_config).to_json_string())
    assert "rope_parameters" in current_config
    actual = ModernBertConfig.from_hf_config(legacy_config, "token")
    assert actual == ModernBertConfig.from_hf_config(current_config, "token")


@pytest.mark.parametrize(
    ("config_class", "hf_config", "message"),
    [
        (DebertaConfig, BASE_SIZES | {"hidden_act": "mish"}, "hidden_act 'mish'"),
        (DebertaConfig, {"hidden_size": 8}, "lacks the required key 'vocab_size'"),
        (ModernBertConfig, BASE_SIZES | {"classifier_pooling": "max"}, "classifier_pooling 'max'"),
        (ModernBertConfig, BASE_SIZES | {"rope_scaling": {"rope_type": "yarn"}}, "rope_type 'yarn'"),
    ],
)
def test_config_rejects_unsupported_option(config_class, hf_config, message):
    with pytest.raises(UserError, match=message):
        config_class.from_hf_config(hf_config, "sequence")
