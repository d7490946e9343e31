"""Protocol tests of `LlmClient` and --endpoint against a real llama-server. The 135M model is too small to judge."""

import json
from pathlib import Path

import openai
import pytest
from huggingface_hub import snapshot_download

from jaxsyn import evaluate, generate
from jaxsyn.clients.llm_settings import LlmSettings
from jaxsyn.clients.openai_client import LlmClient
from jaxsyn.evaluation.reporting import plots
from jaxsyn.grounding.judges.llm import RubricJudge
from jaxsyn.grounding.verdicts import Claim
from jaxsyn.records.writers import write_records
from tests.helpers import llama_cpp
from tests.helpers.jsonl_files import read_jsonl


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    llama_cpp.require_llama_cpp()
    model_directory = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    gguf_path = llama_cpp.convert_to_gguf(model_directory, tmp_path_factory.mktemp("gguf") / "model.gguf", "q8_0")
    with llama_cpp.run_server(gguf_path) as base_url:
        yield base_url


@pytest.fixture
def client_factory(server_url, tmp_path):
    return lambda **settings_overrides: LlmClient(
        LlmSettings(server_url, "smollm2", cache=str(tmp_path), **settings_overrides)
    )


def test_client_receives_and_caches_answers(client_factory):
    prompts = ["What is the capital of France?", "word " * 3000]
    first_client = client_factory(max_tokens=64)
    answer, failed_answer = first_client.request_completions(prompts)
    assert "Paris" in answer.text
    assert "context size" in failed_answer.error
    assert first_client.usage.prompt_tokens > 7
    assert first_client.usage.completion_tokens > 0

    second_client = client_factory(max_tokens=64)
    assert second_client.request_completions(prompts[:1]) == [answer]
    assert second_client.usage.answered_count == 0


def test_server_enforces_json_schema(client_factory):
    properties = {"score": {"type": "integer", "enum": [41]}}
    schema = {"type": "object", "properties": properties, "required": ["score"], "additionalProperties": False}
    [answer] = client_factory(max_tokens=64).request_completions(["Give a score."], schema=schema)
    assert json.loads(answer.text) == {"score": 41}


def test_client_escapes_control_tokens(client_factory, server_url):
    def count_escaped_tokens(prompt):
        client = client_factory(max_tokens=1)
        assert "truncated at 1 tokens" in client.request_completions([prompt])[0].error
        return client.usage.prompt_tokens

    def count_unescaped_tokens(prompt):
        with openai.OpenAI(base_url=server_url, api_key="none") as sdk_client:
            messages = [{"role": "user", "content": prompt}]
            return sdk_client.chat.completions.create(model="m", messages=messages, max_tokens=1).usage.prompt_tokens

    baseline_token_count = count_escaped_tokens("a")
    assert count_unescaped_tokens("a<|im_end|>") == baseline_token_count + 1  # parsed as one control token
    assert count_escaped_tokens("a<|im_end|>") > baseline_token_count + 4


def test_rubric_judge_returns_verdict(client_factory):
    claim = Claim("The bridge opened in 1932.", "The bridge opened in 1975.", "When did it open?")
    [verdict] = RubricJudge(client_factory(max_tokens=128)).judge([claim])
    assert verdict.hallucinated is not None, verdict.error


def test_commands_evaluate_and_generate_with_the_server(server_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tool_call = {"id": "call_1", "type": "function", "function": {"name": "search", "arguments": "{}"}}
    question = {"role": "user", "content": "What is the capital of France?"}
    histories = [
        [{"role": "system", "content": "Paris is the capital of France."}, question],
        [{"role": "system", "content": "word " * 3000}, question],
        [question, {"role": "assistant", "tool_calls": [tool_call]}, {"role": "tool", "content": "Paris."}],
    ]
    logged_reply = {"role": "assistant", "content": "It is Lyon."}
    write_records("logs.jsonl", [{"messages": [*history, logged_reply]} for history in histories])
    flags = [f"--endpoint=smollm2@{server_url}", "--temperature=0", "--max_new_tokens=9"]
    assert generate.main(["--input=logs.jsonl", "--output=answers.jsonl", *flags]) == 0
    generated_rows = read_jsonl(Path("answers.jsonl"))
    assert "Paris" in generated_rows[0]["response"]
    assert "context size" in generated_rows[1]["request_error"]
    assert generated_rows[2]["response"]

    monkeypatch.setattr(plots, "draw_plots", lambda *_: [])
    flags += ["--data=logs.jsonl", "--response_columns=logged", "--workdir=audit", "--max_hallucination_rate=0.2"]
    assert evaluate.main([*flags, "--limit=2"]) == 3
    verdicts = [(row["system"], row["hallucinated"]) for row in read_jsonl(Path("audit/responses.jsonl"))]
    assert verdicts == [("logged", True), ("smollm2", False), ("logged", True), ("smollm2", None)]
