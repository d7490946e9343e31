"""The report's plots, rendered as SVG."""

import dataclasses
import io
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from jaxsyn.evaluation.reporting import tables
from jaxsyn.evaluation.reporting.training_curves import TrainingCurves
from jaxsyn.evaluation.results import NAMES_TASK, Results, get_task_title

_BASELINE_COLOR = "#7b8494"
_COLORBLIND_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#5b3f99")
_TEXT_COLOR = "#46505f"
_GRID_COLOR = "#e3e6eb"
_HALF_PAGE_WIDTH_INCHES = 5.4
_FULL_PAGE_WIDTH_INCHES = 2.08 * _HALF_PAGE_WIDTH_INCHES
_MATPLOTLIB_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxsyn",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.edgecolor": "#b9bfc9",
    "grid.color": _GRID_COLOR,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _TEXT_COLOR),
}

IntervalGetter = Callable[[Results], tuple[float, ...] | None]  # returns (estimate, lower limit, upper limit)


@dataclasses.dataclass(frozen=True)
class Plot:
    """A rendered plot with its caption."""

    title: str
    note: str
    svg: str
    is_full_width: bool = False


def assign_system_colors(results: Results) -> dict[str, str]:
    """Returns a hex color for each system label. The baseline is gray."""
    candidate_labels = [system_label for system_label in results["systems"] if system_label != results["baseline"]]
    candidate_colors = {
        system_label: _COLORBLIND_PALETTE[candidate_index % len(_COLORBLIND_PALETTE)]
        for candidate_index, system_label in enumerate(candidate_labels)
    }
    return {system_label: candidate_colors.get(system_label, _BASELINE_COLOR) for system_label in results["systems"]}


def draw_plots(results: Results, curves_by_system: Mapping[str, TrainingCurves]) -> list[Plot]:
    """Returns the plots that apply to `results`, without legends, because the HTML page has a shared legend."""
    if len(results["systems"]) == len(results["tasks"]) == 1 and not curves_by_system:
        return []  # each plot would have one point
    import matplotlib

    system_colors = assign_system_colors(results)
    real_task_sections = {
        task_name: section for task_name, section in results["tasks"].items() if task_name != NAMES_TASK
    }
    with matplotlib.rc_context(_MATPLOTLIB_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser renders the text with its own fonts
        plots = [_plot_hallucination_rates(results, system_colors)]
        if len(system_colors) > 1:
            plots.append(_plot_rate_differences(results, system_colors))
        if real_task_sections and len(system_colors) > 1:
            plots.append(_plot_entity_counts(real_task_sections, system_colors))
        if NAMES_TASK in results["tasks"]:
            plots.append(_plot_names_errors(results["tasks"][NAMES_TASK], system_colors))
        if curves_by_system:
            plots.append(_plot_training_curves(curves_by_system, system_colors, is_full_width=len(plots) % 2 == 0))
    return plots


def _plot_hallucination_rates(results: Results, system_colors: Mapping[str, str]) -> Plot:
    def get_interval(system_results: Results) -> tuple[float, ...] | None:
        confidence_limits = system_results["hallucination_interval"]
        return confidence_limits and (system_results["hallucination_rate"], *confidence_limits)

    figure, axes = _draw_intervals(results, system_colors, get_interval)
    axes.set_xlim(0, min(axes.get_xlim()[1], 101))
    axes.set_xlabel("Responses with a hallucination (%)")
    return Plot("Hallucination rate", "With 95% intervals. Lower is better.", _render_svg(figure))


def _plot_rate_differences(results: Results, system_colors: Mapping[str, str]) -> Plot:
    def get_interval(system_results: Results) -> tuple[float, ...] | None:
        difference = system_results["differences"].get("hallucination_rate")
        return difference and (difference["value"], difference["low"], difference["high"])

    candidate_colors = {
        system_label: color for system_label, color in system_colors.items() if system_label != results["baseline"]
    }
    figure, axes = _draw_intervals(results, candidate_colors, get_interval)
    axes.axvline(0, color=_TEXT_COLOR, linewidth=1, zorder=1)
    axis_limit = max(map(abs, axes.get_xlim()))
    axes.set_xlim(-axis_limit, axis_limit)
    axes.set_xlabel("Change in the hallucination rate (points)")
    note = "Paired 95% intervals. An interval that includes zero means no detectable change."
    return Plot("Change from the baseline", note, _render_svg(figure))


def _draw_intervals(
    results: Results, system_colors: Mapping[str, str], get_interval: IntervalGetter
) -> tuple[Any, Any]:
    """Returns the figure and axes of a forest plot, with a row per section and an interval per system."""
    sections = tables.get_sections(results)
    figure = _create_figure(max(1.9, 0.7 + len(sections) * (0.22 + 0.13 * len(results["systems"]))))
    axes = figure.subplots()
    for row_index, section in enumerate(sections.values()):
        for system_index, (system_label, color) in enumerate(system_colors.items()):
            if interval := get_interval(section["systems"][system_label]):
                point_estimate, lower_limit, upper_limit = (100 * fraction for fraction in interval)
                y_position = row_index + 0.64 * ((system_index + 0.5) / len(system_colors) - 0.5)
                axes.plot([lower_limit, upper_limit], [y_position] * 2, color=color, linewidth=2.2, alpha=0.55)
                axes.plot(point_estimate, y_position, "o", color=color, markersize=5.5, clip_on=False)
    axes.set_yticks(
        range(len(sections)), [section_title.replace(" without", "\nwithout") for section_title in sections]
    )
    axes.set_ylim(len(sections) - 0.5, -0.5)
    axes.grid(axis="x")
    axes.spines["left"].set_visible(False)
    return figure, axes


def _plot_entity_counts(task_sections: Mapping[str, Results], system_colors: Mapping[str, str]) -> Plot:
    column_count = min(len(task_sections), 3)
    row_count = math.ceil(len(task_sections) / column_count)
    figure = _create_figure(0.5 + 2.1 * row_count)
    for subplot_number, (task_name, section) in enumerate(task_sections.items(), 1):
        axes = figure.add_subplot(row_count, column_count, subplot_number, title=get_task_title(task_name))
        for system_label, system_results in section["systems"].items():
            point = system_results["grounded"], system_results["ungrounded"]
            axes.plot(*point, "o", color=system_colors[system_label], markersize=7, clip_on=False, zorder=3)
            if "differences" not in system_results:
                axes.plot([0, point[0]], [0, point[1]], "--", color=_BASELINE_COLOR, linewidth=1)
        x_limit, y_limit = (
            1.2 * max(system_results[metric_name] for system_results in section["systems"].values()) or 1
            for metric_name in ("grounded", "ungrounded")
        )
        axes.set(xlim=(0, x_limit), ylim=(0, y_limit))
        axes.locator_params(nbins=3)
        axes.grid()
    figure.supxlabel("Grounded entities per response", fontsize=9)
    figure.supylabel("Ungrounded", fontsize=9)
    note = "Lower right is better. On the dashed line, both counts decrease in proportion."
    return Plot("Grounded against ungrounded", note, _render_svg(figure))


def _plot_names_errors(section: Results, system_colors: Mapping[str, str]) -> Plot:
    figure = _create_figure(2.6)
    axes = figure.subplots()
    bar_width = 0.72 / len(system_colors)
    for system_index, (system_label, system_results) in enumerate(section["systems"].items()):
        rates = [1 - system_results["exact_match"], system_results["hallucination_rate"], system_results["empty_rate"]]
        x_positions = [group_index - 0.36 + (system_index + 0.5) * bar_width for group_index in range(3)]
        bars = axes.bar(x_positions, [100 * rate for rate in rates], 0.9 * bar_width, color=system_colors[system_label])
        axes.bar_label(bars, fmt="%.0f", padding=2, size=8)
    axes.set_xticks(range(3), ["Inexact match", "New name", "No name"])
    axes.set(ylim=(0, 108), ylabel="Replies (%)")
    axes.grid(axis="y")
    return Plot("Names retrieval", "As SynTra's Figure 2, on held-out lists. Lower is better.", _render_svg(figure))


def _plot_training_curves(
    curves_by_system: Mapping[str, TrainingCurves], system_colors: Mapping[str, str], *, is_full_width: bool
) -> Plot:
    loss_names = list(dict.fromkeys(loss_name for curves in curves_by_system.values() for loss_name in curves))
    figure = _create_figure(2.4, _FULL_PAGE_WIDTH_INCHES if is_full_width else _HALF_PAGE_WIDTH_INCHES)
    for axes, loss_name in zip(figure.subplots(1, len(loss_names), squeeze=False)[0], loss_names, strict=True):
        for system_label, curves in curves_by_system.items():
            if points := curves.get(loss_name):
                steps, losses = zip(*points, strict=True)
                marker = "o" if len(points) < 10 else ""
                axes.plot(steps, losses, color=system_colors[system_label], linewidth=1.2, marker=marker, markersize=3)
        axes.set_title("Loss" if loss_name == "loss" else loss_name.upper())
        axes.locator_params(nbins=4)
        axes.grid()
    figure.supxlabel("Step", fontsize=9)
    note = "Each checkpoint's training loss. Losses of different objectives are not comparable."
    return Plot("Training", note, _render_svg(figure), is_full_width)


def _create_figure(height_inches: float, width_inches: float = _HALF_PAGE_WIDTH_INCHES) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width_inches, height_inches), layout="constrained")


def _render_svg(figure: Any) -> str:
    svg_buffer = io.StringIO()
    figure.savefig(svg_buffer, format="svg", transparent=True, metadata={"Date": None})
    return svg_buffer.getvalue()
