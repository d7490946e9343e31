"""The column names that jaxsyn recognizes for each role. Within a role, the order is the priority."""

import functools
from collections.abc import Callable

FieldPredicate = Callable[[str], bool]  # returns whether a column name is recognized

# The canonical field names, which `--columns` maps to.
FIELD_NAMES = (
    *("prompt", "messages", "completion", "chosen", "rejected"),
    *("context", "query", "reference", "response", "article", "summary"),
)
IGNORE_FIELD = "ignore"  # `--columns=ignore=a+b` copies columns to the output without interpreting them

MESSAGE_COLUMNS = (
    "messages",
    "conversations",
    "conversation",
    "chat",
    "dialogue",
    "dialog",
    "input",
    "request",
    "body",
)
QUESTION_COLUMNS = ("query", "question", "instruction", "user_input", "input")
PASSAGE_LIST_COLUMNS = (
    *("retrieved_contexts", "retrieval_context", "contexts", "passages", "documents", "docs", "chunks"),
    "reference_contexts",
)
DOCUMENT_COLUMNS = (
    *("article", *PASSAGE_LIST_COLUMNS[:2], "context", "document", "passage", *PASSAGE_LIST_COLUMNS[2:]),
    *("text", "source_text", "evidence", "knowledge", "transcript", "dialogue", "conversation"),
)
RESPONSE_COLUMNS = ("response", "actual_output", "prediction", "generation")
COMPLETION_COLUMNS = ("completion", "completions", "output", "answer")
REFERENCE_COLUMNS = (
    *("reference", "expected_output", "ground_truth", "reference_answer"),
    *("target", "targets", "summary", "highlights"),
)
CHOSEN_COLUMNS = ("chosen", "preferred_output")
REJECTED_COLUMNS = ("rejected", "non_preferred_output")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
TOOL_COLUMNS = ("tools", "functions")
LABEL_COLUMNS = ("label", "labels", "kto_tag")

# Words in any other column's name that indicate a role, as in `customer_question` or `Body`.
QUESTION_WORDS = frozenset(("question", "questions", "query", "prompt", "instruction", "instructions", "ask"))
DOCUMENT_WORDS = frozenset(("context", "contexts", "document", "documents", "doc", "passage", "passages", "article"))
TEXT_WORDS = frozenset(("body", "content", "text"))  # used only in a row with no document column
# Words that exclude a column from all roles, as in `document_title` or `judge_error`.
METADATA_WORDS = frozenset(
    (
        *("id", "ids", "type", "title", "name", "url", "category", "date", "label", "original"),
        *("summary", "response", "answer", "reply", "output", "error", "ungrounded"),
    )
)

# Names that identify a table's header row.
HEADER_NAMES = (
    *FIELD_NAMES,
    *QUESTION_COLUMNS,
    *("conversations", "passage", "contexts", "retrieved_contexts", "retrieval_context", "document", "text"),
    *("actual_output", "output", "answer", "name", "firstname", "lastname"),
)


@functools.lru_cache(maxsize=4096)
def normalize_name(column_name: str) -> str:
    """Returns `column_name` without letter case, spaces, underscores and invisible characters."""
    return "".join(column_name.casefold().replace("_", " ").replace("\ufeff", " ").replace("\u200b", " ").split())
