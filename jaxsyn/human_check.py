"""Compares an evaluation with human labels on a blinded sample of its responses.

jaxsyn human_check --workdir=eval --output=sample.xlsx    # then enter 1 or 0 under `hallucinated`
jaxsyn human_check --workdir=eval --labels=sample.xlsx
"""

import sys
from collections.abc import Sequence

from absl import flags

from jaxsyn.cli.command import Command
from jaxsyn.errors import UserError
from jaxsyn.evaluation import human_evaluation
from jaxsyn.evaluation.reporting import terminal
from jaxsyn.records import column_mapping

command = Command(__doc__)
_WORKDIR = command.add_flag(flags.DEFINE_string, "workdir", None, "Workdir of jaxsyn evaluate.", required=True)
_OUTPUT = command.add_flag(flags.DEFINE_string, "output", None, "Spreadsheet to write for labelling.")
_LABELS = command.add_flag(flags.DEFINE_string, "labels", None, "Labelled spreadsheet to analyze.")
_COLUMNS = command.add_flag(
    flags.DEFINE_list, "columns", [], "Maps fields to columns of --labels: hallucinated=Verdict."
)
_EXAMPLES = command.add_flag(
    flags.DEFINE_integer, "examples", human_evaluation.PAPER_SAMPLE_SIZE, "Number of examples per task."
)
_SEED = command.add_flag(flags.DEFINE_integer, "seed", 0, "Seed of the sample and its order.")


def _run_command() -> None:
    if bool(_OUTPUT.value) == bool(_LABELS.value):
        raise UserError(
            "specify exactly one of --output, to export a sample, and --labels, to analyze a labelled sample, "
            f"not --output={_OUTPUT.value!r} and --labels={_LABELS.value!r}"
        )
    if _LABELS.value:
        columns = column_mapping.parse_columns(_COLUMNS.value)
        report = human_evaluation.analyze_labels(_WORKDIR.value, _LABELS.value, columns)
        print(terminal.format_human_evaluation(report))
        return
    row_count = human_evaluation.export_sample(
        _WORKDIR.value, _OUTPUT.value, example_count=_EXAMPLES.value, seed=_SEED.value
    )
    print(
        f"{_OUTPUT.value} has {row_count:,} responses. Under `hallucinated`, enter 1 if the response states anything\n"
        "that its context does not support, even if it is true, and 0 otherwise. Then pass the file to --labels."
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments`, or with `sys.argv`, and returns the exit status."""
    return command.main(_run_command, arguments)


if __name__ == "__main__":
    sys.exit(main())
