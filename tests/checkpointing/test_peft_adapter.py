"""Tests of using adapters that PEFT wrote as jaxsyn checkpoints."""

import json
import shutil

import numpy as np
import pytest

from jaxsyn import api
from jaxsyn.errors import UserError
from tests.helpers import hf_serving
from tests.helpers.tiny_models import save_tiny_model, train_tiny_model

NONUNIFORM_OPTIONS = {
    "target_modules": ["q_proj", "v_proj"],
    "layers_to_transform": [1],
    "rank_pattern": {"v_proj": 2},
    "alpha_pattern": {r"layers\.1\.self_attn\.q_proj": 3},
    "use_rslora": True,
}


@pytest.fixture(scope="module")
def adapter_directory(tiny_model, tmp_path_factory):
    """An adapter of one layer, with a different rank and scale for each module."""
    output_directory = tmp_path_factory.mktemp("adapter")
    hf_serving.save_peft_adapter(tiny_model, output_directory, **NONUNIFORM_OPTIONS)
    return output_directory


def copy_adapter_with_overrides(adapter_directory, parent_directory, overrides):
    """Returns a copy of the adapter in `parent_directory`, with `overrides` in its adapter_config.json."""
    config_path = shutil.copytree(adapter_directory, parent_directory / "copy") / "adapter_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    return config_path.parent


def read_params(checkpoint):
    system = api.describe(checkpoint=checkpoint)
    return system.finetuned_weights.read_params(system.files)


@pytest.mark.parametrize(
    "peft_options",
    [
        {"uses_safetensors": False},
        {"target_modules": "all-linear", "exclude_modules": ["k_proj"]},
        {"target_modules": r".*\.0\.mlp\.(up|down)_proj|.*o_proj", "rank_pattern": {"up_proj": 7}},
        NONUNIFORM_OPTIONS,
    ],
)
def test_merged_export_matches_peft_logits(tiny_model, tmp_path, peft_options):
    import torch
    import transformers

    peft_model = hf_serving.save_peft_adapter(tiny_model, tmp_path / "adapter", **peft_options)
    output_directory = api.export(tmp_path / "adapter", tmp_path / "output")
    merged_model = transformers.AutoModelForCausalLM.from_pretrained(output_directory)
    token_ids = torch.arange(100, 120)[None]
    with torch.no_grad():
        np.testing.assert_allclose(merged_model(token_ids).logits, peft_model(token_ids).logits, atol=1e-4)


def test_adapter_replies_match_peft(adapter_directory):
    import peft

    system = api.describe(checkpoint=adapter_directory)
    peft_model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter_directory)
    prompts = [hf_serving.encode_with_exported_ids(system, messages) for messages in hf_serving.CONVERSATIONS]
    expected = [hf_serving.generate_hf_reply(peft_model, prompt_ids) for prompt_ids in prompts]
    assert hf_serving.generate_jaxsyn_replies(system) == expected
    with peft_model.disable_adapter():
        assert [hf_serving.generate_hf_reply(peft_model, prompt_ids) for prompt_ids in prompts] != expected


def test_training_from_adapter_preserves_zero_padding(tiny_model, adapter_directory, tmp_path):
    workdir = train_tiny_model(tiny_model, tmp_path / "run", {"train.init": adapter_directory, "train.alpha": 1})
    trained_params = read_params(workdir)
    for parameter_path, initial_value in read_params(adapter_directory).items():
        assert 0 < np.abs(trained_params[parameter_path] - initial_value).max() < 1e-3
        np.testing.assert_array_equal(trained_params[parameter_path] == 0, initial_value == 0)


@pytest.mark.parametrize(
    ("option_name", "option_value"),
    [
        ("peft_type", "PROMPT_TUNING"),
        ("task_type", "SEQ_CLS"),
        ("use_dora", True),
        ("bias", "all"),
        ("lora_bias", True),
        ("modules_to_save", ["lm_head"]),
        ("layer_replication", [[0, 2]]),
        ("target_parameters", ["experts"]),
        ("trainable_token_indices", [0]),
        ("init_lora_weights", "pissa"),
        ("unknown_option", 1),
    ],
)
def test_describe_rejects_unsupported_option(adapter_directory, tmp_path, option_name, option_value):
    with pytest.raises(UserError, match=f"{option_name}=.* is not supported"):
        api.describe(checkpoint=copy_adapter_with_overrides(adapter_directory, tmp_path, {option_name: option_value}))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"layers_to_transform": None}, "lacks the tensor .*layers.0"),
        ({"r": 5}, r"has shape \(4, 32\)"),
        ({"r": 0}, "invalid target, rank or alpha"),
        ({"target_modules": "("}, "invalid target, rank or alpha"),
        ({"target_modules": ["up_proj"]}, "no LoRA weights"),
        ({"base_model_name_or_path": None}, "pass --model"),
    ],
)
def test_export_rejects_inconsistent_adapter_config(adapter_directory, tmp_path, overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        api.export(copy_adapter_with_overrides(adapter_directory, tmp_path, overrides), tmp_path / "output")


def test_describe_rejects_non_lora_tensor(tiny_model, tmp_path):
    hf_serving.save_peft_adapter(tiny_model, tmp_path / "adapter", target_modules=["q_proj"], modules_to_save=["norm"])
    with pytest.raises(UserError, match=r"contains .*norm"):
        api.describe(checkpoint=copy_adapter_with_overrides(tmp_path / "adapter", tmp_path, {"modules_to_save": None}))


def test_export_rejects_base_model_with_fewer_layers(adapter_directory, tmp_path):
    one_layer_model = save_tiny_model(tmp_path / "model", num_hidden_layers=1)
    with pytest.raises(UserError, match="which the model does not have"):
        api.export(adapter_directory, tmp_path / "output", model=one_layer_model)
