"""Tests of the parsing and validation of config values."""

import dataclasses
from pathlib import Path

import pytest

from jaxsyn.config.schema import CONFIG_KEYS, Config, validate_settings
from jaxsyn.errors import UserError


@pytest.mark.parametrize(
    ("config_key", "raw_value", "expected"),
    [
        ("train.truncate", "true", True),
        ("train.truncate", "True", True),
        ("train.truncate", True, True),
        ("train.truncate", "false", False),
        ("train.truncate", "0", False),
        ("train.steps", "1e3", 1000),
        ("train.alpha", 1, 1.0),
        ("train.max_length", "auto", None),
        ("model.dtype", "auto", "auto"),
        ("model.name", Path("models/tiny"), "models/tiny"),
        ("lora.targets", "q_proj, o_proj,", ("q_proj", "o_proj")),
        ("lora.targets", ["q_proj"], ("q_proj",)),
    ],
)
def test_validate_settings_converts_value_to_field_type(config_key, raw_value, expected):
    actual = validate_settings({config_key: raw_value})[config_key]
    assert actual == expected
    assert type(actual) is type(expected)


@pytest.mark.parametrize(
    ("config_key", "raw_value", "expected_constraint"),
    [
        ("train.steps", "0", "from 1 to 100,000,000"),
        ("train.steps", "2.5", "an integer"),
        ("train.batch_size", None, "an integer"),
        ("train.alpha", "1.5", "from 0 to 1"),
        ("train.learning_rate", "nan", "a finite number"),
        ("train.truncate", "maybe", "true or false"),
        ("train.method", "qlora", "one of postfix, lora, full"),
        ("dpo.beta", "0", "above 0"),
        ("lora.dropout", 1, "at least 0 and below 1"),
        ("lora.targets", "q_proj,wq", "one or more of q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"),
        ("lora.targets", 3, "a comma-separated list"),
        ("system_message", 3, "a string"),
    ],
)
def test_validate_settings_error_contains_key_constraint_and_value(config_key, raw_value, expected_constraint):
    with pytest.raises(UserError) as error_info:
        validate_settings({config_key: raw_value})
    assert str(error_info.value) == f"{config_key} must be {expected_constraint}, not {raw_value!r}"


@pytest.mark.parametrize(("config_key", "expected_key"), [("train.stpes", "train.steps"), ("tensor", "mesh.tensor")])
def test_validate_settings_suggests_similar_key(config_key, expected_key):
    with pytest.raises(UserError, match=f"unknown config key '{config_key}'; did you mean '{expected_key}'"):
        validate_settings({config_key: 1})


def test_config_round_trips_through_settings_and_is_hashable():
    expected = dataclasses.replace(Config.from_settings({"train": {"truncate": True}}), seed=3)
    actual = Config.from_settings(expected.to_settings())
    assert actual == expected
    assert hash(actual) == hash(expected)


def test_config_keys_are_documented(pytestconfig):
    documentation = "".join((pytestconfig.rootpath / "docs" / name).read_text() for name in ("config.md", "grpo.md"))
    assert [config_key for config_key in CONFIG_KEYS if f"`{config_key}`" not in documentation] == []
