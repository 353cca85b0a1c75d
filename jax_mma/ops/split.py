"""Decides how a product is divided among the devices of a mesh."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_mma.arrays.placement import MeshAxes, mesh_axes, padded_axis
from jax_mma.ops.spec import Inputs, Labels


@dataclass(frozen=True)
class Split:
    """The mesh axes that divide each label. None divides two labels."""

    multiplied: Mapping[str, MeshAxes]  # while the operands are multiplied
    scattered: Mapping[str, MeshAxes]  # further, by a reduce-scatter of the partial sums
    summed: MeshAxes  # the axes of the all-reduce that remains

    def operand_spec(self, labels: Sequence[str | None]) -> PartitionSpec:
        return PartitionSpec(*(self.multiplied.get(label or "") for label in labels))

    def result_spec(self, labels: Sequence[str | None]) -> PartitionSpec:
        def axes(label: str) -> MeshAxes | None:
            return self.multiplied.get(label, ()) + self.scattered.get(label, ()) or None

        return PartitionSpec(*(axes(label or "") for label in labels))

    def leaf_specs(self, labels: Labels, inputs: Inputs) -> list[PartitionSpec]:
        leaf_labels = labels.of_leaves(inputs)
        operand_leaves = len(leaf_labels) - len(inputs.terms)
        return [
            *map(self.operand_spec, leaf_labels[:operand_leaves]),
            *map(self.result_spec, leaf_labels[operand_leaves:]),
        ]


def pieces_of_labels(labels: Labels, inputs: Inputs) -> dict[str, int]:
    """Into how many equal parts, of whole blocks and groups, each label can be cut."""
    pieces = dict.fromkeys(labels.a + labels.b, 0)
    for leaf, leaf_labels in zip(jax.tree.leaves(inputs), labels.of_leaves(inputs), strict=True):
        for size, label in zip(leaf.shape, leaf_labels, strict=True):
            if label and isinstance(size, int):  # a symbolic size is left to JAX's own checks
                pieces[label] = gcd(pieces[label], size)
    for operand, operand_labels in ((inputs.a, labels.a), (inputs.b, labels.b)):
        if (axis := padded_axis(operand)) is not None:
            pieces[operand_labels[axis]] = 1
    return pieces


def choose_split(
    labels: Labels, inputs: Inputs, mesh_shape: Mapping[Any, int], result_spec: PartitionSpec | None
) -> Split:
    """The leaves of `inputs` have shapes and shardings. Terms follow the result."""
    pieces = pieces_of_labels(labels, inputs)
    wanted: dict[str, MeshAxes] = {}
    if result_spec is not None:
        wanted = dict(zip(labels.result, mesh_axes(result_spec, len(labels.result)), strict=True))

    multiplied: dict[str, MeshAxes] = {}
    for label, axes in _wishes(labels, inputs, wanted):
        taken = {axis for each in multiplied.values() for axis in each}
        free = tuple(axis for axis in axes if axis not in taken)
        if (
            free
            and label not in multiplied
            and pieces[label] % prod(map(mesh_shape.__getitem__, free)) == 0
        ):
            multiplied[label] = free

    summed = [axis for label in labels.contracted for axis in multiplied.get(label, ())]
    scattered = {}
    for label, axes in wanted.items():
        have = multiplied.get(label, ())
        further = axes[len(have) :]
        whole = pieces[label] % prod(map(mesh_shape.__getitem__, axes)) == 0
        if further and whole and axes[: len(have)] == have and set(further) <= set(summed):
            scattered[label] = further
            summed = [axis for axis in summed if axis not in further]
    return Split(multiplied, scattered, tuple(summed))


def _wishes(
    labels: Labels, inputs: Inputs, wanted: Mapping[str, MeshAxes]
) -> Iterator[tuple[str, MeshAxes]]:
    """Labels with the axes that could divide them, those that spare the most traffic first."""
    leaves, leaf_labels = jax.tree.leaves(inputs), labels.of_leaves(inputs)
    a, b = (
        {
            label: axes
            for label, axes in zip(leaf_labels[i], _mesh_axes_of(leaves[i]), strict=True)
            if label and axes
        }
        for i in (0, len(jax.tree.leaves(inputs.a)))  # the values, not the indices or scales
    )
    held = [*a.items(), *b.items()]
    yield from ((label, axes) for label, axes in a.items() if b.get(label) == axes)
    yield from ((label, axes) for label, axes in held if wanted.get(label) == axes)
    yield from ((label, axes) for label, axes in held if label in labels.result)
    yield from reversed(held)  # one operand's contracted axis, b's first: it is usually the weight
    yield from wanted.items()


def _mesh_axes_of(leaf: Any) -> list[MeshAxes]:
    sharding = getattr(leaf, "sharding", None)
    spec = sharding.spec if isinstance(sharding, NamedSharding) else PartitionSpec()
    return mesh_axes(spec, len(leaf.shape))


def mesh_of(avals: Sequence[Any]) -> Any:
    """The abstract mesh of a call, which is empty if nothing says what it is."""
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals))
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def explicit_result_sharding(
    labels: Labels, inputs: Inputs, result_spec: PartitionSpec | None
) -> NamedSharding | None:
    """The sharding in the result's type. None unless the mesh has Explicit axes."""
    mesh = mesh_of(jax.tree.leaves(inputs))
    if not mesh.explicit_axes:
        return None
    if result_spec is None:
        result_spec = choose_split(labels, inputs, mesh.shape, None).result_spec(labels.result)
    return NamedSharding(
        mesh, PartitionSpec(*(each or None for each in mesh_axes(result_spec, len(labels.result))))
    )
