"""SynTra's full-model baseline with reference data (B.1): 100,000 examples, batch size 48."""

from jaxsyn.config_files import read_config


def get_config():
    return read_config("orca") | {
        "train.method": "full",
        "train.batch_size": 48,
        "train.steps": 2084,
        "train.learning_rate": 5e-5,
        "train.warmup": 0.03,
        "train.schedule": "cosine",
        "train.adam_epsilon": 1e-8,
    }
