"""Generates a response for each row, and writes the rows in order with `response` and `finish` added.

  jaxsyn generate --checkpoint=checkpoints/syntra --input=questions.csv --output=answers.csv
  jaxsyn generate --endpoint=my-model@http://127.0.0.1:8080/v1 --input=questions.csv --output=answers.csv

Rows have `context` and `query`, a `prompt` or `messages`. For a directory of .txt and .md files, the model generates
the questions. Rerunning the command resumes an interrupted run.

With --verify=N, the response is the first of up to N samples that --judge passes and that is not empty, a refusal, an
echo or a copy. If no sample passes, it is the best sample, and the row's `verified` is false.
"""

import sys
from collections.abc import Sequence

from absl import flags

from jaxsyn.cli.command import Command
from jaxsyn.cli.endpoint_flags import EndpointFlags
from jaxsyn.cli.judge_flags import JudgeFlags
from jaxsyn.cli.model_flags import ModelFlags
from jaxsyn.errors import UserError
from jaxsyn.evaluation.endpoint_system import EndpointSystem
from jaxsyn.pipelines import batch_generation, verified_generation
from jaxsyn.pipelines.batch_generation import FinishCounts
from jaxsyn.pipelines.verified_generation import VerificationSummary
from jaxsyn.records import column_mapping
from jaxsyn.system import System
from jaxsyn.tokenization import tokenizer

command = Command(__doc__)
_INPUT = command.add_flag(
    flags.DEFINE_string, "input", None, "File, directory or Hub id of rows or documents.", required=True
)
_OUTPUT = command.add_flag(flags.DEFINE_string, "output", None, "Output file for the rows.", required=True)
_COLUMNS = command.add_flag(flags.DEFINE_list, "columns", [], "Maps fields to columns: context=Body,query=Question.")
_LIMIT = command.add_flag(flags.DEFINE_integer, "limit", None, "Maximum number of rows.", lower_bound=1)
_MODEL_FLAGS = ModelFlags(command)
_ENDPOINT_FLAGS = EndpointFlags(command)
_VERIFY = command.add_flag(flags.DEFINE_integer, "verify", None, "Maximum number of samples per row to judge.")
_JUDGE_FLAGS = JudgeFlags(command, has_entities_flag=False)


def _run_command() -> None:
    _check_verification_flags()
    sampling = _MODEL_FLAGS.get_sampling()
    columns = column_mapping.parse_columns(_COLUMNS.value)
    system = _get_system()
    judge = _JUDGE_FLAGS.open_judge() if _VERIFY.value else None
    finish_reason_counts = batch_generation.generate_file(
        system,
        _INPUT.value,
        _OUTPUT.value,
        sampling,
        columns=columns,
        limit=_LIMIT.value,
        verify=_VERIFY.value,
        judge=judge,
        settings=_JUDGE_FLAGS.get_settings(),
    )
    print(f"{finish_reason_counts.total():,} rows are in {_OUTPUT.value}")
    if not isinstance(system, EndpointSystem) and system.finetuned_weights:
        training_progress = system.finetuned_weights.progress
        if training_progress and not training_progress.is_finished:
            print(training_progress.format_warning(str(system.checkpoint)))
    if truncated_count := finish_reason_counts["length"]:
        print(f"{truncated_count:,} replies were truncated by --max_new_tokens or the model's context length")
    if over_length_count := finish_reason_counts["too_long"]:
        print(f"{over_length_count:,} prompts are too long for the model and have no response (finish: too_long)")
    _report_failed_requests(finish_reason_counts)
    if judge and finish_reason_counts.verification:
        print(f"Judge: {judge.name}")
        _report_verification(finish_reason_counts.verification)


def _get_system() -> System | EndpointSystem:
    endpoint_systems = _ENDPOINT_FLAGS.get_systems(_MODEL_FLAGS.system_message)
    if not endpoint_systems:
        return _MODEL_FLAGS.get_system()
    if len(endpoint_systems) > 1:
        raise UserError(f"generate takes one --endpoint, not {len(endpoint_systems)}; jaxsyn evaluate compares several")
    if local_flags := _MODEL_FLAGS.find_local_flags():
        raise UserError(f"{local_flags[0]} applies to a local model; remove it or --endpoint")
    return endpoint_systems[0]


def _report_failed_requests(finish_counts: FinishCounts) -> None:
    """Prints the number of failed requests, and raises UserError if every request failed."""
    if not (failure_count := finish_counts["error"]):
        return
    details = f"first error: {finish_counts.first_error_message}. Rerun the command to retry"
    if failure_count == finish_counts.total():
        raise UserError(f"every request failed; {details}")
    print(f"{failure_count:,} requests failed and have no response (finish: error); {details}")


def _check_verification_flags() -> None:
    if _VERIFY.value is not None:
        verified_generation.check_sample_count(_VERIFY.value)
    elif judge_flag_names := _JUDGE_FLAGS.find_specified_flags():
        raise UserError(f"no judge runs without --verify: add --verify=N, or remove {', '.join(judge_flag_names)}")


def _report_verification(summary: VerificationSummary) -> None:
    """Prints `summary`, and raises UserError if the judge failed on every row that has an answer."""
    print(summary)
    if summary.outcome_counts["unjudged"] and summary.outcome_counts.keys() <= {
        "unjudged",
        "echo",
        "empty",
        "too_long",
    }:
        raise UserError(f"no response could be judged; first error: {summary.first_error_message}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments`, or with `sys.argv`, and returns the exit status."""
    return command.main(_run_command, arguments)


if __name__ == "__main__":
    tokenizer.disable_pytorch_import()
    sys.exit(main())
