"""The writer of report.html, a self-contained page of bounded size with no scripts."""

import base64
import collections
import dataclasses
import itertools
import json
import random
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from jaxsyn.evaluation import verdict
from jaxsyn.evaluation.reporting import caveats, judge_accuracy, paper_tables, plots, tables, worst_responses
from jaxsyn.evaluation.reporting.training_curves import TrainingCurves
from jaxsyn.evaluation.reporting.worst_responses import RowKey
from jaxsyn.evaluation.results import Results, RowsBySystem, classify_outcome, get_task_title
from jaxsyn.grounding.response_metrics import ScoredRow, format_metric
from jaxsyn.storage import atomic_write

MAX_RESPONSE_COUNT = 480  # over all tasks and systems
_MAX_CHARACTER_COUNTS = {"context": 6000, "response": 4000, "query": 400}
_MAX_HIGHLIGHT_COUNT = 50  # per response

_OUTCOME_TITLES = {
    "improved": "Fixed",
    "regressed": "Made worse",
    "both": "Both hallucinate",
    "neither": "Neither does",
}
_VERDICT_CSS_CLASSES = {
    verdict.BETTER: "success",
    verdict.WORSE: "error",
    verdict.LESS_CONTENT: "warning",
    verdict.WITHHELD: "warning",
}
_BADGE_TEXTS = {
    "empty": "no answer",
    "refusal": "refusal",
    "echoes_query": "echoes the query",
    "copies_context": "copies the context",
    "cut_off": "truncated",
}


@dataclasses.dataclass(frozen=True)
class _ReportExample:
    """One example with every system's row, and every non-baseline system's outcome."""

    task_name: str
    rows_by_system: dict[str, ScoredRow]
    outcomes_by_system: dict[str, str]

    def get_row_keys(self) -> list[RowKey]:
        return [RowKey(self.task_name, row["example"], label) for label, row in self.rows_by_system.items()]


def write_report(
    workdir: Path,
    results: Results,
    rows_by_task: Mapping[str, RowsBySystem],
    *,
    candidate_labels: Sequence[str],
    curves_by_system: Mapping[str, TrainingCurves],
) -> None:
    """Writes report.html to `workdir`, whose responses.jsonl supplies the texts of the selected rows.

    Args:
        workdir: The evaluation's workdir.
        results: The contents of results.json.
        rows_by_task: The metric values of every row.
        candidate_labels: The systems whose worst responses are shown.
        curves_by_system: The training curves of the checkpoints.
    """
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxsyn.evaluation.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "truncate_text": _truncate_text,
        "encode_base64": _encode_base64,
        "get_task_title": get_task_title,
        "get_file_name": lambda source_location: Path(source_location).name,
    }
    environment.globals |= {
        "format_metric": format_metric,
        "split_into_segments": _split_into_segments,
        "verdict_css_classes": _VERDICT_CSS_CLASSES,
        "less_content_verdict": verdict.LESS_CONTENT,
    }
    baseline_label = results["baseline"]
    max_example_count = max(MAX_RESPONSE_COUNT // len(results["systems"]), 1)
    examples = _sample_examples(rows_by_task, baseline_label, max_example_count)
    worst_keys = worst_responses.select_worst_responses(rows_by_task, candidate_labels)
    sampled_keys = [row_key for example in examples for row_key in example.get_row_keys()]
    rows_by_key = _read_rows(workdir / "responses.jsonl", {*worst_keys, *sampled_keys})
    html = environment.get_template("report.html.jinja").render(
        results=results,
        baseline_label=baseline_label,
        candidate_labels=candidate_labels,
        compared_labels=[system_label for system_label in results["systems"] if system_label != baseline_label],
        average_section=tables.get_task_average_section(results),
        system_colors=plots.assign_system_colors(results),
        caveats=caveats.get_caveats(results),
        judge_accuracy=judge_accuracy.describe_judge_accuracy(results["judge"]),
        worst_responses=[
            (rows_by_key[row_key], *worst_responses.build_findings(rows_by_key[row_key])) for row_key in worst_keys
        ],
        group_tables=tables.build_group_tables(results),
        tables=[
            tables.build_overview_table(results),
            *paper_tables.build_paper_tables(results),
            *tables.build_detail_tables(results, paper_task_names=paper_tables.PAPER_TASKS),
        ],
        plots=plots.draw_plots(results, curves_by_system),
        examples=[
            dataclasses.replace(
                example,
                rows_by_system={row_key.system_label: rows_by_key[row_key] for row_key in example.get_row_keys()},
            )
            for example in examples
        ],
        outcome_titles=_OUTCOME_TITLES,
        badge_texts=_BADGE_TEXTS,
        max_character_counts=_MAX_CHARACTER_COUNTS,
    )
    atomic_write.write_text(workdir / "report.html", html)


def _read_rows(responses_path: Path, row_keys: Collection[RowKey]) -> dict[RowKey, ScoredRow]:
    with responses_path.open("rb") as responses_file:
        return {
            row_key: row
            for row in map(json.loads, responses_file)
            if (row_key := RowKey(row["task"], row["example"], row["system"])) in row_keys
        }


def _sample_examples(
    rows_by_task: Mapping[str, RowsBySystem], baseline_label: str, max_example_count: int
) -> list[_ReportExample]:
    """Samples round-robin from the strata of (outcome, task, system), so that rare regressions are included."""
    strata: dict[tuple[str, ...], list[_ReportExample]] = collections.defaultdict(list)
    for task_name, rows_by_system in rows_by_task.items():
        for rows in zip(*rows_by_system.values(), strict=True):
            example_rows = dict(zip(rows_by_system, rows, strict=True))
            baseline_verdict = example_rows[baseline_label]["hallucinated"]
            outcomes = {
                system_label: classify_outcome(baseline_verdict, row["hallucinated"])
                for system_label, row in example_rows.items()
                if system_label != baseline_label
            }
            example = _ReportExample(task_name, example_rows, outcomes)
            baseline_outcomes = {baseline_label: classify_outcome(baseline_verdict, baseline_verdict)}
            for system_label, outcome in (outcomes or baseline_outcomes).items():
                strata[outcome, task_name, system_label].append(example)
    for stratum in strata.values():
        random.Random(0).shuffle(stratum)
    outcome_order = [*_OUTCOME_TITLES, "unjudged"]
    sorted_stratum_keys = sorted(strata, key=lambda stratum_key: outcome_order.index(stratum_key[0]))
    interleaved_examples = itertools.chain.from_iterable(
        itertools.zip_longest(*(strata[stratum_key] for stratum_key in sorted_stratum_keys))
    )
    unique_examples = {id(example): example for example in interleaved_examples if example}
    return list(unique_examples.values())[:max_example_count]


def _split_into_segments(response: str, span_offsets: Sequence[Sequence[int]]) -> list[tuple[str, bool]]:
    """Returns consecutive (text, is_highlighted) segments of `response`. The spans in `span_offsets` may overlap."""
    displayed_text = _truncate_text(response, _MAX_CHARACTER_COUNTS["response"])
    highlight_mask = [False] * len(displayed_text)
    for start_index, end_index in span_offsets[:_MAX_HIGHLIGHT_COUNT]:
        highlight_mask[start_index:end_index] = [True] * len(highlight_mask[start_index:end_index])
    segments = itertools.groupby(zip(displayed_text, highlight_mask, strict=True), key=lambda pair: pair[1])
    return [("".join(character for character, _ in pairs), is_highlighted) for is_highlighted, pairs in segments]


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]} […]"


def _encode_base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
