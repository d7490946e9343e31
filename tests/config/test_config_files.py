"""Tests of shipped, user-written and stored config files."""

import json

import pytest

from jaxsyn.config.resolution import resolve_config
from jaxsyn.config.schema import Config
from jaxsyn.config_files import list_shipped_configs, read_config
from jaxsyn.errors import UserError
from tests.helpers.tiny_models import SHORT_RUN_SETTINGS


def test_smollm2_config_equals_defaults():
    assert resolve_config("train", read_config("smollm2")) == resolve_config("train")


@pytest.mark.parametrize("config_name", ["orca", "vicuna", "llama2_7b", "llama2_13b"])
def test_syntra_configs_match_published_hyperparameters(config_name):
    expected = {
        "train.learning_rate": 1e-4,
        "train.adam_epsilon": 1e-7,
        "train.alpha": 0.5,
        "train.weight_decay": 0,
        "data.reference_share": 0.5,
        "data.names_per_list": 100,
        "postfix.length": 10,
        "postfix.init": " ",
    }
    settings = resolve_config("train", read_config(config_name)).to_settings()
    assert config_name in list_shipped_configs()
    assert {config_key: settings[config_key] for config_key in expected} == expected
    assert settings["train.steps"] * settings["train.batch_size"] == 100_000


def test_read_config_loads_workdir_config(tiny_checkpoint):
    config_path = tiny_checkpoint / "config.json"
    actual = resolve_config("train", read_config(config_path))
    assert actual == Config.from_settings(json.loads(config_path.read_text()))
    assert actual.train.batch_size == SHORT_RUN_SETTINGS["train.batch_size"]


@pytest.mark.parametrize(
    ("file_name", "file_text", "expected_message"),
    [
        ("config.py", "steps = 3", r"define get_config\(\)"),
        ("config.json", "[1]", "must be a dict of settings, not list"),
        ("config.json", '{"train": {"steps": 0}}', "train.steps must be"),
    ],
)
def test_read_config_rejects_invalid_file(tmp_path, file_name, file_text, expected_message):
    (tmp_path / file_name).write_text(file_text)
    with pytest.raises(UserError, match=expected_message):
        read_config(tmp_path / file_name)
