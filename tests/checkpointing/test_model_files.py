"""Tests of locating, validating and hashing a pretrained model's files."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxsyn import api
from jaxsyn.checkpointing.model_files import ModelFiles
from jaxsyn.errors import UserError
from tests.helpers.forward import load_hf_model

EMBEDDING_NAME = "model.embed_tokens.weight"


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def tensors(tiny_model):
    return load_file(tiny_model / "model.safetensors")


def update_hf_config(model_directory, **overrides):
    config_path = model_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))


def test_sharded_safetensors_have_same_fingerprint_as_single_file(tiny_model, model_copy):
    (model_copy / "model.safetensors").unlink()
    load_hf_model(tiny_model).save_pretrained(model_copy, max_shard_size="20KB")
    assert len(list(model_copy.glob("*.safetensors"))) > 2
    assert ModelFiles(str(model_copy)).fingerprint == ModelFiles(str(tiny_model)).fingerprint


@pytest.mark.parametrize(
    ("overrides", "expected_tensor_name"),
    [
        ({"tie_word_embeddings": False}, "lm_head.weight"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"intermediate_size": 48}, "gate_proj"),
    ],
)
def test_load_error_contains_name_of_mismatched_tensor(model_copy, overrides, expected_tensor_name):
    update_hf_config(model_copy, **overrides)
    with pytest.raises(UserError, match=expected_tensor_name):
        api.load(model_copy)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_load_rejects_quantized_weight(model_copy, tensors, dtype):
    tensor_name = "model.layers.1.mlp.up_proj.weight"
    save_file(tensors | {tensor_name: tensors[tensor_name].astype(dtype)}, model_copy / "model.safetensors")
    with pytest.raises(UserError, match=f"{tensor_name} in .* has dtype {dtype}"):
        api.load(model_copy)


def test_load_accepts_tied_embedding_under_output_name(model_copy, tensors):
    tensors["lm_head.weight"] = tensors.pop(EMBEDDING_NAME)
    save_file(tensors, model_copy / "model.safetensors")
    actual = api.load(model_copy, dtype="float32").params["embed_tokens"]
    np.testing.assert_array_equal(actual, tensors["lm_head.weight"])


def test_content_hash_depends_on_content_but_not_on_location(tiny_model, model_copy, tensors):
    content_hashes = [ModelFiles(str(model_copy)).content_hash]
    assert content_hashes[0] == ModelFiles(str(tiny_model)).content_hash
    (model_copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    content_hashes.append(ModelFiles(str(model_copy)).content_hash)
    update_hf_config(model_copy, rms_norm_eps=0.1)
    content_hashes.append(ModelFiles(str(model_copy)).content_hash)
    tensors[EMBEDDING_NAME][1, 1] += 1  # `fingerprint` does not sample this row
    save_file(tensors, model_copy / "model.safetensors")
    content_hashes.append(ModelFiles(str(model_copy)).content_hash)
    assert len(set(content_hashes)) == 4


def test_model_files_rejects_training_workdir(tmp_path):
    (tmp_path / "run.json").touch()
    with pytest.raises(UserError, match="--checkpoint"):
        ModelFiles(str(tmp_path))


def test_gated_model_error_contains_access_url_and_login_command(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", mock.Mock(side_effect=GatedRepoError.__new__(GatedRepoError))
    )
    with pytest.raises(UserError, match=r"huggingface\.co/meta-llama/Llama-2-7b-chat-hf.*hf auth login"):
        ModelFiles("meta-llama/Llama-2-7b-chat-hf")
