"""Fine-tunes a model with online reinforcement learning (GRPO) on unlabelled prompts. Rerunning the command resumes it.

  jaxsyn grpo --config.data.reference=questions.csv --workdir=checkpoints/grpo

Any --config.KEY=VALUE overrides the config: model.name, train.method, train.steps, grpo.samples, grpo.rewards,
grpo.judge, and the other keys in docs/config.md and docs/grpo.md.
"""

import sys
from collections.abc import Sequence

from jaxsyn.cli.training_command import TrainingCommand
from jaxsyn.tokenization import tokenizer

command = TrainingCommand(__doc__, "grpo")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments`, or with `sys.argv`, and returns the exit status."""
    return command.main(arguments)


if __name__ == "__main__":
    tokenizer.disable_pytorch_import()
    sys.exit(main())
