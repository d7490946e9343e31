"""The base of every command: its own absl flags, a short --help, and error messages without tracebacks."""

import logging
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from absl import flags

from jaxsyn.cli.broken_pipe import run_with_broken_pipe_handling
from jaxsyn.errors import GateFailure, TrainingInterrupted, UserError

_OUT_OF_MEMORY_MESSAGE = (
    "the device ran out of memory. Stop other processes on the device, or decrease train.micro_batch_tokens or "
    "--max_new_tokens."
)
_HELP_LINE_WIDTH = 110
_GATE_FAILURE_EXIT_STATUS = 3
_SIGINT_EXIT_STATUS = 130
_SIGTERM_EXIT_STATUS = 143


class Command:
    """A command-line parser. It does not use absl's global flags, so one process can import several commands."""

    def __init__(self, usage: str | None) -> None:
        self.usage = (usage or "").strip()
        self.flag_values = flags.FlagValues()
        self.flag_values.set_gnu_getopt()
        self._documented_flag_names: list[str] = []
        self._required_flag_names: list[str] = []

    def add_flag(
        self,
        define_flag: Callable[..., Any],
        flag_name: str,
        default_value: Any,
        help_text: str,
        *,
        required: bool = False,
        **flag_options: Any,
    ) -> flags.FlagHolder:
        """Defines a flag with one of absl's `DEFINE_*` functions. A flag without `help_text` is hidden in --help."""
        if help_text:
            self._documented_flag_names.append(flag_name)
        if required:
            self._required_flag_names.append(flag_name)
        return define_flag(
            name=flag_name, default=default_value, help=help_text, flag_values=self.flag_values, **flag_options
        )

    def find_specified_flags(self, flag_names: Iterable[str]) -> list[str]:
        """Returns "--NAME" for each of `flag_names` that the command line has, even with its default value."""
        return [f"--{flag_name}" for flag_name in flag_names if self.flag_values[flag_name].present]

    def format_help(self) -> str:
        """Returns the usage text, followed by each documented flag with its default."""
        help_lines = [self.usage, ""]
        for flag_name in self._documented_flag_names:
            flag = self.flag_values[flag_name]
            help_text = flag.help.split(";\n")[0]  # absl appends a line to the help of repeatable flags
            if flag.default not in (None, "", []) and not flag.boolean:
                help_text += f" [{flag.default}]"
            flag_prefix = f"  --{flag_name:<17} "
            help_lines.append(
                textwrap.fill(help_text, _HELP_LINE_WIDTH, initial_indent=flag_prefix, subsequent_indent=" " * 22)
            )
        return "\n".join(help_lines)

    def main(self, run_command: Callable[[], None], arguments: Sequence[str] | None = None) -> int:
        """Parses `arguments`, which defaults to `sys.argv`, calls `run_command`, and returns the exit status."""
        argument_list = list(sys.argv[1:] if arguments is None else arguments)
        return run_with_broken_pipe_handling(lambda: self._run_with_error_handling(run_command, argument_list))

    def _run_with_error_handling(self, run_command: Callable[[], None], arguments: list[str]) -> int:
        if {"--help", "-h", "--helpfull"} & set(arguments):
            print(self.format_help())
            return 0
        logger = logging.getLogger("jaxsyn")
        logger.handlers = [logging.StreamHandler(sys.stderr)]
        logger.propagate = False
        logger.setLevel(logging.INFO)
        try:
            self._parse_arguments(arguments)
            run_command()
        except BrokenPipeError:
            raise
        except (UserError, OSError, flags.Error) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        except GateFailure as failure:
            sys.stdout.flush()  # the results precede the failure in a combined log
            print(f"Gate failed. {failure}", file=sys.stderr)
            return _GATE_FAILURE_EXIT_STATUS
        except TrainingInterrupted as interruption:
            print(interruption, file=sys.stderr)
            return _SIGTERM_EXIT_STATUS
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            print(f"error: {_OUT_OF_MEMORY_MESSAGE}\n{str(error)[:300]}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("interrupted: rerun the command to resume", file=sys.stderr)
            return _SIGINT_EXIT_STATUS
        finally:
            logger.handlers = []
            logger.propagate = True
        return 0

    def _parse_arguments(self, arguments: list[str]) -> None:
        self.flag_values.unparse_flags()
        if positional_arguments := self.flag_values(["jaxsyn", *arguments])[1:]:
            raise UserError(f"unexpected argument {positional_arguments[0]!r}: specify flags as --name=value")
        if missing_flags := [
            f"--{flag_name}" for flag_name in self._required_flag_names if not self.flag_values[flag_name].value
        ]:
            raise UserError(f"{' and '.join(missing_flags)} must be specified; see --help")
