"""The one layout of sparse and 6-bit matrices: values [..., block along K, row, value].

Every kernel reads it as it is. The leaves of a [K, N] matrix lead with K and then N, so that a
PartitionSpec over the logical axes applies to each of them.
"""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

from jax_mma.arrays import fp6
from jax_mma.arrays.base import (
    LeafAxes,
    Pick,
    StructuredMatrix,
    bits_of,
    check_integers,
    exportable,
    other_axis,
    reshape_axes,
)
from jax_mma.arrays.view import Fold, NeedsExpanding, Shape
from jax_mma.plan.problem import block_values

_STATIC = {"static": True}
_FOUR_BIT_BLOCK = block_values(4)


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockedMatrix(StructuredMatrix):
    values: jax.Array
    # The blocked axis is -2 or -1.
    axis: int = field(metadata=_STATIC)
    # So many logical elements only fill the last block.
    padding: int = field(metadata=_STATIC)
    # If `values` holds the bytes of a 6-bit type, this names the type.
    packed_type: str | None = field(default=None, metadata=_STATIC)
    fold: Fold | None = field(default=None, metadata=_STATIC)

    k_per_value: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.packed_type:
            check_integers("packed values", self.values)

    @property
    def stored_shape(self) -> Shape:
        *batch, blocks, rows, _ = self.values.shape
        k = blocks * self._block_values * self.k_per_value - self.padding
        return (*batch, k, rows) if self.axis == -2 else (*batch, rows, k)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(
            getattr(ml_dtypes, self.packed_type) if self.packed_type else self.values.dtype
        )

    def folded(self, fold: Fold | None) -> Self:
        return replace(self, fold=fold)

    def transposed(self) -> Self:
        return replace(self, axis=other_axis(self.axis))

    def along(self, axis: int, pick: Pick) -> Self:
        self.check_cut(axis)
        leaves, structure = jax.tree.flatten(self)
        each_leaf = zip(leaves, self.leaf_axes(), strict=True)
        return jax.tree.unflatten(
            structure, [pick(leaf, own.index(axis)) for leaf, own in each_leaf]
        )

    def check_cut(self, axis: int) -> None:
        if axis == len(self.stored_shape) + self.axis:
            raise NeedsExpanding("it is compressed along that axis")

    @property
    def has_native_blocks(self) -> bool:
        """False after a cast of the leaves themselves to a type with another block size."""
        return self._block_values == block_values(bits_of(self.dtype))

    @property
    def padding_matters(self) -> bool:
        """Kernels multiply the padding by zeros, which hides any number but NaN and infinity."""
        is_inexact = jnp.issubdtype(self.values.dtype, jnp.inexact)
        return self.padding > 0 and is_inexact and bits_of(self.dtype) >= 8

    def with_zero_padding(self) -> Self:
        """Clears whatever a function of all the values has written into the padding."""
        blocks, _, length = self.values.shape[-3:]
        position = jnp.arange(blocks * length).reshape(blocks, 1, length)
        if length == _FOUR_BIT_BLOCK:
            position = _in_four_bit_order(position)
        is_value = position < self.stored_shape[self.axis] // self.k_per_value
        is_value = jnp.expand_dims(is_value, range(self.values.ndim - 3))
        return replace(self, values=jnp.where(is_value, self.values, jnp.zeros((), self.dtype)))

    def leaf_axes(self) -> list[LeafAxes]:
        ndim = self.values.ndim - 1
        return [(*range(ndim - 2), ndim + self.axis, ndim + other_axis(self.axis), None)]

    @property
    def _block_values(self) -> int:
        length = self.values.shape[-1]
        return length * 8 // 6 if self.packed_type else length

    @jax.jit
    def stored_values(self) -> jax.Array:
        """The values in natural order, as [..., stored k, row], without the padding."""
        blocks = fp6.unpack(self.values, self.dtype) if self.packed_type else self.values
        if self._block_values == _FOUR_BIT_BLOCK:
            blocks = _permute(blocks, (4, 2, 4), source=-1, destination=-3)
        stored = reshape_axes(blocks.mT, -3, -1, blocks.shape[-3] * blocks.shape[-1])
        return stored[..., : self.stored_shape[self.axis] // self.k_per_value, :]


def blocked_fields(stored: jax.Array, dtype: DTypeLike, k_per_value: int) -> dict[str, Any]:
    """The fields, other than `axis`, for values given as [..., stored k, row]."""
    dtype = np.dtype(dtype)
    packed = bits_of(dtype) == 6
    length = block_values(bits_of(dtype))
    padding = -stored.shape[-2] % length
    stored = pad_k(stored, padding)
    blocks = reshape_axes(stored, -2, -1, stored.shape[-2] // length, length).mT
    if length == _FOUR_BIT_BLOCK:
        blocks = _in_four_bit_order(blocks)
    return {
        "values": fp6.pack(blocks, dtype) if packed else blocks.astype(dtype),
        "padding": padding * k_per_value,
        "packed_type": dtype.name if packed else None,
    }


def pad_k(array: jax.Array, padding: int) -> jax.Array:
    """Appends zeros along the last axis but one."""
    if not padding:
        return array
    if any(jax.typeof(array).sharding.spec[-2:-1]):
        raise ValueError(
            f"Whole blocks need {padding} more stored elements along an axis that is sharded, so "
            "its shards could not hold them. Shard the other axis instead."
        )
    return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, padding), (0, 0)])


def _in_four_bit_order(blocks: jax.Array) -> jax.Array:
    """Value 8i + 2t + j becomes nibble 4j + i of word t.

    Lane t of a quad then widens its pairs from that one word, with a shift and a mask for each.
    """
    return _permute(blocks, (4, 4, 2), source=-3, destination=-1)


def _permute(
    blocks: jax.Array, digits: tuple[int, ...], source: int, destination: int
) -> jax.Array:
    moved = jnp.moveaxis(reshape_axes(blocks, -1, 0, *digits), source, destination)
    return moved.reshape(blocks.shape)


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class PackedMatrix(BlockedMatrix):
    """A dense matrix of 6-bit floats. `todense` gives their values exactly, as bf16."""

    @jax.jit
    def expanded(self) -> jax.Array:
        values = self.stored_values()
        return values if self.axis == -2 else values.mT


def pack(dense: jax.Array, dtype: DTypeLike, axis: int) -> PackedMatrix:
    return PackedMatrix(axis=axis, **blocked_fields(dense if axis == -2 else dense.mT, dtype, 1))
