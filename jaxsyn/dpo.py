"""Fine-tunes a model with DPO on each row's `chosen` and `rejected` answers. Rerunning the command resumes it.

  jaxsyn dpo                                # a small built-in example
  jaxsyn dpo --config.data.train=pairs.jsonl --config.train.epochs=1 --workdir=checkpoints/aligned

Any --config.KEY=VALUE overrides the config: model.name, train.init (the initial checkpoint), train.method,
train.learning_rate, dpo.beta, and the other keys in docs/config.md.
"""

import sys
from collections.abc import Sequence

from jaxsyn.cli.training_command import TrainingCommand
from jaxsyn.tokenization import tokenizer

command = TrainingCommand(__doc__, "dpo")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments`, or with `sys.argv`, and returns the exit status."""
    return command.main(arguments)


if __name__ == "__main__":
    tokenizer.disable_pytorch_import()
    sys.exit(main())
