"""A randomized test that the row parser never drops text without logging it."""

import json
import random
import re

import pytest

from jaxsyn.data.rows.layouts import LAYOUTS
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.errors import UserError
from jaxsyn.records.record import Record
from tests.helpers.chat_formats import (
    TOOL_CALL,
    TOOL_DEFINITIONS,
    load_chat_format,
    make_assistant_message,
    make_system_message,
    make_tool_message,
    make_user_message,
)


def generate_row(rng):
    """Returns a row with a random set of columns, and a mapping from each unique marker word to its column."""
    column_by_marker = {}

    def make_text(column):
        marker = f"word{len(column_by_marker):03d}"
        column_by_marker[marker] = column
        return f"{marker} is here."

    def make_messages(column, is_sharegpt=False):
        turns = [make_system_message(make_text(column))] if rng.random() < 0.4 else []
        for _ in range(rng.randint(1, 3)):
            turns.append(make_user_message([{"type": "text", "text": make_text(column)}, make_text(column)]))
            if rng.random() < 0.3:
                function_call = {"name": "search", "arguments": json.dumps({"query": make_text("tool_calls")})}
                turns += [
                    make_assistant_message(None, tool_calls=[TOOL_CALL | {"function": function_call}]),
                    make_tool_message(make_text(column)),
                ]
            extra_fields = {"reasoning_content": make_text("reasoning_content")} if rng.random() < 0.2 else {}
            extra_fields |= {"citation": make_text(f"{column}[].citation")} if rng.random() < 0.1 else {}
            turns.append(make_assistant_message(make_text(column), **extra_fields))
        if rng.random() < 0.3:
            return [*turns, make_user_message(make_text(column))]
        if is_sharegpt:
            return [{"from": turn.pop("role"), "value": turn.pop("content")} | turn for turn in turns]
        return turns

    def make_transcript(column):
        return f"\n\nHuman: {make_text(column)}\n\nAssistant: {make_text(column)}"

    value_factories = {
        "messages": make_messages,
        "conversations": lambda column: make_messages(column, is_sharegpt=True),
        "chat": make_messages,
        "prompt": rng.choice([make_text, make_messages]),
        "user_input": rng.choice([make_text, make_messages]),
        "text": rng.choice([make_text, make_transcript]),
        "history": lambda column: [[make_text(column), make_text(column)]],
        "tools": lambda column: [
            {"type": "function", "function": TOOL_DEFINITIONS[0]["function"] | {"description": make_text(column)}}
        ],
        "retrieved_contexts": lambda column: [make_text(column), make_text(column)],
        "retrieval_context": lambda column: [{"text": make_text(column), "note": make_text(f"{column}[].note")}],
    }
    request_columns = [
        "messages",
        "conversations",
        "chat",
        "prompt",
        "instruction",
        "user_input",
        "input",
        "question",
        "text",
    ]
    document_columns = ["context", "passage", "retrieved_contexts", "retrieval_context", "input", "Body"]
    other_columns = [
        "system",
        "history",
        "tools",
        "comment",
        "query",
        "completion",
        "response",
        "reference",
        "actual_output",
    ]
    columns = rng.sample(request_columns, rng.choice([0, 1, 1, 1, 1, 2]))
    columns += rng.sample(document_columns, rng.choice([0, 0, 1, 1, 2])) + rng.sample(other_columns, 2)
    row = {column: value_factories.get(column, make_text)(column) for column in dict.fromkeys(columns)}
    if rng.random() < 0.3:
        shared_prefix = make_text("chosen")
        row |= {column: f"{shared_prefix} {make_text(column)}" for column in ("chosen", "rejected")}
    return row, column_by_marker


def get_last_turn(cell_value):
    """Returns the last turn of a message list or a transcript, or "" for other text."""
    if isinstance(cell_value, list):
        return cell_value[-1]
    return cell_value.rpartition("Assistant:")[2] if "Assistant:" in cell_value else ""


def render_conversation(chat_format, conversation):
    """Returns the concatenated text of the token sequences that `conversation` is encoded as."""
    prompt = conversation.prompt
    completions = conversation.completions
    if not completions:
        return chat_format.tokenizer.decode_tokens(chat_format.encode_prompt(prompt))
    if len(completions) == 1:
        examples = [example for _, example in chat_format.encode_targets(prompt, *completions)]
    else:
        examples = [chat_format.encode_completion(prompt, completion) for completion in completions]
    return "".join(
        chat_format.tokenizer.decode_tokens([*example.prompt_ids, *example.completion_ids]) for example in examples
    )


@pytest.mark.parametrize("template_name", ["smollm2", "qwen3", "vicuna"])
def test_accepted_row_text_is_rendered_or_logged_as_unused(template_name, caplog):
    rng = random.Random(template_name)
    chat_format = load_chat_format(template_name)
    layout_names = set()
    caplog.set_level("INFO")
    for _ in range(700):
        row, column_by_marker = generate_row(rng)
        purpose = rng.choice(["generate", "train", "dpo"])
        chat_format._logged_unused_parts.clear()
        caplog.clear()
        try:
            [conversation] = RowReader(purpose).read_rows([Record(row)], "rows")
            rendered_text = render_conversation(chat_format, conversation)
        except UserError:
            continue
        layout_names.add(re.search(r"layout (.*) \(1 rows", caplog.text)[1])
        unused_report = " ".join(re.findall(r"(?:unused|does not render it): (.*)", caplog.text))
        unused_labels = set(re.findall(r"[\w\[\].]*\w", unused_report))
        is_last_turn_unused = bool(re.search("final assistant turn|after the last", unused_report))
        last_turn_markers = re.findall(r"word\d+", str([get_last_turn(cell_value) for cell_value in row.values()]))
        for marker, column in column_by_marker.items():
            source_column = next(column_name for column_name, cell_value in row.items() if marker in str(cell_value))
            is_logged = bool({column, source_column} & unused_labels)
            is_logged |= is_last_turn_unused and marker in last_turn_markers
            assert marker in rendered_text or is_logged, (purpose, marker, row, caplog.text)
    assert layout_names == {layout.name for layout in LAYOUTS}
