"""Handling of a standard output whose reader has exited, as in `jaxsyn export --help | head -1`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

_SIGPIPE_EXIT_STATUS = 141


def run_with_broken_pipe_handling(run_program: Callable[[], int]) -> int:
    """Returns the exit status of `run_program`, or the status of SIGPIPE if its output cannot be written."""
    try:
        exit_status = run_program()
        sys.stdout.flush()
    except BrokenPipeError:
        # Otherwise the interpreter's final flush raises the error again.
        with Path(os.devnull).open("wb") as null_file:
            os.dup2(null_file.fileno(), sys.stdout.fileno())
        return _SIGPIPE_EXIT_STATUS
    return exit_status
