"""Parsers for the message lists and transcripts in table cells.

`column_name` is used in error messages. `unused_parts` collects the labels of non-empty values that are not read.
"""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

from jaxsyn.data.rows import cells
from jaxsyn.data.types import Message
from jaxsyn.errors import UserError
from jaxsyn.records.record import truncate_repr

_ROLE_BY_ALIAS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "bot", "model", "agent", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_ROLE_KEYS = ("role", "from", "speaker", "type")
_CONTENT_KEYS = ("content", "value", "text", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLE_KEY_PATTERN = re.compile(r"""["'](role|from|speaker|type)["']\s*:""", re.IGNORECASE)
_TRANSCRIPT_START_PATTERN = re.compile(r"\s*(### ?)?(Human|System):")
_TRANSCRIPT_LABEL_PATTERN = re.compile(r"(?:^|### ?)(Human|Assistant|System):", re.MULTILINE)


def is_transcript(cell_value: Any) -> bool:
    """Returns whether `cell_value` is a Human/Assistant transcript."""
    return (
        isinstance(cell_value, str) and bool(_TRANSCRIPT_START_PATTERN.match(cell_value)) and "Assistant:" in cell_value
    )


def parse_transcript(transcript: str) -> list[Message]:
    """Parses a Human/Assistant transcript. A final empty assistant turn is a generation prompt and is omitted."""
    _, *labels_and_contents = _TRANSCRIPT_LABEL_PATTERN.split(transcript.lstrip())
    turns = zip(labels_and_contents[::2], labels_and_contents[1::2], strict=True)
    messages = [Message(_ROLE_BY_ALIAS[role_label.lower()], content.strip()) for role_label, content in turns]
    return messages[:-1] if messages[-1] == Message("assistant", "") else messages


def find_message_list(cell_value: Any) -> list[Any] | None:
    """Returns the message objects of a list, an OpenAI request or completion, or a single message; otherwise None."""
    if cells.is_serialized_structure(cell_value) and _ROLE_KEY_PATTERN.search(cell_value):
        cell_value = cells.decode_cell(cell_value)
    if isinstance(cell_value, dict):
        with contextlib.suppress(LookupError, TypeError):
            return [cell_value["choices"][0]["message"]]
        cell_value = cell_value.get("messages", [cell_value])
    if not isinstance(cell_value, list) or not cell_value or not isinstance(cell_value[0], dict):
        return None
    first_message = {str(field_name).lower(): field_value for field_name, field_value in cell_value[0].items()}
    has_role = any(str(first_message.get(field_name)).strip().lower() in _ROLE_BY_ALIAS for field_name in _ROLE_KEYS)
    return cell_value if has_role else None


def find_finish_reason(cell_value: Any) -> Any:
    """Returns the `finish_reason` of an OpenAI completion object, or None for other values."""
    with contextlib.suppress(LookupError, TypeError):
        return cells.decode_cell(cell_value)["choices"][0]["finish_reason"]
    return None


def parse_messages(message_objects: Iterable[Any], column_name: str, unused_parts: set[str]) -> list[Message]:
    """Parses message objects in the OpenAI or ShareGPT format."""
    return [_parse_message(message_object, column_name, unused_parts) for message_object in message_objects]


def parse_history(cell_value: Any, column_name: str, unused_parts: set[str]) -> list[Message]:
    """Parses previous turns from a message list, a transcript or a list of `[question, answer]` pairs."""
    if message_objects := find_message_list(cell_value):
        return parse_messages(message_objects, column_name, unused_parts)
    if is_transcript(cell_value):
        return parse_transcript(cell_value)
    turn_pairs = cells.decode_cell(cell_value)
    if not isinstance(turn_pairs, list) or not all(_is_text_pair(turn_pair) for turn_pair in turn_pairs):
        raise UserError(
            f"{column_name!r} must be a list of messages or of [question, answer] pairs, but is "
            f"{truncate_repr(cell_value)}; if it is a document, map it with --columns=context={column_name}"
        )
    return [
        Message(role, turn_text)
        for turn_pair in turn_pairs
        for role, turn_text in zip(("user", "assistant"), turn_pair, strict=True)
    ]


def mask_assistant_turns(messages: Iterable[Message]) -> list[Message]:
    """Returns `messages` with every assistant turn excluded from the training targets."""
    return [message._replace(is_masked=True) if message.role == "assistant" else message for message in messages]


def _parse_message(message_object: Any, column_name: str, unused_parts: set[str]) -> Message:
    # Parquet and Arrow store every key in every message, with null for an absent key.
    field_pairs = message_object.items() if isinstance(message_object, dict) else ()
    field_values = {
        str(field_name).lower(): field_value for field_name, field_value in field_pairs if field_value is not None
    }
    role_key = next((field_name for field_name in _ROLE_KEYS if field_name in field_values), None)
    content_key = next((field_name for field_name in _CONTENT_KEYS if field_name in field_values), "content")
    has_content = any(
        str(field_name).lower() in (*_CONTENT_KEYS, "tool_calls", "function_call") for field_name, _ in field_pairs
    )
    if role_key is None or not has_content:
        raise UserError(
            f"{column_name!r}: a message requires a 'role' and a 'content', but is {truncate_repr(message_object)}"
        )
    role_alias = str(field_values.pop(role_key)).strip().lower()
    if role_alias not in _ROLE_BY_ALIAS:
        raise UserError(
            f"{column_name!r}: the role {role_alias!r} is not one of system, developer, user, assistant, tool"
        )
    role = _ROLE_BY_ALIAS[role_alias]
    content = field_values.pop(content_key, "")
    if role_alias == "function_call":  # ShareGPT stores the call as the message content
        field_values["tool_calls"] = cells.decode_cell(content)
        content = ""
    message = Message(role, _parse_content(content, role, column_name))
    if role == "tool":
        identifiers = {
            field_name: field_values.pop(field_name)
            for field_name in ("tool_call_id", "name")
            if field_name in field_values
        }
        message = message._replace(tool_result_json=cells.encode_json(identifiers) if identifiers else "")
    elif role == "assistant":
        tool_calls = field_values.pop("tool_calls", None) or field_values.pop("function_call", None)
        reasoning_key = next((field_name for field_name in _REASONING_KEYS if field_name in field_values), "")
        message = message._replace(
            tool_calls_json=_parse_tool_calls(tool_calls, column_name),
            reasoning=_parse_content(field_values.pop(reasoning_key, ""), role, column_name),
            is_masked=_is_zero_weight(field_values.pop("weight", 1), column_name),
        )
    cells.record_unused_fields(field_values, column_name, unused_parts)
    return message


def _parse_content(content: Any, role: str, column_name: str) -> str:
    if isinstance(content, str):
        return content
    content_parts = content if isinstance(content, list) else [content]
    part_texts = [
        content_part.get("text", content_part.get("refusal")) if isinstance(content_part, dict) else content_part
        for content_part in content_parts
    ]
    is_text = all(isinstance(part_text, str) for part_text in part_texts)
    if role == "tool":  # a tool result may be any JSON value, all of which is evidence
        is_text = is_text and all(
            isinstance(content_part, str) or content_part.get("type") == "text" for content_part in content_parts
        )
        return "\n".join(map(str, part_texts)) if is_text else cells.encode_json(content)
    if not is_text:
        invalid_part = next(
            content_part
            for content_part, part_text in zip(content_parts, part_texts, strict=True)
            if not isinstance(part_text, str)
        )
        raise UserError(f"{column_name!r}: a message's content must be text, but has {truncate_repr(invalid_part)}")
    return "\n".join(map(str, part_texts))


def _parse_tool_calls(cell_value: Any, column_name: str) -> str:
    """Returns the tool call or tool calls in `cell_value` as a JSON list, or "" if `cell_value` is empty."""
    tool_calls = cells.decode_cell(cell_value)
    if not tool_calls:
        return ""
    if not isinstance(tool_calls, list):
        tool_calls = [tool_calls]
    return cells.encode_json([_parse_tool_call(tool_call, column_name) for tool_call in tool_calls])


def _parse_tool_call(tool_call: Any, column_name: str) -> dict[str, Any]:
    function = (tool_call.get("function") or tool_call) if isinstance(tool_call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{column_name!r}: a tool call requires a function 'name', but is {truncate_repr(tool_call)}")
    # OpenAI stores `arguments` as a JSON string, but chat templates require an object.
    arguments = function.get("arguments", function.get("args")) or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    id_field = {"id": tool_call["id"]} if tool_call.get("id") else {}
    return id_field | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _is_zero_weight(weight: Any, column_name: str) -> bool:
    if weight not in (0, 1):
        raise UserError(f"{column_name!r}: a message's 'weight' must be 0 or 1, but is {truncate_repr(weight)}")
    return weight == 0


def _is_text_pair(turn_pair: Any) -> bool:
    return (
        isinstance(turn_pair, list | tuple)
        and len(turn_pair) == 2
        and all(isinstance(turn_text, str) for turn_text in turn_pair)
    )
