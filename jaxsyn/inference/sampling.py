"""Token sampling without sorting the vocabulary or generating noise for each token, both of which are slow."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsyn.kernels.interface import Kernels

_BLOCK_SIZE = 256
_THRESHOLD_BIT_COUNT = 30  # weights are in [0, 1], so bits 30 and 31 of their float32 representation are 0


def sample_tokens(
    kernels: Kernels, logits: Float[Array, "B V"], uniforms: Float[Array, "B 2"], *, temperature: Array, top_p: Array
) -> tuple[Int[Array, " B"], Float[Array, " B"]]:
    """Samples a block of the vocabulary with `uniforms[:, 0]`, then a token in that block with `uniforms[:, 1]`.

    Args:
        kernels: The backend's kernels.
        logits: The next-token logits of each row.
        uniforms: Random numbers in [0, 1].
        temperature: A scalar; 0 selects greedy decoding.
        top_p: A scalar, the probability mass of the nucleus.

    Returns:
        The token ids, and their log-probabilities at `temperature`, or at temperature 1 for greedy decoding. A row
        whose logits contain NaN or +infinity has a log-probability of NaN.
    """
    row_indices = jnp.arange(len(logits))
    is_greedy = temperature == 0
    logit_blocks = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _BLOCK_SIZE)), constant_values=-jnp.inf)
    logit_blocks = logit_blocks.reshape(len(logits), -1, _BLOCK_SIZE)
    block_maxima = kernels.compute_row_max(logit_blocks)[..., 0]

    def scale_logits(logits: Array) -> Array:
        row_maxima = block_maxima.max(axis=-1).reshape(-1, *[1] * (logits.ndim - 1))
        return (logits - row_maxima) / jnp.where(is_greedy, 1, temperature)

    def apply_top_p() -> tuple[Array, Array]:
        weights = jnp.exp(scale_logits(logit_blocks))
        min_weights = _find_nucleus_threshold(weights, top_p)
        return jnp.where(weights >= min_weights, weights, 0).sum(axis=-1), min_weights[:, 0]

    block_weights = jnp.exp(scale_logits(logit_blocks)).sum(axis=-1)
    nucleus_weights, min_weights = jax.lax.cond(
        (top_p < 1) & ~is_greedy, apply_top_p, lambda: (block_weights, jnp.zeros((len(logits), 1)))
    )
    greedy_block_indices = block_maxima.argmax(axis=-1)
    block_indices = jnp.where(is_greedy, greedy_block_indices, _sample_categorical(nucleus_weights, uniforms[:, 0]))
    scaled_logits = scale_logits(logit_blocks[row_indices, block_indices])
    weights = jnp.exp(scaled_logits)
    # Kernels may round `exp` differently, so the threshold is capped at the block's largest weight.
    weights = jnp.where(weights >= jnp.minimum(min_weights, weights.max(axis=-1, keepdims=True)), weights, 0)
    block_offsets = jnp.where(is_greedy, scaled_logits.argmax(axis=-1), _sample_categorical(weights, uniforms[:, 1]))
    token_ids = block_indices * _BLOCK_SIZE + block_offsets
    return token_ids, scaled_logits[row_indices, block_offsets] - jnp.log(block_weights.sum(axis=-1))


def _sample_categorical(weights: Float[Array, "B N"], uniforms: Float[Array, " B"]) -> Int[Array, " B"]:
    """Returns one index per row, with probability proportional to `weights`, by inverse transform sampling."""
    # Zero weights are mapped to -1, so that a rounding error cannot select their indices.
    cumulative_weights = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), -1)
    return jnp.argmax(cumulative_weights >= uniforms[:, None] * cumulative_weights.max(axis=-1, keepdims=True), axis=-1)


def _find_nucleus_threshold(weights: Float[Array, "B M N"], top_p: Array) -> Float[Array, "B 1 1"]:
    """Returns each row's largest threshold such that `weights` >= threshold have at least `top_p` of the row's sum.

    The binary search is over the bit pattern, because non-negative floats have the same order as their bit patterns.
    """
    min_mass = top_p * weights.sum(axis=(1, 2), keepdims=True)

    def update_threshold(step_index: Array, threshold_bits: Array) -> Array:
        candidate_bits = threshold_bits | (1 << (_THRESHOLD_BIT_COUNT - 1 - step_index))
        nucleus_weights = jnp.where(weights >= candidate_bits.view(jnp.float32), weights, 0)
        nucleus_mass = nucleus_weights.sum(axis=(1, 2), keepdims=True)
        return jnp.where(nucleus_mass >= min_mass, candidate_bits, threshold_bits)

    threshold_bits = jax.lax.fori_loop(0, _THRESHOLD_BIT_COUNT, update_threshold, jnp.zeros(min_mass.shape, jnp.int32))
    return threshold_bits.view(jnp.float32)
