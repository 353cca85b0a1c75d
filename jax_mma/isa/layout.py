"""Which matrix element each thread holds in each place of its registers."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple


class Digit(NamedTuple):
    """One digit of a thread's or value's number, and how far a step of it moves."""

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
    """Thread and value numbers as mixed-radix digits, the least significant first.

    A thread's values fill its registers in order, from the low bits up.
    """

    thread_digits: tuple[Digit, ...]
    value_digits: tuple[Digit, ...]

    @property
    def threads(self) -> int:
        return prod(digit.size for digit in self.thread_digits)

    @property
    def values(self) -> int:
        return prod(digit.size for digit in self.value_digits)

    @property
    def transposed(self) -> "LaneLayout":
        def swapped(digits: tuple[Digit, ...]) -> tuple[Digit, ...]:
            return tuple(each._replace(rows=each.columns, columns=each.rows) for each in digits)

        return LaneLayout(swapped(self.thread_digits), swapped(self.value_digits))

    def element(self, thread: int, value: int) -> Element:
        number = thread + self.threads * value
        block = row = column = 0
        for digit in self.thread_digits + self.value_digits:
            number, steps = divmod(number, digit.size)
            block += steps * digit.blocks
            row += steps * digit.rows
            column += steps * digit.columns
        return Element(block, row, column)
