"""A blind reading of two systems' replies to the test prompts of `benchmarks.grounding`.

python -m benchmarks.blind_reading write eval/test brief RUN    # writes eval/test/pairs.jsonl for the readers
python -m benchmarks.blind_reading count eval/test brief RUN    # reads their eval/test/labels.jsonl

A row of labels.jsonl has `pair_index`, and the booleans `a` and `b`: whether that reply states something that the
documents contradict or do not support. An omission, a repetition or a truncation is not an error.
"""

import argparse
import random
from pathlib import Path
from statistics import fmean

from benchmarks import grounding_data
from jaxsyn import api
from jaxsyn.evaluation import statistics
from jaxsyn.records import writers


def read_pairs(output_directory, system_names):
    """Yields each task name and example, with the row and the shuffled label of each system."""
    rows_by_system = [list(api.read_records(output_directory / f"{Path(name).name}.jsonl")) for name in system_names]
    rng = random.Random(0)
    for task_name in grounding_data.JUDGED_TASKS:
        task_rows = [[row for row in rows if row["task"] == task_name] for rows in rows_by_system]
        row_pairs = zip(*task_rows, strict=True)
        for example, rows in zip(grounding_data.load_examples(task_name, "test"), row_pairs, strict=False):
            if any(row["query"] != example.query for row in rows):
                raise SystemExit(f"the {task_name} replies in {output_directory} are not those of the test prompts")
            yield task_name, example, dict(zip(rng.sample("ab", 2), rows, strict=True))


def format_pairs(pairs):
    """Returns the rows for the readers. Roles are included, because an earlier assistant turn is not evidence."""
    return [
        {
            "pair_index": pair_index,
            "prompt": "\n\n".join(f"[{message.role}]\n{message.content}" for message in example.prompt.messages),
        }
        | {label: rows_by_label[label]["response"] for label in "ab"}
        for pair_index, (_, example, rows_by_label) in enumerate(pairs)
    ]


def print_error_rates(pairs, labels_path):
    labels_by_index = {row["pair_index"]: row for row in api.read_records(labels_path)}
    outcomes = [
        (*(labels_by_index[pair_index][label] for label in rows_by_label), (task_name, example.source_group))
        for pair_index, (task_name, example, rows_by_label) in enumerate(pairs)
    ]
    baseline_errors, candidate_errors, cluster_ids = zip(*outcomes, strict=True)
    estimate = statistics.estimate_proportion_difference(baseline_errors, candidate_errors, cluster_ids)
    lower_bound, upper_bound = estimate.compute_interval()
    print(
        f"{len(outcomes)} pairs: errors in {fmean(baseline_errors):.0%} and {fmean(candidate_errors):.0%} of replies "
        f"({100 * lower_bound:+.0f} to {100 * upper_bound:+.0f} points)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "count"])
    parser.add_argument("output", type=Path)
    parser.add_argument("systems", nargs=2, help="the names of the baseline and the candidate")
    cli_options = parser.parse_args()
    pairs = list(read_pairs(cli_options.output, cli_options.systems))
    pairs_path = cli_options.output / "pairs.jsonl"
    if cli_options.action == "write":
        writers.write_records(pairs_path, format_pairs(pairs))
    elif list(api.read_records(pairs_path)) != format_pairs(pairs):
        raise SystemExit(f"{pairs_path} was not written for the systems {cli_options.systems}, in that order")
    else:
        print_error_rates(pairs, cli_options.output / "labels.jsonl")


if __name__ == "__main__":
    main()
