"""Parsing of config.json, and the parameter specs that are derived from it."""

import json

import pytest

from jaxsyn.errors import UserError
from jaxsyn.models.llama.config import LlamaConfig
from tests.helpers.tiny_models import TINY_HF_CONFIG

HF_CONFIG = TINY_HF_CONFIG | {"model_type": "llama"}
LLAMA3_ROPE_SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def parse_config(**overrides):
    return LlamaConfig.from_hf_config(HF_CONFIG | overrides)


def test_from_hf_config_accepts_both_rope_schemas():
    expected = parse_config(rope_theta=500.0, rope_scaling=LLAMA3_ROPE_SCALING)
    assert parse_config(rope_parameters=LLAMA3_ROPE_SCALING | {"rope_theta": 500.0}) == expected
    assert parse_config(rope_theta=500.0, rope_scaling=LLAMA3_ROPE_SCALING | {"factor": 8}) != expected


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"rope_scaling": {"rope_type": "linear"}}, "lacks the required key 'factor'"),
        ({"model_type": "gemma"}, "gemma"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_from_hf_config_rejects_unsupported_option(overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_config(**overrides)


def test_fused_specs_replace_unfused_weight_specs():
    config = parse_config()
    specs = config.get_parameter_specs(is_fused=True)
    fused_spec = specs["layers/qkv_proj/weight"]
    assert fused_spec.shape == (2, 32 + 16 + 16, 32)
    assert fused_spec.source_paths == ("layers/q_proj/weight", "layers/k_proj/weight", "layers/v_proj/weight")
    assert specs.keys().isdisjoint(fused_spec.source_paths)
    assert sum(spec.size for spec in specs.values()) == config.parameter_count


@pytest.mark.parametrize(
    ("model_name", "expected_billions"),
    [
        ("vicuna-13b-v1.3", 13.02),
        ("Llama-3.1-8B", 8.03),
        ("Llama-3.2-1B-Instruct", 1.24),
        ("Qwen2.5-7B-Instruct", 7.62),
    ],
)
def test_parameter_count_matches_published_size(public_data, model_name, expected_billions):
    hf_config = json.loads((public_data / "model-configs" / model_name / "config.json").read_bytes())
    assert round(LlamaConfig.from_hf_config(hf_config).parameter_count / 1e9, 2) == expected_billions
