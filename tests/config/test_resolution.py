"""Tests of the precedence of config overrides and of the constraints between keys."""

import pytest

from jaxsyn.config.resolution import resolve_config
from jaxsyn.errors import UserError


def test_resolve_config_treats_steps_and_epochs_as_mutually_exclusive():
    actual = resolve_config("train", {"train": {"epochs": 2}}, {"train.steps": 1000}).train
    assert (actual.steps, actual.epochs) == (1000, None)
    assert resolve_config("train", {"train.epochs": "2"}).train.steps is None


@pytest.mark.parametrize(
    ("algorithm", "overrides", "expected_learning_rate"),
    [
        ("train", {"train.method": "postfix"}, 0.5),
        ("train", {"train.method": "lora"}, 2e-4),
        ("train", {"train.method": "full"}, 2e-5),
        ("train", {"train.method": "full", "train.learning_rate": 0.25}, 0.25),
        ("dpo", {"train.method": "lora"}, 3e-4),
    ],
)
def test_resolve_config_resets_learning_rate_when_method_changes(algorithm, overrides, expected_learning_rate):
    base_settings = {"train.method": "postfix", "train.learning_rate": 0.5}
    assert resolve_config(algorithm, base_settings, overrides).train.learning_rate == expected_learning_rate


@pytest.mark.parametrize(
    ("algorithm", "settings", "expected_message"),
    [
        ("train", {"train.steps": 1, "train.epochs": 1}, "exactly one of train.steps and train.epochs"),
        ("train", {"train.method": "full", "model.quantization": "int8"}, "quantization=int8 applies to frozen"),
        ("train", {"data.reference": ""}, "train.alpha=0.5 requires data.reference"),
        ("grpo", {"grpo.keep_length": True, "grpo.samples": 2, "train.batch_size": 1}, "more than 2 samples"),
        ("dpo", {"dpo.loss": "ipo", "dpo.label_smoothing": 0.1}, "dpo.label_smoothing=0.1 is not supported"),
    ],
)
def test_resolve_config_rejects_incompatible_values(algorithm, settings, expected_message):
    with pytest.raises(UserError, match=expected_message):
        resolve_config(algorithm, settings)
