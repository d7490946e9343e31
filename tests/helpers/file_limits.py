"""Simulates a full disk with a file size limit."""

import contextlib
import resource


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Makes every write beyond `max_bytes` of a file fail with "File too large"."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
