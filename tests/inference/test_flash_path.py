"""Tests for the flash attention code path without a GPU: its results on the CPU, and its programs lowered for CUDA."""

import dataclasses
import re
from unittest import mock

import pytest

from benchmarks.gpu import checks, inputs
from jaxsyn.inference.cache_layout import CacheShape
from jaxsyn.kernels.gpu import GpuKernels
from jaxsyn.models.llama.modeling import LlamaModel
from jaxsyn.runtime.sharding import create_mesh
from tests.helpers import tracing

LAYER_COUNT = 3


@pytest.fixture
def mock_cudnn_version():
    with mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", return_value=91_000):
        yield


def lower_for_cuda(traced_program):
    """Returns the StableHLO text of `traced_program`, after asserting that it contains no host callback."""
    stablehlo = traced_program.lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in stablehlo
    assert "CustomSPMDPartitioning" not in stablehlo
    return stablehlo


def test_flash_attention_gradients_and_decoding_match_blocked_attention(tmp_path):
    config = checks.MODEL_CONFIG | {"hidden_size": 32, "intermediate_size": 64, "attention_bias": True}
    model_directory = inputs.save_model(tmp_path / "model", config, weight_std=0.2)
    errors_by_check = checks.measure_errors(model_directory, "xla", dtype="float32")
    assert errors_by_check.keys() == {"gradient", "drafts", "batch", "samples"}
    assert max(errors_by_check.values()) < 1e-4


@pytest.mark.usefixtures("mock_cudnn_version")
@pytest.mark.parametrize("quantization", ["none", "fp8", "int4"])
def test_train_step_lowers_without_quadratic_arrays_or_stacked_weights(quantization):
    sliding_windows = tracing.LLAMA_13B.sliding_windows[:LAYER_COUNT]
    traced_step = tracing.trace_train_step(
        dataclasses.replace(tracing.LLAMA_13B, num_hidden_layers=LAYER_COUNT, sliding_windows=sliding_windows),
        tracing.make_run_config("lora", quantization=quantization),
        create_mesh(),
        rows_per_device=1,
        row_length=4608,
        remat_token_threshold=4608,
        path_shape=(4, 1664),
    )
    stablehlo = lower_for_cuda(traced_step)
    # The kernel without a mask occurs in the first layer's function, and in the function that later layers share.
    assert stablehlo.count("@__cudnn$fmhaSoftmaxBackward") == 2
    assert not re.search(r"(4608|1664)x(4608|1664)x", stablehlo)
    assert not re.search(rf"<{LAYER_COUNT}x\d{{4,}}x\d{{4,}}x", stablehlo)
    fused_product_pattern = r"dot_general.*\(tensor<1x4608x5120x(\w+)>, tensor<(?:15360|27648)x5120x.*x(\w+)>\n"
    expected_dtypes = ("f8E4M3FN" if quantization == "fp8" else "bf16", "bf16")  # input and output
    assert set(re.findall(fused_product_pattern, stablehlo)) == {expected_dtypes}


@pytest.mark.usefixtures("mock_cudnn_version")
@pytest.mark.parametrize("query_length", [1, 8])
def test_decode_loop_lowers_with_in_place_cache_update(query_length):
    config = tracing.make_llama_config(2048, 8192, LAYER_COUNT, num_attention_heads=32, num_key_value_heads=8)
    model = LlamaModel(config, "bfloat16", create_mesh(), GpuKernels(flash_implementation="cudnn"))
    weight_specs = tracing.make_weight_specs(model, "int4")
    cache_shape = CacheShape(row_count=4, capacity=1280)
    stablehlo = lower_for_cuda(tracing.trace_decode_loop(model, weight_specs, cache_shape, query_length=query_length))
    donated_arrays = re.findall(r"4x1280x8x64xbf16> \{[^%]*(?:tf.aliasing_output|jax.buffer_donor)", stablehlo)
    assert len(donated_arrays) == 2 * LAYER_COUNT
    # No slice, transpose or conversion of the cache. A scatter does not match: its result type is on a later line.
    assert not re.findall(r"stablehlo\.(\w+)[^\n]*-> tensor<[\dx]*1280x8x64x", stablehlo)
    assert stablehlo.count("@__cudnn$fmha") == 1
    assert "stablehlo.while" in stablehlo
