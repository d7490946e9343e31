"""A non-blocking inter-process file lock."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxsyn.errors import UserError


@contextlib.contextmanager
def hold_lock(lock_path: Path, *, busy_message: str, delete_on_release: bool = False) -> Iterator[None]:
    """Holds an exclusive lock for the duration of the context. The lock is released if the process is killed.

    Args:
        lock_path: The lock file. Its parent directories are created.
        busy_message: The error message if the lock is already held.
        delete_on_release: Whether to delete the lock file on exit.

    Raises:
        UserError: If the lock is already held.
    """
    import filelock

    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(busy_message) from None
    try:
        yield
    finally:
        if delete_on_release:
            lock_path.unlink(missing_ok=True)
        lock.release()
