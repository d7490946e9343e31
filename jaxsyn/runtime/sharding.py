"""Creation of the (data, fsdp, tensor) mesh, and placement of arrays on it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from jaxsyn.runtime import partitioning
from jaxsyn.runtime.partitioning import BATCH_AXES, MESH_AXES, LogicalAxes

# Parameters by path, such as "layers/q_proj/weight". A frozen weight may be quantized, or a tuple of per-layer arrays.
Params = dict[str, Any]


def create_mesh(mesh_shape: Sequence[int] = (1, 1, 1)) -> Mesh:
    """Returns a mesh over the first devices, with the axis sizes (data, fsdp, tensor) in `mesh_shape`."""
    # Devices are ordered by host, so the tensor axis, which has the most communication, stays within one host.
    devices = jax.devices()[: math.prod(mesh_shape)]
    return Mesh(np.array(devices).reshape(mesh_shape), MESH_AXES)


def count_batch_shards(mesh: Mesh) -> int:
    """Returns the number of shards of the batch dimension on `mesh`."""
    return math.prod(mesh.shape[mesh_axis] for mesh_axis in BATCH_AXES)


def get_sharding(mesh: Mesh, logical_axes: LogicalAxes, shape: Sequence[int]) -> NamedSharding:
    """Returns the sharding of an array of `shape` whose dimensions have `logical_axes`."""
    axes_by_dimension = partitioning.resolve_mesh_axes(logical_axes, shape, mesh.devices.shape)
    while axes_by_dimension and not axes_by_dimension[-1]:  # the canonical form, which jitted functions return
        axes_by_dimension.pop()
    return NamedSharding(mesh, PartitionSpec(*axes_by_dimension))


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding with a full copy on every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that splits the first dimension over `BATCH_AXES`."""
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def constrain_sharding(array: jax.Array, mesh: Mesh, *mesh_axes: str | tuple[str, ...] | None) -> jax.Array:
    """Constrains the leading dimensions of `array` to `mesh_axes`, and replicates the remaining dimensions."""
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*mesh_axes)))


def gather_output_embedding(embedding: Float[Array, "V D"], mesh: Mesh) -> Float[Array, "V D"]:
    """All-gathers `embedding` over the FSDP axis once, instead of in every iteration of a subsequent loop."""
    return jax.lax.with_sharding_constraint(embedding, get_sharding(mesh, ("vocab", None), embedding.shape))


def shard_array(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Copies the local shards of `array` to the devices. Every process must pass the same complete array."""
    return jax.make_array_from_callback(array.shape, sharding, lambda shard_slices: array[shard_slices])


def shard_batch(tree: Any, mesh: Mesh) -> Any:
    """Copies each host array in `tree` to the devices, sharded along its first dimension."""
    batch_sharding = get_batch_sharding(mesh)
    return jax.tree.map(lambda array: shard_array(array, batch_sharding), tree)
