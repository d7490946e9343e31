"""Full and LoRA fine-tuning of an NLI encoder on pairs that are labeled as supported or unsupported."""

import dataclasses
import functools
import itertools
import logging
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxsyn import progress
from jaxsyn.data.packing import round_up_to_bucket
from jaxsyn.errors import UserError
from jaxsyn.grounding.judges.nli_classifier import NliClassifier, TextPair
from jaxsyn.inference.encoder import Encoder
from jaxsyn.inference.encoder_lora import LoraParams
from jaxsyn.models.encoder import EncoderBatch, EncoderModel, apply_encoder, make_encoder_batch
from jaxsyn.models.layers import upcast_weight
from jaxsyn.runtime import compilation
from jaxsyn.runtime.sharding import Params
from jaxsyn.storage import atomic_write

logger = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL_SECONDS = 120
_BATCH_SIZE = 8
_SORTED_WINDOW_SIZE = 16 * _BATCH_SIZE  # the number of consecutive pairs that are sorted by length, to reduce padding
_LORA_RANK = 16
_WARMUP_FRACTION = 0.1
_MAX_GRADIENT_NORM = 1.0


class LabeledPair(NamedTuple):
    """A premise and a hypothesis, and whether the premise supports the hypothesis."""

    pair: TextPair
    is_supported: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinetuningJob:
    """One pass over `labeled_pairs`, in order.

    Attributes:
        labeled_pairs: The pairs of all epochs.
        learning_rate: The peak learning rate.
        seed: The seed of the initialization and of the batch order.
        checkpoint_path: The file that the train state is periodically saved to and resumed from. The caller makes it
            unique to the job and the encoder, and deletes it.
    """

    labeled_pairs: Sequence[LabeledPair]
    learning_rate: float
    seed: int
    checkpoint_path: Path


def compute_support_loss(
    params: Params, model: EncoderModel, batch: EncoderBatch, signs: Float[Array, " B"], support_index: int
) -> Float[Array, ""]:
    """Returns the binary cross-entropy of the class `support_index` against all other classes, averaged over rows.

    A row's entry in `signs` is 1 if it is supported, -1 if it is unsupported, and 0 if the row is padding.
    """
    logits = apply_encoder(model, params, batch)
    other_logits = jnp.delete(logits, support_index, axis=-1)
    support_logits = logits[:, support_index]
    if other_logits.shape[-1]:
        support_logits -= jax.nn.logsumexp(other_logits, axis=-1)
    return jnp.mean(jnp.abs(signs) * jax.nn.softplus(-signs * support_logits))


def finetune_encoder(classifier: NliClassifier, job: FinetuningJob) -> Encoder:
    """Returns a copy of `classifier.encoder` whose float32 parameters are all trained."""
    encoder: Encoder = classifier.encoder
    # The parameters are copied, because the train step donates them.
    params = {
        parameter_path: jnp.array(upcast_weight(encoder.model.kernels, weight, encoder.model.dtype))
        for parameter_path, weight in encoder.params.items()
    }
    params = _train_params(classifier, job, params)
    return dataclasses.replace(encoder, params=params)


def train_lora(classifier: NliClassifier, job: FinetuningJob) -> LoraParams:
    """Returns a float16 LoRA of the last half of the encoder's layers."""
    frozen_layer_count = classifier.encoder.model.config.num_hidden_layers // 2
    rng = np.random.default_rng(job.seed)
    params = {}
    for path, spec in classifier.encoder.model.config.get_parameter_specs().items():
        if spec.is_stacked and len(spec.layer_shape) == 2:
            layer_count, output_size, input_size = spec.shape
            lora_a = rng.normal(0, input_size**-0.5, (layer_count, _LORA_RANK, input_size))
            params[path.replace("weight", "lora_A")] = jnp.array(lora_a, jnp.float32)
            params[path.replace("weight", "lora_B")] = jnp.zeros((layer_count, output_size, _LORA_RANK))
    params = _train_params(classifier, job, params, frozen_layer_count=frozen_layer_count)
    return {path: np.asarray(matrix[frozen_layer_count:], np.float16) for path, matrix in params.items()}


def _train_params(
    classifier: NliClassifier, job: FinetuningJob, params: Params, *, frozen_layer_count: int = 0
) -> Params:
    """Trains `params`, which replace or extend those of the encoder, with AdamW and a cosine schedule."""
    model = classifier.encoder.model.clone(frozen_layer_count=frozen_layer_count)
    frozen_params = {path: weight for path, weight in classifier.encoder.params.items() if path not in params}
    batches = list(_make_batches(classifier, job.labeled_pairs, job.seed))
    step_count = len(batches)
    schedule = optax.warmup_cosine_decay_schedule(0, job.learning_rate, int(_WARMUP_FRACTION * step_count), step_count)
    optimizer = optax.chain(optax.clip_by_global_norm(_MAX_GRADIENT_NORM), optax.adamw(schedule))

    @functools.partial(compilation.jit, donate_argnames=("params", "opt_state"))
    def train_step(
        params: Params, opt_state: optax.OptState, frozen_params: Params, *, batch: EncoderBatch, signs: Array
    ) -> tuple[optax.Params, optax.OptState, Float[Array, ""]]:
        loss, gradients = jax.value_and_grad(
            lambda params: compute_support_loss(
                frozen_params | params, model, batch, signs, classifier.support_class_index
            )
        )(params)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    opt_state = optimizer.init(params)
    step = 0
    if job.checkpoint_path.exists():
        step, (params, opt_state) = _load_checkpoint(job.checkpoint_path, (params, opt_state))
        logger.info("Resuming after step %d of %d.", step, step_count)
    progress_bar = progress.create_progress_bar(
        step_count, "step", initial=step, description="fine-tuning", items=batches[step:]
    )
    last_save_time = time.monotonic()
    losses = []
    for batch, signs in progress_bar:
        params, opt_state, loss = train_step(params, opt_state, frozen_params, batch=batch, signs=signs)
        if not np.isfinite(loss):
            raise UserError(f"the encoder's loss is {loss} with --learning_rate={job.learning_rate}: decrease it")
        losses.append(float(loss))
        progress_bar.set_postfix(loss=np.mean(losses[-50:]), refresh=False)
        step += 1
        if step == step_count or time.monotonic() - last_save_time >= _CHECKPOINT_INTERVAL_SECONDS:
            with atomic_write.open_file(job.checkpoint_path) as checkpoint_file:
                np.savez(checkpoint_file, step, *jax.tree.leaves((params, opt_state)))
            last_save_time = time.monotonic()
    return params


def _load_checkpoint(checkpoint_path: Path, initial_state: Any) -> tuple[int, Any]:
    """Returns the number of completed steps, and the saved pytree, which has the structure of `initial_state`."""
    with np.load(checkpoint_path) as saved_arrays:
        step, *leaves = map(jnp.asarray, saved_arrays.values())
    return int(step), jax.tree.unflatten(jax.tree.structure(initial_state), leaves)


def _make_batches(
    classifier: NliClassifier, labeled_pairs: Sequence[LabeledPair], seed: int
) -> Iterator[tuple[EncoderBatch, Float[np.ndarray, " B"]]]:
    """Yields each batch with its `signs`. The order of `labeled_pairs` changes only within a window."""
    rng = random.Random(seed)
    for window_start in range(0, len(labeled_pairs), _SORTED_WINDOW_SIZE):
        pairs, labels = zip(*labeled_pairs[window_start : window_start + _SORTED_WINDOW_SIZE], strict=True)
        rows = sorted(zip(classifier.encode_pairs(pairs), labels, strict=True), key=lambda row: len(row[0]))
        batch_starts = range(0, len(rows), _BATCH_SIZE)
        for batch_start in rng.sample(batch_starts, len(batch_starts)):
            sequences, batch_labels = zip(*itertools.islice(rows, batch_start, batch_start + _BATCH_SIZE), strict=True)
            row_length = round_up_to_bucket(len(sequences[-1]), buckets_per_octave=4)
            signs = np.pad(np.where(batch_labels, 1, -1), (0, _BATCH_SIZE - len(sequences))).astype(np.float32)
            yield make_encoder_batch(sequences, (_BATCH_SIZE, row_length)), signs
