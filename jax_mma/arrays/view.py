"""Reshapes and transposes that are only noted, so that a compressed matrix stays as it is stored.

A reshape cuts the stored axes into parts and joins those anew, and a transpose reorders them. For
a stored [K, N] that is seen as [heads, K, depth], N has the parts `heads` and `depth`.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Shape = tuple[int, ...]
Axes = int | Sequence[int]
# How a weight of any rank lies in its matrices. Each of its last axes is one part, given as in
# Part. The outermost part of a stored axis has the size None, so that it follows a shard's leaves.
Fold = tuple[tuple[int, int, int | None], ...]


class NeedsExpanding(ValueError):
    """The compressed form cannot express an operation. The message says why."""


class Part(NamedTuple):
    """The positions `stride * i`, for i below `size`, along a stored axis."""

    axis: int  # It counts from the end, so that leading axes can come and go.
    stride: int
    size: int


@dataclass(frozen=True)
class View:
    """For each axis that is seen, its parts, the outermost first. An axis of one has none."""

    stored_shape: Shape
    axes: tuple[tuple[Part, ...], ...]

    @staticmethod
    def of(stored_shape: Shape, fold: Fold | None = None) -> "View":
        parts = [Part(axis, 1, stored_shape[axis]) for axis in range(-len(stored_shape), 0)]
        if fold is not None:
            parts[-2:] = (
                Part(axis, stride, _outermost(stored_shape[axis], stride) if size is None else size)
                for axis, stride, size in fold
            )
        return View(stored_shape, tuple(() if part.size == 1 else (part,) for part in parts))

    @property
    def shape(self) -> Shape:
        return tuple(prod(part.size for part in parts) for parts in self.axes)

    @property
    def parts(self) -> list[Part]:
        return [part for parts in self.axes for part in parts]

    def is_outermost(self, part: Part) -> bool:
        return part.stride * part.size == self.stored_shape[part.axis]

    def transposed(self, permutation: Sequence[int]) -> "View":
        return View(self.stored_shape, tuple(self.axes[axis] for axis in permutation))

    def reshaped(self, shape: Shape) -> "View":
        remaining, axes = _joined(self.parts), []
        for wanted in shape:
            parts = []
            while wanted != 1:
                part = remaining.pop(0)
                if part.size != wanted and not _divides(part.size, wanted):
                    if not _divides(wanted, part.size):
                        raise NeedsExpanding(f"the shape {shape} cuts across its stored axes")
                    inner = part.size // wanted
                    remaining.insert(0, part._replace(size=inner))
                    part = Part(part.axis, part.stride * inner, wanted)
                parts.append(part)
                wanted = 1 if part.size == wanted else wanted // part.size
            axes.append(tuple(parts))
        return View(self.stored_shape, tuple(axes))

    def seen(self, stored: jax.Array) -> jax.Array:
        """Does to an array of the stored shape what was noted."""
        parts = self.parts
        in_storage = _in_stored_order(parts)
        order = [in_storage.index(part) for part in parts]
        return _rearranged(stored, [part.size for part in in_storage], order, self.shape)

    def stored(self, seen: jax.Array) -> jax.Array:
        """The inverse of `seen`. An array that is broadcast stays so, along whole stored axes."""
        shape = (1,) * (len(self.axes) - seen.ndim) + seen.shape
        varying = {
            part.axis
            for parts, size in zip(self.axes, shape, strict=True)
            for part in parts
            if size != 1
        }
        parts = self.parts
        given = [
            1 if size == 1 else part.size
            for own, size in zip(self.axes, shape, strict=True)
            for part in own
        ]
        full = [part.size if part.axis in varying else 1 for part in parts]
        if given != full:
            seen = jnp.broadcast_to(seen.reshape(given), full)
        order = [parts.index(part) for part in _in_stored_order(parts)]
        axes = range(-len(self.stored_shape), 0)
        stored_shape = tuple(self.stored_shape[axis] if axis in varying else 1 for axis in axes)
        return _rearranged(seen, full, order, stored_shape)

    def seen_entries(self, stored: Sequence[Any]) -> list[Any]:
        """Moves the entries of a PartitionSpec from the stored axes to those that are seen."""
        return [
            stored[parts[0].axis] if parts and self.is_outermost(parts[0]) else None
            for parts in self.axes
        ]

    def stored_entries(self, entries: Sequence[Any]) -> tuple[list[Any], list[int]]:
        """Moves the entries of a PartitionSpec to the stored axes.

        A shard is a contiguous run, so only an outermost part can be split. The second list has the
        axes whose entries were dropped for that reason.
        """
        stored: list[Any] = [None] * len(self.stored_shape)
        dropped = []
        for axis, (parts, entry) in enumerate(zip(self.axes, entries, strict=False)):
            if entry and parts and self.is_outermost(parts[0]):
                stored[parts[0].axis] = entry
            elif entry and parts:
                dropped.append(axis)
        return stored, dropped


def _outermost(stored_size: int, stride: int) -> int:
    if stride and stored_size % stride:
        raise ValueError(
            f"A stored axis of {stored_size} elements does not hold whole runs of {stride}. Slice "
            "or shard a compressed weight only along the first of the axes that it stores as one."
        )
    return stored_size // stride if stride else 0


def _divides(divisor: int, number: int) -> bool:
    """False where symbolic sizes leave it open."""
    return divisor != 0 and number % divisor == 0


def _joined(parts: Iterable[Part]) -> list[Part]:
    """Neighbours that follow each other in storage too become one part."""
    joined: list[Part] = []
    for part in parts:
        if joined and (joined[-1].axis, joined[-1].stride) == (part.axis, part.stride * part.size):
            part = part._replace(size=joined.pop().size * part.size)
        joined.append(part)
    return joined


def _rearranged(array: jax.Array, split: list[int], order: list[int], shape: Shape) -> jax.Array:
    """Splits the axes, reorders those, and joins them into `shape`."""
    # Explicit sharding follows a reshape that splits or one that joins, but not one that does both.
    if order != sorted(order) or jax.typeof(array).sharding.mesh.explicit_axes:
        array = array.reshape(split).transpose(order)
    return array.reshape(shape)


def _in_stored_order(parts: Iterable[Part]) -> list[Part]:
    return sorted(parts, key=lambda part: (part.axis, -part.stride))


class Folding(NamedTuple):
    """A weight as a stack of matrices, which a product contracts along `axis`, -2 or -1."""

    view: View
    axis: int
    fold: Fold | None

    @property
    def k(self) -> int:
        return self.view.stored_shape[self.axis]

    def matrices(self, weight: jax.Array) -> jax.Array:
        return weight if self.fold is None else self.view.stored(weight)


def folding(shape: Shape, contracted: Axes) -> Folding:
    """The contracted axes merge into K, the other axes after them into N, and those before stack.

    If no other axis follows, the last one before them is N.
    """
    given = contracted if isinstance(contracted, Sequence) else [contracted]
    in_range = {axis % len(shape) for axis in map(operator.index, given) if _has(shape, axis)}
    if len(in_range) != len(given) or not in_range:
        raise ValueError(
            f"axis={contracted} does not name axes of shape {shape}, each once. Name the "
            "contracted ones: -2 for `w` in `x @ w`, or -1 for a left operand or an [out, in] "
            "weight."
        )
    along_k = sorted(in_range)
    first = along_k[0]
    if len(along_k) == 1 and first >= len(shape) - 2:
        return Folding(View.of(shape), first - len(shape), None)

    along_n = [axis for axis in range(first, len(shape)) if axis not in along_k]
    groups, matrix_axis = (along_k, along_n), -2
    if not along_n:
        groups, matrix_axis = ([first - 1] if first else [], along_k), -1
    entries = {
        axis: (stored, prod(shape[inner] for inner in group[i + 1 :]), shape[axis] if i else None)
        for stored, group in zip((-2, -1), groups, strict=True)
        for i, axis in enumerate(group)
    }
    fold = tuple(entries[axis] for axis in sorted(entries))
    matrix = (prod(shape[axis] for axis in group) for group in groups)
    return Folding(View.of((*shape[: min(entries)], *matrix), fold), matrix_axis, fold)


def _has(shape: Shape, axis: int) -> bool:
    return -len(shape) <= axis < len(shape)
