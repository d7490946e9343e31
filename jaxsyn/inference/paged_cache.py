"""The key-value cache for kernels without flash attention: stacked over the layers, with each row split into pages.

A step reads only the pages that are in use. If `Kernels.kv_page_size` is None, a row is a single page.
"""

from typing import Any, ClassVar

import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, Shaped

from jaxsyn.inference.cache_layout import CacheShape, StepLayout
from jaxsyn.kernels.interface import MASK_VALUE, Kernels
from jaxsyn.models.llama.modeling import KeysValues, LlamaModel
from jaxsyn.runtime.partitioning import BATCH_AXES

_SoftmaxState = tuple[Array, Array, Array]  # the running maximum, sum of weights and weighted sum of values


@flax.struct.dataclass
class PagedCache:
    """A key-value cache with one key array and one value array, in the kernels' storage dtype."""

    keys: Shaped[Array, "layers pages rows heads page_size head_dim"]
    values: Shaped[Array, "layers pages rows heads page_size head_dim"]

    IS_PADDING_FREE: ClassVar[bool] = False
    PROMPTS_PER_INSERT: ClassVar[int] = 1

    @staticmethod
    def get_sharding(mesh: Mesh) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(None, None, BATCH_AXES, "tensor"))

    @staticmethod
    def get_prefill_sharding(mesh: Mesh) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(None, BATCH_AXES, None, "tensor"))

    @classmethod
    def get_prefill_specs(cls, model: LlamaModel, batch_shape: tuple[int, ...]) -> KeysValues:
        """Returns the specs of `convert_prefill_outputs` for a prefill batch of `batch_shape` = (rows, length)."""
        config = model.config
        array_shape = (config.num_hidden_layers, *batch_shape, config.num_key_value_heads, config.head_dim)
        dtype = model.kernels.get_storage_dtype(model.dtype)
        spec = jax.ShapeDtypeStruct(array_shape, dtype, sharding=cls.get_prefill_sharding(model.mesh))
        return spec, spec

    @staticmethod
    def convert_prefill_outputs(keys_values: KeysValues) -> KeysValues:
        """Returns the model's keys and values unchanged: they are already stacked, as `insert_prompts` requires."""
        return keys_values

    @classmethod
    def allocate_zeros(cls, model: LlamaModel, shape: CacheShape) -> "PagedCache":
        """Returns a zero-initialized cache for `model`."""
        config = model.config
        page_size = model.kernels.kv_page_size or shape.capacity
        page_shape = (shape.row_count, config.num_key_value_heads, page_size, config.head_dim)
        array_shape = (config.num_hidden_layers, shape.capacity // page_size, *page_shape)
        dtype = model.kernels.get_storage_dtype(model.dtype)
        return cls(jnp.zeros(array_shape, dtype), jnp.zeros(array_shape, dtype))

    def insert_prompts(
        self, keys_values: KeysValues, token_indices: Int[Array, "1 T"], row_indices: Int[Array, " 1"]
    ) -> "PagedCache":
        """Copies the entries at `token_indices` of a flattened prefill batch to the start of row `row_indices[0]`."""

        def insert_entries(cache_array: Array, prefill_array: Array) -> Array:
            layer_count, page_count, _, num_key_value_heads, page_size, head_dim = cache_array.shape
            page_count = min(page_count, -(-token_indices.shape[1] // page_size))
            source_indices = jnp.resize(token_indices, (page_count * page_size,))
            source_row_indices, source_column_indices = jnp.divmod(source_indices, prefill_array.shape[2])
            entries = prefill_array[:, source_row_indices, source_column_indices]
            pages = entries.reshape(layer_count, page_count, 1, page_size, num_key_value_heads, head_dim).swapaxes(3, 4)
            return jax.lax.dynamic_update_slice_in_dim(cache_array, pages, row_indices[0], axis=2)

        keys, values = keys_values
        return PagedCache(insert_entries(self.keys, keys), insert_entries(self.values, values))

    def select_rows(self, row_indices: Int[Array, " B"]) -> "PagedCache":
        """Returns a cache with only the rows at `row_indices`."""
        return PagedCache(self.keys[:, :, row_indices], self.values[:, :, row_indices])

    def make_attention(self, model: LlamaModel, layout: StepLayout) -> "PagedAttention":
        """Returns the attention function of all layers for a step with `layout`."""
        return PagedAttention(self, layout, model.kernels)

    def apply_step_outputs(self, keys_values: KeysValues, layout: StepLayout) -> "PagedCache":
        """Returns the cache with a step's keys and values, each (layers, rows, tokens, heads, head_dim), appended."""

        def append_entries(cache_array: Array, step_array: Array) -> Array:
            layer_count, _, row_count, num_key_value_heads, page_size, _ = cache_array.shape
            page_indices, page_offsets = jnp.divmod(layout.write_indices[..., None], page_size)
            layer_indices, row_indices, _, head_indices = jnp.ogrid[:layer_count, :row_count, :1, :num_key_value_heads]
            entry_indices = (layer_indices, page_indices, row_indices, head_indices, page_offsets)
            return cache_array.at[entry_indices].set(step_array, mode="drop", unique_indices=True)

        keys, values = keys_values
        return PagedCache(append_entries(self.keys, keys), append_entries(self.values, values))


@flax.struct.dataclass
class PagedAttention:
    """The attention function for a decode step over a `PagedCache`, with an online softmax over the pages."""

    cache: PagedCache
    layout: StepLayout
    kernels: Kernels = flax.struct.field(pytree_node=False)

    def __call__(
        self,
        queries: Float[Array, "B Q H D"],
        keys: Float[Array, "B Q K D"],
        values: Float[Array, "B Q K D"],
        layer_index: Any,
        window_size: Any,
    ) -> tuple[Float[Array, "B Q H D"], tuple[Array, Array]]:
        """Attends to the cache and to the step's tokens; returns the outputs and the keys and values to append."""
        cache = self.cache
        kernels = self.kernels
        _, page_count, row_count, num_key_value_heads, page_size, head_dim = cache.keys.shape
        token_count = queries.shape[1]
        write_indices = self.layout.write_indices
        grouped_queries = queries.reshape(row_count, token_count, num_key_value_heads, -1, head_dim).swapaxes(1, 2)
        group_size = grouped_queries.shape[3]
        grouped_queries = grouped_queries.reshape(row_count, num_key_value_heads, -1, head_dim)
        query_count = grouped_queries.shape[2]
        if query_count < kernels.min_query_count:
            # For a product with one row, XLA's GPU compiler transposes a copy of the entire cache at every step.
            padding_count = kernels.min_query_count - query_count
            grouped_queries = jnp.pad(grouped_queries, ((0, 0), (0, 0), (0, padding_count), (0, 0)))

        def mask_scores(scores: Array, mask: Array) -> Array:
            return jnp.where(jnp.repeat(mask, group_size, axis=1)[:, None], scores * head_dim**-0.5, MASK_VALUE)

        def accumulate_page(page_index: Any, softmax_state: _SoftmaxState) -> _SoftmaxState:
            running_max, running_sum, running_outputs = softmax_state
            page_keys = kernels.from_storage(cache.keys[layer_index, page_index])
            page_values = kernels.from_storage(cache.values[layer_index, page_index])
            key_indices = page_index * page_size + jnp.arange(page_size)[None]
            mask = (
                self.layout.make_attention_mask(key_indices, window_size)
                & (key_indices < write_indices[:, :1])[:, None]
            )
            scores = mask_scores(kernels.apply_einsum("bkqd,bktd->bkqt", grouped_queries, page_keys), mask)
            new_max = jnp.maximum(running_max, kernels.compute_row_max(scores))
            weights = jnp.exp(scores - new_max)
            correction = jnp.exp(running_max - new_max)
            page_outputs = kernels.apply_einsum("bkqt,bktd->bkqd", weights.astype(values.dtype), page_values)
            new_sum = running_sum * correction + weights.sum(axis=-1, keepdims=True)
            return new_max, new_sum, running_outputs * correction + page_outputs

        # The step has so few keys that an elementwise product is faster than a matrix product.
        step_keys, step_values = (array.swapaxes(1, 2)[:, :, None].astype(jnp.float32) for array in (keys, values))
        scores = jnp.sum(grouped_queries[:, :, :, None] * step_keys, axis=-1)
        scores = mask_scores(scores, self.layout.make_attention_mask(write_indices, window_size))
        max_scores = kernels.compute_row_max(scores)
        weights = jnp.exp(scores - max_scores)
        softmax_state = (
            max_scores,
            weights.sum(axis=-1, keepdims=True),
            jnp.sum(weights[..., None] * step_values, axis=3),
        )
        used_page_count = -(-write_indices[:, 0].max() // page_size) if page_count > 1 else 1
        _, weight_sums, outputs = jax.lax.fori_loop(0, used_page_count, accumulate_page, softmax_state)
        outputs = (outputs / weight_sums)[:, :, :query_count]
        outputs = outputs.reshape(row_count, num_key_value_heads, token_count, -1, head_dim).swapaxes(1, 2)
        return outputs.reshape(queries.shape), (kernels.to_storage(keys), kernels.to_storage(values))
