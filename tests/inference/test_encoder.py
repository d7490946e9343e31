"""Tests of encoder loading and batched classification."""

import dataclasses
import json
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from jaxsyn import api
from jaxsyn.errors import UserError
from jaxsyn.inference.encoder import load_encoder
from jaxsyn.inference.encoder_batching import plan_batches
from jaxsyn.runtime.backend import GB, create_cpu_backend
from tests.helpers.tiny_encoders import (
    DEBERTA_V3_CONFIG,
    MODERNBERT_CONFIG,
    NLI_LABELS,
    VOCAB_SIZE,
    compute_hf_logits,
    sample_token_ids,
    save_tiny_encoder,
)

torch = pytest.importorskip("torch")

# Two rows of 64 tokens, so that a few sequences need several batches.
SMALL_BATCH_BACKEND = dataclasses.replace(create_cpu_backend(1, GB, has_bfloat16=False), device_tokens=128)
LENGTHS = (40, 64, 3, 33)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("deberta")


@pytest.fixture(scope="module")
def hf_model(model_directory):
    return save_tiny_encoder(model_directory, DEBERTA_V3_CONFIG, "token")


@pytest.fixture(scope="module")
def encoder(model_directory, hf_model):
    return load_encoder(str(model_directory), "token", backend=SMALL_BATCH_BACKEND)


@pytest.mark.parametrize("is_padding_expensive", [False, True])
def test_plan_batches_covers_each_sequence_once_with_few_shapes(is_padding_expensive):
    rng = np.random.default_rng(0)
    shapes = set()
    for sequence_count in (0, 1, 2, 7, 63, 64, 1000):
        lengths = rng.integers(1, 513, sequence_count).tolist()
        batches = list(plan_batches(lengths, batch_tokens=768, is_padding_expensive=is_padding_expensive))
        assert sorted(index for indices, _ in batches for index in indices) == list(range(sequence_count))
        for indices, (row_count, row_length) in batches:
            assert len(indices) <= row_count <= 768 // row_length
            assert max(lengths[index] for index in indices) <= row_length
            shapes.add((row_count, row_length))
    if is_padding_expensive:
        assert sum(row_count * row_length for _, (row_count, row_length) in batches) < 1.06 * sum(lengths)
    else:
        assert shapes == {(6, 128), (3, 256), (1, 512)}


def test_classify_tokens_returns_unpadded_logits_in_input_order(encoder, hf_model):
    token_id_lists = sample_token_ids(LENGTHS)
    for token_ids, actual in zip(token_id_lists, encoder.classify_tokens(token_id_lists), strict=True):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, compute_hf_logits(hf_model, token_ids).detach(), atol=3e-5)
    assert encoder.classify_tokens([]) == []
    assert encoder.id2label == NLI_LABELS


def test_replaced_params_do_not_reuse_position_projections(encoder):
    token_id_lists = sample_token_ids(LENGTHS)
    encoder.classify_tokens(token_id_lists)
    damaged_params = encoder.params | {"embed_distances": encoder.params["embed_distances"] * np.nan}
    with pytest.raises(UserError, match=r"logits of .* are not finite"):
        dataclasses.replace(encoder, params=damaged_params).classify_tokens(token_id_lists)


def test_classification_rejects_invalid_inputs(encoder):
    for length in (0, 65):
        with pytest.raises(ValueError, match=rf"token_id_lists\[1\] has {length} tokens"):
            encoder.classify_tokens([[1], [1] * length])
    with pytest.raises(UserError, match=f"outside vocab_size={VOCAB_SIZE}"):
        encoder.classify_tokens([[VOCAB_SIZE]])
    with pytest.raises(ValueError, match="requires head='sequence'"):
        encoder.classify_sequences([[1]])


def test_load_encoder_rejects_missing_or_other_head(model_directory, hf_model, tmp_path):
    with pytest.raises(UserError, match=r"not a trained classifier: the parameter pooler\.dense\.weight is missing"):
        load_encoder(str(model_directory), "sequence")
    save_tiny_encoder(tmp_path, MODERNBERT_CONFIG, "sequence")
    with pytest.raises(UserError, match="is a ModernBertForSequenceClassification: use a token classification model"):
        load_encoder(str(tmp_path), "token")


def test_load_encoder_rejects_other_family(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(UserError, match=r"model_type 'bert'.*deberta-v2 or modernbert"):
        load_encoder(str(tmp_path), "token")


@pytest.mark.parametrize("is_config_cached", [False, True])
def test_offline_error_names_download_command_and_builtin_judge(is_config_cached, model_directory, hf_model, tmp_path):
    from huggingface_hub.errors import LocalEntryNotFoundError

    shutil.copy(model_directory / "config.json", tmp_path)
    options = {"return_value": tmp_path} if is_config_cached else {"side_effect": LocalEntryNotFoundError("offline")}
    with (
        mock.patch("huggingface_hub.snapshot_download", **options),
        pytest.raises(UserError, match=r"`hf download owner/model`.*--judge=builtin"),
    ):
        load_encoder("owner/model", "token")


def test_generation_rejects_encoder(model_directory, hf_model):
    with pytest.raises(UserError, match="model_type 'deberta-v2' is not supported: use one of llama"):
        api.load(model_directory)


def test_nli_classifier_loads_pytorch_files_without_importing_pytorch(tmp_path):
    model_directories = [tmp_path / "MiniCheck-DeBERTa", tmp_path / "modernbert"]
    for model_directory, config in zip(model_directories, [DEBERTA_V3_CONFIG, MODERNBERT_CONFIG], strict=True):
        torch.save(save_tiny_encoder(model_directory, config).state_dict(), model_directory / "pytorch_model.bin")
        (model_directory / "model.safetensors").unlink()
    script = """
import sys
from jaxsyn.grounding.judges.nli_classifier import NliClassifier
assert "jax" not in sys.modules
for model_name in sys.argv[1:]:
    assert NliClassifier(model_name).compute_probabilities([("a", "b")]).shape == (1, 2)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, *model_directories], check=True, timeout=120)
