"""Streaming readers of JSONL and JSON files."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.records import text_files
from jaxsyn.records.column_names import FieldPredicate
from jaxsyn.records.text_files import MAX_ROW_CHARACTERS

_MAX_OBJECT_CHARACTERS = 2_000_000_000  # a file that is one JSON object is loaded into memory
_CHUNK_CHARACTERS = 1 << 20
_MAX_PARTIAL_TOKEN_LENGTH = 16  # a syntax error this close to the end of the buffer can be a truncated token
_WHITESPACE_PATTERN = re.compile(r"\s*")
_SURROGATE_ESCAPE_PATTERN = re.compile(r"\\u[dD][89a-fA-F]")
_JSONL_HINT = "; JSONL has one object per line, and .json has a list"


def read_jsonl_rows(file_path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the source location and the decoded value of each non-blank line."""
    for line_number, line in enumerate(text_files.read_lines(file_path), 1):
        # Concatenated files have byte-order marks after the first line.
        if json_text := line.lstrip("\ufeff").strip():
            source_location = f"{file_path}:{line_number}"
            try:
                json_value = _JSON_DECODER.decode(json_text)
            except (ValueError, RecursionError) as error:
                raise _make_decoding_error(source_location, error, _JSONL_HINT) from None
            _reject_unpaired_surrogates(json_text, json_value, source_location)
            yield source_location, json_value


def read_json_rows(file_path: Path, is_field: FieldPredicate) -> Iterator[tuple[str, Any]]:
    """Yields the source location and value of each row of a list, of concatenated objects, or of a nested table."""
    json_stream = _JsonStream(file_path)
    if json_stream.consume_character("["):
        while not json_stream.consume_character("]"):
            yield json_stream.read_value(MAX_ROW_CHARACTERS)
            if not json_stream.consume_character(",") and json_stream.peek_character() != "]":
                raise UserError(f"{json_stream.source_location}: not valid JSON: expected ',' or ']'")
        if json_stream.peek_character():
            raise UserError(f"{json_stream.source_location}: not valid JSON: text follows the end of the list")
    elif json_stream.peek_character():
        source_location, first_value = json_stream.read_value(_MAX_OBJECT_CHARACTERS)
        if not json_stream.peek_character() and (rows := _extract_table(first_value, is_field)):
            yield from ((f"{file_path} (row {row_number})", row) for row_number, row in enumerate(rows, 1))
        else:
            yield source_location, first_value
        while json_stream.peek_character():
            yield json_stream.read_value(MAX_ROW_CHARACTERS)


def _extract_table(json_value: Any, is_field: FieldPredicate) -> list[Any] | None:
    """Returns the rows of `{"data": [...]}`, or of `{column: {row index: cell}}` (pandas and MS MARCO v2.1)."""
    if not isinstance(json_value, dict):
        return None
    if all(isinstance(cells, dict) and all(map(str.isdigit, cells)) for cells in json_value.values()):
        row_indices = dict.fromkeys(row_index for cells in json_value.values() for row_index in cells)
        return [
            {column_name: cells.get(row_index) for column_name, cells in json_value.items()}
            for row_index in row_indices
        ]
    tables = [rows for rows in json_value.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    return tables[0] if len(tables) == 1 and not any(map(is_field, json_value)) else None


class _JsonStream:
    """An incremental JSON decoder that buffers only the unconsumed part of a file's chunks."""

    def __init__(self, file_path: Path) -> None:
        self._file_path = file_path
        self._line_number = 1
        self._chunks = text_files.read_chunks(file_path, _CHUNK_CHARACTERS)
        self._buffer = ""
        self._offset = 0

    @property
    def source_location(self) -> str:
        return f"{self._file_path}:{self._line_number}"

    def peek_character(self) -> str:
        """Skips whitespace and returns the next character, or "" at the end of the file."""
        while True:
            whitespace_match = _WHITESPACE_PATTERN.match(self._buffer, self._offset)
            self._advance_offset(whitespace_match.end() if whitespace_match else self._offset)
            if self._offset < len(self._buffer) or not self._extend_buffer():
                return self._buffer[self._offset : self._offset + 1]

    def consume_character(self, expected_character: str) -> bool:
        """Consumes the next character if it equals `expected_character`, and returns whether it matched."""
        is_match = self.peek_character() == expected_character
        if is_match:
            self._offset += 1
        return is_match

    def read_value(self, max_length: int) -> tuple[str, Any]:
        """Decodes the next value, of at most `max_length` characters, and returns its source location and the value."""
        self.peek_character()
        source_location = self.source_location
        while True:
            try:
                json_value, end_offset = _JSON_DECODER.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                end_offset = len(self._buffer)
                is_near_end = end_offset - error.pos <= _MAX_PARTIAL_TOKEN_LENGTH
                if is_near_end or error.msg.startswith("Unterminated"):
                    self._check_value_length(end_offset, max_length)
                    if self._extend_buffer():
                        continue
                self._advance_offset(error.pos)
                raise _make_decoding_error(self.source_location, error) from None
            except (ValueError, RecursionError) as error:
                raise _make_decoding_error(source_location, error) from None
            self._check_value_length(end_offset, max_length)
            _reject_unpaired_surrogates(self._buffer[self._offset : end_offset], json_value, source_location)
            self._advance_offset(end_offset)
            return source_location, json_value

    def _check_value_length(self, end_offset: int, max_length: int) -> None:
        if end_offset - self._offset > max_length:
            raise UserError(f"{self.source_location}: the value is longer than the limit of {max_length:,} characters")

    def _advance_offset(self, new_offset: int) -> None:
        self._line_number += self._buffer.count("\n", self._offset, new_offset)
        self._offset = new_offset

    def _extend_buffer(self) -> bool:
        """Appends chunks to the buffer, and returns False at the end of the file."""
        unconsumed_text = self._buffer[self._offset :]
        # The buffer grows by a factor of 4, so that repeated attempts to decode a long value take linear time.
        chunk_count = 1 + 3 * len(unconsumed_text) // _CHUNK_CHARACTERS
        chunks = list(itertools.islice(self._chunks, chunk_count))
        if chunks:
            self._buffer = "".join([unconsumed_text, *chunks])
            self._offset = 0
        return bool(chunks)


def _reject_unpaired_surrogates(json_text: str, json_value: Any, source_location: str) -> None:
    if not _SURROGATE_ESCAPE_PATTERN.search(json_text):
        return
    unescaped_text = json.dumps(json_value, ensure_ascii=False)
    invalid_index = text_files.find_invalid_character(unescaped_text)
    if invalid_index >= 0:
        raise UserError(
            f"{source_location}: the text contains the unpaired surrogate {unescaped_text[invalid_index]!a}; "
            "remove that character"
        )


def _build_object(key_value_pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns `dict(key_value_pairs)`, and raises `ValueError` for a duplicate key."""
    json_object = dict(key_value_pairs)
    if len(json_object) < len(key_value_pairs):
        previous_keys: set[str] = set()
        for object_key, _ in key_value_pairs:
            if object_key in previous_keys:
                raise ValueError(f"the key {object_key!r} appears twice")
            previous_keys.add(object_key)
    return json_object


_JSON_DECODER = json.JSONDecoder(object_pairs_hook=_build_object, parse_constant=lambda _: None)


def _make_decoding_error(source_location: str, error: Exception, hint: str = "") -> UserError:
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"{source_location}: not valid JSON: {error.msg.removesuffix(' at')}{hint}")
    if isinstance(error, RecursionError):
        return UserError(f"{source_location}: the JSON is nested too deeply")
    return UserError(f"{source_location}: {error}")
