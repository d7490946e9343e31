"""Streams pretrained weights from disk to their device shards, optionally fusing and quantizing them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxsyn.checkpointing.pretrained_files import PretrainedFiles
from jaxsyn.checkpointing.tensor_files import StoredTensor
from jaxsyn.kernels.interface import Kernels
from jaxsyn.kernels.quantization import quantize_weight
from jaxsyn.models.parameter_spec import ParameterSpec, ParameterSpecs
from jaxsyn.runtime import auxiliary_weights, compilation
from jaxsyn.runtime.partitioning import LogicalAxes
from jaxsyn.runtime.sharding import Params, get_sharding

_ALIGNMENT_BYTES = 64  # JAX uses a host buffer with this alignment without copying it
_READER_THREAD_COUNT = 4


@dataclasses.dataclass(frozen=True)
class WeightLayout:
    """The layout of frozen weights on the devices.

    Attributes:
        quantization: "none", or the quantization mode of the quantizable weights.
        is_unstacked: Whether each quantizable weight is a tuple of per-layer arrays. The model then unrolls its layers,
            which on a GPU avoids the copies into and out of a scan's stacked buffers.
        is_fused: Whether the model's fusable weights, such as query, key and value, are concatenated.
    """

    quantization: str = "none"
    is_unstacked: bool = False
    is_fused: bool = False

    @classmethod
    def select_layout(cls, quantization: str, mesh: Mesh, uses_flash_attention: bool) -> "WeightLayout":
        """Returns the fastest layout that `mesh` supports."""
        # Under FSDP only a scan guarantees that one layer is gathered at a time.
        is_unstacked = uses_flash_attention and mesh.shape["fsdp"] == 1
        # A fused matrix cannot be sharded by head.
        return cls(quantization, is_unstacked, is_fused=is_unstacked and mesh.shape["tensor"] == 1)

    @property
    def is_quantized(self) -> bool:
        return self.quantization != "none"


def get_weight_specs(
    parameter_specs: ParameterSpecs,
    get_dtype: Callable[[str], Any],
    *,
    mesh: Mesh,
    kernels: Kernels,
    layout: WeightLayout,
) -> Params:
    """Returns the loaded weights as `jax.ShapeDtypeStruct`s with shardings, without reading any file.

    Args:
        parameter_specs: The model's parameters, already fused if `layout.is_fused`.
        get_dtype: Maps a path in `parameter_specs` to the dtype of that parameter.
        mesh: The device mesh.
        kernels: Determines the storage dtype of the stacked parameters.
        layout: Determines whether a quantizable weight is a `QuantizedArray`, and whether it is a tuple of layers.
    """
    weight_specs: Params = {}
    for parameter_path, parameter_spec in parameter_specs.items():
        dtype = (
            kernels.get_storage_dtype(get_dtype(parameter_path))
            if parameter_spec.is_stacked
            else get_dtype(parameter_path)
        )
        layer_spec = jax.ShapeDtypeStruct(parameter_spec.layer_shape, dtype)
        if parameter_spec.is_quantizable and layout.is_quantized:
            layer_spec = jax.eval_shape(functools.partial(quantize_weight, mode=layout.quantization), layer_spec)
        if parameter_spec.is_quantizable and layout.is_unstacked:
            weight_specs[parameter_path] = (
                _add_shardings(layer_spec, mesh, parameter_spec.layer_axes),
            ) * parameter_spec.layer_count
        else:
            leading_shape = (parameter_spec.layer_count,) if parameter_spec.is_stacked else ()
            weight_specs[parameter_path] = _add_shardings(
                layer_spec, mesh, parameter_spec.logical_axes, leading_shape=leading_shape
            )
    return weight_specs


class WeightLoader:
    """A loader for the weights that a model's `ParameterSpec`s describe.

    Weights are loaded in `dtype`, except that frozen layers stored in bfloat16 remain in bfloat16: upcasting them at
    each use is exact, and halves the memory traffic.

    Attributes:
        specs: The shapes, dtypes and shardings of the result of `load_params`.
    """

    def __init__(
        self,
        model_files: PretrainedFiles,
        dtype: Any,
        mesh: Mesh,
        *,
        kernels: Kernels,
        layout: WeightLayout | None = None,
        is_trainable: bool = False,
    ) -> None:
        self._tensors = model_files.tensors  # may untie the embeddings, so it must precede `get_parameter_specs`
        self._dtype = dtype
        self._mesh = mesh
        self._kernels = kernels
        self._layout = layout or WeightLayout()
        self._is_trainable = is_trainable
        self._is_auxiliary = model_files.IS_AUXILIARY
        self._parameter_specs = model_files.get_parameter_specs(is_fused=self._layout.is_fused)
        self.specs = get_weight_specs(
            self._parameter_specs, self._select_dtype, mesh=mesh, kernels=kernels, layout=self._layout
        )

    def load_params(self) -> Params:
        """Returns the weights by path. The host buffers at most one parameter, or one layer per reader thread."""
        params = {}
        is_layerwise = self._layout.is_quantized or self._layout.is_unstacked
        for parameter_path, parameter_spec in self._parameter_specs.items():
            params[parameter_path] = (
                self._load_layers(parameter_path)
                if parameter_spec.is_quantizable and is_layerwise
                else self._load_array(parameter_path)
            )
        if self._is_auxiliary:
            auxiliary_weights.register_weights(jax.tree.leaves(params))
        return params

    def _get_source_tensors(self, parameter_path: str) -> list[list[StoredTensor]]:
        """Returns the per-layer tensors of each parameter that is concatenated into `parameter_path`."""
        source_paths = self._parameter_specs[parameter_path].source_paths or (parameter_path,)
        return [self._tensors[source_path] for source_path in source_paths]

    def _select_dtype(self, parameter_path: str) -> Any:
        if self._is_trainable:
            return self._dtype
        is_bfloat16 = all(tensor.dtype == "bfloat16" for tensor in self._get_source_tensors(parameter_path)[0])
        return self._parameter_specs[parameter_path].select_storage_dtype(
            self._dtype, is_checkpoint_bfloat16=is_bfloat16
        )

    def _load_array(self, parameter_path: str) -> jax.Array:
        """Loads a parameter that is neither fused nor quantized, one shard at a time."""
        array_spec = self.specs[parameter_path]
        dtype = self._select_dtype(parameter_path)

        def read_shard(shard_index: Any) -> np.ndarray:
            shard = _read_stacked_shard(self._tensors[parameter_path], dtype, shard_index)
            return self._kernels.to_storage(shard) if self._parameter_specs[parameter_path].is_stacked else shard

        return jax.make_array_from_callback(array_spec.shape, array_spec.sharding, read_shard)

    def _load_layers(self, parameter_path: str) -> Any:
        """Loads, fuses and quantizes a parameter layer by layer. Returns a tuple of layers, or their stack."""
        parameter_spec = self._parameter_specs[parameter_path]
        dtype = self._select_dtype(parameter_path)
        layer_sharding = get_sharding(self._mesh, parameter_spec.layer_axes, parameter_spec.layer_shape)

        def load_layer(*tensors: StoredTensor) -> Any:
            read_shard = functools.partial(_read_concatenated_shard, tensors, dtype)
            weight = jax.make_array_from_callback(parameter_spec.layer_shape, layer_sharding, read_shard)
            if self._layout.is_quantized:
                weight = _get_quantizer(self._mesh, parameter_spec, self._layout.quantization)(weight)
            return jax.block_until_ready(weight)

        # Multi-device programs must be launched in the same order on every device.
        thread_count = 1 if self._layout.is_quantized and self._mesh.size > 1 else _READER_THREAD_COUNT
        with ThreadPoolExecutor(thread_count) as executor:
            layers = tuple(executor.map(load_layer, *self._get_source_tensors(parameter_path)))
        if self._layout.is_unstacked:
            return layers
        stack_layers = functools.partial(jax.tree.map, lambda *leaves: jnp.stack(leaves))
        return compilation.jit(stack_layers, out_shardings=_get_shardings(self.specs[parameter_path]))(*layers)


def _add_shardings(
    array_specs: Any, mesh: Mesh, logical_axes: LogicalAxes, *, leading_shape: tuple[int, ...] = ()
) -> Any:
    """Prepends `leading_shape` to each leaf of `array_specs`, and shards the leaf by `logical_axes`."""

    def add_sharding(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (*leading_shape, *leaf.shape)
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=get_sharding(mesh, logical_axes, shape))

    return jax.tree.map(add_sharding, array_specs)


def _get_shardings(array_specs: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, array_specs)


@functools.cache
def _get_quantizer(mesh: Mesh, parameter_spec: ParameterSpec, quantization_mode: str) -> Any:
    """Returns a jitted function that quantizes one layer of `parameter_spec`."""
    quantize_layer = functools.partial(quantize_weight, mode=quantization_mode)
    output_specs = jax.eval_shape(quantize_layer, jax.ShapeDtypeStruct(parameter_spec.layer_shape, jnp.float32))
    output_shardings = _get_shardings(_add_shardings(output_specs, mesh, parameter_spec.layer_axes))
    return compilation.jit(quantize_layer, out_shardings=output_shardings)


def _read_concatenated_shard(tensors: Sequence[StoredTensor], dtype: Any, shard_index: Any) -> np.ndarray:
    """Returns `concatenate(tensors)[shard_index]` in `dtype`."""
    arrays = [tensor.read_array() for tensor in tensors]
    if len(arrays) == 1:
        return np.ascontiguousarray(arrays[0][shard_index], dtype)
    return np.concatenate(arrays, dtype=dtype, casting="unsafe")[shard_index]


def _read_stacked_shard(tensors: Sequence[StoredTensor], dtype: Any, shard_index: Any) -> np.ndarray:
    """Returns a shard of the stack of `tensors`, or of the only tensor if `shard_index` has no layer dimension."""
    dimension_count = len(tensors[0].shape)
    layer_slices = shard_index[-dimension_count:]
    layer_shape = tensors[0].read_array()[layer_slices].shape
    shard = _allocate_aligned_array((len(tensors), *layer_shape), dtype)
    for layer_index, tensor in enumerate(tensors):
        shard[layer_index] = tensor.read_array()[layer_slices]
    return shard if len(shard_index) > dimension_count else shard[0]


def _allocate_aligned_array(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    byte_buffer = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
    byte_offset = -byte_buffer.ctypes.data % _ALIGNMENT_BYTES
    return byte_buffer[byte_offset : byte_offset + byte_count].view(dtype).reshape(shape)
