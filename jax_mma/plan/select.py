"""Picks the kernel family for a target, and resolves a pinned instruction."""

from difflib import get_close_matches
from functools import lru_cache

from jax_mma import isa
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan import hopper
from jax_mma.plan.config import Plan, Tiling
from jax_mma.plan.problem import Problem, Unsupported


@lru_cache(maxsize=4096)
def select(
    problem: Problem, target: Target, instruction: str | None = None, tiling: Tiling | None = None
) -> Plan:
    """Raises Unsupported if no kernel fits."""
    pinned = None if instruction is None else _pinned(instruction, problem, target)
    if target.name != "sm_90":
        raise Unsupported(f"jax_mma has no kernel for {target}")
    return hopper.plan(problem, target, pinned, tiling)


def _pinned(name: str, problem: Problem, target: Target) -> frozenset[Instruction]:
    rows = [row for row in isa.instructions() if name in (row.name, row.shape_name)]
    if not rows:
        names = {each for row in isa.instructions() for each in (row.name, row.shape_name)}
        nearest = get_close_matches(name, sorted(names), n=1, cutoff=0)[0]
        raise Unsupported(
            f"no instruction is called {name!r}, on {target} or elsewhere; the nearest name is "
            f"{nearest!r}, and jax_mma.isa.instructions(target) lists them all"
        )
    available = [row for row in rows if target.name in row.targets]
    if not available:
        targets = sorted({each for row in rows for each in row.targets})
        raise Unsupported(f"{target} lacks {name}, which exists only on {', '.join(targets)}")

    types = {problem.a.type, problem.b.type}
    fitting = frozenset(row for row in available if {row.a_type, row.b_type} == types)
    if not fitting:
        raise Unsupported(
            f"{name} does not multiply {problem.a.type} by {problem.b.type}, and a pin never widens "
            "the operands"
        )
    return fitting
