"""A row-by-row writer whose output is atomic and which resumes after an interruption."""

import contextlib
import glob
import itertools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

from jaxsyn.errors import UserError
from jaxsyn.records import reader, writers
from jaxsyn.storage import atomic_write, file_lock, fingerprint, json_encoding

logger = logging.getLogger(__name__)

_APPEND_LOG_VERSION = 1
_SKIPPED_ROW_LINE = b"null\n"  # the append log line of an input row that has no output row


class ResumableWriter:
    """A context manager that writes at most one output row per input row, in input order.

    Skip the first `completed_row_count` input rows, then call `add_row` once for each remaining row. Rows are written
    to a hidden append log in the output's directory. The log name contains the run's fingerprint, so runs with
    different settings use different logs. An exit without an exception converts the log to the output and writes a
    completion marker, which lets an identical run reuse the output.

    Attributes:
        output_path: The output file.
        completed_row_count: The number of input rows that earlier runs completed. `__enter__` sets it.
    """

    def __init__(
        self, output_path: str | Path, *, resume_key: Mapping[str, Any], input_sources: Sequence[str | Path] = ()
    ) -> None:
        """Validates `output_path` and computes the run's fingerprint.

        Args:
            output_path: The output file, whose extension selects the format.
            resume_key: Every setting that affects the rows.
            input_sources: The input sources, whose content is part of the run's fingerprint.
        """
        self.output_path = writers.check_output_path(output_path, input_sources)
        self.completed_row_count = 0
        input_fingerprints = [fingerprint.compute_source_fingerprint(input_source) for input_source in input_sources]
        self._run_fingerprint = fingerprint.compute_fingerprint(_APPEND_LOG_VERSION, resume_key, input_fingerprints)
        self._append_log_path = self._get_sidecar_path(f"{self._run_fingerprint}.partial")
        self._completion_marker_path = self._get_sidecar_path("done")
        self._append_log_file: IO[bytes] | None = None  # None while a completed output is reused without new rows
        self._input_row_count = 0
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        lock_path = self._get_sidecar_path("lock")
        busy_message = (
            f"another run is writing {self.output_path}; wait for that run to finish, or choose another output"
        )
        with contextlib.ExitStack() as exit_stack:
            exit_stack.enter_context(file_lock.hold_lock(lock_path, busy_message=busy_message, delete_on_release=True))
            for temporary_path in self._find_sidecar_paths("*.tmp"):  # from a run killed during an atomic write
                temporary_path.unlink()
            if not self._append_log_path.exists() and (row_count := self._count_reusable_rows()):
                self.completed_row_count = row_count
                logger.info(
                    "%s already contains these %d rows; delete the file to regenerate the rows",
                    self.output_path,
                    row_count,
                )
            else:
                self._open_append_log()
            self._input_row_count = self.completed_row_count
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._exit_stack:
            if self._append_log_file is None:
                return
            self._append_log_file.close()
            if error_type is None:
                self._write_output()
            elif not self._input_row_count:
                self._append_log_path.unlink()

    def add_row(self, row: Mapping[str, Any] | None) -> None:
        """Appends the result of the next input row. None records that the input row has no output row."""
        if self._append_log_file is None:
            self._append_log_file = self._rebuild_append_log()
        self._append_log_file.write(_encode_row(row))
        self._append_log_file.flush()
        self._input_row_count += 1

    def replace_rows(self, rows_by_index: Mapping[int, Mapping[str, Any]]) -> None:
        """Atomically replaces the output rows that have these indices in `read_rows`."""
        if not rows_by_index:
            return
        (self._append_log_file or self._rebuild_append_log()).close()
        row_indices = itertools.count()
        with atomic_write.open_file(self._append_log_path) as new_file, self._append_log_path.open("rb") as old_file:
            for line in old_file:
                new_row = None if line == _SKIPPED_ROW_LINE else rows_by_index.get(next(row_indices))
                new_file.write(line if new_row is None else _encode_row(new_row))
        self._append_log_file = self._append_log_path.open("ab")

    def read_rows(self) -> Iterator[dict[str, Any]]:
        """Yields the output rows of this run and earlier runs. A completed CSV or xlsx file has lists as JSON text."""
        if self._append_log_path.exists():
            with self._append_log_path.open("rb") as append_log_file:
                yield from (row for row in map(json.loads, append_log_file) if row is not None)
        elif self._read_completion_marker().get("written"):
            yield from reader.read_records(self.output_path)

    def _get_sidecar_path(self, sidecar_suffix: str) -> Path:
        return self.output_path.with_name(f".{self.output_path.name}.{sidecar_suffix}")

    def _find_sidecar_paths(self, suffix_pattern: str) -> list[Path]:
        sidecar_prefix = f".{self.output_path.name}."
        matching_paths = self.output_path.parent.glob(glob.escape(sidecar_prefix) + suffix_pattern)
        # The sidecar files of the output NAME.gz match too, with one more dot.
        return [
            sidecar_path
            for sidecar_path in matching_paths
            if sidecar_path.name.removeprefix(sidecar_prefix).count(".") == 1
        ]

    def _read_completion_marker(self) -> dict[str, Any]:
        try:
            return json.loads(self._completion_marker_path.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def _count_reusable_rows(self) -> int:
        """Returns the input row count of a completed identical run whose output is unmodified, or 0."""
        completion_marker = self._read_completion_marker()
        if completion_marker.get("key") != self._run_fingerprint:
            return 0
        return (
            completion_marker["done"]
            if completion_marker.get("output") == fingerprint.compute_source_fingerprint(self.output_path)
            else 0
        )

    def _open_append_log(self) -> None:
        """Opens the append log, counts its complete lines and truncates the file after the last complete line."""
        for append_log_path in set(self._find_sidecar_paths("*.partial")) - {self._append_log_path}:
            logger.info(
                "%s contains an unfinished run with other settings or input; repeat that command to resume",
                append_log_path,
            )
        if self.output_path.exists():
            logger.info("%s exists, and will be replaced when this run finishes", self.output_path)
        self._append_log_file = self._append_log_path.open("a+b")
        self._append_log_file.seek(0)
        valid_byte_count = 0
        for line in self._append_log_file:
            if not _is_complete_line(line):
                break
            valid_byte_count += len(line)
            self.completed_row_count += 1
        self._append_log_file.truncate(valid_byte_count)
        if self.completed_row_count:
            logger.info("%s: resuming after %d rows", self.output_path, self.completed_row_count)

    def _rebuild_append_log(self) -> IO[bytes]:
        """Recreates the append log from a completed output, and returns the open file."""
        completion_marker = self._read_completion_marker()
        skipped_row_count = completion_marker["done"] - completion_marker["written"]
        with atomic_write.open_file(self._append_log_path) as append_log_file:
            append_log_file.writelines(map(_encode_row, self.read_rows()))
            append_log_file.write(_SKIPPED_ROW_LINE * skipped_row_count)
        return self._append_log_path.open("ab")

    def _write_output(self) -> None:
        """Converts the append log to the output file and writes the completion marker."""
        try:
            writers.write_records(self.output_path, self.read_rows())
        except UserError as error:  # the rows exceed a limit of xlsx
            fallback_path = self.output_path.with_name(f"{self.output_path.name}.{self._run_fingerprint[:8]}.jsonl")
            writers.write_records(fallback_path, self.read_rows())
            raise UserError(f"{error}; the rows are saved in {fallback_path} instead") from None
        with self._append_log_path.open("rb") as append_log_file:
            output_row_count = sum(line != _SKIPPED_ROW_LINE for line in append_log_file)
        completion_marker = {
            "version": _APPEND_LOG_VERSION,
            "key": self._run_fingerprint,
            "done": self._input_row_count,
            "written": output_row_count,
            "output": fingerprint.compute_source_fingerprint(self.output_path),
        }
        atomic_write.write_json(self._completion_marker_path, completion_marker)
        self._append_log_path.unlink()


def _encode_row(row: Mapping[str, Any] | None) -> bytes:
    return f"{json_encoding.to_json(row)}\n".encode()


def _is_complete_line(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return line.endswith(b"\n")
