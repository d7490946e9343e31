"""A system that is served by an OpenAI-compatible endpoint."""

import collections
import dataclasses
import functools
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxsyn.clients.chat_client import ChatClient, RequestError
from jaxsyn.clients.chat_transport import ChatRequest
from jaxsyn.clients.completions import Completion
from jaxsyn.clients.llm_settings import EndpointSettings
from jaxsyn.data.types import TOOL_CALL_ERROR, Message, Prompt, Reply
from jaxsyn.errors import UserError
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.tokenization import template_support

logger = logging.getLogger(__name__)

_URL_SEPARATOR_PATTERN = re.compile(r"@(?=https?://)")  # a model name can contain "@"
_QUEUED_REQUESTS_PER_THREAD = 2
_SEED_LIMIT = 2**31  # some servers store the seed as a 32-bit integer


@dataclasses.dataclass(frozen=True)
class EndpointSystem:
    """A served model. It has the `generate` method of a loaded local model.

    Attributes:
        label: The name in reports.
        settings: The connection settings.
        system_message: The system message for prompts without one. If it is "", the server's default applies.
    """

    label: str
    settings: EndpointSettings
    system_message: str = ""

    @property
    def fingerprint_fields(self) -> dict[str, Any]:
        """The known values that determine the replies. A change of the server's weights is undetectable."""
        return {
            "weights": "endpoint",
            "url": self.settings.url,
            "model": self.settings.model,
            "reasoning_effort": self.settings.reasoning_effort,
            "system_message": self.system_message,
        }

    def check_prompt(self, prompt: Prompt, source_location: str) -> None:
        """Raises UserError if the Chat Completions API cannot represent `prompt`."""
        if prompt.prefill:
            raise UserError(
                f"{source_location}: 'prompt' ends with an assistant turn, which the endpoint {self.label} cannot "
                "continue; remove that turn, or map the column with --columns=messages=prompt"
            )

    def generate(
        self, prompts: Iterable[Prompt], sampling: Sampling, *, prompt_indices: Iterable[int] | None = None
    ) -> Iterator[Reply]:
        """Yields one reply per prompt, in order. The reply of a failed request has the finish reason "error".

        The arguments are those of `TextGenerator.generate`.

        Raises:
            UserError: If an error affects all requests. The failed replies that directly precede it are not yielded,
                so that a resumed run requests them again.
        """
        indexed_prompts = zip(itertools.count() if prompt_indices is None else prompt_indices, prompts, strict=False)
        requests = (self._make_request(prompt, prompt_index, sampling) for prompt_index, prompt in indexed_prompts)
        pending_replies = []
        for reply in self._request_replies(requests):
            pending_replies.append(reply)
            if not reply.error:
                yield from pending_replies
                pending_replies.clear()
        yield from pending_replies

    @functools.cached_property
    def _client(self) -> ChatClient:
        return ChatClient(self.settings)

    def _make_request(self, prompt: Prompt, prompt_index: int, sampling: Sampling) -> ChatRequest:
        self.check_prompt(prompt, f"prompt {prompt_index + 1}")
        messages = list(prompt.messages)
        if self.system_message and messages[0].role != "system":
            messages.insert(0, Message("system", self.system_message))
        seed = int(compute_fingerprint(sampling.seed, prompt_index), 16) % _SEED_LIMIT
        parameters: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": seed}
        if prompt.tools_json:
            parameters["tools"] = json.loads(prompt.tools_json)
        return ChatRequest(list(map(_convert_message, messages)), sampling.max_new_tokens, parameters)

    def _request_replies(self, requests: Iterator[ChatRequest]) -> Iterator[Reply]:
        """Yields the replies in order. `Executor.map` would read all of `requests` in advance."""
        client = self._client
        executor = ThreadPoolExecutor(self.settings.concurrency)
        futures: collections.deque[Future[Reply]] = collections.deque()
        client.stop_event.clear()
        try:
            for request in requests:
                futures.append(executor.submit(self._request_reply, request))
                if len(futures) == _QUEUED_REQUESTS_PER_THREAD * self.settings.concurrency:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        except BaseException:
            client.stop_event.set()
            raise
        finally:
            executor.shutdown(cancel_futures=True)

    def _request_reply(self, request: ChatRequest) -> Reply:
        try:
            completion = self._client.request_completion(request)
        except RequestError as error:
            return Reply("", "error", 0, error=str(error))
        if completion.is_sampled:
            _log_temperature_warning(self.label)
        return _convert_completion(completion)


def describe_endpoint(
    endpoint: str, *, label: str | None = None, system_message: str | None = None, **connection_options: Any
) -> EndpointSystem:
    """Returns the system at `endpoint`, without sending a request.

    Args:
        endpoint: "MODEL@URL", such as "my-model@http://127.0.0.1:8080/v1".
        label: The name in reports. The default is MODEL.
        system_message: The system message for prompts without one. By default, none is sent.
        **connection_options: `key_env`, `reasoning_effort`, `concurrency`, `retries` and `timeout` of `LlmSettings`.
    """
    model_name, url = split_url_suffix(endpoint)
    if not url:  # the message omits `endpoint`, which can contain a credential
        raise UserError("--endpoint must be MODEL@URL, such as my-model@http://127.0.0.1:8080/v1")
    settings = EndpointSettings(url, model_name, **connection_options)
    return EndpointSystem(label or model_name, settings, system_message or "")


def split_url_suffix(flag_value: str) -> tuple[str, str]:
    """Splits "NAME@URL" into NAME and the URL without a trailing slash. The URL is "" if there is none."""
    name, *urls = _URL_SEPARATOR_PATTERN.split(flag_value, maxsplit=1)
    return name, "".join(urls).rstrip("/")


def _convert_message(message: Message) -> dict[str, Any]:
    """Returns `message` in OpenAI's format, which has no reasoning, and has tool arguments as a JSON string."""
    message_fields = template_support.to_template_message(message._replace(reasoning=""))
    for tool_call in message_fields.get("tool_calls", ()):
        if not isinstance(arguments := tool_call["function"]["arguments"], str):
            tool_call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return message_fields


def _convert_completion(completion: Completion) -> Reply:
    reply_text = completion.answer_text or completion.refusal or ""
    prompt_token_count = completion.prompt_tokens or 0
    error_message = ""
    if completion.finish_reason == "content_filter":
        error_message = completion.get_error()
    elif not reply_text and completion.finish_reason == "tool_calls":
        error_message = TOOL_CALL_ERROR
    elif not reply_text and completion.finish_reason == "length":
        error_message = f"the token limit was reached before the answer began (max_new_tokens={completion.max_tokens})"
    if error_message:
        return Reply("", "error", prompt_token_count, error=error_message)
    return Reply(reply_text, "length" if completion.finish_reason == "length" else "stop", prompt_token_count)


@functools.cache  # once per system
def _log_temperature_warning(system_label: str) -> None:
    logger.warning(f"{system_label} rejected the parameter temperature, so it samples at its default temperature.")
