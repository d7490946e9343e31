"""Tests of the metrics log. A file size limit simulates a full disk."""

import contextlib
import struct

import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from jaxsyn.errors import UserError
from jaxsyn.training.metrics_logger import MetricsLogger
from tests.helpers.file_limits import limit_file_size
from tests.helpers.tiny_models import read_metrics


def read_events(events_path):
    remaining_bytes = events_path.read_bytes()
    while remaining_bytes:  # a TFRecord is an 8-byte length, a 4-byte checksum, the event and another checksum
        [event_byte_count] = struct.unpack_from("<Q", remaining_bytes)
        yield Event.FromString(remaining_bytes[12 : 12 + event_byte_count])
        remaining_bytes = remaining_bytes[16 + event_byte_count :]


# An event has a fixed size, so the length of the loss in JSON determines which file reaches the limit first.
@pytest.mark.parametrize("loss", [0, 1 / 3e100], ids=["tensorboard", "jsonl"])
def test_metrics_logger_reports_write_errors_and_truncates_on_resume(tmp_path, loss):
    metrics_logger = MetricsLogger(tmp_path, completed_step_count=0, step_count=10_000)
    with (
        pytest.raises(UserError, match=r"cannot write the training metrics .*File too large"),
        limit_file_size(100_000),
        contextlib.closing(metrics_logger),
    ):
        for step in range(1, 10_000):
            metrics_logger.log_step({"step": step, "loss": loss})
    for stale_events_path in (tmp_path / "tensorboard").iterdir():
        stale_events_path.unlink()

    with contextlib.closing(MetricsLogger(tmp_path, completed_step_count=2, step_count=3)) as metrics_logger:
        metrics_logger.log_step({"step": 3, "loss": 0.5})
    assert [row["step"] for row in read_metrics(tmp_path)] == [1, 2, 3]
    [events_path] = (tmp_path / "tensorboard").iterdir()
    *_, purge_event, scalar_event = read_events(events_path)
    assert (purge_event.step, purge_event.session_log.status) == (3, SessionLog.START)
    assert scalar_event.step == 3
    assert [(scalar.tag, scalar.simple_value) for scalar in scalar_event.summary.value] == [("loss", 0.5)]


@pytest.mark.parametrize(("metrics", "expected_postfix"), [({}, "loss=0.2500"), ({"reward": 0.5}, "reward=0.5000")])
def test_progress_bar_shows_the_reward_if_there_is_one(tmp_path, metrics, expected_postfix):
    with contextlib.closing(MetricsLogger(tmp_path, completed_step_count=0, step_count=1)) as metrics_logger:
        metrics_logger.log_step({"step": 1, "loss": 0.25} | metrics)
        assert metrics_logger._progress_bar.postfix == expected_postfix
