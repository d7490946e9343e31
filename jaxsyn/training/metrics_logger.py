"""Per-step training metrics: metrics.jsonl, TensorBoard scalars and the progress bar."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxsyn import progress
from jaxsyn.errors import UserError


class MetricsLogger:
    """A synchronous writer of each step's metrics. A failed write raises UserError."""

    def __init__(self, log_directory: Path, completed_step_count: int, step_count: int) -> None:
        """Opens the logs in `log_directory` and discards the steps after `completed_step_count`, which are rerun."""
        # SummaryWriter writes on a background thread. A write error ends that thread without reaching the caller, and
        # `add_scalar` then blocks indefinitely on the full queue.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._log_directory = log_directory
        with self._report_write_errors():
            self._metrics_file = (log_directory / "metrics.jsonl").open("ab+")
            self._metrics_file.seek(0)
            completed_lines = itertools.islice(self._metrics_file, completed_step_count)
            self._metrics_file.truncate(sum(map(len, completed_lines)))
            tensorboard_directory = log_directory / "tensorboard"
            tensorboard_directory.mkdir(exist_ok=True)
            self._event_writer = EventsWriter(str(tensorboard_directory / "events"))
            # TensorBoard purges earlier events whose step is at least that of a START event.
            self._write_event(step=completed_step_count + 1, session_log=SessionLog(status=SessionLog.START))
        self._progress_bar = progress.create_progress_bar(step_count, "step", initial=completed_step_count)

    def log_step(self, step_metrics: Mapping[str, float]) -> None:
        """Writes the metrics of one step. `step_metrics` must contain "step" and "loss"."""
        from tensorboardX.proto.summary_pb2 import Summary

        scalars = [
            Summary.Value(tag=metric_name, simple_value=metric_value)
            for metric_name, metric_value in step_metrics.items()
            if metric_name != "step"
        ]
        with self._report_write_errors():
            self._metrics_file.write(f"{json.dumps(step_metrics)}\n".encode())
            self._metrics_file.flush()
            self._write_event(step=int(step_metrics["step"]), summary=Summary(value=scalars))
        displayed_metric = "reward" if "reward" in step_metrics else "loss"  # GRPO's loss stays near 0
        self._progress_bar.set_postfix({displayed_metric: f"{step_metrics[displayed_metric]:.4f}"}, refresh=False)
        self._progress_bar.update()

    def sync_metrics_file(self) -> None:
        """Calls fsync on metrics.jsonl, which must contain all steps of a checkpoint before the checkpoint is saved."""
        with self._report_write_errors():
            os.fsync(self._metrics_file.fileno())

    def close(self) -> None:
        """Closes the logs and the progress bar."""
        self._progress_bar.close()
        for log_stream in (self._event_writer, self._metrics_file):
            # Every write is flushed, so closing can only repeat an error that has already been raised.
            with contextlib.suppress(OSError):
                log_stream.close()

    def _write_event(self, **event_fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._event_writer.write_event(Event(wall_time=time.time(), **event_fields))
        self._event_writer.flush()

    @contextlib.contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot write the training metrics in {self._log_directory}: {error.strerror or error}. "
                "Saved checkpoints are intact: free disk space and rerun the same command to resume."
            ) from None
