"""The default configuration, with its values explicit: SynTra at a size that takes minutes on two CPU cores.

With only 140 steps, `train.learning_rate` is higher than the paper's, and `data.reference_share` is lower.
"""


def get_config():
    return {
        "seed": 0,
        "model": {"name": "HuggingFaceTB/SmolLM2-360M-Instruct", "dtype": "auto", "format": "auto"},
        "postfix": {"length": 10, "init": " "},
        "data": {
            "train": "names",
            "names": "faker",
            "names_per_list": 20,
            "reference": "builtin",
            "reference_share": 0.25,
            "reference_tokens": 32,
        },
        "train": {
            "method": "postfix",
            "alpha": 0.5,
            "steps": 140,
            "batch_size": 4,
            "learning_rate": 3e-2,
            "schedule": "linear",
            "warmup": 0.03,
            "clip": 1.0,
            "adam_epsilon": 1e-7,
            "checkpoint_every": 50,
        },
        "eval": {"examples": 100, "max_new_tokens": 48},
    }
