"""The reader that converts records to conversations and logs their layouts and column usage."""

import collections
import dataclasses
import logging
from collections.abc import Iterable

from jaxsyn.data.rows import parser
from jaxsyn.data.rows.columns import RowColumns
from jaxsyn.data.rows.parser_state import Purpose
from jaxsyn.data.types import Conversation, Example, Prompt
from jaxsyn.errors import UserError
from jaxsyn.records.record import Record

logger = logging.getLogger(__name__)

# Part of the fingerprint of resumable outputs. Increment READER_VERSION when a row parses to a different conversation.
READER_VERSION = 3

_MAX_LOGGED_COLUMNS = 20
_SQUAD_COLUMNS = {"id", "title", "context", "question", "answers"}


class RowReader:
    """A converter from records to conversations, which counts layouts and column usage for `log_layouts`.

    Args:
        purpose: The operation that consumes the rows. It determines which columns are required.
        mapping_flag: The column-mapping flag to suggest in error messages.
        response_columns: The columns that `read_example` reads as logged replies.
    """

    def __init__(
        self, purpose: Purpose, mapping_flag: str = "--columns", *, response_columns: tuple[str, ...] = ()
    ) -> None:
        self._response_columns = response_columns
        self._purpose = purpose
        self._mapping_flag = mapping_flag
        self._layout_counts: collections.Counter[str] = collections.Counter()
        # Dictionaries serve as ordered sets.
        self._used_columns: dict[str, None] = {}
        self._unused_columns: dict[str, None] = {}

    def read_row(self, record: Record) -> Conversation:
        """Converts `record` to a conversation.

        Raises:
            UserError: If `record` is malformed or ambiguous. The message starts with `record.source_location`.
        """
        return self._parse_record(record).conversation

    def read_example(self, record: Record) -> Example:
        """Converts `record` to an evaluation example with its logged replies. Raises the errors of `read_row`."""
        parsed_row = self._parse_record(record)
        return dataclasses.replace(parsed_row.conversation.to_example(), logged_replies=parsed_row.logged_replies)

    def read_rows(self, records: Iterable[Record], source_name: object) -> list[Conversation]:
        """Converts all `records` and logs their layouts with the prefix `source_name`."""
        conversations = [self.read_row(record) for record in records]
        self.log_layouts(source_name)
        return conversations

    def is_squad_record(self, record: Record) -> bool:
        """Returns whether `record` has SQuAD's published layout or its flat Hugging Face Hub layout."""
        return "paragraphs" in record or {"context", "question", "answers"} <= set(record) <= _SQUAD_COLUMNS

    def log_layouts(self, source_name: object) -> None:
        """Logs the layouts and the used and unused columns of all rows read, with the prefix `source_name`."""
        layout_summary = ", ".join(
            f"{layout_name} ({row_count:,} rows)" for layout_name, row_count in self._layout_counts.items()
        )
        usage_summary = f"Columns used: {_format_column_names(list(self._used_columns))}."
        if self._unused_columns:
            usage_summary += f" Passed through, unused: {_format_column_names(list(self._unused_columns))}."
        logger.info("%s: layout %s. %s", source_name, layout_summary, usage_summary)

    def _parse_record(self, record: Record) -> parser.ParsedRow:
        columns = RowColumns(record, self._mapping_flag)
        try:
            parsed_row = parser.parse_row(columns, self._purpose, self._response_columns)
        except UserError as error:
            raise UserError(f"{record.source_location}: {error}") from None
        self._layout_counts[parsed_row.layout.name] += 1
        self._record_column_usage(columns)
        return parsed_row

    def _record_column_usage(self, columns: RowColumns) -> None:
        record = columns.record
        for column_key in record:
            if column_key in columns.used_keys:
                column_label = (
                    f"{record.column_mapping[column_key]} (as {column_key})"
                    if columns.is_mapped(column_key)
                    else column_key
                )
                self._used_columns[column_label] = None
            elif record.has_value(column_key) and record.mapped_columns.get(column_key) not in columns.used_keys:
                self._unused_columns[column_key] = None
        self._unused_columns |= dict.fromkeys(sorted(columns.unused_parts))


def read_prompt(record: Record) -> Prompt:
    """Returns the generation prompt of `record`."""
    return RowReader("generate").read_row(record).prompt


def _format_column_names(column_names: list[str]) -> str:
    joined_names = ", ".join(column_names[:_MAX_LOGGED_COLUMNS])
    omitted_count = len(column_names) - _MAX_LOGGED_COLUMNS
    return f"{joined_names} and {omitted_count} more" if omitted_count > 0 else joined_names
