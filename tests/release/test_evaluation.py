"""Tests of loading and reproducing an evaluation workdir of release 0.1."""

from pathlib import Path

from . import commands
from .assertions import assert_json_compatible
from .commands import read_json, read_jsonl, run_command


def test_rerun_reproduces_the_results_and_rebuilds_the_report():
    """The replies that release 0.1 cached are regenerated once, as documented in CHANGELOG.md."""
    expected_results = read_json("evaluation/results.json")
    expected_responses = read_jsonl("evaluation/responses.jsonl")
    for file_name in ("results.json", "responses.jsonl", "report.html"):
        Path("evaluation", file_name).write_text("")

    run_command(*commands.EVALUATE_ARGUMENTS)

    assert_json_compatible(read_jsonl("evaluation/responses.jsonl"), expected_responses, "responses.jsonl")
    assert_json_compatible(read_json("evaluation/results.json"), expected_results, "results.json")
    assert "postfix" in Path("evaluation/report.html").read_text()


def test_human_check_rates_from_labelled_sheet_match_release(expected_outputs):
    run_command("human_check", "--workdir=evaluation", "--labels=sheet.xlsx")

    results_by_file_name = {
        results_path.name: read_json(results_path)
        for results_path in Path("evaluation/human_check").glob("results-*.json")
    }
    assert_json_compatible(results_by_file_name, expected_outputs["human_check"])


def test_human_check_sample_matches_release():
    (key_path,) = Path("evaluation/human_check").glob("key-*.json")
    expected_sample_key = read_json(key_path)
    key_path.unlink()

    run_command("human_check", "--workdir=evaluation", "--output=new_sheet.csv")

    assert_json_compatible(read_json(key_path), expected_sample_key, key_path.name)


def test_task_prompts_match_release():
    run_command(*commands.PROMPTS_ONLY_ARGUMENTS, "--workdir=new_evaluation")

    assert_json_compatible(read_jsonl("new_evaluation/prompts.jsonl"), read_jsonl("outputs/prompts.jsonl"))


def test_help_lists_every_released_task(capsys):
    run_command("evaluate", "--help")

    help_words = capsys.readouterr().out.replace(",", " ").replace(".", " ").split()
    assert set(help_words) >= {"names", "msmarco", "qmsum", "aci", "squad", "summaries", "custom"}
