"""Tests of the learning rate schedule and of the optimizer's partition of the parameters."""

import jax
import numpy as np
import pytest

from jaxsyn.config.schema import TrainConfig
from jaxsyn.training.optimizer import OptimizerConfig, create_learning_rate_schedule, create_optimizer


@pytest.mark.parametrize(("schedule", "expected_rate"), [("constant", 1), ("linear", 0.75), ("cosine", 0.8536)])
def test_learning_rate_schedule_warms_up_then_decays(schedule, expected_rate):
    train_config = TrainConfig(learning_rate=1.0, warmup=0.2, schedule=schedule)
    get_learning_rate = create_learning_rate_schedule(OptimizerConfig.from_train_config(train_config, step_count=100))
    actual_rates = [float(get_learning_rate(step_index)) for step_index in (0, 20, 40)]
    assert actual_rates == pytest.approx([1 / 21, 1, expected_rate], abs=1e-4)


def test_optimizer_has_no_state_and_zero_updates_for_frozen_parameters():
    params = {"frozen": np.ones(5, np.float32), "trainable": np.ones(3, np.float32)}
    config = OptimizerConfig.from_train_config(TrainConfig(weight_decay=0.1), step_count=10)
    optimizer = create_optimizer(config, trainable_paths={"trainable"})
    gradients = jax.tree.map(np.ones_like, params)
    updates, optimizer_state = jax.jit(optimizer.update)(gradients, optimizer.init(params), params)
    assert not np.any(updates["frozen"]) and np.all(updates["trainable"] < 0)
    # 2 counters and 2 moments
    assert sorted(leaf.shape for leaf in jax.tree.leaves(optimizer_state)) == [(), (), (3,), (3,)]
