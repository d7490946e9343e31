"""One optimizer step for any loss function: gradient accumulation over micro-batches, then the parameter update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, UInt32

from jaxsyn.runtime import compilation, sharding
from jaxsyn.runtime.sharding import Params
from jaxsyn.training import optimizer
from jaxsyn.training.objectives.interface import Batch, LossFunction, Metrics, ModelParams
from jaxsyn.training.optimizer import OptimizerConfig


class TrainState(NamedTuple):
    """The arrays that an optimizer step updates."""

    trainable_params: Params
    optimizer_state: optax.OptState


class TrainStep:
    """The compiled programs of an optimizer step. Calls dispatch their computation and do not block on its result."""

    def __init__(
        self,
        compute_loss: LossFunction,
        params: ModelParams,
        optimizer_config: OptimizerConfig,
        *,
        mesh: Mesh,
        seed: int,
    ) -> None:
        """Creates the programs without compiling them.

        Args:
            compute_loss: The forward pass and loss of one micro-batch, such as `Objective.compute_loss`.
            params: Arrays, specs or `PendingParams`. Only their shapes, dtypes and shardings are used.
            optimizer_config: The hyperparameters of the optimizer.
            mesh: The mesh that `params` are sharded over.
            seed: The seed of the dropout keys.
        """
        self._compute_loss = compute_loss
        self._seed = seed
        self._param_specs: ModelParams = compilation.get_specs(params)
        self._optimizer = optimizer.create_optimizer(optimizer_config, set(params.trainable))
        self._learning_rate_schedule = optimizer.create_learning_rate_schedule(optimizer_config)

        replicated_sharding = sharding.get_replicated_sharding(mesh)
        param_shardings = {
            parameter_path: param_spec.sharding for parameter_path, param_spec in self._param_specs.trainable.items()
        }
        # The last key of a moment is its parameter's path. The other leaves are step counters.
        optimizer_shardings = jax.tree.map_with_path(
            lambda key_path, _: param_shardings.get(getattr(key_path[-1], "key", ""), replicated_sharding),
            jax.eval_shape(self._optimizer.init, self._param_specs.merge_params()),
        )
        self._init_optimizer_state = compilation.jit(self._optimizer.init, out_shardings=optimizer_shardings)
        self._create_zero_gradients = compilation.jit(
            functools.partial(jax.tree.map, jnp.zeros_like), out_shardings=param_shardings
        )
        self._accumulate_program = compilation.Program(
            self._accumulate_gradients,
            donate_argnames="gradients",
            out_shardings=(param_shardings, replicated_sharding),
        )
        self._update_program = compilation.jit(
            self._apply_gradients,
            donate_argnames="train_state",
            out_shardings=(TrainState(param_shardings, optimizer_shardings), replicated_sharding),
        )

    def precompile_gradient_program(self, batch_specs: Batch) -> None:
        """Starts compiling the gradient of each micro-batch of `batch_specs` in the background."""
        for micro_batch in batch_specs.micro_batches:
            self._accumulate_program.start_compilation(*self._get_argument_specs(micro_batch, batch_specs.loss_inputs))

    def trace_gradient_program(self, micro_batch: Any, loss_inputs: Any) -> jax.stages.Traced:
        """Traces the gradient program of one micro-batch, whose arrays may be specs, for inspection."""
        return self._accumulate_program.jitted_function.trace(*self._get_argument_specs(micro_batch, loss_inputs))

    def init_state(self, params: ModelParams) -> TrainState:
        """Returns the initial state. Its parameters alias `params.trainable`, which `run_step` donates."""
        return TrainState(params.trainable, self._init_optimizer_state(params.merge_params()))

    def compute_gradients(self, params: ModelParams, batch: Batch, step_index: int) -> tuple[Params, Metrics]:
        """Returns the gradients of `params.trainable` and the metrics, each summed over the micro-batches."""
        gradients = self._create_zero_gradients(params.trainable)
        micro_batch_metrics = []
        for micro_batch_index, micro_batch in enumerate(batch.micro_batches):
            dropout_counters = np.array([step_index, micro_batch_index], np.uint32)
            gradients, metrics = self._accumulate_program(
                gradients, params, micro_batch, batch.loss_inputs, dropout_counters
            )
            micro_batch_metrics.append(metrics)
        return gradients, functools.reduce(_add_metrics, micro_batch_metrics)

    def run_step(
        self, frozen_params: Params, train_state: TrainState, batch: Batch, step_index: int
    ) -> tuple[TrainState, Metrics]:
        """Runs the step with the zero-based `step_index`, donating the arrays of `train_state`.

        Returns:
            The updated state, and the loss function's metrics with "gradient_norm", "weight_norm" and "learning_rate".
        """
        params = ModelParams(frozen_params, train_state.trainable_params)
        gradients, loss_metrics = self.compute_gradients(params, batch, step_index)
        train_state, update_metrics = self._update_program(train_state, frozen_params, gradients, step_index)
        return train_state, loss_metrics | update_metrics

    def _get_argument_specs(self, micro_batch: Any, loss_inputs: Any) -> tuple[Any, ...]:
        return self._param_specs.trainable, self._param_specs, micro_batch, loss_inputs, np.zeros(2, np.uint32)

    def _accumulate_gradients(
        self,
        gradients: Params,
        params: ModelParams,
        micro_batch: Any,
        loss_inputs: Any,
        dropout_counters: UInt32[Array, " 2"],
    ) -> tuple[Params, Metrics]:
        step_key = jax.random.fold_in(jax.random.key(self._seed), dropout_counters[0])
        dropout_key = jax.random.fold_in(step_key, dropout_counters[1])

        def compute_loss(trainable_params: Params) -> tuple[Array, Metrics]:
            metrics = self._compute_loss(
                ModelParams(params.frozen, trainable_params), micro_batch, loss_inputs, dropout_key=dropout_key
            )
            return metrics["loss"], metrics

        # The VJP adds each layer's gradient to `gradients` in place. `jax.grad` would allocate a second full copy.
        _, vjp_function, metrics = jax.vjp(compute_loss, params.trainable, has_aux=True)
        gradient_refs = jax.tree.map(jax.new_ref, gradients)
        vjp_function.with_refs(gradient_refs)(jnp.float32(1))  # type: ignore[attr-defined]
        return jax.tree.map(jax.freeze, gradient_refs), metrics

    def _apply_gradients(
        self, train_state: TrainState, frozen_params: Params, gradients: Params, step_index: Array
    ) -> tuple[TrainState, Metrics]:
        # The optimizer never reads the zero gradients of `frozen_params`, so XLA does not allocate them.
        all_gradients = jax.tree.map(jnp.zeros_like, frozen_params) | gradients
        all_params = frozen_params | train_state.trainable_params
        updates, optimizer_state = self._optimizer.update(all_gradients, train_state.optimizer_state, all_params)
        trainable_params = {
            parameter_path: param + updates[parameter_path]
            for parameter_path, param in train_state.trainable_params.items()
        }
        metrics = {
            "gradient_norm": optax.tree.norm(gradients),
            "weight_norm": optax.tree.norm(trainable_params),
            "learning_rate": jnp.asarray(self._learning_rate_schedule(step_index)),
        }
        return TrainState(trainable_params, optimizer_state), metrics


@jax.jit
def _add_metrics(accumulated_metrics: Metrics, micro_batch_metrics: Metrics) -> Metrics:
    return jax.tree.map(jnp.add, accumulated_metrics, micro_batch_metrics)
