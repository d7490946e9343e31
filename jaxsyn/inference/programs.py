"""The compiled programs for text generation."""

import functools

import jax

from jaxsyn.data.packing import PackedBatch
from jaxsyn.inference.cache_layout import CacheShape
from jaxsyn.inference.decode_loop import KvCache, decode_tokens
from jaxsyn.inference.flash_cache import FlashCache
from jaxsyn.inference.paged_cache import PagedCache
from jaxsyn.kernels.interface import Kernels
from jaxsyn.models.llama.modeling import KeysValues, LlamaModel, apply_model_to_batch
from jaxsyn.runtime.compilation import Program
from jaxsyn.runtime.sharding import Params, get_replicated_sharding


def select_cache_type(kernels: Kernels) -> type[KvCache]:
    """Returns the key-value cache class whose layout the attention of `kernels` requires."""
    return FlashCache if kernels.uses_flash_attention else PagedCache


class GenerationPrograms:
    """A model's jitted programs. Weights and sampling parameters are arguments, so a program compiles once per shape.

    Attributes:
        prefill_prompts: Maps (params, packed_batch) to the keys and values of all its tokens.
        allocate_cache: Maps a `CacheShape` to a zero-initialized cache.
        insert_prompts: `cache_type.insert_prompts`. It donates the cache.
        select_rows: `PagedCache.select_rows`.
        decode_tokens: `decode_loop.decode_tokens` for `model`. It donates the cache.
    """

    def __init__(self, model: LlamaModel) -> None:
        self.model = model
        self.cache_type = cache_type = select_cache_type(model.kernels)
        self._cache_sharding = cache_sharding = cache_type.get_sharding(model.mesh)
        self._allocate_zeros = functools.partial(cache_type.allocate_zeros, model)

        def prefill_prompts(params: Params, packed_batch: PackedBatch) -> KeysValues:
            _, keys_values = apply_model_to_batch(model, params, packed_batch)
            return cache_type.convert_prefill_outputs(keys_values)

        self.prefill_prompts = Program(prefill_prompts, out_shardings=cache_type.get_prefill_sharding(model.mesh))
        self.allocate_cache = Program(self._allocate_zeros, static_argnames="shape", out_shardings=cache_sharding)
        self.insert_prompts = Program(cache_type.insert_prompts, donate_argnames="self", out_shardings=cache_sharding)
        self.select_rows = Program(PagedCache.select_rows, out_shardings=cache_sharding)
        self.decode_tokens = Program(
            functools.partial(decode_tokens, model),
            donate_argnames="cache",
            out_shardings=(get_replicated_sharding(model.mesh), cache_sharding),
        )

    def get_cache_specs(self, cache_shape: CacheShape) -> KvCache:
        """Returns the shapes, dtypes and shardings of the result of `allocate_cache`."""
        specs = jax.eval_shape(functools.partial(self._allocate_zeros, cache_shape))
        return jax.tree.map(lambda spec: spec.update(sharding=self._cache_sharding), specs)

    def get_prefill_specs(self, packed_batch: PackedBatch) -> KeysValues:
        """Returns the output shapes, dtypes and shardings of `prefill_prompts` for `packed_batch`, without tracing."""
        return self.cache_type.get_prefill_specs(self.model, packed_batch.token_ids.shape)


@functools.cache
def get_generation_programs(model: LlamaModel) -> GenerationPrograms:
    """Returns the programs of `model`. Equal models share them, and therefore their compilations."""
    return GenerationPrograms(model)
