"""SynTra's full-model baseline without reference data."""

from jaxsyn.config_files import read_config


def get_config():
    return read_config("orca_full") | {"train.alpha": 1.0}
