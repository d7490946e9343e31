"""Result tables as formatted cells, shared by the terminal output and the HTML report."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

from jaxsyn.evaluation.results import NAMES_TASK, Results, get_task_title
from jaxsyn.grounding.response_metrics import METRICS, format_metric

CellFormatter = Callable[[Results], str]  # formats one cell from one system's results

_EMPTY_CELL = "–"


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of formatted cells. `row_groups` maps each subheading to rows that start with their label."""

    title: str
    note: str
    header: list[str]
    row_groups: dict[str, list[list[str]]]


def get_sections(results: Results) -> dict[str, Results]:
    """Returns each task's section by title, then the average if there are several non-synthetic tasks."""
    sections = get_task_sections(results, results["tasks"])
    if len(results["tasks"].keys() - {NAMES_TASK}) > 1:
        average_title = "Average without Names" if NAMES_TASK in results["tasks"] else "Average"
        sections[average_title] = get_task_average_section(results)
    return sections


def get_task_sections(results: Results, task_names: Collection[str]) -> dict[str, Results]:
    """Returns the section of each of `task_names` that `results` has, by title."""
    return {
        get_task_title(task_name): section for task_name, section in results["tasks"].items() if task_name in task_names
    }


def get_task_average_section(results: Results) -> Results:
    """Returns the average over tasks, excluding the names task unless it is the only task in `results`."""
    return results.get("without_names", results)


def build_overview_table(results: Results) -> Table:
    """Returns the table of hallucination rates and answer rates. With several systems, its last column is the rank."""
    formatters = _make_rate_columns() | {"Words": make_mean_formatter("words")}
    if len(results["systems"]) > 1:
        formatters["Rank"] = lambda system_results: str(system_results["rank"] or _EMPTY_CELL)
    return build_grouped_table(
        get_sections(results),
        formatters,
        title="Overview",
        note="A faithful answer is not hallucinated, empty, a refusal, an echo of the query or a copy of the context.",
    )


def build_group_tables(results: Results) -> list[Table]:
    """Returns the breakdown of each task that has groups. With one system, each group is one row."""
    group_tables = []
    for section in results["tasks"].values():
        if "groups" not in section:
            continue
        table = build_grouped_table(
            section["groups"],
            _make_rate_columns(),
            title=f"By {section['group_by']}",
            note="Largest group first. The intervals are not widened for the number of groups.",
        )
        if len(results["systems"]) == 1:
            rows = [[subheading, *row[1:]] for subheading, [row] in table.row_groups.items()]
            table = dataclasses.replace(table, header=[section["group_by"], *table.header[1:]], row_groups={"": rows})
        group_tables.append(table)
    return group_tables


def build_detail_tables(results: Results, *, paper_task_names: Collection[str]) -> list[Table]:
    """Returns the tables of secondary metrics. The papers' tables cover ROUGE and entities for `paper_task_names`."""
    all_sections = get_task_sections(results, results["tasks"])
    other_sections = get_task_sections(results, results["tasks"].keys() - set(paper_task_names))
    detail_tables = [
        build_grouped_table(
            _filter_sections(all_sections, "answer_accuracy"),
            {"Correct": make_mean_formatter("answer_accuracy"), "Change": make_difference_formatter("answer_accuracy")},
            title="Answer accuracy (%)",
            note="Responses that contain a gold answer. An echo of the query or a copy of the context does not count.",
        ),
        build_grouped_table(
            all_sections,
            {
                **_make_mean_columns("empty_rate", "refusal_rate", "echo_rate", "context_copy_rate"),
                **_make_mean_columns("cut_off_rate", "copied"),
                "Fixed (n)": _make_count_formatter("fixed"),
                "Made worse (n)": _make_count_formatter("made_worse"),
            },
            title="Response types",
            note="Percentages of responses. A copied word is in an n-gram (n ≥ 4) that occurs in the context.",
        ),
        build_grouped_table(
            other_sections,
            {
                "Ungrounded": make_mean_formatter("ungrounded"),
                "Grounded": make_mean_formatter("grounded"),
                "Change in ungrounded": make_difference_formatter("ungrounded"),
                "Change in grounded": make_difference_formatter("grounded"),
            },
            title="Entities per response",
            note="An entity is grounded if the context or the query contains it.",
        ),
        build_similarity_table(other_sections, note="Higher is better."),
    ]
    return [table for table in detail_tables if table.row_groups]


def build_similarity_table(sections: Mapping[str, Results], *, note: str) -> Table:
    """Returns the table of BLEU and ROUGE for those of `sections` that have reference answers."""
    formatters = {
        "BLEU": make_mean_formatter("bleu"),
        **_make_mean_columns("rouge_1", "rouge_2", "rouge_l"),
        "Change in ROUGE-L": make_difference_formatter("rouge_l"),
    }
    return build_grouped_table(
        _filter_sections(sections, "rouge_l"), formatters, title="Similarity to the references", note=note
    )


def build_grouped_table(
    sections: Mapping[str, Results], formatters: Mapping[str, CellFormatter], *, title: str, note: str
) -> Table:
    """Returns a table with a row group per section, a row per system and a column per formatter that has a value."""
    all_system_results = list(
        itertools.chain.from_iterable(section["systems"].values() for section in sections.values())
    )
    formatters = {
        heading: format_cell
        for heading, format_cell in formatters.items()
        if any(format_cell(system_results) != _EMPTY_CELL for system_results in all_system_results)
    }
    row_groups = {
        f"{section_title} (n = {section['examples']:,})": [
            [system_label, *(format_cell(system_results) for format_cell in formatters.values())]
            for system_label, system_results in section["systems"].items()
        ]
        for section_title, section in sections.items()
    }
    return Table(title, note, ["System", *formatters], row_groups)


def format_difference(metric_name: str, difference: Mapping[str, float | None] | None) -> str:
    """Formats a serialized `Estimate` as "value (lower limit, upper limit)" with signs, omitting an empty interval."""
    if difference is None:
        return _EMPTY_CELL
    point_estimate, lower_limit, upper_limit = (
        format_metric(metric_name, difference[field_name], include_sign=True) for field_name in ("value", "low", "high")
    )
    return point_estimate if lower_limit == upper_limit else f"{point_estimate} ({lower_limit}, {upper_limit})"


def format_rate(rate: float | None, confidence_limits: Sequence[float] | None) -> str:
    """Formats `rate` as a percentage with its interval, which unlike a standard error is valid for 0 of 8 rows."""
    if rate is None or confidence_limits is None:
        return "withheld"
    return f"{100 * rate:.1f} ({100 * confidence_limits[0]:.1f}, {100 * confidence_limits[1]:.1f})"


def format_hallucination_rate(system_results: Results) -> str:
    """Formats one system's hallucination rate with its 95% interval."""
    return format_rate(system_results["hallucination_rate"], system_results["hallucination_interval"])


def make_mean_formatter(metric_name: str) -> CellFormatter:
    """Returns the formatter of a system's mean of `metric_name`."""
    return lambda system_results: format_metric(metric_name, system_results.get(metric_name))


def make_difference_formatter(metric_name: str) -> CellFormatter:
    """Returns the formatter of a system's paired difference from the baseline in `metric_name`."""
    return lambda system_results: format_difference(metric_name, system_results.get("differences", {}).get(metric_name))


def _make_rate_columns() -> dict[str, CellFormatter]:
    return {
        "Hallucinated % (95% interval)": format_hallucination_rate,
        "Change (95% interval)": make_difference_formatter("hallucination_rate"),
        "Faithful answers %": make_mean_formatter("faithful_answer_rate"),
        "Non-answers %": make_mean_formatter("non_answer_rate"),
    }


def _filter_sections(sections: Mapping[str, Results], metric_name: str) -> dict[str, Results]:
    """Returns the sections in which every system has `metric_name`."""
    return {
        section_title: section
        for section_title, section in sections.items()
        if all(metric_name in system_results for system_results in section["systems"].values())
    }


def _make_mean_columns(*metric_names: str) -> dict[str, CellFormatter]:
    return {METRICS[metric_name].title: make_mean_formatter(metric_name) for metric_name in metric_names}


def _make_count_formatter(count_name: str) -> CellFormatter:
    return lambda system_results: f"{system_results[count_name]:,}" if count_name in system_results else _EMPTY_CELL
