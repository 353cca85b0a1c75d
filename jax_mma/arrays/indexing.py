"""Indexing and concatenation of compressed matrices."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mma.arrays.base import (
    StructuredMatrix,
    as_array,
    is_concrete,
    leaf_axes,
    take_positions,
)
from jax_mma.arrays.blocked import BlockedMatrix
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.view import Fold, NeedsExpanding, Shape
from jax_mma.arrays.viewed import Viewed

Matrix = TypeVar("Matrix", bound=StructuredMatrix)
# It joins leaves along the axis whose number it gets.
Join = Callable[[Sequence[jax.Array], int], jax.Array]


def index(matrix: StructuredMatrix, key: Any) -> Any:
    """`matrix[key]`. It stays compressed unless positions select single rows."""
    entries = _entry_for_each_axis(key, matrix.ndim)
    indexed = [axis for axis, entry in enumerate(entries) if not isinstance(entry, slice)]
    arrays = [axis for axis in indexed if np.ndim(entries[axis])]
    if len(arrays) > 1:
        raise IndexError("A compressed matrix takes one array of positions. Index it in steps.")
    stack_axes = len(matrix.stored_shape) - 2
    viewed = Viewed.of(matrix.checked())
    try:
        for axis, entry in enumerate(entries):
            if isinstance(entry, slice):
                viewed = _sliced(viewed, axis, entry)
            elif axis not in arrays:
                viewed = _taken(viewed, axis, entry)
        for axis in arrays:
            viewed = _taken(viewed, axis, entries[axis])
    except NeedsExpanding as reason:
        raise ValueError(
            f"Cannot index this matrix of shape {matrix.shape} so, because {reason}. Compress it "
            "along another axis, such as -1 for a [vocabulary, model] table, or index its "
            "`.todense()`."
        ) from None

    # As in NumPy, the positions' axes replace the indexed ones, or lead if a slice parts those.
    leading = len(viewed.shape) - matrix.ndim
    kept = [leading + axis for axis in range(matrix.ndim) if axis not in indexed]
    place = indexed[0] if indexed and indexed[-1] - indexed[0] < len(indexed) else 0
    order = [*kept[:place], *range(leading), *kept[place:]]
    if any(axis >= stack_axes for axis in indexed):
        return viewed.transposed(order).todense()  # The indexed axes of one drop out.

    def rearranged(leaf: jax.Array) -> jax.Array:
        stack, dropped = leading + stack_axes, [leading + axis for axis in indexed]
        axes = [*dropped, *(axis for axis in order if axis < stack), *range(stack, leaf.ndim)]
        return lax.squeeze(leaf.transpose(axes), range(len(dropped)))

    fold = _resized(matrix.fold, viewed.shape)
    return jax.tree.map(rearranged, viewed.stored).folded(fold)


StructuredMatrix.index = index


def _entry_for_each_axis(key: Any, ndim: int) -> list[Any]:
    entries = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    missing = ndim - len(entries) + len(ellipses)
    if missing < 0 or len(ellipses) > 1 or any(entry is None for entry in entries):
        raise IndexError(
            f"Cannot index a compressed matrix of {ndim} axes with {key!r}. Give at most one "
            "integer, slice or array of integers for each axis."
        )
    place = ellipses[0] if ellipses else len(entries)
    return [*entries[:place], *[slice(None)] * missing, *entries[place + 1 :]]


def _sliced(viewed: Viewed, axis: int, entry: slice) -> Viewed:
    kept = range(viewed.shape[axis])[entry]
    if kept == range(viewed.shape[axis]):
        return viewed
    if not kept:
        raise IndexError(f"{entry} leaves nothing of axis {axis} of shape {viewed.shape}.")
    return viewed.sliced(axis, lambda leaf, at: leaf[*[slice(None)] * at, entry])


def _taken(viewed: Viewed, axis: int, entry: Any) -> Viewed:
    """As in JAX, negative positions count from the end, and those in arrays are clamped."""
    size = viewed.shape[axis]
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        if not -size <= entry < size:
            raise IndexError(f"Axis {axis} of shape {viewed.shape} has no position {entry}.")
        return _sliced(viewed, axis, slice(entry % size, entry % size + 1))
    positions = as_array(entry)
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise IndexError(f"A compressed matrix takes integers as positions, not {positions.dtype}.")
    return viewed.taken(axis, _from_the_start(positions, size))


@partial(jax.jit, static_argnums=1, inline=True)
def _from_the_start(positions: jax.Array, size: int) -> jax.Array:
    positions = positions.astype(jnp.int32) if positions.dtype.itemsize < 4 else positions
    return jnp.clip(jnp.where(positions < 0, positions + size, positions), 0, size - 1)


def _resized(fold: Fold | None, shape: Shape) -> Fold | None:
    """The fold for a weight whose axes have other sizes."""
    if fold is None:
        return None
    sizes = shape[-len(fold) :]

    def depth(i: int) -> tuple[bool, int, bool, int]:
        """A part of one position has the stride of the next part out."""
        _, stride, size = fold[i]
        return size is None, stride, size != 1, -i

    strides, inside = {}, {-2: 1, -1: 1}
    for i in sorted(range(len(fold)), key=depth):
        strides[i] = inside[fold[i][0]]
        inside[fold[i][0]] *= sizes[i]
    return tuple(
        (axis, strides[i], None if size is None else sizes[i])
        for i, (axis, _, size) in enumerate(fold)
    )


def concatenate(matrices: Sequence[Matrix], axis: int) -> Matrix:
    """Joins matrices of one format along an axis that is not contracted, as for fused q, k and v.

    Each keeps its own pattern and scales, so no number changes.
    """
    matrices = list(matrices)
    if not matrices or not all(isinstance(each, StructuredMatrix) for each in matrices):
        raise TypeError(
            "concatenate takes a list of sparse or quantized matrices. Join plain arrays with "
            "jnp.concatenate."
        )
    matrices = [each.checked() for each in matrices]
    first = matrices[0]
    if not -first.ndim <= operator.index(axis) < first.ndim:
        raise ValueError(f"Shape {first.shape} has no axis {axis}.")
    axis %= first.ndim
    shape = (*first.shape[:axis], sum(each.shape[axis] for each in matrices if each.ndim > axis))
    shape += first.shape[axis + 1 :]
    fold = _resized(first.fold, shape)
    for each in matrices:
        fits = (*each.shape[:axis], *shape[axis:][:1], *each.shape[axis + 1 :]) == shape
        if not fits or (_format(each), _resized(each.fold, shape)) != (_format(first), fold):
            raise ValueError(
                f"Cannot join {each!r} to {first!r} along axis {axis}. They need one format, the "
                "same contracted axes, and the same sizes along the other axes."
            )

    stack_axes = len(first.stored_shape) - 2
    stored_axis, stride = axis, 1
    if first.fold and axis >= stack_axes:
        from_end, stride, _ = first.fold[axis - stack_axes]
        stored_axis = stack_axes + 2 + from_end

    def join(leaves: Sequence[jax.Array], at: int) -> jax.Array:
        runs = [
            leaf.reshape(*leaf.shape[:at], -1, each.shape[axis] * stride, *leaf.shape[at + 1 :])
            for leaf, each in zip(leaves, matrices, strict=True)
        ]
        return lax.collapse(jnp.concatenate(runs, at + 1), at, at + 2)

    stored = [each.unfolded for each in matrices]
    try:
        for each in stored:
            each.check_cut(stored_axis)
            if isinstance(each, Quantized) and _has_channels_across(each, stored_axis):
                raise NeedsExpanding("it is the contracted one, along which each scale reaches")
    except NeedsExpanding as reason:
        raise ValueError(
            f"Cannot join along axis {axis}, because {reason}. Join the dense weights, and then "
            "compress the result."
        ) from None
    joined: Any = _joined_quantized if isinstance(first, Quantized) else _joined
    return joined(stored, stored_axis, join).folded(fold)


def _has_channels_across(matrix: Quantized, axis: int) -> bool:
    """Whether a scale covers the whole of this matrix axis, and one position of the other."""
    other = 2 * matrix.ndim - 3 - axis
    if axis < matrix.ndim - 2 or 1 in matrix.shape[-2:]:
        return False
    return (matrix.block_shape[axis], matrix.block_shape[other]) == (matrix.shape[axis], 1)


def _format(matrix: Any) -> tuple[Any, ...]:
    if isinstance(matrix, Quantized):
        return Quantized, _format(matrix.codes)
    if isinstance(matrix, BlockedMatrix):
        return type(matrix), matrix.dtype, matrix.axis, matrix.has_native_blocks
    return (matrix.dtype,)


def _joined(operands: Sequence[Any], axis: int, join: Join) -> Any:
    each_leaf = zip(leaf_axes(operands[0]), *map(jax.tree.leaves, operands), strict=True)
    leaves = [join(same, own.index(axis)) for own, *same in each_leaf]
    return jax.tree.unflatten(jax.tree.structure(operands[0]), leaves)


def _joined_quantized(matrices: Sequence[Any], axis: int, join: Join) -> Quantized:
    matrices = [each.at_full_rank() for each in matrices]
    first, last = matrices[0], matrices[0].ndim - 1
    values = _joined([each.values for each in matrices], axis, join)
    # One scale for a whole axis fits any groups that another matrix has along it.
    block = [min(lengths) for lengths in zip(*(each.block_shape for each in matrices), strict=True)]
    block[axis] = 1
    for each in matrices:
        lengths = zip(each.block_shape, each.shape, block, strict=True)
        if any(own < size and own % common for own, size, common in lengths):
            raise ValueError(
                f"Cannot join scales in blocks of {each.block_shape} and of {tuple(block)}. "
                "Quantize the weights with one group size."
            )

    def in_common_blocks(matrix: Quantized, per_block: jax.Array) -> jax.Array:
        lengths = zip(matrix.shape, block, matrix.block_shape, strict=True)
        for along, (size, common, own) in enumerate(lengths):
            if common != own:
                per_block = take_positions(per_block, np.arange(0, size, common) // own, along)
        return per_block

    def joined(arrays: Sequence[jax.Array]) -> jax.Array:
        if len({array.dtype for array in arrays}) > 1:
            arrays = [array.astype(jnp.float32) for array in arrays]
        shapes = [(*array.shape[:axis], 1, *array.shape[axis + 1 :]) for array in arrays]
        common = jnp.broadcast_shapes(*shapes)
        full = [(*common[:axis], each.shape[axis], *common[axis + 1 :]) for each in matrices]
        return join(list(map(jnp.broadcast_to, arrays, full)), axis)

    def given_or(name: str, neutral: int, dtype: Any) -> Any:
        arrays = [getattr(each, name) for each in matrices]
        if all(array is None for array in arrays):
            return None
        absent = jnp.full((1,) * first.ndim, neutral, dtype)
        return [absent if array is None else array for array in arrays]

    zero_points = given_or("zero_point", 0, first.dtype)
    global_scales = given_or("global_scale", 1, jnp.float32)
    permutations = [each.permutation for each in matrices]
    if axis < last - 1 and all(each is not None for each in permutations):
        permutations = [joined(permutations)]
    elif not all(_is_same(each, permutations[0]) for each in permutations):
        raise ValueError(
            "Cannot join matrices that store their contracted axis in different orders. Multiply "
            "by each of them, or join them outside jit if their permutations are equal."
        )
    return Quantized(
        values,
        joined([in_common_blocks(each, each.scale) for each in matrices]),
        zero_points and joined(list(map(in_common_blocks, matrices, zero_points))),
        block_shape=block,
        global_scale=global_scales and joined(global_scales),
        permutation=permutations[0],
    )


def _is_same(a: jax.Array | None, b: jax.Array | None) -> bool:
    if a is b or a is None or b is None:
        return a is b
    return is_concrete((a, b)) and np.array_equal(*jax.device_get((a, b)))
