"""The indices of a decode step's tokens in the key-value cache, and their attention mask.

A cache row holds one copy of a prompt, followed by the interleaved tokens of its N samples: token t of sample j has
index `prefix_lengths[row_index] + t * N + j`. A step computes either one token of each sample, or several consecutive
tokens of a single sample.
"""

from typing import Any, NamedTuple

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class CacheShape(NamedTuple):
    """The size of a key-value cache."""

    row_count: int
    capacity: int  # entries per row


@flax.struct.dataclass
class StepLayout:
    """The layout of a step with Q = `query_length` × `sample_count` tokens in each of B rows.

    Attributes:
        prefix_lengths: The number of entries that all samples share.
        decoded_counts: The number of entries of each sample after the prefix.
    """

    prefix_lengths: Int[Array, " B"]
    decoded_counts: Int[Array, " B"]
    sample_count: int = flax.struct.field(pytree_node=False)
    query_length: int = flax.struct.field(pytree_node=False)

    @property
    def positions(self) -> Int[Array, "B Q"]:
        """The position of each token in its own sequence."""
        offsets = jnp.arange(self.query_length * self.sample_count) // self.sample_count
        return (self.prefix_lengths + self.decoded_counts)[:, None] + offsets

    @property
    def write_indices(self) -> Int[Array, "B Q"]:
        """The index of each token in its cache row."""
        entry_counts = self.prefix_lengths + self.decoded_counts * self.sample_count
        return entry_counts[:, None] + jnp.arange(self.query_length * self.sample_count)

    def make_attention_mask(self, key_indices: Int[Array, "#B S"], window_size: Any) -> Bool[Array, "B Q S"]:
        """Returns whether each token attends to the cache entries at `key_indices`.

        A token attends causally to the prefix and to its own sample, within `window_size` positions (None: no limit).
        """
        offsets = (key_indices - self.prefix_lengths[:, None])[:, None, :]
        is_prefix = offsets < 0
        query_positions = self.positions[:, :, None]
        key_positions = self.prefix_lengths[:, None, None] + jnp.where(is_prefix, offsets, offsets // self.sample_count)
        sample_indices = jnp.arange(query_positions.shape[1])[:, None] % self.sample_count
        mask = (key_positions <= query_positions) & (is_prefix | (offsets % self.sample_count == sample_indices))
        return mask if window_size is None else mask & (query_positions - key_positions < window_size)
