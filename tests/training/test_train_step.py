"""Tests of gradient accumulation, rematerialization and the treatment of frozen parameters."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxsyn.runtime.sharding import create_mesh
from jaxsyn.training.objectives.syntra import compute_syntra_loss
from tests.helpers.tracing import make_llama_config, make_run_config, trace_train_step
from tests.training.first_step import FirstStep, assert_close


def trace_small_step(method, *, layer_count=2, row_length=64, remat_token_threshold=64):
    llama_config = make_llama_config(64, 2048, layer_count, num_attention_heads=4)
    return trace_train_step(
        llama_config,
        make_run_config(method, "float32"),
        create_mesh(),
        rows_per_device=1,
        row_length=row_length,
        remat_token_threshold=remat_token_threshold,
    )


def count_mlp_matmuls(traced_step):
    return sum("dot_general" in line and "2048x" in line for line in traced_step.lower().as_text().splitlines())


@pytest.fixture(scope="module")
def dropout_step(tiny_model, tmp_path_factory):
    overrides = {"train.method": "lora", "train.alpha": 1, "lora.dropout": 0.3}
    return FirstStep(tiny_model, tmp_path_factory.mktemp("dropout_step"), overrides)


@pytest.mark.parametrize("algorithm", ["train", "dpo"])
def test_compute_gradients_is_independent_of_micro_batch_size(tiny_model, tmp_path, algorithm):
    overrides = {"train.batch_size": 8, "data.names_per_list": 2}
    single_batch_step = FirstStep(tiny_model, tmp_path, overrides | {"train.micro_batch_tokens": 4096}, algorithm)
    multi_batch_step = FirstStep(tiny_model, tmp_path, overrides | {"train.micro_batch_tokens": 64}, algorithm)
    assert len(single_batch_step.batch.micro_batches) == 1 and len(multi_batch_step.batch.micro_batches) >= 4
    expected_gradients, expected_metrics = single_batch_step.compute_gradients()
    actual_gradients, actual_metrics = multi_batch_step.compute_gradients()
    assert actual_metrics == pytest.approx(jax.tree.map(float, expected_metrics), rel=1e-4, abs=1e-5)
    for parameter_path, expected_gradient in expected_gradients.items():
        assert_close(actual_gradients[parameter_path], expected_gradient)


@pytest.mark.parametrize("remat_token_threshold", [0, 10_000], ids=["layers", "attention"])
def test_compute_gradients_is_independent_of_remat(dropout_step, remat_token_threshold):
    kernels = dataclasses.replace(dropout_step.training_run.model.kernels, max_saved_attention_length=0)
    model = dropout_step.training_run.model.clone(kernels=kernels, remat_token_threshold=remat_token_threshold)
    train_step = dropout_step.create_train_step(functools.partial(compute_syntra_loss, model=model, alpha=1))
    actual_gradients, _ = train_step.compute_gradients(dropout_step.params, dropout_step.batch, 0)
    expected_gradients, _ = dropout_step.compute_gradients()
    for parameter_path, expected_gradient in expected_gradients.items():
        assert_close(actual_gradients[parameter_path], expected_gradient)


def test_dropout_mask_depends_only_on_step_index(dropout_step):
    def compute_loss(step_index):
        _, metrics = dropout_step.train_step.compute_gradients(dropout_step.params, dropout_step.batch, step_index)
        return float(metrics["loss"])

    assert compute_loss(0) == compute_loss(0) != compute_loss(1)


def test_run_step_updates_and_donates_only_trainable_parameters(dropout_step):
    frozen_params, initial_params = dropout_step.params
    train_step = dropout_step.train_step
    donated_params = jax.tree.map(lambda param: param.copy(), initial_params)
    train_state = train_step.init_state(dropout_step.params._replace(trainable=donated_params))
    train_state, _ = train_step.run_step(frozen_params, train_state, dropout_step.batch, 0)

    assert all(param.is_deleted() for param in donated_params.values())
    assert not any(param.is_deleted() for param in jax.tree.leaves(frozen_params))
    assert train_state.trainable_params.keys() == initial_params.keys()
    assert not any(
        np.array_equal(train_state.trainable_params[parameter_path], param)
        for parameter_path, param in initial_params.items()
    )
    trainable_value_count = sum(param.size for param in initial_params.values())
    state_value_count = sum(leaf.size for leaf in jax.tree.leaves(train_state.optimizer_state))
    assert state_value_count == 2 * trainable_value_count + 2  # 2 moments and 2 step counters


# An MLP has 3 forward matmuls, 3 for the gradient of its input and 3 for the gradients of its weights.
@pytest.mark.parametrize(("method", "expected_count"), [("postfix", 6), ("full", 9)])
def test_gradient_program_skips_gradients_of_frozen_weights(method, expected_count):
    assert count_mlp_matmuls(trace_small_step(method)) == expected_count


def test_gradient_program_rematerializes_only_above_remat_token_threshold():
    short_row_step = trace_small_step("postfix", row_length=64, remat_token_threshold=64)
    long_row_step = trace_small_step("postfix", row_length=96, remat_token_threshold=64)
    assert count_mlp_matmuls(short_row_step) < count_mlp_matmuls(long_row_step)


def test_gradient_program_size_is_independent_of_layer_count():
    def count_program_lines(layer_count):
        return trace_small_step("lora", layer_count=layer_count, remat_token_threshold=0).lower().as_text().count("\n")

    assert count_program_lines(40) == count_program_lines(4)
