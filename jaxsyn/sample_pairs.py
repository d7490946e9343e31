"""Samples a model on your prompts or on synthetic tasks, and pairs a better reply with a worse one for jaxsyn.dpo.

  jaxsyn sample_pairs --input=questions.csv --output=pairs.jsonl
  jaxsyn sample_pairs --tasks=records,dialogue --output=pairs.jsonl

The same command resumes an interrupted run.
"""

import sys
from collections.abc import Sequence

from absl import flags

from jaxsyn.cli.command import Command
from jaxsyn.cli.judge_flags import JudgeFlags
from jaxsyn.cli.model_flags import ModelFlags
from jaxsyn.datagen.sampled_pairs import DEFAULT_PAIR_SAMPLING, DEFAULT_TASKS, sample_pairs
from jaxsyn.errors import UserError
from jaxsyn.grounding.rewards import BUILTIN_REWARD_NAME
from jaxsyn.records import column_mapping
from jaxsyn.tokenization.tokenizer import disable_pytorch_import

command = Command(__doc__)
_OUTPUT = command.add_flag(flags.DEFINE_string, "output", None, "The output file for the pairs.", required=True)
_INPUT = command.add_flag(flags.DEFINE_string, "input", None, "Your prompts, with their documents.")
_COLUMNS = command.add_flag(flags.DEFINE_list, "columns", [], "Maps fields to columns: context=Body,query=Ask")
_RANKING = command.add_flag(
    flags.DEFINE_string, "ranking", "reward", "reward, or context: a reply with the documents over one without them."
)
_REWARDS = command.add_flag(
    flags.DEFINE_list, "rewards", [BUILTIN_REWARD_NAME], "grounding or Python files, each as NAME or NAME:WEIGHT."
)
_NO_EVIDENCE = command.add_flag(
    flags.DEFINE_float, "no_evidence", 0, "Probability of removing a question's evidence, to teach refusals."
)
_TASKS = command.add_flag(
    flags.DEFINE_string, "tasks", None, f"Without --input: tasks or Python files, as NAME[:WEIGHT]. [{DEFAULT_TASKS}]"
)
_PROMPT_COUNT = command.add_flag(flags.DEFINE_integer, "prompts", None, "Number of prompts. [all of --input, or 500]")
_SAMPLE_COUNT = command.add_flag(flags.DEFINE_integer, "samples", 4, "The number of replies for each prompt.")
_model_flags = ModelFlags(command, default_sampling=DEFAULT_PAIR_SAMPLING)
_judge_flags = JudgeFlags(command, has_entities_flag=False)


def _run_command() -> None:
    reward_flags = _judge_flags.find_specified_flags() + command.find_specified_flags(["rewards", "no_evidence"])
    input_flags = reward_flags + command.find_specified_flags(["columns", "ranking"])
    if input_flags and not _INPUT.value:
        raise UserError(f"{input_flags[0]} requires --input: synthetic tasks have their own checks")
    if reward_flags and _RANKING.value == "context":
        raise UserError(f"{reward_flags[0]} does not apply to --ranking=context, which computes no reward")
    judge = _judge_flags.open_judge() if _INPUT.value else None
    pair_counts = sample_pairs(
        _model_flags.get_system(),
        _OUTPUT.value,
        tasks=_TASKS.value,
        prompts=_PROMPT_COUNT.value,
        samples=_SAMPLE_COUNT.value,
        sampling=_model_flags.get_sampling(),
        source=_INPUT.value or None,
        columns=column_mapping.parse_columns(_COLUMNS.value),
        ranking=_RANKING.value,
        rewards=_REWARDS.value,
        judge=judge,
        no_evidence=_NO_EVIDENCE.value,
    )
    print(f"{pair_counts.total():,} pairs are in {_OUTPUT.value}")
    for task_name, pair_count in pair_counts.most_common():
        print(f"{pair_count:>8,} {task_name}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments` (by default `sys.argv[1:]`) and returns its exit status."""
    return command.main(_run_command, arguments)


if __name__ == "__main__":
    disable_pytorch_import()
    sys.exit(main())
