import collections
import json
import random

import pytest

from jaxsyn.calibrate import main
from jaxsyn.evaluation.calibration import calibrate, load_labelled
from jaxsyn.evaluation.labeled_datasets import LabeledExample
from jaxsyn.grounding.judges import load_judge
from jaxsyn.grounding.verdicts import Claim, Verdict
from tests.helpers.jsonl_files import read_jsonl, write_jsonl
from tests.helpers.mock_llm import serve_mock_llm

LABELED_CSV = """Body,response,Label
Anna has 3 cats.,Anna has three cats.,no
Anna has 3 cats.,Anna has 4 cats.,YES
Anna has 3 cats.,Anna has no cats.,1
Anna has 3 cats.,Not labelled yet.,
"""


class StubJudge:
    """A judge that parses its verdict from the response, which is JSON."""

    name = "stub"

    def judge(self, claims):
        return [Verdict(json.loads(claim.response), error="no answer") for claim in claims]


def calibrate_predictions(labels, predictions):
    examples = [
        LabeledExample("dataset", Claim(f"document {example_index // 3}", json.dumps(prediction)), label, "row")
        for example_index, (label, prediction) in enumerate(zip(labels, predictions, strict=True))
    ]
    return calibrate(StubJudge(), examples)


@pytest.fixture
def csv_arguments(tmp_path):
    (tmp_path / "checked.csv").write_text(LABELED_CSV)
    return [f"--data={tmp_path / 'checked.csv'}", "--columns=context=Body,hallucinated=Label"]


@pytest.mark.parametrize("seed", range(5))
def test_calibrate_matches_confusion_matrix(seed):
    rng = random.Random(seed)
    labels = [rng.random() < 0.3 for _ in range(200)]
    predictions = [None] * 10 + [label != (rng.random() < 0.25) for label in labels[10:]]
    confusion_matrix = collections.Counter(zip(labels, predictions, strict=True))
    true_positive_count = confusion_matrix[True, True]
    true_negative_count = confusion_matrix[False, False]
    expected_recall = true_positive_count / (true_positive_count + confusion_matrix[True, False])
    expected_precision = true_positive_count / (true_positive_count + confusion_matrix[False, True])
    expected_specificity = true_negative_count / (true_negative_count + confusion_matrix[False, True])
    metrics = calibrate_predictions(labels, predictions).metrics_by_dataset["dataset"]
    assert metrics.balanced_accuracy == pytest.approx((expected_recall + expected_specificity) / 2)
    assert (metrics.precision, metrics.recall) == pytest.approx((expected_precision, expected_recall))
    assert metrics.coverage == pytest.approx(0.95)
    assert metrics.confidence_interval[0] < metrics.balanced_accuracy < metrics.confidence_interval[1]


def test_calibrate_withholds_metrics_below_min_coverage():
    calibration_result = calibrate_predictions([True, False, True], [True, False, None])
    assert calibration_result.metrics_by_dataset["dataset"].recall is None
    assert calibration_result.mean_balanced_accuracy is None
    assert "1 judgements failed" in str(calibration_result)


def test_calibrate_omits_balanced_accuracy_for_single_class():
    metrics = calibrate_predictions([False, False], [False, False]).metrics_by_dataset["dataset"]
    assert (metrics.balanced_accuracy, metrics.precision, metrics.recall, metrics.coverage) == (None, None, None, 1)


def test_command_writes_metrics_and_verdicts_for_csv(csv_arguments, tmp_path, capsys):
    output_arguments = [f"--output={tmp_path / 'metrics.json'}", f"--verdicts={tmp_path / 'rows.jsonl'}"]
    assert main([*csv_arguments, *output_arguments]) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())["sets"]["checked.csv"]
    assert metrics.pop("interval") == pytest.approx([0, 1], abs=0.01)
    assert metrics == {
        "responses": 3,
        "documents": 1,
        "hallucinated": 2,
        "coverage": 1,
        "balanced_accuracy": 0.75,
        "precision": 1,
        "recall": 0.5,
    }
    rows = read_jsonl(tmp_path / "rows.jsonl")
    assert [(row["hallucinated"], row["verdict"]) for row in rows] == [(False, False), (True, True), (True, False)]
    captured_output = capsys.readouterr()
    assert "0.750" in captured_output.out
    assert "skipped 1 rows" in captured_output.err


def test_command_uses_llm_judge(csv_arguments, tmp_path):
    with serve_mock_llm(lambda request: "Yes" if "three cats" in request.prompt else "No") as endpoint:
        llm_arguments = [f"--llm_url={endpoint.url}", "--llm_model=mock", f"--llm_cache={tmp_path / 'cache'}"]
        output_argument = f"--output={tmp_path / 'metrics.json'}"
        assert main([*csv_arguments, "--judge=llm-yes-no", *llm_arguments, output_argument]) == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["mean_balanced_accuracy"] == 1


@pytest.mark.parametrize(
    ("row", "argument", "expected_message"),
    [
        ({"context": "a", "response": "b", "hallucinated": "maybe"}, "--seed=0", "rows.jsonl:1: 'hallucinated' must"),
        ({"context": "a", "response": "b"}, "--seed=0", "--columns=hallucinated="),
        ({"source": "a", "prediction": "b", "entities": [3]}, "--seed=0", "does not match the schema of XEnt"),
        ({"context": "a", "response": "b", "hallucinated": None}, "--split=all", "no labelled rows"),
        ({}, "--split=train", "unknown split"),
        ({}, "--limit=0", "--limit"),
        ({}, "--verdicts=rows.jsonl", "is the input"),
        ({}, "--output=metrics.csv", ".json"),
    ],
)
def test_command_rejects_invalid_input(tmp_path, monkeypatch, capsys, row, argument, expected_message):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", [row])
    assert main(["--data=rows.jsonl", argument]) == 1
    assert expected_message in capsys.readouterr().err


def test_load_labelled_joins_ragtruth_files(tmp_path):
    source_rows = [
        {"source_id": "1", "source": "CNN/DM", "source_info": "An article."},
        {"source_id": "2", "source": "MARCO", "source_info": {"question": "Why?", "passages": "Because."}},
    ]
    response_rows = [
        {"source_id": "2", "response": "No reason.", "labels": [{"text": "No"}]},
        {"source_id": "1", "response": "A summary.", "labels": []},
    ]
    write_jsonl(tmp_path / "source_info.jsonl", source_rows)
    write_jsonl(tmp_path / "response.jsonl", response_rows)
    examples = load_labelled([tmp_path], split="all")
    assert [(example.dataset_name, example.claim, example.is_hallucinated) for example in examples] == [
        ("RAGTruth QA", Claim("Because.", "No reason.", "Why?"), True),
        ("RAGTruth summaries", Claim("An article.", "A summary."), False),
    ]


@pytest.mark.parametrize(
    ("row_fields", "expected_dataset_name", "expected_label"),
    [
        ({"source": "D.", "summary": "R.", "annotations": [{"label": ["Unwanted.Extrinsic"]}]}, "FaithBench", True),
        ({"source": "D.", "summary": "R.", "annotations": [{"label": ["Benign"]}]}, "FaithBench", False),
        ({"doc": "D.", "summary": "R.", "label": 0, "edit_types": []}, "SummEdits", True),
        ({"doc": "D.", "summary": "R.", "label": 1, "edit_types": []}, "SummEdits", False),
        ({"source": "D.", "prediction": "R.", "entities": [{"label": "Factual Hallucination"}]}, "XEnt", True),
        ({"source": "D.", "prediction": "R.", "entities": [{"label": "Non-hallucinated"}]}, "XEnt", False),
        (
            {"article": "D.", "summary_sentences": [{"sentence": "R.", "responses": [{"response": "no"}]}]},
            "QAGS",
            True,
        ),
    ],
)
def test_load_labelled_detects_published_schema(tmp_path, row_fields, expected_dataset_name, expected_label):
    write_jsonl(tmp_path / "rows.jsonl", [row_fields])
    [example] = load_labelled([tmp_path], split="all")
    assert (example.dataset_name, example.is_hallucinated) == (expected_dataset_name, expected_label)
    assert example.claim == Claim("D.", "R.")


@pytest.mark.parametrize(
    ("directory_name", "expected_response_count", "expected_positive_count"),
    [("ragtruth", 1572, 626), ("faithbench", 450, 274), ("summedits", 1413, 868)],
)
def test_load_labelled_splits_published_dataset_by_document(
    public_data, directory_name, expected_response_count, expected_positive_count
):
    test_examples = load_labelled([public_data / directory_name], split="auto")
    development_examples = load_labelled([public_data / directory_name], split="development")
    all_examples = test_examples + development_examples
    assert len(all_examples) == expected_response_count
    assert sum(example.is_hallucinated for example in all_examples) == expected_positive_count
    test_contexts = {example.claim.context for example in test_examples}
    assert test_contexts.isdisjoint(example.claim.context for example in development_examples)


def test_load_labelled_sample_is_determined_by_seed(public_data):
    samples = [load_labelled([public_data / "qags"], limit=20, seed=seed) for seed in (0, 0, 1)]
    assert len(samples[0]) == 20
    assert samples[0] == samples[1] != samples[2]


def test_builtin_judge_meets_accuracy_target_on_test_split(public_data):
    relative_paths = ["ragtruth/ragtruth_qa.jsonl", "ragtruth/ragtruth_summary.jsonl", "xent"]
    calibration_result = calibrate(
        load_judge("builtin"), load_labelled([public_data / relative_path for relative_path in relative_paths])
    )
    assert list(calibration_result.metrics_by_dataset) == ["RAGTruth QA", "RAGTruth summaries", "XEnt"]
    assert calibration_result.mean_balanced_accuracy >= 0.70
