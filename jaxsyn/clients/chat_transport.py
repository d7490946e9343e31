"""Single requests to an OpenAI-compatible chat endpoint: headers, parameters and response parsing."""

import dataclasses
import json
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self
from urllib.parse import urlsplit

from jaxsyn.clients.completions import Completion
from jaxsyn.clients.llm_settings import LlmSettings

JsonSchema = Mapping[str, Any]

NO_CREDIT_PATTERN = re.compile(r"insufficient_quota|credit_balance_exhausted|spend_limit_exceeded|billing_not_active")
_UNSUPPORTED_PATTERN = re.compile(
    r"unsupported|not support|unrecogni[sz]ed|unknown|not permitted|not allowed|one of", re.I
)
_OPTIONAL_PARAMETERS = {"max_tokens", "temperature", "top_p", "seed", "store", "response_format"}
_ALLOWED_HEADERS = {"host", "accept", "accept-encoding", "content-length", "content-type", "user-agent"}
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_MAX_CONNECT_SECONDS = 10.0
# Local servers tokenize the rendered chat as one string, so "<|im_end|>" in a document would end the turn.
_CONTROL_TOKEN_PATTERN = re.compile(r"<(?=[|｜]|/?s>|(?:start|end)_of_turn>|/?think>)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])")
_WORD_JOINER = "\u2060"  # a zero-width character that occurs in no control token


class MalformedResponseError(Exception):
    """An HTTP 200 response whose body is not a chat completion."""


@dataclasses.dataclass(frozen=True)
class ChatRequest:
    """The content of one request.

    Attributes:
        messages: The messages, in OpenAI's format.
        max_tokens: The token limit of the completion.
        parameters: The other request parameters, such as `temperature`, `tools` and `response_format`.
    """

    messages: Sequence[Mapping[str, Any]]
    max_tokens: int
    parameters: Mapping[str, Any]

    @classmethod
    def from_prompt(cls, prompt: str, schema: JsonSchema | None, max_tokens: int) -> Self:
        """Returns a greedy request with one user message, whose answer must match `schema` if that is set."""
        parameters: dict[str, Any] = {"temperature": 0}
        if schema:
            named_schema = {"name": "answer", "strict": True, "schema": schema}
            parameters["response_format"] = {"type": "json_schema", "json_schema": named_schema}
        return cls([{"role": "user", "content": prompt}], max_tokens, parameters)


class ChatTransport:
    """A thread-safe wrapper of the OpenAI SDK that omits the optional parameters that the server rejects."""

    def __init__(self, settings: LlmSettings, api_key: str | None, stop_event: threading.Event) -> None:
        """Creates the SDK client. Requests are not retried while `stop_event` is set."""
        import openai

        self._settings = settings
        self._api_key = api_key
        self._stop_event = stop_event
        self._lock = threading.Lock()
        # Ollama ignores max_completion_tokens, and OpenAI's reasoning models reject max_tokens.
        self._rejected_parameters = {"max_tokens"} if settings.is_openai else set()
        is_loopback = urlsplit(settings.url).hostname in _LOOPBACK_HOSTS
        self._sdk_client = openai.OpenAI(
            base_url=settings.url,
            api_key=api_key or "none",  # with None, the SDK would read OPENAI_API_KEY
            max_retries=settings.retries,
            timeout=openai.Timeout(settings.timeout, connect=min(settings.timeout, _MAX_CONNECT_SECONDS)),
            # Redirects, and proxies for a loopback host, would send documents to a host other than `settings.url`.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=not is_loopback,
                event_hooks={"request": [self._filter_headers], "response": [self._suppress_retry]},
            ),
        )

    def send_request(self, request: ChatRequest) -> Completion:
        """Returns the completion of `request`, resending the request without any rejected optional parameter.

        Raises:
            openai.APIError: If the request fails after the SDK's retries.
            MalformedResponseError: If the response is not a chat completion.
        """
        import openai

        messages_json = json.dumps(request.messages, ensure_ascii=False)
        messages = json.loads(_CONTROL_TOKEN_PATTERN.sub(rf"\g<0>{_WORD_JOINER}", messages_json))
        while True:
            parameters = self._build_parameters(request)
            try:
                response = self._sdk_client.chat.completions.create(
                    model=self._settings.model, messages=messages, **parameters
                )
                completion = _parse_response(response, request.max_tokens, is_sampled="temperature" not in parameters)
                return completion.redact_api_key(self._api_key)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                error_body = str(error.body)
                reported_parameters = _OPTIONAL_PARAMETERS & set(parameters) & set(re.findall(r"\w+", error_body))
                if not (reported_parameters and _UNSUPPORTED_PATTERN.search(error_body)):
                    raise
                with self._lock:
                    self._rejected_parameters |= reported_parameters
            except (AttributeError, IndexError, TypeError, ValueError):  # the SDK does not validate a 200 response
                raise MalformedResponseError from None

    def _build_parameters(self, request: ChatRequest) -> dict[str, Any]:
        parameters = {"max_tokens": request.max_tokens, "store": False, **request.parameters}
        if self._settings.reasoning_effort:
            parameters["reasoning_effort"] = self._settings.reasoning_effort
        with self._lock:
            if "max_tokens" in self._rejected_parameters:
                parameters["max_completion_tokens"] = request.max_tokens
            return {
                parameter_name: parameter_value
                for parameter_name, parameter_value in parameters.items()
                if parameter_name not in self._rejected_parameters
            }

    def _filter_headers(self, request: Any) -> None:
        """Removes the headers that the SDK derives from OPENAI_* variables, unless `settings.is_openai`."""
        if self._settings.is_openai:
            return
        for header_name in set(request.headers) - _ALLOWED_HEADERS:
            del request.headers[header_name]
        if self._api_key:
            request.headers["authorization"] = f"Bearer {self._api_key}"

    def _suppress_retry(self, response: Any) -> None:
        """Disables the SDK's retry if `stop_event` is set or HTTP 429 reports exhausted credit."""
        is_credit_exhausted = response.status_code == 429 and NO_CREDIT_PATTERN.search(
            response.read().decode(errors="replace")
        )
        if is_credit_exhausted or self._stop_event.is_set():
            response.headers["x-should-retry"] = "false"


def _parse_response(response: Any, max_tokens: int, *, is_sampled: bool) -> Completion:
    choice = response.choices[0]
    return Completion(
        text=(choice.message.content or "").replace(_WORD_JOINER, ""),
        refusal=str(choice.message.refusal or ""),
        finish_reason=str(choice.finish_reason or ""),
        max_tokens=max_tokens,
        prompt_tokens=int(getattr(response.usage, "prompt_tokens", 0) or 0),
        completion_tokens=int(getattr(response.usage, "completion_tokens", 0) or 0),
        is_sampled=is_sampled,
    )
