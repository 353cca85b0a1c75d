"""Picks the kernel family for a problem, and resolves a pinned instruction."""

from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache

from jax_mma import isa
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan import hopper, tiled
from jax_mma.plan.config import Plan
from jax_mma.plan.problem import Layout, Problem, Unsupported
from jax_mma.plan.tiling import Tiling


@lru_cache(maxsize=4096)
def select(
    problem: Problem, target: Target, instruction: str | None = None, tiling: Tiling | None = None
) -> Plan:
    """Raises Unsupported if no kernel fits."""
    if instruction is None:
        rows = [row for row in isa.instructions() if target.name in row.targets]
    else:
        rows = _pinned(instruction, problem, target)
    if not rows:
        raise Unsupported(f"jax_mma has no kernel for {target}")

    warpgroup_rows = [row for row in rows if row.family == "wgmma"]
    warp_rows = [row for row in rows if row.family != "wgmma"]
    if not warp_rows or (warpgroup_rows and tiling):
        return replace(hopper.plan(problem, target, warpgroup_rows, tiling), pin=instruction)
    if warpgroup_rows:
        with suppress(Unsupported):  # f64, or groups too small for the sparse instructions
            return hopper.plan(problem, target, warpgroup_rows, None)
    plan = tiled.plan(problem, target, warp_rows, tiling, pinned=instruction is not None)
    return replace(plan, pin=instruction)


def _pinned(name: str, problem: Problem, target: Target) -> list[Instruction]:
    rows = [row for row in isa.instructions() if name in (row.name, row.shape_name)]
    if not rows:
        names = {each for row in isa.instructions() for each in (row.name, row.shape_name)}
        nearest = get_close_matches(str(name), sorted(names), n=1, cutoff=0)[0]
        raise Unsupported(
            f"no instruction is called {name!r}, on {target} or elsewhere; the nearest name is "
            f"{nearest!r}, and jax_mma.isa.instructions(target) lists them all"
        )
    types = {problem.a.type, problem.b.type}
    typed = [row for row in rows if {row.a_type.stored, row.b_type.stored} == types]
    if not typed:
        raise Unsupported(
            f"{name} does not multiply {problem.a.type} by {problem.b.type} on {target} or "
            "elsewhere, and a pin never widens the operands"
        )
    available = [row for row in typed if target.name in row.targets]
    if not available:
        targets = ", ".join(dict.fromkeys(each for row in typed for each in row.targets))
        successor = _successor(typed[0], target)
        remedy = (
            f"its successor there is {successor.name} ({successor.shape_name})"
            if successor
            else "nothing there takes these types as they are"
        )
        raise Unsupported(
            f"{target} lacks {name} for these types, which only {targets} have; {remedy}"
        )
    if all(row.sparse for row in available) and Layout.SPARSE not in (
        problem.a.layout,
        problem.b.layout,
    ):
        raise Unsupported(f"{name} needs a sparse operand, which jax_mma.prune makes")
    return available


def _successor(missing: Instruction, target: Target) -> Instruction | None:
    """For the same types: the same tile and blocks with the nearest depth, or else the best."""

    def distance(row: Instruction) -> tuple[float, ...]:
        same_tile = (row.m, row.n, row.blocks) == (missing.m, missing.n, missing.blocks)
        differences = (
            row.sparse != missing.sparse,
            row.c_type != missing.c_type,
            row.family != missing.family,
            not same_tile,
        )
        return *differences, same_tile * abs(row.k - missing.k), *tiled.preference(row)

    types = missing.a_type.stored, missing.b_type.stored
    rows = [
        row
        for row in isa.instructions()
        if target.name in row.targets and (row.a_type.stored, row.b_type.stored) == types
    ]
    return min(rows, key=distance, default=None)
