"""The recipe for real tasks: GRPO on the detector's verdicts.

Set --config.data.reference to unlabelled English prompts, chat logs or a directory of documents. Contexts are never
truncated, so longer ones leave fewer steps in `grpo.minutes`.
"""


def get_config():
    return {
        "algorithm": "grpo",
        "train": {"method": "lora", "steps": 100, "batch_size": 4, "learning_rate": 5e-4, "checkpoint_every": 4},
        "lora": {
            "rank": 16,
            "alpha": 32,
            "targets": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        },
        "grpo": {"minutes": 40, "keep_length": True},
        "eval": {"examples": 16, "max_new_tokens": 128},
    }
