"""The embellishment paper's first step: LoRA on Llama 2 13B (gated), on the first 10,000 Ukrainian XL-Sum articles.

The paper specifies no batch size; 8 is the default of its trainer. docs/embellishment.md has the next steps.
"""


def get_config():
    return {
        "system_message": "",
        "model": {"name": "meta-llama/Llama-2-13b-hf", "format": "plain"},
        "lora": {"rank": 32, "alpha": 16, "dropout": 0.1, "targets": ["q_proj", "v_proj"]},
        "data": {"train": "xlsum:ukrainian"},
        "train": {
            "method": "lora",
            "alpha": 1.0,
            "epochs": 5,
            "batch_size": 8,
            "learning_rate": 2e-4,
            "warmup": 0.03,
            "adam_epsilon": 1e-8,
            "max_length": 512,
            "truncate": True,
            "checkpoint_every": 250,
        },
        "eval": {"examples": 100, "max_new_tokens": 128},
    }
