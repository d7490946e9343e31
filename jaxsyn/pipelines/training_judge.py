"""The judges of a training run, whose errors name a config key instead of `--judge`."""

import contextlib
import gc
from collections.abc import Iterator

from jaxsyn.errors import UserError
from jaxsyn.grounding import judges
from jaxsyn.grounding.verdicts import Judge


def check_judge_spec(judge_spec: str, config_key: str = "eval.judge") -> None:
    """Raises UserError if `judge_spec` is not a valid value of `config_key`. Loads no model."""
    if judge_spec in judges.LLM_JUDGES:
        raise UserError(
            f"{config_key}={judge_spec} requires an LLM endpoint, which training does not have: set another "
            f"{config_key}, and run jaxsyn.evaluate --judge={judge_spec} on the checkpoint"
        )
    with _rename_flag_in_errors(judge_spec, config_key):
        judges.open_judge(judge_spec)


def check_judge_model(judge_spec: str, config_key: str = "eval.judge") -> None:
    """Downloads and loads the model of `judge_spec`, then frees it, since a run's memory plan does not include it."""
    load_judge(judge_spec, config_key)
    gc.collect()


def load_judge(judge_spec: str, config_key: str = "eval.judge") -> Judge:
    """Returns the loaded judge. This starts JAX, so it must follow distributed initialization."""
    with _rename_flag_in_errors(judge_spec, config_key):
        return judges.load_judge(judge_spec)


@contextlib.contextmanager
def _rename_flag_in_errors(judge_spec: str, config_key: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error_message = str(error).replace("--judge", f"--config.{config_key}")
        raise UserError(f"{config_key}={judge_spec}: {error_message}") from None
