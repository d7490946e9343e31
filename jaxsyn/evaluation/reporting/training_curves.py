"""Reader of the loss curves in a training workdir's metrics.jsonl."""

import contextlib
import json
import math
from pathlib import Path
from statistics import fmean

MAX_POINT_COUNT = 200
_LOSS_NAMES = ("loss", "nll", "kl")

Points = list[tuple[float, float]]  # (step, loss)
TrainingCurves = dict[str, Points]  # by loss name


def read_training_curves(checkpoint: str | Path | None) -> TrainingCurves:
    """Returns the loss curves of `checkpoint` with at most `MAX_POINT_COUNT` points, or {} for a PEFT directory."""
    if checkpoint is None or not (metrics_path := Path(checkpoint) / "metrics.jsonl").exists():
        return {}
    curves: TrainingCurves = {}
    with metrics_path.open("rb") as metrics_file:
        for line in metrics_file:
            with contextlib.suppress(ValueError):  # the last line is incomplete while training writes it
                row = json.loads(line)
                for loss_name in _LOSS_NAMES:
                    if isinstance(row.get(loss_name), int | float) and math.isfinite(row[loss_name]):
                        curves.setdefault(loss_name, []).append((row["step"], row[loss_name]))
    return {loss_name: _downsample_points(points) for loss_name, points in curves.items()}


def _downsample_points(points: Points) -> Points:
    window_size = math.ceil(len(points) / MAX_POINT_COUNT)
    windows = (points[start_index : start_index + window_size] for start_index in range(0, len(points), window_size))
    return [(fmean(step for step, _ in window), fmean(loss for _, loss in window)) for window in windows]
