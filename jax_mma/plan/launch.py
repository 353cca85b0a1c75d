"""What the launcher needs to start a kernel, in terms that hold for any kernel."""

from dataclasses import dataclass
from typing import NamedTuple

from jax_mma.plan.problem import Problem


class Pointer(NamedTuple):
    buffer: str | None  # None for a null pointer


class TensorMap(NamedTuple):
    """A contiguous tensor of matrices, of lines, of columns, and the box that one copy moves."""

    buffer: str | None  # None for a map that the kernel does not use
    element_bytes: int = 0
    columns: int = 0
    lines: int = 0
    matrices: int = 0
    box_columns: int = 0
    box_lines: int = 0
    swizzle_bytes: int = 0


# The members of the kernel's parameter, in order. An int is a uint32_t, and a list is a struct.
Argument = int | Pointer | TensorMap | list["Argument"]


@dataclass(frozen=True)
class Launch:
    blocks: int
    threads: int
    cluster_blocks: int
    shared_bytes: int
    arguments: list[Argument]


def batch_map(problem: Problem, batch_strides: tuple[int, ...]) -> list[Argument]:
    """The members of a BatchMap."""
    axes = zip(reversed(problem.batch), reversed(batch_strides), strict=True)
    return [number for axis in axes for number in axis]


def term_arrays(problem: Problem) -> list[Argument]:
    """The members of Epilogue::Arrays, which has one slot even for no terms."""
    arrays: list[Argument] = [
        [Pointer(f"term{index}"), batch_map(problem, term.batch_strides)]
        for index, term in enumerate(problem.terms)
    ]
    return arrays or [[Pointer(None), batch_map(problem, (0,) * len(problem.batch))]]
