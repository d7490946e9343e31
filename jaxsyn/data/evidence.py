"""Detection of the source documents (the evidence) in a conversation."""

import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from jaxsyn.data.types import PASSAGE_SEPARATOR, EvidenceSpan, Message, Prompt

_SENTENCE_BOUNDARY_PATTERN = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*")
_QUESTION_MARK_PATTERN = re.compile(r"[?？؟][\"'”’»)*]*\s*$")
_MAX_QUESTION_SUFFIX_LENGTH = 16  # characters at the end of a sentence that are searched for a question mark
_MAX_INSTRUCTION_LENGTH = 200  # characters that may precede or follow a question
# If system and tool messages have at least `_MIN_RETRIEVED_LENGTH` characters, user text that is shorter than
# `_MIN_USER_DOCUMENT_LENGTH` is classified as dialogue instead of evidence.
_MIN_RETRIEVED_LENGTH = 500
_MIN_USER_DOCUMENT_LENGTH = 200
MIN_INFERRED_DOCUMENT_LENGTH = 150  # characters; shorter system or user text is an instruction or dialogue


def find_passage(messages: Sequence[Message], passage: str) -> list[EvidenceSpan]:
    """Returns the spans of `passage`, or else of all of its paragraphs, outside assistant turns; [] if absent."""

    def find_text(search_text: str) -> list[EvidenceSpan]:
        candidate_messages = (
            (message_index, message) for message_index, message in enumerate(messages) if message.role != "assistant"
        )
        start_offsets = (
            (message_index, message.content.find(search_text)) for message_index, message in candidate_messages
        )
        return [
            EvidenceSpan(message_index, start_offset, start_offset + len(search_text))
            for message_index, start_offset in start_offsets
            if start_offset >= 0
        ]

    if spans := find_text(passage) or find_text(passage.strip()):
        return spans
    for paragraph in filter(None, map(str.strip, passage.split(PASSAGE_SEPARATOR))):
        if not (paragraph_spans := find_text(paragraph)):
            return []
        spans += paragraph_spans
    return spans


def merge_evidence(messages: Sequence[Message], spans: Sequence[EvidenceSpan]) -> tuple[EvidenceSpan, ...]:
    """Returns `spans` and the spans of all tool results, sorted, with overlapping spans merged."""
    tool_result_spans = [
        EvidenceSpan(message_index, 0, len(message.content))
        for message_index, message in enumerate(messages)
        if message.role == "tool" and message.content.strip()
    ]
    merged_spans: list[EvidenceSpan] = []
    for span in sorted([*spans, *tool_result_spans]):
        if merged_spans and merged_spans[-1].message_index == span.message_index and span.start <= merged_spans[-1].end:
            merged_spans[-1] = merged_spans[-1]._replace(end=max(merged_spans[-1].end, span.end))
        else:
            merged_spans.append(span)
    return tuple(merged_spans)


def infer_evidence(messages: Sequence[Message]) -> tuple[EvidenceSpan, ...]:
    """Returns the evidence of an unannotated chat log: system and tool messages, and user text except the request."""
    request_index = Prompt(tuple(messages)).request_index
    retrieved_length = sum(len(message.content) for message in messages if message.role in ("system", "tool"))
    spans = []
    for message_index, message in enumerate(messages):
        if message.role == "assistant":
            continue
        start_offset, end_offset = 0, len(message.content)
        if message.role == "user":
            start_offset, end_offset = _find_user_evidence(
                message.content, is_last_request=message_index == request_index
            )
            if retrieved_length >= _MIN_RETRIEVED_LENGTH and end_offset - start_offset < _MIN_USER_DOCUMENT_LENGTH:
                continue  # context-aware decoding would otherwise amplify the user's claims
        if message.content[start_offset:end_offset].strip():
            spans.append(EvidenceSpan(message_index, start_offset, end_offset))
    return tuple(spans)


def has_document(prompt: Prompt) -> bool:
    """Returns whether `prompt` has a context, a tool result, or inferred evidence that is long enough for a passage."""
    return any(
        not prompt.is_evidence_inferred
        or prompt.messages[span.message_index].role == "tool"
        or span.end - span.start >= MIN_INFERRED_DOCUMENT_LENGTH
        for span in prompt.evidence
    )


def split_context_and_query(prompt: Prompt) -> tuple[str, str]:
    """Returns the text that a response is judged against, and the request with "…" in place of its evidence.

    Together they contain every system, user and tool message, so no text is lost if `infer_evidence` misclassifies a
    question or a document.
    """
    if not prompt.evidence:
        return "\n".join(message.content for message in prompt.messages if message.role != "assistant"), ""
    request_index = prompt.request_index
    context_texts = []
    for message_index, message in enumerate(prompt.messages):
        if message_index == request_index:
            context_texts += [
                prompt.get_span_text(span) for span in prompt.evidence if span.message_index == message_index
            ]
        elif message.role != "assistant" and message.content.strip():
            context_texts.append(_decode_tool_result(message.content) if message.role == "tool" else message.content)
    query = prompt.replace_evidence(["…"] * len(prompt.evidence)).text.strip()
    return PASSAGE_SEPARATOR.join(context_texts), query


def _decode_tool_result(tool_result_text: str) -> str:
    """Returns a JSON tool result as plain text lines, so that escape sequences are not tokenized as parts of words."""

    def format_value(json_value: Any) -> str:
        if isinstance(json_value, dict):
            return "\n".join(
                f"{field_name}: {format_value(field_value)}" for field_name, field_value in json_value.items()
            )
        return "\n".join(map(format_value, json_value)) if isinstance(json_value, list) else str(json_value)

    if "\\" in tool_result_text:
        with contextlib.suppress(ValueError, RecursionError):
            return format_value(json.loads(tool_result_text, parse_float=str, parse_int=str))
    return tool_result_text


def _find_user_evidence(message_text: str, *, is_last_request: bool) -> tuple[int, int]:
    """Returns the offsets of the part of `message_text` that is not the request.

    The request is a question near the start or the end of `message_text`, or else the shorter of the first and the
    last sentence.
    """
    message_text = message_text.rstrip()
    indent_length = len(message_text) - len(message_text.lstrip())
    boundaries = (match.end() for match in _SENTENCE_BOUNDARY_PATTERN.finditer(message_text, indent_length))
    sentence_ranges = list(itertools.pairwise(sorted({0, *boundaries, len(message_text)})))
    if not sentence_ranges:
        return 0, 0
    if evidence_range := _exclude_question(message_text, sentence_ranges):
        return evidence_range
    if len(sentence_ranges) == 1:
        return (0, 0) if is_last_request else (0, len(message_text))
    first_sentence_end = sentence_ranges[0][1]
    last_sentence_start = sentence_ranges[-1][0]
    if message_text[:first_sentence_end].rstrip().endswith(":") and first_sentence_end <= _MAX_INSTRUCTION_LENGTH:
        # A label such as "Passage:" precedes a document. A short final paragraph may be the request.
        separator_offset = message_text.rfind(PASSAGE_SEPARATOR)
        has_final_request = (
            separator_offset > first_sentence_end and len(message_text) - separator_offset <= _MAX_INSTRUCTION_LENGTH
        )
        return first_sentence_end, separator_offset if has_final_request else len(message_text)
    if first_sentence_end < len(message_text) - last_sentence_start:
        return first_sentence_end, len(message_text)
    return 0, len(message_text[:last_sentence_start].rstrip())


def _exclude_question(message_text: str, sentence_ranges: list[tuple[int, int]]) -> tuple[int, int] | None:
    """Returns the offsets of the text before a trailing question or after a leading question, or else None."""
    question_mask = [
        bool(
            _QUESTION_MARK_PATTERN.search(
                message_text, max(start_offset, end_offset - _MAX_QUESTION_SUFFIX_LENGTH), end_offset
            )
        )
        for start_offset, end_offset in sentence_ranges
    ]
    question_indices = [sentence_index for sentence_index, is_question in enumerate(question_mask) if is_question]
    if not question_indices:
        return None
    question_index = question_indices[-1]
    start_offset, end_offset = sentence_ranges[question_index]
    if len(message_text) - end_offset <= min(_MAX_INSTRUCTION_LENGTH, start_offset):
        while question_index and question_mask[question_index - 1]:
            question_index -= 1
        request_start = sentence_ranges[question_index][0]
        return 0, len(message_text[:request_start].rstrip())
    start_offset, end_offset = sentence_ranges[question_indices[0]]
    return (end_offset, len(message_text)) if start_offset <= _MAX_INSTRUCTION_LENGTH else None
