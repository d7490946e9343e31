"""The `jaxsyn` console script and `python -m jaxsyn`, which list the commands and run one of them."""

import ast
import difflib
import runpy
import sys
import textwrap
from pathlib import Path

import jaxsyn
from jaxsyn.cli.broken_pipe import run_with_broken_pipe_handling

_MAIN_GUARD = '\nif __name__ == "__main__":\n'
_HELP_LINE_WIDTH = 110
_USAGE = """usage: jaxsyn COMMAND [--FLAG=VALUE ...]
       jaxsyn COMMAND --help
       jaxsyn --version"""


def find_commands() -> dict[str, str]:
    """Returns the source of each command by name. A command is a public top-level module with a `__main__` guard."""
    module_paths = sorted(Path(__file__).parent.glob("[!_.]*.py"))
    sources_by_name = {module_path.stem: module_path.read_text(encoding="utf-8") for module_path in module_paths}
    return {module_name: source for module_name, source in sources_by_name.items() if _MAIN_GUARD in source}


def format_help(sources_by_name: dict[str, str]) -> str:
    """Returns the usage text and the first docstring line of each command, without importing the commands."""
    name_width = max(map(len, sources_by_name))
    help_lines = [_USAGE, "", "Commands:"]
    for command_name, source in sources_by_name.items():
        summary = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
        name_column = f"  {command_name:<{name_width}}  "
        help_lines.append(
            textwrap.fill(name_column + summary, _HELP_LINE_WIDTH, subsequent_indent=" " * len(name_column))
        )
    return "\n".join(help_lines)


def run_command(command_name: str, arguments: list[str]) -> None:
    """Runs the command's module as `python -m` does, including its `__main__` block, which raises `SystemExit`."""
    if not sys.flags.safe_path:
        sys.path.append("")  # under `python -m`, a config file can import modules from the working directory
    sys.argv[1:] = arguments
    runpy.run_module(f"jaxsyn.{command_name}", run_name="__main__", alter_sys=True)


def main() -> int:
    """Runs the command that `sys.argv` names, or prints the help or the version, and returns the exit status."""
    return run_with_broken_pipe_handling(_dispatch_arguments)


def _dispatch_arguments() -> int:
    command_name, *arguments = sys.argv[1:] or ["--help"]
    sources_by_name = find_commands()
    if command_name in sources_by_name:
        run_command(command_name, arguments)
    elif command_name in ("--help", "-h"):
        print(format_help(sources_by_name))
    elif command_name == "--version":
        print(f"jaxsyn {jaxsyn.__version__}")
    else:
        problem = f"unknown command {command_name!r}"
        if command_name.startswith("-"):
            problem = f"expected a command before the flag {command_name.partition('=')[0]}"
        elif similar_names := difflib.get_close_matches(command_name.lower(), sources_by_name, n=1):
            problem += f"; did you mean {similar_names[0]!r}?"
        print(f"error: {problem}\nThe commands are {', '.join(sources_by_name)}. See jaxsyn --help.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
