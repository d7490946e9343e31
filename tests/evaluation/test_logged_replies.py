"""Evaluation of the replies that are already in a file."""

import json
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest

from jaxsyn import api, evaluate, score
from jaxsyn.cli.model_flags import ModelFlags
from jaxsyn.evaluation import scoring
from jaxsyn.evaluation.reporting import report
from jaxsyn.evaluation.results import read_results
from jaxsyn.evaluation.verdict import BETTER
from jaxsyn.records.writers import write_records
from tests.helpers.fake_systems import HALLUCINATED_NAME, FakeSystem, generate_faithful_response, make_bridge_examples
from tests.helpers.jsonl_files import read_jsonl

pytestmark = pytest.mark.usefixtures("disabled_plots", "temporary_working_directory")


def make_reply_rows(row_count):
    """Returns rows whose `old` reply is hallucinated at odd indices, and whose `new` reply is faithful."""
    return [
        {
            "context": example.prompt.context,
            "query": example.query,
            "old": example.reference + (f" {HALLUCINATED_NAME} opened it." if row_index % 2 else ""),
            "new": example.reference,
            "topic": "odd" if row_index % 2 else "even",
        }
        for row_index, example in enumerate(make_bridge_examples(row_count))
    ]


def make_chat_logs(row_count):
    return [
        {
            "messages": [
                {"role": "system", "content": row["context"]},
                {"role": "user", "content": row["query"]},
                {"role": "assistant", "content": row["old"]},
            ],
            "metadata": {"topic": row["topic"]},
        }
        for row in make_reply_rows(row_count)
    ]


def run_evaluate(*flags, data_path="logs.jsonl"):
    return evaluate.main([f"--data={data_path}", "--workdir=audit", *flags])


def read_rates(section):
    return {system_label: results["hallucination_rate"] for system_label, results in section["systems"].items()}


@pytest.mark.parametrize("file_name", ["replies.jsonl", "replies.csv", "replies.xlsx"])
def test_response_columns_are_compared_and_grouped(file_name):
    write_records(file_name, make_reply_rows(30))
    assert run_evaluate("--response_columns=old,new", "--group_by=topic", data_path=file_name) == 0
    results = read_results("audit")
    assert (read_rates(results), results["systems"]["new"]["verdict"]) == ({"old": 0.5, "new": 0}, BETTER)
    rates_by_group = {group: read_rates(section) for group, section in results["tasks"]["custom"]["groups"].items()}
    assert rates_by_group == {"even": {"old": 0, "new": 0}, "odd": {"old": 1, "new": 0}}


def test_chat_log_is_audited_by_default_with_the_verdicts_of_score():
    write_records("logs.jsonl", make_chat_logs(8))
    assert run_evaluate("--group_by=metadata.topic") == 0
    assert score.main(["--input=logs.jsonl", "--output=scored.jsonl"]) == 0
    audited_rows = read_jsonl(Path("audit/responses.jsonl"))
    assert [row["ungrounded"] for row in audited_rows] == [
        row["ungrounded"] for row in read_jsonl(Path("scored.jsonl"))
    ]
    assert [(row["system"], row["group"], row["hallucinated"], row["reference"]) for row in audited_rows[:2]] == [
        ("logged", "even", False, None),
        ("logged", "odd", True, None),
    ]
    assert audited_rows[1]["source_location"] == "logs.jsonl:2"


def test_final_turn_and_response_column_are_detected_as_two_systems():
    rows = [log | {"response": row["new"]} for log, row in zip(make_chat_logs(4), make_reply_rows(4), strict=True)]
    write_records("logs.jsonl", rows)
    assert run_evaluate() == 0
    assert read_rates(read_results("audit")) == {"logged": 0.5, "response": 0}


def test_gate_applies_to_generated_responses_that_are_all_empty():
    write_records("logs.jsonl", [log | {"response": "", "finish": "stop"} for log in make_chat_logs(4)])
    assert run_evaluate("--max_hallucination_rate=0.5") == 3
    assert read_results("audit")["gate"]["systems"] == ["response"]


def test_column_named_logged_does_not_replace_the_final_turn():
    write_records("logs.jsonl", [log | {"logged": "yes"} for log in make_chat_logs(4)])
    assert run_evaluate() == 0
    assert read_rates(read_results("audit")) == {"logged": 0.5}


def test_request_and_completion_objects_are_audited():
    *history, reply = make_chat_logs(2)[1]["messages"]
    completion = {"choices": [{"message": reply, "finish_reason": "length"}]}
    write_records("logs.jsonl", [{"request": {"model": "m", "messages": history}, "response": completion}])
    assert run_evaluate() == 0
    [row] = read_jsonl(Path("audit/responses.jsonl"))
    assert (row["response"], row["hallucinated"], row["cut_off"]) == (reply["content"], True, True)


def test_response_column_is_not_read_as_the_reference():
    rows = [{"context": row["context"], "query": "?", "answer": row["old"]} for row in make_reply_rows(2)]
    write_records("logs.jsonl", rows)
    assert run_evaluate("--response_columns=Answer") == 0
    assert [row["reference"] for row in read_jsonl(Path("audit/responses.jsonl"))] == [None, None]


def test_missing_reply_and_tool_call_are_unjudged(capsys):
    logs = make_chat_logs(4)
    logs[0]["messages"].pop()
    logs[2]["messages"][-1] = {"role": "assistant", "tool_calls": [{"function": {"name": "search"}}]}
    write_records("logs.jsonl", logs)
    assert run_evaluate() == 0
    assert [row["hallucinated"] for row in read_jsonl(Path("audit/responses.jsonl"))] == [None, True, None, True]
    assert "logged has no response in 2 of 4 rows" in capsys.readouterr().out


def test_local_model_mixes_with_logged_replies_or_warns_about_them(monkeypatch, capsys):
    monkeypatch.setattr(ModelFlags, "get_systems", lambda self: [FakeSystem("original", generate_faithful_response)])
    write_records("logs.jsonl", make_chat_logs(4))
    assert run_evaluate("--model=fake") == 0
    assert "4 of 4 rows contain a logged reply that is not evaluated" in capsys.readouterr().err
    assert run_evaluate("--model=fake", "--response_columns=logged") == 0
    assert read_rates(read_results("audit")) == {"logged": 0.5, "original": 0}
    assert "not evaluated" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--response_columns=old,nwe"], "logs.jsonl:1: no 'nwe' among the columns"),
        (["--response_columns=logged"], "no row has a text response in 'logged'"),
        (["--max_hallucination_rate=0.1"], "has no system to apply to"),
        (["--max_hallucination_rate=0.1", "--system_message=Be brief."], "has no system to apply to"),
        (["--max_hallucination_rate=0.1", "--dtype=float32"], "has no system to apply to"),
        (["--response_columns=old,old"], "two systems have the label 'old'"),
        (["--response_columns=old", "--task=custom,names"], "as the only task"),
        (["--response_columns=old", "--context_weight=0.5"], "--context_weight applies to a local model"),
        (["--response_columns=old", "--prompts_only"], "--prompts_only evaluates nothing"),
        (["--response_columns=old", "--group_by=tpoic"], "no row has a value in group_by='tpoic'"),
        (["--response_columns=old", "--group_by=query"], "logs.jsonl:101: group_by='query' has more than 100"),
    ],
)
def test_invalid_flags_are_reported_before_any_output(flags, expected_message, tmp_path, capsys):
    write_records("logs.jsonl", make_reply_rows(101))
    assert run_evaluate(*flags) == 1
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "audit").exists()


def test_rows_that_are_appended_during_an_evaluation_are_ignored(tmp_path):
    write_records("logs.jsonl", make_chat_logs(2))
    task = api.CustomTask("logs.jsonl", response_columns=["logged"])
    with (tmp_path / "logs.jsonl").open("a") as log_file:
        log_file.write('{"messages": [')
    assert api.evaluate([api.LoggedSystem("logged")], {"custom": task}, "audit")["examples"] == 2
    with pytest.raises(api.UserError, match="no logged reply 'other'"):
        api.evaluate([api.LoggedSystem("other")], {"custom": task}, "audit")


def test_log_that_is_truncated_during_an_evaluation_is_an_error():
    write_records("logs.jsonl", make_chat_logs(4))
    task = api.CustomTask("logs.jsonl", response_columns=["logged"])
    write_records("logs.jsonl", make_chat_logs(1))
    with pytest.raises(api.UserError, match="shrank from 4 to 1 rows"):
        api.evaluate([api.LoggedSystem("logged")], {"custom": task}, "audit", max_hallucination_rate=0)


def test_contexts_are_not_retained_in_memory(monkeypatch):
    monkeypatch.setattr(scoring, "JUDGE_BATCH_SIZE", 2)
    monkeypatch.setattr(report, "MAX_RESPONSE_COUNT", 1)
    context_length = 20_000

    def measure_peak_bytes(row_count):
        write_records("logs.jsonl", [{"context": "x" * context_length, "query": "?", "old": ""}] * row_count)
        tracemalloc.start()
        assert run_evaluate("--response_columns=old") == 0
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    write_records("logs.jsonl", make_chat_logs(2))
    run_evaluate()  # imports modules, which is slow under tracemalloc
    assert measure_peak_bytes(104) - measure_peak_bytes(4) < 100 * context_length / 4


def test_audit_resumes_after_sigkill_and_imports_no_jax(tmp_path):
    row_count = 4 * scoring.JUDGE_BATCH_SIZE
    write_records("logs.jsonl", make_chat_logs(row_count))
    program = (
        "import sys; from jaxsyn import evaluate; "
        "evaluate.main(['--data=logs.jsonl', '--workdir=audit', '--judge=builtin']); "
        "assert not {'jax', 'transformers'} & set(sys.modules)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob("audit/cache*/*")):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "audit/results.json").exists()

    resumed_process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "verdicts of builtin are cached" in resumed_process.stderr
    [cache_path] = tmp_path.glob("audit/cache*/*")
    cache_lines = [line for line in cache_path.read_text().splitlines() if line.endswith("]]]")]
    assert len({json.loads(line)[0] for line in cache_lines}) == len(cache_lines) == row_count  # each judged once
    assert [row["hallucinated"] for row in read_jsonl(Path("audit/responses.jsonl"))] == [False, True] * (
        row_count // 2
    )
    assert not list(tmp_path.glob("audit/.*.tmp"))
