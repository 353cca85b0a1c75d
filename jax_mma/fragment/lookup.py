"""Finds a row of the catalog by its name, or by its shape and types."""

from difflib import get_close_matches

import numpy as np
from jax.typing import DTypeLike

from jax_mma import isa
from jax_mma.isa.instruction import Instruction
from jax_mma.runtime.device import current_device


def instruction(
    name: str,
    a_dtype: DTypeLike | None = None,
    b_dtype: DTypeLike | None = None,
    c_dtype: DTypeLike | None = None,
    *,
    sparse: bool | None = None,
    target: str | None = None,
) -> Instruction:
    """The one instruction with this catalog name or Accera shape, such as "M32xN32xK8_B1".

    B has A's type unless it is given. Of several that fit, this takes the one that the current
    device has, then a dense one, and then the one with the widest sums.
    """
    named = rows_named(name)
    if not named:
        raise ValueError(
            f"No instruction is called {name!r}. The nearest name is {nearest_names(name)[0]!r}, "
            "and `jax-mma layout` lists them all."
        )
    dtypes = (a_dtype, a_dtype if b_dtype is None else b_dtype, c_dtype)
    rows = [
        row
        for row in isa.instructions(target)
        if row in named and sparse in (None, row.sparse) and _has_types(row, dtypes)
    ]
    if not rows:
        known = "; ".join(f"{row.name} on {', '.join(row.targets)}" for row in named)
        raise ValueError(
            f"No form of {name} has these types, sparsity and target. Use one of: {known}."
        )
    if len(rows) > 1:
        here = current_device().target.name
        rows = [row for row in rows if here in row.targets] or rows
        rows = [row for row in rows if not row.sparse] or rows
        rows = [row for row in rows if row.c_type.bits >= 32] or rows
    if len(rows) > 1:
        raise ValueError(
            f"{name} can mean {', '.join(row.name for row in rows)}. Use one of these names, or "
            "give fragment.instruction the types and the target."
        )
    return rows[0]


def resolve(named: Instruction | str) -> Instruction:
    if not isinstance(named, Instruction | str):
        raise TypeError(
            f"The instruction is of type {type(named).__name__}. Pass a row of jax_mma.isa or its "
            "name, after the array."
        )
    return instruction(named) if isinstance(named, str) else named


def rows_named(name: str) -> list[Instruction]:
    return [row for row in isa.instructions() if name in (row.name, row.shape_name)]


def nearest_names(name: str) -> list[str]:
    names = {each for row in isa.instructions() for each in (row.name, row.shape_name)}
    return get_close_matches(str(name), sorted(names), cutoff=0)


def _has_types(row: Instruction, dtypes: tuple[DTypeLike | None, ...]) -> bool:
    types = (row.a_type, row.b_type, row.c_type)
    return all(
        dtype is None or np.dtype(dtype).name == element.stored.name
        for dtype, element in zip(dtypes, types, strict=True)
    )
