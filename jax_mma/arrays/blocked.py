"""The one layout of sparse and 6-bit matrices: values [..., block along K, row, value].

Every kernel reads it as it is. The leaves of a [K, N] matrix lead with K and then N, so that a
PartitionSpec over the logical axes applies to each of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_mma.arrays import fp6, nibbles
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
from jax_mma.arrays.nibbles import Nibbles, as_shown
from jax_mma.arrays.view import Fold, NeedsExpanding, Shape
from jax_mma.plan.problem import block_values

_FOUR_BIT_BLOCK = block_values(4)

# The axis, the padding, the packed type and the fold.
Static = tuple[int, int, str | None, Fold | None]


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockedMatrix(StructuredMatrix):
    # This is the leaf `values`, as it is stored.
    blocks: jax.Array
    # The blocked axis is -2 or -1.
    axis: int
    # So many logical elements only fill the last block.
    padding: int
    # If `blocks` holds the bytes of a 4-bit or 6-bit type, this names the type.
    packed_type: str | None = None
    fold: Fold | None = None

    k_per_value: ClassVar[int] = 1
    # The field that holds each leaf, by the leaf's name. Stored pytrees depend on the names.
    leaf_fields: ClassVar[dict[str, str]] = {"values": "blocks"}

    def __post_init__(self) -> None:
        if self.packed_type:
            check_integers("packed values", self.blocks)

    def tree_flatten(self) -> tuple[list[Any], Static]:
        leaves = [getattr(self, field) for field in self.leaf_fields.values()]
        return leaves, (self.axis, self.padding, self.packed_type, self.fold)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Static]:
        leaves, static = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, self.leaf_fields)
        return list(zip(keys, leaves, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Static, leaves: Sequence[Any]) -> Self:
        axis, padding, packed_type, fold = static
        arrays = dict(zip(cls.leaf_fields.values(), leaves, strict=True))
        return cls(**arrays, axis=axis, padding=padding, packed_type=packed_type, fold=fold)

    @property
    def values(self) -> Any:
        """The blocks as an array of the values' type. 6-bit ones stay bytes."""
        if self.packed_type and bits_of(self.dtype) == 4:
            return as_shown(Nibbles(self.blocks, self.packed_type, axis=-1, padding=0))
        return self.blocks

    @property
    def stored_shape(self) -> Shape:
        *batch, blocks, rows, _ = self.blocks.shape
        k = blocks * self.block_length * self.k_per_value - self.padding
        return (*batch, k, rows) if self.axis == -2 else (*batch, rows, k)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.packed_type or self.blocks.dtype)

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
        return self.block_length == block_values(bits_of(self.dtype))

    @property
    def padding_matters(self) -> bool:
        """Kernels multiply the padding by zeros, which hides any number but NaN and infinity."""
        is_inexact = jnp.issubdtype(self.dtype, jnp.inexact)
        return self.padding > 0 and is_inexact and bits_of(self.dtype) >= 8

    def with_zero_padding(self) -> Self:
        """Clears whatever a function of all the values has written into the padding."""
        values = self.values
        blocks, _, length = values.shape[-3:]
        position = jnp.arange(blocks * length).reshape(blocks, 1, length)
        if length == _FOUR_BIT_BLOCK:
            position = _in_four_bit_order(position)
        is_value = position < self.stored_shape[self.axis] // self.k_per_value
        is_value = jnp.expand_dims(is_value, range(self.blocks.ndim - 3))
        cleared = jnp.where(is_value, values, jnp.zeros((), self.dtype))
        return replace(self, **stored_blocks(cleared, self.dtype))

    def leaf_axes(self) -> list[LeafAxes]:
        ndim = self.blocks.ndim - 1
        return [(*range(ndim - 2), ndim + self.axis, ndim + other_axis(self.axis), None)]

    @property
    def block_length(self) -> int:
        """How many values a block has."""
        length = self.blocks.shape[-1]
        return length * 8 // bits_of(self.dtype) if self.packed_type else length

    @jax.jit
    def stored_values(self) -> jax.Array:
        """The values in natural order, as [..., stored k, row], without the padding."""
        blocks = fp6.unpack(self.blocks, self.dtype) if bits_of(self.dtype) == 6 else self.values
        if self.block_length == _FOUR_BIT_BLOCK:
            blocks = _permute(blocks, (4, 2, 4), source=-1, destination=-3)
        stored = reshape_axes(blocks.mT, -3, -1, blocks.shape[-3] * blocks.shape[-1])
        return stored[..., : self.stored_shape[self.axis] // self.k_per_value, :]


def blocked_fields(stored: jax.Array, dtype: DTypeLike, k_per_value: int) -> dict[str, Any]:
    """The fields, other than `axis`, for values given as [..., stored k, row]."""
    dtype = np.dtype(dtype)
    length = block_values(bits_of(dtype))
    padding = -stored.shape[-2] % length
    stored = pad_k(stored, padding)
    blocks = reshape_axes(stored, -2, -1, stored.shape[-2] // length, length).mT
    if length == _FOUR_BIT_BLOCK:
        blocks = _in_four_bit_order(blocks)
    return stored_blocks(blocks, dtype) | {"padding": padding * k_per_value}


def stored_blocks(blocks: jax.Array, dtype: np.dtype[Any]) -> dict[str, Any]:
    """The fields that hold these blocks as `dtype`."""
    if bits_of(dtype) == 6:
        return {"blocks": fp6.pack(blocks, dtype), "packed_type": dtype.name}
    if bits_of(dtype) == 4:
        return {"blocks": nibbles.pack(blocks.astype(dtype)), "packed_type": dtype.name}
    return {"blocks": blocks.astype(dtype), "packed_type": None}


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
@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, kw_only=True)
class PackedMatrix(BlockedMatrix):
    """A dense matrix of 6-bit floats. `todense` gives their values exactly, as bf16."""

    @jax.jit
    def expanded(self) -> jax.Array:
        values = self.stored_values()
        return values if self.axis == -2 else values.mT


def pack(dense: jax.Array, dtype: DTypeLike, axis: int) -> PackedMatrix:
    return PackedMatrix(axis=axis, **blocked_fields(dense if axis == -2 else dense.mT, dtype, 1))
