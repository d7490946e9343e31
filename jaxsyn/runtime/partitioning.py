"""The mapping from logical parameter axes to mesh axes. This module does not import JAX."""

import math
from collections.abc import Sequence

MESH_AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")  # the mesh axes that shard the batch dimension
LAYER_AXIS = "layers"

MeshShape = tuple[int, int, int]  # the sizes of MESH_AXES
LogicalAxes = tuple[str | None, ...]  # one key of LOGICAL_AXIS_RULES per dimension

LOGICAL_AXIS_RULES: dict[str | None, tuple[str, ...]] = {
    None: (),
    LAYER_AXIS: (),
    "vocab": ("tensor",),
    "hidden": ("fsdp",),
    "features": ("tensor",),  # attention heads or MLP units
    # FSDP shards only the first dimension of a weight matrix. To all-gather the second dimension, XLA's GPU compiler
    # transposes a copy of the stacked parameter.
    "output_features": ("tensor", "fsdp"),
}


def resolve_mesh_axes(logical_axes: LogicalAxes, shape: Sequence[int], mesh_shape: MeshShape) -> list[tuple[str, ...]]:
    """Returns the mesh axes that shard each dimension of `shape`.

    A mesh axis whose size does not divide the dimension is omitted, as for a vocabulary of 32,003 tokens.
    """
    axis_sizes = dict(zip(MESH_AXES, mesh_shape, strict=True))
    axes_by_dimension = []
    for logical_axis, shard_size in zip(logical_axes, shape, strict=True):
        mesh_axes = []
        for mesh_axis in LOGICAL_AXIS_RULES[logical_axis]:
            if shard_size % axis_sizes[mesh_axis] == 0:
                mesh_axes.append(mesh_axis)
                shard_size //= axis_sizes[mesh_axis]
        axes_by_dimension.append(tuple(mesh_axes))
    return axes_by_dimension


def count_shards(logical_axes: LogicalAxes, shape: Sequence[int], mesh_shape: MeshShape) -> int:
    """Returns the number of distinct shards of an array of `shape` on a mesh of `mesh_shape`."""
    axis_sizes = dict(zip(MESH_AXES, mesh_shape, strict=True))
    axes_by_dimension = resolve_mesh_axes(logical_axes, shape, mesh_shape)
    return math.prod(axis_sizes[mesh_axis] for mesh_axes in axes_by_dimension for mesh_axis in mesh_axes)


def list_divisors(number: int) -> list[int]:
    """Returns the positive divisors of `number` in ascending order."""
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
