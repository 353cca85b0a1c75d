"""Vendors' tables, from the folder that JAX_MMA_REFERENCE_DATA names. Tests skip without it."""

import csv
import gzip
import os
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

Layout = dict[tuple[int, int], tuple[int, int]]


def nvidia_layout(file_stem: str, atom: str, operand: str) -> Layout:
    """Maps (thread, value) to (row, column) for one operand of one of CuTe's instructions."""
    root = os.environ.get("JAX_MMA_REFERENCE_DATA")
    if not root:
        pytest.skip("JAX_MMA_REFERENCE_DATA does not name the folder with the vendors' tables")
    return dict(
        _read_layouts(Path(root, "layouts", "nvidia", f"{file_stem}.csv.gz"))[atom, operand]
    )


@cache
def _read_layouts(path: Path) -> dict[tuple[str, str], Layout]:
    layouts: dict[tuple[str, str], Layout] = defaultdict(dict)
    with gzip.open(path, "rt", newline="") as file:
        for entry in csv.DictReader(file):
            thread, value, row, column = (
                int(entry[key]) for key in ("thread", "value", "row", "col")
            )
            layouts[entry["atom"], entry["operand"]][thread, value] = row, column
    return dict(layouts)
