"""Arrays of any number type as arrays of the types that safetensors has."""

from math import lcm
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_mma.arrays.base import bits_of
from jax_mma.checkpoint.container import TYPES_BY_CODE

BYTE = np.dtype(np.uint8)

_TYPES_STORED_AS_BYTES = (
    *("int2", "uint2", "int4", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "complex128"),
)
TYPES_BY_NAME: dict[str, np.dtype[Any]] = {
    **{dtype.name: dtype for dtype in TYPES_BY_CODE.values()},
    **{name: np.dtype(name) for name in _TYPES_STORED_AS_BYTES},
}


def is_packed(dtype: np.dtype[Any]) -> bool:
    return dtype.name in _TYPES_STORED_AS_BYTES


def packed_layout(
    dtype: np.dtype[Any], shape: tuple[int, ...]
) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The type and shape of what `pack` returns."""
    if not is_packed(dtype):
        return dtype, shape
    *rows, length = shape or (1,)
    return BYTE, (*rows, -(-length * bits_of(dtype) // 8))


def pack(array: NDArray[Any]) -> NDArray[Any]:
    """Each row of a packed type becomes a string of bits, lowest first, filled to whole bytes."""
    array = np.asarray(
        array, TYPES_BY_NAME[array.dtype.name], order="C"
    )  # in the host's byte order
    if not is_packed(array.dtype):
        return array
    data, bits = np.atleast_1d(array).view(BYTE), bits_of(array.dtype)
    _, shape = packed_layout(array.dtype, array.shape)
    return _regroup(data, bits, 8, shape[-1]) if bits < 8 else data


def unpack(data: NDArray[Any], dtype: np.dtype[Any], row_length: int) -> NDArray[Any]:
    bits = bits_of(dtype)
    return (_regroup(data, 8, bits, row_length) if bits < 8 else data).view(dtype)


def _regroup(fields: NDArray[Any], from_bits: int, to_bits: int, count: int) -> NDArray[np.uint8]:
    """Cuts each row's string of bits into `count` fields of another width."""
    word_bits = lcm(from_bits, to_bits)
    word = np.min_scalar_type(2**word_bits - 1)
    *rows, length = fields.shape

    per_word = word_bits // from_bits
    words = np.zeros((*rows, -(-length // per_word)), word)
    for place in range(per_word):
        part = fields[..., place::per_word].astype(word) & (2**from_bits - 1)
        words[..., : part.shape[-1]] |= part << place * from_bits

    per_word = word_bits // to_bits
    result = np.empty((*rows, count), np.uint8)
    for place in range(per_word):
        part = result[..., place::per_word]
        part[...] = (words[..., : part.shape[-1]] >> place * to_bits) & (2**to_bits - 1)
    return result
