"""Measures a judge against ground-truth labels: balanced accuracy, precision, recall and coverage.

  jaxsyn calibrate --data=ragtruth/ --data=xent/
  jaxsyn calibrate --data=checked.csv --judge=nli

Reads RAGTruth, FaithBench, SummEdits, XEnt and QAGS in their published formats, or a table with the columns context,
response, hallucinated (true/false, yes/no or 1/0) and optionally query.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from jaxsyn.cli.command import Command
from jaxsyn.cli.judge_flags import JudgeFlags
from jaxsyn.errors import UserError
from jaxsyn.evaluation import calibration
from jaxsyn.records import column_mapping, writers
from jaxsyn.storage import atomic_write

command = Command(__doc__)
_DATA = command.add_flag(
    flags.DEFINE_multi_string, "data", None, "A labelled file or directory. Repeatable.", required=True
)
_SPLIT = command.add_flag(
    flags.DEFINE_string,
    "split",
    "auto",
    "test, development, all, or auto: the test split of a published dataset, and all rows of other tables.",
)
_LIMIT = command.add_flag(flags.DEFINE_integer, "limit", None, "Size of a random sample from each dataset.")
_SEED = command.add_flag(flags.DEFINE_integer, "seed", 0, "Seed of the sample.")
_COLUMNS = command.add_flag(
    flags.DEFINE_list, "columns", [], "Maps fields to columns: hallucinated=Label,context=Body."
)
_OUTPUT = command.add_flag(flags.DEFINE_string, "output", None, "Output .json file for the metrics.")
_VERDICTS = command.add_flag(flags.DEFINE_string, "verdicts", None, "Output file for each row's label and verdict.")
_JUDGE_FLAGS = JudgeFlags(command, has_entities_flag=False)


def _run_command() -> None:
    output_paths = [
        writers.check_output_path(output_path, _DATA.value).resolve()
        for output_path in (_OUTPUT.value, _VERDICTS.value)
        if output_path
    ]
    if len(set(output_paths)) < len(output_paths):
        raise UserError(f"--output and --verdicts are both {output_paths[0]}; specify two different files")
    if _OUTPUT.value and Path(_OUTPUT.value).suffix.lower() != ".json":
        raise UserError(f"--output must be a .json file, not {_OUTPUT.value}; use --verdicts for a table of the rows")
    sample_options = {"split": _SPLIT.value, "limit": _LIMIT.value, "seed": _SEED.value}
    columns = column_mapping.parse_columns(_COLUMNS.value)
    examples = calibration.load_labelled(_DATA.value, columns=columns, **sample_options)
    calibration_result = calibration.calibrate(_JUDGE_FLAGS.open_judge(), examples)
    print(calibration_result)
    if _OUTPUT.value:
        atomic_write.write_json(output_paths[0], calibration_result.to_json() | sample_options)
    if _VERDICTS.value:
        writers.write_records(output_paths[-1], calibration_result.to_rows())


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments`, or with `sys.argv`, and returns the exit status."""
    return command.main(_run_command, arguments)


if __name__ == "__main__":
    sys.exit(main())
