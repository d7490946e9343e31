"""The AdamW optimizer of the trainable parameters, and its learning rate schedule."""

import dataclasses
import math
from collections.abc import Collection

import optax

from jaxsyn.config.schema import TrainConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The hyperparameters of the optimizer.

    Attributes:
        peak_learning_rate: The learning rate at the end of the warm-up.
        schedule: The decay after the warm-up: "constant", "linear" or "cosine".
        step_count: The total number of steps, including the warm-up.
        warmup_step_count: The number of steps over which the learning rate rises linearly.
        max_gradient_norm: The global norm that gradients are clipped to.
        weight_decay: AdamW's decoupled weight decay.
        beta1: The decay rate of the first moment.
        beta2: The decay rate of the second moment.
        epsilon: The constant that is added to the update's denominator.
    """

    peak_learning_rate: float
    schedule: str
    step_count: int
    warmup_step_count: int
    max_gradient_norm: float
    weight_decay: float
    beta1: float
    beta2: float
    epsilon: float

    @classmethod
    def from_train_config(cls, train_config: TrainConfig, step_count: int) -> "OptimizerConfig":
        """Returns the hyperparameters that `train_config` specifies for a run of `step_count` steps."""
        return cls(
            peak_learning_rate=train_config.learning_rate,
            schedule=train_config.schedule,
            step_count=step_count,
            warmup_step_count=int(train_config.warmup * step_count),
            max_gradient_norm=train_config.clip or math.inf,
            weight_decay=train_config.weight_decay,
            beta1=train_config.adam_beta1,
            beta2=train_config.adam_beta2,
            epsilon=train_config.adam_epsilon,
        )


def create_learning_rate_schedule(config: OptimizerConfig) -> optax.Schedule:
    """Returns a linear warm-up, whose first step has a non-zero learning rate, followed by `config.schedule`."""
    peak_learning_rate = config.peak_learning_rate
    decay_step_count = config.step_count - config.warmup_step_count
    decay_schedules = {
        "constant": optax.constant_schedule(peak_learning_rate),
        "linear": optax.linear_schedule(peak_learning_rate, 0, decay_step_count),
        "cosine": optax.cosine_decay_schedule(peak_learning_rate, decay_step_count),
    }
    return optax.join_schedules(
        [
            lambda step_index: peak_learning_rate * (step_index + 1) / (config.warmup_step_count + 1),
            decay_schedules[config.schedule],
        ],
        boundaries=[config.warmup_step_count],
    )


def create_optimizer(config: OptimizerConfig, trainable_paths: Collection[str]) -> optax.GradientTransformation:
    """Returns AdamW with gradient clipping for `trainable_paths`. Other parameters get no state and zero updates."""
    # Clipping is inside the partition, so that the global norm does not read the frozen parameters' gradients.
    clipped_adamw = optax.chain(
        optax.clip_by_global_norm(config.max_gradient_norm),
        optax.adamw(
            create_learning_rate_schedule(config),
            b1=config.beta1,
            b2=config.beta2,
            eps=config.epsilon,
            weight_decay=config.weight_decay,
        ),
    )
    return optax.multi_transform(
        {"trainable": clipped_adamw, "frozen": optax.set_to_zero()},
        lambda params: {
            parameter_path: "trainable" if parameter_path in trainable_paths else "frozen" for parameter_path in params
        },
    )
