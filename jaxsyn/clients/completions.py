"""A chat completion, its cache format, and the checks for an incomplete answer or a truncated prompt."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Self

# The finish reason of a complete answer varies by server, and some servers omit it.
_NORMAL_FINISH_REASONS = {"", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls"}
_MIN_SECRET_LENGTH = 8  # a shorter API key, such as "EMPTY", is a placeholder that can occur in any text
_MIN_CONTEXT_LENGTH = 256  # a server that reports fewer prompt tokens has not reached a context limit
_CONTEXT_LENGTH_MULTIPLE = 512
_CONTEXT_LENGTH_TOLERANCE = 8
# The match count is a lower bound on the token count: a match is a word, a number, or 12 non-space characters.
_TOKEN_ESTIMATE_PATTERN = re.compile(r"[^\s\d]{1,12}|\d+")


@dataclasses.dataclass(frozen=True)
class Completion:
    """One response of a chat endpoint. The field names are the keys of a cache entry, except `finish_reason`.

    Attributes:
        text: The message's content.
        refusal: The message's refusal, if any.
        finish_reason: The server's finish reason, cached under the key "finish".
        max_tokens: The request's token limit.
        prompt_tokens: The server-reported token count; 0 if unreported; None in a cache entry of an earlier release.
        completion_tokens: The number of generated tokens, with the same convention as `prompt_tokens`.
        is_sampled: Whether the server used its default temperature, because it rejected the requested one.
    """

    text: str
    refusal: str | None
    finish_reason: str | None
    max_tokens: int
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    is_sampled: bool = False

    @classmethod
    def from_cache_entry(cls, cache_entry: Mapping[str, Any] | None) -> Self | None:
        """Returns the completion that `cache_entry` stores, or None for a missing or corrupt entry."""
        try:
            field_values = dict(cache_entry or {})
            finish_reason = field_values.pop("finish")
            return cls(finish_reason=finish_reason, **field_values)
        except (KeyError, TypeError, ValueError):
            return None

    def to_cache_entry(self) -> dict[str, Any]:
        """Returns the JSON-serializable cache entry."""
        cache_entry = dataclasses.asdict(self)
        cache_entry["finish"] = cache_entry.pop("finish_reason")
        return cache_entry

    @property
    def answer_text(self) -> str:
        """The text after any reasoning block, or "" if that block is unterminated."""
        stripped_text = self.text.rpartition("</think>")[2].strip()
        return "" if stripped_text.startswith("<think>") else stripped_text

    @property
    def has_reached_max_tokens(self) -> bool:
        """Whether `max_tokens` ended the answer. The finish reason is also "length" at the server's context limit."""
        return self.finish_reason == "length" and (self.completion_tokens or 0) >= self.max_tokens

    @property
    def is_aborted(self) -> bool:
        """Whether the finish reason is abnormal, such as vLLM's "abort" and "repetition"."""
        return (self.finish_reason or "").lower() not in {*_NORMAL_FINISH_REASONS, "length", "content_filter"}

    def get_error(self) -> str:
        """Returns the reason that the answer is incomplete, or "" for a complete answer."""
        if self.refusal:
            return f"the model refused: {self.refusal}"
        if self.finish_reason == "content_filter":
            return "the endpoint's content filter blocked the answer"
        if self.has_reached_max_tokens:
            return f"the answer was truncated at {self.max_tokens} tokens; increase --llm_max_tokens"
        if self.finish_reason == "length" and self.completion_tokens:
            return (
                f"the server truncated the answer at {self.completion_tokens} tokens, below --llm_max_tokens="
                f"{self.max_tokens}; increase the server's context length"
            )
        if self.finish_reason == "length":
            return f"the answer was truncated by --llm_max_tokens={self.max_tokens} or by the server's context length"
        if self.is_aborted:
            return f"the server aborted the answer, with finish_reason={self.finish_reason!r}"
        return "" if self.answer_text else "the answer was empty"

    def redact_api_key(self, api_key: str | None) -> Self:
        """Returns a copy without `api_key`, which a proxy or a debugging server can echo in a successful response."""
        if not api_key or len(api_key) < _MIN_SECRET_LENGTH:
            return self
        key_pattern = re.compile(r"\\*".join(map(re.escape, api_key)))  # JSON can escape a character with a backslash
        return dataclasses.replace(
            self,
            text=key_pattern.sub("[key]", self.text),
            refusal=self.refusal and key_pattern.sub("[key]", self.refusal),
            finish_reason=self.finish_reason and key_pattern.sub("[key]", self.finish_reason),
        )


def is_possibly_truncated(prompt: str, prompt_token_count: int) -> bool:
    """Returns whether the server's `prompt_token_count` is too low for `prompt`, or is a typical context length."""
    if prompt_token_count < _MIN_CONTEXT_LENGTH:
        return False
    length_remainder = (prompt_token_count + _CONTEXT_LENGTH_TOLERANCE) % _CONTEXT_LENGTH_MULTIPLE
    is_typical_context_length = length_remainder <= 2 * _CONTEXT_LENGTH_TOLERANCE
    return is_typical_context_length or prompt_token_count < len(_TOKEN_ESTIMATE_PATTERN.findall(prompt))
