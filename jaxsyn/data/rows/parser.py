"""The row parser, which runs the parsing stages in order. Its errors omit the row's source location."""

from typing import NamedTuple

from jaxsyn.data import evidence
from jaxsyn.data.rows import answers, layouts, logged_replies, passages, requests, validation
from jaxsyn.data.rows.columns import RowColumns
from jaxsyn.data.rows.parser_state import ParserState, Purpose
from jaxsyn.data.types import Conversation, Message, Prompt, Reply
from jaxsyn.errors import UserError
from jaxsyn.records import column_names


class ParsedRow(NamedTuple):
    """A row's conversation and layout, and a (response column, reply) pair for each requested response column."""

    conversation: Conversation
    layout: layouts.Layout
    logged_replies: tuple[tuple[str, Reply], ...]


def parse_row(columns: RowColumns, purpose: Purpose, response_columns: tuple[str, ...] = ()) -> ParsedRow:
    """Parses `columns`, and records their usage. `response_columns` replace the detected response of "score".

    Raises:
        UserError: If a column that `purpose` requires is missing or malformed, or if a column that could contain a
            question, a document or an answer would be unused.
    """
    logged_replies.reserve_response_columns(columns, response_columns)
    layout, request_key = layouts.detect_layout(columns)
    if purpose == "summarize" and layout.request_kind != "article":
        raise UserError(
            f"{request_key!r} could be a question, which summarization does not use. Pass it through with "
            f"{columns.format_mapping_flag(column_names.IGNORE_FIELD, request_key)} "
            "(or use it in evaluate with --task=custom)"
        )
    parser_state = ParserState(columns, purpose, layout, request_key)
    requests.read_request(parser_state)
    # A pair can contain the prompt, so it is read before the history and the passages are added.
    completions = answers.read_preference_pair(parser_state) if purpose == "dpo" else ()
    requests.prepend_history_and_system_message(parser_state)
    if not any(message.role == "user" for message in parser_state.messages):
        raise UserError(f"{request_key!r} has no user message before the answer")
    has_document_column = passages.read_passages(parser_state)
    validation.check_question_columns(parser_state)
    validation.check_unrecognized_columns(parser_state, has_document_column=has_document_column)

    replies = tuple(
        (column_name, logged_replies.read_logged_reply(parser_state, column_name)) for column_name in response_columns
    )
    reference_answer = None
    if purpose == "train":
        completions = answers.read_training_target(parser_state)
    elif purpose == "score" and not response_columns:
        completions = (answers.read_response(parser_state),)
    if purpose in ("score", "evaluate", "summarize"):
        reference_answer = answers.read_reference_answer(parser_state)
    elif purpose == "generate" and parser_state.final_turn:
        columns.unused_parts.add(answers.FINAL_TURN_LABEL)

    prompt = _build_prompt(parser_state, has_document_column=has_document_column)
    if purpose == "train":
        prompt, completions = _truncate_at_last_target(prompt, completions, columns.unused_parts)
    group_keys = columns.find_unused_keys(("source_group",))
    source_group = str(columns.read_value(group_keys[0])) if group_keys else ""
    source_location = columns.record.source_location
    conversation = Conversation(
        prompt, completions, reference_answer, parser_state.query, source_group, source_location
    )
    return ParsedRow(conversation, layout, replies)


def _build_prompt(parser_state: ParserState, *, has_document_column: bool) -> Prompt:
    is_evidence_inferred = parser_state.is_chat_log and not parser_state.evidence_spans
    if is_evidence_inferred:
        evidence_spans = evidence.infer_evidence(parser_state.messages)
    else:
        evidence_spans = evidence.merge_evidence(parser_state.messages, parser_state.evidence_spans)
    tools_json = requests.read_tool_definitions(parser_state)
    is_prompt_the_context = parser_state.purpose == "score" and parser_state.layout.request_kind in (
        "prompt",
        "instruction",
    )
    is_evidence_optional = parser_state.is_chat_log or has_document_column or is_prompt_the_context
    if parser_state.purpose in ("score", "evaluate") and not (evidence_spans or is_evidence_optional):
        raise parser_state.columns.make_missing_column_error("'context' to judge the response against", "context")
    return Prompt(tuple(parser_state.messages), evidence_spans, tools_json, parser_state.prefill, is_evidence_inferred)


def _truncate_at_last_target(
    prompt: Prompt, completions: tuple[Message, ...], unused_parts: set[str]
) -> tuple[Prompt, tuple[Message, ...]]:
    """Returns the prompt and completion of the last unmasked assistant turn; no completion if all turns are masked."""
    if completions and not completions[0].is_masked:
        return prompt, completions
    first_user_index = next(
        message_index for message_index, message in enumerate(prompt.messages) if message.role == "user"
    )
    for message_index in range(len(prompt.messages) - 1, first_user_index, -1):
        message = prompt.messages[message_index]
        if message.role == "assistant" and not message.is_masked and (message.content or message.tool_calls_json):
            unused_parts.add("messages after the last target")
            return prompt.get_prefix(message_index), (message,)
    unused_parts.add("rows whose answers are all masked")
    return prompt, ()
