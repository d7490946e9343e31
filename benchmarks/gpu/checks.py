"""Numerical checks of the flash attention kernels against the float32 reference kernels, which precede any timing."""

import dataclasses
import functools

import jax
import numpy as np

from jaxsyn.checkpointing.model_files import ModelFiles
from jaxsyn.checkpointing.pretrained import WeightLayout, WeightLoader
from jaxsyn.data.packing import Packer, TokenizedExample
from jaxsyn.data.path_packing import PathPacker
from jaxsyn.inference import loading
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.inference.scheduler import Request
from jaxsyn.kernels.gpu import GpuKernels
from jaxsyn.kernels.reference import ReferenceKernels
from jaxsyn.models.llama.config import POSTFIX_PATH
from jaxsyn.models.llama.modeling import LlamaModel
from jaxsyn.runtime import compilation, initialization, sharding
from jaxsyn.training.objectives import batching, logprobs

# Grouped-query attention, with a sliding window in one of the two layers.
MODEL_CONFIG = {
    "model_type": "mistral",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "sliding_window": 48,
    "layer_types": ["full_attention", "sliding_attention"],
}
WEIGHT_STD = 0.08  # large enough that the attention weights are far from uniform
_ROW_LENGTH = 1024
_POSTFIX_LENGTH = 4
_SEQUENCE_COUNT = 8
_MAX_NEW_TOKENS = 20
_DECODING_CASES = {"drafts": (3, 1), "batch": (24, 1), "samples": (2, 4)}  # (prompt count, samples per prompt)


@dataclasses.dataclass(frozen=True)
class _LoadedModel:
    model: LlamaModel
    params: dict
    packer: Packer

    @functools.cached_property
    def _gradient_function(self):
        def compute_loss(adapter_params, params, packed_batch):
            token_logprobs = logprobs.compute_token_logprobs(self.model, params | adapter_params, packed_batch)
            sequence_logprobs = logprobs.compute_sequence_sums(token_logprobs, packed_batch, _SEQUENCE_COUNT)
            return -sequence_logprobs.sum(), sequence_logprobs

        return compilation.jit(jax.grad(compute_loss, has_aux=True))

    def compute_gradient_and_logprobs(self, postfix, sequences):
        """Returns the gradient of the total NLL with respect to `postfix`, and each sequence's log-probability."""
        [packed_batch] = batching.pack_micro_batches(self.packer, sequences)
        gradients, sequence_logprobs = self._gradient_function({POSTFIX_PATH: postfix}, self.params, packed_batch)
        return jax.device_get((gradients[POSTFIX_PATH], sequence_logprobs))


def measure_errors(model_directory, flash_implementation, *, dtype, quantization="none"):
    """Returns the relative error of the gradient, and each decoding case's log-probability error per token."""
    backend = initialization.initialize_backend()
    model_files = ModelFiles(str(model_directory))
    mesh = sharding.create_mesh()
    vocab_size = model_files.architecture.vocab_size
    rng = np.random.default_rng(0)

    def load_model(kernels, dtype, packer):
        weight_layout = WeightLayout.select_layout(quantization, mesh, kernels.uses_flash_attention)
        params = WeightLoader(model_files, dtype, mesh, kernels=kernels, layout=weight_layout).load_params()
        return _LoadedModel(LlamaModel(model_files.architecture, dtype, mesh, kernels), params, packer)

    def sample_token_ids(min_length, max_length):
        return rng.integers(3, vocab_size, rng.integers(min_length, max_length)).tolist()

    flash_kernels = GpuKernels(flash_implementation=flash_implementation)
    flash_model = load_model(flash_kernels, dtype, PathPacker(_ROW_LENGTH, _ROW_LENGTH))
    reference_packer = Packer(_ROW_LENGTH, _ROW_LENGTH, bucket_lengths=(_ROW_LENGTH,))
    reference_model = load_model(ReferenceKernels(), "float32", reference_packer)

    # All sequences share a prefix that contains the postfix, and each pair of sequences shares a prompt.
    postfix = np.float32(rng.normal(0, WEIGHT_STD, (_POSTFIX_LENGTH, model_files.architecture.hidden_size)))
    prefix_ids = [*sample_token_ids(10, 11), *range(vocab_size, vocab_size + _POSTFIX_LENGTH)]
    prompts = [prefix_ids + sample_token_ids(20, 150) for _ in range(_SEQUENCE_COUNT // 2)]
    sequences = [TokenizedExample(prompt_ids, sample_token_ids(3, 20)) for prompt_ids in prompts for _ in range(2)]
    actual_gradient, _ = flash_model.compute_gradient_and_logprobs(postfix, sequences)
    expected_gradient, _ = reference_model.compute_gradient_and_logprobs(postfix, sequences)
    errors_by_case = {
        "gradient": float(np.linalg.norm(actual_gradient - expected_gradient) / np.linalg.norm(expected_gradient))
    }

    engine = loading.create_engine(flash_model.model, {-1}, backend, reserved_bytes=0, packer=flash_model.packer)
    for case_name, (prompt_count, sample_count) in _DECODING_CASES.items():
        unique_prompts = [sample_token_ids(30, 100) for _ in range(prompt_count)]
        prompts = [prompt_ids for prompt_ids in unique_prompts for _ in range(sample_count)]
        requests = [
            Request([prompt_ids], _MAX_NEW_TOKENS, (0, request_index))
            for request_index, prompt_ids in enumerate(prompts)
        ]
        requests = list(engine.complete_requests(flash_model.params, requests, Sampling(temperature=1)))
        requests = requests[-_SEQUENCE_COUNT:]
        sequences = [TokenizedExample(request.prompt_variants[0], request.output_token_ids) for request in requests]
        _, expected_logprobs = reference_model.compute_gradient_and_logprobs(postfix, sequences)
        actual_logprobs = np.array([sum(request.logprobs) for request in requests])
        errors_by_case[case_name] = float(
            np.abs(actual_logprobs - expected_logprobs[: len(requests)]).mean() / _MAX_NEW_TOKENS
        )
    return errors_by_case
