"""vmap: the mapped axis becomes one more label, so mapped activations make one larger product."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.interpreters import batching
from jax.sharding import PartitionSpec

from jax_mma.ops.primitive import bind, matmul_p
from jax_mma.ops.spec import Labels, Spec


def _batch(
    axis_data: Any,
    leaves: Sequence[Any],
    axes: Sequence[int | None],
    *,
    spec: Spec,
    needs_devices: Any,
) -> tuple[jax.Array, int | None]:
    inputs = spec.inputs(leaves)
    if all(axis is None for axis in axes):
        return bind(spec, inputs), None

    label = spec.labels.unused()
    remaining_axes = iter(axes)
    parts = [inputs.a, inputs.b, *inputs.terms]
    part_axes = [[next(remaining_axes) for _ in jax.tree.leaves(part)] for part in parts]
    mapped = [any(axis is not None for axis in each) for each in part_axes]
    if not (mapped[0] or mapped[1]):
        # Only terms are mapped, but every label of the result must come from an operand.
        smaller = min(
            (0, 1), key=lambda side: sum(leaf.size for leaf in jax.tree.leaves(parts[side]))
        )
        mapped[smaller] = True

    def to_front(leaf: jax.Array, axis: int | None) -> jax.Array:
        return batching.bdim_at_front(leaf, axis, axis_data.size, axis_data.explicit_mesh_axis)

    new_leaves = [
        to_front(leaf, axis) if is_mapped else leaf
        for part, leaf_axes, is_mapped in zip(parts, part_axes, mapped, strict=True)
        for leaf, axis in zip(jax.tree.leaves(part), leaf_axes, strict=True)
    ]
    old = (spec.labels.a, spec.labels.b, *spec.labels.terms)
    a, b, *terms = (label * is_mapped + each for each, is_mapped in zip(old, mapped, strict=True))
    spec = replace(spec, labels=Labels(a, b, label + spec.labels.result, tuple(terms)))
    if spec.definition and spec.definition.activation:
        mapped_activation = jax.vmap(spec.definition.activation)
        spec = replace(spec, definition=spec.definition._replace(activation=mapped_activation))
    if spec.result_spec is not None:
        spec = replace(
            spec, result_spec=PartitionSpec(axis_data.explicit_mesh_axis, *spec.result_spec)
        )
    return bind(spec, spec.inputs(new_leaves)), 0


batching.fancy_primitive_batchers[matmul_p] = _batch
