"""Quantized frozen weights, compared with dense computation on the dequantized weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch

from jaxsyn import api, export
from jaxsyn.config.constants import PROJECTIONS
from jaxsyn.kernels.cpu import CpuKernels
from jaxsyn.kernels.quantization import dequantize_weight, quantize_weight
from jaxsyn.models.memory import estimate_weight_bytes
from tests.helpers.devices import make_case, run_case, save_model_and_data
from tests.helpers.forward import compute_hf_logits, compute_jaxsyn_logits, load_hf_model
from tests.helpers.tiny_models import read_metrics


@functools.partial(jax.jit, static_argnums=1)
def round_trip_weight(weight, mode):
    return dequantize_weight(quantize_weight(weight, mode), jnp.float32)


def make_weight(column_count):
    """Returns four random rows of different magnitudes, a zero row and a constant row."""
    rng = np.random.default_rng(0)
    weight = np.float32(rng.normal(size=(6, column_count)) * [[1e-6], [0.02], [1], [300], [0], [0]])
    weight[5] = 0.5
    return weight


@pytest.fixture(scope="module")
def setup_directory(tmp_path_factory):
    return save_model_and_data(tmp_path_factory.mktemp("quantization"))


@pytest.mark.parametrize("mode", ["fp8", "int8"])
def test_8_bit_error_is_at_most_half_a_level(mode):
    weight = make_weight(96)
    row_maxima = np.abs(weight).max(axis=1, keepdims=True)
    max_errors = np.abs(weight) / 16 + row_maxima / 448 / 1024 if mode == "fp8" else row_maxima / 254
    assert np.all(np.abs(round_trip_weight(weight, mode) - weight) <= 1.001 * max_errors)


@pytest.mark.parametrize("column_count", [96, 48])
def test_int4_error_is_below_min_max_quantization_error(column_count):
    weight = make_weight(column_count)
    actual = np.asarray(round_trip_weight(weight, "int4"))
    groups = weight[:4].reshape(4, 3, -1)
    offsets = groups.min(axis=2, keepdims=True)
    scales = np.ptp(groups, axis=2, keepdims=True) / 15
    min_max_weight = (np.round((groups - offsets) / scales) * scales + offsets).reshape(4, -1)
    assert np.all(np.linalg.norm(actual[:4] - weight[:4], axis=1) < np.linalg.norm(min_max_weight - weight[:4], axis=1))
    np.testing.assert_array_equal(actual[4:], weight[4:])


@pytest.mark.parametrize(("mode", "tolerance"), [("fp8", 0.04), ("int8", 1e-5), ("int4", 1e-5)])
def test_quantized_linear_and_gradient_match_dequantized_weight(mode, tolerance):
    rng = np.random.default_rng(0)
    weight, inputs, output_grad = (np.float32(rng.normal(size=shape)) for shape in [(48, 64), (5, 64), (5, 48)])
    row_scales = np.float32([[1e-8], [1e-3], [1], [1e4], [1]])
    inputs *= row_scales
    output_grad *= row_scales

    @jax.jit
    def run_forward_and_backward_passes(weight):
        quantized_weight = quantize_weight(weight, mode)
        outputs, compute_input_grads = jax.vjp(
            lambda inputs: CpuKernels().apply_linear(inputs, quantized_weight), inputs
        )
        return outputs, *compute_input_grads(output_grad), dequantize_weight(quantized_weight, jnp.float32)

    outputs, input_grad, dense_weight = map(np.asarray, run_forward_and_backward_passes(weight))
    for actual, expected in [(outputs, inputs @ dense_weight.T), (input_grad, output_grad @ dense_weight)]:
        assert np.all(np.linalg.norm(actual - expected, axis=1) < tolerance * np.linalg.norm(expected, axis=1))


def test_int4_model_matches_transformers_and_memory_estimate(setup_directory):
    model = api.load(setup_directory / "model", dtype="float32", quantization="int4", format="chatml")
    hf_model = load_hf_model(setup_directory / "model")
    for module_name, module in hf_model.named_modules():
        if module_name.endswith(PROJECTIONS):
            module.weight.data = torch.tensor(np.asarray(round_trip_weight(module.weight.detach().numpy(), "int4")))
    token_ids = list(range(3, 200))
    actual_logits = compute_jaxsyn_logits(model, token_ids)
    np.testing.assert_allclose(actual_logits, compute_hf_logits(hf_model, token_ids), atol=1e-4)
    actual_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(dict(model.params)))
    assert actual_bytes == estimate_weight_bytes(model.engine.model.config, "float32", "int4")


def test_dpo_trains_on_quantized_weights_and_exports_unquantized_weights(setup_directory, tmp_path):
    run_case(**make_case(setup_directory, tmp_path / "run", "lora", "dpo", **{"model.quantization": "fp8"}))
    losses = [row["loss"] for row in read_metrics(tmp_path / "run")]
    assert losses[0] == pytest.approx(np.log(2), abs=1e-3)
    assert abs(losses[-1] - losses[0]) > 1e-3
    assert export.main([f"--checkpoint={tmp_path}/run", "--format=hf", f"--output={tmp_path}/export"]) == 0
    actual, expected = (
        safetensors.numpy.load_file(model_directory / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
        for model_directory in (tmp_path / "export", setup_directory / "model")
    )
    np.testing.assert_array_equal(actual, expected)


def test_full_finetuning_rejects_quantization(setup_directory, tmp_path):
    with pytest.raises(api.UserError, match="quantization=int8 applies to frozen weights"):
        run_case(**make_case(setup_directory, tmp_path, "full", "supervised", **{"model.quantization": "int8"}))
