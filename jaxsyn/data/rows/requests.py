"""The parser stage that reads a row's request, history, system message and tool definitions."""

from jaxsyn.data.rows import cells, messages, passages
from jaxsyn.data.rows.parser_state import ParserState
from jaxsyn.data.types import Message
from jaxsyn.errors import UserError
from jaxsyn.records import column_names

_ANSWER_COLUMNS = (*column_names.COMPLETION_COLUMNS, *column_names.CHOSEN_COLUMNS, "response")


def read_request(parser_state: ParserState) -> None:
    """Reads the request column into `parser_state.messages`. Later stages build article and pair prompts."""
    columns = parser_state.columns
    request_kind = parser_state.layout.request_kind
    if request_kind == "article" or (request_kind == "pair" and parser_state.purpose == "dpo"):
        return
    if request_kind == "pair":
        raise UserError(
            "the row is a preference pair, which jaxsyn.dpo reads; to use the chosen conversation here, pass "
            + columns.format_mapping_flag("messages", parser_state.request_key)
        )
    if request_kind == "messages" or (
        request_kind == "prompt" and _is_chat_prompt(columns.record[parser_state.request_key])
    ):
        _read_chat_request(parser_state)
        return
    request_text = columns.read_text(parser_state.request_key)
    if request_kind == "instruction" and passages.find_document_keys(parser_state, request_text):
        # If the row has a document column, Alpaca's `input` is the question that the instruction refers to.
        input_texts = [columns.read_text(column_key) for column_key in columns.find_unused_keys(("input",))]
        request_text = "\n".join([request_text, *input_texts])
    parser_state.messages = [Message("user", request_text)]
    parser_state.query = "" if request_kind == "prompt" else request_text


def prepend_history_and_system_message(parser_state: ParserState) -> None:
    """Inserts the history and system columns at the start of `parser_state.messages`."""
    columns = parser_state.columns
    history: list[Message] = []
    for column_key in columns.find_unused_keys(("history", "chat_history")):
        history += messages.parse_history(columns.read_value(column_key), column_key, columns.unused_parts)
    if parser_state.layout.request_kind == "article":
        parser_state.messages = [Message("user", "")]  # `passages.read_passages` replaces this placeholder
    elif parser_state.layout.request_kind == "prompt":
        history = messages.mask_assistant_turns(history)
    history_index = int(_has_system_message(parser_state))
    parser_state.messages[history_index:history_index] = history
    for column_key in columns.find_unused_keys(column_names.SYSTEM_COLUMNS):
        if (
            column_key.lower() == "system"
            and columns.is_identifier(column_key)
            and not str(columns.record[column_key]).endswith(".")
        ):
            continue  # the column holds the name of the system that generated the response
        system_text = columns.read_text(column_key)
        if not _has_system_message(parser_state):
            parser_state.messages.insert(0, Message("system", system_text))
        elif system_text not in parser_state.messages[0].content:
            parser_state.messages[0] = Message("system", f"{system_text}\n\n{parser_state.messages[0].content}")
    parser_state.is_chat_log |= len(parser_state.messages) > 1


def read_tool_definitions(parser_state: ParserState) -> str:
    """Returns a chat log's tool definitions as JSON, from a tool column or an OpenAI request object, or ""."""
    if not parser_state.is_chat_log:
        return ""
    columns = parser_state.columns
    if tool_keys := columns.find_unused_keys(column_names.TOOL_COLUMNS):
        return cells.parse_tool_definitions(columns.read_value(tool_keys[0]), tool_keys[0])
    request_cell = cells.decode_cell(columns.record[parser_state.request_key])
    if isinstance(request_cell, dict) and request_cell.get("tools"):
        return cells.parse_tool_definitions(request_cell["tools"], parser_state.request_key)
    return ""


def _is_chat_prompt(prompt_cell: object) -> bool:
    """Returns whether `prompt_cell` is a message list, or a transcript that ends with an empty assistant turn."""
    if messages.is_transcript(prompt_cell) and str(prompt_cell).rstrip().endswith("Assistant:"):
        return True
    return isinstance(prompt_cell, list) or bool(messages.find_message_list(prompt_cell))


def _read_chat_request(parser_state: ParserState) -> None:
    columns = parser_state.columns
    parser_state.messages = columns.read_messages(parser_state.request_key)
    parser_state.is_chat_log = True
    is_answer_required = parser_state.purpose in ("train", "score") and not columns.find_unused_keys(_ANSWER_COLUMNS)
    if parser_state.layout.request_kind == "prompt" and not is_answer_required:
        # As in TRL, a prompt contains no targets, and its last assistant turn is a prefill.
        parser_state.messages = messages.mask_assistant_turns(parser_state.messages)
        if parser_state.messages[-1].role == "assistant" and not parser_state.messages[-1].tool_calls_json:
            last_turn = parser_state.messages.pop()
            parser_state.prefill = last_turn.content
            if last_turn.reasoning:
                columns.unused_parts.add("reasoning_content")
    elif parser_state.messages[-1].role == "assistant":
        parser_state.final_turn = parser_state.messages.pop()


def _has_system_message(parser_state: ParserState) -> bool:
    return bool(parser_state.messages) and parser_state.messages[0].role == "system"
