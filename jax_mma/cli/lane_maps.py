"""An instruction's lane maps in words and grids, for the table and the picture alike."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_mma.fragment.operand import Operand, index_of, operands_of, set_modifier
from jax_mma.isa.instruction import Instruction


class Place(NamedTuple):
    lane: int
    register: str


class Grid(NamedTuple):
    """One block of one operand."""

    name: str
    caption: str
    places: list[list[Place]]

    @property
    def lanes(self) -> list[int]:
        return sorted({place.lane for row in self.places for place in row})


class Group(NamedTuple):
    """The operands of one product, or one index set."""

    heading: str
    grids: list[Grid]
    product: int | None = None  # its number, if the instruction computes several
    example: tuple[str, ...] = ()  # short lines


class LaneMaps(NamedTuple):
    title: str
    headline: str
    notes: list[str]
    groups: list[Group]  # none if the vendor specifies no map


def lane_maps(instruction: Instruction) -> LaneMaps:
    title = f"{instruction.name} ({instruction.shape_name}) on {', '.join(instruction.targets)}"
    operands = [each for each in operands_of(instruction) if each.in_registers]
    if not operands:
        note = (
            "NVIDIA may change which lane holds an element, so jax_mma loads and stores these "
            "fragments through shared memory. The mma instructions have maps: see "
            "`jax-mma layout mma.m16n8`."
        )
        return LaneMaps(title, "wmma has no specified lane map.", [note], [])

    groups = [_product(instruction, operands, block) for block in range(instruction.blocks)]
    if instruction.sparse:
        groups += [_index_set(instruction, number) for number in range(instruction.index_sets)]
    shape = f"{instruction.m}x{instruction.n}x{instruction.k}"
    sparsity = ", with a 2:4-sparse A" if instruction.sparse else ""
    headline = f"One {shape} product{sparsity}."
    if instruction.blocks > 1:
        headline = (
            f"One instruction, {instruction.blocks} independent {shape} products on different data."
        )
    return LaneMaps(title, headline, list(_notes(instruction)), groups)


def _notes(instruction: Instruction) -> Iterator[str]:
    if instruction.blocks > 1:
        yield "Each has its own A, B and C. Nothing is loaded twice, and no result is thrown away."
    if _has_quad_pairs(instruction):
        yield (
            "Each pair of quads computes one. Its eight lanes pool their registers, so lane 0's "
            "row of A meets all eight columns of B."
        )
    if instruction.family == "wgmma":
        yield (
            "Lanes count through a warpgroup's 128 threads. B has no lane map, since it always "
            "lies in shared memory. A may lie there too."
        )
    if instruction.sparse:
        yield (
            "A holds the two kept values of each group of four along k. A group's 4-bit index is "
            "the first one's position, plus 4 times the second one's."
        )
    yield (
        "A cell gives the lane that holds the element, and the operand's 32-bit register: r1.16 is "
        "register 1, from bit 16."
    )


def _product(instruction: Instruction, operands: list[Operand], block: int) -> Group:
    label = str(block) if instruction.blocks > 1 else ""
    axes = {"A": "m by kept k" if instruction.sparse else "m by k", "B": "k by n", "C": "m by n"}

    def grid(operand: Operand) -> Grid:
        kind = f"{operand.rows}x{operand.columns} {operand.type.short_name}"
        caption = f"{operand.name}{label}: {kind}, {axes[operand.name]}"
        return Grid(operand.name, caption, _places(operand, block))

    grids = [grid(operand) for operand in operands]
    if instruction.blocks == 1:
        return Group("C += A B", grids)
    source = "in" if grids[0].lanes == grids[-1].lanes else "with A and B from"
    heading = (
        f"Product {block}: C{block} += A{block} B{block}, {source} lanes {_runs(grids[0].lanes)}"
    )
    example = (
        f"Fill A{block} with {block + 1} and B{block} with 1,",
        f"and all of C{block} gains {instruction.k * (block + 1)}.",
    )
    return Group(heading, grids, block, example if _has_quad_pairs(instruction) else ())


def _has_quad_pairs(instruction: Instruction) -> bool:
    return instruction.family == "mma" and instruction.blocks > 1


def _index_set(instruction: Instruction, number: int) -> Group:
    index = index_of(instruction)
    caption = f"index: {index.rows}x{index.columns}, m by group"
    heading = (
        f"Index set {number}, for {set_modifier(instruction)}={number}"
        if index.blocks > 1
        else "Index"
    )
    return Group(heading, [Grid(index.name, caption, _places(index, number))])


def _places(operand: Operand, block: int) -> list[list[Place]]:
    layout, bits = operand.layout, operand.type.bits

    def place(number: int) -> Place:
        lane, value = divmod(number, layout.values)
        register, bit = divmod(value * bits, 32)
        return Place(lane, f"r{register}.{bit}" if bits < 32 else f"r{register}")

    numbers = operand.from_lanes(np.arange(layout.threads * layout.values))[block]
    return [[place(number) for number in row] for row in numbers.tolist()]


def _runs(lanes: list[int]) -> str:
    """Names the runs of consecutive lanes, as in "0-3 and 16-19"."""
    firsts = [lane for lane in lanes if lane - 1 not in lanes]
    lasts = [lane for lane in lanes if lane + 1 not in lanes]
    return " and ".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
