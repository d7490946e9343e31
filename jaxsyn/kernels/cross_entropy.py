"""Per-token negative log-likelihood and KL divergence, with logits materialized for one chunk of tokens at a time.

Both losses are KL(target || model) over the vocabulary: the target is a one-hot label or a teacher's distribution.
Dimension names are those of `kernels.interface`, with C tokens per chunk.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsyn.kernels.interface import MASK_VALUE, Kernels

_MIN_P = 0.02  # relative to the maximum conditional probability


class TeacherTargets(NamedTuple):
    """The final hidden states from which the teacher's distributions are computed.

    Attributes:
        hidden_states: The teacher's hidden state for each target token.
        mask: True where the target is the teacher's distribution, and False where it is the label.
        contrastive_hidden_states: The hidden states that yield the logits of context-aware decoding, or None. If set,
            the target is the softmax of those logits, with the min-p mask of `hidden_states`.
    """

    hidden_states: Float[Array, "B T D"]
    mask: Bool[Array, "B T"]
    contrastive_hidden_states: Float[Array, "B T D"] | None = None


class _Targets(NamedTuple):
    """The arguments of `compute_token_losses` that have no gradient."""

    labels: Int[Array, "B T"]
    target_count: Int[Array, ""]
    teacher: TeacherTargets | None
    teacher_embedding: Float[Array, "V D"] | None


def apply_min_p_mask(
    kernels: Kernels, logits: Float[Array, "... V"], conditional_logits: Float[Array, "... V"]
) -> Float[Array, "... V"]:
    """Masks the `logits` of tokens whose probability under `conditional_logits` is below `_MIN_P` of the maximum.

    Contrastive logits can otherwise be highest for a token that is improbable both with and without the context.
    """
    min_logits = kernels.compute_row_max(conditional_logits) + math.log(_MIN_P)
    return jnp.where(conditional_logits >= min_logits, logits, MASK_VALUE)


def compute_token_losses(
    kernels: Kernels,
    hidden_states: Float[Array, "B T D"],
    output_embedding: Float[Array, "V D"],
    *,
    labels: Int[Array, "B T"],
    target_count: Int[Array, ""],
    teacher: TeacherTargets | None = None,
    teacher_embedding: Float[Array, "V D"] | None = None,
) -> Float[Array, "B T"]:
    """Returns the loss of each token in float32, differentiable in `hidden_states` and `output_embedding`.

    Args:
        kernels: The kernels, which also define the chunk size.
        hidden_states: The hidden state that predicts each target token. The targets of a row start at index 0.
        output_embedding: The model's output embedding.
        labels: The id of each target token.
        target_count: The maximum number of targets in a row. Losses at and after this index are unspecified.
        teacher: The teacher's hidden states. Where `teacher.mask` is True, the loss is KL(teacher || model) instead of
            the negative log-likelihood of the label.
        teacher_embedding: The teacher's output embedding, required with `teacher`.
    """
    row_length = labels.shape[1]

    def pad_array_to_chunks(array: Array) -> Array:
        padding = [(0, 0)] * array.ndim
        padding[1] = (0, -row_length % kernels.loss_chunk_size)
        return jnp.pad(array, padding)

    hidden_states, labels, teacher = jax.tree.map(pad_array_to_chunks, (hidden_states, labels, teacher))
    targets = _Targets(labels, target_count, teacher, teacher_embedding)
    return _compute_losses(kernels, hidden_states, output_embedding, targets)[:, :row_length]


def _read_chunk(kernels: Kernels, array: Array, chunk_index: Array) -> Array:
    chunk_size = kernels.loss_chunk_size
    chunk = jax.lax.dynamic_slice_in_dim(kernels.to_storage(array), chunk_index * chunk_size, chunk_size, axis=1)
    return kernels.from_storage(chunk)


def _write_chunk(array: Array, chunk: Array, chunk_index: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(array, chunk, chunk_index * chunk.shape[1], axis=1)


def _loop_over_chunks(
    kernels: Kernels, targets: _Targets, update_carry: Callable[[Array, Any], Any], *, initial_carry: Any
) -> Any:
    """Applies `update_carry(chunk_index, carry)` for each chunk that contains a target."""
    chunk_count = -(-targets.target_count // kernels.loss_chunk_size)
    return jax.lax.fori_loop(0, chunk_count, update_carry, initial_carry)


def _multiply_by_embedding(kernels: Kernels, chunk: Array, embedding: Any, *, subscripts: str) -> Array:
    # The operands are 2-D because XLA otherwise transposes a copy of `embedding` before the loop.
    product = kernels.apply_einsum(subscripts, chunk.reshape(-1, chunk.shape[-1]), embedding)
    return product.reshape(*chunk.shape[:2], -1)


def _compute_chunk_losses(
    kernels: Kernels, hidden_states: Array, embedding: Array, *, targets: _Targets, chunk_index: Array
) -> tuple[Float[Array, "B C"], Float[Array, "B C V"]]:
    """Returns the losses of one chunk, and the gradient of each loss with respect to its token's logits."""

    def compute_logits(source_hidden_states: Array, output_embedding: Array | None) -> Float[Array, "B C V"]:
        chunk = _read_chunk(kernels, source_hidden_states, chunk_index)
        return _multiply_by_embedding(kernels, chunk, output_embedding, subscripts="td,vd->tv")

    logprobs = kernels.apply_log_softmax(compute_logits(hidden_states, embedding))
    labels = _read_chunk(kernels, targets.labels, chunk_index)[..., None]
    losses = -jnp.take_along_axis(logprobs, labels, axis=-1)[..., 0]
    target_probabilities = labels == jnp.arange(len(embedding))
    if (teacher := targets.teacher) is not None:
        teacher_logits = compute_logits(teacher.hidden_states, targets.teacher_embedding)
        if teacher.contrastive_hidden_states is not None:
            contrastive_logits = compute_logits(teacher.contrastive_hidden_states, targets.teacher_embedding)
            teacher_logits = apply_min_p_mask(kernels, contrastive_logits, teacher_logits)
        teacher_logprobs = kernels.apply_log_softmax(teacher_logits)
        teacher_mask = _read_chunk(kernels, teacher.mask, chunk_index)
        kl_divergences = jnp.sum(jnp.exp(teacher_logprobs) * (teacher_logprobs - logprobs), axis=-1)
        losses = jnp.where(teacher_mask, kl_divergences, losses)
        target_probabilities = jnp.where(teacher_mask[..., None], jnp.exp(teacher_logprobs), target_probabilities)
    return losses, jnp.exp(logprobs) - target_probabilities


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_losses(
    kernels: Kernels, hidden_states: Float[Array, "B T D"], embedding: Float[Array, "V D"], targets: _Targets
) -> Float[Array, "B T"]:
    embedding = embedding.astype(hidden_states.dtype)

    def write_losses(chunk_index: Array, losses: Array) -> Array:
        chunk_losses, _ = _compute_chunk_losses(
            kernels, hidden_states, embedding, targets=targets, chunk_index=chunk_index
        )
        return _write_chunk(losses, chunk_losses, chunk_index)

    return _loop_over_chunks(kernels, targets, write_losses, initial_carry=jnp.zeros(hidden_states.shape[:2]))


def _compute_losses_forward(kernels: Kernels, *primals: Any) -> tuple[Array, tuple]:
    hidden_states, embedding, targets = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    is_embedding_trainable = primals[1].perturbed
    if is_embedding_trainable:
        losses = _compute_losses.fun(kernels, hidden_states, embedding, targets)
        return losses, (None, hidden_states, embedding, targets)

    # With a frozen embedding, each token's gradient is known up to a scalar factor. Computing it here avoids
    # recomputing the logits in the backward pass.
    def write_losses_and_grad(chunk_index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        losses, unscaled_grad = carry
        chunk_losses, logits_grad = _compute_chunk_losses(
            kernels, hidden_states, embedding, targets=targets, chunk_index=chunk_index
        )
        logits_grad = logits_grad.astype(embedding.dtype)
        chunk_grad = _multiply_by_embedding(kernels, logits_grad, embedding, subscripts="tv,vd->td")
        return _write_chunk(losses, chunk_losses, chunk_index), _write_chunk(unscaled_grad, chunk_grad, chunk_index)

    initial_carry = jnp.zeros(hidden_states.shape[:2]), jnp.zeros(hidden_states.shape)
    losses, unscaled_grad = _loop_over_chunks(kernels, targets, write_losses_and_grad, initial_carry=initial_carry)
    return losses, (unscaled_grad, hidden_states, None, None)


def _compute_losses_backward(kernels: Kernels, residuals: tuple, loss_grad: Array) -> tuple[Array, Array | None, None]:
    unscaled_grad, hidden_states, embedding, targets = residuals
    dtype = hidden_states.dtype
    if unscaled_grad is not None:
        return (unscaled_grad * loss_grad[..., None]).astype(dtype), None, None
    vocab_size, hidden_size = embedding.shape
    cast_embedding = embedding.astype(dtype)

    def accumulate_grads(chunk_index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        hidden_grad, embedding_grad = carry
        _, logits_grad = _compute_chunk_losses(
            kernels, hidden_states, cast_embedding, targets=targets, chunk_index=chunk_index
        )
        logits_grad = (logits_grad * _read_chunk(kernels, loss_grad, chunk_index)[..., None]).astype(dtype)
        chunk_states = _read_chunk(kernels, hidden_states, chunk_index).reshape(-1, hidden_size)
        embedding_grad += kernels.compute_transposed_product(logits_grad.reshape(-1, vocab_size), chunk_states)
        chunk_grad = _multiply_by_embedding(kernels, logits_grad, cast_embedding, subscripts="tv,vd->td")
        return _write_chunk(hidden_grad, chunk_grad, chunk_index), embedding_grad

    initial_carry = jnp.zeros(hidden_states.shape), jnp.zeros(embedding.shape)
    hidden_grad, embedding_grad = _loop_over_chunks(kernels, targets, accumulate_grads, initial_carry=initial_carry)
    return hidden_grad.astype(dtype), embedding_grad.astype(embedding.dtype), None


_compute_losses.defvjp(_compute_losses_forward, _compute_losses_backward, symbolic_zeros=True)
