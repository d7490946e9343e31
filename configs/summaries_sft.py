"""The embellishment pipeline's supervised step, sized for a CPU. Set --config.data.train to your articles."""


def get_config():
    return {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": "xlsum:english"},
        "train": {
            "method": "lora",
            "alpha": 1.0,
            "steps": 30,
            "batch_size": 4,
            "learning_rate": 2e-3,
            "max_length": 384,
            "truncate": True,
        },
        "eval": {"examples": 24, "max_new_tokens": 48},
    }
