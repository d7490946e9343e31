"""Assembly of the backend, mesh, kernels, weight loader, model and engine, for both inference and training."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsyn.checkpointing.pretrained import WeightLayout, WeightLoader
from jaxsyn.data.packing import Packer
from jaxsyn.errors import UserError
from jaxsyn.inference.engine import Engine, release_idle_caches
from jaxsyn.inference.generator import TextGenerator
from jaxsyn.inference.memory_budget import compute_batch_limits, compute_entry_bytes, limit_prefill_tokens
from jaxsyn.inference.sampling_params import ContextAwareDecodingConfig
from jaxsyn.kernels.interface import Kernels
from jaxsyn.kernels.selection import select_kernels
from jaxsyn.models import memory
from jaxsyn.models.adapters import Adapter
from jaxsyn.models.llama.modeling import LlamaModel, convert_to_storage
from jaxsyn.runtime import distributed, initialization, sharding
from jaxsyn.runtime.backend import BackendConfig
from jaxsyn.runtime.compilation import PendingParams, get_specs
from jaxsyn.runtime.partitioning import MeshShape
from jaxsyn.runtime.sharding import Params
from jaxsyn.system import System
from jaxsyn.tokenization.chat_format import ChatFormat
from jaxsyn.tokenization.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """The precision, sharding and memory budget of a model on the devices.

    Attributes:
        adapter: The fine-tuning method, or None for a base model.
        mesh_shape: The sizes of the data, FSDP and tensor axes.
        dtype: The compute dtype; not "auto".
        reserved_bytes: The per-device memory that is unavailable to the key-value cache, such as the weights' memory.
        tokens_per_device: The token budget of one device in a micro-batch, or None for the backend's default.
    """

    adapter: Adapter | None
    mesh_shape: MeshShape
    dtype: str
    reserved_bytes: int
    tokens_per_device: int | None = None


class ModelLoader:
    """A system's model on the devices, and the loader of its weights.

    Attributes:
        backend: The properties of the devices.
        mesh: The device mesh.
        model: The model, without dropout.
        packer: The packer for the model's attention kernel and the placement's token budget.
    """

    def __init__(
        self,
        system: System,
        *,
        backend: BackendConfig | None = None,
        kernels: Kernels | None = None,
        placement: Placement | None = None,
    ) -> None:
        """Creates the mesh and the model, and frees idle key-value caches, which may fill the devices.

        Args:
            system: The base model and its fine-tuned weights, if any.
            backend: The properties of the devices. The default is `get_backend()`.
            kernels: The kernels of the model. The default is the result of `select_kernels` for `backend`.
            placement: The placement that a training run has planned. The default is planned for inference.

        Raises:
            UserError: If `placement` is None, and the system cannot be loaded for inference on `backend`.
        """
        config = system.files.architecture
        self._system = system
        self.backend = backend or get_backend()
        self._placement = placement = placement or _plan_inference_placement(system, self.backend)
        self.mesh = sharding.create_mesh(placement.mesh_shape)
        kernels = kernels or select_kernels(self.backend, head_dim=config.head_dim, dtype=placement.dtype)
        if kernels.uses_flash_attention and not self.backend.supports_flash_attention(config.head_dim, placement.dtype):
            raise ValueError(
                f"kernels={kernels} use flash attention, which backend={self.backend} does not support with "
                f"head_dim={config.head_dim} and dtype={placement.dtype}; pass a supported backend, or omit kernels"
            )
        lora_scale = placement.adapter.lora_scale if placement.adapter else 1.0
        self.model = LlamaModel(config, placement.dtype, self.mesh, kernels, lora_scale=lora_scale)
        self.packer = _create_packer(self.model, self.backend, placement.tokens_per_device)
        release_idle_caches()

    @property
    def _trains_base_weights(self) -> bool:
        adapter = self._placement.adapter
        return adapter is not None and adapter.trains_base_weights

    def create_engine(self, chat_format: ChatFormat) -> Engine:
        """Returns an engine that stops at the stop tokens of the model and of `chat_format`."""
        stop_ids = self._system.files.stop_token_ids | chat_format.stop_ids
        reserved_bytes = self._placement.reserved_bytes
        return create_engine(self.model, stop_ids, self.backend, reserved_bytes=reserved_bytes, packer=self.packer)

    def load_base_params(self) -> PendingParams:
        """Starts loading the pretrained weights in the background, so that programs can compile concurrently."""
        kernels = self.model.kernels
        # Under full fine-tuning, the frozen weights must have the paths and shapes of the trainable weights.
        uses_flash_layout = kernels.uses_flash_attention and not self._trains_base_weights
        layout = WeightLayout.select_layout(self._system.model_config.quantization, self.mesh, uses_flash_layout)
        loader = WeightLoader(self._system.files, self.model.dtype, self.mesh, kernels=kernels, layout=layout)
        return PendingParams(loader.specs, loader.load_params)

    def load_inference_params(self) -> Mapping[str, Any]:
        """Returns the base weights merged with the system's fine-tuned weights. Base weights load in the background."""
        model_files = self._system.files
        finetuned_weights = self._system.finetuned_weights
        if finetuned_weights is None:
            return self.load_base_params()
        if self._trains_base_weights:
            return self.merge_params({}, finetuned_weights.restore_params(model_files, self.mesh, self.model.dtype))
        adapter_params = finetuned_weights.restore_params(model_files, self.mesh)
        return self.merge_params(self.load_base_params(), adapter_params)

    def load_trainable_params(self, *, seed: int, tokenizer: Tokenizer) -> Params:
        """Returns the initial trainable weights in float32, as new arrays that a train step may donate.

        These are the system's fine-tuned weights if it has any; otherwise the base weights under full fine-tuning, or
        a new adapter.

        Args:
            seed: The seed of a new adapter's random initialization.
            tokenizer: The tokenizer of the text that initializes a new postfix.
        """
        model_files = self._system.files
        adapter = self._placement.adapter
        if self._system.finetuned_weights:
            return self._system.finetuned_weights.restore_params(model_files, self.mesh)
        if adapter is None:
            return {}
        if adapter.trains_base_weights:
            loader = WeightLoader(model_files, "float32", self.mesh, kernels=self.model.kernels, is_trainable=True)
            return loader.load_params()

        def embed_text(text: str) -> np.ndarray:
            return model_files.read_embeddings(tokenizer.encode_continuation(text))

        specs = adapter.get_trainable_specs(model_files.architecture)
        params = {}
        for parameter_path, initial_array in adapter.initialize_parameters(
            model_files.architecture, seed=seed, embed_text=embed_text
        ).items():
            array_sharding = sharding.get_sharding(self.mesh, specs[parameter_path].logical_axes, initial_array.shape)
            params[parameter_path] = sharding.shard_array(initial_array, array_sharding)
        return params

    def merge_params(self, base_params: Mapping[str, Any], trainable_params: Params) -> Mapping[str, Any]:
        """Returns the weights for inference with `trainable_params`, without waiting for `base_params` to load.

        Under full fine-tuning, `base_params` is ignored and `trainable_params` is converted to the compute dtype.
        """
        if self._trains_base_weights:
            params = {
                parameter_path: jnp.astype(weight, self.model.dtype)
                for parameter_path, weight in trainable_params.items()
            }
            return convert_to_storage(self.model, params)
        if isinstance(base_params, PendingParams):
            specs = base_params.specs | get_specs(trainable_params)
            return PendingParams(specs, lambda: {**base_params, **trainable_params})
        return {**base_params, **trainable_params}


def get_backend() -> BackendConfig:
    """Initializes JAX and returns the backend. In a multi-process job, every process must call this."""
    return distributed.get_minimum_across_hosts(initialization.initialize_backend())


def load_model(
    system: System, *, backend: BackendConfig | None = None, kernels: Kernels | None = None
) -> TextGenerator:
    """Loads `system` for text generation.

    The weight files are validated before this returns. They are read while the first prompts' programs compile.

    Args:
        system: The base model, its fine-tuned weights, if any, and its chat format.
        backend: The properties of the devices. The default is `get_backend()`.
        kernels: The kernels of the model. The default is the result of `select_kernels` for `backend`.

    Raises:
        UserError: If the weights are incomplete, do not match the checkpoint, or exceed the devices' memory.
    """
    loader = ModelLoader(system, backend=backend, kernels=kernels)
    params = loader.load_inference_params()  # called first, so that the weights and tokenizer load concurrently
    context_aware_config = ContextAwareDecodingConfig(system.context_weight) if system.context_weight else None
    return TextGenerator(loader.create_engine(system.chat), params, system.chat, context_aware_config)


def create_engine(
    model: LlamaModel,
    stop_ids: Collection[int],
    backend: BackendConfig,
    *,
    reserved_bytes: int,
    packer: Packer | None = None,
) -> Engine:
    """Returns an engine whose cache and prefill batches fit in each device's memory minus `reserved_bytes`."""
    free_bytes = backend.memory_bytes - reserved_bytes
    packer = limit_prefill_tokens(packer or _create_packer(model, backend), compute_entry_bytes(model), free_bytes)
    limits = compute_batch_limits(model, backend, free_bytes=free_bytes, prefill_token_count=packer.tokens_per_device)
    return Engine(model, stop_ids, packer=packer, limits=limits, reserved_bytes=reserved_bytes)


def _create_packer(model: LlamaModel, backend: BackendConfig, tokens_per_device: int | None = None) -> Packer:
    return backend.create_packer(
        dtype=model.dtype,
        head_dim=model.config.head_dim,
        parameter_count=model.config.parameter_count,
        shard_count=sharding.count_batch_shards(model.mesh),
        device_tokens=tokens_per_device,
    )


def _plan_inference_placement(system: System, backend: BackendConfig) -> Placement:
    config = system.files.architecture
    quantization = system.model_config.quantization
    if system.adapter and system.adapter.trains_base_weights and quantization != "none":
        raise UserError(
            f"quantization={quantization} applies to a model's weight files, but {system.checkpoint} is a fully tuned "
            "checkpoint: export it, and pass the export as --model"
        )
    dtype = backend.resolve_dtype(system.model_config.dtype)
    mesh_shape = memory.select_generation_mesh(config, backend, dtype=dtype, quantization=quantization)
    weight_bytes = memory.estimate_weight_bytes(config, dtype, quantization, mesh_shape)
    return Placement(adapter=system.adapter, mesh_shape=mesh_shape, dtype=dtype, reserved_bytes=weight_bytes)
