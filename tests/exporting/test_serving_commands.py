"""Executes the commands in an export's model card, and compares their replies with jaxsyn's greedy replies."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from jaxsyn import api
from jaxsyn.exporting import serving_commands
from jaxsyn.exporting.serving_commands import ServingConfig
from tests.helpers import hf_serving, llama_cpp

EXAMPLE_ROW = {"context": "The lease ends on 3 May.", "query": "When does the lease end?"}
SAMPLING = hf_serving.GREEDY_SAMPLING


def read_code_blocks(export_directory):
    """Returns the content of each code block in the model card, by the heading above it."""
    tokens = MarkdownIt().parse((export_directory / "README.md").read_text())
    blocks_by_heading = {}
    for token_index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[token_index + 1].content
        elif token.type == "fence":
            blocks_by_heading[heading] = token.content
    return blocks_by_heading


def run_shell(script, **run_options):
    return subprocess.run(["bash", "-euc", script], capture_output=True, check=True, **run_options).stdout.decode()


def capture_arguments(command):
    """Returns the arguments that bash passes to the program in `command`."""
    program_name = command.split()[0]
    script = f"""{program_name}() {{ printf '%s\\0' "$@"; }}; BASE_MODEL='/base model'\n{command}"""
    return run_shell(script).split("\0")[:-1]


@pytest.fixture(scope="module")
def base_model(tiny_model, tmp_path_factory):
    """A copy of `tiny_model` whose default sampling settings change the replies, at a path that requires quoting."""
    model_directory = shutil.copytree(tiny_model, tmp_path_factory.mktemp("base") / "it's a $model")
    generation_config = {"do_sample": True, "temperature": 2.0, "repetition_penalty": 0.2}
    (model_directory / "generation_config.json").write_text(json.dumps(generation_config))
    return model_directory


@pytest.fixture(scope="module", params=[("postfix_workdir", "hf"), ("lora_workdir", "peft")], ids=["hf", "peft"])
def served_export(request, base_model, tmp_path_factory):
    """Returns an export directory, its checkpoint's system, and jaxsyn's reply to each conversation."""
    workdir_fixture, export_format = request.param
    workdir = request.getfixturevalue(workdir_fixture)
    parent_directory = tmp_path_factory.mktemp("served")
    original_model = shutil.copytree(base_model, parent_directory / "original")
    export_directory = api.export(workdir, parent_directory / "my export", format=export_format, model=original_model)
    shutil.rmtree(original_model)  # the path in adapter_config.json does not exist on the serving host
    generator = api.load(checkpoint=workdir, dtype="float32")
    replies = api.generate(generator, [EXAMPLE_ROW, *hf_serving.CONVERSATIONS], SAMPLING)
    return export_directory, api.describe(checkpoint=workdir), [reply.text for reply in replies]


def test_transformers_snippet_prints_jaxsyn_reply(served_export, base_model, monkeypatch, capsys):
    export_directory, _, expected_replies = served_export
    monkeypatch.chdir(export_directory)
    monkeypatch.setenv("BASE_MODEL", str(base_model))
    snippet = read_code_blocks(export_directory)["transformers"]
    exec(snippet.replace("max_new_tokens=256", f"max_new_tokens={SAMPLING.max_new_tokens}"), {})
    assert capsys.readouterr().out == f"{expected_replies[0]}\n"


def test_llama_cpp_commands_serve_jaxsyn_replies(served_export, base_model):
    import openai

    export_directory, system, expected_replies = served_export
    code_blocks = read_code_blocks(export_directory)
    _, converter_path = llama_cpp.require_llama_cpp()
    environment = os.environ | {
        "LLAMA_CPP": str(Path(converter_path).parent),
        "BASE_MODEL": str(base_model),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "no_proxy": "127.0.0.1",
    }
    script = code_blocks["llama.cpp"].replace("\nllama-server", '\nexec llama-server "$@"')
    command = ["bash", "-euc", script, "bash"]
    with llama_cpp.run_server_command(command, cwd=export_directory, env=environment) as base_url:
        request_command = code_blocks["A request to either server"].replace("http://127.0.0.1:8080/v1", base_url)
        request_command = request_command.replace('"max_tokens": 256', f'"max_tokens": {SAMPLING.max_new_tokens}')
        response = json.loads(run_shell(request_command, env=environment))
        assert response["choices"][0]["message"]["content"].strip() == expected_replies[0]

        # The first conversation has no system message. No request specifies a temperature.
        client = openai.OpenAI(base_url=base_url, api_key="none")
        server_url = base_url.removesuffix("/v1")
        for messages, expected_reply in zip(hf_serving.CONVERSATIONS, expected_replies[1:], strict=True):
            template_response = client.post(f"{server_url}/apply-template", body={"messages": messages}, cast_to=object)
            request_body = {"content": template_response["prompt"], "add_special": True}
            prompt_ids = client.post(f"{server_url}/tokenize", body=request_body, cast_to=object)["tokens"]
            assert prompt_ids == hf_serving.encode_with_exported_ids(system, messages)
            completion = client.chat.completions.create(
                model="tuned", messages=messages, max_tokens=SAMPLING.max_new_tokens
            )
            assert completion.usage.prompt_tokens == len(prompt_ids)
            assert completion.choices[0].message.content.strip() == expected_reply


def test_system_message_remains_text_in_markdown_python_and_shell(lora_workdir, tmp_path):
    system_message = "It's \"$(echo x)\" `echo y` \\ '''\n```\n# Heading\n````sh\nКиїв 🙂"
    code_blocks = read_code_blocks(api.export(lora_workdir, tmp_path / "output", system_message=system_message))
    expected_message = {"role": "system", "content": system_message}
    assert code_blocks["Prompt"] == f"{system_message}\n"
    assert repr(expected_message) in code_blocks["transformers"]
    assert (
        json.loads(capture_arguments(code_blocks["A request to either server"])[-1])["messages"][0] == expected_message
    )
    assert capture_arguments(code_blocks["vLLM"])[:6] == [
        "serve",
        ".",
        "--served-model-name",
        "tuned",
        "--dtype",
        "float32",
    ]


@pytest.mark.parametrize(("rank", "expected_max_rank"), [(1, "1"), (4, "8"), (32, "32"), (48, "64"), (300, "320")])
def test_vllm_adapter_command_has_supported_rank_and_exported_template(rank, expected_max_rank):
    command = serving_commands.format_vllm_command(ServingConfig(dtype="bfloat16", system_message="", lora_rank=rank))
    arguments = capture_arguments(command)
    assert arguments[:3] == ["serve", "/base model", "--enable-lora"]
    assert dict(zip(arguments[3::2], arguments[4::2], strict=True)) == {
        "--lora-modules": "tuned=.",
        "--max-lora-rank": expected_max_rank,
        "--chat-template": "./chat_template.jinja",
        "--generation-config": ".",
        "--override-generation-config": '{"temperature": 0}',
        "--host": "127.0.0.1",
        "--port": "8080",
    }


def test_vllm_command_is_none_for_unsupported_rank():
    config = ServingConfig(dtype="bfloat16", system_message="", lora_rank=513)
    assert serving_commands.format_vllm_command(config) is None


def test_adapter_commands_pin_hub_revision():
    config = ServingConfig(dtype="bfloat16", system_message="", lora_rank=8, hub_id="org/model", revision="abc123")
    assert "from_pretrained('org/model', revision='abc123'," in serving_commands.format_transformers_snippet(config)
    assert "hf download org/model --revision abc123 " in serving_commands.format_llama_cpp_commands(config)
    assert capture_arguments(serving_commands.format_vllm_command(config))[1:4] == ["org/model", "--revision", "abc123"]
