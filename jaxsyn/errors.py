"""The exceptions that commands print without a traceback."""


class UserError(Exception):
    """An invalid input or setting. The message names the cause and any known fix."""


class GateFailure(Exception):
    """A command wrote its outputs, and a system breached --max_hallucination_rate or --fail_if_worse."""


class TrainingInterrupted(Exception):
    """A training run received a termination signal and saved a checkpoint before exiting."""
