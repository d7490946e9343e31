"""SynTra's postfix without reference data: 100,000 names prompts."""

from jaxsyn.config_files import read_config


def get_config():
    return read_config("orca") | {"train.alpha": 1.0}
