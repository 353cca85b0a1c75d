"""Narrow values with the scales that restore their size."""

import operator
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, Self

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_mma.arrays import fp6
from jax_mma.arrays.base import (
    LeafAxes,
    Operand,
    Pick,
    StructuredMatrix,
    as_array,
    bits_of,
    check_integers,
    exportable,
    is_concrete,
    leaf_axes,
    picked_along,
    refusing_narrow_gradient,
    reshape_axes,
    take_positions,
    todense,
    without_derivative,
)
from jax_mma.arrays.blocked import BlockedMatrix, pack
from jax_mma.arrays.convert import convert
from jax_mma.arrays.nibbles import Nibbles, as_shown, as_stored
from jax_mma.arrays.sparse import SparseMatrix, assemble
from jax_mma.arrays.view import Axes, Fold, NeedsExpanding, Shape, folding

_FLOAT32 = np.finfo(np.float32)
_E4M3 = ml_dtypes.finfo(ml_dtypes.float8_e4m3fn)
_NICKNAMES = {"fp8": "float8_e4m3fn", "fp6": "float6_e2m3fn", "fp4": "float4_e2m1fn"}
# The attribute that holds each child as it is stored. Stored pytrees depend on the names.
_CHILDREN = {
    "values": "codes",
    "scale": "scale",
    "zero_point": "stored_zero_point",
    "global_scale": "global_scale",
    "permutation": "permutation",
}

# The elements for each scale along the last two axes, or None where the shapes imply them.
UnevenBlock = tuple[int | None, int | None]
# The static fields of Nibbles, or None for any other child.
Packing = tuple[str, int | None, int] | None
Static = tuple[UnevenBlock, Fold | None, Packing, Packing]


@exportable
@jax.tree_util.register_pytree_with_keys_class
class Quantized(StructuredMatrix):
    """Stands for `(values - zero_point) * scale * global_scale`.

    Args:
      values: An array or a SparseMatrix, whose pruned positions stay absent.
      scale: A scalar, or an array of the values' rank. Each element covers a contiguous block.
      zero_point: Integers that the values' type holds. They broadcast against `scale`.
      block_shape: The elements that one scale covers along each axis. It is needed only if the last
        block along an axis is short.
      global_scale: A scalar, or an array of the values' rank with size 1 along the contracted axis.
      permutation: The logical position of each stored one along the contracted axis. It has the
        values' rank, and size 1 along the other matrix axis. The scales follow the stored order.
    """

    # These two are `values` and `zero_point` as they are stored: a 4-bit array as Nibbles.
    codes: Any
    stored_zero_point: Any
    scale: Any
    global_scale: Any
    permutation: Any
    uneven_block: UnevenBlock
    fold: Fold | None

    def __init__(
        self,
        values: ArrayLike | StructuredMatrix,
        scale: ArrayLike,
        zero_point: ArrayLike | None = None,
        *,
        block_shape: Sequence[int] | None = None,
        global_scale: ArrayLike | None = None,
        permutation: ArrayLike | None = None,
    ) -> None:
        if isinstance(values, Quantized):
            raise TypeError("The values are quantized already. Multiply the two scales instead.")
        self.codes = as_stored(_as_matrix(values))
        self.scale, self.fold = _as_scale(scale, "scale"), None
        if getattr(self.codes, "fold", None):
            raise ValueError(
                f"Scales belong to the stored matrices of these values, {self.codes.unfolded!r}. "
                "Make them with `quantize`, or wrap `values.unfolded` and call "
                "`.folded(values.fold)` on the result."
            )
        if not _is_real(self.dtype):
            raise TypeError(f"The values are {self.dtype}. Give the two parts a matrix each.")
        self.stored_zero_point = self.global_scale = self.permutation = None
        if zero_point is not None:
            self.scale, zero_point = _with_zero_point(self.scale, zero_point, self.dtype)
            self.stored_zero_point = as_stored(zero_point)
        self.uneven_block = _uneven_block(self.shape, self.scale.shape, block_shape)
        if permutation is not None:
            self.permutation = _as_permutation(permutation, self.codes)
        if global_scale is not None:
            self.global_scale = _as_global_scale(global_scale, self)

    def replace(self, **changes: Any) -> Self:
        """A copy with other attributes, which are not checked."""
        names = [*_CHILDREN, "uneven_block", "fold"]
        if unknown := changes.keys() - names:
            raise TypeError(f"A Quantized has no {min(unknown)!r}. Name one of {names}.")
        changed = object.__new__(type(self))
        vars(changed).update(vars(self))
        for name, value in changes.items():
            is_codes = name in ("values", "zero_point")
            setattr(changed, _CHILDREN.get(name, name), as_stored(value) if is_codes else value)
        return changed

    def repacked(self) -> Self:
        """Moves the 4-bit values and zero points for which `.T` has only flipped a flag."""
        return self.replace(values=self.values, zero_point=self.zero_point)

    @property
    def values(self) -> Any:
        """An array or a sparse or 6-bit matrix. A 4-bit array is unpacked at each access."""
        return as_shown(self.codes)

    @property
    def zero_point(self) -> Any:
        """An array of the values' type, or None."""
        return as_shown(self.stored_zero_point)

    @property
    def has_zero_point(self) -> bool:
        return self.stored_zero_point is not None

    def _other_children(self) -> dict[str, Any]:
        """Those beside the values that are present, as they are stored."""
        children = {name: getattr(self, attribute) for name, attribute in _CHILDREN.items()}
        return {name: x for name, x in children.items() if name != "values" and x is not None}

    @property
    def stored_shape(self) -> Shape:
        return self.codes.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the values."""
        return self.codes.dtype

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The elements that one scale covers along each axis. A last block may have fewer."""
        counts = _full_rank(self.scale.shape, self.codes.ndim)
        stored = ((None,) * self.codes.ndim + self.uneven_block)[2:]
        block = tuple(
            length or _implied_length(size, count)
            for length, size, count in zip(stored, self.codes.shape, counts, strict=True)
        )
        if not _covers(counts, block, self.codes.shape):
            raise ValueError(
                f"Scales of shape {self.scale.shape} do not fit values of shape "
                f"{self.codes.shape}. {_CUT_BLOCKS}"
            )
        return block

    @property
    def permuted_axis(self) -> int | None:
        """-2 or -1, if there is a permutation."""
        if self.permutation is None:
            return None
        return -2 if self.permutation.shape[-1] == 1 else -1

    @property
    def is_plain(self) -> bool:
        """Whether this is only `values * scale`, in blocks that divide the shape."""
        extras = (self.stored_zero_point, self.global_scale, self.permutation, *self.uneven_block)
        return all(each is None for each in extras)

    def folded(self, fold: Fold | None) -> Self:
        return self.replace(fold=fold)

    def at_full_rank(self) -> Self:
        """Gives every leaf all the axes. A scalar that was stacked has only batch axes."""
        ndim = self.codes.ndim
        expanded = {
            name: jnp.expand_dims(todense(child), tuple(range(child.ndim, ndim)))
            for name, child in self._other_children().items()
            if child.ndim < ndim
        }
        return self.replace(**expanded)

    def along(self, axis: int, pick: Pick) -> Self:
        size, length = self.codes.shape[axis], self.block_shape[axis]
        from_end = axis - self.codes.ndim
        if from_end == self.permuted_axis:
            raise NeedsExpanding("that axis is stored in another order")
        values = picked_along(self.codes, axis, pick)
        leading = values.shape[: values.ndim - self.codes.ndim]

        def picked(child: Operand) -> Operand:
            if child.shape[axis] == size:
                return picked_along(child, axis, pick)
            leaf = todense(child)
            if leaf.shape[axis] == 1:
                return jnp.broadcast_to(leaf, leading + leaf.shape)
            # What is picked may cut blocks, so each position gets the scale of its own.
            blocks = take_positions(leaf, pick(jnp.arange(size) // length, 0), axis)
            return jnp.moveaxis(blocks, range(axis, axis + len(leading)), range(len(leading)))

        others = {name: picked(x) for name, x in self.at_full_rank()._other_children().items()}
        rows, columns = self.uneven_block
        uneven = (None if from_end == -2 else rows, None if from_end == -1 else columns)
        return self.replace(values=values, uneven_block=uneven, **others)

    def check_cut(self, axis: int) -> None:
        if isinstance(self.codes, StructuredMatrix):
            self.codes.check_cut(axis)
        shape, block = self.codes.shape, self.block_shape
        if axis - len(shape) == self.permuted_axis:
            raise NeedsExpanding("that axis is stored in another order")
        # Blocks that span another axis too still leave groups along that one.
        if 1 < block[axis] < shape[axis] and prod(block) == block[axis]:
            raise NeedsExpanding("its groups of scales run along that axis")

    def cuts_blocks(self, axis: int, shards: int) -> bool:
        """Whether so many equal shards along the axis would end within a block of scales.

        Two blocks whose zero points share a byte count as one.
        """
        size, length = self.codes.shape[axis], self.block_shape[axis]
        zero_point = self.stored_zero_point
        if (
            length < size
            and isinstance(zero_point, Nibbles)
            and zero_point.cuts_bytes(axis, shards)
        ):
            return True
        return length < size and size % (length * shards) != 0

    def transposed(self) -> Self:
        def transposed(leaf: Any) -> Any:
            # A scalar, stacked or not, has no matrix axes.
            if leaf.ndim <= max(self.codes.ndim - 2, 0):
                return leaf
            return leaf.mT if leaf.ndim == self.codes.ndim else todense(leaf)[..., None, :]

        children = {name: transposed(child) for name, child in self._other_children().items()}
        return self.replace(values=self.codes.mT, uneven_block=self.uneven_block[::-1], **children)

    def checked(self) -> Self:
        values = self.codes.checked() if isinstance(self.codes, StructuredMatrix) else self.codes
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
            return self
        self._check_shard()
        values, scale = jax.tree.map(refusing_narrow_gradient, (values, self.scale))
        return self.replace(values=values, scale=scale)

    def _check_shard(self) -> None:
        """Beside a shard of the values, whole scales would seem to cover smaller groups."""
        values, scale = (
            jax.typeof(jax.tree.leaves(each)[0]).manual_axis_type.varying
            for each in (self.codes, self.scale)
        )
        if not values - scale:
            return
        counts = zip(self.scale.shape, self.codes.shape, strict=False)
        if any(count not in (1, size) for count, size in counts):
            raise ValueError(
                f"The values vary over the mesh axes {set(values - scale)}, but their group scales "
                f"do not. {_CUT_BLOCKS} If every shard does use all the scales, mark them as "
                "varying with `lax.pcast`."
            )

    @jax.jit
    def expanded(self) -> jax.Array:
        """The matrix in float32, in its logical order."""
        return self.dequantized(jnp.float32)

    def dequantized(self, dtype: DTypeLike) -> jax.Array:
        """As `todense`, calculated in `dtype`."""
        axes = tuple(range(self.codes.ndim))
        dense = widened(self.codes, dtype)
        if self.has_zero_point:
            zero_point = self.repeated(self.zero_point.astype(dtype), axes)
            if isinstance(self.codes, SparseMatrix):
                zero_point = jnp.where(self.codes.mask(), zero_point, 0)
            dense -= zero_point
        dense *= self.repeated(self.scale.astype(dtype), axes)
        if self.global_scale is not None:
            shape = _full_rank(self.global_scale.shape, self.codes.ndim)
            dense *= self.global_scale.astype(dtype).reshape(shape)
        if self.permuted_axis is not None:
            dense = _in_logical_order(dense, self.permutation, self.permuted_axis)
        return dense

    def repeated_scale(self, axes: tuple[int, ...]) -> jax.Array:
        """The scale at full rank, with one element or one for each value along each of `axes`."""
        return self.repeated(self.scale, axes)

    def repeated(self, per_block: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        """As `repeated_scale`, for any array of the scale's shape."""
        array = jnp.expand_dims(per_block, tuple(range(per_block.ndim, self.codes.ndim)))
        block = self.block_shape
        for axis in axes:
            if array.shape[axis] not in (1, self.codes.shape[axis]):
                array = _repeat(array, axis, block[axis], self.codes.shape[axis])
        return array

    def leaf_axes(self) -> list[LeafAxes]:
        children = (self.codes, *self._other_children().values())
        return [axes for child in children for axes in leaf_axes(child)]

    def tree_flatten(self) -> tuple[tuple[Any, ...], Static]:
        """The bytes of a 4-bit array take its place, so paths do not depend on the type."""
        values, values_packing = _split_packing(self.codes)
        zero_point, zero_point_packing = _split_packing(self.stored_zero_point)
        children = values, self.scale, zero_point, self.global_scale, self.permutation
        return children, (self.uneven_block, self.fold, values_packing, zero_point_packing)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Static]:
        children, static = self.tree_flatten()
        keys = map(self._key, _CHILDREN)
        return list(zip(keys, children, strict=True)), static

    def _key(self, name: str) -> Any:
        """A checkpoint has no flags, so only a name keeps it from being restored transposed."""
        child = getattr(self, _CHILDREN[name])
        is_transposed = isinstance(child, Nibbles) and child.axis == -2
        return jax.tree_util.GetAttrKey(f"transposed_{name}" if is_transposed else name)

    @classmethod
    def tree_unflatten(cls, static: Static, children: Sequence[Any]) -> Self:
        """Checks little, because JAX fills trees with all kinds of objects."""
        quantized = object.__new__(cls)
        values, quantized.scale, zero_point, quantized.global_scale, permutation = children
        quantized.uneven_block, quantized.fold, values_packing, zero_point_packing = static
        check_integers("zero points", zero_point)
        check_integers("permuted positions", permutation)
        quantized.codes = _join_packing(values, values_packing)
        quantized.stored_zero_point = _join_packing(zero_point, zero_point_packing)
        quantized.permutation = permutation
        return quantized

    def __repr__(self) -> str:
        def described(leaf: Any) -> str:
            stored = leaf.data if isinstance(leaf, Nibbles) else leaf
            is_array = isinstance(stored, jax.Array) and (
                stored is leaf or stored.dtype == np.uint8
            )
            return f"{leaf.dtype}{list(leaf.shape)}" if is_array else repr(stored)

        children = {"values": self.codes, **self._other_children()}
        parts = [f"{name}={described(leaf)}" for name, leaf in children.items()]
        if any(self.uneven_block):
            parts.append(f"uneven_block={self.uneven_block}")
        if self.fold and all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(self)):
            parts.append(f"shape={self.shape}")
        return f"Quantized({', '.join(parts)})"


_CUT_BLOCKS = (
    "Slice or shard a Quantized only between its blocks of scales. For any other split, multiply "
    "it outside shard_map."
)


# The true derivative, through the scale alone, would silently train almost nothing.
_before_rounding = without_derivative(
    "quantize has no useful derivative, because rounding is flat. Pass it "
    "`jax.lax.stop_gradient(w)`. To train through it, multiply by "
    "`w + jax.lax.stop_gradient(q.todense() - w)`, where `q` is that result."
)


def _split_packing(child: Any) -> tuple[Any, Packing]:
    if isinstance(child, Nibbles):
        return child.data, (child.packed_type, child.axis, child.padding)
    return child, None


def _join_packing(leaf: Any, packing: Packing) -> Any:
    return leaf if packing is None else Nibbles(leaf, *packing)


def _full_rank(shape: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    """A scalar that was stacked has only the batch axes."""
    return (*shape, *[1] * (ndim - len(shape)))


def _implied_length(size: int, count: int) -> int:
    return size // count if count else 1


def _covers(counts: tuple[int, ...], block: Sequence[int], shape: tuple[int, ...]) -> bool:
    """Whether so many blocks cover `shape`, and none is left over."""
    return all(
        size == count * length or (count - 1) * length < size < count * length
        for count, length, size in zip(counts, block, shape, strict=True)
    )


def _uneven_block(
    shape: tuple[int, ...], scale_shape: tuple[int, ...], block_shape: Sequence[int] | None
) -> UnevenBlock:
    """Checks the blocks, and returns what the two shapes do not tell about them."""
    counts = _full_rank(scale_shape, len(shape))
    implied = tuple(map(_implied_length, shape, counts))
    block = implied if block_shape is None else tuple(map(operator.index, block_shape))
    ranks_fit = len(scale_shape) in (0, len(shape)) and len(block) == len(shape)
    if not (ranks_fit and _covers(counts, block, shape)):
        in_blocks = "" if block_shape is None else f" in blocks of {block}"
        raise ValueError(
            f"A scale of shape {scale_shape} does not fit values of shape {shape}{in_blocks}. Give "
            "a scalar, or the same rank with one scale for each block, such as [1, N] for a [K, N] "
            "weight. If a last block is short, pass a block_shape of that rank too."
        )
    uneven = [
        None if length * count == size or count == 1 else length
        for length, count, size in zip(block, counts, shape, strict=True)
    ]
    if any(uneven[:-2]):
        raise ValueError(
            f"Blocks of {block} do not divide the batch axes of shape {shape}. Repeat the scales "
            "along those axes."
        )
    rows, columns = [None, None, *uneven][-2:]
    return rows, columns


def _as_scale(value: Any, name: str) -> Any:
    scale = _as_matrix(value)
    if isinstance(scale, StructuredMatrix) or not _is_real(scale.dtype):
        raise TypeError(f"{name} must be an array of real numbers, but it is {scale!r}.")
    return scale if jnp.issubdtype(scale.dtype, jnp.floating) else scale.astype(jnp.float32)


def _with_zero_point(scale: Any, given: Any, dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The two in one shape, with the zero point in the values' type."""
    zero_point = _as_matrix(given)
    if not (jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(zero_point.dtype, jnp.integer)):
        raise TypeError(
            f"A zero point and its values are integers, but these are {zero_point.dtype} and "
            f"{dtype}. Convert them, or leave the zero point out."
        )
    if zero_point.shape != scale.shape:
        pairs = zip(scale.shape, zero_point.shape, strict=False)
        same_rank = 0 in (scale.ndim, zero_point.ndim) or scale.ndim == zero_point.ndim
        if not same_rank or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
            raise ValueError(
                f"A zero point of shape {zero_point.shape} does not fit a scale of shape "
                f"{scale.shape}. Give a scalar, or one for each scale."
            )
    if zero_point.dtype != dtype:
        info = ml_dtypes.iinfo(dtype)
        if not is_concrete(given):
            exact = zero_point.astype(jnp.float32)
            scale = jnp.where((info.min <= exact) & (exact <= info.max), scale, jnp.nan)
        elif not np.array_equal(host := np.asarray(jax.device_get(given)), host.astype(dtype)):
            raise ValueError(
                f"The zero points run from {host.min()} to {host.max()}, but {dtype} holds "
                f"{info.min} to {info.max}. Give the values a type that holds both."
            )
        zero_point = zero_point.astype(dtype)
    if zero_point.shape != scale.shape:
        shape = jnp.broadcast_shapes(scale.shape, zero_point.shape)
        scale, zero_point = jnp.broadcast_to(scale, shape), jnp.broadcast_to(zero_point, shape)
    return scale, zero_point


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) == len(to) and all(a in (1, b) for a, b in zip(shape, to, strict=True))


def _as_permutation(value: Any, values: Any) -> Any:
    permutation = _as_matrix(value)
    shape = permutation.shape
    axis = -2 if shape[-1:] == (1,) else -1
    fits = (
        _broadcasts(shape, values.shape)
        and len(shape) >= 2
        and shape[axis] == values.shape[axis] == prod(shape[-2:])
        and (not isinstance(values, BlockedMatrix) or axis == values.axis)
    )
    if not fits or not jnp.issubdtype(permutation.dtype, jnp.integer):
        raise ValueError(
            f"A permutation of {permutation.dtype}{list(shape)} does not fit values of shape "
            f"{values.shape}. Give integers of the same rank along the contracted axis alone, such "
            "as [K, 1] for a [K, N] weight."
        )
    if is_concrete(value):
        ordered = np.sort(np.moveaxis(np.asarray(jax.device_get(value)), axis, -1))
        if np.any(ordered != np.arange(shape[axis])):
            raise ValueError(
                f"The permutation must hold each of 0 to {shape[axis] - 1} once. From the group of "
                "each position, make it with `argsort(groups, stable=True)`."
            )
    if shape[-2:] == (1, 1):
        # It moves nothing, and its shape would not tell the axis.
        return None
    return permutation if permutation.dtype == jnp.int32 else permutation.astype(jnp.int32)


def _as_global_scale(value: Any, matrix: Quantized) -> Any:
    scale = _as_scale(value, "global_scale")
    if scale.shape:
        values = matrix.codes
        axis = values.axis if isinstance(values, BlockedMatrix) else matrix.permuted_axis
        may_be_contracted = scale.shape[-2:] if axis is None else scale.shape[axis:][:1]
        if not _broadcasts(scale.shape, matrix.shape) or 1 not in may_be_contracted:
            raise ValueError(
                f"A global scale of shape {scale.shape} does not fit values of shape "
                f"{matrix.shape}. Give a scalar, or the same rank with size 1 along the contracted "
                "axis."
            )
    return scale if scale.dtype == jnp.float32 else scale.astype(jnp.float32)


def _in_logical_order(stored: jax.Array, permutation: jax.Array, axis: int) -> jax.Array:
    if permutation.shape[axis] != stored.shape[axis]:
        raise ValueError(
            f"A permutation of shape {permutation.shape} does not fit values of shape "
            f"{stored.shape}. It needs the whole contracted axis, so split only the other axes, or "
            "multiply the matrix outside shard_map."
        )

    def gather(stored: jax.Array, permutation: jax.Array) -> jax.Array:
        dense = jnp.take_along_axis(stored, jnp.argsort(permutation, axis), axis)
        # The constructor cannot check a traced permutation.
        is_valid = jnp.sort(permutation, axis) == lax.broadcasted_iota(
            permutation.dtype, permutation.shape, permutation.ndim + axis
        )
        return jnp.where(is_valid.all(axis, keepdims=True), dense, jnp.nan)

    sharding = jax.typeof(stored).sharding
    if not sharding.mesh.explicit_axes:
        return gather(stored, permutation)
    # Explicit axes have no rule for a gather along a sharded axis.
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(gather, out_sharding=sharding)(stored, permutation)


def widened(operand: Operand, dtype: DTypeLike) -> jax.Array:
    """The dense matrix as `dtype`. XLA is slow to move narrow floats, so it converts them first."""
    if isinstance(operand, SparseMatrix) and bits_of(operand.dtype) != 6:
        operand = operand.with_values(operand.values.astype(dtype))
    return todense(operand).astype(dtype)


def as_operand(value: Any, axis: int = -2) -> Any:
    """An array, a checked matrix, or a shape and type. 6-bit values are packed along `axis`."""
    return value.checked() if isinstance(value, StructuredMatrix) else _as_matrix(value, axis)


def _as_matrix(value: Any, axis: int = -2) -> Any:
    if isinstance(value, StructuredMatrix | jax.ShapeDtypeStruct):
        return value
    if hasattr(value, "dtype") and bits_of(value.dtype) == 6:
        carried = jnp.asarray(value.astype(jnp.bfloat16))
        return pack(carried, value.dtype, axis) if value.ndim >= 2 else carried
    return as_array(value)


def quantize(
    x: ArrayLike | SparseMatrix,
    dtype: DTypeLike,
    axis: Axes | None = -2,
    *,
    group_size: int | None = None,
    scale_dtype: DTypeLike = jnp.float32,
    symmetric: bool = True,
) -> Quantized:
    """Scales `x` into the range of `dtype`, and rounds it.

    `axis` is the one that a product contracts, or a tuple of those. There is one scale for each
    output channel, or for each `group_size` elements along `axis`, where the last group may be
    short; `axis=None` gives one for each matrix. `symmetric=False` adds a zero point to each scale,
    and takes integer types.

    MX formats have `group_size=32` and the power-of-two `scale_dtype=jnp.float8_e8m0fnu`. NVFP4 has
    `group_size=16` and `scale_dtype=jnp.float8_e4m3fn`, which adds a global scale for each matrix.

    An infinity or a NaN makes its scale NaN.
    """
    if isinstance(x, Quantized):
        raise TypeError("The matrix is quantized already. To change that, pass its `.todense()`.")
    operand = _as_matrix(x)
    if isinstance(dtype, str) and dtype in _NICKNAMES:
        raise ValueError(f"There are several {dtype} types. Name one, such as {_NICKNAMES[dtype]}.")
    dtype, scale_dtype = np.dtype(dtype), np.dtype(scale_dtype)
    if dtype in (jnp.bfloat16, jnp.float16):
        # Values that fill the range of bf16 would overflow their sums.
        raise ValueError(f"{dtype} needs no scales. Use `.astype(jnp.{dtype})`.")
    if not _is_real(operand.dtype):
        raise ValueError(f"Cannot quantize {operand.dtype}. Take the real and imaginary parts.")
    if symmetric and (bits_of(dtype) > 16 or not _is_signed(dtype)):
        raise ValueError(
            f"Cannot quantize {operand.dtype} to {dtype} symmetrically. Use a signed type such as "
            "int8, int4, float8_e4m3fn, float6_e2m3fn or float4_e2m1fn, or pass symmetric=False "
            "with an unsigned one."
        )
    if not symmetric and (bits_of(dtype) > 16 or not jnp.issubdtype(dtype, jnp.integer)):
        raise ValueError(
            f"symmetric=False cannot quantize to {dtype}. Use a narrow integer type, such as uint4 "
            "or int8."
        )
    if scale_dtype.name not in ("float32", "bfloat16", "float8_e8m0fnu", "float8_e4m3fn"):
        raise ValueError(
            f"scale_dtype={scale_dtype} cannot hold every scale. Use float32, bfloat16, "
            "float8_e8m0fnu or float8_e4m3fn."
        )
    if (
        isinstance(operand, SparseMatrix)
        and axis is not None
        and folding(operand.shape, axis) != folding(operand.shape, operand.sparse_axes)
    ):
        raise ValueError(
            f"The matrix is sparse along axis {operand.sparse_axes}, so that is the contracted "
            f"one. Pass axis={operand.sparse_axes}."
        )
    if group_size is not None and (axis is None or operator.index(group_size) < 1):
        raise ValueError(
            f"group_size={group_size} with axis={axis}: a group is one element or more along an "
            "axis. Name both, or leave group_size out."
        )
    if isinstance(operand, SparseMatrix) and (group_size or 0) % 4:
        raise ValueError(
            f"group_size={group_size} would cut 2:4 groups apart. Use a multiple of 4."
        )
    if bits_of(dtype) == 6 and operand.ndim < 2:
        raise ValueError(
            f"{dtype} is packed as a matrix, but the shape is {operand.shape}. Add an axis."
        )
    options = (group_size, scale_dtype, symmetric)
    if isinstance(operand, SparseMatrix):
        stored_axis = None if axis is None else operand.axis
        return _quantize(operand.unfolded, dtype, stored_axis, *options).folded(operand.fold)
    if axis is None:
        return _quantize(operand, dtype, None, *options)
    folded = folding(operand.shape, axis)
    matrices = folded.matrices(todense(operand)) if folded.fold else operand
    return _quantize(matrices, dtype, folded.axis, *options).folded(folded.fold)


@partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _quantize(
    x: Operand,
    dtype: np.dtype[Any],
    axis: int | None,
    group_size: int | None,
    scale_dtype: np.dtype[Any],
    symmetric: bool,
) -> Quantized:
    if not isinstance(x, SparseMatrix):
        dense = _quantize_dense(todense(x), dtype, axis, group_size, scale_dtype, symmetric)
        if bits_of(dtype) == 6:
            return dense.replace(values=pack(dense.values, dtype, axis or -2))
        return dense
    # The kept values are a dense matrix with half the k, and with the same extremes.
    kept_axis = None if axis is None else -2
    kept_group = None if group_size is None else group_size // 2
    kept = _quantize_dense(x.stored_values(), dtype, kept_axis, kept_group, scale_dtype, symmetric)
    sparse = kept.replace(
        values=assemble(kept.values, x.kept_positions(), dtype, -2),
        uneven_block=(group_size if any(kept.uneven_block) else None, None),
    )
    return sparse if x.axis == -2 else sparse.mT.repacked()


def _quantize_dense(
    dense: jax.Array,
    dtype: np.dtype[Any],
    axis: int | None,
    group_size: int | None,
    scale_dtype: np.dtype[Any],
    symmetric: bool,
) -> Quantized:
    """6-bit values are left unpacked."""
    dense = _before_rounding(dense.astype(jnp.float32))
    matrix_axes = tuple(range(-min(dense.ndim, 2), 0))
    block_shape = [1] * dense.ndim
    for each in matrix_axes if axis is None else (axis,):
        block_shape[each] = group_size or dense.shape[each]

    def block_max(array: jax.Array) -> jax.Array:
        """At least zero, so that zero is always in range."""
        if axis is None or group_size is None:
            return array.max(matrix_axes if axis is None else axis, keepdims=True, initial=0)
        return _grouped(array, axis, group_size).max(axis, initial=0)

    if symmetric:
        step = _step(block_max(jnp.abs(dense)), _largest_value(dtype))
    else:
        above, below = block_max(dense), block_max(-dense)
        steps = 2 ** bits_of(dtype) - 1
        # Halved first, because the width of the range could overflow.
        step = _step(above / 2 + below / 2, steps / 2)

    global_scale = None
    if scale_dtype == jnp.float8_e4m3fn:
        global_scale = _global_scale_for(step, matrix_axes)
        step, dense = step / global_scale, dense / global_scale
    blocks = Quantized(
        dense, _rounded_up(step, scale_dtype), block_shape=block_shape, global_scale=global_scale
    )
    scale = blocks.scale.astype(jnp.float32)
    scaled = dense / blocks.repeated(scale, matrix_axes)
    if symmetric:
        return blocks.replace(values=round_to(scaled, dtype))
    below = below if global_scale is None else below / global_scale
    zero_point = convert(jnp.round(below / scale) + ml_dtypes.iinfo(dtype).min, dtype)
    shifted = jnp.round(scaled) + blocks.repeated(zero_point.astype(jnp.float32), matrix_axes)
    return blocks.replace(values=convert(shifted, dtype), zero_point=zero_point)


def _grouped(array: jax.Array, axis: int, group_size: int) -> jax.Array:
    """Splits `axis` into groups and their elements. Zeros fill a short last group."""
    size, sharding = array.shape[axis], jax.typeof(array).sharding
    if isinstance(size, int) and 0 < size < group_size:
        group_size = size
    shard_size = sharding.shard_shape(array.shape)[axis] if any(sharding.spec) else size
    if shard_size != size and shard_size % group_size:
        # Explicit axes have no rule for a reshape that cuts across shards.
        spec = list(sharding.spec)
        spec[axis] = None
        array = jax.reshard(array, sharding.update(spec=jax.P(*spec)))
    if padding := -size % group_size:
        widths = [(0, 0)] * array.ndim
        widths[axis] = (0, padding)
        array = jnp.pad(array, widths)
    return reshape_axes(array, axis, axis + 1, (size + padding) // group_size, group_size)


def _global_scale_for(step: jax.Array, matrix_axes: tuple[int, ...]) -> jax.Array:
    """Takes each matrix's largest finite step to the largest e4m3 number."""
    largest = jnp.where(jnp.isfinite(step), step, 0).max(matrix_axes, keepdims=True, initial=0)
    # Its product with the smallest e4m3 number stays normal.
    floor = float(_FLOAT32.smallest_normal) / float(_E4M3.smallest_subnormal)
    return jnp.where(largest == 0, 1, jnp.maximum(largest / float(_E4M3.max), floor))


def _step(width: jax.Array, steps: float) -> jax.Array:
    # Some backends flush subnormals, which would make a tiny step look like that of all zeros.
    return jnp.where(width == 0, 0, jnp.maximum(width / steps, _FLOAT32.smallest_normal))


def _rounded_up(step: jax.Array, scale_dtype: np.dtype[Any]) -> jax.Array:
    """`step` as a scale. It is rounded up, so that the largest value does not saturate."""
    scale = jnp.where(step == 0, 1, step)
    if scale_dtype == jnp.float8_e4m3fn:
        # Its subnormals are evenly spaced, and have fewer bits than the mask below keeps.
        spacing = float(_E4M3.smallest_subnormal)
        scale = jnp.minimum(jnp.ceil(scale / spacing) * spacing, float(_E4M3.max))
    if scale_dtype != jnp.float32:
        dropped = (1 << _FLOAT32.nmant - ml_dtypes.finfo(scale_dtype).nmant) - 1
        bits = (lax.bitcast_convert_type(scale, jnp.int32) + dropped) & ~dropped
        scale = lax.bitcast_convert_type(bits, jnp.float32)
    # XLA may divide by way of the reciprocal, so a scale is usable only if that is normal.
    is_usable = step <= 1 / _FLOAT32.smallest_normal
    return jnp.where(is_usable, scale, jnp.nan).astype(scale_dtype)


def round_to(scaled: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """The nearest values in the symmetric range of `dtype`. bf16 carries 6-bit ones."""
    scaled = jnp.clip(scaled, -_largest_value(dtype), _largest_value(dtype))
    return fp6.nearest(scaled, dtype) if bits_of(dtype) == 6 else convert(scaled, dtype)


def _largest_value(dtype: np.dtype[Any]) -> float:
    integer = jnp.issubdtype(dtype, jnp.integer)
    return float((ml_dtypes.iinfo(dtype) if integer else ml_dtypes.finfo(dtype)).max)


def _is_signed(dtype: np.dtype[Any]) -> bool:
    is_float = "float" in dtype.name and float(ml_dtypes.finfo(dtype).min) < 0
    return is_float or jnp.issubdtype(dtype, jnp.signedinteger)


def _is_real(dtype: np.dtype[Any]) -> bool:
    return not jnp.issubdtype(dtype, jnp.complexfloating)


def _repeat(array: jax.Array, axis: int, times: int, size: int) -> jax.Array:
    """As a broadcast and a reshape, which keep the axis sharded where `jnp.repeat` would refuse."""
    axis %= array.ndim
    before, count, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    kept = [each for each in range(array.ndim + 1) if each != axis + 1]
    copies = lax.broadcast_in_dim(array, (*before, count, times, *after), kept)
    repeated = copies.reshape(*before, count * times, *after)
    return repeated if count * times == size else lax.slice_in_dim(repeated, 0, size, axis=axis)
