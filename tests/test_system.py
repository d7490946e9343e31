"""Tests of `System` and `describe`."""

import shutil

import pytest

from jaxsyn import api
from jaxsyn.errors import UserError
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.system import describe


def test_fingerprint_fields_depend_on_options_but_not_on_location(tiny_model, tmp_path):
    copied_model_directory = shutil.copytree(tiny_model, tmp_path / "model")
    expected_fields = describe(tiny_model, quantization="int8").fingerprint_fields
    system = describe(copied_model_directory, quantization="int8", context_weight=0.0)
    assert compute_fingerprint(system.fingerprint_fields) == compute_fingerprint(expected_fields)
    assert (expected_fields["quantization"], expected_fields["model_content"]) == ("int8", system.files.content_hash)
    assert system.with_context_weight(0.5).fingerprint_fields == expected_fields | {"context_weight": 0.5}


def test_describe_rejects_negative_context_weight(tiny_model):
    with pytest.raises(UserError, match=r"context_weight must be between 0 and .*, not -1"):
        describe(tiny_model, context_weight=-1)


def test_system_with_only_tokenizer_renders_prompts(tiny_model, tmp_path):
    copied_model_directory = shutil.copytree(
        tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("config.json")
    )
    system = describe(copied_model_directory)
    assert system.max_length == 8192
    assert "Hi" in system.chat.render_prompt(api.Prompt.from_text("Hi"))
    with pytest.raises(UserError, match=r"no config\.json"):
        api.load(copied_model_directory)
