"""Measures how often any system hallucinates, and compares systems: logged replies, endpoints and local models.

  jaxsyn evaluate --data=logs.jsonl --workdir=audit
  jaxsyn evaluate --data=replies.csv --response_columns=old,new --fail_if_worse --workdir=audit
  jaxsyn evaluate --checkpoint=checkpoints/run --task=names,custom --data=custom=mine.csv --workdir=eval

If no flag selects a system, the replies that are logged in --data are evaluated, and no language model is loaded.
Writes report.html, results.json and responses.jsonl. The default judge runs locally, and downloads its model once;
--judge=builtin needs no model. Rerunning the command resumes an interrupted run, and cached results are reused when a
system, a task or a judge is added.
"""

import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from absl import flags

from jaxsyn.cli import task_flags
from jaxsyn.cli.command import Command
from jaxsyn.cli.endpoint_flags import EndpointFlags
from jaxsyn.cli.judge_flags import JudgeFlags
from jaxsyn.cli.model_flags import ModelFlags
from jaxsyn.errors import GateFailure, UserError
from jaxsyn.evaluation import comparison
from jaxsyn.evaluation.gate import Gate
from jaxsyn.evaluation.reporting import terminal
from jaxsyn.evaluation.results import Results
from jaxsyn.evaluation.systems import EvaluatedSystem, LoggedSystem, get_local_systems, resolve_baseline_label
from jaxsyn.records import writers
from jaxsyn.system import System

logger = logging.getLogger("jaxsyn.evaluate")  # __name__ is "__main__" under python -m

command = Command(__doc__)
_TASK_FLAGS = task_flags.TaskFlags(command)
_WORKDIR = command.add_flag(flags.DEFINE_string, "workdir", None, "Output directory.", required=True)
_RESPONSE_COLUMNS = command.add_flag(
    flags.DEFINE_list,
    "response_columns",
    [],
    "Columns of replies to evaluate, one system each. `logged` is a chat log's final assistant turn.",
)
_BASELINE = command.add_flag(
    flags.DEFINE_string, "baseline", None, "System to compare with [the first response column, endpoint or model]"
)
_MAX_HALLUCINATION_RATE = command.add_flag(
    flags.DEFINE_float,
    "max_hallucination_rate",
    None,
    "Exit with status 3 if a larger fraction of a system's rows is hallucinated, empty or unjudged.",
)
_FAIL_IF_WORSE = command.add_flag(
    flags.DEFINE_bool, "fail_if_worse", False, "Exit with status 3 if a system is worse than the baseline."
)
_PROMPTS_ONLY = command.add_flag(flags.DEFINE_bool, "prompts_only", False, "Write prompts.jsonl, and load no weights.")
_MODEL_FLAGS = ModelFlags(command, is_repeatable=True, default_sampling=comparison.PAPER_SAMPLING)
_ENDPOINT_FLAGS = EndpointFlags(command)
_JUDGE_FLAGS = JudgeFlags(command)


def _get_systems(task_sources: task_flags.TaskSources) -> list[EvaluatedSystem]:
    """Returns the response columns, then the endpoints, then the local models."""
    response_columns = _RESPONSE_COLUMNS.value
    endpoint_systems = _ENDPOINT_FLAGS.get_systems(_MODEL_FLAGS.system_message)
    local_flags = _MODEL_FLAGS.find_local_flags()
    has_external_system = bool(response_columns or endpoint_systems)
    if has_external_system and local_flags and not _MODEL_FLAGS.has_model:
        raise UserError(f"{local_flags[0]} applies to a local model; add --model or --checkpoint, or remove it")
    if not (has_external_system or local_flags or _PROMPTS_ONLY.value or _MODEL_FLAGS.system_message is not None):
        response_columns = task_sources.detect_response_columns()
        if response_columns:
            logger.info(f"Evaluating the logged replies, as with --response_columns={','.join(response_columns)}.")
        elif task_sources.has_only_custom_rows and _MAX_HALLUCINATION_RATE.value is None:
            logger.info(
                "No logged reply was detected, so the default model generates the replies. To evaluate a column of "
                "replies instead, specify --response_columns=COLUMN."
            )
    systems: list[EvaluatedSystem] = [*map(LoggedSystem, response_columns), *endpoint_systems]
    if _MAX_HALLUCINATION_RATE.value is not None and not (systems or _MODEL_FLAGS.has_model):
        raise UserError(  # a gate must not pass on the default model's replies
            "--max_hallucination_rate has no system to apply to; specify --response_columns, --endpoint, --model or "
            "--checkpoint"
        )
    if _MODEL_FLAGS.has_model or not systems:
        systems += _MODEL_FLAGS.get_systems()
    return systems


def _get_baseline_label(systems: Sequence[EvaluatedSystem]) -> str:
    """Returns the label that --baseline specifies, as a label or as a checkpoint's path."""
    requested_label = _BASELINE.value or None
    if requested_label and all(system.label != requested_label for system in systems):
        requested_label = Path(requested_label).name
    return resolve_baseline_label(systems, requested_label)


def _log_data_leakage_warnings(systems: Sequence[System], sources_by_task: Mapping[str, str | None]) -> None:
    """Logs a warning for each file that a checkpoint was trained on. Directories and Hub datasets may have splits."""
    paths_by_task = {
        task_name: Path(data_source or "").expanduser() for task_name, data_source in sources_by_task.items()
    }
    for system in systems:
        if system.context_weight or not system.finetuned_weights:
            continue
        data_config = system.finetuned_weights.data_config
        training_paths = {
            Path(data_source).expanduser().resolve() for data_source in (data_config.train, data_config.reference)
        }
        for task_name, data_path in paths_by_task.items():
            if data_path.is_file() and data_path.resolve() in training_paths:
                logger.warning(
                    f"{system.label} was trained on {data_path}, so its {task_name} results may overstate its gain: "
                    "evaluate on held-out rows."
                )


def _check_responses_were_judged(evaluation_results: Results) -> None:
    """Raises UserError if, for some system and task, no non-empty response has a verdict because of failures."""
    for task_name, task_results in evaluation_results["tasks"].items():
        for system_label, system_results in task_results["systems"].items():
            response_count = system_results["responses"]
            if system_results["no_response"] == response_count:
                raise UserError(f"every request to {system_label} on {task_name} failed; rerun the command to retry")
            # Empty responses count as judged without a judge call.
            empty_count = round(system_results["empty_rate"] * response_count) - system_results["no_response"]
            if response_count > system_results["judged"] <= empty_count:
                raise UserError(
                    f"every judgement of {system_label} on {task_name} failed; rerun the command to retry the judging"
                )


def _write_prompts(task_sources: task_flags.TaskSources, systems: Sequence[EvaluatedSystem], workdir: Path) -> None:
    if evaluation_flags := command.find_specified_flags(
        ("response_columns", "endpoint", "max_hallucination_rate", "fail_if_worse")
    ):
        raise UserError(f"--prompts_only evaluates nothing; remove it or {evaluation_flags[0]}")
    seed = _MODEL_FLAGS.get_sampling().seed
    tasks = task_sources.load_tasks(systems, workdir, seed=seed, judge=None)
    system = get_local_systems(systems)[0]
    for task_name, over_length_count in comparison.write_prompts(system, tasks, workdir).items():
        prompt_count = len(tasks[task_name])
        print(f"{task_name}: {prompt_count:,} prompts, of which {over_length_count:,} are too long for the model")
    if "custom" in task_sources.document_task_names:
        print("custom has only summary requests: --prompts_only loads no weights to generate questions with")
    print(f"Prompts: {workdir / 'prompts.jsonl'}")


def _run_command() -> None:
    task_sources = _TASK_FLAGS.get_task_sources()
    workdir = Path(_WORKDIR.value).expanduser()
    sampling = _MODEL_FLAGS.get_sampling()
    gate = Gate(_MAX_HALLUCINATION_RATE.value, _FAIL_IF_WORSE.value)
    output_path = workdir / ("prompts.jsonl" if _PROMPTS_ONLY.value else "responses.jsonl")
    writers.check_output_path(output_path, list(filter(None, task_sources.sources_by_task.values())))
    if _PROMPTS_ONLY.value:
        _write_prompts(task_sources, _get_systems(task_sources), workdir)
        return
    judge = _JUDGE_FLAGS.open_judge()
    recognizer = _JUDGE_FLAGS.load_recognizer()
    systems = _get_systems(task_sources)
    gate.check_system_count(len(systems))
    baseline_label = _get_baseline_label(systems)
    _log_data_leakage_warnings(get_local_systems(systems), task_sources.row_sources_by_task)
    evaluation_results = comparison.evaluate(
        systems,
        task_sources.load_tasks(systems, workdir, seed=sampling.seed, judge=judge),
        workdir,
        sampling=sampling,
        judge=judge,
        recogniser=recognizer,
        baseline=baseline_label,
        max_hallucination_rate=gate.max_hallucination_rate,
        fail_if_worse=gate.fail_if_worse,
    )
    print(f"{terminal.format_results(evaluation_results)}\n\nReport: {workdir / 'report.html'}")
    if gate.is_enabled and not evaluation_results["gate"]["passed"]:
        raise GateFailure("\n  ".join(evaluation_results["gate"]["failures"]))
    _check_responses_were_judged(evaluation_results)
    if gate.is_enabled:
        print(f"Gate passed: {', '.join(evaluation_results['gate']['systems'])}.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments`, or with `sys.argv`, and returns the exit status."""
    return command.main(_run_command, arguments)


if __name__ == "__main__":
    sys.exit(main())
