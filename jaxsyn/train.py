"""Fine-tunes a model with SynTra, a supervised loss (train.alpha=1) or --config=grounded. Rerunning it resumes it.

  jaxsyn train                              # a small default run
  jaxsyn train --config=grounded --config.data.reference=logs.jsonl --workdir=checkpoints/mine
  jaxsyn train --config=orca --config.data.reference=squad.json --workdir=checkpoints/orca

Any --config.KEY=VALUE overrides the config: model.name, train.method (postfix, lora, full), train.steps,
train.learning_rate, train.alpha, data.train, data.reference, and the other keys in docs/config.md.
"""

import sys
from collections.abc import Sequence

from jaxsyn.cli.training_command import TrainingCommand
from jaxsyn.tokenization import tokenizer

command = TrainingCommand(__doc__, "train")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments`, or with `sys.argv`, and returns the exit status."""
    return command.main(arguments)


if __name__ == "__main__":
    tokenizer.disable_pytorch_import()
    sys.exit(main())
