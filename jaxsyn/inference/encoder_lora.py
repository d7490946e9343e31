"""LoRA weights of an encoder's last layers: reading, concatenation and merging. JAX is imported only to merge."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxsyn.errors import UserError

if TYPE_CHECKING:
    from jaxsyn.inference.encoder import Encoder

# By path, such as "layers/o_proj/lora_A" of shape (layer_count, rank, I) and "layers/o_proj/lora_B" of shape
# (layer_count, O, rank). The layers are the encoder's last `layer_count` layers, and the scale is 1.
LoraParams = dict[str, np.ndarray]


def read_lora(lora_path: str | Path) -> LoraParams:
    """Returns the tensors of the safetensors file `lora_path`, or raises UserError if it is damaged."""
    import safetensors.numpy

    try:
        return safetensors.numpy.load_file(lora_path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{lora_path} is damaged: {error}") from None


def concatenate_loras(first_params: LoraParams, second_params: LoraParams) -> LoraParams:
    """Returns the LoRA whose update is the sum of both updates. `first_params` may be empty."""
    if not first_params:
        return second_params
    return {
        path: np.concatenate([first_params[path], matrix], axis=1 if path.endswith("lora_A") else 2)
        for path, matrix in second_params.items()
    }


def merge_lora(encoder: "Encoder", lora_params: LoraParams) -> "Encoder":
    """Returns a copy of `encoder` whose weights include the update of `lora_params`."""
    import jax.numpy as jnp

    from jaxsyn.runtime import compilation

    kernels = encoder.model.kernels

    def add_updates(weights: dict, lora_params: dict) -> dict:
        merged_weights = {}
        for weight_path, stored_weight in weights.items():
            lora_a, lora_b = (lora_params[weight_path.replace("weight", name)] for name in ("lora_A", "lora_B"))
            update = jnp.matmul(lora_b.astype(jnp.float32), lora_a.astype(jnp.float32), precision="highest")
            weight = kernels.from_storage(stored_weight)
            merged_weight = weight.astype(jnp.float32).at[-len(update) :].add(update)
            merged_weights[weight_path] = kernels.to_storage(merged_weight.astype(weight.dtype))
        return merged_weights

    weight_paths = [path.replace("lora_A", "weight") for path in lora_params if path.endswith("lora_A")]
    weights = {weight_path: encoder.params[weight_path] for weight_path in weight_paths}
    return dataclasses.replace(encoder, params=encoder.params | compilation.jit(add_updates)(weights, lora_params))
