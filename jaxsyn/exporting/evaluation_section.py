"""The model card's summary of an evaluation, without local paths."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxsyn.errors import UserError
from jaxsyn.evaluation.reporting import caveats, tables
from jaxsyn.evaluation.results import Results, read_results
from jaxsyn.records.record import truncate_repr
from jaxsyn.system import System

_EXPORTED_MODEL_LABEL = "This model"
_LABELS_BY_SOURCE = {"log": "Logged replies", "endpoint": "A served model"}
# The keys of `System.fingerprint_fields` that must match between the results and the export, with their descriptions.
_MATCHING_FIELD_DESCRIPTIONS = {"model": "base model", "system_message": "system message", "format": "chat format"}
_JUDGE_DIRECTORY_PATTERN = re.compile(r":.*[/\\](?=.)")  # the parent directories in "kind:/path/to/model"


def format_evaluation_section(system: System, workdir: str | Path) -> str:
    """Returns a Markdown section that compares `system` with the baseline of the evaluation in `workdir`.

    Raises:
        UserError: If the results are for different weights or a different prompt format.
    """
    results = read_results(workdir)
    system_label = _find_system_label(results, system, workdir)
    baseline_label = results["baseline"]
    public_labels = {
        baseline_label: _get_public_baseline_label(results["systems"][baseline_label]),
        system_label: _EXPORTED_MODEL_LABEL,
    }
    results = _select_systems(results, public_labels) | {"baseline": public_labels[baseline_label]}
    overview_table = tables.build_overview_table(results)
    # The last column is the rank, which is omitted.
    rows = [[task_title, *row[:-1]] for task_title, row_group in overview_table.row_groups.items() for row in row_group]
    verdicts = [
        f"{section_title}: {verdict}."
        for section_title, section in tables.get_sections(results).items()
        if (verdict := section["systems"][_EXPORTED_MODEL_LABEL].get("verdict"))
    ]
    judge_name = _JUDGE_DIRECTORY_PATTERN.sub(":", results["judge"])
    sampling = results["sampling"]
    paragraphs = [
        "## Evaluation",
        f"By `jaxsyn evaluate` with the judge `{judge_name}`, at temperature {sampling['temperature']} and up to "
        f"{sampling['max_new_tokens']} new tokens. {overview_table.note}",
        _format_table(["Task", *overview_table.header[:-1]], rows),
        "\n".join(f"- {line}" for line in [*verdicts, *caveats.get_caveats(results)]),
    ]
    return "\n\n".join(paragraphs)


def _get_public_baseline_label(baseline_results: Results) -> str:
    if source_label := _LABELS_BY_SOURCE.get(baseline_results.get("source", "local")):
        return source_label
    return "Another checkpoint" if baseline_results["identity"]["weights"] else "Original"


def _find_system_label(results: Results, system: System, workdir: str | Path) -> str:
    """Returns the first label in `results` with the weights of `system`, after checking its prompt format."""
    for system_label, system_results in results["systems"].items():
        stored_fields = system_results["identity"]
        # A server does not apply context-aware decoding.
        if stored_fields["weights"] != system.fingerprint_fields["weights"] or stored_fields.get("context_weight"):
            continue
        for field_name, field_description in _MATCHING_FIELD_DESCRIPTIONS.items():
            if stored_fields[field_name] != system.fingerprint_fields[field_name]:
                raise UserError(
                    f"--results={workdir} has a different {field_description} "
                    f"({truncate_repr(stored_fields[field_name])}) from this export "
                    f"({truncate_repr(system.fingerprint_fields[field_name])}): "
                    "evaluate and export with the same settings"
                )
        return system_label
    raise UserError(
        f"--results={workdir} contains only results of other weights or of context-aware decoding: "
        f"run jaxsyn evaluate on {system.checkpoint}"
    )


def _select_systems(section: Results, public_labels: dict[str, str]) -> Results:
    """Returns `section` with only the systems in `public_labels`, relabeled, since a label is a directory name."""
    results_by_system = {
        public_label: section["systems"][system_label] for system_label, public_label in public_labels.items()
    }
    public_section = section | {"systems": results_by_system}
    if "tasks" in section:
        public_section["tasks"] = {
            task_name: _select_systems(task_section, public_labels)
            for task_name, task_section in section["tasks"].items()
        }
    if "without_names" in section:
        public_section["without_names"] = _select_systems(section["without_names"], public_labels)
    return public_section


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    separator_row = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, separator_row, *rows])
