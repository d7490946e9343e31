"""Attention over packed rows with a flash kernel.

Each root-to-leaf path of a row's trie is gathered into a separate sequence, which needs no packing mask. The output of
a token is read from the first path that contains it. Dimension names are those of `kernels.interface`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxsyn.kernels.interface import AttentionLayout, Kernels
from jaxsyn.runtime.partitioning import BATCH_AXES

# `AttentionLayout.paths` and `AttentionLayout.path_indices` of one row.
_RowPaths = tuple[Int[Array, "S L"], Int[Array, " T"]]


def apply_flash_attention(
    kernels: Kernels,
    operands: tuple[Float[Array, "B T H D"], Float[Array, "B T K D"], Float[Array, "B T K D"]],
    layout: AttentionLayout,
    *,
    mesh: Mesh,
    window_size: int | None,
    is_causal: bool,
) -> Float[Array, "B T H D"]:
    """Implements `Kernels.apply_attention` for `operands` = (queries, keys, values), with one row per batch shard."""

    def compute_shard_attention(*shards: Any) -> Float[Array, "1 T H D"]:
        queries, keys, values, paths, path_indices = (shard.squeeze(0) for shard in shards)
        row_paths = paths, path_indices
        path_lengths = jnp.maximum((paths >= 0).sum(axis=1, dtype=jnp.int32), 1)
        outputs = kernels.apply_flash_kernel(
            _gather_paths(queries, row_paths),
            _gather_shared_paths(kernels, keys, row_paths),
            _gather_shared_paths(kernels, values, row_paths),
            is_causal=is_causal,
            query_seq_lengths=path_lengths,
            key_value_seq_lengths=path_lengths,
            **_make_window_options(window_size, paths.shape[1], is_causal),
        )
        return _gather_tokens(outputs, row_paths)[None]

    # JAX's partitioning rule for the cuDNN kernel embeds a memory address in the program, which makes every lookup in
    # the compilation cache a miss. `shard_map` does not use that rule.
    head_spec = PartitionSpec(BATCH_AXES, None, "tensor")
    row_spec = PartitionSpec(BATCH_AXES)
    apply_sharded_attention = jax.shard_map(
        compute_shard_attention,
        mesh=mesh,
        in_specs=(head_spec, head_spec, head_spec, row_spec, row_spec),
        out_specs=head_spec,
        check_vma=False,
    )
    return apply_sharded_attention(*operands, layout.paths, layout.path_indices)


def _make_window_options(window_size: int | None, path_length: int, is_causal: bool) -> dict[str, Any]:
    """Returns the keyword arguments of `jax.nn.dot_product_attention` that apply `window_size`."""
    if window_size is None or window_size >= path_length:
        return {}
    if is_causal:
        return {"local_window_size": (window_size - 1, 0)}
    # cuDNN supports `local_window_size` only for causal attention.
    positions = jnp.arange(path_length)
    return {"mask": (jnp.abs(positions[:, None] - positions) < window_size)[None, None]}


def _gather_rows_or_zeros(array: Array, indices: Array) -> Array:
    """Indexes the first axis of `array`, and returns zeros where `indices` is -1."""
    return jnp.where((indices >= 0)[..., None, None], jnp.take(array, indices, axis=0, mode="clip"), 0)


# The gradient of each gather below is another gather. Autodiff would emit scatters, which need atomic additions.
@jax.custom_vjp
def _gather_paths(tokens: Float[Array, "T H D"], row_paths: _RowPaths) -> Float[Array, "S L H D"]:
    """Copies each token to its paths. Only the first copy has a gradient, which is correct for queries."""
    return jnp.take(tokens, row_paths[0], axis=0, mode="clip")


def _gather_paths_forward(tokens: Array, row_paths: _RowPaths) -> tuple[Array, _RowPaths]:
    return _gather_paths.fun(tokens, row_paths), row_paths


def _gather_paths_backward(row_paths: _RowPaths, output_grad: Array) -> tuple[Array, None]:
    return _gather_tokens.fun(output_grad, row_paths), None


_gather_paths.defvjp(_gather_paths_forward, _gather_paths_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather_shared_paths(
    kernels: Kernels, tokens: Float[Array, "T H D"], row_paths: _RowPaths
) -> Float[Array, "S L H D"]:
    """Copies each token to its paths. The gradients of all copies are summed, as keys and values require."""
    return _gather_paths.fun(tokens, row_paths)


def _gather_shared_paths_forward(kernels: Kernels, tokens: Array, row_paths: _RowPaths) -> tuple[Array, _RowPaths]:
    return _gather_paths_forward(tokens, row_paths)


def _gather_shared_paths_backward(kernels: Kernels, row_paths: _RowPaths, output_grad: Array) -> tuple[Array, None]:
    paths = row_paths[0]
    if len(paths) > 1:
        # A shared token has the same position in every path. cuDNN leaves the gradient of padding undefined.
        is_same_token = (paths.T[:, :, None] == paths.T[:, None, :]).astype(output_grad.dtype)
        masked_grad = jnp.where((paths >= 0)[..., None], output_grad.reshape(*paths.shape, -1), 0)
        summed_grad = kernels.apply_einsum("lst,tlx->lsx", is_same_token, masked_grad, output_grad.dtype)
        output_grad = summed_grad.swapaxes(0, 1).reshape(output_grad.shape)
    return _gather_paths_backward(row_paths, output_grad)


_gather_shared_paths.defvjp(_gather_shared_paths_forward, _gather_shared_paths_backward)


@jax.custom_vjp
def _gather_tokens(sequences: Float[Array, "S L H D"], row_paths: _RowPaths) -> Float[Array, "T H D"]:
    """Reads each token from the first path that contains it. Padding tokens are zero."""
    return _gather_rows_or_zeros(sequences.reshape(-1, *sequences.shape[2:]), row_paths[1])


def _gather_tokens_forward(sequences: Array, row_paths: _RowPaths) -> tuple[Array, _RowPaths]:
    return _gather_tokens.fun(sequences, row_paths), row_paths


def _gather_tokens_backward(row_paths: _RowPaths, output_grad: Array) -> tuple[Array, None]:
    paths, path_indices = row_paths
    is_first_copy = jnp.take(path_indices, paths, mode="clip") == jnp.arange(paths.size).reshape(paths.shape)
    return _gather_rows_or_zeros(output_grad, jnp.where(is_first_copy, paths, -1)), None


_gather_tokens.defvjp(_gather_tokens_forward, _gather_tokens_backward)
