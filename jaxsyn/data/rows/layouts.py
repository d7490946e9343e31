"""The supported row layouts and their detection."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from jaxsyn.data.rows import messages
from jaxsyn.data.rows.columns import RowColumns
from jaxsyn.errors import UserError
from jaxsyn.records import column_names
from jaxsyn.records.record import truncate_repr


@dataclasses.dataclass(frozen=True)
class Layout:
    """A row schema.

    Attributes:
        name: The label in the layout log message.
        request_kind: The content type of the request column.
        request_columns: The accepted names of the column from which the prompt is built.
        required_columns: If not empty, the row must also have one of these columns.
        excluded_columns: The row must not have any of these columns.
        is_valid_request: A predicate on the value of the request column.
    """

    name: str
    request_kind: Literal["messages", "prompt", "instruction", "question", "pair", "article"]
    request_columns: tuple[str, ...]
    required_columns: tuple[str, ...] = ()
    excluded_columns: tuple[str, ...] = ()
    is_valid_request: Callable[[Any], Any] = lambda _: True


_TEXT_REQUEST_COLUMNS = ("prompt", *column_names.QUESTION_COLUMNS)
# In priority order.
LAYOUTS = (
    Layout("OpenAI chat", "messages", ("messages",)),
    Layout("ShareGPT", "messages", ("conversations",)),
    Layout(
        "message list",
        "messages",
        column_names.MESSAGE_COLUMNS,
        excluded_columns=("prompt", "summary"),
        is_valid_request=messages.find_message_list,
    ),
    Layout("prompt", "prompt", ("prompt",)),
    Layout("ragas conversation", "messages", ("user_input",), is_valid_request=messages.find_message_list),
    Layout("Alpaca", "instruction", ("instruction",)),
    Layout("ragas", "question", ("user_input",)),
    Layout(
        "deepeval", "question", ("input",), required_columns=("actual_output", "expected_output", "retrieval_context")
    ),
    Layout(
        "question and document",
        "question",
        column_names.QUESTION_COLUMNS,
        required_columns=column_names.DOCUMENT_COLUMNS,
    ),
    Layout("question", "question", column_names.QUESTION_COLUMNS),
    Layout(
        "Human/Assistant transcript",
        "messages",
        ("text", "conversation", "transcript", "chat"),
        excluded_columns=("summary", "highlights"),
        is_valid_request=messages.is_transcript,
    ),
    Layout(
        "pair with implicit prompt", "pair", column_names.CHOSEN_COLUMNS, excluded_columns=column_names.DOCUMENT_COLUMNS
    ),
    Layout("article", "article", column_names.DOCUMENT_COLUMNS),
)


def detect_layout(columns: RowColumns) -> tuple[Layout, str]:
    """Returns the first matching layout and the key of its request column. A mapped request column has priority.

    Raises:
        UserError: If no layout matches.
    """
    record = columns.record
    mapped_keys = [
        column_key
        for column_key in ("messages", *_TEXT_REQUEST_COLUMNS)
        if columns.is_mapped(column_key) and record.has_value(column_key)
    ]
    for layout in LAYOUTS:
        column_keys = columns.find_unused_keys(layout.request_columns)
        if mapped_keys:
            column_keys = [column_key for column_key in column_keys if column_key in mapped_keys]
        if not column_keys or columns.find_unused_keys(layout.excluded_columns):
            continue
        if layout.required_columns and not columns.find_keys(layout.required_columns):
            continue
        for column_key in column_keys:
            if layout.is_valid_request(record[column_key]):
                return layout, column_key
    request_columns = ("messages", "conversations", *_TEXT_REQUEST_COLUMNS, *column_names.DOCUMENT_COLUMNS)
    if empty_keys := columns.find_keys(request_columns):
        raise UserError(f"{empty_keys[0]!r} is empty")
    raise UserError(
        f"no 'context', 'query', 'prompt' or 'messages' among the columns {truncate_repr(list(record), 300)}; "
        f"rename the columns, or map them as in {columns.mapping_flag}=context=YOUR_DOCUMENT,query=YOUR_QUESTION"
    )
