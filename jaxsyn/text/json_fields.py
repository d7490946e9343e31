"""Extraction of the fields of JSON that is embedded in text, with their character offsets.

The `json` module reports no offsets, and rejects truncated JSON and Python literals, which are common in tool results.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

# Each field repeats its keys, so these limits keep the output linear in the input.
_MAX_PATH_LENGTH = 4
_MAX_KEY_LENGTH = 80

_METADATA_KEY_PATTERN = re.compile(
    r"sources?|citations?|references|confidence(?:_?score)?|(?:is_?)?(?:grounded|(?:un)?answerable)"
    r"|(?:\w*(?:found|supported|present|answer)_?)?(?:in|by|from)_?(?:context|documents?|passages?|sources?)",
    re.IGNORECASE,
)
_BLOCK_START_PATTERN = re.compile(r"""\{(?=\s*+["'])|\[(?=\s*+["'{\[\d-])""")
_TOKEN_PATTERN = re.compile(
    r"""\s*+(?:
        (?P<open>[{\[]) | (?P<close>[}\]]) | ,
        | (?P<scalar>"(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+' | -?\d++(?:\.\d++)?(?:[eE][+-]?\d++)?
            | (?:true|false|null|True|False|None)\b)
          (?P<colon>\s*+:)?
    )""",
    re.VERBOSE,
)


class JsonField(NamedTuple):
    """A scalar value of a JSON block.

    Attributes:
        keys: The innermost keys on the path to the value, outermost first, without quotes and with escapes intact.
        start: The offset of the value's key, or of the value if it is an array element.
        value_start: The offset of the value, including its opening quote.
        end: The offset after the value, including its closing quote.
        record_starts: The offsets of the innermost enclosing records, outermost first. A record is an object or array
            that has no key: a block or an array element.
    """

    keys: tuple[str, ...]
    start: int
    value_start: int
    end: int
    record_starts: tuple[int, ...]

    @property
    def is_metadata(self) -> bool:
        """Whether a key such as "sources" marks the value as information about a response, and not a part of it."""
        return any(map(_METADATA_KEY_PATTERN.fullmatch, self.keys))


class JsonBlock(NamedTuple):
    """An object or array at `text[start:end]`, with its scalar values in order."""

    start: int
    end: int
    fields: list[JsonField]


@dataclasses.dataclass(frozen=True)
class _Container:
    is_object: bool
    keys: tuple[str, ...]
    record_starts: tuple[int, ...]


def find_json_blocks(text: str) -> Iterator[JsonBlock]:
    """Yields the JSON objects and arrays of `text` in order. A malformed block ends at its last valid token.

    A block must have a key, or be a complete array on separate lines, which excludes "[1]" in a sentence.
    """
    search_offset = 0
    while start_match := _BLOCK_START_PATTERN.search(text, search_offset):
        block = _parse_block(text, start_match.start())
        search_offset = block.end
        starts_line = text[block.start - 1 : block.start] in ("", "\n")
        ends_line = text[block.end - 1 : block.end + 1] in ("]", "]\n")
        has_string = any(text[field.value_start] in "\"'" for field in block.fields)
        if any(field.keys for field in block.fields) or (starts_line and ends_line and has_string):
            yield block


def _parse_block(text: str, start_offset: int) -> JsonBlock:
    fields = []
    containers = [_Container(False, (), ())]
    key_match = None
    end_offset = start_offset
    while token_match := _TOKEN_PATTERN.match(text, end_offset):
        parent = containers[-1]
        is_value = token_match["open"] or (token_match["scalar"] and not token_match["colon"])
        if is_value and parent.is_object and not key_match:
            break
        end_offset = token_match.end()
        keys = parent.keys
        if key_match:
            keys = (*keys, key_match["scalar"].strip("\"'")[:_MAX_KEY_LENGTH])[-_MAX_PATH_LENGTH:]
        if token_match["open"]:
            record_starts = parent.record_starts
            if not parent.is_object:
                record_starts = (*record_starts, token_match.start("open"))[-_MAX_PATH_LENGTH:]
            containers.append(_Container(token_match["open"] == "{", keys, record_starts))
        elif token_match["close"]:
            containers.pop()
            if len(containers) == 1:
                break
        elif is_value:
            field_start = (key_match or token_match).start("scalar")
            fields.append(JsonField(keys, field_start, token_match.start("scalar"), end_offset, parent.record_starts))
        key_match = token_match if token_match["colon"] else None
    return JsonBlock(start_offset, end_offset, fields)
