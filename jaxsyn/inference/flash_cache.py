"""The key-value cache for a flash attention kernel, which reads each row without a copy and only up to its length.

Each layer has separate arrays, because a slice of a stacked array would be copied for the kernel at every step.
"""

import functools
from typing import Any, ClassVar

import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxsyn.inference.cache_layout import CacheShape, StepLayout
from jaxsyn.kernels.interface import Kernels
from jaxsyn.models.llama.modeling import KeysValues, LlamaModel
from jaxsyn.runtime.partitioning import BATCH_AXES

_HEADS_PARTITION_SPEC = PartitionSpec(BATCH_AXES, None, "tensor")


@flax.struct.dataclass
class FlashCache:
    """A key-value cache with one key array and one value array per layer."""

    keys: tuple[Float[Array, "rows capacity heads head_dim"], ...]
    values: tuple[Float[Array, "rows capacity heads head_dim"], ...]

    IS_PADDING_FREE: ClassVar[bool] = True
    PROMPTS_PER_INSERT: ClassVar[int] = 16

    @staticmethod
    def get_sharding(mesh: Mesh) -> NamedSharding:
        return NamedSharding(mesh, _HEADS_PARTITION_SPEC)

    @staticmethod
    def get_prefill_sharding(mesh: Mesh) -> NamedSharding:
        return NamedSharding(mesh, _HEADS_PARTITION_SPEC)

    @classmethod
    def get_prefill_specs(cls, model: LlamaModel, batch_shape: tuple[int, ...]) -> KeysValues:
        """Returns the specs of `convert_prefill_outputs` for a prefill batch of `batch_shape` = (rows, length)."""
        array_shape = (*batch_shape, model.config.num_key_value_heads, model.config.head_dim)
        dtype = model.kernels.get_storage_dtype(model.dtype)
        spec = jax.ShapeDtypeStruct(array_shape, dtype, sharding=cls.get_prefill_sharding(model.mesh))
        layer_specs = (spec,) * model.config.num_hidden_layers
        return layer_specs, layer_specs

    @staticmethod
    def convert_prefill_outputs(keys_values: KeysValues) -> KeysValues:
        """Returns the model's keys and values as per-layer tuples, which `insert_prompts` requires."""
        keys, values = keys_values
        return tuple(keys), tuple(values)

    @classmethod
    def allocate_zeros(cls, model: LlamaModel, shape: CacheShape) -> "FlashCache":
        """Returns a zero-initialized cache for `model`."""
        config = model.config
        layer_arrays = (
            jnp.zeros((*shape, config.num_key_value_heads, config.head_dim), model.dtype),
        ) * config.num_hidden_layers
        return cls(layer_arrays, layer_arrays)

    def insert_prompts(
        self, keys_values: KeysValues, token_indices: Int[Array, "N T"], row_indices: Int[Array, " N"]
    ) -> "FlashCache":
        """Copies the entries at `token_indices` of a flattened prefill batch to the start of rows `row_indices`.

        An element of `row_indices` that is out of bounds is ignored.
        """

        @jax.jit
        def insert_entries(cache_array: Array, prefill_array: Array) -> Array:
            source_indices = token_indices[:, : cache_array.shape[1]]
            entries = jnp.take(prefill_array.reshape(-1, *prefill_array.shape[2:]), source_indices, axis=0, mode="clip")
            return cache_array.at[row_indices, : source_indices.shape[1]].set(entries, mode="drop", unique_indices=True)

        keys, values = keys_values
        return FlashCache(tuple(map(insert_entries, self.keys, keys)), tuple(map(insert_entries, self.values, values)))

    def make_attention(self, model: LlamaModel, layout: StepLayout) -> list["FlashCacheAttention"]:
        """Returns each layer's attention function for a step with `layout`."""
        layer_arrays = zip(self.keys, self.values, strict=True)
        return [FlashCacheAttention(keys, values, layout, model.mesh, model.kernels) for keys, values in layer_arrays]

    def apply_step_outputs(self, keys_values: KeysValues, layout: StepLayout) -> "FlashCache":
        """Returns the cache after a step. `keys_values` are the cache arrays, which the layers have already updated."""
        return FlashCache(*keys_values)


@flax.struct.dataclass
class FlashCacheAttention:
    """One layer's attention function for a decode step over a `FlashCache`."""

    cached_keys: Float[Array, "rows capacity heads head_dim"]
    cached_values: Float[Array, "rows capacity heads head_dim"]
    layout: StepLayout
    mesh: Mesh = flax.struct.field(pytree_node=False)
    kernels: Kernels = flax.struct.field(pytree_node=False)

    def __call__(
        self,
        queries: Float[Array, "B Q H D"],
        keys: Float[Array, "B Q K D"],
        values: Float[Array, "B Q K D"],
        layer_index: Any,
        window_size: int | None,
    ) -> tuple[Float[Array, "B Q H D"], tuple[Array, Array]]:
        """Appends `keys` and `values` to the cache; returns the attention outputs and the updated cache arrays."""
        apply_sharded_attention = jax.shard_map(
            functools.partial(self._apply_shard_attention, window_size=window_size),
            mesh=self.mesh,
            in_specs=(_HEADS_PARTITION_SPEC, _HEADS_PARTITION_SPEC, _HEADS_PARTITION_SPEC, PartitionSpec(BATCH_AXES)),
            out_specs=_HEADS_PARTITION_SPEC,
            check_vma=False,
        )
        return apply_sharded_attention(queries, (keys, values), (self.cached_keys, self.cached_values), self.layout)

    def _apply_shard_attention(
        self,
        queries: Array,
        step_arrays: KeysValues,
        cache_arrays: KeysValues,
        layout: StepLayout,
        *,
        window_size: int | None,
    ) -> tuple[Array, tuple[Array, Array]]:
        row_count, capacity, num_key_value_heads, head_dim = cache_arrays[0].shape
        token_count = queries.shape[1]
        entry_indices = (jnp.arange(row_count)[:, None], layout.write_indices)
        keys, values = (
            cache_array.at[entry_indices].set(step_array, mode="drop", unique_indices=True)
            for cache_array, step_array in zip(cache_arrays, step_arrays, strict=True)
        )
        # Query heads that share a key head are folded into the query axis, so that the kernel reads each key once.
        grouped_queries = queries.reshape(row_count, token_count, num_key_value_heads, -1, head_dim).swapaxes(2, 3)
        mask = None
        if token_count > 1 or (window_size and window_size < capacity):
            mask = layout.make_attention_mask(jnp.arange(capacity)[None], window_size)
            mask = jnp.repeat(mask, grouped_queries.shape[2], axis=1)[:, None]
        outputs = self.kernels.apply_flash_kernel(
            grouped_queries.reshape(row_count, -1, num_key_value_heads, head_dim),
            keys,
            values,
            mask=mask,
            key_value_seq_lengths=jnp.minimum(layout.write_indices[:, -1] + 1, capacity),
        )
        return outputs.reshape(grouped_queries.shape).swapaxes(2, 3).reshape(queries.shape), (keys, values)
