"""Scores responses from any system: hallucinations, ungrounded spans, entities, ROUGE, refusals and copying.

  jaxsyn score --input=responses.jsonl --output=scored.jsonl

Rows have `context` and `response`, and optionally `query` and `reference`; or they are chat logs that end with the
response. The default judge runs locally, and downloads its model once; --judge=builtin needs no model. Rerunning the
command resumes an interrupted run.
"""

import sys
from collections.abc import Sequence

from absl import flags

from jaxsyn.cli.command import Command
from jaxsyn.cli.judge_flags import JudgeFlags
from jaxsyn.errors import GateFailure, UserError
from jaxsyn.evaluation import scoring
from jaxsyn.evaluation.reporting import terminal
from jaxsyn.records import column_mapping

command = Command(__doc__)
_INPUT = command.add_flag(flags.DEFINE_string, "input", None, "File, directory or Hub dataset of rows.", required=True)
_OUTPUT = command.add_flag(flags.DEFINE_string, "output", None, "Output file for the scored rows.", required=True)
_COLUMNS = command.add_flag(flags.DEFINE_list, "columns", [], "Maps fields to columns: context=Body,response=Answer.")
_LIMIT = command.add_flag(flags.DEFINE_integer, "limit", None, "Maximum number of rows to score.", lower_bound=1)
_MAX_HALLUCINATION_RATE = command.add_flag(
    flags.DEFINE_float,
    "max_hallucination_rate",
    None,
    "Exit with status 3 if a larger fraction of rows is hallucinated, empty or unjudged.",
)
_JUDGE_FLAGS = JudgeFlags(command)


def _run_command() -> None:
    score_summary = scoring.score_file(
        _INPUT.value,
        _OUTPUT.value,
        columns=column_mapping.parse_columns(_COLUMNS.value),
        limit=_LIMIT.value,
        judge=_JUDGE_FLAGS.open_judge(),
        recogniser=_JUDGE_FLAGS.load_recognizer(),
        settings=_JUDGE_FLAGS.get_settings(),
        max_hallucination_rate=_MAX_HALLUCINATION_RATE.value,
    )
    print(f"{terminal.format_score_summary(score_summary)}\n\nScored rows: {_OUTPUT.value}")
    if score_summary.gate_failure:
        raise GateFailure(score_summary.gate_failure)
    if score_summary.first_error_message and not score_summary.judged_nonempty_count:
        raise UserError(f"no response could be judged; first error: {score_summary.first_error_message}")
    if _MAX_HALLUCINATION_RATE.value is not None:
        print("Gate passed.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments`, or with `sys.argv`, and returns the exit status."""
    return command.main(_run_command, arguments)


if __name__ == "__main__":
    sys.exit(main())
