"""The CPU and GPU implementations of `Kernels`, compared with the reference implementation."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsyn.data.packing import PackedRow, TokenizedExample
from jaxsyn.data.path_packing import BatchShape, make_packed_batch_with_paths
from jaxsyn.kernels.cpu import CpuKernels
from jaxsyn.kernels.gpu import GpuKernels
from jaxsyn.kernels.interface import AttentionLayout
from jaxsyn.kernels.reference import ReferenceKernels
from jaxsyn.runtime import sharding

REFERENCE_KERNELS = ReferenceKernels()
OPTIMIZED_KERNELS = {"cpu": CpuKernels(), "gpu": GpuKernels(flash_implementation="xla")}
TOLERANCES = {"float32": 1e-5, "bfloat16": 1e-2}
SEQUENCE_LENGTHS = (150, 90, 20)
ROW_LENGTH = 272  # two blocks of blocked attention, with padding after the sequences


def make_random_arrays(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def make_layout(prefix_length=0):
    """Returns the layout of one row with `SEQUENCE_LENGTHS`, whose sequences share `prefix_length` tokens."""
    examples = {
        sequence_id: TokenizedExample([0] * prefix_length + [sequence_id + 1] * (sequence_length + 1 - prefix_length))
        for sequence_id, sequence_length in enumerate(SEQUENCE_LENGTHS)
    }
    batch = make_packed_batch_with_paths([PackedRow(examples)], BatchShape(ROW_LENGTH, 4, 160))
    return AttentionLayout(batch.positions, batch.attention_end_indices, batch.paths, batch.path_indices)


def compute_outputs_and_grads(function, inputs, output_grad):
    """Returns the result of `function(*inputs)`, followed by the gradient of each input."""

    @jax.jit
    def run_forward_and_backward_passes(inputs, output_grad):
        outputs, compute_input_grads = jax.vjp(function, *inputs)
        return outputs, *compute_input_grads(output_grad.astype(outputs.dtype))

    return run_forward_and_backward_passes(inputs, output_grad)


def assert_relative_errors_below(actual_arrays, expected_arrays, tolerance):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@functools.cache
def compute_attention_and_grads(kernels, is_causal, window_size, dtype):
    """Returns the attention outputs and the gradients of the queries, keys and values, with padding masked out."""
    layout = make_layout(prefix_length=10 if is_causal else 0)
    shapes = [(1, ROW_LENGTH, num_attention_heads, 8) for num_attention_heads in (4, 2, 2, 4)]
    *inputs, output_grad = make_random_arrays(*shapes, dtype=dtype)

    def apply_attention(*inputs):
        mesh = sharding.create_mesh()
        outputs = kernels.apply_attention(*inputs, layout, mesh=mesh, window_size=window_size, is_causal=is_causal)
        return jnp.where((layout.path_indices >= 0)[..., None, None], outputs, 0)

    return compute_outputs_and_grads(apply_attention, inputs, output_grad)


@pytest.mark.parametrize("platform", OPTIMIZED_KERNELS)
@pytest.mark.parametrize(("row_count", "dtype"), [(3, "float32"), (40, "float32"), (40, "bfloat16")])
def test_apply_linear_matches_reference(platform, row_count, dtype):
    *inputs, output_grad = make_random_arrays((1, row_count, 16), (24, 16), (1, row_count, 24), dtype=dtype)
    kernels = OPTIMIZED_KERNELS[platform]
    actual = compute_outputs_and_grads(kernels.apply_linear, inputs, output_grad)
    expected = compute_outputs_and_grads(REFERENCE_KERNELS.apply_linear, inputs, output_grad)
    assert_relative_errors_below(actual, expected, TOLERANCES[dtype])
    assert actual[0].dtype == kernels.get_activation_dtype(dtype)
    assert jax.eval_shape(kernels.compute_logits, *inputs).dtype == jnp.float32


@pytest.mark.parametrize("platform", OPTIMIZED_KERNELS)
def test_softmax_kernels_match_reference(platform):
    [logits] = make_random_arrays((3, 1061))  # the slice width of `CpuKernels.compute_row_max` does not divide 1061
    logits[0, -1] = logits[1, 0] = 200  # `exp` overflows unless the maximum is subtracted

    def apply_kernels(kernels):
        return kernels.compute_row_max(logits), kernels.apply_softmax(logits), kernels.apply_log_softmax(logits)

    apply_jitted_kernels = jax.jit(apply_kernels, static_argnums=0)
    actual, expected = apply_jitted_kernels(OPTIMIZED_KERNELS[platform]), apply_jitted_kernels(REFERENCE_KERNELS)
    assert_relative_errors_below(actual, expected, 1e-6)


@pytest.mark.parametrize("platform", OPTIMIZED_KERNELS)
@pytest.mark.parametrize(
    ("is_causal", "window_size", "dtype"), [(True, 30, "float32"), (False, None, "bfloat16"), (False, 30, "float32")]
)
def test_apply_attention_matches_reference(platform, is_causal, window_size, dtype):
    actual = compute_attention_and_grads(OPTIMIZED_KERNELS[platform], is_causal, window_size, dtype)
    expected = compute_attention_and_grads(REFERENCE_KERNELS, is_causal, window_size, dtype)
    assert_relative_errors_below(actual, expected, TOLERANCES[dtype])


def test_non_causal_attention_above_materialization_limit_matches_reference(monkeypatch):
    monkeypatch.setattr("jaxsyn.kernels.blocked_attention._MAX_MATERIALIZED_LENGTH", ROW_LENGTH - 1)
    inputs = make_random_arrays(*[(1, ROW_LENGTH, 2, 8)] * 3)

    @functools.partial(jax.jit, static_argnums=0)
    def apply_attention(kernels, inputs, layout):
        return kernels.apply_attention(*inputs, layout, mesh=sharding.create_mesh(), is_causal=False)

    actual = apply_attention(CpuKernels(), inputs, make_layout())
    np.testing.assert_allclose(actual, apply_attention(REFERENCE_KERNELS, inputs, make_layout()), atol=1e-5)


@pytest.mark.parametrize("is_causal", [True, False])
def test_make_mask_is_block_diagonal_within_window(is_causal):
    token_count = sum(SEQUENCE_LENGTHS)
    sequence_ids = np.repeat(np.arange(len(SEQUENCE_LENGTHS)), SEQUENCE_LENGTHS)
    distances = np.arange(token_count)[:, None] - np.arange(token_count)
    expected = (sequence_ids[:, None] == sequence_ids) & (np.abs(distances) < 30)
    if is_causal:
        expected &= distances >= 0
    actual = np.asarray(jax.jit(lambda layout: layout.make_mask(30, is_causal=is_causal))(make_layout()))[0]
    np.testing.assert_array_equal(actual[:token_count, :token_count], expected)
    assert not actual[:token_count, token_count:].any()


@pytest.mark.parametrize("window_size", [None, 30])
def test_non_causal_attention_lowers_to_cudnn(window_size):
    kernels, layout = GpuKernels(flash_implementation="cudnn"), make_layout()
    operand_spec = jax.ShapeDtypeStruct((1, ROW_LENGTH, 2, 8), jnp.bfloat16)

    def sum_outputs(queries, keys, values):
        mesh = sharding.create_mesh()
        return kernels.apply_attention(
            queries, keys, values, layout, mesh=mesh, window_size=window_size, is_causal=False
        ).sum()

    cudnn_module = "jax._src.cudnn.fused_attention_stablehlo"  # its checks require an installed GPU
    with (
        mock.patch(f"{cudnn_module}.check_cudnn_version", return_value=91_000),
        mock.patch(f"{cudnn_module}.check_compute_capability", return_value=True),
    ):
        traced_program = jax.jit(jax.grad(sum_outputs)).trace(operand_spec, operand_spec, operand_spec)
        program_text = traced_program.lower(lowering_platforms=("cuda",)).as_text()
    assert "SoftmaxBackward" in program_text
    assert "CAUSAL" not in program_text


@pytest.mark.parametrize("platform", OPTIMIZED_KERNELS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_storage_conversion_round_trips(platform, dtype):
    kernels = OPTIMIZED_KERNELS[platform]
    [expected] = make_random_arrays((4, 3), dtype=dtype)
    storage_array = kernels.to_storage(expected)
    assert storage_array.dtype == kernels.get_storage_dtype(dtype)
    np.testing.assert_array_equal(kernels.from_storage(storage_array), expected, strict=True)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_apply_dropout_masks_are_uncorrelated_and_match_rate(rate):
    @jax.jit
    def apply_dropout(prng_key):
        return REFERENCE_KERNELS.apply_dropout(jnp.ones((512, 576)), rate, jax.random.bits(prng_key, (2,)))

    outputs, reseeded_outputs = (np.asarray(apply_dropout(jax.random.key(seed))) for seed in (0, 1))
    assert np.unique(outputs) == pytest.approx([0, 1 / (1 - rate)])
    assert (outputs == 0).mean() == pytest.approx(rate, abs=0.004)
    assert (outputs == 0).mean(axis=0).std() == pytest.approx(np.sqrt(rate * (1 - rate) / 512), rel=0.15)
    for independent_outputs in (reseeded_outputs, np.roll(outputs, 1, axis=0), np.roll(outputs, 1, axis=1)):
        assert abs(np.corrcoef(outputs.ravel(), independent_outputs.ravel())[0, 1]) < 0.01
