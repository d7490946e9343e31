"""The tables of SynTra and of the entity-embellishment paper, each restricted to that paper's tasks."""

from collections.abc import Mapping

from jaxsyn.evaluation.reporting import tables
from jaxsyn.evaluation.reporting.tables import CellFormatter, Table
from jaxsyn.evaluation.results import NAMES_TASK, Results
from jaxsyn.grounding.response_metrics import format_metric

_SYNTRA_TASKS = ("msmarco", "qmsum", "aci")
_EMBELLISHMENT_TASK = "summaries"
PAPER_TASKS = (NAMES_TASK, *_SYNTRA_TASKS, _EMBELLISHMENT_TASK)
_MIN_OUTCOME_COUNT = 5  # of both outcomes, for the normal approximation behind "± standard error"
_MIN_BASELINE_ENTITY_COUNT = 30  # a percentage of fewer entities is dominated by noise


def build_paper_tables(results: Results) -> list[Table]:
    """Returns the papers' tables that apply to the tasks in `results`."""
    syntra_sections = tables.get_task_sections(results, _SYNTRA_TASKS)
    pivot_sections = dict(syntra_sections)
    if len(syntra_sections) > 1 and results["tasks"].keys() <= {NAMES_TASK, *_SYNTRA_TASKS}:
        pivot_sections["Average"] = tables.get_task_average_section(results)
    paper_tables = [
        _build_pivot_table(
            pivot_sections,
            _format_rate_with_standard_error,
            title="Hallucination rate (%)",
            note="SynTra's Table 1. Lower is better. ± is the binomial standard error; with fewer than "
            f"{_MIN_OUTCOME_COUNT} responses of either outcome, the 95% interval is shown instead.",
        ),
        tables.build_grouped_table(
            tables.get_task_sections(results, [NAMES_TASK]),
            {
                "Inexact match": lambda system_results: format_metric("exact_match", 1 - system_results["exact_match"]),
                "New name": tables.make_mean_formatter("hallucination_rate"),
                "No name": tables.make_mean_formatter("empty_rate"),
                "Change in exact match": tables.make_difference_formatter("exact_match"),
            },
            title="Names retrieval (%)",
            note="SynTra's Figure 2. Responses with no name cannot hallucinate, so they are reported too.",
        ),
        tables.build_similarity_table(syntra_sections, note="SynTra's Table 2. Higher is better."),
        tables.build_grouped_table(
            syntra_sections,
            {
                "Ungrounded": tables.make_mean_formatter("ungrounded"),
                "Grounded": tables.make_mean_formatter("grounded"),
                "Change in ungrounded": _make_entity_change_formatter("ungrounded"),
                "Change in grounded": _make_entity_change_formatter("grounded"),
            },
            title="Entities per response",
            note="SynTra's Table 3. Ungrounded entities should decrease more than grounded entities.",
        ),
        _build_pivot_table(
            pivot_sections,
            tables.make_mean_formatter("newline_rate"),
            title="Newline rate (%)",
            note="SynTra's Table 4. Names answers have no newline, so a decrease on other tasks indicates overfitting.",
        ),
        tables.build_grouped_table(
            tables.get_task_sections(results, [_EMBELLISHMENT_TASK]),
            {
                "ROUGE-L": tables.make_mean_formatter("rouge_l"),
                "Change in ROUGE-L": tables.make_difference_formatter("rouge_l"),
                "Judged consistent %": _format_consistency_rate,
            },
            title="ROUGE-L and consistency",
            note="The entity-embellishment paper's Table 1. Higher is better.",
        ),
    ]
    return [table for table in paper_tables if table.row_groups]


def _build_pivot_table(sections: Mapping[str, Results], format_cell: CellFormatter, *, title: str, note: str) -> Table:
    """Returns a table with a row per system and a column per section. It has no rows if `sections` is empty."""
    rows = [
        [system_label, *(format_cell(section["systems"][system_label]) for section in sections.values())]
        for system_label in next(iter(sections.values()), {"systems": ()})["systems"]
    ]
    return Table(title, note, ["System", *sections], {"": rows} if rows else {})


def _make_entity_change_formatter(metric_name: str) -> CellFormatter:
    """Returns a formatter of the paired difference, and of the relative change if the baseline has enough entities."""

    def format_cell(system_results: Results) -> str:
        difference = system_results.get("differences", {}).get(metric_name)
        cell_text = tables.format_difference(metric_name, difference)
        baseline_mean = system_results[metric_name] - difference["value"] if difference else 0
        if baseline_mean * system_results["responses"] < _MIN_BASELINE_ENTITY_COUNT:
            return cell_text
        return f"{cell_text}, {difference['value'] / baseline_mean:+z.0%}".replace("-", "−")

    return format_cell


def _format_rate_with_standard_error(system_results: Results) -> str:
    hallucinated_count = system_results["hallucinated"]
    rate = system_results["hallucination_rate"]
    if rate is None or min(hallucinated_count, system_results["judged"] - hallucinated_count) < _MIN_OUTCOME_COUNT:
        return tables.format_hallucination_rate(system_results)
    return f"{100 * rate:.1f} ± {100 * system_results['hallucination_standard_error']:.1f}"


def _format_consistency_rate(system_results: Results) -> str:
    hallucination_rate = system_results["hallucination_rate"]
    return "withheld" if hallucination_rate is None else f"{100 - 100 * hallucination_rate:.1f}"
