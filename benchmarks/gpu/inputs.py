"""Writers of random models and random rows, in files that both jaxsyn and the PyTorch baselines read."""

import json
import math

import numpy as np

from jaxsyn.models.llama.config import LlamaConfig

_SIZE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODEL_CONFIGS = {
    "tiny": dict(zip(_SIZE_KEYS, (64, 128, 2, 4, 2), strict=True), vocab_size=512),
    "1B": dict(zip(_SIZE_KEYS, (2048, 8192, 16, 32, 8), strict=True), vocab_size=128_256, tie_word_embeddings=True),
    "7B": dict(zip(_SIZE_KEYS, (4096, 11_008, 32, 32, 32), strict=True), vocab_size=32_000),
    "8B": dict(zip(_SIZE_KEYS, (4096, 14_336, 32, 32, 8), strict=True), vocab_size=128_256),
    "13B": dict(zip(_SIZE_KEYS, (5120, 13_824, 40, 40, 40), strict=True), vocab_size=32_000),
}
BATCH_SIZE = 8
SYSTEM_MESSAGE = "w3"  # one token, because only jaxsyn would compute a longer shared prefix once per batch
_DEFAULT_CONFIG = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 32_768, "eos_token_id": 2}
_SPECIAL_TOKENS = ("<unk>", "<|im_start|>", "<|im_end|>")
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


def save_model(model_directory, config_overrides, weight_std=0.02):
    """Writes a random model to `model_directory`. All layers share their tensors, so a 13B model is 1.3 GB."""
    import torch

    hf_config = _DEFAULT_CONFIG | config_overrides
    model_directory.mkdir(parents=True)
    (model_directory / "config.json").write_text(json.dumps(hf_config))
    random_values = torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0)).mul(weight_std).bfloat16()
    tensors = {}
    for parameter_index, (parameter_path, parameter_spec) in enumerate(
        LlamaConfig.from_hf_config(hf_config).get_parameter_specs().items()
    ):
        value_count = math.prod(parameter_spec.layer_shape)
        tiled_values = random_values.roll(12_345 * parameter_index).repeat(math.ceil(value_count / len(random_values)))
        weight_mean = 1 if "norm" in parameter_path else 0
        tensor = tiled_values[:value_count].reshape(parameter_spec.layer_shape).clone().add_(weight_mean)
        tensors |= dict.fromkeys(parameter_spec.get_hf_names(), tensor)
    torch.save(tensors, model_directory / "pytorch_model.bin")
    _save_tokenizer(model_directory, hf_config["vocab_size"])
    return model_directory


def save_rows(output_path, row_count, vocab_size, **length_ranges):
    """Writes `row_count` rows of random words. `length_ranges` maps column names to (minimum, maximum) lengths."""
    rng = np.random.default_rng(0)

    def generate_text(min_length, max_length):
        token_ids = rng.integers(len(_SPECIAL_TOKENS), vocab_size, rng.integers(min_length, max_length + 1))
        return " ".join(f"w{token_id}" for token_id in token_ids)

    rows = (
        {column_name: generate_text(*length_range) for column_name, length_range in length_ranges.items()}
        for _ in range(row_count)
    )
    output_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return output_path


def make_training_settings(model_directory, rows_path, overrides):
    """Returns the settings of a 1,000-step run. The step count determines how many batch shapes are compiled."""
    return {
        "model.name": str(model_directory),
        "data.train": str(rows_path),
        "system_message": SYSTEM_MESSAGE,
        "postfix.init": SYSTEM_MESSAGE,
        "train.alpha": 1,
        "train.batch_size": BATCH_SIZE,
        "train.steps": 1000,
        "train.learning_rate": 1e-5,
        "eval.examples": 0,
        **overrides,
    }


def _save_tokenizer(model_directory, vocab_size):
    """Writes a word-level tokenizer whose words are `w3` to `w<vocab_size - 1>`."""
    import tokenizers

    words = [*_SPECIAL_TOKENS, *(f"w{token_id}" for token_id in range(len(_SPECIAL_TOKENS), vocab_size))]
    vocabulary = {word: token_id for token_id, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(_SPECIAL_TOKENS))
    tokenizer.save(str(model_directory / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<unk>",
        "chat_template": _CHAT_TEMPLATE,
    }
    (model_directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
