"""Arguments whose rows are spread over devices or machines. JAX's partitioner does the work."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


def _mesh_of(leaf: Any) -> Mesh | None:
    concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return leaf.sharding.mesh if concrete and isinstance(leaf.sharding, NamedSharding) else None  # type: ignore[return-value]


def automatic(leaf: Any) -> Any:
    """The array on a mesh with automatic axes, so that a model needs no sharding annotations."""
    mesh = _mesh_of(leaf)
    if mesh is None or set(mesh.axis_types) <= {AxisType.Auto}:
        return leaf
    return jax.device_put(leaf, NamedSharding(Mesh(mesh.devices, mesh.axis_names), leaf.sharding.spec))


def replication(tree: Any) -> NamedSharding | None:
    """A copy on every device of the tree's mesh, if it has one. Every process can read such an array."""
    for leaf in jax.tree.leaves(tree):
        mesh = _mesh_of(leaf)
        if mesh is not None and mesh.size > 1:
            return NamedSharding(mesh, PartitionSpec())
    return None


def gathered(leaf: Any) -> Any:
    """An array that this process can read whole. Every process must ask."""
    if _mesh_of(leaf) is None or leaf.is_fully_addressable:
        return leaf
    return jax.jit(lambda whole: whole, out_shardings=replication(leaf))(leaf)


def local_parts(tree: Any) -> list[np.ndarray]:
    """The leaves' values that this process holds."""
    parts = []
    for leaf in jax.tree.leaves(tree):
        whole = _mesh_of(leaf) is None or leaf.is_fully_addressable
        parts += [leaf] if whole else [shard.data for shard in leaf.addressable_shards]
    return parts


def on_device(tree: Any) -> Any:
    """Move the arrays that are still on the host, once, and leave the others where they are."""
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), tree)
