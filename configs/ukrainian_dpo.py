"""The embellishment paper's alignment step, from `ukrainian_sft`'s checkpoint. The pairs come from

python -m jaxsyn.corrupt --checkpoint=checkpoints/ukrainian_sft --input=xlsum:ukrainian --entities=uk_core_news_sm \
    --pairs=paper --output=checkpoints/ukrainian_pairs.jsonl

The paper specifies no epoch count for this step; this config uses 1.
"""


def get_config():
    return {
        "system_message": "",
        "model": {"name": "meta-llama/Llama-2-13b-hf", "format": "plain"},
        "data": {"train": "checkpoints/ukrainian_pairs.jsonl"},
        "dpo": {"beta": 0.5},
        "train": {
            "init": "checkpoints/ukrainian_sft",
            "method": "lora",
            "epochs": 1,
            "batch_size": 2,
            "learning_rate": 2e-6,
            "warmup": 0.0,
            "adam_epsilon": 1e-8,
            "max_length": 512,
            "truncate": True,
            "checkpoint_every": 100,
        },
        "eval": {"examples": 100},
    }
