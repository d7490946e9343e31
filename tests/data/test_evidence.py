"""Tests of evidence detection in conversations."""

import pytest

from jaxsyn.data.evidence import has_document, split_context_and_query
from jaxsyn.data.rows.reader import read_prompt
from jaxsyn.records.record import Record
from tests.helpers.chat_formats import (
    TOOL_CALL,
    load_chat_format,
    make_assistant_message,
    make_system_message,
    make_tool_message,
    make_user_message,
)

DOCUMENT = "The hall seats 90 people."
QUESTION = "How many does it seat?"


@pytest.mark.parametrize(
    "messages",
    [
        [make_system_message(f"Answer from this.\n\n{DOCUMENT}"), make_user_message(QUESTION)],
        [make_user_message(DOCUMENT), make_assistant_message("Noted."), make_user_message(QUESTION)],
        [make_user_message(f"{DOCUMENT} {QUESTION}")],
        [make_system_message("Be brief."), make_user_message(f"Context:\n{DOCUMENT}\n\nQuestion: {QUESTION}\nAnswer:")],
        [make_user_message(f"{QUESTION}\n\n{DOCUMENT}\nIt opened in May.")],
        [make_user_message(QUESTION), make_assistant_message("", tool_calls=[TOOL_CALL]), make_tool_message(DOCUMENT)],
        [
            make_user_message(QUESTION),
            make_assistant_message("", tool_calls=[TOOL_CALL]),
            make_tool_message([{"text": DOCUMENT, "id": 3}]),
        ],
        [
            make_user_message("Hi?"),
            make_assistant_message("Hello."),
            {"role": "developer", "content": DOCUMENT},
            make_user_message(QUESTION),
        ],
    ],
)
def test_infer_evidence_finds_document_in_any_non_assistant_role(messages):
    prompt = read_prompt(Record({"messages": messages}))
    unconditional_text = load_chat_format().render_prompt(prompt.remove_context())
    assert DOCUMENT in load_chat_format().render_prompt(prompt)
    assert DOCUMENT in split_context_and_query(prompt)[0]
    assert "90" not in unconditional_text and QUESTION in unconditional_text


@pytest.mark.parametrize(
    "message_text", [f"Summarize this:\n{DOCUMENT}\nIt is new.", f"{DOCUMENT}\nIt opened in May.\n\nSummarize this."]
)
def test_infer_evidence_excludes_instruction(message_text):
    unconditional_text = read_prompt(Record({"messages": [make_user_message(message_text)]})).remove_context().text
    assert "Summarize this" in unconditional_text and "90" not in unconditional_text


PASSAGE = f"{DOCUMENT} " * 8
DIALOGUE = [make_user_message("Hi there, I have something to ask."), make_assistant_message("Hello!")]
TOOL_EXCHANGE = [make_assistant_message("", tool_calls=[TOOL_CALL]), make_tool_message(DOCUMENT)]


@pytest.mark.parametrize(
    ("row", "expected_result"),
    [
        ({"prompt": QUESTION}, False),
        ({"messages": [make_system_message("You are helpful."), make_user_message(QUESTION)]}, False),
        ({"messages": [make_user_message("I am planning a trip. What should I see in Paris?")]}, False),
        ({"messages": [make_system_message("You are helpful."), *DIALOGUE * 10, make_user_message(QUESTION)]}, False),
        ({"messages": [make_system_message(PASSAGE), make_user_message(QUESTION)]}, True),
        ({"messages": [make_user_message(PASSAGE), *DIALOGUE[1:], make_user_message(QUESTION)]}, True),
        ({"messages": [make_user_message(QUESTION), *TOOL_EXCHANGE]}, True),
        ({"messages": [make_system_message(DOCUMENT), make_user_message(QUESTION)], "context": DOCUMENT}, True),
        ({"query": QUESTION, "context": DOCUMENT}, True),
    ],
)
def test_has_document_is_false_for_instructions_and_dialogue(row, expected_result):
    assert has_document(read_prompt(Record(row))) == expected_result


@pytest.mark.parametrize("passage_role", ["system", "tool"])
def test_infer_evidence_excludes_short_user_text_if_passages_are_retrieved(passage_role):
    passages = "The ferry leaves Pier 4. " * 30
    user_document = "The pier opened in 1998. " * 10
    request_text = "I heard it leaves at noon. Is that so?"
    turns = [
        ("user", "hi, can you help me"),
        ("assistant", "Yes."),
        ("user", f"{user_document}Is it old?"),
        ("assistant", "No."),
        ("user", request_text),
    ]
    turns.insert(0 if passage_role == "system" else len(turns), (passage_role, passages))
    prompt = read_prompt(
        Record({"messages": [{"role": turn_role, "content": turn_text} for turn_role, turn_text in turns]})
    )
    assert set(map(prompt.get_span_text, prompt.evidence)) == {passages, user_document.strip()}
    assert prompt.remove_context().text == request_text


def test_evidence_excludes_assistant_turns():
    row = {
        "messages": [make_user_message(QUESTION), make_assistant_message("It seats 300."), make_user_message("Sure?")],
        "context": "It seats 300.",
    }
    prompt = read_prompt(Record(row))
    assert [span.message_index for span in prompt.evidence] == [2]
    assert "300" not in "".join(split_context_and_query(read_prompt(Record({"messages": row["messages"]}))))
