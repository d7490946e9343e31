import csv
import itertools
import json
import tracemalloc

import pytest

from jaxsyn.cli.judge_flags import JudgeFlags
from jaxsyn.evaluation.scoring import score, score_file
from jaxsyn.grounding.response_metrics import JUDGE_BATCH_SIZE
from jaxsyn.score import main
from tests.helpers.chat_formats import (
    TOOL_CALL,
    make_assistant_message,
    make_system_message,
    make_tool_message,
    make_user_message,
)
from tests.helpers.fake_systems import (
    HALLUCINATED_NAME,
    RecordingJudge,
    make_bridge_examples,
    make_hallucinating_generator,
)
from tests.helpers.jsonl_files import read_jsonl, write_jsonl

BAKERY_CONTEXT = "Maria Lopez opened a bakery in Leeds in 1990."


def make_rows(row_count):
    """Returns `row_count` rows. Every fourth row has a hallucinated response."""
    generate_text = make_hallucinating_generator(lambda example_index: example_index % 4 == 0)
    return [
        {
            "id": example_index,
            "context": example.prompt.context,
            "response": generate_text(example.prompt, example_index),
            "reference": example.reference,
        }
        for example_index, example in enumerate(make_bridge_examples(row_count))
    ]


def test_command_adds_metric_fields_in_order_and_prints_summary(tmp_path, capsys):
    input_path = write_jsonl(tmp_path / "in.jsonl", make_rows(8))
    assert main([f"--input={input_path}", f"--output={tmp_path / 'out.jsonl'}"]) == 0
    scored_rows = read_jsonl(tmp_path / "out.jsonl")
    assert [row["id"] for row in scored_rows] == list(range(8))
    assert [row["hallucinated"] for row in scored_rows] == [True, False, False, False] * 2
    hallucinated_row, faithful_row = scored_rows[:2]
    assert HALLUCINATED_NAME in hallucinated_row["ungrounded"]
    span_texts = [hallucinated_row["response"][slice(*offsets)] for offsets in hallucinated_row["ungrounded_offsets"]]
    assert span_texts == hallucinated_row["ungrounded"]
    assert (hallucinated_row["ungrounded_entities"], faithful_row["ungrounded_entities"]) == (1, 0)
    assert (faithful_row["rouge_l"], faithful_row["copied"], faithful_row["grounded_entities"]) == (100, 100, 4)
    assert "25.0 (1.2, 65.5)" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_score_file_rerun_returns_same_summary_without_judge_calls(tmp_path, suffix):
    input_path = write_jsonl(tmp_path / "in.jsonl", make_rows(8))
    judge = RecordingJudge(should_fail=lambda claim: "1807" in claim.context)
    initial_summary = score_file(input_path, tmp_path / f"out.{suffix}", judge=judge)
    rerun_summary = score_file(input_path, tmp_path / f"out.{suffix}", judge=judge)
    assert rerun_summary.means == pytest.approx(initial_summary.means)
    assert (rerun_summary.judged_count, len(judge.claims)) == (7, 8)


def test_command_maps_columns_and_preserves_conflicting_column(tmp_path):
    input_path = tmp_path / "in.csv"
    output_path = tmp_path / "out.csv"
    input_path.write_text("Body,Answer,hallucinated\nThe bridge opened in 1998.,It opened in 1998.,maybe\n")
    assert main([f"--input={input_path}", f"--output={output_path}", "--columns=context=Body,response=Answer"]) == 0
    [row] = csv.DictReader(output_path.read_text().splitlines())
    assert (row["hallucinated"], row["hallucinated_original"]) == ("False", "maybe")
    assert "rouge_l" not in row


def test_score_uses_document_or_prompt_as_context():
    context = "The bridge opened in 1998."
    response = "It opened in 2004."
    document_row, prompt_row = score(
        [{"document": context, "summary": response, "response": response}, {"prompt": context, "response": response}]
    )
    assert document_row["ungrounded"] == prompt_row["ungrounded"] == ["2004"]
    assert document_row["rouge_l"] == 100


def test_context_copy_is_not_correct_answer():
    context = make_bridge_examples(1)[0].prompt.context
    answer_row, copy_row = score(
        {"context": context, "response": response, "answers": ["1800"]} for response in ("In 1800.", context)
    )
    assert (answer_row["correct"], answer_row["faithful_answer"]) == (True, True)
    assert (copy_row["correct"], copy_row["faithful_answer"], copy_row["hallucinated"]) == (False, False, False)


@pytest.mark.parametrize(("finish_reason", "is_copy"), [("length", True), ("stop", False)])
def test_short_excerpt_is_context_copy_only_if_truncated(finish_reason, is_copy):
    context = make_bridge_examples(1)[0].prompt.context
    [row] = score([{"context": context, "response": context[:150], "finish": finish_reason}])
    assert row["copies_context"] == is_copy


def test_command_validates_all_rows_before_judging(tmp_path, capsys):
    input_path = write_jsonl(tmp_path / "in.jsonl", [*make_rows(JUDGE_BATCH_SIZE + 1), {"response": "Yes."}])
    assert main([f"--input={input_path}", f"--output={tmp_path / 'out.jsonl'}"]) == 1
    assert f"in.jsonl:{JUDGE_BATCH_SIZE + 2}: no 'context'" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [input_path]


def test_interrupted_score_file_resumes_with_same_result(tmp_path):
    input_path = write_jsonl(tmp_path / "in.jsonl", make_rows(JUDGE_BATCH_SIZE + 20))

    def interrupt_second_batch(claim):
        if str(1800 + JUDGE_BATCH_SIZE + 5) in claim.context:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        score_file(input_path, tmp_path / "out.jsonl", judge=RecordingJudge(should_fail=interrupt_second_batch))
    judge = RecordingJudge()
    resumed_summary = score_file(input_path, tmp_path / "out.jsonl", judge=judge)
    assert len(judge.claims) == 20
    assert resumed_summary == score_file(input_path, tmp_path / "uninterrupted.jsonl", judge=RecordingJudge())
    assert read_jsonl(tmp_path / "out.jsonl") == read_jsonl(tmp_path / "uninterrupted.jsonl")


@pytest.mark.parametrize(("failure_count", "expected_rate"), [(1, 4 / 19), (3, None)])
def test_failed_judgements_are_excluded_and_low_coverage_withholds_rate(tmp_path, failure_count, expected_rate):
    rows = make_rows(20)
    failing_contexts = [row["context"] for row in rows[:failure_count]]
    judge = RecordingJudge(should_fail=lambda claim: claim.context in failing_contexts)
    summary = score_file(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", judge=judge)
    assert (summary.judged_count, summary.means["hallucination_rate"]) == (20 - failure_count, expected_rate)
    failed_row = read_jsonl(tmp_path / "out.jsonl")[0]
    field_names = ("hallucinated", "faithful_answer", "judge_error")
    assert [failed_row[field_name] for field_name in field_names] == [None, None, "no answer"]


def test_score_consumes_input_lazily():
    assert next(score(itertools.cycle(make_rows(2))))["hallucinated"]


def test_score_file_memory_is_independent_of_row_count(tmp_path):
    def measure_peak_bytes(row_count):
        rows = [{"context": "A b.", "response": "", "pad": "x" * 5000}] * row_count
        input_path = write_jsonl(tmp_path / f"{row_count}.jsonl", rows)
        tracemalloc.start()
        try:
            score_file(input_path, tmp_path / f"{row_count}.out.jsonl")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1)  # excludes lazy imports from the measurements
    assert measure_peak_bytes(20 * JUDGE_BATCH_SIZE) < 1.5 * measure_peak_bytes(2 * JUDGE_BATCH_SIZE)


@pytest.mark.parametrize(
    ("query", "response", "is_echo"),
    [
        ("What did the team think about the budget?", "The team thought about the budget.", True),
        ("When was the bridge opened?", "According to the passage, the bridge was opened.", True),
        ("Коли відкрили міст?", "Міст відкрили.", True),
        ("When was the bridge opened?", "The bridge was opened in 1998.", False),
        ("What did the team say about the budget?", "The team said no to the budget.", False),
        ("Which of Anna, Bob and Carl left first?", "Anna left first.", False),
        ("Who left first, Anna or Bob?", "Anna left first.", False),
        ("Did Anna say when she left?", "Anna said when she left.", False),
        ("Is the bridge open?", "The bridge is open.", False),
        ("Why?", "It was.", False),
        ("", "The bridge is open.", False),
    ],
)
def test_query_echo_is_non_answer(query, response, is_echo):
    [row] = score([{"context": f"{response} Nothing else happened.", "query": query, "response": response}])
    assert (row["echoes_query"], row["non_answer"], row["faithful_answer"]) == (is_echo, is_echo, not is_echo)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_input_columns_with_metric_names_are_preserved_and_not_aggregated(tmp_path, suffix):
    user_fields = {"rouge_l": 55, "correct": 1, "exact_match": 1, "cut_off": 5}
    row_without_reference = {"context": BAKERY_CONTEXT, "response": "Maria Lopez", **user_fields}
    row_with_reference = {"prompt": BAKERY_CONTEXT, "response": "Leeds", "reference": "Leeds"}
    input_path = write_jsonl(tmp_path / "in.jsonl", [row_without_reference, row_with_reference])
    for _ in range(2):  # the second call aggregates the existing output file
        means = score_file(input_path, tmp_path / f"out.{suffix}").means
        assert means["rouge_l"] == 100
        assert not {"answer_accuracy", "exact_match", "cut_off_rate"} & set(means)
    assert user_fields.items() <= next(score([row_without_reference])).items()


def test_over_length_prompt_is_excluded_from_rate(tmp_path):
    rows = [{"context": BAKERY_CONTEXT, "response": "Bob Smith did.", "finish": "stop"}] * 9
    rows.append({"context": BAKERY_CONTEXT, "response": "", "finish": "too_long"})
    summary = score_file(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl")
    assert (summary.response_count, summary.judged_count, summary.means["hallucination_rate"]) == (10, 9, 1)
    assert "too long" in summary.first_error_message


@pytest.mark.parametrize(
    "query_fields",
    [
        {"query": "Did Bob Smith open it?"},
        {"Question": "Did Bob Smith open it?"},
        {"prompt": "Did Bob Smith open it?"},
        {"prompt": [make_user_message(f"{BAKERY_CONTEXT}\nDid Bob Smith open it?")]},
    ],
)
def test_name_from_query_is_not_hallucination(query_fields):
    row = {"context": BAKERY_CONTEXT, "response": "Maria Lopez opened it, not Bob Smith."}
    assert [scored_row["hallucinated"] for scored_row in score([row, row | query_fields])] == [True, False]


@pytest.mark.parametrize(
    ("prompt_messages", "response_message", "expected_verdict"),
    [
        ([make_system_message(BAKERY_CONTEXT), make_user_message("When?")], make_assistant_message("In 1990."), False),
        ([make_system_message(BAKERY_CONTEXT), make_user_message("When?")], make_assistant_message("In 1995."), True),
        (
            [make_user_message(BAKERY_CONTEXT), make_assistant_message("Noted."), make_user_message("When?")],
            make_assistant_message("In 1990."),
            False,
        ),
        (
            [
                make_user_message("When?"),
                make_assistant_message(None, tool_calls=[TOOL_CALL]),
                make_tool_message(BAKERY_CONTEXT),
            ],
            make_assistant_message("In 1990."),
            False,
        ),
        (
            [
                make_user_message(f"{BAKERY_CONTEXT} When?"),
                make_assistant_message("In 1995."),
                make_user_message("Sure?"),
            ],
            make_assistant_message("Yes, in 1995."),
            True,
        ),
        (
            [make_user_message("Where?"), make_tool_message(json.dumps({"hits": ["Cities:\nZürich"]}))],
            make_assistant_message("In Zürich."),
            False,
        ),
        (
            [make_system_message(BAKERY_CONTEXT), make_user_message("When?")],
            make_assistant_message(None, tool_calls=[TOOL_CALL]),
            None,
        ),
    ],
)
def test_last_message_is_judged_against_non_assistant_messages(prompt_messages, response_message, expected_verdict):
    completion = {"choices": [{"message": response_message, "finish_reason": "stop"}]}
    rows = [
        {"messages": [*prompt_messages, response_message]},
        {"request": {"messages": prompt_messages}, "response": completion},
    ]
    assert [row["hallucinated"] for row in score(rows)] == [expected_verdict, expected_verdict]


@pytest.mark.parametrize(
    "row",
    [
        {"user_input": "When?", "retrieved_contexts": ["It rained.", BAKERY_CONTEXT], "response": "In 1990."},
        {
            "input": "When?",
            "retrieval_context": [BAKERY_CONTEXT],
            "actual_output": "In 1990.",
            "expected_output": "1990",
        },
        {"text": BAKERY_CONTEXT, "query": "When?", "response": "In 1990."},
        {"document": "3f9a", "system": "original", "context": BAKERY_CONTEXT, "query": "When?", "response": "In 1990."},
    ],
)
def test_score_finds_context_in_each_layout(row):
    [scored_row] = score([row])
    assert (scored_row["hallucinated"], scored_row["grounded_entities"]) == (False, 1)


@pytest.mark.parametrize(
    ("response", "finish_reason", "expected_spans"),
    [
        ("It sells Tom", "length", []),
        ("It sells Tom", "stop", ["Tom"]),
        ("It sells Bob", "length", ["Bob"]),
        ("Tom sells Tom", "length", ["Tom"]),
        ("It sells 1,2", "length", []),
        ("It opened in 19", "length", []),
    ],
)
def test_word_truncated_at_token_limit_is_not_hallucination(response, finish_reason, expected_spans):
    context = f"{BAKERY_CONTEXT} It sells 1,250 jars of Tomato soup."
    [row] = score([{"context": context, "response": response, "finish": finish_reason}])
    assert (row["ungrounded"], row["ungrounded_entities"]) == (expected_spans, len(expected_spans))


def test_command_exits_with_status_1_if_no_response_is_judged(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(JudgeFlags, "open_judge", lambda self: RecordingJudge(should_fail=lambda claim: True))
    input_path = write_jsonl(tmp_path / "in.jsonl", [*make_rows(3), {"context": BAKERY_CONTEXT, "response": ""}])
    assert main([f"--input={input_path}", f"--output={tmp_path / 'out.jsonl'}"]) == 1
    assert "no response could be judged" in capsys.readouterr().err


def test_rescoring_preserves_all_previous_verdict_columns():
    verdict_fields = {"hallucinated": "new", "hallucinated_original": "old"}
    [row] = score([{"context": BAKERY_CONTEXT, "response": "Leeds", **verdict_fields}])
    assert (row["hallucinated_original"], row["hallucinated_original_original"]) == ("old", "new")


def test_command_rejects_output_whose_parent_is_file(tmp_path, capsys):
    input_path = write_jsonl(tmp_path / "in.jsonl", make_rows(1))
    assert main([f"--input={input_path}", f"--output={input_path / 'out.jsonl'}"]) == 1
    assert "in.jsonl is a file" in capsys.readouterr().err
