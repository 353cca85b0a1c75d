"""4-bit arrays as uint8, two values to a byte, with the first one in the low nibble.

XLA's own 4-bit arrays have the same bytes. But it copies them in every iteration of a scan, their
layouts do not survive ahead-of-time compilation with shardings, and Orbax cannot store them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mma.arrays.base import (
    LeafAxes,
    Operand,
    Pick,
    StructuredMatrix,
    bits_of,
    check_integers,
    other_axis,
    refusing_narrow_gradient,
    reshape_axes,
)
from jax_mma.arrays.view import Fold, Shape

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Nibbles(StructuredMatrix):
    """The dense 4-bit values or the zero points inside a Quantized, which shows them as arrays."""

    data: Any
    packed_type: str = field(metadata=_STATIC)
    # The logical axis that comes last in `data`: -1, or -2 after a transpose. A scalar has None.
    axis: int | None = field(metadata=_STATIC)
    # This is 1 if that axis has an odd size, so that the last nibble of each run is unused.
    padding: int = field(metadata=_STATIC)

    fold = None

    def __post_init__(self) -> None:
        check_integers("packed values", self.data)

    @classmethod
    def of_bytes(cls, data: Any, dtype: np.dtype[Any], shape: Shape) -> Self:
        """`data` has a run of bytes for each run along the last axis of `shape`."""
        return cls(data, dtype.name, -1, shape[-1] % 2) if shape else cls(data, dtype.name, None, 0)

    @property
    def stored_shape(self) -> Shape:
        if self.axis is None:
            return self.data.shape
        if self.data.ndim < -self.axis:
            raise ValueError(
                "4-bit values are packed in pairs along the axis that was sliced or mapped. Map "
                "another axis, or map over `.values` and `.scale` and build the Quantized inside."
            )
        *others, length = self.data.shape
        shape = (*others, 2 * length - self.padding)
        return shape if self.axis == -1 else (*shape[:-2], shape[-1], shape[-2])

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.packed_type)

    @property
    def is_contiguous(self) -> bool:
        """Whether `data` has the values in row-major order, with no gaps."""
        return self.axis == -1 and not self.padding

    def folded(self, fold: Fold | None) -> Self:
        assert fold is None, "The fold belongs to the Quantized."
        return self

    def transposed(self) -> Self:
        assert self.axis is not None
        return replace(self, axis=other_axis(self.axis))

    @partial(jax.jit, inline=True)
    def expanded(self) -> jax.Array:
        if self.axis is None:
            return _from_low_nibbles(self.data, self.dtype)
        values = unpack(self.data, self.dtype)
        values = values[..., :-1] if self.padding else values
        return values if self.axis == -1 else values.mT

    def leaf_axes(self) -> list[LeafAxes]:
        axes = tuple(range(self.data.ndim))
        return [(*axes[:-2], axes[-1], axes[-2]) if self.axis == -2 else axes]

    def along(self, axis: int, pick: Pick) -> Self:
        if axis - self.ndim == self.axis:
            return as_stored(pick(self.expanded(), axis))
        return replace(self, data=pick(self.data, self.leaf_axes()[0].index(axis)))

    def check_cut(self, axis: int) -> None:
        """Any axis can be cut, if need be by packing the values anew."""

    def cuts_bytes(self, axis: int, shards: int) -> bool:
        """Whether so many equal shards along the axis would end within a byte."""
        return axis - self.ndim == self.axis and self.shape[axis] % (2 * shards) != 0

    def transpose(self, axes: Sequence[int]) -> Operand:
        """As an array's method. It unpacks the values if their pairs would not stay together."""
        if self.axis == -1 and axes[-1] == self.ndim - 1:
            return replace(self, data=self.data.transpose(axes))
        return self.expanded().transpose(axes)

    def reshape(self, *shape: int) -> Operand:
        """As an array's method. It unpacks the values if their pairs would not stay together."""
        inferred = prod(self.shape) // prod(size for size in shape if size != -1)
        shape = tuple(inferred if size == -1 else size for size in shape)
        if self.is_contiguous and shape[-1] % 2 == 0:
            return replace(self, data=self.data.reshape(*shape[:-1], shape[-1] // 2))
        if self.axis and shape[-2:] == self.shape[-2:]:
            return replace(self, data=self.data.reshape(*shape[:-2], *self.data.shape[-2:]))
        return self.expanded().reshape(shape)


def is_nibbles(value: object) -> bool:
    return isinstance(value, Nibbles)


def as_stored(value: Any) -> Any:
    """Nibbles for a 4-bit array or its shape and type. Anything else is returned as it is."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
    if not is_array or bits_of(value.dtype) != 4:
        return value
    if not isinstance(value, jax.ShapeDtypeStruct):
        return Nibbles.of_bytes(pack(value), value.dtype, value.shape)
    shape = (*value.shape[:-1], *((length + 1) // 2 for length in value.shape[-1:]))
    return Nibbles.of_bytes(value.update(shape=shape, dtype=np.uint8), value.dtype, value.shape)


def as_shown(stored: Any) -> Any:
    """Undoes `as_stored`. JAX also fills trees with other things, such as shardings, which pass."""
    if not isinstance(stored, Nibbles):
        return stored
    if getattr(stored.data, "dtype", None) != np.uint8:
        return stored.data
    if isinstance(stored.data, jax.Array | np.ndarray | np.generic):
        return stored.expanded()
    return jax.ShapeDtypeStruct(stored.shape, stored.dtype)


@partial(jax.jit, inline=True)
def pack(values: jax.Array) -> jax.Array:
    """Along the last axis, which is padded if its size is odd."""
    codes = lax.bitcast_convert_type(refusing_narrow_gradient(values), jnp.uint4).astype(jnp.uint8)
    if not codes.ndim:
        return codes
    sharding = jax.typeof(codes).sharding
    if sharding.spec[-1] and sharding.shard_shape(codes.shape)[-1] % 2:
        # Two devices cannot share a byte.
        codes = jax.reshard(codes, sharding.update(spec=jax.P(*sharding.spec[:-1], None)))
    if codes.shape[-1] % 2:
        codes = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, 1)])
    pairs = reshape_axes(codes, -1, 0, codes.shape[-1] // 2, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def unpack(data: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    # On a CPU, JAX 0.10's bitcast from bytes to pairs of values runs at under 100 MB/s.
    places = lax.broadcasted_iota(jnp.uint8, (1,) * data.ndim + (2,), data.ndim)
    shifted = lax.shift_right_logical(lax.expand_dims(data, [-1]), lax.mul(places, np.uint8(4)))
    pairs = _from_low_nibbles(shifted, dtype)
    return reshape_axes(pairs, -2, 0, 2 * data.shape[-1])


def _from_low_nibbles(data: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    return lax.bitcast_convert_type(lax.bitwise_and(data, np.uint8(15)).astype(jnp.uint4), dtype)
