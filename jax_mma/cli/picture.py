"""Draws lane maps as SVG. Colour tells the products apart if there are several, else the lanes."""

import textwrap
from collections.abc import Sequence
from html import escape

from jax_mma.cli.lane_maps import Grid, Group, LaneMaps

_CELL = 28
_MARGIN = 20
_GAP = 36  # between matrices, with room for an operator and the numbers of the rows
_LINE = 24
_CHARACTER = 9  # the width of an average character in a note, in a wide font
_HEADINGS = 74  # from the top of a group to its cells
_MIN_WIDTH, _USUAL_WIDTH = 1100, 1400

# A strong colour for text, and a light and a darker fill.
_COLOURS = (
    ("#1659a8", "#d9e9fb", "#a6cbf5"),
    ("#a84a00", "#fde6cf", "#f9c38c"),
    ("#1c6e35", "#dcf2df", "#a5dcae"),
    ("#7436a8", "#eee0f9", "#d4b3ef"),
)
_GREY = "#555"
_OPERATORS = {"B": "&#215;", "C": "&#8594;"}
_STYLE = """
.headline, .heading, .owner, .lane { font-weight: bold }
.lane, .register, .axis, .operator { text-anchor: middle }
.headline { font-size: 26px }
.heading, .operator { font-size: 18px }
.note { font-size: 16px }
.owner { font-size: 14px }
.lane, .caption { font-size: 11px }
.register, .axis { font-size: 8px; fill: #444 }
"""


def draw(maps: LaneMaps) -> str:
    corners = _arrange(maps.groups)
    ends = [
        (x + _width(group), y + _height(group))
        for group, (x, y) in zip(maps.groups, corners, strict=True)
    ]
    width = max(_MIN_WIDTH, *(x for x, _ in ends)) + 2 * _MARGIN
    characters = int((min(width, _USUAL_WIDTH) - 2 * _MARGIN) / _CHARACTER)

    top = _MARGIN + 56
    shapes = [
        _text(_MARGIN, _MARGIN + 12, escape(maps.title), "note", _GREY),
        _text(_MARGIN, top - 8, escape(maps.headline), "headline"),
    ]
    for line in (line for note in maps.notes for line in textwrap.wrap(note, characters)):
        top += _LINE
        shapes.append(_text(_MARGIN, top, escape(line), "note"))
    top += _LINE
    if products := [group for group in maps.groups if group.product is not None]:
        shapes += _warp(products, top, width - 2 * _MARGIN)
        top += 84
    for group, (x, y) in zip(maps.groups, corners, strict=True):
        shapes += _group(group, _MARGIN + x, top + y)

    height = top + max(y for _, y in ends) + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="DejaVu Sans, Verdana, sans-serif">',
            f"<title>{escape(maps.title)}</title>",
            f"<style>{_STYLE}</style>",
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _arrange(groups: Sequence[Group]) -> list[tuple[int, int]]:
    """Each group's top left corner, like words on lines. Index sets start a line of their own."""
    corners, x, y, bottom = [], 0, 0, 0
    for group, previous in zip(groups, [groups[0], *groups], strict=False):
        if x and (x + _width(group) > _USUAL_WIDTH or len(group.grids) != len(previous.grids)):
            x, y = 0, bottom + _MARGIN
        corners.append((x, y))
        x, bottom = x + _width(group) + _MARGIN, max(bottom, y + _height(group))
    return corners


def _grid_width(grid: Grid) -> int:
    """The width of its cells, or of its caption if that is wider."""
    return max(_CELL * len(grid.places[0]), 6 * len(grid.caption) - _MARGIN)


def _width(group: Group) -> int:
    return max(sum(_grid_width(grid) + _GAP for grid in group.grids), 12 * len(group.heading)) + 12


def _height(group: Group) -> int:
    return _HEADINGS + _CELL * max(len(grid.places) for grid in group.grids) + 12


def _warp(products: Sequence[Group], top: int, width: int) -> list[str]:
    count = sum(len(product.grids[0].lanes) for product in products)
    step = width // count
    shapes = [_text(_MARGIN, top + 14, f"Whose A and B each of the {count} lanes holds", "owner")]
    for number, product in enumerate(products):
        lanes = product.grids[0].lanes
        for lane in lanes:
            x = _MARGIN + lane * step
            shapes += [
                _box(x, top + 22, step, 26, _fill(lane, product)),
                _text(x + step // 2, top + 39, lane, "lane"),
            ]
            if lane - 1 not in lanes:
                label = f"product {number}"
                shapes.append(_text(x + 2, top + 64, label, "owner", _COLOURS[number][0]))
    return shapes


def _group(group: Group, left: int, top: int) -> list[str]:
    colour = _GREY if group.product is None else _COLOURS[group.product][0]
    shapes = [
        f'<rect x="{left}" y="{top}" width="{_width(group)}" height="{_height(group)}" rx="8" '
        f'fill="none" stroke="{colour}" stroke-width="1.5"/>',
        _text(left + 12, top + 28, escape(group.heading), "heading", colour),
    ]
    for grid in group.grids:
        left += _GAP
        if grid.name in _OPERATORS:
            middle = top + _HEADINGS + 2 * _CELL + 6
            shapes.append(_text(left - _GAP + 11, middle, _OPERATORS[grid.name], "operator"))
        shapes += _grid(grid, group, left, top + _HEADINGS)
        if grid.name == "B":  # B is the shortest grid, so the example fits below it.
            below = top + _HEADINGS + _CELL * (len(grid.places) + 1)
            for number, line in enumerate(group.example, 1):
                shapes.append(_text(left, below + number * _LINE, escape(line), "note", colour))
        left += _grid_width(grid)
    return shapes


def _grid(grid: Grid, group: Group, left: int, top: int) -> list[str]:
    middle = _CELL // 2
    shapes = [_text(left - 12, top - 21, escape(grid.caption), "caption")]
    for column in range(len(grid.places[0])):
        shapes.append(_text(left + column * _CELL + middle, top - 4, column, "axis"))
    for row, places in enumerate(grid.places):
        y = top + row * _CELL
        shapes.append(_text(left - 9, y + middle + 3, row, "axis"))
        for column, place in enumerate(places):
            x = left + column * _CELL
            shapes.append(
                _box(x, y, _CELL, _CELL, _fill(place.lane, group))
                + _text(x + middle, y + 13, place.lane, "lane")
                + _text(x + middle, y + 23, place.register, "register")
            )
    return shapes


def _fill(lane: int, group: Group) -> str:
    """Every other run of 16 lanes is darker."""
    return _COLOURS[lane % 4 if group.product is None else group.product][1 + lane // 16 % 2]


def _box(x: int, y: int, width: int, height: int, fill: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{fill}" stroke="#fff"/>'


def _text(x: int, y: int, content: object, style: str, colour: str | None = None) -> str:
    fill = f' fill="{colour}"' if colour else ""
    return f'<text x="{x}" y="{y}" class="{style}"{fill}>{content}</text>'
