"""The device's peak matmul throughput, and the model FLOPs of a workload."""

import math
import time

from jaxsyn.config.constants import PROJECTIONS

_TRIAL_COUNT = 30


def measure_peak_flops():
    """Returns the backend's default dtype, and the peak FLOP/s of a large square matmul in that dtype."""
    import jax

    from jaxsyn.kernels.selection import select_kernels
    from jaxsyn.runtime import compilation, initialization

    backend = initialization.initialize_backend()
    dtype = backend.resolve_dtype("auto")
    kernels = select_kernels(backend, head_dim=128, dtype=dtype)
    matrix_size = 2048 if backend.platform == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (matrix_size, matrix_size), dtype)

    @compilation.jit
    def multiply_matrices(left_matrix, right_matrix):
        return kernels.apply_einsum("ij,kj->ik", left_matrix, right_matrix, kernels.get_activation_dtype(dtype))

    durations = []
    for _ in range(_TRIAL_COUNT):
        start_time = time.perf_counter()
        multiply_matrices(matrix, matrix).block_until_ready()
        durations.append(time.perf_counter() - start_time)
    return dtype, 2 * matrix_size**3 / min(durations)


def count_forward_flops(model_config, sequence_lengths, target_count):
    """Returns the FLOPs of a forward pass with causal attention, and logits for only `target_count` tokens."""
    return sum(_count_dense_and_attention_flops(model_config, sequence_lengths, target_count))


def count_training_flops(plan, sequence_lengths, target_count):
    """Returns the FLOPs of training `plan` on sequences of `sequence_lengths`, including DPO's reference pass.

    Rematerialization and LoRA's low-rank products are not counted.
    """
    model_config = plan.initial_system.files.architecture
    dense_flops, attention_flops = _count_dense_and_attention_flops(model_config, sequence_lengths, target_count)
    dense_pass_count = 3 if plan.adapter.trains_base_weights else 2  # frozen weights have no gradient
    reference_flops = dense_flops + attention_flops if plan.algorithm == "dpo" else 0
    return dense_flops * dense_pass_count + attention_flops * 3 + reference_flops


def _count_dense_and_attention_flops(model_config, sequence_lengths, target_count):
    layer_parameter_count = sum(
        math.prod(model_config.get_projection_shape(projection_name)) for projection_name in PROJECTIONS
    )
    dense_flops = 2 * model_config.num_hidden_layers * layer_parameter_count * sum(sequence_lengths)
    dense_flops += 2 * model_config.vocab_size * model_config.hidden_size * target_count
    query_key_pair_count = sum(sequence_length * (sequence_length + 1) // 2 for sequence_length in sequence_lengths)
    attention_size = model_config.num_hidden_layers * model_config.num_attention_heads * model_config.head_dim
    return dense_flops, 4 * attention_size * query_key_pair_count
