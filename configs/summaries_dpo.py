"""The embellishment pipeline's DPO step, sized for a CPU and initialized from `summaries_sft`'s checkpoint."""


def get_config():
    return {
        "data": {"train": "checkpoints/summaries_pairs.jsonl"},
        "dpo": {"beta": 0.5},
        "train": {
            "init": "checkpoints/summaries_sft",
            "steps": 30,
            "batch_size": 4,
            "learning_rate": 3e-4,
            "max_length": 448,
            "truncate": True,
        },
        "eval": {"examples": 40},
    }
