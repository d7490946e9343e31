import dataclasses

import pytest

from jaxsyn import api, evaluate, score
from jaxsyn.data.prompts import build_passage_prompt
from jaxsyn.evaluation.results import read_results
from jaxsyn.evaluation.verdict import NO_DIFFERENCE
from jaxsyn.records.writers import write_records
from tests.helpers.fake_systems import (
    HALLUCINATED_NAME,
    FakeSystem,
    RecordingJudge,
    generate_faithful_response,
    make_bridge_examples,
    make_hallucinating_generator,
)

pytestmark = pytest.mark.usefixtures("disabled_plots", "temporary_working_directory")

generate_hallucinated_response = make_hallucinating_generator(lambda example_index: True)


@pytest.fixture
def mixed_rows(temporary_working_directory):
    """Writes 20 rows, of which one is hallucinated, one is empty and one is a failed request."""
    rows = [{"context": example.prompt.context, "response": example.reference} for example in make_bridge_examples(20)]
    rows[0]["response"] += f" {HALLUCINATED_NAME} opened it."
    rows[1]["response"] = ""
    rows[2] |= {"response": "", "finish": "error"}
    write_records("rows.jsonl", rows)


def evaluate_gate(systems, examples=None, **evaluate_options):
    return api.evaluate(systems, {"custom": examples or make_bridge_examples(30)}, "audit", **evaluate_options)


@pytest.mark.usefixtures("mixed_rows")
@pytest.mark.parametrize(
    ("command_module", "flags", "output_path"),
    [
        (score, ["--input=rows.jsonl", "--output=scored.csv"], "scored.csv"),
        (evaluate, ["--data=rows.jsonl", "--workdir=audit"], "audit/report.html"),
    ],
)
def test_rate_gate_counts_empty_and_unjudged_rows_on_every_run(command_module, flags, output_path, tmp_path, capsys):
    for max_rate in ("5", "nan", "-0.1"):
        assert command_module.main([*flags, f"--max_hallucination_rate={max_rate}"]) == 1
    assert not (tmp_path / output_path).exists()
    for _ in range(2):
        assert command_module.main([*flags, "--max_hallucination_rate=0.14"]) == 3
        assert "3 of 20 rows (15.0%: 1 hallucinated, 1 empty, 1 unjudged)" in capsys.readouterr().err
        assert (tmp_path / output_path).exists()
    assert command_module.main([*flags, "--max_hallucination_rate=0.15"]) == 0
    assert "Gate passed" in capsys.readouterr().out


def test_fail_if_worse_sets_the_exit_status_and_requires_two_systems(tmp_path, capsys):
    rows = [
        {"context": example.prompt.context, "old": example.reference, "new": f"{HALLUCINATED_NAME} opened it."}
        for example in make_bridge_examples(12)
    ]
    write_records("rows.csv", rows)
    flags = ["--data=rows.csv", "--workdir=audit", "--fail_if_worse"]
    assert evaluate.main([*flags, "--response_columns=old"]) == 1
    assert evaluate.main([*flags, "--response_columns=new,old"]) == 0
    assert capsys.readouterr().out.endswith("Gate passed: old.\n")
    assert evaluate.main([*flags, "--response_columns=old,new"]) == 3
    assert read_results("audit")["gate"]["failures"] == ["new: the verdict against old is: worse."]
    assert "Gate failed" in (tmp_path / "audit/report.html").read_text()


def test_gate_exempts_the_baseline_and_the_base_model_of_a_checkpoint(tmp_path):
    systems = [
        FakeSystem("original", generate_hallucinated_response),
        FakeSystem("sft", make_hallucinating_generator(lambda example_index: example_index < 3), checkpoint=tmp_path),
        FakeSystem("dpo", generate_faithful_response, checkpoint=tmp_path),
    ]
    gate_results = evaluate_gate(systems, baseline="sft", max_hallucination_rate=0, fail_if_worse=True)["gate"]
    assert (gate_results["systems"], gate_results["passed"]) == (["dpo"], True)


def test_empty_responses_fail_against_a_hallucinating_baseline():
    systems = [FakeSystem("old", generate_hallucinated_response), FakeSystem("new", lambda *_: "")]
    assert not evaluate_gate(systems, fail_if_worse=True)["gate"]["passed"]


@pytest.mark.parametrize(("baseline_hallucination_count", "is_passed"), [(0, False), (9, True)])
def test_unjudged_responses_cannot_hide_a_regression_unless_they_are_identical(baseline_hallucination_count, is_passed):
    systems = [
        FakeSystem("old", make_hallucinating_generator(lambda index: index < baseline_hallucination_count)),
        FakeSystem("new", make_hallucinating_generator(lambda index: index < 9)),
    ]
    judge = RecordingJudge(should_fail=lambda claim: HALLUCINATED_NAME in claim.response)
    results = evaluate_gate(systems, make_bridge_examples(100), judge=judge, fail_if_worse=True)
    assert (results["systems"]["new"]["verdict"], results["gate"]["passed"]) == (NO_DIFFERENCE, is_passed)


def test_empty_response_does_not_tie_with_a_missing_baseline_response():
    rows = [
        {"context": example.prompt.context, "query": "?", "old": example.reference, "new": example.reference}
        for example in make_bridge_examples(100)
    ]
    flags = ["--data=rows.jsonl", "--workdir=audit", "--response_columns=old,new", "--fail_if_worse"]
    for new_response, expected_status in ((None, 0), ("", 3)):
        write_records("rows.jsonl", [row | {"old": None, "new": new_response} for row in rows[:9]] + rows[9:])
        assert evaluate.main(flags) == expected_status


def test_over_length_prompts_count_against_a_system():
    examples = make_bridge_examples(4)
    examples[0] = dataclasses.replace(examples[0], prompt=build_passage_prompt("word " * 2000, "What?"))
    systems = [FakeSystem(system_label, generate_faithful_response) for system_label in ("old", "new")]
    gate_results = evaluate_gate(systems, examples, max_hallucination_rate=0.2, fail_if_worse=True)["gate"]
    rate_failure, comparison_failure = gate_results["failures"]
    assert "1 of 4 rows (25.0%: 1 unjudged)" in rate_failure
    assert "too long" in comparison_failure
