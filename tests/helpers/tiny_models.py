"""Tiny random Hugging Face models, and short training runs on them."""

import json
import shutil
from pathlib import Path

SMOLLM2_MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_RUN_SETTINGS = {
    "model.dtype": "float32",
    "train.steps": 3,
    "train.batch_size": 4,
    "data.names_per_list": 4,
    "data.reference_tokens": 4,
    "eval.examples": 0,
}
TINY_HF_CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def download_smollm2_tokenizer():
    """Returns the cache directory that contains the tokenizer files of `SMOLLM2_MODEL_ID`."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM2_MODEL_ID, allow_patterns=["tokenizer*", "special_tokens_map.json"]))


def save_tiny_model(model_directory, model_type="llama", tokenizer_directory=None, seed=0, **config_overrides):
    """Saves a model of `model_type` with the tokenizer in `tokenizer_directory`, and returns `model_directory`.

    Norm weights and biases are random too, so that omitting any parameter changes the logits.
    """
    import torch
    import transformers

    torch.manual_seed(seed)
    hf_config = transformers.AutoConfig.for_model(model_type, **TINY_HF_CONFIG | config_overrides)
    model = transformers.AutoModelForCausalLM.from_config(hf_config)
    with torch.no_grad():
        for parameter_name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in parameter_name else 0, 0.2)
    model.save_pretrained(model_directory)
    for file_path in Path(tokenizer_directory or download_smollm2_tokenizer()).iterdir():
        if "token" in file_path.name or file_path.name in ("vocab.json", "merges.txt"):
            shutil.copyfile(file_path, model_directory / file_path.name)
    return model_directory


def train_tiny_model(model_directory, workdir, overrides=None, algorithm="train"):
    """Runs `api.train` or `api.dpo`, as `algorithm` selects, with `SHORT_RUN_SETTINGS`, and returns `workdir`."""
    from jaxsyn import api

    getattr(api, algorithm)(SHORT_RUN_SETTINGS | {"model.name": model_directory}, overrides, workdir=workdir)
    return workdir


def read_metrics(workdir):
    """Returns the rows of the run's metrics.jsonl."""
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
