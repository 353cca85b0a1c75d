"""Converting a tensor a few rows at a time, so that not even a file's only tensor is held twice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from jax_mma.arrays.base import StructuredMatrix

Shape = tuple[int, ...]
Matrix = TypeVar("Matrix", bound=StructuredMatrix)

_SLAB_ELEMENTS = 2**20
# XLA's CPU client takes over a buffer with this alignment, and copies any other.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Slab:
    """Consecutive rows of a tensor, which lie together in the file."""

    corner: Shape  # the first row's index along each axis but the last
    shape: Shape  # along the same axes


def slabs(shape: Shape, limit: int = 0) -> Iterator[Slab]:
    """Slabs that cover `shape`. `limit` raises the number of elements that each may have.

    They have one size, which saves a compilation, so the last may overlap the one before.
    """
    limit = max(limit, _SLAB_ELEMENTS)
    if prod(shape) <= limit or len(shape) < 2:
        yield Slab((0,) * (len(shape) - 1), shape[:-1])
        return
    last = len(shape) - 2
    axis = next((axis for axis in range(last) if prod(shape[axis + 1 :]) <= limit), last)
    step = min(max(limit // prod(shape[axis + 1 :]), 1), shape[axis])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            corner = (*outer, min(start, shape[axis] - step), *[0] * (last - axis))
            yield Slab(corner, (*[1] * axis, step, *shape[axis + 1 : -1]))


def joined(shape: Shape, part_for: Callable[[Slab], Matrix]) -> Matrix:
    """The matrix of this shape, with NumPy leaves, of which `part_for` gives the rows."""
    rows: dict[int | None, int] = dict(enumerate(shape[:-1]))
    leaves: list[NDArray[Any]] = []
    for slab in slabs(shape):
        part = part_for(slab)
        pieces = list(zip(jax.tree.leaves(part), part.leaf_axes(), strict=True))
        leaves = leaves or [
            aligned_empty(tuple(map(rows.get, axes, piece.shape)), piece.dtype)
            for piece, axes in pieces
        ]
        spans = dict(
            zip(rows, map(slice, slab.corner, np.add(slab.corner, slab.shape)), strict=True)
        )
        for leaf, (piece, axes) in zip(leaves, pieces, strict=True):
            leaf[tuple(spans.get(axis, slice(None)) for axis in axes)] = piece
    return jax.tree.unflatten(jax.tree.structure(part), leaves)


def aligned_empty(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = prod(shape) * dtype.itemsize
    spacious = np.empty(size + _ALIGNMENT, np.uint8)
    return spacious[-spacious.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
