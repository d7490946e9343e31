"""The entity-embellishment paper's human evaluation: exports a blinded sample, and analyzes its labels."""

import random
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from jaxsyn.errors import UserError
from jaxsyn.evaluation import labeled_datasets, statistics
from jaxsyn.evaluation.results import NAMES_TASK, Results, read_results
from jaxsyn.grounding.response_metrics import MIN_COVERAGE, ScoredRow
from jaxsyn.records import reader, writers
from jaxsyn.records.record import Record, truncate_repr
from jaxsyn.storage import atomic_write, versioned_json
from jaxsyn.storage.fingerprint import compute_fingerprint

FORMAT_VERSION = 1
PAPER_SAMPLE_SIZE = 50

_OUTPUT_DIRECTORY_NAME = "human_check"
_VISIBLE_FIELDS = ("context", "query", "response")
_BLINDED_FIELDS = ("task", "example", "document", "system", "hallucinated")
_COLUMN_WIDTHS = (14, 100, 28, 60, 13, 28)
# The prefix "s" prevents spreadsheet software from parsing an id as a number or a date.
_ITEM_ID_PATTERN = re.compile(r"s([0-9a-f]{8})-\d+")


def export_sample(
    workdir: str | Path, sheet_path: str | Path, *, example_count: int = PAPER_SAMPLE_SIZE, seed: int = 0
) -> int:
    """Writes a spreadsheet of all responses to `example_count` random examples per task, and returns its row count.

    The system labels and the judge's verdicts are omitted, and stored in an unblinding key in `workdir`. The responses
    to one example are consecutive and shuffled, so that their context is read once. Identical responses share a row.
    """
    results = read_results(workdir)
    workdir = Path(workdir).expanduser()
    if example_count < 1:
        raise UserError(f"--examples must be at least 1, not {example_count}")
    if writers.check_output_path(sheet_path).exists():
        raise UserError(f"{sheet_path} exists and may contain labels; choose another --output or delete it")
    # The names task is checked exactly, so it is sampled only if `results` has no other task.
    task_names = [task_name for task_name in results["tasks"] if task_name != NAMES_TASK] or [NAMES_TASK]
    examples_by_task: dict[str, dict[int, dict[str, list[ScoredRow]]]] = {task_name: {} for task_name in task_names}
    incomplete_examples = set()
    for row in reader.read_records(workdir / "responses.jsonl"):
        if row["task"] in examples_by_task:
            rows_by_response = examples_by_task[row["task"]].setdefault(row["example"], {})
            rows_by_response.setdefault(row["response"], []).append(row)
            if row.get("no_response"):
                incomplete_examples.add((row["task"], row["example"]))
    for task_name, example_index in incomplete_examples:  # a failed request would be labeled as faithful
        del examples_by_task[task_name][example_index]
    if not any(examples_by_task.values()):
        raise UserError(f"no example in {workdir} has a response from every system; rerun jaxsyn evaluate")

    rng = random.Random(seed)
    row_groups = [
        response_rows
        for task_examples in examples_by_task.values()
        for rows_by_response in rng.sample(list(task_examples.values()), min(example_count, len(task_examples)))
        for response_rows in rng.sample(list(rows_by_response.values()), len(rows_by_response))
    ]
    sample_id = compute_fingerprint(row_groups, results["judge"], results["baseline"])[:8]
    rows_by_item = {
        f"s{sample_id}-{item_number}": response_rows for item_number, response_rows in enumerate(row_groups, 1)
    }
    unblinding_key = {
        "judge": results["judge"],
        "baseline": results["baseline"],
        "systems": list(results["systems"]),
        "items": {
            item_id: [{field_name: row[field_name] for field_name in _BLINDED_FIELDS} for row in response_rows]
            for item_id, response_rows in rows_by_item.items()
        },
    }
    versioned_json.write_versioned_json(
        _get_unblinding_key_path(workdir, sample_id), unblinding_key, version=FORMAT_VERSION
    )
    _write_sheet(
        Path(sheet_path).expanduser(), {item_id: response_rows[0] for item_id, response_rows in rows_by_item.items()}
    )
    return len(rows_by_item)


def analyze_labels(workdir: str | Path, sheet_path: str | Path, columns: Mapping[str, str] | None = None) -> Results:
    """Returns each system's labeled hallucination rate, its difference from the baseline, and the judge's agreement.

    The report is also written to `workdir`. `columns` maps field names to the column names of the spreadsheet.
    """
    workdir = Path(workdir).expanduser()
    records = list(reader.read_records(sheet_path, columns=columns, required=("id", "hallucinated")))
    sample_id, unblinding_key = _read_unblinding_key(workdir, records[0])
    rows_by_item = unblinding_key["items"]
    labels_by_item = _parse_labels(records, rows_by_item)
    if not labels_by_item:
        raise UserError(f"{sheet_path}: no row is labelled; enter 1 or 0 in the column 'hallucinated'")

    rows_by_task: dict[str, dict[str, list[ScoredRow]]] = {}
    for item_id, rows in rows_by_item.items():
        for row in rows:
            rows_by_system = rows_by_task.setdefault(
                row["task"], {system_label: [] for system_label in unblinding_key["systems"]}
            )
            rows_by_system[row["system"]].append(row | {"label": labels_by_item.get(item_id)})
    baseline_label = unblinding_key["baseline"]
    rates_by_task = {
        task_name: {
            system_label: _compute_rates(
                rows, None if system_label == baseline_label else rows_by_system[baseline_label]
            )
            for system_label, rows in rows_by_system.items()
        }
        for task_name, rows_by_system in rows_by_task.items()
    }
    label_verdict_pairs = [
        (label, verdict)
        for item_id, label in labels_by_item.items()
        if (verdict := rows_by_item[item_id][0]["hallucinated"]) is not None
    ]
    report = {
        "judge": unblinding_key["judge"],
        "rows": len(rows_by_item),
        "labelled": len(labels_by_item),
        "tasks": rates_by_task,
        "agreement": _compute_agreement(label_verdict_pairs),
    }
    report_path = workdir / _OUTPUT_DIRECTORY_NAME / f"results-{sample_id}-{Path(sheet_path).stem}.json"
    versioned_json.write_versioned_json(report_path, report, version=FORMAT_VERSION)
    return report


def _write_sheet(sheet_path: Path, rows_by_item: Mapping[str, ScoredRow]) -> None:
    sheet_rows = (
        {
            "id": item_id,
            **{field_name: row[field_name] for field_name in _VISIBLE_FIELDS},
            "hallucinated": "",
            "notes": "",
        }
        for item_id, row in rows_by_item.items()
    )
    writers.write_records(sheet_path, sheet_rows)
    if sheet_path.suffix.lower() != ".xlsx":
        return
    import openpyxl
    from openpyxl.styles import Alignment

    workbook = openpyxl.load_workbook(sheet_path)
    for cells, column_width in zip(workbook.active.columns, _COLUMN_WIDTHS, strict=True):
        workbook.active.column_dimensions[cells[0].column_letter].width = column_width
        for cell in cells:
            cell.alignment = Alignment(wrap_text=True, vertical="top")
    with atomic_write.open_file(sheet_path) as sheet_file:
        workbook.save(sheet_file)


def _get_unblinding_key_path(workdir: Path, sample_id: str) -> Path:
    return workdir / _OUTPUT_DIRECTORY_NAME / f"key-{sample_id}.json"


def _read_unblinding_key(workdir: Path, record: Record) -> tuple[str, Results]:
    """Returns the id and the unblinding key of the sample that contains `record`."""
    id_match = _ITEM_ID_PATTERN.fullmatch(str(record["id"]).strip())
    if not id_match or not (key_path := _get_unblinding_key_path(workdir, id_match[1])).exists():
        raise UserError(
            f"{record.source_location}: the id {truncate_repr(record['id'])} does not belong to a sample exported "
            f"from {workdir}; check --workdir"
        )
    return id_match[1], versioned_json.read_versioned_json(key_path, version=FORMAT_VERSION)


def _parse_labels(records: Sequence[Record], rows_by_item: Mapping[str, list[ScoredRow]]) -> dict[str, bool]:
    """Returns the non-blank labels by item id. Raises UserError for a duplicate or unknown id."""
    labels_by_item: dict[str, bool | None] = {}
    for record in records:
        item_id = str(record["id"]).strip()
        if item_id not in rows_by_item or item_id in labels_by_item:
            failure_reason = "occurs in two rows" if item_id in labels_by_item else "does not belong to this sample"
            raise UserError(f"{record.source_location}: the id {truncate_repr(item_id)} {failure_reason}")
        has_label = record.has_value("hallucinated")
        labels_by_item[item_id] = labeled_datasets.parse_label(record, "hallucinated") if has_label else None
    return {item_id: label for item_id, label in labels_by_item.items() if label is not None}


def _compute_rates(rows: Sequence[ScoredRow], baseline_rows: Sequence[ScoredRow] | None) -> Results:
    """Returns one system's rates. Blank labels are excluded, and a rate is withheld below `MIN_COVERAGE`."""
    labeled_rows = [row for row in rows if row["label"] is not None]
    verdicts = [row["hallucinated"] for row in labeled_rows if row["hallucinated"] is not None]
    system_results: Results = {
        "responses": len(rows),
        "labelled": len(labeled_rows),
        "hallucination_rate": None,
        "judge_rate": fmean(verdicts) if verdicts else None,
    }
    if len(labeled_rows) >= MIN_COVERAGE * len(rows):
        rate_estimate = statistics.estimate_proportion(
            _get_column(labeled_rows, "label"), _get_column(labeled_rows, "document")
        )
        system_results["hallucination_rate"] = rate_estimate.to_json()
    if baseline_rows is not None:
        baseline_labels = {row["example"]: row["label"] for row in baseline_rows}
        paired_rows = [row for row in labeled_rows if baseline_labels[row["example"]] is not None]
        if len(paired_rows) >= MIN_COVERAGE * len(rows):
            difference_estimate = statistics.estimate_proportion_difference(
                [baseline_labels[row["example"]] for row in paired_rows],
                _get_column(paired_rows, "label"),
                _get_column(paired_rows, "document"),
            )
            system_results["difference"] = difference_estimate.to_json()
    return system_results


def _get_column(rows: Sequence[ScoredRow], field_name: str) -> list:
    return [row[field_name] for row in rows]


def _compute_agreement(label_verdict_pairs: Sequence[tuple[bool, bool]]) -> Results | None:
    if not label_verdict_pairs:
        return None
    labels, verdicts = zip(*label_verdict_pairs, strict=True)
    return {
        "responses": len(label_verdict_pairs),
        "accuracy": fmean(label == verdict for label, verdict in label_verdict_pairs),
        "kappa": statistics.compute_cohens_kappa(labels, verdicts),
        "missed": label_verdict_pairs.count((True, False)),
        "false_alarms": label_verdict_pairs.count((False, True)),
    }
