"""The Tunix runner for DPO. Tunix pins its JAX version, so install it with jaxsyn in a separate environment."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.sft.dpo import dpo_trainer


def _pad_rows(rows, *, pads_left=False):
    """Returns token ids padded to the longest of `rows`, and their mask."""
    max_length = max(map(len, rows))
    pad_counts = [max_length - len(row) for row in rows]
    token_ids = np.array(
        [
            np.pad(row, (pad_count, 0) if pads_left else (0, pad_count))
            for row, pad_count in zip(rows, pad_counts, strict=True)
        ]
    )
    return token_ids, token_ids > 0


def _collate_pairs(pairs):
    prompt_rows, chosen_rows, rejected_rows = zip(*pairs, strict=True)
    completion_ids, completion_mask = _pad_rows([*chosen_rows, *rejected_rows])
    chosen_ids, rejected_ids = np.split(completion_ids, 2)
    chosen_mask, rejected_mask = np.split(completion_mask, 2)
    prompt_ids, prompt_mask = _pad_rows(prompt_rows, pads_left=True)
    return dpo_trainer.TrainingInput(prompt_ids, prompt_mask, chosen_ids, chosen_mask, rejected_ids, rejected_mask)


class DpoRunner:
    """Tunix's LoRA DPO trainer on the same token ids that jaxsyn trains on."""

    def __init__(self, job, trial_inputs, batch_size):
        model_directory = job.download_model()
        hf_config = json.loads(Path(model_directory, "config.json").read_bytes())
        model_config = llama.ModelConfig(
            num_layers=hf_config["num_hidden_layers"],
            vocab_size=hf_config["vocab_size"],
            embed_dim=hf_config["hidden_size"],
            hidden_dim=hf_config["intermediate_size"],
            num_heads=hf_config["num_attention_heads"],
            head_dim=hf_config["hidden_size"] // hf_config["num_attention_heads"],
            num_kv_heads=hf_config["num_key_value_heads"],
            rope_theta=hf_config["rope_theta"],
            norm_eps=hf_config["rms_norm_eps"],
            weight_tying=hf_config["tie_word_embeddings"],
        )
        self._mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
        with self._mesh:
            dtype = jax.numpy.dtype(job.dtype)
            base_model = create_model_from_safe_tensors(model_directory, model_config, self._mesh, dtype)
            lora_provider = qwix.LoraProvider(module_path=".*q_proj|.*v_proj", rank=32, alpha=16)
            self._policy = qwix.apply_lora_to_model(
                base_model, lora_provider, rngs=nnx.Rngs(0), **base_model.get_model_input()
            )
            training_config = dpo_trainer.DPOTrainingConfig(
                eval_every_n_steps=10**9, gradient_accumulation_steps=max(job.batch_size // batch_size, 1)
            )
            self._trainer = dpo_trainer.DPOTrainer(self._policy, base_model, optax.adamw(1e-5), training_config)
        self._trainer.is_managed_externally = True  # permits more than one call of `train`
        pairs = sorted(trial_inputs["examples"], key=lambda pair: len(pair[0]))
        self._batches = [
            _collate_pairs(pairs[start_index : start_index + batch_size])
            for start_index in range(0, len(pairs), batch_size)
        ]
        self.run_trial()  # compiles each batch shape before timing

    def run_trial(self):
        with self._mesh:
            self._trainer.train(self._batches)
        jax.block_until_ready(nnx.state(self._policy))


def create_runner(job, *, trial_inputs, batch_size):
    """Returns the runner of a DPO job."""
    return DpoRunner(job, trial_inputs, batch_size)
