"""The flags and the output that the `train`, `dpo` and `grpo` commands share."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from jaxsyn import config_files
from jaxsyn.cli.command import Command
from jaxsyn.config import data_usage, resolution
from jaxsyn.config.schema import Algorithm, Settings
from jaxsyn.errors import UserError
from jaxsyn.runtime import distributed

if TYPE_CHECKING:
    from jaxsyn.pipelines.final_evaluation import FinalEvaluationResult

_OVERRIDE_PREFIX = "--config."
_DEFAULT_RUN_NAMES = {"train": "syntra", "dpo": "dpo", "grpo": "grpo"}
_METRIC_TITLES = {
    "exact_match": "Exact match",
    "invented_name_rate": "Replies with a hallucinated name",
    "empty_rate": "Replies with no name",
    "hallucination_rate": "Flagged by the judge",
    "non_answer_rate": "Empty, refused, an echo or a copy",
    "grounded": "Grounded entities per reply",
    "copied": "Words copied (%)",
    "answer_nll": "Loss on the answers (NLL per token)",
    "preference_accuracy": "Preference accuracy (chosen is likelier)",
    "reward_accuracy": "Reward accuracy (chosen gained more)",
}
_METRIC_FORMAT_SPECS = {"answer_nll": ">8.3f", "grounded": ">8.2f", "copied": ">8.1f"}
_RATE_FORMAT_SPEC = ">8.1%"
_MAX_SAMPLE_LENGTH = 200


class TrainingCommand:
    """A command that plans and runs one training algorithm, with --config.KEY=VALUE overrides."""

    def __init__(self, usage: str | None, algorithm: Algorithm) -> None:
        self._command = Command(usage)
        self._algorithm = algorithm
        add_flag = self._command.add_flag
        self._config = add_flag(flags.DEFINE_string, "config", None, "A config file, or a shipped config's name")
        self._workdir = add_flag(flags.DEFINE_string, "workdir", None, "Output directory [checkpoints/<config>]")
        self._columns = add_flag(flags.DEFINE_string, "columns", None, "Maps fields to columns: context=Body,query=Ask")
        self._dry_run = add_flag(flags.DEFINE_bool, "dry_run", False, "Check config, data and memory; load no weights")
        self._device_count = add_flag(
            flags.DEFINE_integer, "devices", None, "Number of GPUs that --dry_run plans for [all visible GPUs]"
        )
        self._device_memory_gb = add_flag(
            flags.DEFINE_float, "device_memory", None, "Memory per GPU for --dry_run, in GB [80]"
        )
        self._coordinator = add_flag(
            flags.DEFINE_string, "coordinator", None, "host:port of process 0, for several hosts without srun"
        )
        self._process_count = add_flag(
            flags.DEFINE_integer, "num_processes", None, "Number of processes; 1 disables the detection of srun"
        )
        self._process_id = add_flag(flags.DEFINE_integer, "process_id", None, "Index of this process, from 0")

    def main(self, arguments: Sequence[str] | None) -> int:
        """Runs the command with `arguments`, or with `sys.argv`, and returns the exit status."""
        overrides: Settings = {}
        flag_arguments = []
        argument_iterator = iter(sys.argv[1:] if arguments is None else arguments)
        for argument in argument_iterator:
            if argument.startswith(_OVERRIDE_PREFIX):
                config_key, separator, raw_value = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
                overrides[config_key] = raw_value if separator else next(argument_iterator, None)
            else:
                flag_arguments.append(argument)
        return self._command.main(lambda: self._run_command(overrides), flag_arguments)

    def _run_command(self, overrides: Settings) -> None:
        run_name = Path(self._config.value).stem if self._config.value else _DEFAULT_RUN_NAMES[self._algorithm]
        workdir = self._workdir.value or f"checkpoints/{run_name}"
        file_settings = config_files.read_config(self._config.value) if self._config.value else {}
        if self._columns.value:
            overrides = overrides | {self._get_columns_key(file_settings, overrides): self._columns.value}
        if self._dry_run.value:
            self._print_dry_run([file_settings, overrides], workdir)
        else:
            self._run_training([file_settings, overrides], workdir)

    def _print_dry_run(self, config_overrides: Sequence[Settings], workdir: str) -> None:
        from jaxsyn.pipelines import dry_run

        report = dry_run.build_dry_run_report(
            self._algorithm,
            config_overrides,
            workdir,
            device_count=self._device_count.value,
            device_memory_gb=self._device_memory_gb.value,
        )
        print(report)

    def _run_training(self, config_overrides: Sequence[Settings], workdir: str) -> None:
        from jaxsyn.pipelines import run_plan

        if self._device_count.value is not None or self._device_memory_gb.value is not None:
            raise UserError(
                f"--devices and --device_memory require --dry_run (got devices={self._device_count.value}, "
                f"device_memory={self._device_memory_gb.value}); training uses every visible device"
            )
        cluster = distributed.detect_cluster(
            self._coordinator.value, self._process_count.value, self._process_id.value, environment=os.environ
        )
        is_primary_process = cluster is None or cluster.process_id == 0
        if not is_primary_process:
            logging.getLogger("jaxsyn").setLevel(logging.ERROR)
        # Planning validates the config and the data, so it precedes the JAX import and the wait for other processes.
        training_plan = run_plan.create_run_plan(self._algorithm, config_overrides, workdir)

        from jaxsyn.pipelines import launch

        with distributed.initialize_distributed(cluster):
            evaluation_result = launch.execute_run_plan(training_plan)
        if is_primary_process:
            if evaluation_result:
                print(format_final_evaluation(evaluation_result))
            print(f"The checkpoint is in {workdir}")

    def _get_columns_key(self, file_settings: Settings, overrides: Settings) -> str:
        """Returns the key for --columns: `data.columns` if `data.train` is read, else `data.reference_columns`."""
        algorithm = resolution.select_algorithm(self._algorithm, file_settings, overrides)
        config = resolution.resolve_config(algorithm, file_settings, overrides)
        columns_key = "data.columns" if data_usage.uses_task_rows(config, algorithm) else "data.reference_columns"
        if columns_key in overrides:
            raise UserError(f"--columns and --config.{columns_key} set the same key; specify only one of the two flags")
        return columns_key


def format_final_evaluation(evaluation_result: "FinalEvaluationResult") -> str:
    """Formats the held-out metrics before and after training, followed by sample replies."""
    table_title = f"{evaluation_result.examples} held-out examples"
    output_lines = ["", f"{table_title:<42}{'before':>8}{'after':>8}"]
    for metric_name, initial_value in evaluation_result.before.items():
        format_spec = _METRIC_FORMAT_SPECS.get(metric_name, _RATE_FORMAT_SPEC)
        cells = [
            f"{'–':>8}" if metric_value is None else format(metric_value, format_spec)
            for metric_value in (initial_value, evaluation_result.after[metric_name])
        ]
        output_lines.append(f"{_METRIC_TITLES[metric_name]:<42}{''.join(cells)}")
    if evaluation_result.judge:
        output_lines.append(f"Judge: {evaluation_result.judge}")
    if None in (*evaluation_result.before.values(), *evaluation_result.after.values()):
        output_lines.append("A rate is withheld (–), because the judge gave no verdict on too many replies.")
    for sample in evaluation_result.samples:
        output_lines += ["", sample["question"]]
        sample_keys = ("answer", "before", "after") if sample["answer"] else ("before", "after")
        output_lines += [
            f"  {sample_key + ':':<8}{sample[sample_key][:_MAX_SAMPLE_LENGTH]!r}" for sample_key in sample_keys
        ]
    return "\n".join([*output_lines, ""])
