"""Tests of the conversion of rows to conversations."""

import re
import shlex

import pytest

from jaxsyn.data.prompts import build_passage_prompt, build_summary_prompt
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.errors import UserError
from jaxsyn.records.column_mapping import parse_columns
from jaxsyn.records.reader import read_records
from jaxsyn.records.record import Record
from jaxsyn.records.writers import write_records
from tests.helpers.chat_formats import TOOL_CALL, make_assistant_message, make_tool_message, make_user_message

DOCUMENT = "The hall seats 90 people."
QUESTION = "How many does it seat?"
ANSWER = "It seats 90."
PASSAGE_TEXT = build_passage_prompt(DOCUMENT, QUESTION).text


def read_row(purpose, row):
    return RowReader(purpose).read_row(Record(row))


def read_file(purpose, file_path, column_mapping=None):
    return RowReader(purpose).read_rows(read_records(file_path, columns=column_mapping), file_path)


def get_turns(conversation):
    """Returns (role, text) pairs, with the role "masked" for an assistant turn that is not a target."""
    messages = (*conversation.prompt.messages, *conversation.completions)
    return [("masked" if message.is_masked else message.role, message.content) for message in messages]


QUESTION_TURN = ("user", QUESTION)
ANSWER_TURN = ("assistant", ANSWER)
SHAREGPT_MESSAGES = [
    {"from": "system", "value": DOCUMENT},
    {"from": "human", "value": QUESTION},
    {"from": "gpt", "value": ANSWER},
]
CONTENT_PARTS = [{"type": "text", "text": "Seats: 90"}, {"type": "text", "text": "2 rows"}]
# Each case is (row, expected turns, expected context).
TRAINING_CASES = [
    ({"prompt": QUESTION, "completion": ANSWER}, [QUESTION_TURN, ANSWER_TURN], ""),
    (
        {"prompt": [make_user_message(QUESTION)], "completion": [make_assistant_message(ANSWER)]},
        [QUESTION_TURN, ANSWER_TURN],
        "",
    ),
    ({"prompt": QUESTION, "context": DOCUMENT, "completion": ANSWER}, [("user", PASSAGE_TEXT), ANSWER_TURN], DOCUMENT),
    (
        {"prompt": PASSAGE_TEXT, "context": DOCUMENT, "completion": ANSWER},
        [("user", PASSAGE_TEXT), ANSWER_TURN],
        DOCUMENT,
    ),
    ({"Passage": DOCUMENT, "Question": QUESTION, "Answer": ANSWER}, [("user", PASSAGE_TEXT), ANSWER_TURN], DOCUMENT),
    (
        {"instruction": QUESTION, "context": DOCUMENT, "response": ANSWER},
        [("user", PASSAGE_TEXT), ANSWER_TURN],
        DOCUMENT,
    ),
    (
        {"instruction": QUESTION, "input": DOCUMENT, "output": ANSWER, "system": "Be brief.", "history": [["a", "b"]]},
        [
            ("system", "Be brief."),
            ("user", "a"),
            ("assistant", "b"),
            ("user", f"{QUESTION}\n\n{DOCUMENT}"),
            ANSWER_TURN,
        ],
        DOCUMENT,
    ),
    (
        {"user_input": QUESTION, "retrieved_contexts": [DOCUMENT, "It is new."], "reference": ANSWER},
        [("user", build_passage_prompt(f"{DOCUMENT}\n\nIt is new.", QUESTION).text), ANSWER_TURN],
        f"{DOCUMENT}\n\nIt is new.",
    ),
    (
        {"input": QUESTION, "retrieval_context": [{"text": DOCUMENT, "score": 1}], "expected_output": ANSWER},
        [("user", PASSAGE_TEXT), ANSWER_TURN],
        DOCUMENT,
    ),
    (  # as in the published Alpaca dataset
        {"instruction": QUESTION, "input": "", "output": ANSWER, "text": f"### Instruction:\n{QUESTION}\n{ANSWER}"},
        [QUESTION_TURN, ANSWER_TURN],
        "",
    ),
    ({"conversations": SHAREGPT_MESSAGES}, [("system", DOCUMENT), QUESTION_TURN, ANSWER_TURN], DOCUMENT),
    (
        {"messages": [make_user_message(CONTENT_PARTS), make_assistant_message(ANSWER)]},
        [("user", "Seats: 90\n2 rows"), ANSWER_TURN],
        "Seats: 90",
    ),
    (
        {
            "messages": [
                make_user_message(QUESTION),
                make_assistant_message(None, tool_calls=[TOOL_CALL]),
                make_tool_message(DOCUMENT),
                make_assistant_message(ANSWER),
            ]
        },
        [QUESTION_TURN, ("assistant", ""), ("tool", DOCUMENT), ANSWER_TURN],
        DOCUMENT,
    ),
    (
        {
            "messages": [
                make_user_message(QUESTION),
                make_assistant_message(ANSWER),
                make_user_message("Sure?"),
                make_assistant_message("No.", weight=0),
            ]
        },
        [QUESTION_TURN, ANSWER_TURN],
        "",
    ),
    (
        {
            "prompt": [make_user_message(DOCUMENT), make_assistant_message("Noted."), make_user_message(QUESTION)],
            "completion": ANSWER,
        },
        [("user", DOCUMENT), ("masked", "Noted."), QUESTION_TURN, ANSWER_TURN],
        DOCUMENT,
    ),
    (  # the first answer precedes the passages, so it is masked
        {
            "messages": [
                make_user_message("Hi?"),
                make_assistant_message("Hello."),
                make_user_message(QUESTION),
                make_assistant_message(ANSWER),
            ],
            "contexts": [DOCUMENT],
        },
        [("user", "Hi?"), ("masked", "Hello."), ("user", PASSAGE_TEXT), ANSWER_TURN],
        DOCUMENT,
    ),
    ({"text": f"\n\nHuman: {QUESTION}\n\nAssistant: {ANSWER}"}, [QUESTION_TURN, ANSWER_TURN], ""),
    ({"text": f"### Human: {QUESTION}### Assistant: {ANSWER}"}, [QUESTION_TURN, ANSWER_TURN], ""),
    ({"Document": DOCUMENT, "summary": ANSWER}, [("user", build_summary_prompt(DOCUMENT).text), ANSWER_TURN], DOCUMENT),
    ({"prompt": QUESTION, "completion": ANSWER, "label": False}, [QUESTION_TURN], ""),
    ({"prompt": QUESTION, "completions": ["a", "b"], "labels": [True, False]}, [QUESTION_TURN], ""),
    (
        {"prompt": QUESTION, "completions": ["a", "b"], "labels": [True, True]},
        [QUESTION_TURN, ("assistant", "a\nb")],
        "",
    ),
]


@pytest.mark.parametrize("file_extension", ["jsonl", "csv", "parquet"])
def test_read_rows_parses_turns_and_evidence_of_every_layout(tmp_path, file_extension):
    for case_index, (row, expected_turns, expected_context) in enumerate(TRAINING_CASES):
        write_records(file_path := tmp_path / f"{case_index}.{file_extension}", [row])
        [conversation] = read_file("train", file_path)
        assert (get_turns(conversation), conversation.prompt.context) == (expected_turns, expected_context), row


def test_read_rows_accepts_mixed_layouts(tmp_path):
    write_records(file_path := tmp_path / "mixed.csv", [row for row, _, _ in TRAINING_CASES if "Question" not in row])
    expected_turns = [turns for row, turns, _ in TRAINING_CASES if "Question" not in row]
    assert list(map(get_turns, read_file("train", file_path))) == expected_turns


def test_read_row_decodes_python_list_literals():
    row = {"user_input": QUESTION, "retrieved_contexts": str([DOCUMENT, "It's new."])}
    assert read_row("generate", row).prompt.context == f"{DOCUMENT}\n\nIt's new."
    assert get_turns(
        read_row("train", {"messages": str([make_user_message(QUESTION), make_assistant_message(ANSWER)])})
    ) == [QUESTION_TURN, ANSWER_TURN]


def test_read_row_parses_every_preference_pair_layout():
    history = [make_user_message("ask"), make_assistant_message("hm"), make_user_message("again")]
    conversation_pair = {
        "chosen": [*history, make_assistant_message("At 5.")],
        "rejected": [*history, make_assistant_message("At 7.")],
    }
    transcript = "\n\nHuman: ask\n\nAssistant: hm\n\nHuman: again\n\nAssistant:"
    single_turn_texts = ["ask"]
    multi_turn_texts = ["ask", "hm", "again"]
    for row, expected_texts in [
        ({"prompt": "ask", "chosen": "At 5.", "rejected": "At 7."}, single_turn_texts),
        (
            {
                "prompt": [make_user_message("ask")],
                "chosen": [make_assistant_message("At 5.")],
                "rejected": [make_assistant_message("At 7.")],
            },
            single_turn_texts,
        ),
        ({"system": "Be brief.", "question": "ask", "chosen": "At 5.", "rejected": "At 7."}, ["Be brief.", "ask"]),
        (conversation_pair, multi_turn_texts),
        (conversation_pair | {"prompt": "ask"}, multi_turn_texts),
        (conversation_pair | {"prompt": "ask", "messages": conversation_pair["chosen"]}, multi_turn_texts),
        (
            {column_name: turns[1:] for column_name, turns in conversation_pair.items()}
            | {"prompt": [make_user_message("ask")]},
            multi_turn_texts,
        ),
        ({"chosen": f"{transcript} At 5.", "rejected": f"{transcript} At 7."}, multi_turn_texts),
        ({"prompt": transcript, "chosen": " At 5.", "rejected": " At 7."}, multi_turn_texts),
        (
            {
                "input": {"messages": history},
                "preferred_output": [make_assistant_message("At 5.")],
                "non_preferred_output": [make_assistant_message("At 7.")],
            },
            multi_turn_texts,
        ),
        ({"article": "news", "chosen": "At 5.", "rejected": "At 7."}, [build_summary_prompt("news").text]),
    ]:
        assert [turn_text for _, turn_text in get_turns(read_row("dpo", row))] == [*expected_texts, "At 5.", "At 7."], (
            row
        )


@pytest.mark.parametrize(
    ("chosen_text", "rejected_text", "expected_prompt"),
    [("The sky is blue.", "The sky is black.", "The sky is"), ("It is red", "It is red hot", "It is")],
)
def test_read_row_splits_implicit_prompt_at_word_boundary(chosen_text, rejected_text, expected_prompt):
    pair = read_row("dpo", {"chosen": chosen_text, "rejected": rejected_text})
    assert pair.prompt.text == expected_prompt
    assert [expected_prompt + completion.content for completion in pair.completions] == [chosen_text, rejected_text]


@pytest.mark.parametrize(
    ("purpose", "row", "unused_column"),
    [
        ("generate", {"query": QUESTION, "Body": DOCUMENT}, "Body"),
        ("generate", {"query": QUESTION, "my notes": DOCUMENT * 10}, "my notes"),
        ("generate", {"context": DOCUMENT, "Customer asked": QUESTION}, "Customer asked"),
        ("generate", {"query": QUESTION, "context": DOCUMENT, "passage": "It is new."}, "passage"),
        ("generate", {"query": QUESTION, "context": DOCUMENT, "extra_context": "It is new."}, "extra_context"),
        ("generate", {"instruction": "Be brief.", "question": QUESTION, "context": DOCUMENT}, "question"),
        ("generate", {"messages": [make_user_message("Hi")], "question": QUESTION}, "question"),
        ("train", {"prompt": QUESTION, "response": "No idea.", "reference": ANSWER}, "response"),
        ("train", {"prompt": QUESTION, "chosen": ANSWER, "rejected": "No idea."}, "chosen"),
        (
            "train",
            {"messages": [make_user_message(QUESTION), make_assistant_message("No idea.")], "answer": ANSWER},
            "answer",
        ),
        ("score", {"input": QUESTION, "context": ["a b"], "retrieval_context": ["c d"], "output": "x"}, "context"),
        ("score", {"context": DOCUMENT, "output": "a", "answer": "b"}, "answer"),
        ("summarize", {"article": DOCUMENT, "question": QUESTION}, "question"),
    ],
)
def test_read_rows_rejects_ambiguous_column_and_suggests_valid_mappings(tmp_path, purpose, row, unused_column):
    write_records(file_path := tmp_path / "rows.jsonl", [row])
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{unused_column}") as exception_info:
        read_file(purpose, file_path)
    suggested_mappings = re.findall(r"--columns=('[^']+'|\S+?(?=,? |$))", str(exception_info.value))
    assert suggested_mappings
    for suggested_mapping in suggested_mappings:
        assert len(read_file(purpose, file_path, parse_columns(shlex.split(suggested_mapping)[0].split(",")))) == 1


def test_read_rows_logs_layout_once(tmp_path, caplog):
    row = {"id": 7, "Body": DOCUMENT, "question": QUESTION, "url": "https://example.com/a"}
    write_records(file_path := tmp_path / "rows.csv", [row] * 3)
    with caplog.at_level("INFO"):
        read_file("generate", file_path, {"context": "Body"})
    assert caplog.messages == [
        f"{file_path}: layout question and document (3 rows). Columns used: question, Body (as context). "
        "Passed through, unused: id, url."
    ]


@pytest.mark.parametrize(
    ("purpose", "row", "error_pattern"),
    [
        ("train", {"prompt": "ask"}, "no answer to train on"),
        ("train", {"prompt": "ask", "completion": " "}, "'completion' is empty"),
        ("train", {"prompt": "", "completion": "yes"}, "'prompt' is empty"),
        ("train", {"prompt": 3, "completion": "yes"}, "'prompt' must be text"),
        ("train", {"messages": [{"from": "human"}]}, ".*requires a 'role'"),
        ("train", {"messages": [{"role": "narrator", "content": "x"}]}, ".*'narrator' is not one of"),
        ("train", {"messages": [make_assistant_message("yes")]}, ".*no user message"),
        (
            "train",
            {"messages": [make_user_message([{"type": "image_url"}]), make_assistant_message("yes")]},
            ".*must be text.*image_url",
        ),
        (
            "train",
            {"messages": [make_user_message("ask"), make_assistant_message("yes", weight=0.5)]},
            ".*'weight' must be 0 or 1",
        ),
        ("generate", {"query": "ask", "context": ""}, "'context' is empty"),
        ("generate", {"user_input": "ask", "retrieved_contexts": ""}, "'retrieved_contexts' is empty"),
        ("score", {"query": "ask", "response": "yes"}, "no 'context'"),
        ("dpo", {"prompt": "ask", "chosen": "yes"}, "no 'rejected'"),
        ("dpo", {"chosen": "yes", "rejected": "no"}, "no 'prompt'"),
        (
            "dpo",
            {
                "chosen": [make_user_message("a"), make_assistant_message("b")],
                "rejected": [make_user_message("c"), make_assistant_message("d")],
            },
            ".*the same up to",
        ),
    ],
)
def test_read_rows_reports_location_of_malformed_row(tmp_path, purpose, row, error_pattern):
    write_records(tmp_path / "a.jsonl", [{"prompt": "ask", "completion": "a", "chosen": "a", "rejected": "b"}, row])
    with pytest.raises(UserError, match=f"a.jsonl:2: {error_pattern}"):
        read_file(purpose, tmp_path / "a.jsonl")
