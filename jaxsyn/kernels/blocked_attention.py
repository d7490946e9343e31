"""Masked attention in blocks of queries. Causal attention skips the keys after each block.

Dimension names are those of `kernels.interface`, with G query heads per key-value head and Q queries per block.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsyn.kernels.interface import MASK_VALUE, Kernels

_MIN_BLOCK_SIZE = 128
_BLOCK_ALIGNMENT = 16
_MAX_BLOCK_COUNT = 16  # each block is compiled separately
_MAX_MATERIALIZED_LENGTH = 2560  # without a backward pass, longer rows use batches of `_QUERY_BATCH_SIZE` queries
_QUERY_BATCH_SIZE = 128


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def apply_blocked_attention(
    kernels: Kernels,
    is_causal: bool,
    queries: Float[Array, "B K T G D"],
    keys: Float[Array, "B K T D"],
    values: Float[Array, "B K T D"],
    mask: Bool[Array, "B T T"],
) -> Float[Array, "B K T G D"]:
    """Returns scaled dot-product attention in the dtype of `queries`.

    Args:
        kernels: The matrix product and softmax implementations.
        is_causal: Whether `mask` is lower triangular, so that the keys after a block can be skipped.
        queries: The queries, grouped by key-value head.
        keys: The keys.
        values: The values.
        mask: Whether each query (axis 1) attends to each key (axis 2).
    """
    row_length = keys.shape[2]
    if row_length <= _MAX_MATERIALIZED_LENGTH:
        return _apply_attention_forward(kernels, is_causal, queries, keys, values, mask)[0]

    def compute_token_attention(key_count: int, query_and_mask: tuple[Array, Array]) -> Float[Array, "B K G D"]:
        query, query_mask = query_and_mask
        probabilities = _compute_probabilities(
            kernels, query[:, :, None], keys[:, :, :key_count], mask=query_mask[:, None, :key_count]
        )
        return kernels.apply_einsum("bkqt,bktd->bkqd", probabilities, values[:, :, :key_count]).astype(queries.dtype)

    queries_by_token = jnp.moveaxis(queries, 2, 0)
    mask_by_token = jnp.moveaxis(mask, 1, 0)
    block_outputs = [
        jax.lax.map(
            functools.partial(compute_token_attention, key_count),
            (queries_by_token[block_slice], mask_by_token[block_slice]),
            batch_size=_QUERY_BATCH_SIZE,
        )
        for block_slice, key_count in _iter_blocks(row_length, is_causal)
    ]
    return jnp.moveaxis(jnp.concatenate(block_outputs), 0, 2)


def _iter_blocks(row_length: int, is_causal: bool) -> Iterator[tuple[slice, int]]:
    """Yields the slice of each block of queries, and the number of leading keys to which that block attends."""
    block_count = min(max(row_length // _MIN_BLOCK_SIZE, 1), _MAX_BLOCK_COUNT)
    block_size = -(-row_length // (_BLOCK_ALIGNMENT * block_count)) * _BLOCK_ALIGNMENT
    for start_index in range(0, row_length, block_size):
        end_index = min(start_index + block_size, row_length)
        yield slice(start_index, end_index), end_index if is_causal else row_length


def _flatten_groups(array: Float[Array, "B K Q G N"]) -> Float[Array, "B K QG N"]:
    return array.reshape(*array.shape[:2], -1, array.shape[-1])


def _compute_probabilities(
    kernels: Kernels, queries: Float[Array, "B K Q G D"], keys: Float[Array, "B K T D"], *, mask: Bool[Array, "B Q T"]
) -> Float[Array, "B K QG T"]:
    scores = kernels.apply_einsum("bkqd,bktd->bkqt", _flatten_groups(queries), keys)
    scores = scores.reshape(*queries.shape[:-1], -1)
    scores = jnp.where(mask[:, None, :, None], scores * queries.shape[-1] ** -0.5, MASK_VALUE)
    return _flatten_groups(kernels.apply_softmax(scores)).astype(keys.dtype)


def _apply_attention_forward(
    kernels: Kernels, is_causal: bool, queries: Array, keys: Array, values: Array, mask: Array
) -> tuple[Array, tuple]:
    row_length = keys.shape[2]
    block_outputs = []
    block_probabilities = []
    for block_slice, key_count in _iter_blocks(row_length, is_causal):
        block_queries = queries[:, :, block_slice]
        probabilities = _compute_probabilities(
            kernels, block_queries, keys[:, :, :key_count], mask=mask[:, block_slice, :key_count]
        )
        if row_length <= kernels.max_saved_attention_length:
            probabilities = kernels.tag_activation(probabilities)
        block_output = kernels.apply_einsum("bkqt,bktd->bkqd", probabilities, values[:, :, :key_count])
        block_outputs.append(block_output.reshape(block_queries.shape))
        block_probabilities.append(probabilities)
    outputs = kernels.tag_activation(jnp.concatenate(block_outputs, axis=2).astype(queries.dtype))
    return outputs, (queries, keys, values, block_probabilities, outputs)


def _apply_attention_backward(
    kernels: Kernels, is_causal: bool, residuals: tuple, output_grad: Array
) -> tuple[Array, Array, Array, None]:
    queries, keys, values, block_probabilities, outputs = residuals
    row_length = keys.shape[2]
    dtype = keys.dtype
    scale = queries.shape[-1] ** -0.5
    # The softmax gradient subtracts the probability-weighted mean of `probability_grad`, which equals this product.
    mean_probability_grad = jnp.sum(output_grad.astype(jnp.float32) * outputs, axis=-1, keepdims=True)
    query_grads = []
    key_grad = jnp.zeros(keys.shape)
    value_grad = jnp.zeros(values.shape)
    for (block_slice, key_count), probabilities in zip(
        _iter_blocks(row_length, is_causal), block_probabilities, strict=True
    ):
        block_queries = queries[:, :, block_slice]
        block_output_grad = _flatten_groups(output_grad[:, :, block_slice])
        probability_grad = kernels.apply_einsum("bkqd,bktd->bkqt", block_output_grad, values[:, :, :key_count])
        centered_grad = probability_grad - _flatten_groups(mean_probability_grad[:, :, block_slice])
        score_grad = (probabilities * centered_grad * scale).astype(dtype)
        query_grad = kernels.apply_einsum("bkqt,bktd->bkqd", score_grad, keys[:, :, :key_count])
        query_grads.append(query_grad.reshape(block_queries.shape))
        key_padding = ((0, 0), (0, 0), (0, row_length - key_count), (0, 0))
        key_grad += jnp.pad(kernels.compute_transposed_product(score_grad, _flatten_groups(block_queries)), key_padding)
        value_grad += jnp.pad(kernels.compute_transposed_product(probabilities, block_output_grad), key_padding)
    return jnp.concatenate(query_grads, axis=2).astype(dtype), key_grad.astype(dtype), value_grad.astype(dtype), None


apply_blocked_attention.defvjp(_apply_attention_forward, _apply_attention_backward)
