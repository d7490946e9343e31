"""The row reader of release 0.1, so that a workdir written by that release resumes on the same examples.

That release trained only on the last assistant message and ignored all columns that this module does not read. Rows
are not validated, because the workdir's stored fingerprint verifies the parsed rows.
"""

import json
import os
import re

from jaxsyn.data import prompts
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.types import Conversation, EvidenceSpan, Message, Prompt
from jaxsyn.errors import UserError
from jaxsyn.records.record import Record

_ARTICLE_COLUMNS = ("article", "document", "text", "context")
_JSON_MESSAGES_PATTERN = re.compile(r'\[\s*\{\s*"(role|content)"\s*:')


class LegacyRowReader(RowReader):
    """A `RowReader` with the parsing rules of release 0.1."""

    def read_row(self, record: Record) -> Conversation:
        try:
            if self._purpose == "dpo":
                prompt, *completions = _read_pair(record)
            else:
                prompt = _read_prompt(record)
                completions = [_read_completion(record)] if self._purpose == "train" else []
        except (LookupError, TypeError, ValueError):
            raise UserError(
                f"{record.source_location}: the row differs from the data of the run in the workdir; use another "
                "--workdir"
            ) from None
        query = record.get_text("query") if record.has_value("query") else ""
        return Conversation.from_texts(prompt, *completions, query=query, source_location=record.source_location)

    def is_squad_record(self, record: Record) -> bool:
        is_flat_record = "context" in record and "question" in record and "query" not in record
        return "prompt" not in record and ("paragraphs" in record or is_flat_record)

    def log_layouts(self, source_name: object) -> None:
        """Logs nothing, because release 0.1 had no layout detection."""


def _read_messages(record: Record, field_name: str, default_role: str) -> list[Message]:
    """Returns the message list in `record[field_name]`, or its text as one message with `default_role`."""
    field_value = record[field_name]
    if isinstance(field_value, str) and _JSON_MESSAGES_PATTERN.match(field_value):
        field_value = json.loads(field_value)
    if not isinstance(field_value, list):
        return [Message(default_role, record.get_text(field_name))]
    messages = []
    for message_fields in field_value:
        role = message_fields["role"].strip().lower()
        content = message_fields["content"]
        message_text = (
            content if isinstance(content, str) else "".join(content_part["text"] for content_part in content)
        )
        messages.append(Message(role, message_text, is_masked=role == "assistant"))
    return messages


def _read_conversation(record: Record) -> list[Message]:
    field_name = next((column_name for column_name in ("messages", "prompt") if record.has_value(column_name)), None)
    return _read_messages(record, field_name, "user") if field_name else []


def _make_prompt(record: Record, messages: list[Message]) -> Prompt:
    """Returns a prompt whose evidence is the text of `record["context"]` in the last message."""
    context = record.get("context")
    evidence_spans = Prompt.from_text(messages[-1].content, context if isinstance(context, str) else "").evidence
    evidence = tuple(
        EvidenceSpan(len(messages) - 1, start_index, end_index) for _, start_index, end_index in evidence_spans
    )
    return Prompt(tuple(messages), evidence)


def _read_prompt(record: Record) -> Prompt:
    if messages := _read_conversation(record):
        return _make_prompt(record, messages[:-1] if messages[-1].role == "assistant" else messages)
    if not record.has_value("query"):
        return prompts.build_summary_prompt(record.get_text(record.find_column(*_ARTICLE_COLUMNS) or "article"))
    if context_column := record.find_column("context", "article", "document"):
        return prompts.build_passage_prompt(record.get_text(context_column), record.get_text("query"))
    return Prompt.from_text(record["query"])


def _read_completion(record: Record) -> str:
    if record.has_value("completion"):
        return _read_messages(record, "completion", "assistant")[-1].content
    if (messages := _read_conversation(record)) and messages[-1].role == "assistant":
        return messages[-1].content
    return record.get_text(record.find_column("reference", "summary", "highlights") or "completion")


def _read_pair(record: Record) -> tuple[Prompt, str, str]:
    """Returns the prompt, the chosen text and the rejected text."""
    *history_messages, chosen_message = _read_messages(record, "chosen", "assistant")
    chosen_text = chosen_message.content
    rejected_text = _read_messages(record, "rejected", "assistant")[-1].content
    if history_messages:
        prompt_value = record.get("prompt")
        is_message_list = isinstance(prompt_value, list) or _JSON_MESSAGES_PATTERN.match(str(prompt_value))
        prompt_messages = _read_messages(record, "prompt", "user") if is_message_list else []
        if history_messages[: len(prompt_messages)] != prompt_messages:
            history_messages = prompt_messages + history_messages
        return _make_prompt(record, history_messages), chosen_text, rejected_text
    if record.find_column("prompt", "messages", "query", *_ARTICLE_COLUMNS):
        return _read_prompt(record), chosen_text, rejected_text
    common_prefix = os.path.commonprefix([chosen_text, rejected_text])  # noqa: RUF071 (text, not paths)
    search_text = common_prefix.rstrip() if common_prefix in (chosen_text, rejected_text) else common_prefix
    split_index = max(search_text.rfind(" "), search_text.rfind("\n"))
    return Prompt.from_text(common_prefix[:split_index]), chosen_text[split_index:], rejected_text[split_index:]
