"""SynTra on Orca, as in the paper: a 10-vector postfix, 50,000 names prompts and 50,000 SQuAD prompts.

The paper's Orca was never released, so `model.name` is Orca 2 (research licence). The paper gives no batch size for the
postfix; 8 is the default of the Hugging Face trainer, whose other defaults the paper uses.
"""


def get_config():
    return {
        "model": {"name": "microsoft/Orca-2-13b", "format": "orca2"},
        "postfix": {"length": 10, "init": " "},
        "data": {
            "train": "names",
            "names": "faker",  # "names-dataset", with the extra of that name, is the paper's source
            "names_per_list": 100,
            "reference": "rajpurkar/squad",
            "reference_share": 0.5,
            "reference_tokens": 256,
        },
        "train": {
            "method": "postfix",
            "alpha": 0.5,
            "steps": 12_500,
            "batch_size": 8,
            "learning_rate": 1e-4,
            "schedule": "linear",
            "warmup": 0.0,
            "adam_epsilon": 1e-7,
            "weight_decay": 0.0,
            "max_length": 2048,
            "truncate": True,
            "checkpoint_every": 250,
        },
        "eval": {"examples": 1000, "max_new_tokens": 128},
    }
