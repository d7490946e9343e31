"""The mutable state that the stages of the row parser share."""

import dataclasses
from typing import Literal

from jaxsyn.data.rows.columns import RowColumns
from jaxsyn.data.rows.layouts import Layout
from jaxsyn.data.types import EvidenceSpan, Message

Purpose = Literal["generate", "evaluate", "score", "train", "dpo", "summarize"]


@dataclasses.dataclass
class ParserState:
    """A partially parsed row.

    Attributes:
        columns: The row's columns and their usage.
        purpose: The operation that consumes the row.
        layout: The detected layout.
        request_key: The column from which the prompt is built.
        messages: The prompt's messages.
        is_chat_log: Whether the row is a chat log, whose evidence is inferred if no column specifies it.
        final_turn: A chat log's trailing assistant message, until a later stage consumes it as an answer.
        prefill: The start of the assistant's turn, which the model continues.
        query: The question without the documents.
        document_key: The column that holds the passages, or "".
        evidence_spans: The locations in `messages` of the passages of `document_key`.
    """

    columns: RowColumns
    purpose: Purpose
    layout: Layout
    request_key: str
    messages: list[Message] = dataclasses.field(default_factory=list)
    is_chat_log: bool = False
    final_turn: Message | None = None
    prefill: str = ""
    query: str = ""
    document_key: str = ""
    evidence_spans: list[EvidenceSpan] = dataclasses.field(default_factory=list)
