"""The parser stage that reads a row's document column and locates or inserts its passages in the prompt."""

from jaxsyn.data import evidence, prompts
from jaxsyn.data.rows import cells, messages
from jaxsyn.data.rows.columns import RowColumns
from jaxsyn.data.rows.parser_state import ParserState
from jaxsyn.data.types import PASSAGE_SEPARATOR, EvidenceSpan, Message, Prompt
from jaxsyn.errors import UserError
from jaxsyn.records import column_names


def find_document_keys(parser_state: ParserState, request_text: str) -> list[str]:
    """Returns the unused document columns, except columns with an identifier or a copy of `request_text`."""
    columns = parser_state.columns
    document_keys = columns.find_unused_keys(column_names.DOCUMENT_COLUMNS)
    if parser_state.layout.request_kind in ("question", "article"):
        return [column_key for column_key in document_keys if not columns.is_identifier(column_key)] or document_keys[
            :1
        ]
    # Fine-tuning datasets often store the formatted prompt and answer in `text`.
    copy_keys = [
        column_key
        for column_key in columns.find_unused_keys(("text",))
        if request_text.strip() in str(columns.record[column_key])
    ]
    return [
        column_key
        for column_key in document_keys
        if column_key not in copy_keys and (column_key == "context" or not columns.is_identifier(column_key))
    ]


def read_passages(parser_state: ParserState) -> bool:
    """Adds the passage spans to `parser_state`, and inserts each passage that is not in `parser_state.messages`.

    Returns:
        Whether the row has a document column, including a column with an empty list (an empty retrieval result).
    """
    request_kind = parser_state.layout.request_kind
    document_keys = find_document_keys(parser_state, Prompt(tuple(parser_state.messages)).text)
    # If another column holds the request, `input` is Alpaca's document.
    is_alpaca_input = not document_keys and request_kind in ("instruction", "prompt")
    if is_alpaca_input:
        document_keys = parser_state.columns.find_unused_keys(("input",))
    if not document_keys:
        return _check_empty_document_columns(parser_state)

    parser_state.document_key = document_keys[0]
    passages = _read_passage_column(parser_state.columns, parser_state.document_key)
    _check_single_document_column(parser_state, document_keys, passages)
    if request_kind == "article" and not passages:
        raise UserError(f"{parser_state.document_key!r} is empty")

    can_contain_passages = request_kind in ("messages", "prompt", "pair")
    missing_passages = []
    for passage in passages:
        if can_contain_passages and (passage_spans := evidence.find_passage(parser_state.messages, passage)):
            parser_state.evidence_spans += passage_spans
        else:
            missing_passages.append(passage)
    if missing_passages:
        _insert_context(parser_state, PASSAGE_SEPARATOR.join(missing_passages), is_alpaca_input=is_alpaca_input)
    return True


def _read_passage_column(columns: RowColumns, column_key: str) -> list[str]:
    source_column = column_names.normalize_name(columns.record.column_mapping.get(column_key, column_key))
    is_list_column = source_column in map(column_names.normalize_name, column_names.PASSAGE_LIST_COLUMNS)
    return cells.parse_passages(
        columns.read_value(column_key), column_key, columns.unused_parts, is_list_column=is_list_column
    )


def _check_empty_document_columns(parser_state: ParserState) -> bool:
    """Rejects a question whose document column is blank, and returns whether a document column is an empty list."""
    columns = parser_state.columns
    document_keys = columns.find_keys(column_names.DOCUMENT_COLUMNS)
    empty_keys = [
        column_key
        for column_key in document_keys
        if column_key not in columns.used_keys and not columns.record.has_value(column_key)
    ]
    blank_keys = [column_key for column_key in empty_keys if columns.record[column_key] != []]
    if blank_keys and parser_state.layout.request_kind == "question":
        raise UserError(f"{blank_keys[0]!r} is empty")
    return len(blank_keys) < len(empty_keys)


def _check_single_document_column(parser_state: ParserState, document_keys: list[str], passages: list[str]) -> None:
    """Raises UserError if a column in `document_keys[1:]` has text that is in neither `passages` nor the prompt."""
    columns = parser_state.columns
    if columns.is_mapped(document_keys[0]):
        return
    used_texts = [*passages, *(message.content for message in parser_state.messages if message.role != "assistant")]
    for other_key in document_keys[1:]:
        if columns.record[other_key] != columns.record[document_keys[0]] and not columns.is_redundant(
            other_key, used_texts
        ):
            raise UserError(
                f"both {document_keys[0]!r} and {other_key!r} could be the document, and {other_key!r} would be "
                f"unused. Choose with {columns.format_mapping_flag('context', document_keys[0])}, or use both with "
                f"{columns.format_mapping_flag('context', *document_keys)}"
            )


def _insert_context(parser_state: ParserState, context: str, *, is_alpaca_input: bool) -> None:
    """Inserts `context` into the last user message, and updates the evidence spans."""
    request_index = Prompt(tuple(parser_state.messages)).request_index
    request_text = parser_state.messages[request_index].content
    if parser_state.layout.request_kind == "article":
        # A response that is scored against only a `context` column is not necessarily a summary.
        is_context_only = parser_state.purpose == "score" and parser_state.document_key == "context"
        prompt = Prompt.from_text(context, context) if is_context_only else prompts.build_summary_prompt(context)
    elif is_alpaca_input:
        prompt_text = f"{request_text}\n\n{context}"
        prompt = Prompt(
            (Message("user", prompt_text),), (EvidenceSpan(0, len(prompt_text) - len(context), len(prompt_text)),)
        )
    else:
        prompt = prompts.build_passage_prompt(context, request_text)
    request_offset = 0 if is_alpaca_input else len(prompt.text) - len(request_text)
    parser_state.evidence_spans = [
        span._replace(start=span.start + request_offset, end=span.end + request_offset)
        if span.message_index == request_index
        else span
        for span in parser_state.evidence_spans
    ]
    if not any(span.message_index == request_index for span in parser_state.evidence_spans):
        parser_state.query = parser_state.query or request_text
    parser_state.evidence_spans.append(prompt.evidence[0]._replace(message_index=request_index))
    history = parser_state.messages[:request_index]
    if not is_alpaca_input:
        # The answers in `history` precede `context`, so as targets they would be answers without evidence.
        history = messages.mask_assistant_turns(history)
    parser_state.messages[: request_index + 1] = [*history, prompt.messages[0]]
