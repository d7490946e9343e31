"""The chunked per-token losses and their custom gradients, compared with autodiff on the complete logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsyn.kernels.cpu import CpuKernels
from jaxsyn.kernels.cross_entropy import TeacherTargets, compute_token_losses
from jaxsyn.kernels.gpu import GpuKernels

ROW_COUNT, ROW_LENGTH, HIDDEN_SIZE, VOCAB_SIZE = 2, 21, 8, 40
TARGET_COUNT = 13  # two of the three chunks contain targets
CHUNK_SIZE = 8


def compute_reference_losses(hidden_states, embedding, *, labels, teacher, teacher_embedding):
    logprobs = jax.nn.log_softmax(hidden_states @ embedding.T)
    label_losses = -jnp.take_along_axis(logprobs, labels[..., None], axis=-1)[..., 0]
    if teacher is None:
        return label_losses
    probabilities = jax.nn.softmax(teacher.hidden_states @ teacher_embedding.T)
    if teacher.contrastive_hidden_states is not None:
        min_p_mask = probabilities >= 0.02 * probabilities.max(axis=-1, keepdims=True)
        probabilities = jax.nn.softmax(teacher.contrastive_hidden_states @ teacher_embedding.T, where=min_p_mask)
    kl_divergences = (jax.scipy.special.xlogy(probabilities, probabilities) - probabilities * logprobs).sum(axis=-1)
    return jnp.where(teacher.mask, kl_divergences, label_losses)


@pytest.mark.parametrize(
    ("kernel_class", "target_type", "is_embedding_trainable"),
    [(CpuKernels, "label", True), (CpuKernels, "contrastive", False), (GpuKernels, "teacher", True)],
)
def test_compute_token_losses_matches_reference(kernel_class, target_type, is_embedding_trainable):
    rng = np.random.default_rng(0)
    batch_shape = ROW_COUNT, ROW_LENGTH
    hidden_states, teacher_hidden_states, contrastive_hidden_states = rng.standard_normal(
        (3, *batch_shape, HIDDEN_SIZE), np.float32
    )
    embedding, teacher_embedding = rng.standard_normal((2, VOCAB_SIZE, HIDDEN_SIZE), np.float32)
    teacher_mask = rng.random(batch_shape) < 0.5
    teachers_by_target_type = {
        "label": None,
        "teacher": TeacherTargets(teacher_hidden_states, teacher_mask),
        "contrastive": TeacherTargets(teacher_hidden_states, teacher_mask, contrastive_hidden_states),
    }
    labels = rng.integers(VOCAB_SIZE, size=batch_shape, dtype=np.int32)
    targets = {
        "labels": labels,
        "teacher": teachers_by_target_type[target_type],
        "teacher_embedding": teacher_embedding,
    }
    token_weights = rng.random((ROW_COUNT, TARGET_COUNT), np.float32)

    def compute_grads_and_losses(compute_losses):
        def compute_weighted_loss(hidden_states, embedding):
            losses = compute_losses(hidden_states, embedding, **targets)
            assert losses.shape == batch_shape
            return (token_weights * losses[:, :TARGET_COUNT]).sum(), losses[:, :TARGET_COUNT]

        argnums = (0, 1) if is_embedding_trainable else (0,)
        grads, losses = jax.jit(jax.grad(compute_weighted_loss, argnums, has_aux=True))(hidden_states, embedding)
        return *grads, losses

    kernels = kernel_class(loss_chunk_size=CHUNK_SIZE)
    compute_chunked_losses = functools.partial(compute_token_losses, kernels, target_count=np.int32(TARGET_COUNT))
    actual_arrays = compute_grads_and_losses(compute_chunked_losses)
    expected_arrays = compute_grads_and_losses(compute_reference_losses)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
