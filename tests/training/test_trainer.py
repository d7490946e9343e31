"""Tests of the training loop with an objective that uses no language model."""

import signal

import jax.numpy as jnp
import numpy as np
import pytest

from jaxsyn.checkpointing.workdir import Workdir
from jaxsyn.config.schema import TrainConfig
from jaxsyn.errors import TrainingInterrupted
from jaxsyn.runtime import initialization, sharding
from jaxsyn.training.objectives.interface import Batch, ModelParams
from jaxsyn.training.optimizer import OptimizerConfig
from jaxsyn.training.train_step import TrainStep
from jaxsyn.training.trainer import Trainer, TrainerConfig
from tests.helpers.tiny_models import read_metrics

STEP_COUNT = 5


def replicate_scalar(scalar_value):
    return sharding.shard_array(
        np.array(scalar_value, np.float32), sharding.get_replicated_sharding(sharding.create_mesh())
    )


class RunningSumObjective:
    """A squared error whose target depends on the objective's state and on the current parameters."""

    def __init__(self, preempted_step_index=None):
        self._preempted_step_index = preempted_step_index

    def init_state(self):
        return {"target": replicate_scalar(1)}

    def build_batch(self, step_index, params, objective_state):
        if step_index == self._preempted_step_index:
            signal.raise_signal(signal.SIGTERM)
        target = objective_state["target"] + params.trainable["weight"]
        return Batch([np.float32(1), np.float32(2)], target, token_count=2), {"target": target}

    def compute_loss(self, params, micro_batch, loss_inputs, *, dropout_key):
        prediction = params.trainable["weight"] * micro_batch + params.frozen["bias"]
        return {"loss": jnp.square(prediction - loss_inputs)}


def train_scalar_model(workdir_path, objective):
    workdir_path.mkdir(exist_ok=True)
    backend = initialization.initialize_backend()
    params = ModelParams({"bias": replicate_scalar(0.5)}, {"weight": replicate_scalar(0)})
    optimizer_config = OptimizerConfig.from_train_config(TrainConfig(), STEP_COUNT)
    train_step = TrainStep(objective.compute_loss, params, optimizer_config, mesh=sharding.create_mesh(), seed=0)
    config = TrainerConfig(STEP_COUNT, batch_size=2, checkpoint_interval=100)
    return Trainer(train_step, objective, config, workdir=Workdir(workdir_path), backend=backend).run_training(params)


def read_losses(workdir_path):
    return [row["loss"] for row in read_metrics(workdir_path)]


def test_trainer_resumes_parameters_and_objective_state_after_sigterm(tmp_path):
    expected_params = train_scalar_model(tmp_path / "uninterrupted", RunningSumObjective())
    expected_losses = read_losses(tmp_path / "uninterrupted")
    assert expected_losses[0] == 2 * 0.5**2 and len(set(expected_losses)) == STEP_COUNT

    with pytest.raises(TrainingInterrupted, match="step 3 of 5"):
        train_scalar_model(tmp_path / "resumed", RunningSumObjective(preempted_step_index=2))
    assert Workdir(tmp_path / "resumed").list_checkpoint_steps() == [3]
    actual_params = train_scalar_model(tmp_path / "resumed", RunningSumObjective())
    assert read_losses(tmp_path / "resumed") == expected_losses
    assert actual_params["weight"] == expected_params["weight"]
