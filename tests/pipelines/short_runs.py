"""Data and command-line flags for short training runs on a tiny model."""

from tests.helpers.jsonl_files import write_jsonl
from tests.helpers.tiny_models import SHORT_RUN_SETTINGS

COMPLETION_ROWS = [
    {"prompt": f"Say {row_index}" + " please" * row_index, "completion": f"It is {row_index}."}
    for row_index in range(10)
]
PAIR_ROWS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No idea."} for row in COMPLETION_ROWS]


def make_flags(model_directory, workdir, overrides=None):
    """Returns the flags of a training command with the `SHORT_RUN_SETTINGS` settings and `overrides`."""
    settings = SHORT_RUN_SETTINGS | {"model.name": model_directory} | (overrides or {})
    return [
        f"--workdir={workdir}",
        *(f"--config.{config_key}={config_value}" for config_key, config_value in settings.items()),
    ]


def write_training_data(algorithm, output_directory):
    """Writes the rows for `algorithm` in `output_directory`, and returns the `data.train` setting for that file."""
    rows = PAIR_ROWS if algorithm == "dpo" else COMPLETION_ROWS
    return {"data.train": write_jsonl(output_directory / f"{algorithm}.jsonl", rows)}
