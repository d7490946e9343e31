"""Tests of exporting the workdirs of release 0.1, and of loading the exports of release 0.1."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxsyn import api

from . import commands
from .assertions import assert_json_compatible
from .commands import read_json, run_command


def read_tensors(export_directory):
    return {
        tensor_name: tensor
        for tensor_path in export_directory.glob("*.safetensors")
        for tensor_name, tensor in load_file(tensor_path).items()
    }


def encode_conversations(export_directory):
    """Returns the token ids from the chat template in `export_directory`, without and with a system message."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(export_directory)
    messages = [{"role": "user", "content": "When does it leave?"}]
    conversations = [messages, [{"role": "system", "content": "Be brief."}, *messages]]
    return tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("export_name", commands.EXPORTS)
def test_exported_files_match_release(export_name):
    expected_directory, output_directory = Path("exports", export_name), Path("new_export")

    run_command(*commands.get_export_arguments(export_name, output_directory))

    tensors, expected_tensors = read_tensors(output_directory), read_tensors(expected_directory)
    assert expected_tensors
    assert tensors.keys() == expected_tensors.keys()
    # Only merging LoRA does arithmetic, whose rounding depends on the processor.
    tolerance = 1e-6 if export_name == "lora_dpo_hf" else 0
    for tensor_name, expected_tensor in expected_tensors.items():
        np.testing.assert_allclose(
            tensors[tensor_name], expected_tensor, rtol=0, atol=tolerance, err_msg=tensor_name, strict=True
        )
    for expected_path in expected_directory.iterdir():
        actual_path = output_directory / expected_path.name
        assert actual_path.is_file()
        # transformers writes the tokenizer's files, in a format that depends on its version.
        if actual_path.suffix == ".json" and not actual_path.name.startswith("tokenizer"):
            expected_content = read_json(expected_path)
            expected_content.pop("transformers_version", None)
            assert_json_compatible(read_json(actual_path), expected_content, actual_path.name)
    assert encode_conversations(output_directory) == encode_conversations(expected_directory)


@pytest.mark.parametrize(("export_name", "load_option"), [("full_hf", "model"), ("lora_dpo_peft", "checkpoint")])
def test_export_generates_the_replies_of_its_workdir(export_name, load_option, expected_outputs):
    run_name, _ = commands.EXPORTS[export_name]
    replies = commands.generate_greedy_replies(**{load_option: f"exports/{export_name}"})
    assert replies == expected_outputs["runs"][run_name]["replies"]


def test_postfix_export_loads_with_its_postfix_tokens():
    """A prompt above the length limit is only tokenized, which avoids compiling for the larger vocabulary."""
    prompt = "ferry " * 600
    (export_reply,) = api.generate(api.load("exports/postfix_hf", dtype="float32"), [prompt])
    (workdir_reply,) = api.generate(api.load(checkpoint="runs/postfix", dtype="float32"), [prompt])
    assert export_reply.finish == "too_long"
    assert export_reply.prompt_tokens == workdir_reply.prompt_tokens
