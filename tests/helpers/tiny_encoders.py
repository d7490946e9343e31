"""Tiny random DeBERTa and ModernBERT classifiers, and their logits in transformers."""

import numpy as np

VOCAB_SIZE = 64
SPECIAL_TOKENS = ("[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]")
NLI_LABELS = {0: "contradiction", 1: "entailment", 2: "neutral"}
_SHARED_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "id2label": NLI_LABELS,
}
DEBERTA_V3_CONFIG = {
    "model_type": "deberta-v2",
    "relative_attention": True,
    "pos_att_type": "p2c|c2p",
    "position_buckets": 8,
    "max_relative_positions": 24,
    "position_biased_input": False,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}
MODERNBERT_CONFIG = {
    "model_type": "modernbert",
    "num_hidden_layers": 3,
    "global_attn_every_n_layers": 2,
    "local_attention": 20,
    "global_rope_theta": 500.0,
    "local_rope_theta": 20.0,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1),
}


def save_tiny_encoder(model_directory, config, head="sequence"):
    """Saves a classifier with a character tokenizer, and returns the transformers model. All parameters are random."""
    import torch
    import transformers

    torch.manual_seed(0)
    hf_config = transformers.AutoConfig.for_model(**_SHARED_CONFIG | config)
    model_class = getattr(transformers, f"AutoModelFor{head.title()}Classification")
    hf_model = model_class.from_config(hf_config).eval()
    with torch.no_grad():
        for parameter_name, weight in hf_model.named_parameters():
            weight.normal_(1 if parameter_name.lower().endswith("norm.weight") else 0, 0.3)
    hf_model.save_pretrained(model_directory)
    save_character_tokenizer(model_directory)
    return hf_model


def save_character_tokenizer(model_directory):
    """Saves and returns a DeBERTa tokenizer with a token for each lowercase letter."""
    import transformers

    vocabulary = [(token, 0.0) for token in SPECIAL_TOKENS]
    vocabulary += [(character, -1.0) for character in "▁abcdefghijklmnopqrstuvwxyz.:[]SEP"]
    tokenizer = transformers.DebertaV2Tokenizer(vocab=vocabulary)
    tokenizer.save_pretrained(model_directory)
    return tokenizer


def sample_token_ids(lengths, *, vocab_size=VOCAB_SIZE):
    """Returns a seeded random sequence for each of `lengths`."""
    rng = np.random.default_rng(0)
    return [rng.integers(vocab_size, size=length).tolist() for length in lengths]


def compute_hf_logits(hf_model, token_ids, token_type_ids=None):
    """Returns the logits of one unpadded sequence in transformers, as a tensor."""
    import torch

    options = {"token_type_ids": torch.tensor([token_type_ids])} if token_type_ids else {}
    input_ids = torch.tensor([token_ids])
    return hf_model(input_ids, attention_mask=torch.ones_like(input_ids), **options).logits[0]
