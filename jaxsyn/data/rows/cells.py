"""Parsers for structured table cells: serialized values, tool definitions and passages.

`column_name` is used in error messages. `unused_parts` collects the labels of non-empty values that are not read.
"""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.records.record import truncate_repr

_PASSAGE_KEYS = ("text", "content", "page_content", "passage_text", "passage", "body", "chunk")
_STRUCTURE_START_PATTERN = re.compile(r"""\s*(\[\s*[\[\]{"']|\{\s*["'])""")
_ADJACENT_STRINGS_PATTERN = re.compile(r"""["']\s+["']""")


def is_serialized_structure(cell_value: Any) -> bool:
    """Returns whether `cell_value` is a string that starts like a serialized list or dictionary."""
    return isinstance(cell_value, str) and bool(_STRUCTURE_START_PATTERN.match(cell_value))


def decode_cell(cell_value: Any) -> Any:
    """Returns the list or dictionary that `cell_value` encodes as JSON or as a Python literal, or else `cell_value`."""
    if not is_serialized_structure(cell_value):
        return cell_value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell_value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):  # invalid escape sequences emit a warning
            decoded_value = ast.literal_eval(cell_value.strip())
        # NumPy prints lists without commas, which `literal_eval` parses as one concatenated string.
        if not (len(decoded_value) == 1 and _ADJACENT_STRINGS_PATTERN.search(cell_value)):
            return decoded_value
    return cell_value


def encode_json(json_value: Any) -> str:
    """Returns `json_value` as JSON, with non-ASCII characters unescaped and unsupported types converted to strings."""
    return json.dumps(json_value, ensure_ascii=False, default=str)


def record_unused_fields(field_values: dict[str, Any], column_name: str, unused_parts: set[str]) -> None:
    """Adds a label to `unused_parts` for each non-empty value in `field_values`."""
    unused_parts.update(
        f"{column_name}[].{field_name}"
        for field_name, field_value in field_values.items()
        if field_value not in (None, "", [], {})
    )


def parse_tool_definitions(cell_value: Any, column_name: str) -> str:
    """Returns tool definitions as JSON, each in OpenAI's `{"type": "function", "function": ...}` format."""
    tools = decode_cell(cell_value)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UserError(
            f"{column_name!r} must be a list of tool definitions, but is {truncate_repr(cell_value)}; pass it "
            f"through with --columns=ignore={column_name}"
        )
    definitions = [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
    return encode_json(definitions) if definitions else ""


def parse_passages(cell_value: Any, column_name: str, unused_parts: set[str], *, is_list_column: bool) -> list[str]:
    """Returns the non-blank passages of a string, or of a list of strings or objects."""
    decoded_value = decode_cell(cell_value)
    is_text_list = isinstance(decoded_value, list) and all(isinstance(element, str) for element in decoded_value)
    if isinstance(cell_value, str) and not (is_list_column or is_text_list):
        return [cell_value]  # a document may itself be JSON
    list_elements = decoded_value if isinstance(decoded_value, list) else [decoded_value]
    passages = (
        passage_text
        for element in list_elements
        if element is not None
        for passage_text in _parse_passage(element, column_name, unused_parts)
    )
    return [passage for passage in passages if passage.strip()]


def _parse_passage(passage_value: Any, column_name: str, unused_parts: set[str]) -> list[str]:
    if isinstance(passage_value, str):
        return [passage_value]
    if not isinstance(passage_value, dict | list):
        raise UserError(f"{column_name!r} must be text, but is {truncate_repr(passage_value)}")
    text_key = (
        next((candidate_key for candidate_key in _PASSAGE_KEYS if passage_value.get(candidate_key)), None)
        if isinstance(passage_value, dict)
        else None
    )
    if text_key is None:
        return [encode_json(passage_value)]
    field_values = dict(passage_value)
    passage_text = field_values.pop(text_key)
    title = (
        field_values.pop("title")
        if isinstance(passage_text, str) and isinstance(field_values.get("title"), str)
        else ""
    )
    record_unused_fields(field_values, column_name, unused_parts)
    if isinstance(passage_text, list):  # parallel lists, as in MS MARCO
        return [passage for element in passage_text for passage in _parse_passage(element, column_name, unused_parts)]
    return [f"{title}\n{passage_text}"] if title.strip() else _parse_passage(passage_text, column_name, unused_parts)
