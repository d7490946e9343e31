"""Detection and parsing of the replies that are already in a row: a final assistant turn, or response columns."""

from jaxsyn.data.rows import answers, layouts, messages
from jaxsyn.data.rows.columns import RowColumns
from jaxsyn.data.rows.parser_state import ParserState
from jaxsyn.data.types import TOOL_CALL_ERROR, Message, Reply
from jaxsyn.errors import UserError
from jaxsyn.records import column_names
from jaxsyn.records.record import Record

# The response column that denotes a chat log's final assistant turn, or else one of `column_names.RESPONSE_COLUMNS`.
LOGGED_COLUMN = "logged"
_ERRORS_BY_FINISH_REASON = {
    "too_long": "the prompt was too long to generate a response",
    "error": "the request for a response failed",
    "content_filter": "a content filter blocked the response",
}


def find_response_columns(record: Record) -> list[str]:
    """Returns a response column for each distinct reply in `record`; `LOGGED_COLUMN` is the final assistant turn."""
    columns = RowColumns(record, "")
    columns_by_reply: dict[str, str] = {}
    try:
        layout, request_key = layouts.detect_layout(columns)
        if layout.request_kind == "messages" and (turn := columns.read_messages(request_key)[-1]).role == "assistant":
            columns_by_reply[turn.content.strip()] = LOGGED_COLUMN
    except UserError:
        return []  # the parser reports the error with the row's source location
    # In the output of `generate`, which has a `finish` column, an empty `response` is a reply too.
    generated_keys = columns.find_keys(("response",)) if "finish" in record else []
    for column_key in (*columns.find_unused_keys(column_names.RESPONSE_COLUMNS), *generated_keys):
        columns_by_reply.setdefault(str(record[column_key]).strip(), column_key)
    return list(columns_by_reply.values())


def reserve_response_columns(columns: RowColumns, response_columns: tuple[str, ...]) -> None:
    """Marks `response_columns` as used, so that none is read as a document or a reference. A chat log is exempt."""
    for column_key in filter(None, map(columns.record.find_column, response_columns)):
        if column_key not in columns.find_keys(column_names.MESSAGE_COLUMNS):
            columns.used_keys.add(column_key)


def read_logged_reply(parser_state: ParserState, response_column: str) -> Reply:
    """Returns the reply in `response_column`. A null or absent reply has the finish reason "error"."""
    columns = parser_state.columns
    column_key = columns.record.find_column(response_column)
    is_final_turn = response_column == LOGGED_COLUMN and parser_state.final_turn  # even if a column has that name
    if is_final_turn or column_key in (None, parser_state.request_key):
        if final_turn := parser_state.final_turn:
            parser_state.final_turn = None  # otherwise it would also be the reference answer
            return make_reply(final_turn, columns.record)
        response_keys = columns.find_keys(column_names.RESPONSE_COLUMNS)
        unused_keys = [response_key for response_key in response_keys if response_key not in columns.used_keys]
        column_key = max(unused_keys, key=columns.record.has_value, default=None)
    if column_key is None or columns.record[column_key] is None:
        return Reply("", "error", 0, error="the row has no response")
    return make_reply(answers.read_answer_column(parser_state, column_key)[-1], columns.record, column_key)


def make_reply(turn: Message, record: Record, column_key: str = "") -> Reply:
    """Returns the assistant turn `turn` of `record` as a reply. `column_key` is "" for a chat log's final turn."""
    finish_reason = messages.find_finish_reason(record.get(column_key))
    # A finish column describes the column `response` if the row has one, as in the output of `generate`.
    if column_key == "response" or not record.has_value("response"):
        finish_reason = record.get("finish") or record.get("finish_reason") or finish_reason
    error_message = TOOL_CALL_ERROR if turn.tool_calls_json else _ERRORS_BY_FINISH_REASON.get(str(finish_reason))
    if error_message and not turn.content.strip():
        return Reply("", "error", 0, error=error_message)
    return Reply(turn.content, finish_reason if finish_reason in ("stop", "length") else "unknown", 0)
