"""Tests that exports reproduce their checkpoints in transformers, PEFT and jaxsyn."""

import json
from unittest import mock

import pytest

from jaxsyn import api
from jaxsyn.data.types import Prompt
from jaxsyn.errors import UserError
from jaxsyn.export import main
from jaxsyn.exporting import licenses, shards
from tests.helpers import hf_serving
from tests.helpers.tiny_models import save_tiny_model, train_tiny_model


def run_export_command(checkpoint, output_directory, *flags):
    assert main([f"--checkpoint={checkpoint}", f"--output={output_directory}", *flags]) == 0
    return output_directory


def read_json(json_path):
    return json.loads(json_path.read_text())


@pytest.fixture(scope="module")
def postfix_export(postfix_workdir, tmp_path_factory):
    return run_export_command(postfix_workdir, tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def postfix_replies(postfix_workdir):
    return hf_serving.generate_jaxsyn_replies(api.describe(checkpoint=postfix_workdir))


def test_postfix_export_matches_checkpoint_in_transformers(postfix_workdir, postfix_export):
    hf_serving.assert_exports_match_checkpoint(postfix_workdir, postfix_export)


def test_lora_exports_match_checkpoint_in_transformers_peft_and_jaxsyn(lora_workdir, training_settings, tmp_path):
    model_directory = run_export_command(lora_workdir, tmp_path / "model")
    adapter_directory = run_export_command(lora_workdir, tmp_path / "adapter", "--format=peft")
    expected_replies = hf_serving.assert_exports_match_checkpoint(lora_workdir, model_directory, adapter_directory)
    adapter_system = api.describe(checkpoint=adapter_directory)
    assert adapter_system.system_message == training_settings["system_message"]
    assert hf_serving.generate_jaxsyn_replies(adapter_system) == expected_replies


def test_export_logs_a_custom_system_message_unless_it_is_replaced(lora_workdir, tmp_path, caplog):
    api.export(lora_workdir, tmp_path / "public", system_message="Be brief.")
    assert "checkpoint's system message" not in caplog.text
    assert not any(b"{% text %}" in path.read_bytes() for path in (tmp_path / "public").iterdir())
    api.export(lora_workdir, tmp_path / "private")
    assert "checkpoint's system message" in caplog.text


def test_sharded_full_export_matches_checkpoint(training_settings, tmp_path, monkeypatch):
    model_directory = save_tiny_model(tmp_path / "model", "qwen2")
    settings = training_settings | {"train.method": "full", "model.format": "syntra"}
    workdir = train_tiny_model(model_directory, tmp_path / "run", settings)
    monkeypatch.setattr(shards, "MAX_SHARD_BYTES", 30_000)
    output_directory = run_export_command(workdir, tmp_path / "output")
    assert len(list(output_directory.glob("model-*-of-*.safetensors"))) > 2
    assert len({file_path.stat().st_mode for file_path in output_directory.iterdir()}) == 1
    hf_serving.assert_exports_match_checkpoint(workdir, output_directory)


def save_sentencepiece_model(public_data, parent_directory, model_name):
    """Saves a tiny model in a directory named `model_name`, from which jaxsyn infers Vicuna's chat format."""
    tokenizer_directory = public_data / "model-configs" / model_name
    return save_tiny_model(parent_directory / model_name, tokenizer_directory=tokenizer_directory, vocab_size=32_000)


def test_sentencepiece_lora_exports_match_checkpoint(public_data, training_settings, tmp_path):
    model_directory = save_sentencepiece_model(public_data, tmp_path, "Llama-2-7b-chat-hf")
    workdir = train_tiny_model(model_directory, tmp_path / "run", training_settings | {"train.method": "lora"})
    output_directory = run_export_command(workdir, tmp_path / "output")
    adapter_directory = run_export_command(workdir, tmp_path / "adapter", "--format=peft")
    hf_serving.assert_exports_match_checkpoint(workdir, output_directory, adapter_directory)
    assert read_json(output_directory / "added_tokens.json") == {}
    # Without these overrides, llama-server encodes the prompts differently.
    assert "--override-kv" not in (output_directory / "README.md").read_text()
    assert "--override-kv tokenizer.ggml.add_space_prefix=bool:false\n" in (adapter_directory / "README.md").read_text()
    chatml_directory = run_export_command(workdir, tmp_path / "chatml", "--chat_format=chatml")
    assert "--override-kv tokenizer.ggml.add_bos_token=bool:false\n" in (chatml_directory / "README.md").read_text()


def test_sentencepiece_postfix_export_matches_checkpoint(public_data, training_settings, tmp_path):
    model_directory = save_sentencepiece_model(public_data, tmp_path, "vicuna-13b-v1.3")
    workdir = train_tiny_model(model_directory, tmp_path / "run", training_settings)
    output_directory = run_export_command(workdir, tmp_path / "output")
    hf_serving.assert_exports_match_checkpoint(workdir, output_directory)
    expected_tokens = {f"<|postfix_{postfix_index}|>": 32_000 + postfix_index for postfix_index in range(10)}
    assert read_json(output_directory / "added_tokens.json") == expected_tokens


def test_export_handles_padded_vocabulary_date_template_and_missing_stop_token(training_settings, tmp_path):
    model_directory = save_tiny_model(tmp_path / "model", vocab_size=49_216, tie_word_embeddings=False, eos_token_id=0)
    chat_template = "{{ strftime_now('%Y') }} " + read_json(model_directory / "tokenizer_config.json")["chat_template"]
    (model_directory / "chat_template.jinja").write_text(chat_template)
    (model_directory / "generation_config.json").write_text('{"eos_token_id": 0, "repetition_penalty": 2.0}')
    workdir = train_tiny_model(model_directory, tmp_path / "run", training_settings)
    output_directory = run_export_command(workdir, tmp_path / "output")
    assert read_json(output_directory / "config.json")["vocab_size"] == 49_216
    assert api.describe(output_directory).chat.render_prompt(Prompt.from_text("?")).startswith("2024 ")
    expected_config = {"eos_token_id": [2, 0], "suppress_tokens": list(range(49_152, 49_162))}
    assert read_json(output_directory / "generation_config.json") == expected_config
    hf_serving.assert_exports_match_checkpoint(workdir, output_directory)


def test_postfix_export_loads_as_jaxsyn_model(postfix_export, postfix_replies, training_settings):
    system = api.describe(postfix_export)
    assert system.system_message == training_settings["system_message"]
    assert hf_serving.generate_jaxsyn_replies(system) == postfix_replies
    with pytest.raises(UserError, match="format=chatml would drop"):
        api.load(postfix_export, format="chatml")


@pytest.mark.parametrize(
    ("export_kwargs", "expected_message"),
    [({"format": "peft"}, "only LoRA"), ({"format": "gguf"}, "hf, peft"), ({"dtype": "int8"}, "int8")],
)
def test_export_rejects_invalid_option(postfix_workdir, tmp_path, export_kwargs, expected_message):
    with pytest.raises(UserError, match=expected_message):
        api.export(postfix_workdir, tmp_path / "output", **export_kwargs)


def test_export_does_not_overwrite_existing_files(postfix_workdir, tiny_model, postfix_export):
    step_directory = postfix_workdir / "checkpoints" / "9"
    for output_path in (postfix_workdir, tiny_model, postfix_export, postfix_workdir / "config.json", step_directory):
        with pytest.raises(UserError, match=r"not an empty directory|training run's checkpoints"):
            api.export(postfix_workdir, output_path)
    assert not step_directory.exists()


def test_interrupted_export_leaves_no_files(postfix_workdir, tmp_path, monkeypatch):
    stale_directory = tmp_path / ".output.jaxsyn-partial"  # the temporary directory of a killed export
    stale_directory.mkdir()
    (stale_directory / "0").touch()
    monkeypatch.setattr(licenses, "copy_license_files", mock.Mock(side_effect=KeyboardInterrupt))
    assert main([f"--checkpoint={postfix_workdir}", f"--output={tmp_path / 'output'}"]) == 130
    assert not list(tmp_path.iterdir())
