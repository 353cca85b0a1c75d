"""Moves tiles between arrays and register order."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_mma.arrays import fp6
from jax_mma.arrays.base import StructuredMatrix, todense
from jax_mma.arrays.quantized import Quantized, as_operand
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.fragment.lookup import resolve
from jax_mma.fragment.operand import Operand, Role, index_of, operand_of
from jax_mma.fragment.types import Fragment, SparseIndex, require_fragment, require_index_sets
from jax_mma.isa.instruction import Instruction

Offset = Sequence[ArrayLike] | None
Start = list[Any]  # a checked offset: for each axis an int32, which is NumPy's unless it is traced

_FIRST_TWO = 0x4  # a legal index, for the sets that are not loaded


def load(
    array: ArrayLike | StructuredMatrix,
    instruction: Instruction | str,
    role: Role,
    offset: Offset = None,
) -> Fragment:
    """The tile of `array` that starts at `offset`, as the instruction's "A", "B" or "C".

    Without an offset, the array must have the fragment's shape. An offset has an integer for each
    axis of the array. A traced one cannot be checked, and is clamped as in `lax.dynamic_slice`.

    A sparse instruction's A comes from a SparseMatrix, or from an array of the kept values alone.
    A 6-bit operand may also come as bfloat16, which is rounded.
    """
    instruction = resolve(instruction)
    operand, what = operand_of(instruction, role), f"{role} of {instruction.name}"
    source = as_operand(array)
    if isinstance(source, Quantized):
        raise TypeError("A fragment has no scales. Load the Quantized's `.values`.")
    _require_type(source, operand, what)
    if not isinstance(source, SparseMatrix):
        start = _start(source.shape, operand.shape, offset, what)
    elif instruction.sparse and role == "A":
        start = _start_among_kept(source, operand.shape, offset, what)
    else:
        raise TypeError(f"{what} is dense. Load the SparseMatrix's `.todense()`.")
    return Fragment(_gather(operand, source, start), instruction, role)


@partial(jax.jit, static_argnums=0)
def _gather(operand: Operand, source: jax.Array | StructuredMatrix, start: Start) -> jax.Array:
    array = source.stored_values().mT if isinstance(source, SparseMatrix) else todense(source)
    return operand.to_lanes(representable(_slice(array, start, operand.shape), operand))


def store(fragment: Fragment, array: ArrayLike | None = None, offset: Offset = None) -> jax.Array:
    """The fragment's matrix, or a copy of `array` that has it at `offset`, as for `load`.

    6-bit values come as bfloat16.
    """
    require_fragment(fragment, "fragment")
    operand, what = fragment.operand, f"{fragment.role} of {fragment.instruction.name}"
    if isinstance(array, StructuredMatrix):
        raise TypeError(
            f"A {type(array).__name__} cannot take a tile. Store into its `.todense()`."
        )
    matrix = _matrix(fragment)
    if array is None and offset is None:
        return matrix
    destination = matrix if array is None else todense(as_operand(array))
    _require_type(destination, operand, what)
    start = _start(destination.shape, operand.shape, offset, what)
    tile = lax.broadcast_to_rank(matrix, destination.ndim)
    return lax.dynamic_update_slice(destination, tile, start, allow_negative_indices=False)


@jax.jit
def _matrix(fragment: Fragment) -> jax.Array:
    return fragment.operand.from_lanes(fragment.values).reshape(fragment.shape)


def load_index(
    pattern: ArrayLike | SparseMatrix,
    instruction: Instruction | str,
    offset: Offset = None,
    *,
    sets: int = 1,
) -> SparseIndex:
    """The index operand for the A that `load` finds at the same offset.

    `pattern` is a SparseMatrix, or an integer array that gives each kept value's position, 0 to 3,
    in its group of four. With several `sets`, set s is for the A that lies s tiles further along k.
    """
    instruction = resolve(instruction)
    require_index_sets(instruction, sets)
    shape = instruction.m, sets * instruction.stored_k
    what = f"The index of {instruction.name} with {sets=}"
    if isinstance(pattern, SparseMatrix):
        positions = _kept_positions(shape, pattern, _start_among_kept(pattern, shape, offset, what))
    else:
        with jax.ensure_compile_time_eval():  # so that a constant can be checked inside jit too
            pattern = jnp.asarray(pattern)
            positions = _slice(pattern, _start(pattern.shape, shape, offset, what), shape)
        _require_legal(positions)
    return SparseIndex(_index_words(index_of(instruction), positions), instruction, sets)


@partial(jax.jit, static_argnums=0)
def _kept_positions(shape: tuple[int, ...], matrix: SparseMatrix, start: Start) -> jax.Array:
    pairs = jnp.stack([each.mT for each in matrix.kept_positions()], axis=-1)
    return _slice(pairs.reshape(*pairs.shape[:-2], -1), start, shape)


@partial(jax.jit, static_argnums=0)
def _index_words(index: Operand, positions: jax.Array) -> jax.Array:
    pairs = positions.astype(jnp.uint32).reshape(index.rows, -1, index.columns, 2).swapaxes(0, 1)
    nibbles = jnp.pad(
        pairs[..., 0] | pairs[..., 1] << 2,
        [(0, index.blocks - len(pairs)), (0, 0), (0, 0)],
        constant_values=_FIRST_TWO,
    )
    return jnp.sum(index.to_lanes(nibbles) << _shifts(index), axis=1, dtype=jnp.uint32)


def positions_in(index: SparseIndex, chosen_set: int) -> jax.Array:
    """What `load_index` was given for that set: [m, k / 2] positions."""
    operand = index_of(index.instruction)
    nibbles = operand.from_lanes(index.values[:, None] >> _shifts(operand))[chosen_set]
    pairs = jnp.stack([nibbles & 3, nibbles >> 2 & 3], axis=-1)
    return pairs.reshape(operand.rows, -1).astype(jnp.int32)


def representable(values: jax.Array, operand: Operand) -> jax.Array:
    """Rounds the bfloat16 values that stand for a 6-bit operand to that type."""
    return fp6.nearest(values, operand.dtype) if operand.type.bits == 6 else values


def _shifts(index: Operand) -> np.ndarray[Any, Any]:
    return 4 * np.arange(index.layout.values, dtype=np.uint32)


def _require_type(array: jax.Array | StructuredMatrix, operand: Operand, what: str) -> None:
    if array.dtype in (operand.dtype, operand.carrier):
        return
    remedy = f"Convert it with `.astype(jnp.{operand.carrier})`, or use another instruction."
    if jax.dtypes.canonicalize_dtype(operand.carrier) != operand.carrier:
        remedy = "Turn on 64-bit types with `jax.config.update('jax_enable_x64', True)`."
    raise TypeError(f"{what} is {operand.dtype}, but the array is {array.dtype}. {remedy}")


def _require_legal(positions: jax.Array) -> None:
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(
            f"Positions are integers, but these are {positions.dtype}. To take the pattern of a "
            "matrix, pass `jax_mma.compress(matrix, axis=-1)`."
        )
    if isinstance(positions, jax.core.Tracer):
        return
    first, second = np.asarray(positions)[:, 0::2], np.asarray(positions)[:, 1::2]
    for row, group in np.argwhere((first < 0) | (first >= second) | (second > 3)):
        raise ValueError(
            f"Group {group} of the tile's row {row} has the positions {first[row, group]} and "
            f"{second[row, group]}. Give each group two ascending positions from 0 to 3."
        )


def _start_among_kept(
    matrix: SparseMatrix, shape: tuple[int, ...], offset: Offset, what: str
) -> Start:
    """`shape` counts the kept values, and `offset` the pruned elements too."""
    if matrix.axis != -1:
        raise ValueError(
            f"{what} is sparse along its rows, but this matrix is along its columns. Pass its "
            "`.mT`, or prune with axis=-1."
        )
    *outer, k = _start(matrix.shape, (shape[0], 2 * shape[1]), offset, what)
    if isinstance(k, np.integer) and k % 4:
        raise ValueError(f"The offset {k} along k splits a group. Use a multiple of 4.")
    return [*outer, k // 4 * 2]


def _slice(array: jax.Array, start: Start, shape: tuple[int, ...]) -> jax.Array:
    sizes = _with_rank(shape, array.ndim)
    return lax.dynamic_slice(array, start, sizes, allow_negative_indices=False).reshape(shape)


def _with_rank(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + shape


def _start(whole: tuple[int, ...], tile: tuple[int, ...], offset: Offset, what: str) -> Start:
    mismatch = f"{what} has shape {tile}, but the array has {whole}."
    sizes = _with_rank(tile, len(whole))
    if len(whole) < len(tile) or any(np.greater(sizes, whole)):
        raise ValueError(f"{mismatch} Pass an array that is at least as large along each axis.")
    if offset is None:
        if whole != tile:
            raise ValueError(f"{mismatch} Pass an `offset` to say where the tile starts.")
        offset = (0,) * len(whole)
    if not _has_integers(offset, len(whole)):
        raise ValueError(f"The offset is {offset}. Give an integer for each axis of {whole}.")

    def checked(axis: int, start: Any) -> Any:
        if isinstance(start, jax.core.Tracer):
            return start.astype(jnp.int32)
        last = whole[axis] - sizes[axis]
        if not 0 <= int(start) <= last:
            raise IndexError(
                f"{what} has shape {tile}, so at offset {start} it leaves axis {axis} of {whole}. "
                f"Use an offset from 0 to {last}."
            )
        return np.int32(start)

    return [checked(axis, start) for axis, start in enumerate(offset)]


def _has_integers(offset: Any, count: int) -> bool:
    return (
        (isinstance(offset, Sequence) or jnp.ndim(offset) == 1)
        and len(offset) == count
        and all(
            jnp.ndim(each) == 0 and jnp.issubdtype(jnp.result_type(each), jnp.integer)
            for each in offset
        )
    )
