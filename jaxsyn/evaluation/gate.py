"""The release gate. A response without a verdict is assigned the outcome that is worst for the gated system."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxsyn.errors import UserError
from jaxsyn.evaluation import verdict
from jaxsyn.evaluation.results import Results, RowsBySystem, aggregate_results, get_task_title
from jaxsyn.grounding.response_metrics import MIN_COVERAGE, ScoredRow

_FAILING_VERDICTS = (verdict.WORSE, verdict.LESS_CONTENT, verdict.WITHHELD)
_RESPONSE_IDENTITY_FIELDS = ("response_fingerprint", "no_response")


@dataclasses.dataclass(frozen=True)
class OutcomeCounts:
    """One system's number of rows, and of rows with each of three disjoint outcomes that count against it."""

    row_count: int
    hallucinated_count: int
    empty_count: int
    unjudged_count: int


@dataclasses.dataclass(frozen=True)
class Gate:
    """The conditions for a system to pass. The field names are keys of results.json.

    Attributes:
        max_hallucination_rate: The maximum fraction of rows that are hallucinated, empty or unjudged, or None.
        fail_if_worse: Whether a system fails if it is worse than the baseline.
    """

    max_hallucination_rate: float | None = None
    fail_if_worse: bool = False

    def __post_init__(self) -> None:
        if self.max_hallucination_rate is not None and not 0 <= self.max_hallucination_rate <= 1:
            raise UserError(
                "max_hallucination_rate must be a fraction from 0 to 1, such as 0.05 for 5%, "
                f"not {self.max_hallucination_rate}"
            )

    @property
    def is_enabled(self) -> bool:
        return self.max_hallucination_rate is not None or self.fail_if_worse

    def check_system_count(self, system_count: int) -> None:
        """Raises UserError if `fail_if_worse` is set and there is no system to compare with the baseline."""
        if self.fail_if_worse and system_count < 2:
            raise UserError(
                "fail_if_worse requires a baseline and a second system: add a response column, an --endpoint or a "
                "--checkpoint, or use --max_hallucination_rate"
            )

    def describe_rate_failure(self, counts: OutcomeCounts) -> str:
        """Describes how `counts` exceed `max_hallucination_rate`, or returns "" if they do not."""
        counts_by_outcome = {
            "hallucinated": counts.hallucinated_count,
            "empty": counts.empty_count,
            "unjudged": counts.unjudged_count,
        }
        failure_count = sum(counts_by_outcome.values())
        failure_rate = failure_count / counts.row_count
        if self.max_hallucination_rate is None or failure_rate <= self.max_hallucination_rate:
            return ""
        outcome_summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts_by_outcome.items() if count)
        return (
            f"{failure_count:,} of {counts.row_count:,} rows ({failure_rate:.1%}: {outcome_summary}) exceed "
            f"max_hallucination_rate={self.max_hallucination_rate:g}."
        )

    def evaluate_results(
        self, results: Results, rows_by_task: Mapping[str, RowsBySystem], candidate_labels: Sequence[str]
    ) -> Results:
        """Returns the `gate` section of results.json. Each of `candidate_labels` must pass on every task."""
        failures = []
        for system_label in candidate_labels:
            for task_name, rows_by_system in rows_by_task.items():
                counts = _count_outcomes(rows_by_system[system_label], results["tasks"][task_name]["too_long"])
                if rate_failure := self.describe_rate_failure(counts):
                    failures.append(f"{_format_subject(system_label, task_name, results)}: {rate_failure}")
            if self.fail_if_worse:
                failures += _find_regressions(results, rows_by_task, system_label)
        return dataclasses.asdict(self) | {
            "systems": list(candidate_labels),
            "passed": not failures,
            "failures": failures,
        }


def _count_outcomes(rows: Sequence[ScoredRow], skipped_count: int) -> OutcomeCounts:
    return OutcomeCounts(
        row_count=len(rows) + skipped_count,
        hallucinated_count=sum(bool(row["hallucinated"]) for row in rows),
        empty_count=sum(row["empty"] and row["hallucinated"] is False for row in rows),
        unjudged_count=sum(row["hallucinated"] is None for row in rows) + skipped_count,
    )


def _find_regressions(results: Results, rows_by_task: Mapping[str, RowsBySystem], system_label: str) -> list[str]:
    """Describes each task on which `system_label` fails `fail_if_worse`, or else a failure on their average."""
    baseline_label = results["baseline"]
    imputed_rows_by_task = {}
    for task_name, rows_by_system in rows_by_task.items():
        row_pairs = map(_impute_worst_case, rows_by_system[baseline_label], rows_by_system[system_label])
        imputed_rows_by_task[task_name] = dict(
            zip((baseline_label, system_label), zip(*row_pairs, strict=True), strict=True)
        )
    imputed_results = aggregate_results(imputed_rows_by_task, baseline_label)

    def describe_regression(section: Results, imputed_section: Results) -> str:
        system_results = section["systems"][system_label]
        if system_results["verdict"] in _FAILING_VERDICTS:
            return f"the verdict against {baseline_label} is: {system_results['verdict']}."
        if section["examples"] < MIN_COVERAGE * (section["examples"] + section.get("too_long", 0)):
            return f"{section['too_long']:,} prompts are too long to compare it with {baseline_label}."
        if imputed_section["systems"][system_label]["verdict"] == verdict.WORSE:
            return f"it is worse than {baseline_label} when empty and unjudged responses count against it."
        return ""

    failures = [
        f"{_format_subject(system_label, task_name, results)}: {regression}"
        for task_name, section in results["tasks"].items()
        if (regression := describe_regression(section, imputed_results["tasks"][task_name]))
    ]
    average_regression = describe_regression(
        results.get("without_names", results), imputed_results.get("without_names", imputed_results)
    )
    if average_regression and not failures:
        return [f"{system_label}, on the average of the tasks: {average_regression}"]
    return failures


def _impute_worst_case(baseline_row: ScoredRow, row: ScoredRow) -> tuple[ScoredRow, ScoredRow]:
    """Returns both rows with the verdicts that are worst for the system of `row`. Identical responses are a tie."""
    # A missing response has the text of an empty response, but the two are not identical.
    is_identical = all(row.get(field_name) == baseline_row.get(field_name) for field_name in _RESPONSE_IDENTITY_FIELDS)
    if baseline_row["hallucinated"] is None:
        is_non_answer = baseline_row["non_answer"] and not baseline_row.get("no_response")
        baseline_row = baseline_row | {
            "hallucinated": False,
            "non_answer": is_non_answer,
            "faithful_answer": not is_non_answer,
        }
    if is_identical:
        return baseline_row, baseline_row
    if row["hallucinated"] is None or row["empty"]:
        row = row | {"hallucinated": True, "faithful_answer": False}
    return baseline_row, row


def _format_subject(system_label: str, task_name: str, results: Results) -> str:
    return f"{system_label}, on {get_task_title(task_name)}" if len(results["tasks"]) > 1 else system_label
