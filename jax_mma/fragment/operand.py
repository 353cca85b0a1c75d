"""One operand of an instruction: its shape and type, and the order in which a fragment holds it."""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, Literal, TypeVar

import jax
import ml_dtypes
import numpy as np

from jax_mma.isa.dtypes import NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.layout import LaneLayout, Mode

Role = Literal["A", "B", "C"]
ROLES: tuple[Role, ...] = ("A", "B", "C")
NIBBLE = NumberType("uint8", "nibble", "uint8_t", 4, 4, integer=True)

AnyArray = TypeVar("AnyArray", jax.Array, np.ndarray[Any, Any])


@dataclass(frozen=True)
class Operand:
    name: str
    type: NumberType
    blocks: int
    rows: int
    columns: int
    layout: LaneLayout

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = (self.rows, self.columns)
        return (self.blocks, *matrix) if self.blocks > 1 else matrix

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.type.stored.name)

    @property
    def carrier(self) -> np.dtype[Any]:
        """The type of the JAX arrays that hold it. JAX 0.10 has none with 6 bits."""
        return np.dtype(ml_dtypes.bfloat16) if self.type.bits == 6 else self.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.type.bits // 8

    @property
    def in_registers(self) -> bool:
        """If it is not, then the layout is the operand's order in smem, as one long lane."""
        return self.layout.threads > 1

    def to_lanes(self, matrix: AnyArray) -> AnyArray:
        """From `shape` to [lane, value]."""
        return matrix.reshape(-1)[_element_numbers(self)]

    def from_lanes(self, values: AnyArray) -> AnyArray:
        """From [lane, value] to [block, row, column]."""
        order = np.argsort(_element_numbers(self), axis=None).astype(np.int32)
        return values.reshape(-1)[order.reshape(self.blocks, self.rows, self.columns)]


def operand_of(instruction: Instruction, role: Role) -> Operand:
    m, n, k = instruction.m, instruction.n, instruction.k
    if role == "A":
        element, shape = instruction.a_type, (m, instruction.stored_k)
        layout = instruction.a_layout or _by_rows(m, k)
    elif role == "B":
        element, shape = instruction.b_type, (k, n)
        layout = instruction.b_layout or _b_in_memory(instruction)
    elif role == "C":
        element, shape = instruction.c_type, (m, n)
        layout = instruction.c_layout or _by_rows(m, n)
    else:
        raise ValueError(f'Unknown role {role!r}. Use "A", "B" or "C", as in C += A @ B.')
    return Operand(role, element, instruction.blocks, *shape, layout)


def operands_of(instruction: Instruction) -> list[Operand]:
    return [operand_of(instruction, role) for role in ROLES]


def index_of(instruction: Instruction) -> Operand:
    """The 4-bit indices of a sparse instruction, with a block for each index set."""
    assert instruction.index_layout
    threads, values = instruction.index_layout.thread_modes, instruction.index_layout.value_modes
    sets = Mode(instruction.index_sets, blocks=1)
    if instruction.family == "mfma":  # AMD's abid picks some of the register's bits.
        values = (*values, sets)
    else:  # NVIDIA's selector picks among the lanes to which the catalog gives the same elements.
        threads = tuple(sets if mode == Mode(instruction.index_sets) else mode for mode in threads)
    shape = instruction.index_sets, instruction.m, instruction.k // 4
    return Operand("index", NIBBLE, *shape, LaneLayout(threads, values))


def set_modifier(instruction: Instruction) -> str:
    """The name of the argument that chooses an index set."""
    return "abid" if instruction.builtin else "selector"


def _by_rows(rows: int, columns: int) -> LaneLayout:
    return LaneLayout((), (Mode(columns, columns=1), Mode(rows, rows=1)))


def _b_in_memory(instruction: Instruction) -> LaneLayout:
    """wmma reads whole columns, and wgmma runs of 16 bytes."""
    run = instruction.k if instruction.family == "wmma" else 128 // instruction.b_type.bits
    modes = (
        Mode(run, rows=1),
        Mode(instruction.n, columns=1),
        Mode(instruction.k // run, rows=run),
    )
    return LaneLayout((), modes)


@cache
def _element_numbers(operand: Operand) -> np.ndarray[Any, Any]:
    """For each [lane, value], where its element lies in the flattened operand."""
    layout = operand.layout
    elements = [
        [layout.element(lane, value) for value in range(layout.values)]
        for lane in range(layout.threads)
    ]
    strides = (operand.rows * operand.columns, operand.columns, 1)
    return (np.array(elements) @ strides).astype(np.int32)
