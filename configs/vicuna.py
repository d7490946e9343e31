"""SynTra on Vicuna 1.1 13B. The paper reuses Orca's settings."""

from jaxsyn.config_files import read_config


def get_config():
    return read_config("orca") | {"model.name": "lmsys/vicuna-13b-v1.1", "model.format": "vicuna"}
