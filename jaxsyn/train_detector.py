"""Fits the detector to labelled responses, and prints its cross-validated accuracy.

  jaxsyn train_detector --data=checked.csv --output=my-detector
  jaxsyn score --input=responses.jsonl --output=scored.jsonl --judge=detector:my-detector

Reads what jaxsyn.calibrate reads: a table with the columns context, response, hallucinated and optionally query, or a
published dataset, of which only the development split is used.
"""

import sys
from collections.abc import Sequence

from absl import flags

from jaxsyn.cli.command import Command
from jaxsyn.evaluation import calibration
from jaxsyn.records import column_mapping

command = Command(__doc__)
_DATA = command.add_flag(
    flags.DEFINE_multi_string, "data", None, "A labelled file or directory. Repeatable.", required=True
)
_OUTPUT = command.add_flag(flags.DEFINE_string, "output", None, "A new directory for the detector.", required=True)
_COLUMNS = command.add_flag(
    flags.DEFINE_list, "columns", [], "Maps fields to columns: hallucinated=Label,context=Body."
)
_LIMIT = command.add_flag(flags.DEFINE_integer, "limit", None, "Size of a random sample from each dataset.")
_ENCODER = command.add_flag(
    flags.DEFINE_string, "encoder", None, "An NLI model. The default is the shipped detector's."
)
_METHOD = command.add_flag(
    flags.DEFINE_enum,
    "method",
    "auto",
    "head trains only the head; lora and full also train the encoder. auto is full on a GPU, given enough labels.",
    enum_values=["auto", "head", "lora", "full"],
)
_FROM_SCRATCH = command.add_flag(
    flags.DEFINE_boolean, "from_scratch", False, "Starts without the shipped detector's head and LoRA."
)
_EPOCHS = command.add_flag(flags.DEFINE_integer, "epochs", 2, "Epochs of encoder fine-tuning.", lower_bound=1)
_LEARNING_RATE = command.add_flag(
    flags.DEFINE_float, "learning_rate", None, "Peak learning rate: 5e-4 for lora, 2e-5 for full.", lower_bound=1e-9
)
_SEED = command.add_flag(
    flags.DEFINE_integer, "seed", 0, "Seed of the sample, the folds and the fine-tuning order.", lower_bound=0
)


def _run_command() -> None:
    columns = column_mapping.parse_columns(_COLUMNS.value)
    examples = calibration.load_labelled(
        _DATA.value, split="training", limit=_LIMIT.value, seed=_SEED.value, columns=columns
    )

    from jaxsyn.pipelines import detector_training

    settings = detector_training.DetectorSettings(
        encoder=_ENCODER.value,
        method=_METHOD.value,
        from_scratch=_FROM_SCRATCH.value,
        epoch_count=_EPOCHS.value,
        learning_rate=_LEARNING_RATE.value,
        seed=_SEED.value,
    )
    print(detector_training.train_detector(examples, _OUTPUT.value, settings))
    print(f"\nUse it with --judge=detector:{_OUTPUT.value}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments`, or with `sys.argv`, and returns the exit status."""
    return command.main(_run_command, arguments)


if __name__ == "__main__":
    sys.exit(main())
