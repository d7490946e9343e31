"""The parser stage that reads a row's training target, response, reference answer or preference pair."""

import os

from jaxsyn.data.rows import cells, messages
from jaxsyn.data.rows.columns import RowColumns
from jaxsyn.data.rows.parser_state import ParserState
from jaxsyn.data.types import Message
from jaxsyn.errors import UserError
from jaxsyn.records import column_names

FINAL_TURN_LABEL = "the final assistant turn"
_TARGET_COLUMNS = (*column_names.COMPLETION_COLUMNS, *column_names.REFERENCE_COLUMNS, *column_names.RESPONSE_COLUMNS)


def read_training_target(parser_state: ParserState) -> tuple[Message, ...]:
    """Returns the last answer turn, if any, and appends the preceding answer turns to `parser_state.messages`."""
    turns = _select_answer(parser_state, _TARGET_COLUMNS, "completion")
    if not turns:
        _check_prompt_contains_target(parser_state)
    elif not (turns[-1].content.strip() or turns[-1].tool_calls_json or turns[-1].is_masked):
        raise UserError("the last assistant turn is empty, so there is no answer to train on")
    if _has_negative_label(parser_state.columns):
        parser_state.messages = messages.mask_assistant_turns(parser_state.messages)
        turns = messages.mask_assistant_turns(turns)
    parser_state.messages += turns[:-1]
    return tuple(turns[-1:])


def read_response(parser_state: ParserState) -> Message:
    """Returns the response to score, which may be empty."""
    columns = parser_state.columns
    column_keys = columns.find_unused_keys(column_names.RESPONSE_COLUMNS)
    # An empty `response` is valid, unless the column exists only for other rows of a table with mixed layouts.
    has_response_column = "response" in columns.find_keys(("response",))
    is_empty_response_valid = has_response_column and ("finish" in columns.record or not parser_state.final_turn)
    if "response" in column_keys or (is_empty_response_valid and not column_keys):
        return read_answer_column(parser_state, "response")[-1]
    candidate_names = column_names.RESPONSE_COLUMNS if column_keys else column_names.COMPLETION_COLUMNS
    if turns := _select_answer(parser_state, candidate_names, "response"):
        parser_state.messages += turns[:-1]
        return turns[-1]
    if empty_keys := columns.find_keys((*column_names.RESPONSE_COLUMNS, *column_names.COMPLETION_COLUMNS)):
        return read_answer_column(parser_state, empty_keys[0])[-1]
    raise columns.make_missing_column_error("'response' to score", "response")


def read_reference_answer(parser_state: ParserState) -> str | None:
    """Returns the reference answer, or None if the row has no reference answer."""
    if "reference" in parser_state.columns.find_unused_keys(("reference",)):
        turns = read_answer_column(parser_state, "reference")
        if parser_state.final_turn:
            parser_state.columns.unused_parts.add(FINAL_TURN_LABEL)
    else:
        turns = _select_answer(
            parser_state, (*column_names.REFERENCE_COLUMNS, *column_names.COMPLETION_COLUMNS), "reference"
        )
    return (turns[-1].content or None) if turns else None


def read_preference_pair(parser_state: ParserState) -> tuple[Message, ...]:
    """Returns the chosen and the rejected answer, and adds their common prefix to `parser_state.messages`."""
    chosen_key = _find_required_key(parser_state.columns, column_names.CHOSEN_COLUMNS)
    rejected_key = _find_required_key(parser_state.columns, column_names.REJECTED_COLUMNS)
    *shared_turns, chosen_turn = read_answer_column(parser_state, chosen_key, is_pair=True)
    *rejected_history, rejected_turn = read_answer_column(parser_state, rejected_key, is_pair=True)
    if messages.mask_assistant_turns(shared_turns) != messages.mask_assistant_turns(rejected_history):
        raise UserError(f"{chosen_key!r} and {rejected_key!r} must be the same up to their last message")
    if parser_state.final_turn and parser_state.final_turn.content not in (chosen_turn.content, rejected_turn.content):
        parser_state.columns.unused_parts.add(FINAL_TURN_LABEL)
    if shared_turns:
        # If both columns contain complete conversations, a text prompt usually duplicates one of their turns.
        shared_texts = [turn.content for turn in shared_turns]
        is_duplicate = not parser_state.is_chat_log and all(
            message.content in shared_texts for message in parser_state.messages
        )
        parser_state.messages = shared_turns if is_duplicate else [*parser_state.messages, *shared_turns]
        parser_state.is_chat_log = True
    elif parser_state.layout.request_kind == "pair":
        return _split_implicit_prompt(parser_state, chosen_turn.content, rejected_turn.content)
    return chosen_turn, rejected_turn


def _check_prompt_contains_target(parser_state: ParserState) -> None:
    """Raises UserError unless a row without an answer column is a chat log with an assistant turn."""
    columns = parser_state.columns
    if chosen_keys := columns.find_unused_keys(column_names.CHOSEN_COLUMNS):
        raise UserError(
            "the row is a preference pair, which jaxsyn.dpo reads; to train on the chosen answer, pass "
            + columns.format_mapping_flag("completion", chosen_keys[0])
        )
    if empty_keys := columns.find_keys(_TARGET_COLUMNS):
        raise UserError(f"{empty_keys[0]!r} is empty, so there is no answer to train on")
    has_assistant_turn = any(message.role == "assistant" for message in parser_state.messages)
    if not has_assistant_turn or parser_state.layout.request_kind != "messages":
        raise columns.make_missing_column_error("answer to train on ('completion' or an assistant turn)", "completion")


def _has_negative_label(columns: RowColumns) -> bool:
    """Returns whether TRL's unpaired `label` or stepwise `labels` mark the answer as undesirable."""
    is_trl_layout = bool(columns.find_keys(("completion", "completions")))
    negative_labels = {"false", "0", "0.0"} if is_trl_layout else {"false"}
    positive_labels = {"true", "1", "1.0"} if is_trl_layout else {"true"}
    for column_key in columns.find_unused_keys(column_names.LABEL_COLUMNS):
        label_text = str(columns.record[column_key]).lower()
        labels = {label.strip() for label in label_text.strip("[] ").split(",")}
        if labels <= negative_labels | positive_labels:
            columns.used_keys.add(column_key)
            return bool(labels & negative_labels)
    return False


def _select_answer(parser_state: ParserState, candidate_names: tuple[str, ...], field_name: str) -> list[Message]:
    """Returns the turns of the only answer in the columns `candidate_names` and `parser_state.final_turn`, or [].

    Raises:
        UserError: If there are several different answers and no column is mapped to `field_name`.
    """
    columns = parser_state.columns
    final_turn = parser_state.final_turn
    parser_state.final_turn = None
    column_keys = columns.find_unused_keys(candidate_names)
    if not column_keys:
        return [final_turn] if final_turn else []
    turns = read_answer_column(parser_state, column_keys[0])
    is_mapped = columns.is_mapped(column_keys[0])
    if final_turn and final_turn.content.strip() != turns[-1].content.strip():
        if not is_mapped and field_name != "reference":
            raise UserError(
                f"both {FINAL_TURN_LABEL} and {column_keys[0]!r} could be the {field_name}. Keep the turn with "
                f"{columns.format_mapping_flag(column_names.IGNORE_FIELD, *column_keys)}, or replace it with "
                f"{columns.format_mapping_flag(field_name, column_keys[0])}"
            )
        columns.unused_parts.add(FINAL_TURN_LABEL)
    if is_mapped:
        return turns
    for other_key in column_keys[1:]:
        if not columns.is_redundant(other_key, [turns[-1].content]):
            mapping_flags = " or ".join(
                columns.format_mapping_flag(field_name, column_key) for column_key in (column_keys[0], other_key)
            )
            raise UserError(
                f"both {column_keys[0]!r} and {other_key!r} could be the {field_name}. Choose with {mapping_flags}"
            )
    return turns


def _find_required_key(columns: RowColumns, candidate_names: tuple[str, ...]) -> str:
    if column_keys := columns.find_keys(candidate_names):
        return column_keys[0]
    raise columns.make_missing_column_error(repr(candidate_names[0]), candidate_names[0])


def _split_implicit_prompt(parser_state: ParserState, chosen_text: str, rejected_text: str) -> tuple[Message, ...]:
    """Stores the common prefix of `chosen_text` and `rejected_text` as the prompt, and returns their suffixes."""
    common_prefix = os.path.commonprefix([chosen_text, rejected_text])  # noqa: RUF071 (text, not paths)
    if common_prefix in (chosen_text, rejected_text):
        common_prefix = common_prefix.rstrip()
    # Split at the last whitespace, so that no word is split and neither answer is empty.
    split_index = max(common_prefix.rfind(" "), common_prefix.rfind("\n"), 0)
    if not common_prefix[:split_index].strip():
        column_description = "'prompt' (and 'chosen' and 'rejected' have no common prefix)"
        raise parser_state.columns.make_missing_column_error(column_description, "prompt")
    parser_state.messages = [Message("user", common_prefix[:split_index])]
    return Message("assistant", chosen_text[split_index:]), Message("assistant", rejected_text[split_index:])


def read_answer_column(parser_state: ParserState, column_key: str, *, is_pair: bool = False) -> list[Message]:
    """Returns the turns that the column `column_key` appends to the prompt. The last turn is an assistant turn."""
    cell_value = parser_state.columns.record[column_key]
    if not (messages.find_message_list(cell_value) or (is_pair and messages.is_transcript(cell_value))):
        return [Message("assistant", _read_answer_text(parser_state, column_key))]
    turns = parser_state.columns.read_messages(column_key)
    if parser_state.prefill and len(turns) > 1:  # more turns follow, so `prefill` was a complete turn
        parser_state.messages.append(Message("assistant", parser_state.prefill, is_masked=True))
        parser_state.prefill = ""
    prompt_length = len(parser_state.messages)
    if messages.mask_assistant_turns(turns[:prompt_length]) == messages.mask_assistant_turns(parser_state.messages):
        turns = turns[prompt_length:]
    if not turns or turns[-1].role != "assistant":
        actual_ending = f"the role {turns[-1].role!r}" if turns else "the prompt"
        raise UserError(f"{column_key!r} must end with an assistant message, but ends with {actual_ending}")
    return turns


def _read_answer_text(parser_state: ParserState, column_key: str) -> str:
    columns = parser_state.columns
    cell_value = columns.read_value(column_key)
    # TRL's stepwise layout and some question-answering datasets store a list of strings.
    list_elements = cells.decode_cell(cell_value) if column_key.lower() in ("completions", "targets") else cell_value
    if isinstance(list_elements, list) and all(isinstance(element, str) for element in list_elements):
        return "\n".join(list_elements)
    answer_text = columns.read_text(column_key)
    return answer_text.strip() if messages.is_transcript(columns.record[parser_state.request_key]) else answer_text
