"""The parser stage that rejects a row if an unused column could hold its question or its document."""

from jaxsyn.data.rows import messages
from jaxsyn.data.rows.parser_state import ParserState
from jaxsyn.errors import UserError
from jaxsyn.records import column_names


def check_question_columns(parser_state: ParserState) -> None:
    """Rejects an unused request column whose text is not in the prompt, and sets `parser_state.query` from `query`."""
    columns = parser_state.columns
    message_texts = [message.content for message in parser_state.messages]
    message_keys = columns.find_unused_keys(column_names.MESSAGE_COLUMNS)
    chat_log_keys = [
        column_key for column_key in message_keys if messages.find_message_list(columns.record[column_key])
    ]
    question_keys = columns.find_unused_keys(("messages", "prompt", *column_names.QUESTION_COLUMNS))
    for column_key in dict.fromkeys([*chat_log_keys, *question_keys]):
        is_query = column_key == "query" and isinstance(columns.record[column_key], str)
        is_overridden = columns.is_mapped(parser_state.request_key) and not columns.is_mapped(column_key)
        if is_query and (parser_state.purpose == "score" or columns.is_redundant(column_key, message_texts)):
            parser_state.query = columns.read_text(column_key)
        elif not (columns.is_redundant(column_key, message_texts) or is_overridden):
            raise _make_unused_question_error(parser_state, column_key)


def check_unrecognized_columns(parser_state: ParserState, *, has_document_column: bool) -> None:
    """Rejects a column with an unrecognized name that could hold a document, or a question about an article."""
    columns = parser_state.columns
    if parser_state.layout.request_kind == "article" and not columns.is_mapped("article"):
        for column_key in columns.find_question_candidates():
            _check_column_is_redundant(parser_state, column_key, content_description="question", field_name="query")
    if parser_state.document_key and columns.is_mapped(parser_state.document_key):
        return
    keywords = column_names.DOCUMENT_WORDS
    if not has_document_column:
        keywords |= column_names.TEXT_WORDS
    includes_long_text = not (has_document_column or parser_state.is_chat_log)
    for column_key in columns.find_document_candidates(keywords, includes_long_text=includes_long_text):
        _check_column_is_redundant(
            parser_state,
            column_key,
            content_description="document",
            field_name="context",
            used_key=parser_state.document_key,
        )


def _make_unused_question_error(parser_state: ParserState, column_key: str) -> UserError:
    columns = parser_state.columns
    request_key = parser_state.request_key
    suggestion = f"pass it through with {columns.format_mapping_flag(column_names.IGNORE_FIELD, column_key)}"
    if parser_state.layout.request_kind != "messages" and isinstance(columns.record[request_key], str):
        field_name = "prompt" if parser_state.layout.request_kind == "prompt" else "query"
        suggestion = (
            f"use both with {columns.format_mapping_flag(field_name, request_key, column_key)}, or {suggestion}"
        )
    return UserError(f"{column_key!r} could be the question, but the prompt comes from {request_key!r}: {suggestion}")


def _check_column_is_redundant(
    parser_state: ParserState, column_key: str, *, content_description: str, field_name: str, used_key: str = ""
) -> None:
    """Raises UserError unless the conversation has the text of `column_key`. `used_key` supplies `field_name`."""
    columns = parser_state.columns
    turns = [*parser_state.messages, parser_state.final_turn] if parser_state.final_turn else parser_state.messages
    if columns.is_redundant(column_key, [turn.content for turn in turns]):
        return
    message_prefix = "" if used_key else f"no {field_name!r}, and "
    source_keys = [used_key, column_key] if used_key else [column_key]
    raise UserError(
        f"{message_prefix}{column_key!r}, which could be a {content_description}, would be unused. Use it with "
        f"{columns.format_mapping_flag(field_name, *source_keys)}, or pass it through with "
        f"{columns.format_mapping_flag(column_names.IGNORE_FIELD, column_key)}"
    )
