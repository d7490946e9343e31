"""Tests of memory estimates and plans for large models, without their weights or a GPU."""

import dataclasses

import pytest

from jaxsyn.models.adapters import create_adapter
from jaxsyn.runtime.backend import GB, create_cpu_backend, create_planned_gpu_backend
from jaxsyn.runtime.sharding import create_mesh
from jaxsyn.training.memory_estimate import TrainingWorkload, estimate_memory
from jaxsyn.training.memory_planning import plan_memory
from tests.helpers.tracing import LLAMA_13B, make_llama_config, make_run_config, trace_train_step

SMOLLM2_135M = make_llama_config(576, 1536, 30, num_attention_heads=9, num_key_value_heads=3, vocab_size=49_152)
SMOLLM2_360M = make_llama_config(960, 2560, 32, num_attention_heads=15, num_key_value_heads=5, vocab_size=49_152)
LLAMA_8B = make_llama_config(4096, 14_336, 32, num_attention_heads=32, num_key_value_heads=8, vocab_size=128_256)


def make_workload(architecture, run_config, max_sequence_length, *, has_reference_model=False):
    return TrainingWorkload(
        architecture=architecture,
        adapter=create_adapter(run_config.train.method, run_config.postfix, run_config.lora),
        model=run_config.model,
        max_sequence_length=max_sequence_length,
        has_reference_model=has_reference_model,
    )


@pytest.mark.parametrize(
    ("architecture", "method", "uses_remat"),
    [(LLAMA_13B, "full", True), (SMOLLM2_135M, "postfix", False)],
    ids=["13B", "135M"],
)
def test_estimate_memory_approximates_xla_memory_analysis(architecture, method, uses_remat):
    run_config = make_run_config(method)
    row_length = 256
    traced_step = trace_train_step(
        architecture,
        run_config,
        create_mesh(),
        rows_per_device=1,
        row_length=row_length,
        remat_token_threshold=0 if uses_remat else row_length,
    )
    memory_analysis = traced_step.lower().compile().memory_analysis()
    workload = make_workload(architecture, run_config, row_length, has_reference_model=True)
    backend = create_cpu_backend(1, GB)
    memory_plan = estimate_memory(workload, backend, (1, 1, 1), micro_batch_tokens=row_length, uses_remat=uses_remat)

    # The gradient program's arguments exclude Adam's moments and, under full fine-tuning, the frozen layers.
    argument_bytes = memory_plan.trainable_bytes / 2 + (0 if method == "full" else memory_plan.frozen_bytes)
    assert argument_bytes == pytest.approx(memory_analysis.argument_size_in_bytes, rel=0.01)
    # A second copy of the gradients would violate the lower bound.
    temporary_bytes = memory_plan.activation_bytes / backend.activation_copy_count
    assert 0.7 < temporary_bytes / memory_analysis.temp_size_in_bytes < 1.8


def test_plan_memory_uses_remat_only_for_long_rows():
    backend = create_cpu_backend(1, 24 * GB, has_bfloat16=False)
    memory_plan = plan_memory(make_workload(SMOLLM2_360M, make_run_config("lora"), 8192), backend)
    assert memory_plan.is_feasible
    assert 1024 <= memory_plan.remat_token_threshold < 8192
    short_workload = make_workload(SMOLLM2_360M, make_run_config("lora"), memory_plan.remat_token_threshold // 2)
    assert not plan_memory(short_workload, backend).uses_remat


def test_plan_memory_counts_bfloat16_checkpoint_at_stored_size_in_float32():
    architecture = dataclasses.replace(LLAMA_8B, is_checkpoint_bfloat16=True)
    workload = make_workload(architecture, make_run_config("lora", "float32"), 256)
    memory_plan = plan_memory(workload, create_cpu_backend(1, 32 * GB, has_bfloat16=False))
    assert memory_plan.frozen_bytes == pytest.approx(18.2 * GB, rel=0.005)


@pytest.mark.parametrize(
    ("architecture", "quantization", "max_sequence_length", "device_memory_gb"),
    [(LLAMA_13B, "int4", 2048, 16), (LLAMA_8B, "none", 32_768, 80)],
    ids=["13B", "8B"],
)
def test_plan_memory_fits_lora_on_one_gpu(architecture, quantization, max_sequence_length, device_memory_gb):
    workload = make_workload(architecture, make_run_config("lora", quantization=quantization), max_sequence_length)
    memory_plan = plan_memory(workload, create_planned_gpu_backend(1, device_memory_gb))
    assert memory_plan.total_bytes < 0.9 * device_memory_gb * GB
