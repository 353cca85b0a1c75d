"""Shardings for the leaves of a structured matrix, from one over its logical axes."""

from collections.abc import Collection
from functools import partial
from math import prod
from typing import Any, NoReturn

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_mma.arrays.base import LeafAxes, StructuredMatrix, leaf_axes
from jax_mma.arrays.blocked import BlockedMatrix
from jax_mma.arrays.nibbles import Nibbles
from jax_mma.arrays.quantized import Quantized

MeshAxes = tuple[Any, ...]


def mesh_axes(spec: PartitionSpec, ndim: int) -> list[MeshAxes]:
    """The mesh axes that split each axis of an array."""
    entries = [*spec.partitions, *[None] * (ndim - len(spec.partitions))]
    return [
        () if each is None else each if isinstance(each, tuple) else (each,) for each in entries
    ]


def padded_axis(operand: Any) -> int | None:
    """The axis whose last block or byte is partly padding. It cannot be split."""
    values = operand.codes if isinstance(operand, Quantized) else operand
    if isinstance(values, BlockedMatrix | Nibbles) and values.padding and values.axis:
        return values.ndim + values.axis
    return None


def shardings(w: Any, sharding: Any) -> Any:
    """The pytree for `device_put`, `in_shardings` or `shard_map` that shards `w` as if dense.

    A shard must hold whole blocks of values. Scales and zero points are replicated along an axis if
    they have one element there, or if the split would cut their groups. In the second case a shard
    is no matrix of its own, so the result holds NamedShardings, which `shard_map` does not take.

    `w` may also be a pytree, such as a model's parameters. `sharding` is then a tree of shardings
    for the dense model, or a prefix of one, as Flax makes from its annotations.
    """
    if _is_weight(w):
        return _weight_shardings(w, sharding)

    def of_weight(own: Any, outer: Any, inner: Any, weight: Any) -> Any:
        if own is None or not isinstance(weight, StructuredMatrix):
            return own
        try:
            return _weight_shardings(weight, own)
        except ValueError as error:
            path = jax.tree_util.keystr((*outer, *inner), simple=True, separator=".")
            raise ValueError(f"Cannot shard {path!r}. {error}") from None

    def of_subtree(path: Any, own: Any, subtree: Any) -> Any:
        return jax.tree.map_with_path(partial(of_weight, own, path), subtree, is_leaf=_is_weight)

    return jax.tree.map_with_path(of_subtree, sharding, w, is_leaf=lambda node: node is None)


def _is_weight(node: Any) -> bool:
    return isinstance(node, StructuredMatrix | jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _weight_shardings(w: Any, sharding: NamedSharding | PartitionSpec) -> Any:
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    if not isinstance(spec, PartitionSpec) or len(spec) > w.ndim:
        raise ValueError(
            f"Expected a NamedSharding or PartitionSpec over the axes of shape {w.shape}, but got "
            f"{sharding!r}."
        )
    if getattr(w, "fold", None):
        return _folded_shardings(w, sharding, spec)
    mesh = (
        sharding.mesh if isinstance(sharding, NamedSharding) else jax.sharding.get_abstract_mesh()
    )
    split = mesh_axes(spec, w.ndim)
    # Without a mesh the number of shards is unknown, and JAX checks that it divides.
    shards = [prod(mesh.shape.get(name, 1) for name in names) for names in split]
    divided = {axis for axis in range(w.ndim) if (split[axis] if mesh.empty else shards[axis] > 1)}

    def refuse(axis: int, unit: str) -> NoReturn:
        raise ValueError(
            f"Axis {axis} of this {w.dtype} matrix of shape {w.shape} cannot be split over "
            f"{split[axis]}: each shard must hold whole {unit}. Shard the other axis, or pad this "
            "one before compressing it."
        )

    def values_spec(leaf: Any, axes: LeafAxes) -> PartitionSpec:
        for axis, size in zip(axes, leaf.shape, strict=True):
            if axis in divided and (size % shards[axis] or axis == padded_axis(w)):
                refuse(axis, "bytes" if isinstance(values, Nibbles) else "blocks")
        return PartitionSpec(*(None if axis is None else split[axis] or None for axis in axes))

    def side_spec(side: Any, whole: Collection[int]) -> PartitionSpec:
        [axes] = leaf_axes(side)
        return PartitionSpec(
            *(
                None
                if axis is None or side.shape[axis] == 1 or axis in whole
                else split[axis] or None
                for axis in axes
            )
        )

    values = w.codes if isinstance(w, Quantized) else w
    specs = list(map(values_spec, jax.tree.leaves(values), leaf_axes(values)))
    if isinstance(w, Quantized):
        cut = {axis for axis in divided if w.cuts_blocks(axis, shards[axis])}
        if cut and isinstance(sharding, PartitionSpec):
            if mesh.empty:
                refuse(min(cut), "groups unless a NamedSharding gives the mesh")
            sharding = NamedSharding(_current_mesh(), spec)
        specs += [
            side_spec(each, cut) for each in (w.scale, w.stored_zero_point) if each is not None
        ]
        if w.global_scale is not None:
            specs.append(side_spec(w.global_scale, ()))
        if w.permuted_axis is not None:
            specs.append(side_spec(w.permutation, [w.ndim + w.permuted_axis]))
    if isinstance(sharding, NamedSharding):
        placed = [sharding.update(spec=each) for each in specs]
        return jax.tree.unflatten(jax.tree.structure(w), placed)
    return jax.tree.unflatten(jax.tree.structure(w), specs)


def _folded_shardings(w: Any, sharding: NamedSharding | PartitionSpec, spec: PartitionSpec) -> Any:
    entries, dropped = w.view.stored_entries(spec.partitions)
    if dropped:
        raise ValueError(
            f"Axis {dropped[0]} of this matrix of shape {w.shape} cannot be split: it is stored as "
            f"{w.stored_shape}, within an earlier axis. Shard that one."
        )
    stored: Any = PartitionSpec(*entries)
    if isinstance(sharding, NamedSharding):
        sharding.shard_shape(w.shape)  # This raises unless the shards are equal.
        stored = sharding.update(spec=stored)
    return shardings(w.unfolded, stored).folded(w.fold)


def _current_mesh() -> Any:
    """The mesh of `jax.set_mesh`. While JAX traces, only its abstract form can be had."""
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:
        return jax.sharding.get_abstract_mesh()
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh
