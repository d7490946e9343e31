"""Access to a row's columns by role, with tracking of the columns that were read."""

import functools
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from jaxsyn.data.rows import cells, messages
from jaxsyn.data.types import Message
from jaxsyn.errors import UserError
from jaxsyn.records import column_names
from jaxsyn.records.record import Record, truncate_repr

_IDENTIFIER_PATTERN = re.compile(r"[!-~]{1,200}")  # an ID, a URL or a model name
_NAME_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MIN_DOCUMENT_CHARACTERS = 200  # for a column whose name does not indicate a document
_RECOGNIZED_COLUMNS = (
    *column_names.FIELD_NAMES,
    *column_names.QUESTION_COLUMNS,
    *column_names.DOCUMENT_COLUMNS,
    *column_names.SYSTEM_COLUMNS,
    *column_names.TOOL_COLUMNS,
    *column_names.RESPONSE_COLUMNS,
    *column_names.COMPLETION_COLUMNS,
    *column_names.REFERENCE_COLUMNS,
    *column_names.CHOSEN_COLUMNS,
    *column_names.REJECTED_COLUMNS,
    *("answers", "metadata", "choices"),
)


class RowColumns:
    """A row's columns. A key is a column name as spelled in `record`; the `read_*` methods mark it as used.

    Attributes:
        record: The row.
        mapping_flag: The column-mapping flag to suggest in error messages.
        used_keys: The columns that were read.
        unused_parts: Labels of the values that are inside used columns but were not read.
    """

    def __init__(self, record: Record, mapping_flag: str) -> None:
        self.record = record
        self.mapping_flag = mapping_flag
        self.used_keys: set[str] = set()
        self.unused_parts: set[str] = set()
        self._column_keys = tuple(column_key for column_key in record if column_key not in record.mapped_columns)

    def find_keys(self, candidate_names: tuple[str, ...]) -> list[str]:
        """Returns the keys that match `candidate_names`, in that order but with mapped fields first."""
        column_keys = _match_keys(self._column_keys, candidate_names)
        return sorted(column_keys, key=lambda column_key: not self.is_mapped(column_key))

    def find_unused_keys(self, candidate_names: tuple[str, ...]) -> list[str]:
        """Returns the results of `find_keys` that have a non-empty value and have not been read."""
        column_keys = self.find_keys(candidate_names)
        return [
            column_key
            for column_key in column_keys
            if column_key not in self.used_keys and self.record.has_value(column_key)
        ]

    def find_question_candidates(self) -> Iterator[str]:
        """Yields the unrecognized columns whose name or final question mark indicates a question."""
        for column_key, name_words, column_text in self._find_unrecognized_columns():
            if name_words & column_names.QUESTION_WORDS or (
                column_text.endswith(("?", "？")) and "\n" not in column_text
            ):
                yield column_key

    def find_document_candidates(self, keywords: frozenset[str], *, includes_long_text: bool) -> Iterator[str]:
        """Yields unrecognized columns with a word of `keywords` in the name, or long text if `includes_long_text`."""
        for column_key, name_words, column_text in self._find_unrecognized_columns():
            if name_words & keywords or (includes_long_text and len(column_text) >= _MIN_DOCUMENT_CHARACTERS):
                yield column_key

    def is_mapped(self, column_key: str) -> bool:
        """Returns whether `column_key` is a field that the column mapping set."""
        return column_key in self.record.column_mapping

    def is_identifier(self, column_key: str) -> bool:
        """Returns whether the column is unmapped and contains an integer or an ASCII string without spaces."""
        cell_value = self.record[column_key]
        is_single_word = (
            isinstance(cell_value, str)
            and bool(_IDENTIFIER_PATTERN.fullmatch(cell_value))
            and cell_value[0] not in "[{"
        )
        return (is_single_word or isinstance(cell_value, int)) and not self.is_mapped(column_key)

    def is_redundant(self, column_key: str, containing_texts: Sequence[str]) -> bool:
        """Returns whether `containing_texts` contain all of the column's text, except for a final assistant turn."""
        cell_value = self.record[column_key]
        if message_objects := messages.find_message_list(cell_value):
            turns = messages.parse_messages(message_objects, column_key, set())
            if len(turns) > 1 and turns[-1].role == "assistant":
                turns.pop()
            cell_texts = [turn.content for turn in turns]
        elif isinstance(cell_value, str):
            # `evaluate` writes queries with "…" as the placeholder for their documents.
            cell_texts = cell_value.split("…")
        else:
            cell_texts = cell_value if isinstance(cell_value, list) else [cell_value]
        return all(
            isinstance(cell_text, str)
            and any(cell_text.strip() in containing_text for containing_text in containing_texts)
            for cell_text in cell_texts
        )

    def read_value(self, column_key: str) -> Any:
        """Returns the value of `column_key`."""
        self.used_keys.add(column_key)
        return self.record[column_key]

    def read_text(self, column_key: str) -> str:
        """Returns the value of `column_key`, or raises UserError if the value is not a string."""
        cell_value = self.read_value(column_key)
        if not isinstance(cell_value, str):
            raise UserError(f"{column_key!r} must be text, but is {truncate_repr(cell_value)}")
        return cell_value

    def read_messages(self, column_key: str) -> list[Message]:
        """Parses the column as a transcript, a message list, or an OpenAI request or completion object."""
        cell_value = self.read_value(column_key)
        if messages.is_transcript(cell_value):
            return messages.parse_transcript(cell_value)
        decoded_value = cells.decode_cell(cell_value)
        message_objects = messages.find_message_list(cell_value) or decoded_value
        if not isinstance(message_objects, list) or not message_objects:
            raise UserError(f"{column_key!r} must be a list of role and content, not {truncate_repr(cell_value)}")
        if isinstance(decoded_value, dict) and decoded_value.keys() & {"messages", "choices"}:
            unused_fields = decoded_value.keys() - {"messages", "tools", "choices"}
            self.unused_parts.update(f"{column_key}.{field_name}" for field_name in unused_fields)
        return messages.parse_messages(message_objects, column_key, self.unused_parts)

    def format_mapping_flag(self, field_name: str, *column_keys: str) -> str:
        """Returns the command-line flag that adds `field_name` -> `column_keys` to the current column mapping."""
        column_mapping = dict(self.record.column_mapping)
        source_columns = [column_mapping.get(column_key, column_key) for column_key in column_keys]
        if field_name == column_names.IGNORE_FIELD and field_name in column_mapping:
            source_columns.insert(0, column_mapping[field_name])
        column_mapping[field_name] = "+".join(source_columns)
        flag_value = ",".join(
            f"{mapped_field}={source_column}" for mapped_field, source_column in column_mapping.items()
        )
        return f"{self.mapping_flag}={shlex.quote(flag_value)}"

    def make_missing_column_error(self, column_description: str, field_name: str) -> UserError:
        """Returns the error for a row without `column_description`, which a mapping of `field_name` would supply."""
        return UserError(
            f"no {column_description} among the columns {truncate_repr(list(self.record), 300)}; rename the column, or "
            f"map it with {self.format_mapping_flag(field_name, 'YOUR_COLUMN')}"
        )

    def _find_unrecognized_columns(self) -> Iterator[tuple[str, set[str], str]]:
        """Yields `(column_key, name_words, column_text)` for each unused text column with an unrecognized name."""
        for column_key in self._column_keys:
            if column_key in self.used_keys or _is_private_key(column_key) or _is_recognized_key(column_key):
                continue
            cell_value = self.record[column_key]
            list_elements = cell_value if isinstance(cell_value, list) else [cell_value]
            column_text = " ".join(
                str(element) for element in list_elements if isinstance(element, str | dict) and element
            ).strip()
            name_words = {word.lower() for word in _NAME_WORD_PATTERN.findall(column_key)}
            if (
                column_text
                and not name_words & column_names.METADATA_WORDS
                and not _IDENTIFIER_PATTERN.fullmatch(column_text)
            ):
                yield column_key, name_words, column_text


@functools.lru_cache(maxsize=4096)
def _match_keys(column_keys: tuple[str, ...], candidate_names: tuple[str, ...]) -> tuple[str, ...]:
    public_keys = [column_key for column_key in column_keys if not _is_private_key(column_key)]
    normalized_names = dict.fromkeys(map(column_names.normalize_name, candidate_names))
    return tuple(
        column_key
        for normalized_name in normalized_names
        for column_key in public_keys
        if column_names.normalize_name(column_key) == normalized_name
    )


def _is_private_key(column_key: str) -> bool:
    return column_key.startswith("_") or column_key.endswith("_")


@functools.lru_cache(maxsize=4096)
def _is_recognized_key(column_key: str) -> bool:
    return bool(_match_keys((column_key,), _RECOGNIZED_COLUMNS))
