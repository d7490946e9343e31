"""Tests of the settings that a model card lists."""

import types

import pytest

from jaxsyn.config.resolution import resolve_config
from jaxsyn.exporting.public_settings import get_public_settings
from jaxsyn.models.adapters import create_adapter

COMMON_KEYS = {"seed", "model.dtype", "model.format", "model.quantization"} | {
    f"train.{name}"
    for name in (
        *("method", "steps", "batch_size", "learning_rate", "schedule", "warmup", "clip", "weight_decay"),
        *("adam_beta1", "adam_beta2", "adam_epsilon"),
    )
}
POSTFIX_KEYS = {"postfix.length", "postfix.init"}
NAMES_KEYS = {"train.alpha", "data.train", "data.names", "data.names_per_list"}
KL_KEYS = {"train.alpha", "train.context_weight", "train.truncate", "data.reference", "data.reference_tokens"}
DPO_KEYS = {"train.truncate", "data.train", "dpo.beta", "dpo.loss", "dpo.nll_weight"}
LORA_KEYS = {"lora.rank", "lora.alpha", "lora.targets"}


def make_weights(algorithm, overrides):
    config = resolve_config(algorithm, overrides)
    adapter = create_adapter(config.train.method, config.postfix, config.lora)
    return types.SimpleNamespace(algorithm=algorithm, settings=config.to_settings(), adapter=adapter)


@pytest.mark.parametrize(
    ("algorithm", "overrides", "expected_keys"),
    [
        ("train", {}, POSTFIX_KEYS | NAMES_KEYS | KL_KEYS | {"data.reference_share"}),
        ("train", {"train.alpha": 1, "data.reference_columns": "context=Body"}, POSTFIX_KEYS | NAMES_KEYS),
        ("train", {"train.alpha": 0, "train.method": "lora"}, KL_KEYS | LORA_KEYS | {"lora.dropout"}),
        (
            "train",
            {"train.alpha": 1, "train.method": "full", "data.train": "rows.csv", "data.columns": "prompt=Ask"},
            {"train.alpha", "train.truncate", "data.train", "data.columns"},
        ),
        ("dpo", {}, DPO_KEYS | LORA_KEYS | {"dpo.label_smoothing"}),
        (
            "dpo",
            {"dpo.loss": "ipo", "train.method": "postfix", "train.init": "run"},
            DPO_KEYS | {"postfix.length", "train.init"},
        ),
    ],
)
def test_only_used_settings_are_listed(algorithm, overrides, expected_keys):
    assert set(get_public_settings(make_weights(algorithm, overrides))) == COMMON_KEYS | expected_keys


def test_grpo_lists_its_section_and_reference_data():
    overrides = {"grpo.judge": "detector:/home/user/judge", "grpo.rewards": "grounding,secret.py"}
    settings = get_public_settings(make_weights("grpo", overrides))
    expected_keys = COMMON_KEYS | LORA_KEYS | {"train.truncate", "data.reference", "data.reference_tokens"}
    assert {key for key in settings if not key.startswith("grpo.")} == expected_keys
    assert settings["grpo.samples"] == 4
    assert settings["grpo.judge"] == settings["grpo.rewards"] == "(not published)"


def test_private_values_are_redacted():
    overrides = {"data.train": "secret.csv", "data.columns": "prompt=secret", "train.init": "secret"}
    settings = get_public_settings(make_weights("train", overrides | {"model.name": "/secret"}))
    assert "secret" not in str(settings)
    assert settings["data.reference"] == "builtin"
