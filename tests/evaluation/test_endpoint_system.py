"""Evaluation and generation with a mock endpoint. tests/clients/test_llama_server.py uses a real server."""

import json
from pathlib import Path

import pytest

from jaxsyn import api, evaluate, generate, human_check, score
from jaxsyn.evaluation.results import read_results
from jaxsyn.records.reader import read_records
from jaxsyn.records.writers import write_records
from tests.helpers.fake_systems import HALLUCINATED_NAME, make_bridge_examples
from tests.helpers.jsonl_files import read_jsonl
from tests.helpers.mock_llm import make_completion, make_error_response, serve_mock_llm

pytestmark = pytest.mark.usefixtures("disabled_plots")

EXAMPLES = make_bridge_examples(14)
EVALUATE_FLAGS = ["--data=rows.jsonl", "--workdir=audit", "--endpoint_retries=0"]
GENERATE_FLAGS = ["--input=rows.jsonl", "--output=answers.jsonl", "--endpoint_retries=0", "--endpoint_concurrency=1"]


@pytest.fixture(autouse=True)
def input_rows(temporary_working_directory):
    rows = [
        {"context": example.prompt.context, "query": example.query, "old": f"{HALLUCINATED_NAME} opened it."}
        for example in EXAMPLES
    ]
    write_records("rows.jsonl", rows)


def get_row_index(request):
    return int(request.prompt.rpartition("(")[2].rstrip(")"))


def answer_faithfully(request):
    return EXAMPLES[get_row_index(request)].reference


def test_endpoint_is_compared_with_a_column_and_only_the_workdir_caches_replies():
    with serve_mock_llm(answer_faithfully) as server:
        flags = [*EVALUATE_FLAGS, "--response_columns=old", f"--endpoint=@cf/new@{server.url}", "--top_p=0.9"]
        assert evaluate.main(flags) == evaluate.main([*flags, "--baseline=@cf/new"]) == 0
        assert len(server.requests) == len(EXAMPLES)
        assert evaluate.main([*flags, "--workdir=second"]) == 0
        assert len(server.requests) == 2 * len(EXAMPLES)
    assert read_results("audit")["systems"]["old"]["verdict"] == "worse"
    assert read_results("second")["systems"]["@cf/new"]["verdict"] == "better"
    request_body = server.requests[0].body
    assert [request_body[name] for name in ("model", "temperature", "top_p", "max_tokens")] == [
        "@cf/new",
        0.7,
        0.9,
        1024,
    ]
    assert [message["role"] for message in request_body["messages"]] == ["user"]
    assert len({request.body["seed"] for request in server.requests}) == len(EXAMPLES)


@pytest.mark.parametrize(
    "failure",
    [
        make_error_response(500),
        make_error_response(400, "too long"),
        make_completion("It opened", "content_filter"),
        make_completion("It opened", "abort"),
        make_completion(None, "tool_calls"),
        make_completion("<think>The bridge", "length"),
        (200, {}, {"choices": []}),
    ],
)
def test_failed_request_is_unjudged_and_is_retried_by_a_rerun(failure):
    failing_indices = {3}
    with serve_mock_llm(
        lambda request: failure if get_row_index(request) in failing_indices else answer_faithfully(request)
    ) as server:
        flags = [*EVALUATE_FLAGS, f"--endpoint=new@{server.url}", "--max_hallucination_rate=0", "--limit=4"]
        assert evaluate.main(flags) == 3
        failed_row = read_jsonl(Path("audit/responses.jsonl"))[3]
        assert (failed_row["hallucinated"], failed_row["faithful_answer"]) == (None, False)
        assert human_check.main(["--workdir=audit", "--output=sample.csv"]) == 0
        assert len(list(read_records("sample.csv"))) == 3
        failing_indices.clear()
        assert evaluate.main(flags) == 0
    assert len(server.requests) == 5


def test_command_fails_if_every_request_failed(capsys):
    with serve_mock_llm(lambda request: make_error_response(400, "too long")) as server:
        assert evaluate.main([*EVALUATE_FLAGS, "--limit=2", f"--endpoint=new@{server.url}"]) == 1
        assert generate.main([*GENERATE_FLAGS, "--limit=2", f"--endpoint=new@{server.url}"]) == 1
    error_output = capsys.readouterr().err
    assert "every request to new on custom failed" in error_output
    assert "every request failed; first error: HTTP 400: too long" in error_output


def test_key_is_sent_only_to_its_endpoint_and_is_not_saved(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("FIRST_KEY", "first-secret")
    monkeypatch.setenv("OPENAI_API_KEY", "openai-secret")
    with (
        serve_mock_llm(lambda request: request.headers["authorization"]) as first_server,
        serve_mock_llm(answer_faithfully) as second_server,
    ):
        flags = [*EVALUATE_FLAGS, "--limit=1", f"--endpoint=m@{first_server.url}", f"--endpoint=m@{second_server.url}"]
        assert evaluate.main([*flags, "--endpoint_key_env=FIRST_KEY"]) == 1
        assert evaluate.main([*flags, f"--endpoint_key_env=FIRST_KEY@{first_server.url}0"]) == 1
        assert not first_server.requests
        assert evaluate.main([*flags, f"--endpoint_key_env=FIRST_KEY@{first_server.url}/"]) == 0
    assert first_server.requests[0].headers["authorization"] == "Bearer first-secret"
    assert "authorization" not in second_server.requests[0].headers
    assert list(read_results("audit")["systems"]) == [f"m@{first_server.url}", f"m@{second_server.url}"]
    saved_texts = [path.read_text() for path in (tmp_path / "audit").rglob("*.*")]
    assert not any("secret" in text for text in [*saved_texts, *capsys.readouterr()])


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--endpoint={url}"], "--endpoint must be MODEL@URL"),
        (["--endpoint=@{url}"], "the MODEL of --endpoint is empty"),
        (["--endpoint=m@{url}?key=secret"], "--endpoint_key_env"),
        (["--endpoint=m@{url}", "--endpoint_key_env=secret"], "named by --endpoint_key_env is not set"),
        (["--endpoint=m@{url}", "--dtype=float32"], "--dtype applies to a local model"),
        ([], "--endpoint_concurrency requires --endpoint"),
    ],
)
def test_invalid_flags_are_reported_without_a_request(flags, expected_message, capsys):
    with serve_mock_llm(answer_faithfully) as server:
        assert generate.main([*GENERATE_FLAGS, *(flag.format(url=server.url) for flag in flags)]) == 1
    error_output = capsys.readouterr().err
    assert expected_message in error_output
    assert "secret" not in error_output and not server.requests


def test_generate_resumes_before_an_outage_and_marks_a_rejected_row():
    failing_indices = set(range(3, len(EXAMPLES)))

    def handle_request(request):
        if get_row_index(request) == 1:
            return make_error_response(400, "too long")
        return make_error_response(503) if get_row_index(request) in failing_indices else answer_faithfully(request)

    with serve_mock_llm(handle_request) as server:
        assert generate.main([*GENERATE_FLAGS, f"--endpoint=new@{server.url}"]) == 1
        failing_indices.clear()
        server.requests.clear()
        assert generate.main([*GENERATE_FLAGS, f"--endpoint=new@{server.url}"]) == 0
    assert list(map(get_row_index, server.requests)) == [*range(3, len(EXAMPLES)), 1]
    assert score.main(["--input=answers.jsonl", "--output=scored.jsonl"]) == 0
    assert [row["hallucinated"] for row in read_jsonl(Path("scored.jsonl"))] == [False, None] + [False] * 12


@pytest.mark.parametrize("flags", [["--output=answers.jsonl"], ["--output=answers.csv", "--verify=1"]])
def test_generate_rerun_requests_only_the_failed_rows_and_saves_them_before_a_fatal_error(flags):
    statuses_by_index = {1: 400, 4: 400}

    def handle_request(request):
        status_code = statuses_by_index.get(get_row_index(request))
        return make_error_response(status_code) if status_code else answer_faithfully(request)

    def run_generate():
        server.requests.clear()
        exit_status = generate.main([*GENERATE_FLAGS, *flags, "--limit=6", f"--endpoint=new@{server.url}"])
        return exit_status, list(map(get_row_index, server.requests))

    is_verified = "--verify=1" in flags  # a fatal error discards the samples of a round
    with serve_mock_llm(handle_request) as server:
        assert run_generate() == (0, [0, 1, 2, 3, 4, 5])
        statuses_by_index = {4: 401}
        assert run_generate() == (1, [1, 4])
        statuses_by_index = {}
        assert run_generate() == (0, [1, 4] if is_verified else [4])
        assert run_generate() == (0, [])
    output_rows = list(read_records(flags[0].removeprefix("--output=")))
    assert [row["response"] for row in output_rows] == [example.reference for example in EXAMPLES[:6]]
    assert not any(row.get("request_error") for row in output_rows)


def test_verified_generation_resamples_an_endpoint_with_a_new_seed():
    responses = [f"{HALLUCINATED_NAME} opened it.", make_error_response(500), EXAMPLES[0].reference]
    with serve_mock_llm(lambda request: responses.pop(0)) as server:
        system = api.describe_endpoint(f"new@{server.url}", retries=0)
        [reply] = api.generate(system, EXAMPLES[0].prompt, verify=4)
    assert (reply.text, reply.verified, reply.sample_count) == (EXAMPLES[0].reference, True, 3)
    assert len({request.body["seed"] for request in server.requests}) == 3


def test_chat_log_is_sent_in_the_openai_format():
    tool_call = {"id": "call_1", "type": "function", "function": {"name": "search", "arguments": '{"year": 1998}'}}
    messages = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "", "tool_calls": [tool_call]},
        {"role": "tool", "content": "In 1998.", "tool_call_id": "call_1"},
    ]
    tools = [{"type": "function", "function": {"name": "search"}}]
    with serve_mock_llm(lambda request: make_completion(None, refusal="I cannot answer.")) as server:
        system = api.describe_endpoint(f"new@{server.url}", system_message="Be brief.")
        [reply] = api.generate(system, {"messages": messages, "tools": json.dumps(tools)})
        with pytest.raises(api.UserError, match="cannot continue"):
            api.generate(system, [[messages[0], {"role": "assistant", "content": "In"}]])
    [request] = server.requests
    assert request.body["messages"] == [{"role": "system", "content": "Be brief."}, *messages]
    assert (request.body["tools"], reply.text) == (tools, "I cannot answer.")
