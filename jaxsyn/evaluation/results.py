"""Aggregation of scored responses into the contents of results.json."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.evaluation import statistics, verdict
from jaxsyn.evaluation.statistics import Estimate
from jaxsyn.evaluation.verdict import Comparison
from jaxsyn.grounding.response_metrics import JUDGE_METRIC_NAMES, METRICS, MIN_COVERAGE, MetricAccumulator, ScoredRow
from jaxsyn.storage import versioned_json

FORMAT_VERSION = 1
NAMES_TASK = "names"
EXACT_CHECK_NAME = "exact"  # "judge" in the results of the names task alone, which runs no judge
_TASK_TITLES = {NAMES_TASK: "Names", "msmarco": "MS MARCO", "qmsum": "QMSum", "aci": "ACI-Bench", "squad": "SQuAD"}

Results = dict[str, Any]
RowsBySystem = Mapping[str, Sequence[ScoredRow]]  # every system has the same examples in the same order


@dataclasses.dataclass(frozen=True)
class _SystemSummary:
    """One system's aggregates on one task, or their average over tasks. `comparison` is None for the baseline."""

    means: dict[str, float | None]
    counts: dict[str, int]
    hallucination_rate: Estimate | None
    standard_error: float | None
    comparison: Comparison | None


def aggregate_results(
    rows_by_task: Mapping[str, RowsBySystem],
    baseline_label: str,
    bleu_by_task: Mapping[str, Mapping[str, float]] | None = None,
) -> Results:
    """Returns `examples` and `systems` averaged over tasks, and the same keys for each task under `tasks`.

    The names task is a training task, so its results overstate generalization. If there are other tasks too,
    `without_names` contains the average over those tasks. `bleu_by_task` has each system's BLEU, which is not a mean
    over rows.
    """
    summaries_by_task = {
        task_name: _summarize_systems(rows_by_system, baseline_label)
        for task_name, rows_by_system in rows_by_task.items()
    }
    for task_name, bleu_by_system in (bleu_by_task or {}).items():
        for system_label, bleu_score in bleu_by_system.items():
            summaries_by_task[task_name][system_label].means["bleu"] = bleu_score
    task_sections = {task_name: _build_section(summaries) for task_name, summaries in summaries_by_task.items()}

    def build_average_section(task_names: Sequence[str]) -> Results:
        average_summaries = {
            system_label: _average_summaries([summaries_by_task[task_name][system_label] for task_name in task_names])
            for system_label in rows_by_task[task_names[0]]
        }
        section = _build_section(average_summaries)
        _append_task_regressions(section, {task_name: task_sections[task_name] for task_name in task_names})
        return section

    results = build_average_section(list(rows_by_task)) | {"tasks": task_sections}
    if NAMES_TASK in rows_by_task and len(rows_by_task) > 1:
        results["without_names"] = build_average_section(
            [task_name for task_name in rows_by_task if task_name != NAMES_TASK]
        )
        for system_label, system_results in results["systems"].items():
            if system_label != baseline_label:
                verdict_without_names = results["without_names"]["systems"][system_label]["verdict"]
                system_results["explanation"] += (
                    f" This average includes the synthetic names task. Without it: {verdict_without_names}."
                )
    return results


def aggregate_groups(rows_by_system: RowsBySystem, baseline_label: str) -> dict[str, Results]:
    """Returns `examples` and `systems` for each value of the rows' `group`, largest group first."""
    rows_by_group: dict[str, dict[str, list[ScoredRow]]] = {}
    for system_label, rows in rows_by_system.items():
        for row in rows:
            if "group" in row:
                rows_by_group.setdefault(row["group"], {}).setdefault(system_label, []).append(row)
    sorted_groups = sorted(rows_by_group, key=lambda group: (-len(rows_by_group[group][baseline_label]), group))
    return {group: _build_section(_summarize_systems(rows_by_group[group], baseline_label)) for group in sorted_groups}


def read_results(workdir: str | Path) -> Results:
    """Returns the contents of results.json in the evaluation workdir `workdir`."""
    results_path = Path(workdir).expanduser() / "results.json"
    try:
        return versioned_json.read_versioned_json(
            results_path, version=FORMAT_VERSION, remedy_hint="rerun jaxsyn evaluate"
        )
    except FileNotFoundError:
        raise UserError(f"{workdir} has no results.json; specify a workdir written by jaxsyn evaluate") from None


def get_task_title(task_name: str) -> str:
    """Returns the display name of `task_name`."""
    return _TASK_TITLES.get(task_name, task_name.capitalize())


def classify_outcome(is_baseline_hallucinated: bool | None, is_candidate_hallucinated: bool | None) -> str:
    """Returns "improved", "regressed", "both", "neither" or "unjudged" for one example's pair of verdicts."""
    if is_baseline_hallucinated is None or is_candidate_hallucinated is None:
        return "unjudged"
    if is_baseline_hallucinated:
        return "both" if is_candidate_hallucinated else "improved"
    return "regressed" if is_candidate_hallucinated else "neither"


def _summarize_systems(rows_by_system: RowsBySystem, baseline_label: str) -> dict[str, _SystemSummary]:
    return {
        system_label: _summarize_system(
            rows, None if system_label == baseline_label else rows_by_system[baseline_label]
        )
        for system_label, rows in rows_by_system.items()
    }


def _summarize_system(rows: Sequence[ScoredRow], baseline_rows: Sequence[ScoredRow] | None) -> _SystemSummary:
    accumulator = MetricAccumulator()
    for row in rows:
        accumulator.add_row(row)
    means: dict[str, float | None] = {**accumulator.compute_means()}
    judged_rows = [row for row in rows if row["hallucinated"] is not None]
    counts = {
        "responses": len(rows),
        "judged": len(judged_rows),
        "hallucinated": sum(row["hallucinated"] for row in judged_rows),
        "no_response": sum("no_response" in row for row in rows),
    }
    hallucination_rate = standard_error = comparison = None
    if len(judged_rows) >= MIN_COVERAGE * len(rows):
        document_ids = [row["document"] for row in judged_rows]
        hallucination_rate = statistics.estimate_proportion([row["hallucinated"] for row in judged_rows], document_ids)
        standard_error = statistics.compute_standard_error(hallucination_rate.value, len(judged_rows))
    else:
        means |= dict.fromkeys(JUDGE_METRIC_NAMES)
    if baseline_rows is not None:
        outcomes = [
            classify_outcome(baseline_row["hallucinated"], row["hallucinated"])
            for baseline_row, row in zip(baseline_rows, rows, strict=True)
        ]
        counts |= {"fixed": outcomes.count("improved"), "made_worse": outcomes.count("regressed")}
        comparison = _compare_with_baseline(rows, baseline_rows)
    return _SystemSummary(means, counts, hallucination_rate, standard_error, comparison)


def _compare_with_baseline(rows: Sequence[ScoredRow], baseline_rows: Sequence[ScoredRow]) -> Comparison:
    differences = {}
    baseline_means = {}
    for metric_name, metric in METRICS.items():
        observations = [
            (baseline_row[metric.field_name], row[metric.field_name], row["document"])
            for baseline_row, row in zip(baseline_rows, rows, strict=True)
            if baseline_row.get(metric.field_name) is not None and row.get(metric.field_name) is not None
        ]
        min_observation_count = MIN_COVERAGE * len(rows) if metric_name in JUDGE_METRIC_NAMES else 1
        if len(observations) >= min_observation_count:
            baseline_values, candidate_values, document_ids = zip(*observations, strict=True)
            estimate_difference = (
                statistics.estimate_proportion_difference if metric.is_rate else statistics.estimate_mean_difference
            )
            differences[metric_name] = estimate_difference(baseline_values, candidate_values, document_ids)
            baseline_means[metric_name] = fmean(baseline_values)
    content_metric_name, content_metric_description = _select_content_metric(baseline_means)
    baseline_mean = baseline_means[content_metric_name]
    return Comparison(
        differences,
        baseline_hallucination_rate=baseline_means.get("hallucination_rate", math.nan),
        relative_content_change=differences[content_metric_name] / baseline_mean if baseline_mean else None,
        content_metric_description=content_metric_description,
    )


def _select_content_metric(baseline_means: Mapping[str, float]) -> tuple[str, str]:
    """Returns the name and description of the metric that measures the amount of content.

    Metrics based on gold answers take precedence, so that a shorter correct response is not a loss of content.
    """
    if "exact_match" in baseline_means:
        return "reference_recall", "the recall of the expected names"
    if baseline_means.get("answer_accuracy"):
        return "answer_accuracy", "correct answers"
    if baseline_means.get("grounded", 0) >= 1:
        return "grounded", "grounded entities"
    return "grounded_words", "distinct words from the context"


def _average_summaries(summaries: Sequence[_SystemSummary]) -> _SystemSummary:
    """Returns the macro average over tasks, as in SynTra's Table 1. A rate withheld on any task is withheld."""
    if len(summaries) == 1:
        return summaries[0]
    metric_names = dict.fromkeys(metric_name for summary in summaries for metric_name in summary.means)
    means = {
        metric_name: _reduce_values_if_complete(
            fmean, [summary.means[metric_name] for summary in summaries if metric_name in summary.means]
        )
        for metric_name in metric_names
    }
    hallucination_rates = [summary.hallucination_rate for summary in summaries]
    standard_errors = [summary.standard_error for summary in summaries]
    comparisons = [summary.comparison for summary in summaries if summary.comparison]
    return _SystemSummary(
        means=means,
        counts={
            count_name: sum(summary.counts[count_name] for summary in summaries) for count_name in summaries[0].counts
        },
        hallucination_rate=_reduce_values_if_complete(statistics.average_estimates, hallucination_rates),
        standard_error=_reduce_values_if_complete(
            lambda task_errors: math.hypot(*task_errors) / len(task_errors), standard_errors
        ),
        comparison=_average_comparisons(comparisons) if comparisons else None,
    )


def _average_comparisons(comparisons: Sequence[Comparison]) -> Comparison:
    differences = {}
    for metric_name in METRICS:
        estimates = [estimate for comparison in comparisons if (estimate := comparison.differences.get(metric_name))]
        if len(estimates) >= (len(comparisons) if metric_name in JUDGE_METRIC_NAMES else 1):
            differences[metric_name] = statistics.average_estimates(estimates)
    content_changes = [
        content_change for comparison in comparisons if (content_change := comparison.relative_content_change)
    ]
    metric_descriptions = dict.fromkeys(comparison.content_metric_description for comparison in comparisons)
    return Comparison(
        differences,
        baseline_hallucination_rate=fmean(comparison.baseline_hallucination_rate for comparison in comparisons),
        relative_content_change=statistics.average_estimates(content_changes) if content_changes else None,
        content_metric_description=" and ".join(metric_descriptions),
    )


def _reduce_values_if_complete(reduce_values: Callable[[list[Any]], Any], values: list[Any]) -> Any:
    return None if None in values else reduce_values(values)


def _append_task_regressions(average_section: Results, task_sections: Mapping[str, Results]) -> None:
    """Appends to each explanation in `average_section` the tasks whose negative verdict differs from the average's."""
    for system_label, system_results in average_section["systems"].items():
        for negative_verdict in (verdict.WORSE, verdict.LESS_CONTENT):
            task_titles = [
                get_task_title(task_name)
                for task_name, section in task_sections.items()
                if section["systems"][system_label].get("verdict") == negative_verdict
            ]
            if task_titles and system_results["verdict"] != negative_verdict:
                system_results["explanation"] += f" On {', '.join(task_titles)}: {negative_verdict}."


def _build_section(summaries: Mapping[str, _SystemSummary]) -> Results:
    results_by_system = {system_label: _serialize_summary(summary) for system_label, summary in summaries.items()}
    rank_keys = {
        system_label: _get_rank_key(system_results) for system_label, system_results in results_by_system.items()
    }
    for system_label, system_results in results_by_system.items():
        rank = 1 + sum(rank_key < rank_keys[system_label] for rank_key in rank_keys.values())
        system_results["rank"] = None if system_results["hallucination_rate"] is None else rank
    return {"examples": next(iter(results_by_system.values()))["responses"], "systems": results_by_system}


def _get_rank_key(system_results: Results) -> tuple[float, ...]:
    """Returns an ascending sort key. The hallucination rate alone would rank a system with empty responses first."""
    return (
        system_results["non_answer_rate"] > 0.5,
        system_results["hallucination_rate"] is None,
        system_results.get("verdict") in (verdict.LESS_CONTENT, verdict.WORSE),
        -(system_results["faithful_answer_rate"] or 0),
        system_results["non_answer_rate"],
    )


def _serialize_summary(summary: _SystemSummary) -> Results:
    system_results: Results = summary.means | summary.counts
    system_results["coverage"] = summary.counts["judged"] / summary.counts["responses"]
    system_results["hallucination_standard_error"] = summary.standard_error
    rate_estimate = summary.hallucination_rate
    system_results["hallucination_interval"] = list(rate_estimate.compute_interval()) if rate_estimate else None
    if summary.comparison:
        system_results["verdict"], system_results["explanation"] = verdict.determine_verdict(summary.comparison)
        system_results["differences"] = {
            metric_name: difference.to_json() for metric_name, difference in summary.comparison.differences.items()
        }
    return system_results
