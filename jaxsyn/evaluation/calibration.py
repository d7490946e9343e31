"""Classification metrics of a judge against ground-truth labels. The positive class is "hallucinated"."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxsyn import progress
from jaxsyn.errors import UserError
from jaxsyn.evaluation import labeled_datasets, statistics
from jaxsyn.evaluation.labeled_datasets import LabeledExample
from jaxsyn.grounding.response_metrics import MIN_COVERAGE
from jaxsyn.grounding.verdicts import Judge, Verdict

SPLITS = ("auto", "training", "test", "development", "all")
_BATCH_SIZE = 64

Prediction = tuple[LabeledExample, Verdict]


@dataclasses.dataclass(frozen=True)
class ClassificationMetrics:
    """A judge's metrics on one dataset. A metric is None if it is undefined or `coverage` is below `MIN_COVERAGE`.

    Attributes:
        response_count: The number of labeled responses.
        document_count: The number of distinct contexts.
        positive_count: The number of responses labeled as hallucinated.
        coverage: The fraction of responses that have a verdict.
        balanced_accuracy: The mean of recall and specificity.
        confidence_interval: The 95% interval of `balanced_accuracy`, clustered by document.
        precision: The fraction of flagged responses that are labeled as hallucinated.
        recall: The fraction of hallucinated responses that are flagged.
    """

    response_count: int
    document_count: int
    positive_count: int
    coverage: float
    balanced_accuracy: float | None = None
    confidence_interval: tuple[float, float] | None = None
    precision: float | None = None
    recall: float | None = None

    def to_json(self) -> dict[str, Any]:
        """Returns the metrics under their keys in the output file."""
        return {
            "responses": self.response_count,
            "documents": self.document_count,
            "hallucinated": self.positive_count,
            "coverage": self.coverage,
            "balanced_accuracy": self.balanced_accuracy,
            "interval": self.confidence_interval,
            "precision": self.precision,
            "recall": self.recall,
        }


@dataclasses.dataclass(frozen=True)
class CalibrationResult:
    """A judge's predictions and its metrics on each dataset. `str()` formats the metrics as a table."""

    judge_name: str
    metrics_by_dataset: dict[str, ClassificationMetrics]
    predictions: list[Prediction] = dataclasses.field(repr=False)

    @property
    def mean_balanced_accuracy(self) -> float | None:
        """The unweighted mean over datasets, or None if any dataset has no balanced accuracy."""
        all_metrics = self.metrics_by_dataset.values()
        accuracies = [metrics.balanced_accuracy for metrics in all_metrics if metrics.balanced_accuracy is not None]
        return sum(accuracies) / len(accuracies) if accuracies and len(accuracies) == len(all_metrics) else None

    def to_json(self) -> dict[str, Any]:
        """Returns the contents of the `--output` file."""
        return {
            "version": 1,
            "judge": self.judge_name,
            "mean_balanced_accuracy": self.mean_balanced_accuracy,
            "sets": {dataset_name: metrics.to_json() for dataset_name, metrics in self.metrics_by_dataset.items()},
        }

    def to_rows(self) -> list[dict[str, Any]]:
        """Returns one row per response, with its label and the judge's verdict."""
        return [
            {
                "set": example.dataset_name,
                "where": example.source_location,
                **dataclasses.asdict(example.claim),
                "hallucinated": example.is_hallucinated,
                "verdict": verdict.hallucinated,
                "ungrounded": [dataclasses.asdict(span) for span in verdict.ungrounded],
                "error": verdict.error,
                **({} if verdict.probability is None else {"probability": verdict.probability}),
            }
            for example, verdict in self.predictions
        ]

    def __str__(self) -> str:
        table_rows = [["Dataset", "Responses", "Hallucinated", "Balanced accuracy", "Precision", "Recall", "Coverage"]]
        for dataset_name, metrics in self.metrics_by_dataset.items():
            accuracy_text = _format_fraction(metrics.balanced_accuracy)
            if metrics.confidence_interval:
                accuracy_text += " ({:.2f} to {:.2f})".format(*metrics.confidence_interval)
            count_cells = [str(metrics.response_count), str(metrics.positive_count)]
            fraction_cells = map(_format_fraction, (metrics.precision, metrics.recall, metrics.coverage))
            table_rows.append([dataset_name, *count_cells, accuracy_text, *fraction_cells])
        column_widths = [max(map(len, column)) for column in zip(*table_rows, strict=True)]
        lines = [f"Judge: {self.judge_name}"]
        lines += ["  ".join(map(str.ljust, table_row, column_widths)).rstrip() for table_row in table_rows]
        if len(self.metrics_by_dataset) > 1:
            lines.append(f"Mean balanced accuracy: {_format_fraction(self.mean_balanced_accuracy)}")
        if error_messages := [verdict.error for _, verdict in self.predictions if verdict.hallucinated is None]:
            lines.append(
                f"{len(error_messages)} judgements failed and are excluded; a dataset's metrics are withheld below "
                f"{MIN_COVERAGE:.0%} coverage. First error: {error_messages[0]}"
            )
        return "\n".join(lines)


def load_labelled(
    sources: Sequence[str | Path],
    *,
    split: str = "auto",
    limit: int | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
) -> list[LabeledExample]:
    """Returns the labeled examples of `sources`, grouped by dataset.

    Args:
        sources: Files, directories or Hub datasets.
        split: One of `SPLITS`. "auto" selects all rows of a user's table and the test split of a published dataset,
            because the built-in judge was tuned on the development split. "training" selects all rows of a user's table
            and the development split of a published dataset.
        limit: The size of a random sample from each dataset, or None for all examples.
        seed: The seed of the random sample.
        columns: Maps field names to the column names of a user's table.
    """
    if split not in SPLITS:
        raise UserError(f"unknown split {split!r}: --split must be one of {', '.join(SPLITS)}")
    if limit is not None and limit < 1:
        raise UserError(f"--limit must be at least 1, not {limit}")
    examples_by_dataset: dict[str, list[LabeledExample]] = {}
    for data_source in sources:
        all_examples = labeled_datasets.read_labeled_examples(data_source, columns)
        examples = [example for example in all_examples if _is_in_split(example, split)]
        if not examples:
            split_hint = "" if split == "all" else f" with --split={split}; use --split=all"
            raise UserError(f"{data_source}: no labelled rows{split_hint}")
        for example in examples:
            examples_by_dataset.setdefault(example.dataset_name, []).append(example)
    sampled_examples = []
    for examples in examples_by_dataset.values():
        sample_size = min(limit or len(examples), len(examples))
        sampled_indices = random.Random(seed).sample(range(len(examples)), sample_size)
        sampled_examples += [examples[example_index] for example_index in sorted(sampled_indices)]
    return sampled_examples


def calibrate(judge: Judge, rows: Sequence[LabeledExample]) -> CalibrationResult:
    """Runs `judge` on `rows` and returns its classification metrics for each dataset."""
    predictions: list[Prediction] = []
    with progress.create_progress_bar(len(rows), "response") as progress_bar:
        for start_index in range(0, len(rows), _BATCH_SIZE):
            batch = rows[start_index : start_index + _BATCH_SIZE]
            predictions += zip(batch, judge.judge([example.claim for example in batch]), strict=True)
            progress_bar.update(len(batch))
    return summarize_predictions(judge.name, predictions)


def summarize_predictions(judge_name: str, predictions: list[Prediction]) -> CalibrationResult:
    """Returns the classification metrics of `predictions` for each dataset."""
    predictions_by_dataset: dict[str, list[Prediction]] = {}
    for example, verdict in predictions:
        predictions_by_dataset.setdefault(example.dataset_name, []).append((example, verdict))
    metrics_by_dataset = {
        dataset_name: _compute_classification_metrics(dataset_predictions)
        for dataset_name, dataset_predictions in predictions_by_dataset.items()
    }
    return CalibrationResult(judge_name, metrics_by_dataset, predictions)


def _is_in_split(example: LabeledExample, split_name: str) -> bool:
    if split_name == "auto":
        split_name = "test" if example.is_published else "all"
    elif split_name == "training":
        split_name = "development" if example.is_published else "all"
    return split_name in ("all", labeled_datasets.assign_split(example.claim.context))


def _compute_classification_metrics(predictions: Sequence[Prediction]) -> ClassificationMetrics:
    valid_predictions = [(example, verdict) for example, verdict in predictions if verdict.hallucinated is not None]
    metrics = ClassificationMetrics(
        response_count=len(predictions),
        document_count=len({example.claim.context for example, _ in predictions}),
        positive_count=sum(example.is_hallucinated for example, _ in predictions),
        coverage=len(valid_predictions) / len(predictions),
    )
    if metrics.coverage < MIN_COVERAGE:
        return metrics
    recall = _estimate_class_accuracy(valid_predictions, class_label=True)
    specificity = _estimate_class_accuracy(valid_predictions, class_label=False)
    balanced_accuracy = statistics.average_estimates([recall, specificity]) if recall and specificity else None
    flagged_labels = [example.is_hallucinated for example, verdict in valid_predictions if verdict.hallucinated]
    return dataclasses.replace(
        metrics,
        balanced_accuracy=balanced_accuracy.value if balanced_accuracy else None,
        confidence_interval=balanced_accuracy.compute_interval() if balanced_accuracy else None,
        precision=sum(flagged_labels) / len(flagged_labels) if flagged_labels else None,
        recall=recall.value if recall else None,
    )


def _estimate_class_accuracy(predictions: Sequence[Prediction], *, class_label: bool) -> statistics.Estimate | None:
    class_predictions = [
        (example, verdict) for example, verdict in predictions if example.is_hallucinated == class_label
    ]
    if not class_predictions:
        return None
    correctness_flags = [verdict.hallucinated == class_label for _, verdict in class_predictions]
    return statistics.estimate_proportion(
        correctness_flags, [example.claim.context for example, _ in class_predictions]
    )


def _format_fraction(fraction: float | None) -> str:
    return "–" if fraction is None else f"{fraction:.3f}"
