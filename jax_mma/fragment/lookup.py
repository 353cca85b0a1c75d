"""Finds an instruction of the catalog by its name, or by its shape and types."""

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
    device has, then a dense one, and then the one with the widest accumulator.
    """
    named = instructions_named(name)
    if not named:
        raise ValueError(
            f"No instruction is called {name!r}. The nearest name is {nearest_names(name)[0]!r}, "
            "and `jax-mma layout` lists them all."
        )
    dtypes = (a_dtype, a_dtype if b_dtype is None else b_dtype, c_dtype)
    fitting = [
        each
        for each in isa.instructions(target)
        if each in named and sparse in (None, each.sparse) and _has_types(each, dtypes)
    ]
    if not fitting:
        known = "; ".join(f"{each.name} on {', '.join(each.targets)}" for each in named)
        raise ValueError(
            f"No form of {name} has these types, sparsity and target. Use one of: {known}."
        )
    if len(fitting) > 1:
        here = current_device().target.name
        fitting = [each for each in fitting if here in each.targets] or fitting
        fitting = [each for each in fitting if not each.sparse] or fitting
        fitting = [each for each in fitting if each.c_type.bits >= 32] or fitting
    if len(fitting) > 1:
        raise ValueError(
            f"{name} can mean {', '.join(each.name for each in fitting)}. Use one of these names, "
            "or give fragment.instruction the types and the target."
        )
    return fitting[0]


def resolve(named: Instruction | str) -> Instruction:
    if not isinstance(named, Instruction | str):
        raise TypeError(
            f"The instruction is of type {type(named).__name__}. Pass one of jax_mma.isa or its "
            "name, after the array."
        )
    return instruction(named) if isinstance(named, str) else named


def instructions_named(name: str) -> list[Instruction]:
    return [each for each in isa.instructions() if name in (each.name, each.shape_name)]


def nearest_names(name: str) -> list[str]:
    names = {known for each in isa.instructions() for known in (each.name, each.shape_name)}
    return get_close_matches(str(name), sorted(names), cutoff=0)


def _has_types(candidate: Instruction, dtypes: tuple[DTypeLike | None, ...]) -> bool:
    types = (candidate.a_type, candidate.b_type, candidate.c_type)
    return all(
        dtype is None or np.dtype(dtype).name == element.stored.name
        for dtype, element in zip(dtypes, types, strict=True)
    )
