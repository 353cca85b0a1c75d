"""`jax-mma layout`: which lane and register hold each element of an instruction's operands."""

import argparse
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from math import log2
from pathlib import Path

from jax_mma import isa
from jax_mma.cli.lane_maps import Grid, LaneMaps, lane_maps
from jax_mma.cli.picture import draw
from jax_mma.fragment.lookup import instructions_named, nearest_names
from jax_mma.isa.instruction import Instruction

_MARGIN = 5  # for the numbers of a table's rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="NAME",
        help="an instruction, or words to search for: parts of its name, its shape, a target",
    )
    parser.add_argument("--output", type=Path, metavar="FILE.svg", help="draw a picture instead")


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output
    if output and output.suffix.lower() != ".svg":
        raise ValueError(f"The picture is SVG. Name it {output.stem}.svg.")
    found = _search(arguments.words)
    if len(found) > 1:
        print("\n".join(_listing(found)))
        advice = f"Name one, as in `jax-mma layout {found[0].name}`"
        if output:
            raise ValueError(f"{len(found)} instructions fit, so nothing was drawn. {advice}.")
        print(f"\n{advice}, or add words such as a target or a type.")
        return
    maps = lane_maps(found[0])
    if output is None:
        print("\n".join(_tables(maps, shutil.get_terminal_size().columns)))
    elif maps.groups:
        output.write_text(draw(maps), encoding="utf-8")
        print(f"Drew {maps.title} in {output}.")
    else:
        raise ValueError(f"There is nothing to draw. {maps.headline} {' '.join(maps.notes)}")


def _search(words: Sequence[str]) -> list[Instruction]:
    found = list(isa.instructions())
    for word in words:
        # A whole name stands for itself, even if it is also a part of longer ones.
        exact = instructions_named(word) or [
            instruction for instruction in isa.instructions() if word in instruction.targets
        ]
        found = [
            instruction
            for instruction in found
            if instruction in exact or (not exact and _mentions(instruction, word))
        ]
    if not found:
        raise ValueError(
            f"No instruction fits {' '.join(words)!r}. The nearest names are "
            f"{', '.join(nearest_names(max(words, key=len)))}, and `jax-mma layout` lists them all."
        )
    return found


def _mentions(instruction: Instruction, word: str) -> bool:
    names = instruction.name, instruction.shape_name, *instruction.targets
    return any(word.lower() in name.lower() for name in names)


def _listing(found: Sequence[Instruction]) -> Iterator[str]:
    width = max(len(instruction.name) for instruction in found)
    for each in found:
        yield f"{each.name:{width}}  {each.shape_name:16}  {' '.join(each.targets)}"


def _tables(maps: LaneMaps, width: int) -> Iterator[str]:
    yield maps.title
    for paragraph in (maps.headline, *maps.notes):
        yield from textwrap.wrap(paragraph, width)
    for group in maps.groups:
        yield f"\n== {group.heading} =="
        if group.example:
            yield " ".join(group.example)
        for grid in group.grids:
            yield from _table(grid, width)


def _table(grid: Grid, width: int) -> Iterator[str]:
    """A table that is wider than the terminal comes in several parts."""
    cells = [[f"{place.lane}:{place.register}" for place in row] for row in grid.places]
    columns = range(len(cells[0]))
    cell_width = 1 + max(len(cell) for row in cells for cell in row)
    # A part is a power of two wide, as the periods of the lane maps are.
    width_in_cells = 2 ** int(log2(max((width - _MARGIN) // cell_width, 1)))

    def line(label: object, entries: Sequence[object]) -> str:
        return f"{label:>{_MARGIN - 2}} |" + "".join(f"{each:>{cell_width}}" for each in entries)

    yield f"\n{grid.caption}"
    for start in columns[::width_in_cells]:
        yield line("", columns[start : start + width_in_cells])
        for number, row in enumerate(cells):
            yield line(number, row[start : start + width_in_cells])
