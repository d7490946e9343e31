"""Distills context-aware decoding into a LoRA, from unlabelled prompts. It needs no judge, so any language works.

Set --config.data.reference to prompts, chat logs or a directory of documents. Contexts are never truncated, so the
step time grows with the context length.
"""


def get_config():
    return {
        "train": {
            "method": "lora",
            "alpha": 0.0,
            "context_weight": 0.5,
            "steps": 80,
            "batch_size": 2,
            "learning_rate": 5e-4,
            "checkpoint_every": 10,
        },
        "lora": {
            "rank": 16,
            "alpha": 32,
            "dropout": 0.0,
            "targets": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        },
        "data": {"reference_tokens": 64},
        "eval": {"examples": 24, "max_new_tokens": 64},
    }
