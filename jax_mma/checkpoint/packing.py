"""Arrays of any number type as arrays of the types that safetensors has."""

from collections.abc import Callable
from dataclasses import replace
from math import lcm, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_mma.arrays.base import bits_of
from jax_mma.arrays.nibbles import Nibbles
from jax_mma.checkpoint.container import TYPES_BY_CODE, DType, Shape, aligned_empty
from jax_mma.plan.problem import ceil_div

BYTE = np.dtype(np.uint8)

_TYPES_STORED_AS_BYTES = (
    *("int2", "uint2", "int4", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "complex128"),
)
TYPES_BY_NAME: dict[str, DType] = {
    **{dtype.name: dtype for dtype in TYPES_BY_CODE.values()},
    **{name: np.dtype(name) for name in _TYPES_STORED_AS_BYTES},
}

# A slab's temporary arrays stay in a core's cache, which is several times as fast as memory.
_SLAB_BYTES = 2**18


def is_packed(dtype: DType) -> bool:
    return dtype.name in _TYPES_STORED_AS_BYTES


def packed_layout(dtype: DType, shape: Shape) -> tuple[DType, Shape]:
    """The type and shape of what `pack` returns."""
    if not is_packed(dtype):
        return TYPES_BY_NAME[dtype.name], shape
    *rows, length = shape or (1,)
    return BYTE, (*rows, ceil_div(length * bits_of(dtype), 8))


def pack(array: NDArray[Any] | Nibbles) -> NDArray[Any]:
    """Each row of a packed type becomes a string of bits, lowest first, filled to whole bytes."""
    if isinstance(array, Nibbles) and array.is_contiguous:
        return array.data
    array = np.asarray(as_numpy(array), TYPES_BY_NAME[array.dtype.name])  # in the host's byte order
    if not is_packed(array.dtype):
        return array
    data, bits = np.ascontiguousarray(array).view(BYTE), bits_of(array.dtype)
    if bits >= 8:
        return data
    length = ceil_div(data.shape[-1] * bits, 8)
    return map_rows(lambda rows: bytes_of(rows, bits), length, BYTE, data)


def unpack(data: NDArray[Any], dtype: DType, shape: Shape) -> NDArray[Any] | Nibbles:
    """Undoes `pack`. The rows may be longer than they need to be, and of any type."""
    bits, length = bits_of(dtype), prod(shape[-1:])
    data = data.view(BYTE)[..., : ceil_div(length * bits, 8)]
    if bits >= 8:
        return data.view(dtype).reshape(shape)
    if bits == 4:
        return Nibbles.of_bytes(data if shape else data.reshape(()), dtype, shape)
    return _unpacked(data, dtype, shape)


def _unpacked(data: NDArray[Any], dtype: DType, shape: Shape) -> NDArray[Any]:
    length = prod(shape[-1:])
    fields = map_rows(lambda rows: fields_of(rows, bits_of(dtype), length), length, BYTE, data)
    return fields.view(dtype).reshape(shape)


def as_numpy(array: NDArray[Any] | Nibbles) -> NDArray[Any]:
    """NumPy's own 4-bit arrays have one value to a byte."""
    if not isinstance(array, Nibbles):
        return array
    if array.axis is None:
        return np.asarray(array.data & 15).view(array.dtype)
    if array.axis == -2:
        return transposed(as_numpy(array.mT))
    return _unpacked(array.data, array.dtype, array.shape)


def as_stored(array: Any) -> Any:
    """Packs a 4-bit NumPy array into Nibbles, without JAX."""
    if isinstance(array, np.ndarray) and bits_of(array.dtype) == 4:
        return unpack(pack(array), array.dtype, array.shape)
    return array


def take_columns(array: NDArray[Any] | Nibbles, order: NDArray[Any]) -> NDArray[Any] | Nibbles:
    """Gives `array[..., order]` for a permutation. Mode "wrap" spares NumPy its bounds checks."""
    if isinstance(array, Nibbles):
        return replace(array, data=take_nibbles(array.data, order))
    return map_rows(lambda rows: rows.take(order, -1, mode="wrap"), len(order), array.dtype, array)


def take_nibbles(data: NDArray[np.uint8], order: NDArray[Any]) -> NDArray[np.uint8]:
    """As `take_columns`, for rows of packed 4-bit values."""

    def take(rows: NDArray[Any]) -> NDArray[Any]:
        return bytes_of(fields_of(rows, 4, len(order)).take(order, -1, mode="wrap"), 4)

    return map_rows(take, data.shape[-1], BYTE, data)


def fields_of(data: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` fields of each row, one to a byte."""
    if bits == 8:
        return data[..., :count]
    if bits != 4:
        return _regroup(data, 8, bits, count)
    # Whole checkpoints have this width. Unlike `_regroup`, these steps use vector instructions.
    pairs = data.astype(np.uint16, order="C")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(BYTE)[..., :count]


def bytes_of(fields: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Undoes `fields_of`. It ignores the higher bits of each field."""
    if bits != 4 or fields.shape[-1] % 2:
        return _regroup(fields, bits, 8, ceil_div(fields.shape[-1] * bits, 8))
    pairs = fields.view(np.uint16) & 0x0F0F
    pairs |= pairs >> 4
    return pairs.astype(BYTE)


def map_rows(
    function: Callable[..., NDArray[Any]], length: int, dtype: DType, *arrays: NDArray[Any]
) -> NDArray[Any]:
    """Applies `function`, which gives rows of this length and type, to a slab of rows at a time."""
    result = aligned_empty((*arrays[0].shape[:-1], length), dtype)
    if result.size:
        count = prod(result.shape[:-1])
        output, *inputs = (each.reshape(count, each.shape[-1]) for each in (result, *arrays))
        step = max(_SLAB_BYTES // output[0].nbytes, 1)
        for start in range(0, count, step):
            slab = slice(start, start + step)
            output[slab] = function(*(each[slab] for each in inputs))
    return result


def transposed(array: NDArray[Any]) -> NDArray[Any]:
    """A contiguous copy of `array.mT`."""
    result = aligned_empty(array.mT.shape, array.dtype)
    # A plain copy of large rows evicts each cache line before it has used the rest of it.
    band = 16
    for start in range(0, array.shape[-2] if array.size else 0, band):
        result[..., start : start + band] = array[..., start : start + band, :].mT
    return result


def _regroup(fields: NDArray[Any], from_bits: int, to_bits: int, count: int) -> NDArray[np.uint8]:
    """Cuts each row's string of bits into `count` fields of another width."""
    word_bits = lcm(from_bits, to_bits)
    word = np.min_scalar_type(2**word_bits - 1)
    *rows, length = fields.shape

    per_word = word_bits // from_bits
    words = np.zeros((*rows, ceil_div(length, per_word)), word)
    for place in range(per_word):
        part = fields[..., place::per_word].astype(word) & (2**from_bits - 1)
        words[..., : part.shape[-1]] |= part << place * from_bits

    per_word = word_bits // to_bits
    result = np.empty((*rows, count), np.uint8)
    for place in range(per_word):
        part = result[..., place::per_word]
        part[...] = (words[..., : part.shape[-1]] >> place * to_bits) & (2**to_bits - 1)
    return result
