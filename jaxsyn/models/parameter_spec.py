"""Parameter metadata, from which loading, sharding, quantization, memory estimates and export are derived.

This module does not import JAX.
"""

import dataclasses
import math

from jaxsyn.runtime import partitioning
from jaxsyn.runtime.partitioning import LAYER_AXIS, LogicalAxes, MeshShape


@dataclasses.dataclass(frozen=True)
class ParameterSpec:
    """The description of one parameter, which may be stacked over the layers.

    Attributes:
        shape: The shape, which starts with the layer count if the parameter is stacked.
        logical_axes: The key in `partitioning.LOGICAL_AXIS_RULES` of each dimension.
        hf_name: The Hugging Face tensor name, with the placeholder `{layer_index}` if the parameter is stacked.
            None if the parameter has no Hugging Face equivalent.
        is_quantizable: Whether the parameter is a projection weight, to which `model.quantization` applies.
        source_paths: For a fused weight, the paths of the weights that are concatenated along its output dimension.
        first_layer_index: For a stacked parameter that the first layers lack, the layer of its first slice.
    """

    shape: tuple[int, ...]
    logical_axes: LogicalAxes
    hf_name: str | None = None
    is_quantizable: bool = False
    source_paths: tuple[str, ...] = ()
    first_layer_index: int = 0

    @property
    def is_stacked(self) -> bool:
        """Whether the first dimension indexes the layers."""
        return self.logical_axes[0] == LAYER_AXIS

    @property
    def layer_count(self) -> int:
        """The number of Hugging Face tensors in the parameter: 1 unless `is_stacked` is true."""
        return self.shape[0] if self.is_stacked else 1

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """`shape` without the layer dimension."""
        return self.shape[1:] if self.is_stacked else self.shape

    @property
    def layer_axes(self) -> LogicalAxes:
        """`logical_axes` without the layer dimension."""
        return self.logical_axes[1:] if self.is_stacked else self.logical_axes

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def get_hf_name(self, layer_index: int = 0) -> str:
        """Returns the Hugging Face name of the tensor, or of layer `layer_index` if the parameter is stacked."""
        if self.hf_name is None:
            raise ValueError(f"{self} has no Hugging Face name")
        return self.hf_name.format(layer_index=layer_index)

    def get_hf_names(self) -> list[str]:
        """Returns the Hugging Face name of each layer's tensor."""
        return [self.get_hf_name(self.first_layer_index + offset) for offset in range(self.layer_count)]

    def select_storage_dtype(self, compute_dtype: str, *, is_checkpoint_bfloat16: bool) -> str:
        """Returns the dtype of the frozen, unquantized parameter on a device.

        The layers of a bfloat16 checkpoint remain in bfloat16: upcasting on use is exact and halves memory traffic.
        """
        return "bfloat16" if self.is_stacked and is_checkpoint_bfloat16 else compute_dtype

    def compute_shard_size(self, mesh_shape: MeshShape) -> int:
        """Returns the number of elements on each device of a mesh of `mesh_shape`."""
        return self.size // partitioning.count_shards(self.logical_axes, self.shape, mesh_shape)


ParameterSpecs = dict[str, ParameterSpec]  # by parameter path, such as "layers/q_proj/weight"


def count_values_per_device(specs: ParameterSpecs, mesh_shape: MeshShape) -> int:
    """Returns the total number of elements of `specs` on each device of a mesh of `mesh_shape`."""
    return sum(spec.compute_shard_size(mesh_shape) for spec in specs.values())
