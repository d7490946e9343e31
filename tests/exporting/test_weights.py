"""Tests of the dtypes and the postfix rows of exported weights."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxsyn import api
from jaxsyn.checkpointing.finetuned_weights import open_finetuned_weights
from jaxsyn.checkpointing.model_files import ModelFiles
from jaxsyn.exporting import shards
from jaxsyn.exporting.weights import AVERAGED_ROW_COUNT, compute_suppressed_token_row
from tests.helpers import hf_serving
from tests.helpers.tiny_models import SMOLLM2_MODEL_ID

SMOLLM2_VOCAB_SIZE = 49_152


@pytest.mark.parametrize("seed", range(5))
def test_suppressed_token_row_has_bounded_probability_for_any_hidden_state(seed):
    rng = np.random.default_rng(seed)
    embedding = np.float32(rng.normal(size=(6000, 16)) + rng.normal(size=16) * 3)
    suppressed_row = compute_suppressed_token_row(embedding)
    hidden_states = np.vstack([rng.normal(size=(200, 16)), suppressed_row, suppressed_row - embedding.mean(axis=0)])
    for scale in (0.01, 1, 100):
        logits = scale * hidden_states @ np.vstack([embedding, suppressed_row]).T
        log_probabilities = logits[:, -1] - np.logaddexp.reduce(logits, axis=1)
        assert log_probabilities.max() < -np.log(AVERAGED_ROW_COUNT)
        assert (logits.argmax(axis=1) < len(embedding)).all()


def test_virtual_tokens_have_negligible_probability_in_pretrained_tied_model(postfix_workdir, tmp_path, monkeypatch):
    import torch

    # The worst case for a tied model is a postfix equal to the embeddings of frequent tokens, as at initialization.
    postfix = ModelFiles(SMOLLM2_MODEL_ID).read_embeddings(range(260, 270)).astype(np.float32)
    weights_class = type(open_finetuned_weights(postfix_workdir))
    monkeypatch.setattr(weights_class, "read_parameter", lambda *_: postfix)
    monkeypatch.setattr(weights_class, "check_base_model", lambda *_: None)
    output_directory = api.export(postfix_workdir, tmp_path / "output", model=SMOLLM2_MODEL_ID)
    assert json.loads((output_directory / "config.json").read_text())["dtype"] == "bfloat16"
    hf_model, hf_tokenizer = hf_serving.load_hf_export(output_directory)
    np.testing.assert_array_equal(hf_model.get_input_embeddings().weight[SMOLLM2_VOCAB_SIZE:].detach(), postfix)
    messages = hf_serving.CONVERSATIONS[-1]
    token_ids = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        postfix_probabilities = hf_model(token_ids).logits[0].softmax(-1)[:, SMOLLM2_VOCAB_SIZE:]
    assert postfix_probabilities.max() < 1e-6
    is_text_token = token_ids[0] < SMOLLM2_VOCAB_SIZE  # a reply never follows a postfix token
    assert postfix_probabilities[is_text_token].sum(-1).max() < 1e-6


def test_auto_dtype_is_lossless_and_bfloat16_logs_rounding_error(tiny_model, tmp_path, caplog):
    model_directory = shutil.copytree(tiny_model, tmp_path / "model")
    weight_path = model_directory / "model.safetensors"
    base_tensors = {tensor_name: tensor.astype("bfloat16") for tensor_name, tensor in load_file(weight_path).items()}
    shards.write_safetensors(weight_path, base_tensors.items())
    adapter_directory = tmp_path / "adapter"
    # The small `lora_alpha` makes the update comparable to the rounding error of bfloat16.
    hf_serving.save_peft_adapter(
        model_directory, adapter_directory, target_modules=["v_proj", "down_proj"], lora_alpha=0.01
    )

    output_directory = api.export(adapter_directory, tmp_path / "auto")
    assert "Rounding" not in caplog.text
    assert json.loads((output_directory / "config.json").read_text())["dtype"] == "float32"
    for tensor_name, tensor in load_file(output_directory / "model.safetensors").items():
        is_finetuned = "v_proj" in tensor_name or "down_proj" in tensor_name
        assert tensor.dtype.name == ("float32" if is_finetuned else "bfloat16")
        assert np.array_equal(tensor, base_tensors[tensor_name]) != is_finetuned

    output_directory = api.export(adapter_directory, tmp_path / "bfloat16", dtype="bfloat16")
    assert {tensor.dtype.name for tensor in load_file(output_directory / "model.safetensors").values()} == {"bfloat16"}
    assert "Rounding to bfloat16" in caplog.text
