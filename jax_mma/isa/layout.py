"""Which matrix element each thread holds in each place of its registers."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple


class Mode(NamedTuple):
    """One digit of a thread's or value's number: a shape and its strides, as in CuTe.

    Each of its `size` values lies this many rows, columns and blocks beyond the one before.
    """

    size: int
    rows: int = 0
    columns: int = 0
    blocks: int = 0


class Element(NamedTuple):
    block: int
    row: int
    column: int


@dataclass(frozen=True)
class LaneLayout:
    """Thread and value numbers as mixed-radix numbers, the least significant mode first.

    A thread's values fill its registers in order, from the low bits up.
    """

    thread_modes: tuple[Mode, ...]
    value_modes: tuple[Mode, ...]

    @property
    def threads(self) -> int:
        return prod(mode.size for mode in self.thread_modes)

    @property
    def values(self) -> int:
        return prod(mode.size for mode in self.value_modes)

    @property
    def transposed(self) -> "LaneLayout":
        def swapped(modes: tuple[Mode, ...]) -> tuple[Mode, ...]:
            return tuple(each._replace(rows=each.columns, columns=each.rows) for each in modes)

        return LaneLayout(swapped(self.thread_modes), swapped(self.value_modes))

    def element(self, thread: int, value: int) -> Element:
        number = thread + self.threads * value
        block = row = column = 0
        for mode in self.thread_modes + self.value_modes:
            number, coordinate = divmod(number, mode.size)
            block += coordinate * mode.blocks
            row += coordinate * mode.rows
            column += coordinate * mode.columns
        return Element(block, row, column)
