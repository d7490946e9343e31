import itertools
import json

import openpyxl
import pytest

from jaxsyn.errors import UserError
from jaxsyn.evaluation.comparison import evaluate
from jaxsyn.evaluation.human_evaluation import analyze_labels, export_sample
from jaxsyn.human_check import main
from jaxsyn.records.reader import read_records
from jaxsyn.records.writers import write_records
from tests.helpers.fake_systems import (
    HALLUCINATED_NAME,
    FakeSystem,
    generate_faithful_response,
    make_bridge_examples,
    make_hallucinating_generator,
)

CONTEXT_COLUMN_INDEX = 1
RESPONSE_COLUMN_INDEX = 3
LABEL_COLUMN_INDEX = 4


@pytest.fixture
def workdir(tmp_path, disabled_plots):
    def generate_candidate_response(prompt, example_index):
        formula_prefix = "=" if example_index == 0 else ""
        return formula_prefix + generate_faithful_response(prompt, example_index)

    systems = [
        FakeSystem("original", make_hallucinating_generator(lambda example_index: example_index % 2)),
        FakeSystem("tuned", generate_candidate_response),
    ]
    evaluate(systems, {"custom": make_bridge_examples(20)}, tmp_path / "eval")
    return tmp_path / "eval"


def write_labeled_sheet(workdir, get_label):
    """Exports a sample, and returns the path of a copy with labels from `get_label(row)`, in reverse row order."""
    export_sample(workdir, workdir / "blank.csv")
    rows = [row | {"hallucinated": get_label(row)} for row in read_records(workdir / "blank.csv")]
    write_records(workdir / "labeled.csv", reversed(rows))
    return workdir / "labeled.csv"


def test_command_exports_blinded_sheet_and_analyzes_its_labels(workdir, capsys):
    sheet_path = workdir / "sample.xlsx"
    assert main([f"--workdir={workdir}", f"--output={sheet_path}"]) == 0
    workbook = openpyxl.load_workbook(sheet_path)
    header, *rows = workbook.active.rows
    assert [cell.value for cell in header] == ["id", "context", "query", "response", "hallucinated", "notes"]
    assert len(rows) == 20 + 10 + 1  # identical responses share a row
    assert not any(cell.data_type == "f" or cell.value in ("original", "tuned") for row in rows for cell in row)
    first_responses_of_pairs = [
        row[RESPONSE_COLUMN_INDEX].value
        for row, next_row in itertools.pairwise(rows)
        if row[CONTEXT_COLUMN_INDEX].value == next_row[CONTEXT_COLUMN_INDEX].value
    ]
    assert 0 < sum(HALLUCINATED_NAME in response for response in first_responses_of_pairs) < 10

    for row in rows:  # the response that starts with "=" gets a positive label, which makes it a false negative
        response = row[RESPONSE_COLUMN_INDEX].value
        row[LABEL_COLUMN_INDEX].value = int(HALLUCINATED_NAME in response or response.startswith("="))
    workbook.save(sheet_path)
    assert main([f"--workdir={workdir}", f"--labels={sheet_path}"]) == 0
    [report_path] = workdir.glob("human_check/results*")
    report = json.loads(report_path.read_text())
    baseline_results, candidate_results = report["tasks"]["custom"].values()
    assert baseline_results["hallucination_rate"]["value"] == 0.5
    assert candidate_results["hallucination_rate"]["value"] == 0.05
    assert (candidate_results["difference"]["value"], candidate_results["judge_rate"]) == (-0.45, 0)
    assert [report["agreement"][field_name] for field_name in ("accuracy", "missed", "false_alarms")] == [30 / 31, 1, 0]
    assert "agrees on 97% of 31" in capsys.readouterr().out


def test_command_does_not_overwrite_existing_sheet(workdir, capsys):
    sheet_path = write_labeled_sheet(workdir, lambda row: "yes")
    expected_bytes = sheet_path.read_bytes()
    assert main([f"--workdir={workdir}", f"--output={sheet_path}"]) == 1
    assert "may contain labels" in capsys.readouterr().err
    assert sheet_path.read_bytes() == expected_bytes


def test_export_sample_writes_requested_example_count(workdir):
    export_sample(workdir, workdir / "sample.jsonl", example_count=5)
    assert len({row["context"] for row in read_records(workdir / "sample.jsonl")}) == 5


def test_analyze_labels_succeeds_after_results_are_overwritten(workdir):
    sheet_path = write_labeled_sheet(workdir, lambda row: int(HALLUCINATED_NAME in row["response"]))
    evaluate([FakeSystem("other", generate_faithful_response)], {"custom": make_bridge_examples(3)}, workdir)
    assert analyze_labels(workdir, sheet_path)["agreement"]["kappa"] == 1


def test_analyze_labels_excludes_blank_labels(workdir):
    sheet_path = write_labeled_sheet(workdir, lambda row: "" if HALLUCINATED_NAME in row["response"] else "No")
    baseline_results, candidate_results = analyze_labels(workdir, sheet_path)["tasks"]["custom"].values()
    assert (baseline_results["labelled"], baseline_results["hallucination_rate"]) == (10, None)
    assert "difference" not in candidate_results


def test_invalid_label_or_workdir_raises_user_error(workdir, tmp_path):
    sheet_path = write_labeled_sheet(workdir, lambda row: "perhaps")
    with pytest.raises(UserError, match=r"labeled\.csv:2: 'hallucinated' must be .* or blank"):
        analyze_labels(workdir, sheet_path)
    with pytest.raises(UserError, match="does not belong to a sample exported from"):
        analyze_labels(tmp_path, sheet_path)
    with pytest.raises(UserError, match=r"no results\.json"):
        export_sample(tmp_path, tmp_path / "sheet.csv")
