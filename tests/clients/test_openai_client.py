"""Tests of the concurrency, caching, error handling and credential handling of `LlmClient`."""

import json
import stat
import threading

import pytest

from jaxsyn.clients.llm_settings import LlmSettings
from jaxsyn.clients.openai_client import CompletionResult, LlmClient
from jaxsyn.errors import UserError
from jaxsyn.storage.result_cache import RequestCache
from tests.helpers.mock_llm import make_completion, make_error_response, serve_mock_llm


@pytest.fixture
def client_factory(tmp_path):
    def create_client(endpoint, model="m", **settings_overrides):
        return LlmClient(LlmSettings(endpoint.url, model, cache=str(tmp_path / "cache"), **settings_overrides))

    return create_client


def echo_uppercase_prompt(request):
    return request.prompt.upper()


def test_client_sends_requests_concurrently_and_preserves_order(client_factory):
    barrier = threading.Barrier(4, timeout=30)

    def make_response(request):
        barrier.wait()
        return echo_uppercase_prompt(request)

    with serve_mock_llm(make_response) as endpoint:
        answers = client_factory(endpoint, concurrency=4, retries=0).request_completions(list("abcdefgh"))
    assert [answer.text for answer in answers] == list("ABCDEFGH")


def test_client_deduplicates_prompts_and_caches_with_owner_only_permissions(client_factory, tmp_path):
    with serve_mock_llm(echo_uppercase_prompt) as endpoint:
        first_client = client_factory(endpoint)
        second_client = client_factory(endpoint)
        actual = first_client.request_completions(["secret", "b", "secret"])
        assert actual == [CompletionResult("SECRET"), CompletionResult("B"), CompletionResult("SECRET")]
        assert second_client.request_completions(["b", "c"]) == [CompletionResult("B"), CompletionResult("C")]
        assert len(endpoint.requests) == 3
        client_factory(endpoint, model="another").request_completions(["b"])
        assert len(endpoint.requests) == 4
    assert (first_client.usage.prompt_tokens, first_client.usage.completion_tokens) == (14, 6)
    assert str(second_client.usage) == "1 answered, 1 from the cache, 0 failed; 7 prompt and 3 completion tokens used"
    cache_paths = list((tmp_path / "cache").rglob("*"))
    assert sorted(stat.S_IMODE(cache_path.stat().st_mode) for cache_path in cache_paths) == [0o600] * 4 + [0o700]
    assert not any("secret" in cache_path.read_text() for cache_path in cache_paths if cache_path.is_file())


def test_client_treats_corrupt_cache_entry_as_miss(client_factory, tmp_path):
    with serve_mock_llm(echo_uppercase_prompt) as endpoint:
        client_factory(endpoint).request_completions(["a"])
        next((tmp_path / "cache").rglob("*.json")).write_text('{"te')
        assert client_factory(endpoint).request_completions(["a"]) == [CompletionResult("A")]


@pytest.mark.parametrize(
    "error_response", [make_error_response(429, code="rate_limit_exceeded"), make_error_response(503), None]
)
def test_client_retries_transient_error(client_factory, error_response):
    responses = [error_response, "ok"]
    with serve_mock_llm(lambda request: responses.pop(0)) as endpoint:
        assert client_factory(endpoint).request_completions(["a"]) == [CompletionResult("ok")]


def test_client_limits_retries_and_does_not_cache_failure(client_factory):
    responses = [make_error_response(500)] * 3 + ["ok"]
    with serve_mock_llm(lambda request: responses.pop(0)) as endpoint:
        assert client_factory(endpoint, retries=2).request_completions(["a"]) == [
            CompletionResult(error="HTTP 500: it failed")
        ]
        assert client_factory(endpoint, retries=2).request_completions(["a"]) == [CompletionResult("ok")]


@pytest.mark.parametrize(
    "error_fields",
    [
        {"type": "insufficient_quota", "code": "credit_balance_exhausted"},
        {"type": "insufficient_quota", "code": "project_spend_limit_exceeded"},
        {"type": "billing_not_active", "code": "billing_not_active"},
    ],
)
def test_client_stops_on_exhausted_credit_and_resumes_from_cache(client_factory, error_fields):
    remaining_credit = 2

    def make_response(request):
        nonlocal remaining_credit
        remaining_credit -= 1
        return echo_uppercase_prompt(request) if remaining_credit >= 0 else make_error_response(429, **error_fields)

    with serve_mock_llm(make_response) as endpoint:
        with pytest.raises(UserError, match="no credit"):
            client_factory(endpoint, concurrency=1).request_completions(list("abcde"))
        remaining_credit = 3
        answers = client_factory(endpoint, concurrency=1).request_completions(list("abcde"))
    assert [answer.text for answer in answers] == list("ABCDE")
    assert "".join(request.prompt for request in endpoint.requests) == "abccde"


@pytest.mark.parametrize(
    ("response", "expected_message", "expected_request_count"),
    [
        (make_error_response(401), "requires an API key", 1),
        (make_error_response(404, "The model has been retired", code="model_not_found"), "--llm_model.*retired", 1),
        (make_error_response(429), "rate limit is exceeded", 2),
        (make_error_response(429, headers={"retry-after": "3600"}), "rate limit is exceeded", 1),
        (make_error_response(500), "failed 10 consecutive requests", 20),
        ((200, {"content-type": "text/html"}, b"<html>"), "not a chat completion", 10),
        ((200, {}, {"choices": []}), "not a chat completion", 10),
        (None, "is unreachable", 2),
        (make_completion("Yes", finish_reason="abort"), "failed 10 consecutive requests.*abort", 10),
        (make_error_response(400, "This model has no chat template"), "rejects every request.*no chat template", 11),
    ],
)
def test_client_raises_on_endpoint_error(client_factory, response, expected_message, expected_request_count):
    with serve_mock_llm(lambda request: response) as endpoint, pytest.raises(UserError, match=expected_message):
        client_factory(endpoint, concurrency=1, retries=1).request_completions(
            [str(prompt_index) for prompt_index in range(50)]
        )
    assert len(endpoint.requests) == expected_request_count


@pytest.mark.parametrize(
    ("response", "expected_error"),
    [
        (make_completion("Ye", finish_reason="length"), "--llm_max_tokens"),
        (make_completion(None, finish_reason="content_filter"), "content filter"),
        (make_completion(None, refusal="I will not"), "refused: I will not"),
        (make_completion(None), "empty"),
        (make_completion("<think>Yes, perhaps"), "empty"),
        (make_error_response(400, "maximum context length exceeded", code="context_length_exceeded"), "context length"),
    ],
)
def test_client_isolates_prompt_specific_error(client_factory, response, expected_error):
    responses = {"invalid": response, "valid": "<think>No</think> ok"}
    with serve_mock_llm(lambda request: responses[request.prompt]) as endpoint:
        failed_answer, successful_answer = client_factory(endpoint).request_completions(["invalid", "valid"])
    assert expected_error in failed_answer.error and not failed_answer.text
    assert successful_answer == CompletionResult("ok")


@pytest.mark.parametrize(
    ("response", "expected_error"),
    [
        *(
            (make_completion("Yes", finish_reason=finish_reason), finish_reason)
            for finish_reason in ("abort", "error", "repetition")
        ),
        (make_completion("Ye", finish_reason="length"), "server's context length"),
        (make_completion("Ye", finish_reason="length", completion_tokens=None), "server's context length"),
        (make_completion(None, refusal="I will not"), "refused"),
        (make_completion(None), "empty"),
    ],
)
def test_client_does_not_cache_incomplete_answer(client_factory, response, expected_error):
    responses = [response, "Yes"]
    with serve_mock_llm(lambda request: responses.pop(0)) as endpoint:
        client = client_factory(endpoint)
        [first_answer] = client.request_completions(["a"])
        [second_answer] = client.request_completions(["a"])
    assert expected_error in first_answer.error and not first_answer.text
    assert second_answer == CompletionResult("Yes")


@pytest.mark.parametrize(("word_count", "context_length"), [(20_000, 2050), (3000, 4096), (6000, 5002)])
def test_client_detects_prompt_truncation(client_factory, word_count, context_length):
    def make_response(request):
        return make_completion("Yes", prompt_tokens=min(2 * len(request.prompt.split()), context_length))

    prompts = ["word " * word_count, "word " * 512]  # the second prompt has 1,024 tokens, a typical context length
    with serve_mock_llm(make_response) as endpoint:
        client = client_factory(endpoint)
        truncated_answer, complete_answer = client.request_completions(prompts)
        assert f"truncated the prompt to {context_length:,} tokens" in truncated_answer.error
        assert complete_answer == CompletionResult("Yes")
        context_length = 100_000
        assert client.request_completions(prompts) == [CompletionResult("Yes")] * 2


def test_client_continues_after_consecutive_length_errors(client_factory):
    prompts = [*(f"long {prompt_index}" for prompt_index in range(12)), "short"]
    error_response = make_error_response(400, "too long")
    with serve_mock_llm(lambda request: error_response if "long" in request.prompt else "ok") as endpoint:
        answers = client_factory(endpoint, concurrency=1).request_completions(prompts)
    assert answers == [CompletionResult(error="HTTP 400: too long")] * 12 + [CompletionResult("ok")]


def test_client_counts_rejections_across_batches(client_factory):
    with (
        serve_mock_llm(lambda request: make_error_response(400)) as endpoint,
        pytest.raises(UserError, match="rejects every request"),
    ):
        client = client_factory(endpoint)
        for prompt_index in range(10):
            client.request_completions([str(prompt_index)])


@pytest.mark.parametrize(
    ("prompt", "entry_overrides", "expected_text"),
    [
        ("a", {}, "old"),
        ("a", {"text": "old sk-private"}, "old [key]"),
        ("a", {"finish": "abort"}, "new"),
        ("a", {"finish": "length"}, "new"),
        ("a", {"text": ""}, "new"),
        ("word " * 2000, {}, "new"),
    ],
    ids=["complete", "key", "aborted", "truncated", "empty", "long"],
)
def test_client_validates_cache_entry_without_token_counts(
    client_factory, tmp_path, monkeypatch, prompt, entry_overrides, expected_text
):
    monkeypatch.setenv("MY_KEY", "sk-private")
    cache_entry = {"text": "old", "refusal": None, "finish": "stop", "max_tokens": 2048} | entry_overrides
    with serve_mock_llm(lambda request: "new") as endpoint:
        RequestCache(tmp_path / "cache").put_entry([endpoint.url, "m", None, prompt, None], cache_entry)
        assert client_factory(endpoint, key_env="MY_KEY").request_completions([prompt]) == [
            CompletionResult(expected_text)
        ]
    assert [json.loads(cache_path.read_text())["text"] for cache_path in tmp_path.rglob("*.json")] == [expected_text]


def test_client_redacts_api_key_in_successful_response(client_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-private/1")
    responses = {
        "text": make_completion("Got sk-private/1 and sk-private\\/1"),
        "refusal": make_completion(None, refusal="sk-private/1"),
        "finish": make_completion("Yes", finish_reason="sk-private/1"),
    }
    with serve_mock_llm(lambda request: responses[request.prompt]) as endpoint:
        answers = client_factory(endpoint, key_env="MY_KEY").request_completions(list(responses))
    assert answers[0] == CompletionResult("Got [key] and [key]")
    assert "sk-private" not in str([answers, *(cache_path.read_text() for cache_path in tmp_path.rglob("*.json"))])


def test_client_reports_timeout_as_answer_error(client_factory):
    release_event = threading.Event()
    with serve_mock_llm(lambda request: release_event.wait(30) and "late") as endpoint:
        [answer] = client_factory(endpoint, timeout=0.2, retries=0).request_completions(["a"])
        release_event.set()
    assert "--llm_timeout" in answer.error


def test_client_resends_only_truncated_answers_after_max_tokens_increase(client_factory):
    def make_response(request):
        max_tokens = request.body["max_tokens"]
        is_truncated = request.prompt == "long" and max_tokens < 50
        return make_completion("x", "length" if is_truncated else "stop", completion_tokens=max_tokens)

    with serve_mock_llm(make_response) as endpoint:
        for max_tokens in (10, 10, 100):
            answers = client_factory(endpoint, max_tokens=max_tokens, concurrency=1).request_completions(
                ["short", "long"]
            )
    assert [request.prompt for request in endpoint.requests] == ["short", "long", "long"]
    assert answers == [CompletionResult("x")] * 2


def test_client_omits_rejected_parameters_in_later_requests(client_factory):
    def make_response(request):
        if "max_tokens" in request.body:
            message = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
            return make_error_response(400, message, param="max_tokens", code="unsupported_parameter")
        if "temperature" in request.body:
            return make_error_response(
                400, "Only the default (1) is allowed.", param="temperature", code="unsupported_value"
            )
        return "ok"

    with serve_mock_llm(make_response) as endpoint:
        assert (
            client_factory(endpoint, concurrency=1, max_tokens=99).request_completions(list("abc"))
            == [CompletionResult("ok")] * 3
        )
    assert len(endpoint.requests) == 5
    assert endpoint.requests[-1].body["max_completion_tokens"] == 99
    assert endpoint.requests[-1].body["store"] is False


def test_client_preserves_parameters_after_length_error(client_factory):
    length_error_response = make_error_response(
        400, "'max_tokens' is too large for this prompt", type="invalid_request_error", code=400
    )
    with serve_mock_llm(lambda request: length_error_response if request.prompt == "a" else "ok") as endpoint:
        client_factory(endpoint, concurrency=1).request_completions(["a", "b"])
    assert ["max_tokens" in request.body for request in endpoint.requests] == [True, True]


def test_client_reports_rejected_reasoning_effort(client_factory):
    response = make_error_response(400, "'none' is not supported", param="reasoning_effort")
    with serve_mock_llm(lambda request: response) as endpoint, pytest.raises(UserError, match="--llm_reasoning_effort"):
        client_factory(endpoint, reasoning_effort="none").request_completions(["a"])
    assert endpoint.requests[0].body["reasoning_effort"] == "none"


def test_client_sends_openai_key_to_other_host_only_with_key_env(client_factory, monkeypatch):
    for variable_name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable_name, "private-value")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private-header\nX-Token: private-header")
    with serve_mock_llm(echo_uppercase_prompt) as endpoint:
        client_factory(endpoint).request_completions(["a"])
        client_factory(endpoint, key_env="OPENAI_API_KEY").request_completions(["b"])
    default_headers, key_env_headers = (request.headers for request in endpoint.requests)
    assert "private" not in str(default_headers) and "authorization" not in default_headers
    assert key_env_headers["authorization"] == "Bearer private-value" and "private-header" not in str(key_env_headers)


def test_client_redacts_api_key_in_error_message(client_factory, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-private")

    def echo_authorization(request):
        return make_error_response(401, f"Wrong key: {request.headers['authorization']}")

    with serve_mock_llm(echo_authorization) as endpoint:
        client = client_factory(endpoint, key_env="MY_KEY")
        with pytest.raises(UserError, match="rejected the API key") as error_info:
            client.request_completions(["a"])
    assert "sk-private" not in f"{error_info.value} {client.settings}"


def test_client_ignores_redirect_and_proxy_for_loopback_url(client_factory, monkeypatch):
    with serve_mock_llm(echo_uppercase_prompt) as second_endpoint:
        monkeypatch.setenv("http_proxy", second_endpoint.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        redirect_response = make_error_response(307, headers={"location": f"{second_endpoint.url}/chat/completions"})
        with serve_mock_llm(lambda request: redirect_response) as endpoint, pytest.raises(UserError, match="--llm_url"):
            client_factory(endpoint).request_completions(["a"])
    assert (len(endpoint.requests), len(second_endpoint.requests)) == (1, 0)
