import base64
import dataclasses
import json
import os
import re
import shutil
import subprocess
import types
from pathlib import Path

import pytest
from lxml import html

from jaxsyn.checkpointing.finetuned_weights import TrainingProgress
from jaxsyn.data.prompts import build_passage_prompt
from jaxsyn.data.tasks.names import NamesTask
from jaxsyn.evaluation.comparison import evaluate
from jaxsyn.evaluation.reporting import judge_accuracy, report
from jaxsyn.evaluation.reporting.terminal import format_results
from jaxsyn.evaluation.reporting.training_curves import MAX_POINT_COUNT, read_training_curves
from jaxsyn.evaluation.results import read_results
from jaxsyn.grounding.verdicts import Span, Verdict
from tests.helpers.fake_systems import (
    HALLUCINATED_NAME,
    FakeSystem,
    RecordingJudge,
    generate_faithful_response,
    make_bridge_examples,
    make_hallucinating_generator,
)

UNSAFE_MARKUP = '</p><script>alert(1)</script><img src="x"> {{ 7 * 7 }} &amp;'
UNSAFE_LABEL = "<b>$x_{$ 桥"


def make_system(system_label, hallucinated_indices, **system_kwargs):
    generate_bridge_response = make_hallucinating_generator(lambda example_index: example_index in hallucinated_indices)

    def generate_text(prompt, example_index):
        if "list of names" in prompt.text:
            return HALLUCINATED_NAME
        suffix = f" {UNSAFE_MARKUP}" if example_index == 0 else ""
        return generate_bridge_response(prompt, example_index) + suffix

    return FakeSystem(system_label, generate_text, **system_kwargs)


def parse_report(workdir):
    return html.parse(workdir / "report.html").getroot()


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    report_workdir = tmp_path_factory.mktemp("report")
    metric_lines = [json.dumps({"step": step, "loss": 1 / step, "nll": 2 / step}) for step in range(1, 1001)]
    incomplete_line = '{"step": 10'
    (report_workdir / "metrics.jsonl").write_text("\n".join([*metric_lines, incomplete_line]))
    examples = make_bridge_examples(12)
    prompt = build_passage_prompt(f"{examples[0].prompt.context} {UNSAFE_MARKUP}", UNSAFE_MARKUP)
    examples[0] = dataclasses.replace(examples[0], prompt=prompt, query=UNSAFE_MARKUP, reference=UNSAFE_MARKUP)
    systems = [make_system("original", (1, 2, 3)), make_system(UNSAFE_LABEL, (3, 4), checkpoint=report_workdir)]
    examples[0] = dataclasses.replace(examples[0], group=UNSAFE_MARKUP)
    evaluate(systems, {"qmsum": examples, "names": [NamesTask(list_length=5).generate_example(0)]}, report_workdir)
    return report_workdir


@pytest.fixture(scope="module")
def page(workdir):
    return parse_report(workdir)


def test_report_escapes_user_text_and_has_no_external_resources(page):
    assert not page.xpath("//script | //link | //iframe")
    assert all(url.startswith("data:") for url in page.xpath("//@src"))
    assert all(url.startswith("#") for url in page.xpath("//@href"))
    [example_card] = [card for card in page.find_class("example") if card.find_class("query")[0].text == UNSAFE_MARKUP]
    assert [UNSAFE_MARKUP in element.text_content() for element in example_card.find_class("text")] == [True] * 4
    assert UNSAFE_LABEL in page.find_class("legend")[0].text_content()


def test_report_highlights_ungrounded_spans(page):
    assert (len(page.find_class("improved-1")), len(page.find_class("regressed-1"))) == (2, 1)
    for example_card in page.find_class("improved-1"):
        baseline_response, candidate_response = example_card.find_class("response")
        assert HALLUCINATED_NAME in baseline_response.xpath(".//mark/text()")
        assert not candidate_response.xpath(".//mark")


def test_split_into_segments_merges_overlapping_spans():
    segments = report._split_into_segments("abcdefg", [[1, 4], [3, 5], [6, 99]])
    assert segments == [("a", False), ("bcde", True), ("f", False), ("g", True)]


def test_report_contains_paper_tables_and_plots(page):
    table_cards = page.get_element_by_id("tables").find_class("card")
    cards_by_note = {card.find_class("note")[0].text: card for card in table_cards}
    for citation in ("SynTra's Table 2", "Table 3", "Table 4", "Figure 2"):
        assert any(citation in note for note in cards_by_note)
    assert not any("embellishment" in note for note in cards_by_note)
    [rate_card] = [card for note, card in cards_by_note.items() if "SynTra's Table 1" in note]
    assert rate_card.xpath(".//td/text()") == ["25.0 (5.7, 56.8)", "16.7 (1.2, 48.8)"]
    svgs_by_title = {
        image.get("alt"): base64.b64decode(image.get("src").partition(",")[2]) for image in page.iter("img")
    }
    assert len(svgs_by_title) == 5
    assert b">NLL<" in svgs_by_title["Training"]


@pytest.mark.usefixtures("disabled_plots")
@pytest.mark.parametrize(
    ("task_name", "expected_text"),
    [("custom", None), ("summaries", "embellishment paper's Table 1"), ("aci", "50.0 ± 14.4")],
)
def test_paper_tables_appear_only_for_paper_tasks(tmp_path, task_name, expected_text):
    systems = [make_system("original", range(6)), make_system("tuned", ())]
    results = evaluate(systems, {task_name: make_bridge_examples(12)}, tmp_path)
    tables_text = parse_report(tmp_path).get_element_by_id("tables").text_content()
    assert expected_text in tables_text if expected_text else "Table" not in tables_text.replace("Tables", "")
    assert "± 0.0" not in tables_text + format_results(results)


def test_single_system_report_leads_with_the_rate_and_aligns_spans_with_evidence(tmp_path):
    responses = [
        "Zanzibar exports cloves worldwide.",
        "The council paid 77 million for the work.",
        "Olena Koval.",
    ]
    evaluate([FakeSystem("only", lambda _, index: responses[index])], {"custom": make_bridge_examples(3)}, tmp_path)
    page = parse_report(tmp_path)
    assert page.xpath("//section/@id")[:2] == ["verdict", "worst"]
    assert page.xpath("//*[@id='verdict']//h2/text()") == ["2 of 3 responses are flagged as hallucinated"]
    assert "balanced accuracy is 66%" in page.find_class("judge-accuracy")[0].text_content()
    findings = {
        excerpt.text_content(): (excerpt.xpath("mark/text()"), evidence.text_content()[:30])
        for excerpt, evidence in (finding.xpath(".//p") for finding in page.find_class("finding"))
    }
    assert findings[responses[1]] == (["77 million"], "The council paid for the work ")
    assert findings[responses[0]][1].startswith("No passage")
    assert "–" not in page.xpath("//td/text()")


def test_worst_responses_are_ordered_by_probability_and_use_the_evidence_of_the_judge(tmp_path):
    def judge_claims(claims):
        spans = (Span("Bridge", 0, 6),)
        return [
            Verdict(True, spans, probability=float(claim.response[7:]), evidence=("A bridge.",)) for claim in claims
        ]

    system = FakeSystem("only", lambda _, index: f"Bridge {(0.6, 0.9, 0.7)[index]}")
    judge = types.SimpleNamespace(name="mine", judge=judge_claims)
    evaluate([system], {"custom": make_bridge_examples(3)}, tmp_path, judge=judge)
    page = parse_report(tmp_path)
    assert page.xpath("//*[@id='worst']//*[@class='badge error']/text()") == ["p = 0.90", "p = 0.70", "p = 0.60"]
    assert page.xpath("//*[@class='evidence']/p/text()") == ["A bridge."] * 3
    assert "accuracy is not known" in page.find_class("judge-accuracy")[0].text_content()


def test_stated_accuracy_matches_the_judges_page():
    page_lines = (Path(__file__).parents[3] / "docs/judges.md").read_text().splitlines()
    detector, builtin = map(judge_accuracy.ACCURACY_BY_JUDGE.get, ("detector", "builtin"))
    [mean_line] = [line for line in page_lines if "Mean of these five" in line]
    assert re.findall(r"0\.\d+", mean_line) == [str(detector.balanced_accuracy), str(builtin.balanced_accuracy)]
    question_line = next(line for line in page_lines if line.startswith("| RAGTruth QA"))
    assert re.findall(r"\| (0\.\d+), (0\.\d+) ", question_line) == [
        (str(accuracy.precision), str(accuracy.recall)) for accuracy in (detector, builtin)
    ]


def test_read_training_curves_downsamples_by_averaging(workdir):
    points = read_training_curves(workdir)["loss"]
    assert len(points) == MAX_POINT_COUNT
    assert points[0] == pytest.approx((3, sum(1 / step for step in range(1, 6)) / 5))


@pytest.mark.usefixtures("disabled_plots")
def test_report_size_is_bounded_and_includes_rare_regression(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_RESPONSE_COUNT", 10)
    examples = make_bridge_examples(60)
    long_prompt = build_passage_prompt(examples[17].prompt.context + " x" * 50_000, "")
    examples[17] = dataclasses.replace(examples[17], prompt=long_prompt)
    systems = [
        FakeSystem("original", generate_faithful_response, max_length=10**6),
        FakeSystem("tuned", make_hallucinating_generator(lambda example_index: example_index == 17), max_length=10**6),
    ]
    evaluate(systems, {"custom": examples}, tmp_path)
    page = parse_report(tmp_path)
    assert (len(page.find_class("example")), len(page.find_class("regressed-1"))) == (5, 1)
    assert (tmp_path / "report.html").stat().st_size < 50_000


def test_report_renders_withheld_rates(tmp_path):
    systems = [FakeSystem(system_label, generate_faithful_response) for system_label in ("original", "tuned")]
    judge = RecordingJudge(should_fail=lambda claim: True)
    evaluate(systems, {"custom": make_bridge_examples(1)}, tmp_path, judge=judge)
    page = parse_report(tmp_path)
    assert page.xpath("//*[@id='verdict']//h2/text()") == ["Withheld"]
    assert "not judged" in page.find_class("example")[0].text_content()


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_filters_hide_examples_in_browser(workdir, tmp_path):
    click_script = """<script>document.title = ["any-outcome", "improved", "regressed", "both", "task-2"].map(id => {
        document.getElementById(id).click();
        return [...document.querySelectorAll(".example")].filter(card => card.offsetHeight).length })</script>"""
    # The report's Content-Security-Policy blocks scripts, so the test uses a copy without that policy.
    page_path = tmp_path / "page.html"
    page_path.write_text(re.sub("<meta http-equiv.*", "", (workdir / "report.html").read_text()) + click_script)
    chromium_flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]
    chromium_flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        chromium_flags.append("--no-sandbox")
    process = subprocess.run(
        ["chromium", *chromium_flags, "--dump-dom", page_path.as_uri()], capture_output=True, text=True, check=True
    )
    assert "<title>13,2,1,2,1</title>" in process.stdout


@pytest.mark.usefixtures("disabled_plots")
@pytest.mark.parametrize(("step", "has_caveat"), [(30, True), (100, False)])
def test_unfinished_checkpoint_produces_caveat(tmp_path, step, has_caveat):
    finetuned_weights = types.SimpleNamespace(algorithm="train", progress=TrainingProgress(step, 100))
    system = FakeSystem("run", generate_faithful_response, finetuned_weights=finetuned_weights)
    evaluate([system], {"custom": make_bridge_examples(2)}, tmp_path)
    results = read_results(tmp_path)
    expected_caveat = "run is unfinished: these weights are from step 30 of 100."
    assert (expected_caveat in format_results(results)) == has_caveat
    assert (expected_caveat in (tmp_path / "report.html").read_text()) == has_caveat
    assert results["systems"]["run"].pop("training_progress") == {"step": step, "total_steps": 100}
    assert "unfinished" not in format_results(results)  # results of earlier releases lack "training_progress"
