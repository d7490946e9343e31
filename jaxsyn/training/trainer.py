"""The training loop: resuming, logging, checkpointing and preemption."""

import collections
import contextlib
import dataclasses
import logging
import math
import time
from typing import NamedTuple

import jax

from jaxsyn.checkpointing.manager import CheckpointManager
from jaxsyn.checkpointing.workdir import Workdir
from jaxsyn.errors import TrainingInterrupted, UserError
from jaxsyn.runtime import compilation, distributed, preemption
from jaxsyn.runtime.backend import BackendConfig
from jaxsyn.runtime.sharding import Params
from jaxsyn.training.metrics_logger import MetricsLogger
from jaxsyn.training.objectives.interface import ModelParams, Objective, ObjectiveState
from jaxsyn.training.train_step import TrainState, TrainStep

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainerConfig:
    """The settings of the training loop.

    Attributes:
        step_count: The total number of optimizer steps.
        batch_size: The number of examples in a step.
        checkpoint_interval: The number of steps between checkpoints.
    """

    step_count: int
    batch_size: int
    checkpoint_interval: int


class _PendingMetrics(NamedTuple):
    """The metrics of a dispatched step, before their transfer to the host."""

    step_number: int
    token_count: int
    metrics: dict[str, jax.Array | float]


class Trainer:
    """The loop that runs the steps from a workdir's latest checkpoint to the end of training."""

    def __init__(
        self,
        train_step: TrainStep,
        objective: Objective,
        config: TrainerConfig,
        *,
        workdir: Workdir,
        backend: BackendConfig,
    ) -> None:
        self._train_step = train_step
        self._objective = objective
        self._config = config
        self._workdir = workdir
        self._backend = backend
        self._checkpoint_step = max(distributed.broadcast_from_primary(workdir.list_checkpoint_steps), default=0)
        self._metrics_logger: MetricsLogger | None = None  # only process 0 logs
        self._pending_metrics: collections.deque[_PendingMetrics] = collections.deque()
        self._last_log_time = time.perf_counter()

    def run_training(self, params: ModelParams) -> Params:
        """Runs the remaining steps and returns the trained parameters. `params.trainable` is donated.

        Raises:
            TrainingInterrupted: A process received SIGTERM. The current step has been saved.
            UserError: A metric is not finite, or a log or checkpoint cannot be written.
        """
        config = self._config
        frozen_params = dict(params.frozen)
        train_state = self._train_step.init_state(params)
        objective_state = self._objective.init_state()
        # In host memory, an asynchronous save would copy `train_state`, and the memory plan excludes that copy.
        checkpoint_manager = CheckpointManager(self._workdir, is_async=not self._backend.has_shared_memory)
        with checkpoint_manager, contextlib.ExitStack() as exit_stack:
            if self._checkpoint_step:
                train_state, objective_state = self._restore_checkpoint(
                    checkpoint_manager, train_state, objective_state
                )
            if jax.process_index() == 0:
                self._metrics_logger = MetricsLogger(self._workdir.path, self._checkpoint_step, config.step_count)
                exit_stack.callback(self._metrics_logger.close)
            should_stop = exit_stack.enter_context(preemption.handle_preemption())
            self._last_log_time = time.perf_counter()
            for step_number in range(self._checkpoint_step + 1, config.step_count + 1):
                train_state, objective_state = self._run_step(step_number, frozen_params, train_state, objective_state)
                checkpoint_manager.check_for_errors()
                is_preempted = should_stop()
                is_last_step = is_preempted or step_number == config.step_count
                if is_last_step or step_number % config.checkpoint_interval == 0:
                    self._save_checkpoint(checkpoint_manager, step_number, train_state, objective_state)
                if is_last_step:
                    checkpoint_manager.wait_for_save()  # while the SIGTERM handler is still installed
                if is_preempted:
                    raise TrainingInterrupted(
                        f"stopped and saved at step {step_number} of {config.step_count}: "
                        "rerun the same command to resume"
                    )
        return train_state.trainable_params

    def _run_step(
        self, step_number: int, frozen_params: Params, train_state: TrainState, objective_state: ObjectiveState
    ) -> tuple[TrainState, ObjectiveState]:
        """Dispatches the one-based `step_number`, and logs the previous step's metrics while the device runs."""
        params = ModelParams(frozen_params, train_state.trainable_params)
        batch, objective_state = self._objective.build_batch(step_number - 1, params, objective_state)
        train_state, metrics = self._train_step.run_step(frozen_params, train_state, batch, step_number - 1)
        self._log_pending_metrics()
        self._pending_metrics.append(_PendingMetrics(step_number, batch.token_count, {**metrics, **batch.metrics}))
        if not self._backend.has_async_dispatch:  # the step has already finished
            self._log_pending_metrics()
        return train_state, objective_state

    def _restore_checkpoint(
        self, checkpoint_manager: CheckpointManager, train_state: TrainState, objective_state: ObjectiveState
    ) -> tuple[TrainState, ObjectiveState]:
        logger.info("Resuming after step %d of %d.", self._checkpoint_step, self._config.step_count)
        state_specs = compilation.get_specs(train_state)
        for array in jax.tree.leaves(train_state):
            array.delete()  # under full fine-tuning, two copies of `train_state` may exceed the device memory
        trainable_params, optimizer_state, objective_state = checkpoint_manager.restore_checkpoint(
            self._checkpoint_step,
            params=state_specs.trainable_params,
            opt_state=state_specs.optimizer_state,
            objective_state=objective_state,
        )
        return TrainState(trainable_params, optimizer_state), objective_state

    def _save_checkpoint(
        self,
        checkpoint_manager: CheckpointManager,
        step_number: int,
        train_state: TrainState,
        objective_state: ObjectiveState,
    ) -> None:
        self._log_pending_metrics()  # raises before a non-finite step is saved
        if self._metrics_logger:
            self._metrics_logger.sync_metrics_file()
        checkpoint_manager.save_checkpoint(
            step_number,
            example_count=step_number * self._config.batch_size,
            params=train_state.trainable_params,
            opt_state=train_state.optimizer_state,
            objective_state=objective_state,
        )
        self._checkpoint_step = step_number

    def _log_pending_metrics(self) -> None:
        """Blocks until the dispatched steps have finished, then validates and logs their metrics."""
        while self._pending_metrics:
            step_number, token_count, device_metrics = self._pending_metrics.popleft()
            metrics = {
                metric_name: float(metric_value) for metric_name, metric_value in jax.device_get(device_metrics).items()
            }
            self._check_metrics_are_finite(step_number, metrics)
            current_time = time.perf_counter()
            metrics_row = {
                "step": step_number,
                "loss": metrics["loss"],
                "examples": self._config.batch_size,
                "tokens": token_count,
                "seconds": round(current_time - self._last_log_time, 4),
            }
            self._last_log_time = current_time
            if self._metrics_logger:
                self._metrics_logger.log_step(metrics_row | metrics)

    def _check_metrics_are_finite(self, step_number: int, metrics: dict[str, float]) -> None:
        non_finite_names = [
            metric_name for metric_name, metric_value in metrics.items() if not math.isfinite(metric_value)
        ]
        if not non_finite_names:
            return
        metric_name = "loss" if "loss" in non_finite_names else non_finite_names[0]
        checkpoint_status = "No checkpoint was saved"
        if self._checkpoint_step:
            checkpoint_status = f"The checkpoint of step {self._checkpoint_step} is intact"
        raise UserError(
            f"non-finite {metric_name} ({metrics[metric_name]}) at step {step_number}. {checkpoint_status}. "
            "Try a lower train.learning_rate, in a new --workdir."
        )
