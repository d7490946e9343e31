"""Requests to an OpenAI-compatible chat endpoint, with each failure classified as request-specific or fatal."""

import dataclasses
import threading
from typing import Any

from jaxsyn.clients import completions
from jaxsyn.clients.chat_transport import NO_CREDIT_PATTERN, ChatRequest, ChatTransport, MalformedResponseError
from jaxsyn.clients.completions import Completion
from jaxsyn.clients.llm_settings import LlmSettings
from jaxsyn.errors import UserError

_MAX_CONSECUTIVE_FAILURES = 10
_MAX_SERVER_MESSAGE_LENGTH = 300
_PROBE_MESSAGES = ({"role": "user", "content": "Reply with an empty JSON object."},)
_PROBE_PADDING = " padding" * 32


class RequestError(Exception):
    """The failure of one request, after which other requests can succeed."""


@dataclasses.dataclass
class Usage:
    """The numbers of prompts by outcome, and the server-reported token totals of the requests that a client sent."""

    answered_count: int = 0
    cached_count: int = 0
    failed_count: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def __str__(self) -> str:
        return (
            f"{self.answered_count:,} answered, {self.cached_count:,} from the cache, {self.failed_count:,} failed; "
            f"{self.prompt_tokens:,} prompt and {self.completion_tokens:,} completion tokens used"
        )


class ChatClient:
    """A thread-safe client that retries transient errors and caches nothing.

    Attributes:
        usage: The totals of all requests.
        stop_event: While it is set, failed requests are not retried.
    """

    def __init__(self, settings: LlmSettings) -> None:
        self.usage = Usage()
        self.stop_event = threading.Event()
        self._settings = settings
        self._api_key = settings.read_api_key()
        self._transport = ChatTransport(settings, self._api_key, self.stop_event)
        self._lock = threading.Lock()
        self._consecutive_server_error_count = 0
        self._consecutive_rejection_count = 0
        self._truncation_lengths: set[int] = set()

    def request_completion(self, request: ChatRequest) -> Completion:
        """Returns the server's completion of the untruncated messages of `request`.

        Raises:
            RequestError: If only this request failed.
            UserError: If the error affects all requests, such as exhausted credit, a wrong API key or model, or a
                connection failure.
        """
        import openai

        try:
            completion = self._send_request(request)
            is_truncated = self._is_prompt_truncated(request, completion.prompt_tokens or 0)
        except openai.APIError as error:
            raise self._convert_api_error(error, request) from None
        except MalformedResponseError:
            raise self._count_server_error("the response is not a chat completion") from None
        if is_truncated:
            self.record_outcome(failed_count=1)
            raise RequestError(
                f"the server truncated the prompt to {completion.prompt_tokens:,} tokens; increase its context "
                "length (in Ollama, OLLAMA_CONTEXT_LENGTH)"
            )
        if completion.is_aborted:
            raise self._count_server_error(completion.get_error())
        self.record_outcome(answered_count=1)
        return completion

    def record_outcome(self, *, answered_count: int = 0, cached_count: int = 0, failed_count: int = 0) -> None:
        """Adds an outcome other than a server error to `usage`, and resets the count of consecutive server errors."""
        with self._lock:
            self._consecutive_server_error_count = 0
            if answered_count:
                self._consecutive_rejection_count = 0
            self.usage.answered_count += answered_count
            self.usage.cached_count += cached_count
            self.usage.failed_count += failed_count

    def _send_request(self, request: ChatRequest) -> Completion:
        completion = self._transport.send_request(request)
        with self._lock:
            self.usage.prompt_tokens += completion.prompt_tokens or 0
            self.usage.completion_tokens += completion.completion_tokens or 0
        return completion

    def _is_prompt_truncated(self, request: ChatRequest, prompt_token_count: int) -> bool:
        """Returns whether the server dropped part of the messages, which Ollama does without an error.

        The server's tokenizer is unknown, so `request` is resent with padding. If it was truncated, the server reports
        the same `prompt_token_count`.
        """
        import openai

        prompt_text = "\n".join(message["content"] for message in request.messages)
        if self._settings.is_openai or not completions.is_possibly_truncated(prompt_text, prompt_token_count):
            return False
        if prompt_token_count not in self._truncation_lengths:
            *history, last_message = request.messages
            padded_messages = [*history, {**last_message, "content": last_message["content"] + _PROBE_PADDING}]
            try:
                probe_completion = self._send_request(ChatRequest(padded_messages, 1, request.parameters))
            except (openai.BadRequestError, openai.UnprocessableEntityError):
                return False  # this server rejects long prompts instead of truncating them
            if probe_completion.prompt_tokens != prompt_token_count:
                return False
            self._truncation_lengths.add(prompt_token_count)
        return True

    def _convert_api_error(self, error: Any, request: ChatRequest) -> RequestError | UserError:
        """Returns a `RequestError` if `error` is specific to `request`, and otherwise a `UserError`."""
        import openai

        settings = self._settings
        if isinstance(error, openai.APITimeoutError):
            return self._count_server_error(
                f"the request timed out after {settings.timeout:g} s ({settings.get_flag('timeout')})"
            )
        server_message = _format_server_message(error, self._api_key)
        diagnosis = _diagnose_fatal_error(error, settings, has_api_key=bool(self._api_key))
        if not diagnosis:
            status_code = error.status_code
            if status_code >= 500 or status_code in (408, 409):
                return self._count_server_error(f"HTTP {status_code}: {server_message}")
            if not self._detect_persistent_rejection(request):  # only this prompt is too long or filtered
                self.record_outcome(failed_count=1)
                return RequestError(f"HTTP {status_code}: {server_message}")
            diagnosis = (
                f"rejects every request with HTTP {status_code}, even a one-line prompt: check the "
                f"{settings.get_flag('*')} flags"
            )
        return UserError(f"{settings.url} {diagnosis} ({server_message}). Completed answers are cached.")

    def _detect_persistent_rejection(self, request: ChatRequest) -> bool:
        """Returns whether `_PROBE_MESSAGES`, sent once per `_MAX_CONSECUTIVE_FAILURES` rejections, are rejected too."""
        import openai

        with self._lock:
            self._consecutive_rejection_count += 1
            if self._consecutive_rejection_count % _MAX_CONSECUTIVE_FAILURES:
                return False
        try:
            self._send_request(dataclasses.replace(request, messages=_PROBE_MESSAGES))
        except (openai.APIError, MalformedResponseError) as error:
            return isinstance(error, openai.APIStatusError) and error.status_code < 500 and error.status_code != 429
        return False

    def _count_server_error(self, error_message: str) -> RequestError | UserError:
        """Returns a `RequestError`, or a `UserError` at `_MAX_CONSECUTIVE_FAILURES` consecutive server errors."""
        with self._lock:
            self.usage.failed_count += 1
            self._consecutive_server_error_count += 1
            if self._consecutive_server_error_count < _MAX_CONSECUTIVE_FAILURES:
                return RequestError(error_message)
            self._consecutive_server_error_count = 0
        return UserError(
            f"{self._settings.url} failed {_MAX_CONSECUTIVE_FAILURES} consecutive requests ({error_message}). "
            "Completed answers are cached."
        )


def _diagnose_fatal_error(error: Any, settings: LlmSettings, *, has_api_key: bool) -> str | None:
    """Returns the cause and fix of an API error that affects every request, or None for any other error."""
    status_code = getattr(error, "status_code", None)
    if status_code is None:
        return f"is unreachable: check {settings.get_flag('url')} and that the server is running"
    if status_code == 402 or NO_CREDIT_PATTERN.search(str(error.body)):
        return "reports no credit for this API key"
    if status_code == 429:
        return f"reports that the rate limit is exceeded: lower {settings.get_flag('concurrency')} or retry later"
    if status_code in (401, 403):
        missing_key_message = f"requires an API key: pass its variable with {settings.get_flag('key_env')}"
        return "rejected the API key" if has_api_key else missing_key_message
    if status_code in (404, 405, 410) or status_code < 400:
        return (
            f"does not serve {settings.model!r}: check {settings.get_flag('model')} and {settings.get_flag('url')} "
            "(which usually ends with /v1)"
        )
    if settings.reasoning_effort and "reasoning_effort" in str(error.body):
        return f"rejected {settings.get_flag('reasoning_effort')}={settings.reasoning_effort}"
    return None


def _format_server_message(error: Any, api_key: str | None) -> str:
    """Returns the server's error message as one truncated line, with `api_key` redacted."""
    body_message = error.body.get("message") if isinstance(error.body, dict) else None
    server_message = " ".join(str(body_message or error.message).split())
    if api_key:
        server_message = server_message.replace(api_key, "[key]")
    return server_message[:_MAX_SERVER_MESSAGE_LENGTH]
