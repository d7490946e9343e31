"""DeBERTa's attention, whose scores have content-to-position and position-to-content terms.

Dimension names are those of `kernels.interface`, with Q queries per row.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsyn.kernels.interface import MASK_VALUE, Kernels


def apply_disentangled_attention(
    kernels: Kernels,
    queries: Float[Array, "B Q H D"],
    keys: Float[Array, "B T H D"],
    values: Float[Array, "B T H D"],
    *,
    key_mask: Bool[Array, "B T"],
    position_keys: Float[Array, "2*T+1 H D"] | None,
    position_queries: Float[Array, "2*T+1 H D"] | None,
    scale: float,
) -> Float[Array, "B Q H D"]:
    """Returns bidirectional attention in float32.

    With d = T + i - j, the score of query i and key j is
    `scale * (queries[i] @ keys[j] + queries[i] @ position_keys[d] + position_queries[d] @ keys[j])`.

    Args:
        kernels: The matrix product and softmax implementations.
        queries: The queries of all tokens (Q = T), or of the first token (Q = 1).
        keys: The keys.
        values: The values.
        key_mask: Whether each key is attended to.
        position_keys: The keys of the distances from -T to T, or None to omit their term.
        position_queries: The queries of the distances from -T to T, or None to omit their term.
        scale: The factor of the scores.
    """
    query_count = queries.shape[1]
    row_length = keys.shape[1]

    def compute_head_attention(
        queries: Array, keys: Array, values: Array, position_keys: Array | None, position_queries: Array | None
    ) -> Float[Array, "B Q D"]:
        scores = kernels.apply_einsum("bqd,btd->bqt", queries, keys)
        if position_keys is not None:
            reachable_keys = position_keys[row_length + query_count : 0 : -1]
            scores += _shift_rows(kernels.apply_einsum("bqd,rd->bqr", queries, reachable_keys))
        if position_queries is not None and query_count == 1:
            scores += kernels.apply_einsum("btd,td->bt", keys, position_queries[row_length:0:-1])[:, None]
        elif position_queries is not None:
            scores += _shift_rows(kernels.apply_einsum("btd,rd->btr", keys, position_queries[:-1])).mT
        probabilities = kernels.apply_softmax(jnp.where(key_mask[:, None], scores * scale, MASK_VALUE))
        return kernels.apply_einsum("bqt,btd->bqd", probabilities.astype(values.dtype), values)

    return kernels.map_heads(compute_head_attention, queries, keys, values, position_keys, position_queries)


def _shift_rows(scores: Float[Array, "... M M+N"]) -> Float[Array, "... M N"]:
    """Returns `scores[..., i, M + j - i]` at index (i, j). Reshaping with a shorter row stride replaces a gather."""
    *batch_shape, row_count, column_count = scores.shape
    flat_scores = scores.reshape(*batch_shape, -1)[..., row_count:]
    return flat_scores.reshape(*batch_shape, row_count, column_count - 1)[..., : column_count - row_count]
