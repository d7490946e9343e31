"""Checkpoints that the export tests share."""

import pytest

from tests.helpers.tiny_models import train_tiny_model


@pytest.fixture(scope="session")
def training_settings():
    """A short run, with a system message that requires escaping in a Jinja template."""
    system_message = 'Quote "only" {{ this }} {% text %} \\n,\n\tКиїв 🙂.'
    return {"train.alpha": 1, "train.steps": 2, "train.learning_rate": 0.02, "system_message": system_message}


@pytest.fixture(scope="session")
def postfix_workdir(tiny_model, training_settings, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("private-runs") / "secret-postfix"
    return train_tiny_model(tiny_model, workdir, training_settings)


@pytest.fixture(scope="session")
def lora_workdir(tiny_model, training_settings, tmp_path_factory):
    settings = training_settings | {"train.method": "lora", "lora.targets": "v_proj,down_proj"}
    return train_tiny_model(tiny_model, tmp_path_factory.mktemp("lora"), settings)
