"""The flags that select a judge and an entity recognizer."""

from typing import Any

from absl import flags

from jaxsyn.cli import llm_flags
from jaxsyn.cli.command import Command
from jaxsyn.errors import UserError
from jaxsyn.grounding import entities, judges
from jaxsyn.grounding.entities.interface import EntityRecognizer
from jaxsyn.grounding.verdicts import Judge

_DEFAULT_RECOGNIZER = "builtin"


class JudgeFlags:
    """The --judge, --entities and --llm_* flags of one command."""

    def __init__(self, command: Command, *, has_entities_flag: bool = True) -> None:
        """Adds the flags to `command`. If not `has_entities_flag`, the recognizer is the built-in one."""
        self._command = command
        self._flag_values = command.flag_values
        judge_help = f"{judges.JUDGE_CHOICES}. [{judges.DEFAULT_JUDGE}]"
        self._judge = command.add_flag(flags.DEFINE_string, "judge", None, judge_help)
        if has_entities_flag:
            entities_help = "Entity recognizer: builtin, a spaCy model, azure (remote)."
            command.add_flag(flags.DEFINE_string, "entities", _DEFAULT_RECOGNIZER, entities_help)
        self._get_llm_settings = llm_flags.add_llm_flags(command)

    @property
    def _recognizer_name(self) -> str:
        return self._flag_values.entities if "entities" in self._flag_values else _DEFAULT_RECOGNIZER

    def find_specified_flags(self) -> list[str]:
        """Returns the --judge and --llm_* flags that the command line has, even with their default values."""
        llm_flag_names = [flag_name for flag_name in self._flag_values if flag_name.startswith("llm_")]
        return self._command.find_specified_flags(["judge", *llm_flag_names])

    def open_judge(self) -> Judge:
        """Returns the judge that --judge specifies, without loading its model."""
        judge_spec = self._judge.value or judges.DEFAULT_JUDGE
        llm_settings = self._get_llm_settings()
        if llm_settings and not judge_spec.startswith("llm"):
            raise UserError(f"--judge={judge_spec} uses no --llm_* flag; set --judge=llm, or remove the --llm_* flags")
        return judges.open_judge(judge_spec, llm_settings)

    def load_recognizer(self) -> EntityRecognizer:
        """Returns the entity recognizer that --entities specifies."""
        return entities.load_recogniser(self._recognizer_name)

    def get_settings(self) -> list[Any]:
        """Returns the flag values that affect scores and are not part of the judge's or the recognizer's name."""
        llm_settings = self._get_llm_settings()
        endpoint_values = llm_settings and [llm_settings.url, llm_settings.max_tokens, llm_settings.reasoning_effort]
        return [self._recognizer_name, endpoint_values]
