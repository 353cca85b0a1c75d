"""Between a file's rows and matrices with NumPy leaves in their device layout.

arrays/blocked.py defines that layout for JAX. NumPy makes it here, because a weight may be too
large for one device.
"""

from functools import partial
from itertools import combinations
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jax_mma.arrays.base import bits_of
from jax_mma.arrays.blocked import BlockedMatrix, PackedMatrix
from jax_mma.arrays.nibbles import Nibbles, is_nibbles
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import INDEX_FLIP, SparseMatrix
from jax_mma.checkpoint import packing
from jax_mma.checkpoint.container import DType, Shape, StoredTensor
from jax_mma.checkpoint.packing import BYTE, map_rows, transposed
from jax_mma.plan.problem import block_values, ceil_div

_NIBBLE = np.dtype("uint4")
# The value at each place of a block of 32.
_FOUR_BIT_ORDER = np.arange(32).reshape(4, 8).T.ravel()
_FIRST_TWO = 0b0011  # the bitmask of a group that only pads
_ILLEGAL = 0xFF  # neither a byte of a 2:4 bitmask nor a byte of indices


def _byte_table(nibbles: dict[int, int]) -> NDArray[np.uint8]:
    """Translates both nibbles of a byte, or gives _ILLEGAL if `nibbles` lacks one."""
    table = np.full(256, _ILLEGAL, np.uint8)
    for low in nibbles:
        for high in nibbles:
            table[low | high << 4] = nibbles[low] | nibbles[high] << 4
    return table


_INDEX_OF_GROUP = {
    1 << first | 1 << second: (first | second << 2) ^ INDEX_FLIP
    for first, second in combinations(range(4), 2)
}
_INDICES_OF_BITMASK = _byte_table(_INDEX_OF_GROUP)
_BITMASK_OF_INDICES = _byte_table({index: group for group, index in _INDEX_OF_GROUP.items()})
# A group that keeps fewer than two elements also stores its first pruned ones.
_FILLED_BITMASK = _byte_table(
    {
        group: min(pair for pair in _INDEX_OF_GROUP if pair & group == group)
        for group in range(16)
        if group.bit_count() <= 2
    }
)


def read_dense(
    values: StoredTensor, dtype: DType, shape: Shape, *, is_blocked: bool
) -> NDArray[Any] | Nibbles | PackedMatrix:
    """An array, or a 6-bit matrix that is blocked along its last axis."""
    _expect(values, dtype, shape, f"it holds {dtype} of shape {shape}")
    data = values.read()
    if is_blocked:
        return PackedMatrix(**_blocked_fields(data, dtype, shape[-1], 1))
    return packing.unpack(data, dtype, shape) if packing.is_packed(dtype) else data


def read_sparse(
    values: StoredTensor, bitmask: StoredTensor, dtype: DType, shape: Shape
) -> SparseMatrix:
    """From the kept values and one bit for each element. The last axis is the sparse one."""
    *rows, k = shape
    because = f"the matrix has shape {shape} with its sparse axis last"
    if k % 4:
        raise values.error(f"cannot be 2:4: {because}, and {k} is not a multiple of 4.")
    _expect(values, dtype, (*rows, k // 2), because)
    _expect(bitmask, _NIBBLE, (*rows, k // 4), because)
    indices = _indices(bitmask.read(), k)
    if (indices == _ILLEGAL).any():
        raise _illegal_bitmask(bitmask, k)
    return _sparse(values.read(), indices, dtype, k)


def read_masked(weight: StoredTensor, mask: StoredTensor) -> SparseMatrix | NDArray[Any]:
    """`weight` where the boolean `mask` is set: sparse if that is 2:4 along a matrix's rows."""
    mask.expect(np.dtype(bool), weight.shape, f"it masks {weight.name!r}")
    dense, is_kept = weight.read(), mask.read()
    bits = dense.view(f"u{dense.itemsize}")
    bits *= is_kept
    if dense.ndim != 2 or dense.shape[-1] % 4 or not dense.size:
        return dense
    k = dense.shape[-1]
    bitmask = _translated(np.packbits(is_kept, axis=-1, bitorder="little"), _FILLED_BITMASK)
    if (bitmask == _ILLEGAL).any():
        return dense

    def keep(rows: NDArray[Any], row_bitmasks: NDArray[Any]) -> NDArray[Any]:
        is_stored = np.unpackbits(row_bitmasks, axis=-1, count=k, bitorder="little")
        return rows.compress(is_stored.view(bool).ravel()).reshape(-1, k // 2)

    kept = map_rows(keep, k // 2, bits.dtype, bits, bitmask)
    return _sparse(kept, _translated(bitmask, _INDICES_OF_BITMASK), dense.dtype, k)


def quantized(values: Any, block_shape: Shape | None = None, **parts: Any) -> Quantized:
    """Checks the parts as the constructor does, but leaves them on the host."""
    parts = {"values": values, **parts}
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), parts, is_leaf=is_nibbles
    )
    abstract = jax.eval_shape(partial(Quantized, block_shape=block_shape), **shapes)
    codes = {name: packing.as_stored(parts.get(name)) for name in ("values", "zero_point")}
    return abstract.replace(**parts | codes)


def rows_of(matrix: BlockedMatrix, packed: NDArray[Any]) -> NDArray[np.uint8]:
    """The bytes that the file holds, with the blocked axis last, from the packed `values` leaf."""
    if matrix.block_length == len(_FOUR_BIT_ORDER):
        values = packing.unpack(packed, matrix.dtype, (*packed.shape[:-1], matrix.block_length))
        packed = packing.pack(packing.take_columns(values, _FOUR_BIT_ORDER.argsort()))
    data = np.ascontiguousarray(packed).view(BYTE)
    rows = transposed(data.view(f"V{data.shape[-1]}")[..., 0]).view(BYTE)
    bits = matrix.shape[matrix.axis] // matrix.k_per_value * bits_of(matrix.dtype)
    rows = rows[..., : ceil_div(bits, 8)]
    if bits % 8:
        rows[..., -1] &= 2 ** (bits % 8) - 1
    return rows


def bitmask_of(indices: NDArray[Any], k: int) -> NDArray[np.uint8] | None:
    """The bitmask for a sparse matrix's `indices` leaf, or None if they are no 2:4 pattern."""
    bitmask = _translated(
        transposed(indices).view(BYTE)[..., : ceil_div(k, 8)], _BITMASK_OF_INDICES
    )
    if (bitmask == _ILLEGAL).any():
        return None
    if k % 8:
        bitmask[..., -1] &= 0x0F
    return bitmask


def _expect(tensor: StoredTensor, dtype: DType, shape: Shape, because: str) -> None:
    tensor.expect(*packing.packed_layout(dtype, shape), because)


def _translated(data: NDArray[Any], table: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return map_rows(table.take, data.shape[-1], BYTE, data)


def _indices(bitmask: NDArray[Any], k: int) -> NDArray[np.uint8]:
    if k % 8:
        last = bitmask[..., -1]
        bitmask[..., -1] = np.where(last >> 4, _ILLEGAL, last | _FIRST_TWO << 4)
    return _translated(bitmask, _INDICES_OF_BITMASK)


def _illegal_bitmask(bitmask: StoredTensor, k: int) -> ValueError:
    groups = packing.fields_of(bitmask.read(), 4, 2 * bitmask.shape[-1])
    counts, legal = np.bitwise_count(groups), np.where(np.arange(groups.shape[-1]) < k // 4, 2, 0)
    *row, group = map(int, np.unravel_index((counts != legal).argmax(), groups.shape))
    return bitmask.error(
        f"is an illegal 2:4 bitmask: row {row} keeps {counts[*row, group]} of columns "
        f"{4 * group}:{4 * group + 4}, not {legal[group]}. The file is damaged."
    )


def _sparse(kept: NDArray[Any], indices: NDArray[Any], dtype: DType, k: int) -> SparseMatrix:
    fields = _blocked_fields(kept, dtype, k // 2, SparseMatrix.k_per_value)
    words = _padded(indices, (k + fields["padding"]) // 8).view(np.uint16)
    return SparseMatrix(indices=transposed(words), **fields)  # type: ignore[arg-type]


def _blocked_fields(
    rows: NDArray[Any], dtype: DType, count: int, k_per_value: int
) -> dict[str, Any]:
    """The fields of a blocked matrix, from packed rows of `count` values."""
    bits = bits_of(dtype)
    length = block_values(bits)
    block_bytes, blocks = length * bits // 8, ceil_div(count, length)
    data = _padded(rows.view(BYTE), blocks * block_bytes)
    data = transposed(data.view(f"V{block_bytes}"))[..., None].view(BYTE)
    is_packed = bits in (4, 6)
    values: Any = data if is_packed else packing.unpack(data, dtype, (*data.shape[:-1], length))
    if length == len(_FOUR_BIT_ORDER):
        take = packing.take_nibbles if is_packed else packing.take_columns
        values = take(values, _FOUR_BIT_ORDER)
    return {
        "blocks": values,
        "axis": -1,
        "padding": (blocks * length - count) * k_per_value,
        "packed_type": dtype.name if is_packed else None,
    }


def _padded(data: NDArray[Any], length: int) -> NDArray[Any]:
    if data.shape[-1] == length:
        return data
    return np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, length - data.shape[-1])])
