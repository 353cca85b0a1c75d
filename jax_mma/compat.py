"""What differs between JAX versions, or has no public interface."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

# For `jax.jit(inline=...)`. In later versions True means only "while lowering".
INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True  # type: ignore[attr-defined]


def with_named_sharding(mesh: Any, shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return shape.update(sharding=_named(shape.sharding, shape.ndim, mesh))


def _named(sharding: Any, ndim: int, mesh: Any) -> NamedSharding:
    """Finds the whole axes of `mesh` along which each dimension of a grid of devices moves.

    JAX's own decoding is absent inside a partly manual shard_map, and fails where XLA has divided a
    dimension by part of an axis.
    """
    tiling = sharding._to_xla_hlo_sharding(ndim)
    if not tiling.is_tiled():
        return NamedSharding(mesh, PartitionSpec())
    grid = np.reshape(tiling.tile_assignment_devices(), tiling.tile_assignment_dimensions())
    entries = []
    for dimension in range(ndim):
        line = np.moveaxis(grid, dimension, 0).reshape(grid.shape[dimension], -1)[:, 0]
        coordinates = dict(
            zip(mesh.axis_names, np.unravel_index(line, mesh.axis_sizes), strict=True)
        )
        moving = [
            name for name, along in coordinates.items() if len(set(along)) == mesh.shape[name] > 1
        ]
        # The major axis is the last to start moving.
        entries.append(
            tuple(sorted(moving, key=lambda name: -np.argmax(coordinates[name] > 0))) or None
        )
    return NamedSharding(mesh, PartitionSpec(*entries))
