"""A warp-level instruction as one plain product, which is how a kernel uses it."""

from dataclasses import dataclass
from functools import cache

from jax_mma.isa.instruction import Instruction
from jax_mma.isa.layout import Digit, LaneLayout


@dataclass(frozen=True)
class WarpTile:
    """An m by n tile that `repeats` instructions, or sets of passes, carry `k` deeper.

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
def warp_tile(row: Instruction, repeats: int = 1) -> WarpTile:
    assert row.a_layout and row.b_layout and row.c_layout
    m, a, b, c = row.m, row.a_layout, row.b_layout.transposed, row.c_layout
    side = 1
    if row.blocks > 1 and row.family == "mfma":
        # Pass p broadcasts block p of A to all blocks of B.
        side = row.blocks
        a, b = (_placed(each, Digit(side, rows=m)) for each in (a, b))
        c = _placed(c, Digit(side, columns=m))
        c = LaneLayout(c.thread_digits, (*c.value_digits, Digit(side, rows=m)))
    elif row.blocks > 1:
        # Volta's four products are the quarters of a tile.
        side = 2
        a, b = _placed(a, Digit(2, rows=m), Digit(2)), _placed(b, Digit(2), Digit(2, rows=m))
        c = _placed(c, Digit(2, rows=m), Digit(2, columns=m))
    index = row.index_layout and _repeated(row.index_layout, repeats)
    a, b = _repeated(a, repeats), _repeated(b, repeats)
    return WarpTile(m * side, row.n * side, row.k * repeats, repeats, a, b, c, index)


def run_length(layout: LaneLayout) -> int:
    """How many successive values of a thread are neighbours in a row."""
    run = 1
    for digit in layout.value_digits:
        if digit.size > 1 and (digit.rows or digit.columns != run):
            break
        run *= digit.size
    return run


def can_repeat(row: Instruction) -> bool:
    """Whether each lane holds one run of each operand, all at the same place along k.

    Sums do not depend on the order of k, so such a lane may load one longer run and feed several
    instructions from it.
    """
    tile = warp_tile(row)
    return all(run_length(each) == each.values for each in (tile.a, tile.b))


def _placed(layout: LaneLayout, *places: Digit) -> LaneLayout:
    """Replaces the digit that counts blocks with digits that say where each block lies."""

    def replaced(digits: tuple[Digit, ...]) -> tuple[Digit, ...]:
        counting = (digit for digit in digits if digit.size > 1)
        return tuple(new for digit in counting for new in (places if digit.blocks else (digit,)))

    return LaneLayout(replaced(layout.thread_digits), replaced(layout.value_digits))


def _repeated(layout: LaneLayout, repeats: int) -> LaneLayout:
    return LaneLayout(
        tuple(digit._replace(columns=digit.columns * repeats) for digit in layout.thread_digits),
        (*layout.value_digits, Digit(repeats, columns=layout.values)),
    )
