"""The text-level types: messages, prompts, task examples, conversations and replies."""

import dataclasses
from typing import Any, Literal, NamedTuple

PASSAGE_SEPARATOR = "\n\n"
TOOL_CALL_ERROR = "the response is a tool call with no text"


class Message(NamedTuple):
    """One turn of a conversation.

    Attributes:
        role: "system", "user", "assistant" or "tool".
        content: The text of the message.
        tool_calls_json: An assistant turn's tool calls, in the format of chat templates.
        tool_result_json: A tool message's `tool_call_id` and `name`.
        reasoning: An assistant turn's `reasoning_content`.
        is_masked: Whether an assistant turn is excluded from the training targets.
    """

    role: str
    content: str
    tool_calls_json: str = ""
    tool_result_json: str = ""
    reasoning: str = ""
    is_masked: bool = False


class EvidenceSpan(NamedTuple):
    """The location of source text in a prompt: `messages[message_index].content[start:end]`."""

    message_index: int
    start: int
    end: int


@dataclasses.dataclass(frozen=True)
class Prompt:
    """The input from which a model generates the next assistant turn.

    Attributes:
        messages: The preceding turns.
        evidence: The spans of the source documents, sorted and non-overlapping. No span is in an assistant turn.
        tools_json: The definitions of the tools that the assistant may call.
        prefill: The start of the assistant's turn, which the model continues.
        is_evidence_inferred: Whether `evidence` was inferred from a chat log, in which case it can be only dialogue.
    """

    messages: tuple[Message, ...]
    evidence: tuple[EvidenceSpan, ...] = ()
    tools_json: str = ""
    prefill: str = ""
    is_evidence_inferred: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def from_text(cls, text: str, context: str = "") -> "Prompt":
        """Returns a prompt of one user message, whose evidence is the first occurrence of `context`."""
        start_offset = text.find(context) if context else -1
        evidence = (EvidenceSpan(0, start_offset, start_offset + len(context)),) if start_offset >= 0 else ()
        return cls((Message("user", text),), evidence)

    @property
    def request_index(self) -> int:
        """The index of the last user message."""
        return max(message_index for message_index, message in enumerate(self.messages) if message.role == "user")

    @property
    def text(self) -> str:
        """The content of the last user message."""
        return self.messages[self.request_index].content

    @property
    def context(self) -> str:
        """The distinct evidence texts, joined by `PASSAGE_SEPARATOR`."""
        return PASSAGE_SEPARATOR.join(dict.fromkeys(map(self.get_span_text, self.evidence)))

    def get_span_text(self, span: EvidenceSpan) -> str:
        """Returns the text at `span`."""
        return self.messages[span.message_index].content[span.start : span.end]

    def replace_evidence(self, span_texts: list[str]) -> "Prompt":
        """Returns the prompt with `span_texts[i]` as the text of `evidence[i]`."""
        messages = list(self.messages)
        new_spans = []
        offset_shifts = [0] * len(messages)
        for (message_index, start_offset, end_offset), span_text in zip(self.evidence, span_texts, strict=True):
            start_offset += offset_shifts[message_index]
            end_offset += offset_shifts[message_index]
            content = messages[message_index].content
            messages[message_index] = messages[message_index]._replace(
                content=content[:start_offset] + span_text + content[end_offset:]
            )
            offset_shifts[message_index] += len(span_text) - (end_offset - start_offset)
            if span_text:
                new_spans.append(EvidenceSpan(message_index, start_offset, start_offset + len(span_text)))
        return dataclasses.replace(self, messages=tuple(messages), evidence=tuple(new_spans))

    def remove_context(self) -> "Prompt":
        """Returns a copy of the prompt without the evidence text."""
        return self.replace_evidence([""] * len(self.evidence))

    def get_prefix(self, message_count: int) -> "Prompt":
        """Returns the prompt that consists of the first `message_count` messages."""
        evidence = tuple(span for span in self.evidence if span.message_index < message_count)
        return dataclasses.replace(self, messages=self.messages[:message_count], evidence=evidence, prefill="")

    def get_cache_key(self) -> list[Any]:
        """Returns every rendered field. A text-only message is `[role, content]`, as in stored fingerprints."""
        cache_key: list[Any] = []
        for message in self.messages:
            optional_fields = [message.tool_calls_json, message.tool_result_json, message.reasoning]
            cache_key.append([message.role, message.content, *(optional_fields if any(optional_fields) else ())])
        return [*cache_key, [self.tools_json, self.prefill]] if self.tools_json or self.prefill else cache_key


@dataclasses.dataclass(frozen=True)
class Example:
    """One example of an evaluation task.

    Attributes:
        prompt: The model input.
        reference: The reference answer.
        query: The question without the documents.
        answers: Short answers. A reply that contains any of these answers is correct.
        source_group: An identifier that examples from the same source document share.
        source_location: The file and line, for error messages.
        logged_replies: The (response column, reply) pairs of the replies that the row already contains.
        group: The value of the column that partitions the results, or "".
    """

    prompt: Prompt
    reference: str | None = None
    query: str = ""
    answers: tuple[str, ...] = ()
    source_group: str = ""
    source_location: str = ""
    logged_replies: tuple[tuple[str, "Reply"], ...] = ()
    group: str = ""


@dataclasses.dataclass(frozen=True)
class Conversation:
    """A user's row, in any layout, or a built-in training example.

    Attributes:
        prompt: The messages before the last answer. Its unmasked assistant turns are supervised training targets.
        completions: The answer to train on or to score, or the chosen and the rejected answer. Empty for a row that
            is only a prompt, or whose targets are all masked.
        reference_answer: The gold text that a response is compared with.
        query: The question, if the row stores it separately from the documents.
        source_group: Rows with the same non-empty `source_group` are assigned to the same split.
        source_location: The file and line, for error messages.
    """

    prompt: Prompt
    completions: tuple[Message, ...] = ()
    reference_answer: str | None = None
    query: str = ""
    source_group: str = ""
    source_location: str = ""

    @classmethod
    def from_texts(
        cls, prompt: Prompt, *completions: str, query: str = "", source_location: str = ""
    ) -> "Conversation":
        """Returns the conversation with one assistant completion for each text in `completions`."""
        messages = tuple(Message("assistant", completion_text) for completion_text in completions)
        return cls(prompt, messages, query=query, source_location=source_location)

    @classmethod
    def from_example(cls, example: Example) -> "Conversation":
        """Returns the conversation whose training target is `example.reference`."""
        completions = (Message("assistant", example.reference or ""),)
        return cls(
            example.prompt, completions, example.reference, example.query, example.source_group, example.source_location
        )

    def to_example(self) -> Example:
        """Returns the evaluation example with this prompt and reference answer."""
        return Example(self.prompt, self.reference_answer, self.query, (), self.source_group, self.source_location)


@dataclasses.dataclass(frozen=True)
class PreferencePair:
    """A prompt with a chosen and a rejected answer."""

    prompt: Prompt
    chosen: str
    rejected: str
    source_location: str = ""


@dataclasses.dataclass(frozen=True)
class Reply:
    """A generated or logged response.

    Attributes:
        text: The decoded response.
        finish: "stop" after an end-of-turn token, "length" at a token limit, or "too_long" if the prompt alone reaches
            the maximum sequence length. "error" if a request failed or a log has no text response, and "unknown" if a
            log has no finish reason.
        prompt_tokens: The token count of the prompt; 0 if it is unknown.
        token_ids: The generated token IDs, for a local model.
        error: The cause of the finish reason "error".
    """

    text: str
    finish: Literal["stop", "length", "too_long", "error", "unknown"]
    prompt_tokens: int
    token_ids: tuple[int, ...] = ()
    error: str = ""

    @property
    def is_truncated(self) -> bool | None:
        """Whether the reply reached a token limit, or None if that is unknown or there is no reply."""
        return {"stop": False, "length": True}.get(self.finish)
