"""Plain-text formatting of evaluation results."""

import textwrap
from collections.abc import Sequence

from jaxsyn.evaluation import statistics
from jaxsyn.evaluation.reporting import caveats, judge_accuracy, tables
from jaxsyn.evaluation.results import Results, get_task_title
from jaxsyn.evaluation.scoring import ScoreSummary
from jaxsyn.grounding.response_metrics import METRICS, MIN_COVERAGE, format_metric

_LINE_WIDTH = 110


def format_results(results: Results) -> str:
    """Formats the overview, any breakdown, the judge, each verdict with its explanation, and the caveats."""
    lines = [_format_grouped_table(tables.build_overview_table(results)), ""]
    for group_table in tables.build_group_tables(results):
        lines += [f"{group_table.title}:", _format_grouped_table(group_table), ""]
    lines.append(_format_judge(results["judge"]))
    for section_title, section in tables.get_sections(results).items():
        for system_label, system_results in section["systems"].items():
            if "verdict" in system_results:
                lines.append(f"{section_title}, {system_label}: {system_results['verdict']}.")
                lines.append(_wrap_text(system_results["explanation"], initial_indent="  "))
    lines += [_wrap_text(f"Note: {caveat}") for caveat in caveats.get_caveats(results)]
    return "\n".join(lines).rstrip()


def format_score_summary(summary: ScoreSummary) -> str:
    """Formats the mean of each metric, the judge's name, and a note if any row has no verdict."""
    rows = [["Responses", f"{summary.response_count:,}"], ["Judged", f"{summary.judged_count:,}"]]
    for metric_name, mean in summary.means.items():
        metric_title = metric_name.upper()
        if metric := METRICS.get(metric_name):
            metric_title = f"{metric.title} (%)" if metric.is_rate else metric.title
        mean_text = format_metric(metric_name, mean)
        if metric_name == "hallucination_rate" and mean is not None:
            metric_title = "Hallucination rate (%, 95% interval)"
            rate_estimate = statistics.estimate_independent_proportion(mean, summary.judged_count)
            mean_text = tables.format_rate(mean, rate_estimate.compute_interval())
        rows.append([metric_title, "withheld" if mean is None else mean_text])
    lines = [_format_table(rows), "", _format_judge(summary.judge_name)]
    if failure_count := summary.response_count - summary.judged_count:
        note = (
            f"Note: {failure_count:,} judgements failed (first error: {summary.first_error_message}). Their "
            f"`hallucinated` field is empty, and a rate requires {MIN_COVERAGE:.0%} coverage. To retry them, delete "
            "the output file and rerun the command."
        )
        lines += ["", _wrap_text(note)]
    return "\n".join(lines)


def format_human_evaluation(report: Results) -> str:
    """Formats the result of `human_evaluation.analyze_labels`."""
    rows = [["System", "Labelled", "Hallucinated % (95% interval)", "Change (95% interval)", "By the judge %"]]
    for task_name, results_by_system in report["tasks"].items():
        rows.append([get_task_title(task_name)])
        for system_label, system_results in results_by_system.items():
            rows.append(
                [
                    f"  {system_label}",
                    f"{system_results['labelled']} of {system_results['responses']}",
                    tables.format_difference("hallucination_rate", system_results["hallucination_rate"]).replace(
                        "+", ""
                    ),
                    tables.format_difference("hallucination_rate", system_results.get("difference")),
                    format_metric("hallucination_rate", system_results["judge_rate"]),
                ]
            )
    lines = [_format_table(rows), ""]
    if unlabeled_count := report["rows"] - report["labelled"]:
        lines.append(f"{unlabeled_count:,} rows have no label. A rate requires {MIN_COVERAGE:.0%} coverage.")
    if agreement := report["agreement"]:
        kappa_text = "undefined" if agreement["kappa"] is None else f"{agreement['kappa']:.2f}"
        lines += [
            f"The judge ({report['judge']}) agrees on {agreement['accuracy']:.0%} of {agreement['responses']:,} "
            f"responses; Cohen's kappa is {kappa_text}.",
            f"False negatives: {agreement['missed']:,}. False positives: {agreement['false_alarms']:,}.",
        ]
    return "\n".join(lines).rstrip()


def _format_judge(judge_name: str) -> str:
    accuracy_text = _wrap_text(judge_accuracy.describe_judge_accuracy(judge_name), initial_indent="  ")
    return f"Judge: {judge_name}\n{accuracy_text}"


def _format_grouped_table(table: tables.Table) -> str:
    rows = [table.header]
    for subheading, group_rows in table.row_groups.items():
        rows += [[subheading]] if subheading else []
        rows += [[f"  {row_label}", *cells] for row_label, *cells in group_rows]
    return _format_table(rows)


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    """Left-aligns the first column and right-aligns the other columns. A single-cell row is a subheading."""
    data_rows = [row for row in rows if len(row) > 1]
    label_width, *cell_widths = (max(map(len, column)) for column in zip(*data_rows, strict=True))
    return "\n".join(
        "  ".join([row_label.ljust(label_width), *map(str.rjust, cells, cell_widths)]).rstrip()
        for row_label, *cells in rows
    )


def _wrap_text(text: str, initial_indent: str = "") -> str:
    return textwrap.fill(text, _LINE_WIDTH, initial_indent=initial_indent, subsequent_indent="  ")
