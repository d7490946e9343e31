"""The interface between a training objective and the training step."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Float, PRNGKeyArray

from jaxsyn.runtime.sharding import Params

Metrics = dict[str, Float[Array, ""]]
ObjectiveState = dict[str, Array]


class ModelParams(NamedTuple):
    """The parameters of a model by path, partitioned by whether they are differentiated.

    Attributes:
        frozen: The pretrained weights. Under full fine-tuning, the teacher's or reference model's copy, or empty.
        trainable: The parameters that the optimizer updates.
    """

    frozen: Mapping[str, Any]
    trainable: Params

    def merge_params(self) -> Params:
        """Returns the parameters of the forward pass. For a path in both, `trainable` overrides `frozen`."""
        return {**self.frozen, **self.trainable}


class Batch(NamedTuple):
    """The data of one optimizer step.

    Attributes:
        micro_batches: One pytree for each call of the loss function.
        loss_inputs: A pytree that all micro-batches share, such as the token counts that normalize the loss.
        token_count: The number of tokens before prefix sharing, for the metrics.
        metrics: Values that are logged with the step and are already known on the host, such as mean rewards.
    """

    micro_batches: Sequence[Any]
    loss_inputs: Any
    token_count: int
    metrics: Mapping[str, float] = MappingProxyType({})


class LossFunction(Protocol):
    """A function with the signature of `Objective.compute_loss`."""

    def __call__(
        self, params: ModelParams, micro_batch: Any, loss_inputs: Any, *, dropout_key: PRNGKeyArray
    ) -> Metrics: ...


class Objective(Protocol):
    """A loss function, including its forward pass, and the batches that it consumes."""

    def init_state(self) -> ObjectiveState:
        """Returns the state before the first step. Each checkpoint stores the state under the same keys."""

    def build_batch(
        self, step_index: int, params: ModelParams, objective_state: ObjectiveState
    ) -> tuple[Batch, ObjectiveState]:
        """Builds the batch of a step. The call is idempotent, and does not modify `objective_state`.

        Args:
            step_index: The zero-based step.
            params: The parameters before this step's update. The update donates their buffers: do not retain `params`.
            objective_state: The state that the previous call or `init_state` returned.

        Returns:
            The batch, and the state for the next step.
        """

    def get_batch_specs(self) -> Batch:
        """Returns a batch with one micro-batch of each shape to precompile. Its arrays may be specs."""

    def compute_loss(
        self, params: ModelParams, micro_batch: Any, loss_inputs: Any, *, dropout_key: PRNGKeyArray
    ) -> Metrics:
        """Runs the forward pass of one micro-batch. `TrainStep` jits and differentiates this method.

        Returns:
            The micro-batch's contribution to "loss" and to any other metrics. The contributions are summed, so each
            must be normalized by the size of the whole step.
        """
