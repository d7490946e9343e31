"""Forward passes of a single sequence, in jaxsyn and in transformers."""

import numpy as np
import torch
import transformers

from jaxsyn.data.packing import PackedRow, TokenizedExample, make_packed_batch
from jaxsyn.models.llama import modeling
from jaxsyn.runtime import compilation


def compute_jaxsyn_logits(loaded_model, token_ids):
    """Returns the float32 logits of shape (len(token_ids), vocab_size) for the result of `api.load`."""
    example = TokenizedExample([*token_ids, 0])  # the last token of an example is not an input
    batch = make_packed_batch([PackedRow({0: example})], len(token_ids))

    def compute_hidden_states(params):
        return modeling.apply_model_to_batch(loaded_model.engine.model, params, batch)[0]

    hidden_states = compilation.jit(compute_hidden_states)(dict(loaded_model.params))
    return np.float32(hidden_states[0]) @ np.float32(modeling.get_output_embedding(loaded_model.params)).T


def load_hf_model(model_directory):
    """Returns the transformers model from `model_directory` in float32 and evaluation mode."""
    return transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32).eval()


def compute_hf_logits(hf_model, token_ids):
    """Returns the logits of shape (len(token_ids), vocab_size)."""
    with torch.no_grad():
        return hf_model(torch.tensor([token_ids])).logits[0].numpy()


def generate_hf_greedy_token_ids(hf_model, token_ids, max_new_tokens):
    """Returns the ids of the greedy continuation of `token_ids`."""
    input_ids = torch.tensor([token_ids])
    output_ids = hf_model.generate(input_ids, do_sample=False, max_new_tokens=max_new_tokens, pad_token_id=0)
    return tuple(output_ids[0, len(token_ids) :].tolist())
