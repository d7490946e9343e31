"""Predicates for the data sources that a config and an algorithm train on."""

from jaxsyn.config.schema import Algorithm, Config


def uses_reference_rows(config: Config, algorithm: Algorithm) -> bool:
    """Returns whether the run trains on the prompts of `data.reference`."""
    return algorithm != "dpo" and config.train.alpha < 1


def uses_names_task(config: Config, algorithm: Algorithm) -> bool:
    """Returns whether the run trains on the generated names task."""
    return algorithm == "train" and config.train.alpha > 0 and config.data.train == "names"


def uses_task_rows(config: Config, algorithm: Algorithm) -> bool:
    """Returns whether the run trains on a file or Hub dataset that `data.train` specifies."""
    if algorithm == "dpo":
        return config.data.train != "embellishments"
    return config.train.alpha > 0 and config.data.train != "names"
