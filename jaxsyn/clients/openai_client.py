"""A concurrent, caching client for OpenAI-compatible chat endpoints, used by the LLM editor and the LLM judges."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxsyn.clients.chat_client import ChatClient, RequestError
from jaxsyn.clients.chat_transport import ChatRequest, JsonSchema
from jaxsyn.clients.completions import Completion
from jaxsyn.clients.llm_settings import LlmSettings
from jaxsyn.storage.result_cache import RequestCache

logger = logging.getLogger(__name__)

SAMPLED_SUFFIX = " (sampled)"
_MAX_UNCHECKED_PROMPT_BYTES = 6000  # about 2,048 tokens, the smallest default context length of Ollama


@dataclasses.dataclass(frozen=True)
class CompletionResult:
    """The result of one prompt: either a complete `text` or an `error` message."""

    text: str = ""
    error: str = ""


class LlmClient:
    """A client that sends requests concurrently, retries transient errors and caches valid answers on disk."""

    def __init__(self, settings: LlmSettings) -> None:
        self.settings = settings
        self._chat_client = ChatClient(settings)
        self.usage = self._chat_client.usage
        self._cache = RequestCache(settings.cache)
        self._api_key = settings.read_api_key()
        self._stop_event = self._chat_client.stop_event
        self._lock = threading.Lock()
        self._is_sampled = False

    @property
    def model_label(self) -> str:
        """The model's name, with `SAMPLED_SUFFIX` if any answer was generated at a nonzero temperature."""
        return f"{self.settings.model}{SAMPLED_SUFFIX}" if self._is_sampled else self.settings.model

    def request_completions(
        self,
        prompts: Sequence[str],
        *,
        schema: JsonSchema | None = None,
        is_valid: Callable[[str, str], bool] = lambda prompt, answer_text: True,
    ) -> list[CompletionResult]:
        """Returns one `CompletionResult` per prompt, in order. A prompt-specific error is stored in its `error`.

        Args:
            prompts: The user messages.
            schema: A JSON schema for the answers. Not all servers enforce it.
            is_valid: Returns whether an answer's text is valid for its prompt. An invalid answer is returned but not
                cached, so that the next run requests it again.

        Raises:
            UserError: If an error affects all prompts, such as exhausted credit, a wrong API key or model, or a
                connection failure. The answers received before the error are cached.
        """
        unique_prompts = list(dict.fromkeys(prompts))
        self._stop_event.clear()
        with ThreadPoolExecutor(self.settings.concurrency) as executor:
            try:
                answers = executor.map(
                    lambda prompt: self._get_completion_result(prompt, schema, is_valid), unique_prompts
                )
                answers_by_prompt = dict(zip(unique_prompts, answers, strict=True))
            finally:
                self._stop_event.set()  # in-flight requests are already billed, so they finish and are cached
        return [answers_by_prompt[prompt] for prompt in prompts]

    def log_usage(self) -> None:
        """Logs the request and token totals."""
        logger.info("%s: %s", self.settings.model, self.usage)

    def _get_completion_result(
        self, prompt: str, schema: JsonSchema | None, is_valid: Callable[[str, str], bool]
    ) -> CompletionResult:
        if self._stop_event.is_set():
            return CompletionResult(error="the request was canceled")
        settings = self.settings
        cache_key = [settings.url.rstrip("/"), settings.model, settings.reasoning_effort, prompt, schema]

        def is_reusable(completion: Completion) -> bool:
            if completion.has_reached_max_tokens:  # only a higher `max_tokens` can produce a different result
                return completion.max_tokens >= settings.max_tokens
            return not completion.get_error() and is_valid(prompt, completion.answer_text)

        cached_completion = self._read_cache(cache_key, prompt)
        if cached_completion and is_reusable(cached_completion):
            self._chat_client.record_outcome(cached_count=1)
            return self._make_completion_result(cached_completion)
        try:
            completion = self._chat_client.request_completion(
                ChatRequest.from_prompt(prompt, schema, settings.max_tokens)
            )
            if is_reusable(completion):
                self._cache.put_entry(cache_key, completion.to_cache_entry())
        except RequestError as error:
            return CompletionResult(error=str(error))
        except BaseException:
            self._stop_event.set()
            raise
        return self._make_completion_result(completion)

    def _read_cache(self, cache_key: Any, prompt: str) -> Completion | None:
        """Returns the cached completion, after the redaction and truncation checks that earlier releases omitted."""
        stored_completion = Completion.from_cache_entry(self._cache.get_entry(cache_key))
        if not stored_completion:
            return None
        completion = stored_completion.redact_api_key(self._api_key)
        if completion != stored_completion:
            self._cache.put_entry(cache_key, completion.to_cache_entry())
        is_unchecked = completion.prompt_tokens is None and not self.settings.is_openai
        return None if is_unchecked and len(prompt.encode()) > _MAX_UNCHECKED_PROMPT_BYTES else completion

    def _make_completion_result(self, completion: Completion) -> CompletionResult:
        with self._lock:
            if completion.is_sampled and not self._is_sampled:
                self._is_sampled = True
                logger.warning(
                    "%s refused temperature=0, so its answers are sampled at its default temperature and can vary. "
                    "Some reasoning models accept temperature=0 with --llm_reasoning_effort=none.",
                    self.settings.model,
                )
        error = completion.get_error()
        return CompletionResult(error=error) if error else CompletionResult(completion.answer_text)
