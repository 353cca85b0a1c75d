"""A warp-level instruction as one plain product, which is how a kernel uses it."""

from dataclasses import dataclass
from functools import cache

from jax_mma.isa.instruction import Instruction
from jax_mma.isa.layout import LaneLayout, Mode


@dataclass(frozen=True)
class WarpTile:
    """An m by n by k product, made of `repeats` instructions or sets of passes along k.

    B is given as n by k, like A. The values of repeat r follow those of repeat r - 1.
    """

    m: int
    n: int
    k: int
    repeats: int
    a: LaneLayout
    b: LaneLayout
    c: LaneLayout
    index: LaneLayout | None


@cache
def warp_tile(instruction: Instruction, repeats: int = 1) -> WarpTile:
    assert instruction.a_layout and instruction.b_layout and instruction.c_layout
    m, a, b, c = (
        instruction.m,
        instruction.a_layout,
        instruction.b_layout.transposed,
        instruction.c_layout,
    )
    side = 1
    if instruction.blocks > 1 and instruction.family == "mfma":
        # Pass p broadcasts block p of A to all blocks of B.
        side = instruction.blocks
        a, b = (_placed(each, Mode(side, rows=m)) for each in (a, b))
        c = _placed(c, Mode(side, columns=m))
        c = LaneLayout(c.thread_modes, (*c.value_modes, Mode(side, rows=m)))
    elif instruction.blocks > 1:
        # Volta's four products are the quarters of a tile.
        side = 2
        a, b = _placed(a, Mode(2, rows=m), Mode(2)), _placed(b, Mode(2), Mode(2, rows=m))
        c = _placed(c, Mode(2, rows=m), Mode(2, columns=m))
    index = instruction.index_layout and _repeated(instruction.index_layout, repeats)
    a, b = _repeated(a, repeats), _repeated(b, repeats)
    return WarpTile(
        m * side, instruction.n * side, instruction.k * repeats, repeats, a, b, c, index
    )


def run_length(layout: LaneLayout) -> int:
    """How many successive values of a thread are neighbours in a row."""
    run = 1
    for mode in layout.value_modes:
        if mode.size > 1 and (mode.rows or mode.columns != run):
            break
        run *= mode.size
    return run


def can_repeat(instruction: Instruction) -> bool:
    """Whether each lane holds one run of each operand, all at the same place along k.

    Sums do not depend on the order of k, so such a lane may load one longer run and feed several
    instructions from it.
    """
    tile = warp_tile(instruction)
    return all(run_length(each) == each.values for each in (tile.a, tile.b))


def _placed(layout: LaneLayout, *places: Mode) -> LaneLayout:
    """Replaces the mode that counts blocks with modes that say where each block lies."""

    def replaced(modes: tuple[Mode, ...]) -> tuple[Mode, ...]:
        result: list[Mode] = []
        for mode in modes:
            if mode.size > 1:
                result += places if mode.blocks else [mode]
        return tuple(result)

    return LaneLayout(replaced(layout.thread_modes), replaced(layout.value_modes))


def _repeated(layout: LaneLayout, repeats: int) -> LaneLayout:
    return LaneLayout(
        tuple(mode._replace(columns=mode.columns * repeats) for mode in layout.thread_modes),
        (*layout.value_modes, Mode(repeats, columns=layout.values)),
    )
