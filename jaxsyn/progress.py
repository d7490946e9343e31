"""Progress bars that refresh frequently on a terminal and infrequently in a log file."""

import sys
from collections.abc import Iterable
from typing import Any

_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_REFRESH_SECONDS = 30


def create_progress_bar(
    total: int, unit: str, *, initial: int = 0, description: str | None = None, items: Iterable[Any] | None = None
) -> Any:
    """Returns a tqdm progress bar, which appears after one second.

    Args:
        total: The total number of units.
        unit: The name of one unit, such as "row".
        initial: The number of units that are already complete.
        description: The prefix of the bar.
        items: The items that iterating over the bar yields. If None, call the bar's `update` method instead.
    """
    from tqdm import tqdm

    refresh_seconds = _TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else _LOG_REFRESH_SECONDS
    return tqdm(
        items,
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        delay=1,
        mininterval=refresh_seconds,
        maxinterval=_LOG_REFRESH_SECONDS,
        miniters=1,
    )
