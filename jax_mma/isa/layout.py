"""Which matrix element each thread holds in each place of its registers."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple


class Digit(NamedTuple):
    """One digit of a thread's or value's number, and how far a step of it moves in the matrix."""

    size: int
    rows: int = 0
    columns: int = 0


@dataclass(frozen=True)
class LaneLayout:
    """Thread and value numbers as mixed-radix digits, the least significant first."""

    thread_digits: tuple[Digit, ...]
    value_digits: tuple[Digit, ...]

    @property
    def threads(self) -> int:
        return prod(digit.size for digit in self.thread_digits)

    @property
    def values(self) -> int:
        return prod(digit.size for digit in self.value_digits)

    def element(self, thread: int, value: int) -> tuple[int, int]:
        """The row and column of a thread's value."""
        number = thread + self.threads * value
        row = column = 0
        for digit in self.thread_digits + self.value_digits:
            number, steps = divmod(number, digit.size)
            row += steps * digit.rows
            column += steps * digit.columns
        return row, column
