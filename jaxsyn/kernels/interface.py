"""The numerical operations that models, losses and decoding use, independent of the backend.

Dimension names: B rows, T tokens per row, H query heads, K key-value heads, D head or hidden size, V vocabulary size,
I input features, O output features, S paths per row, L path length.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxsyn.kernels.quantization import QuantizedArray
from jaxsyn.runtime.backend import MAX_SAVED_ATTENTION_LENGTH, FlashImplementation

MASK_VALUE = -1e30  # the score or logit of a masked entry; finite, so that a fully masked row does not produce NaN
_SAVED_ACTIVATION_NAME = "saved_activation"
_MURMUR3_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)

# A sliding-window size in tokens, or None for no limit. Flash attention requires a static value.
WindowSize = int | Int[Array, ""] | None


class AttentionLayout(NamedTuple):
    """The structure of packed rows. Each row is a trie of token sequences in depth-first order.

    Attributes:
        positions: The position of each token in its sequence.
        attention_end_indices: For each token, the exclusive end index of its subtree, whose tokens attend to it.
        paths: For flash attention, the token indices of each root-to-leaf path; -1 is padding.
        path_indices: For flash attention, each token's first occurrence in its row's flattened `paths`; -1 is padding.
    """

    positions: Int[Array, "B T"]
    attention_end_indices: Int[Array, "B T"]
    paths: Int[Array, "B S L"] | None = None
    path_indices: Int[Array, "B T"] | None = None

    def make_mask(self, window_size: WindowSize, *, is_causal: bool) -> Bool[Array, "B T T"]:
        """Returns whether each query (axis 1) attends to each key (axis 2)."""
        key_indices = jnp.arange(self.attention_end_indices.shape[1])
        query_indices = key_indices[:, None]
        mask = (query_indices >= key_indices) & (query_indices < self.attention_end_indices[:, None, :])
        if window_size is not None:
            mask &= self.positions[:, :, None] - self.positions[:, None, :] < window_size
        return mask if is_causal else mask | mask.swapaxes(1, 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernels(abc.ABC):
    """A hashable set of kernels, which is a static field of a model. See `kernels.selection.select_kernels`.

    Attributes:
        loss_chunk_size: The number of tokens per row whose logits are materialized at a time.
        max_saved_attention_length: The longest row whose attention probabilities are saved for the backward pass.
        flash_implementation: The `implementation` of `jax.nn.dot_product_attention`, or None for no flash attention.
        kv_page_size: The tokens per KV cache page without flash attention, or None for a single page.
        min_query_count: The minimum number of queries per key-value head in decode attention, reached by padding.
        is_padding_expensive: Whether an encoder's padding tokens cost more time than compiling more batch shapes.
    """

    loss_chunk_size: int = 64
    max_saved_attention_length: int = MAX_SAVED_ATTENTION_LENGTH
    flash_implementation: FlashImplementation | None = None
    kv_page_size: int | None = None
    min_query_count: int = 1
    is_padding_expensive: bool = False

    @property
    def uses_flash_attention(self) -> bool:
        """Whether `apply_attention` requires `AttentionLayout.paths` and a static `window_size`."""
        return self.flash_implementation is not None

    @abc.abstractmethod
    def get_activation_dtype(self, dtype: DTypeLike) -> jnp.dtype:
        """Returns the dtype of projection outputs and of the residual stream, for the compute dtype `dtype`."""

    @abc.abstractmethod
    def apply_linear(
        self, inputs: Float[Array, "... I"], weight: Float[Array, "O I"] | QuantizedArray
    ) -> Float[Array, "... O"]:
        """Returns `inputs @ weight.T` in the activation dtype, with operands in the dtype of `inputs`."""

    @abc.abstractmethod
    def apply_attention(
        self,
        queries: Float[Array, "B T H D"],
        keys: Float[Array, "B T K D"],
        values: Float[Array, "B T K D"],
        layout: AttentionLayout,
        *,
        mesh: Mesh,
        window_size: WindowSize = None,
        is_causal: bool = True,
    ) -> Float[Array, "B T H D"]:
        """Returns grouped-query attention within each packed sequence. The output of a padding token is unspecified.

        Args:
            queries: The queries. Each group of H / K consecutive heads shares one key-value head.
            keys: The keys.
            values: The values.
            layout: The sequences in each row. Flash attention requires one row per batch shard.
            mesh: The mesh over which rows and heads are sharded.
            window_size: The exclusive upper bound on the distance between the positions of a query and a key.
            is_causal: Whether a query attends only to its own and earlier positions. If False, sequences must not
                share a prefix in `layout`, because the output of a shared token would depend on its continuation.
        """

    @abc.abstractmethod
    def apply_softmax(self, scores: Float[Array, "... N"]) -> Float[Array, "... N"]:
        """Returns the softmax over the last axis."""

    @abc.abstractmethod
    def apply_log_softmax(self, logits: Float[Array, "... N"]) -> Float[Array, "... N"]:
        """Returns the log-softmax over the last axis."""

    def compute_row_max(self, values: Float[Array, "... N"]) -> Float[Array, "... 1"]:
        """Returns the maximum over the last axis."""
        return values.max(axis=-1, keepdims=True)

    def apply_einsum(self, subscripts: str, lhs: Array, rhs: Array, output_dtype: DTypeLike = jnp.float32) -> Array:
        """Returns an einsum that accumulates in float32. float32 operands are not rounded to TF32 on a GPU."""
        precision = "highest" if lhs.dtype == jnp.float32 else None
        return jnp.einsum(subscripts, lhs, rhs, preferred_element_type=output_dtype, precision=precision)

    def compute_transposed_product(
        self, lhs: Float[Array, "... T M"], rhs: Float[Array, "... T N"]
    ) -> Float[Array, "... M N"]:
        """Returns `lhs.T @ rhs` over the last two axes, in float32."""
        return self.apply_einsum("...tm,...tn->...mn", lhs, rhs)

    def compute_logits(
        self, hidden_states: Float[Array, "... D"], output_embedding: Float[Array, "V D"]
    ) -> Float[Array, "... V"]:
        """Returns `hidden_states @ output_embedding.T` in float32, with operands in the dtype of `hidden_states`."""
        return self.apply_einsum("...d,vd->...v", hidden_states, output_embedding.astype(hidden_states.dtype))

    def map_heads(self, function: Callable[..., Array], *operands: Array | None) -> Array:
        """Applies `function` to each head. The head axis is the second to last of each operand and of the result."""
        return jax.vmap(function, in_axes=-2, out_axes=-2)(*operands)

    def apply_flash_kernel(
        self,
        queries: Float[Array, "B Q H D"],
        keys: Float[Array, "B T K D"],
        values: Float[Array, "B T K D"],
        **attention_options: Any,
    ) -> Float[Array, "B Q H D"]:
        """Calls `jax.nn.dot_product_attention` with `flash_implementation` and `attention_options`."""
        return jax.nn.dot_product_attention(
            queries, keys, values, implementation=self.flash_implementation, **attention_options
        )

    def apply_dropout(self, inputs: Array, rate: float, seed: UInt32[Array, " 2"]) -> Array:
        """Zeroes each element of `inputs` with probability `rate`, and scales the other elements by 1 / (1 - rate).

        The mask is a hash of `seed` and the element's index, and is identical on all backends. A `jax.random` mask
        took 10% of the time of a LoRA step on a CPU.
        """
        offset, salt = seed
        hashes = jnp.arange(inputs.size, dtype=jnp.uint32).reshape(inputs.shape) + offset
        for multiplier in _MURMUR3_MULTIPLIERS:
            hashes = (hashes ^ (hashes >> 16)) * jnp.uint32(multiplier) ^ salt
        return jnp.where(hashes >= jnp.uint32(rate * 2**32), inputs / (1 - rate), 0)

    def get_storage_dtype(self, dtype: DTypeLike) -> jnp.dtype:
        """Returns the dtype in which buffers that a loop slices or updates hold values of `dtype`."""
        return jnp.dtype(dtype)

    def to_storage(self, array: Any) -> Any:
        """Reinterprets a JAX or NumPy array as its storage dtype."""
        return array

    def from_storage(self, array: Any) -> Any:
        """Inverts `to_storage`. An array that is not in a storage dtype is returned unchanged."""
        return array

    def tag_activation(self, residual: Array) -> Array:
        """Tags `residual` for `is_saved_activation`. Not differentiable: for the forward rule of a custom VJP."""
        return self.from_storage(checkpoint_name(self.to_storage(residual), _SAVED_ACTIVATION_NAME))

    def save_activation(self, activation: Array) -> Array:
        """Tags `activation` for `is_saved_activation`, so that the backward pass does not recompute it."""
        return _save_activation(self, activation)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _save_activation(kernels: Kernels, activation: Array) -> Array:
    return kernels.tag_activation(activation)


@_save_activation.defjvp
def _save_activation_jvp(kernels: Kernels, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return kernels.tag_activation(primals[0]), tangents[0]


def is_saved_activation(primitive: Any, *_: Any, **params: Any) -> bool:
    """Returns whether to save the outputs of `primitive` for the backward pass. This is a `jax.checkpoint` policy."""
    is_tagged = jax.checkpoint_policies.save_only_these_names(_SAVED_ACTIVATION_NAME)(primitive, **params)
    # The flash kernel's output and log-sum-exp cannot be tagged.
    return is_tagged or primitive.name.startswith("dot_product_attention")
