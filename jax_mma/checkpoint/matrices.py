"""Between a file's rows in natural order and arrays in their device layout."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jax_mma.arrays import blocked
from jax_mma.arrays.base import bits_of, reshape_axes
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix, assemble, prune
from jax_mma.checkpoint import packing
from jax_mma.checkpoint.container import StoredTensor
from jax_mma.checkpoint.slabs import Shape, Slab, joined, slabs

DType = np.dtype[Any]
Blocked = TypeVar("Blocked", bound=blocked.BlockedMatrix)

_NIBBLE = np.dtype("uint4")
# Sparing the memory takes three passes over a 4-bit tensor, which only a large one repays.
_MOST_ELEMENTS_HELD_TWICE = 2**25


def rows_of(matrix: blocked.BlockedMatrix) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """The values and, if sparse, the bitmask, both packed, with the blocked axis last."""
    matrix = jax.device_get(matrix)
    bits = matrix.values.view(_exact_carrier(matrix.values.dtype))
    values, nibbles = jax.device_get(_natural_order(replace(matrix, values=bits)))
    values = values.astype(matrix.dtype) if matrix.packed_type else values.view(matrix.dtype)
    return packing.pack(values), None if nibbles is None else packing.pack(nibbles.view(_NIBBLE))


@jax.jit
def _natural_order(matrix: blocked.BlockedMatrix) -> tuple[jax.Array, jax.Array | None]:
    if not isinstance(matrix, SparseMatrix):
        return matrix.stored_values().mT, None
    first, second = matrix.kept_positions()
    return matrix.stored_values().mT, (1 << first | 1 << second).astype(jnp.uint8).mT


def to_device(array: NDArray[Any]) -> Any:
    """As a JAX array, unless that would change its type."""
    return jax.device_put(array, may_alias=True) if _jax_holds(array.dtype) else array


def _jax_holds(dtype: DType) -> bool:
    return bits_of(dtype) != 6 and jax.dtypes.canonicalize_dtype(dtype) == dtype


def read_array(values: StoredTensor, dtype: DType, shape: Shape) -> Any:
    _expect(values, dtype, shape, f"it holds {dtype} of shape {shape}")
    length = prod(shape[-1:])
    if bits_of(dtype) not in (2, 4):
        return to_device(packing.unpack(values.read(), dtype, length).reshape(shape))
    if len(shape) < 2 or prod(shape) <= _MOST_ELEMENTS_HELD_TWICE:
        return _from_bytes(values.read(), dtype, length).reshape(shape).block_until_ready()
    # XLA takes no packed buffer as it is, and rewrites all of one to update a part. So the bytes
    # go in a few large parts, through one buffer, because JAX lets go of a buffer late.
    whole, data = jnp.zeros(shape, dtype), None
    for slab in slabs(shape, limit=prod(shape) * 3 // 5):
        data = values.read(slab, into=data)
        whole = _with_bytes(whole, data, (*slab.corner, 0)).block_until_ready()
    return whole


def read_six_bit_matrix(values: StoredTensor, dtype: DType, shape: Shape) -> blocked.PackedMatrix:
    _expect(values, dtype, shape, f"it holds {dtype} of shape {shape}")
    return _read_blocked(
        shape, dtype, lambda slab: _as_six_bit(_read_values(values, slab, dtype, shape[-1]), dtype)
    )


def read_sparse(
    values: StoredTensor, bitmask: StoredTensor, dtype: DType, shape: Shape
) -> SparseMatrix:
    """From the kept values and one bit for each element. The last axis is the sparse one."""
    *rows, length = shape
    because = f"the matrix has shape {shape} with its sparse axis last"
    if length % 4:
        raise values.error(f"cannot be 2:4: {because}, and {length} is not a multiple of 4.")
    _expect(values, dtype, (*rows, length // 2), because)
    _expect(bitmask, _NIBBLE, (*rows, length // 4), because)

    def read(slab: Slab) -> SparseMatrix:
        kept = _read_values(values, slab, dtype, length // 2)
        return _as_sparse(kept, _read_groups(bitmask, slab, length), _exact_carrier(dtype))

    return _read_blocked(shape, dtype, read)


def read_masked(weight: StoredTensor, mask: StoredTensor) -> SparseMatrix | jax.Array:
    """`weight` where the boolean `mask` is set: sparse if that is 2:4 along a matrix's rows."""
    dtype, shape = weight.dtype, weight.shape
    if len(shape) != 2 or shape[-1] % 4 or not all(_is_2_4(mask.read(s)) for s in slabs(shape)):
        dense = weight.read()
        data = np.expand_dims(dense, -1).view(packing.BYTE)
        data *= np.expand_dims(mask.read(), -1)
        return to_device(dense)

    def read(slab: Slab) -> SparseMatrix:
        return _as_masked_sparse(_read_values(weight, slab, dtype, shape[-1]), mask.read(slab))

    return _read_blocked(shape, dtype, read)


def quantized(values: Any, scale: Any, stored_scale: StoredTensor) -> Quantized:
    if not (isinstance(values, jax.Array | blocked.BlockedMatrix) and isinstance(scale, jax.Array)):
        raise stored_scale.error(
            f"is {scale.dtype} and scales {values.dtype}, but JAX would round one of them. Turn on "
            "jax_enable_x64."
        )
    # A scalar scale that was stacked has only the batch axes, and the constructor refuses that.
    full_rank = (*scale.shape, *[1] * (values.ndim - scale.ndim))
    try:
        checked = Quantized(values, scale.reshape(full_rank))
    except ValueError as error:
        raise stored_scale.error(
            f"has shape {scale.shape}, which does not divide the matrix's shape {values.shape}. "
            "The file is damaged."
        ) from error
    return checked.replace(scale=scale)


def _expect(tensor: StoredTensor, dtype: DType, shape: Shape, because: str) -> None:
    tensor.expect(*packing.packed_layout(dtype, shape), because)


def _is_2_4(mask: NDArray[np.bool_]) -> bool:
    return bool(np.all(sum(mask[..., place::4].view(np.uint8) for place in range(4)) <= 2))


def _read_blocked(shape: Shape, dtype: DType, read: Callable[[Slab], Blocked]) -> Blocked:
    """`read` gives rows of the matrix, whose values have the `_exact_carrier` of `dtype`."""
    is_below_a_byte = bits_of(dtype) in (2, 4)

    def part_for(slab: Slab) -> Blocked:
        part = jax.device_get(read(slab))
        return replace(part, values=packing.pack(part.values)) if is_below_a_byte else part

    whole = joined(shape, part_for)
    values: Any = whole.values
    if is_below_a_byte:
        values = _from_bytes(values, dtype, values.shape[-1] * 8 // bits_of(dtype))
    elif not whole.packed_type:
        values = values.view(dtype)
    # Waiting frees the bytes before the next tensor is read.
    return jax.block_until_ready(jax.device_put(replace(whole, values=values), may_alias=True))


def _read_values(tensor: StoredTensor, slab: Slab, dtype: DType, count: int) -> NDArray[Any]:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise tensor.error(f"is {dtype}, which JAX would round. Turn on jax_enable_x64.")
    values = packing.unpack(tensor.read(slab), dtype, count)
    if bits_of(dtype) == 6:
        return values.astype(jnp.bfloat16)
    return values.view(packing.BYTE if bits_of(dtype) < 8 else _exact_carrier(dtype))


def _read_groups(bitmask: StoredTensor, slab: Slab, length: int) -> NDArray[np.uint8]:
    """The four bits of each group."""
    data = bitmask.read(slab)
    nibbles = packing.unpack(data, _NIBBLE, 2 * data.shape[-1]).view(np.uint8)
    legal_counts = np.where(np.arange(nibbles.shape[-1]) < length // 4, 2, 0).astype(np.uint8)
    illegal = np.bitwise_count(nibbles) != legal_counts
    if illegal.any():
        *row, group = place = np.unravel_index(illegal.argmax(), illegal.shape)
        row = np.add(row, slab.corner).tolist()
        raise bitmask.error(
            f"is an illegal 2:4 bitmask: row {row} keeps {np.bitwise_count(nibbles[place])} of "
            f"columns {4 * group}:{4 * group + 4}, not {legal_counts[group]}. The file is damaged."
        )
    return nibbles[..., : length // 4]


def _exact_carrier(dtype: DType) -> DType:
    """XLA may move narrow floats by way of f32, which changes NaNs, so it gets their bits."""
    return np.dtype(f"uint{bits_of(dtype)}") if bits_of(dtype) in (2, 4, 8, 16) else dtype


@partial(jax.jit, static_argnums=(1, 2))
def _from_bytes(data: jax.Array, dtype: DType, length: int) -> jax.Array:
    bits = bits_of(dtype)
    fields = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    rows = reshape_axes(fields, -2, 0, data.shape[-1] * 8 // bits)[..., :length]
    return lax.bitcast_convert_type(rows.astype(_exact_carrier(dtype)), dtype)


@partial(jax.jit, donate_argnums=0)
def _with_bytes(whole: jax.Array, data: jax.Array, corner: Shape) -> jax.Array:
    return lax.dynamic_update_slice(whole, _from_bytes(data, whole.dtype, whole.shape[-1]), corner)


@partial(jax.jit, static_argnums=1)
def _as_six_bit(values: jax.Array, dtype: DType) -> blocked.PackedMatrix:
    return blocked.pack(values, dtype, -1)


@partial(jax.jit, static_argnums=2)
def _as_sparse(kept: jax.Array, groups: jax.Array, dtype: DType) -> SparseMatrix:
    groups = groups.mT.astype(jnp.uint16)
    first = lax.population_count(~groups & (groups - 1))  # the zeros below the lowest bit
    return assemble(kept.mT, (first, 15 - lax.clz(groups)), dtype, -1)


@jax.jit
def _as_masked_sparse(values: jax.Array, mask: jax.Array) -> SparseMatrix:
    # A group may keep fewer than two, and then a masked element is stored.
    return prune(jnp.where(mask, values, jnp.zeros_like(values)), -1, scores=mask)
