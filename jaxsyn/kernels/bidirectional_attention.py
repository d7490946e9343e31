"""An encoder's attention over right-padded rows. Dimension names are those of `kernels.interface`."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxsyn.kernels.interface import MASK_VALUE, AttentionLayout, Kernels
from jaxsyn.runtime.sharding import count_batch_shards

_MIN_BANDED_WINDOW_COUNT = 4  # in a shorter row, a band of three windows saves less than its copies cost

# The queries, the keys and the values.
_Operands = tuple[Float[Array, "B T H D"], Float[Array, "B T H D"], Float[Array, "B T H D"]]


def apply_bidirectional_attention(
    kernels: Kernels, operands: _Operands, lengths: Int[Array, " B"], *, mesh: Mesh, window_size: int | None
) -> Float[Array, "B T H D"]:
    """Returns attention within each row, in the dtype of the queries. The output of a padding token is unspecified.

    Args:
        kernels: The attention implementation.
        operands: The queries, keys and values.
        lengths: The number of tokens of each row.
        mesh: The mesh over which the rows are sharded.
        window_size: The exclusive upper bound on the distance between a query and a key, or None for no limit.
    """
    queries, keys, values = operands
    row_count, row_length = queries.shape[:2]
    positions = jnp.broadcast_to(jnp.arange(row_length), (row_count, row_length))
    token_mask = positions < lengths[:, None]
    if kernels.uses_flash_attention:
        # The flash kernel takes one packed row per shard, in which each of these rows is a path. It reads only
        # `paths` and `path_indices` of the layout.
        shard_count = count_batch_shards(mesh)
        token_indices = jnp.arange(positions.size).reshape(positions.shape) % (positions.size // shard_count)
        paths = jnp.where(token_mask, token_indices, -1).reshape(shard_count, -1, row_length)
        layout = AttentionLayout(positions, positions, paths, paths.reshape(shard_count, -1))
        queries, keys, values = (operand.reshape(shard_count, -1, *operand.shape[2:]) for operand in operands)
    elif window_size is not None and window_size > 1 and row_length > _MIN_BANDED_WINDOW_COUNT * window_size:
        return _apply_banded_attention(kernels, operands, token_mask, block_size=window_size - 1)
    else:
        layout = AttentionLayout(positions, jnp.where(token_mask, lengths[:, None], positions + 1))
    outputs = kernels.apply_attention(
        queries, keys, values, layout, mesh=mesh, window_size=window_size, is_causal=False
    )
    return outputs.reshape(operands[0].shape)


def _apply_banded_attention(
    kernels: Kernels, operands: _Operands, token_mask: Bool[Array, "B T"], *, block_size: int
) -> Float[Array, "B T H D"]:
    """Returns attention up to a distance of `block_size`, in time linear in T: a block reads only its neighbours."""
    row_count, row_length, _, head_dim = operands[0].shape

    def split_into_blocks(array: Array, margin_size: int = 0) -> Array:
        padding = [(0, 0), (margin_size, margin_size + -row_length % block_size)] + [(0, 0)] * (array.ndim - 2)
        return jnp.pad(array, padding).reshape(row_count, -1, block_size, *array.shape[2:])

    def split_into_bands(array: Array) -> Array:
        blocks = split_into_blocks(array, margin_size=block_size)
        return jax.lax.concatenate([blocks[:, :-2], blocks[:, 1:-1], blocks[:, 2:]], dimension=2)

    distances = jnp.arange(block_size)[:, None] - jnp.arange(-block_size, 2 * block_size)
    mask = (jnp.abs(distances) <= block_size) & split_into_bands(token_mask)[:, :, None]

    def compute_head_attention(queries: Array, keys: Array, values: Array) -> Float[Array, "B T D"]:
        scores = kernels.apply_einsum("bnqd,bntd->bnqt", split_into_blocks(queries), split_into_bands(keys))
        probabilities = kernels.apply_softmax(jnp.where(mask, scores * head_dim**-0.5, MASK_VALUE))
        outputs = kernels.apply_einsum("bnqt,bntd->bnqd", probabilities.astype(values.dtype), split_into_bands(values))
        return outputs.reshape(row_count, -1, head_dim)[:, :row_length].astype(queries.dtype)

    return kernels.map_heads(compute_head_attention, *operands)
