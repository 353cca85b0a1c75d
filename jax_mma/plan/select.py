"""The planner: one loop that ranks the candidates of the kernel families."""

from collections.abc import Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from jax_mma.isa import CATALOG
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.config import Config
from jax_mma.plan.cpu import CpuConfig
from jax_mma.plan.problem import Problem, Unsupported
from jax_mma.plan.sm90 import Sm90Config
from jax_mma.plan.warp_mma import WarpMmaConfig, preference

# Where two serve one target, the faster comes first, and the other takes what that one refuses.
FAMILIES: tuple[type[Config], ...] = (Sm90Config, WarpMmaConfig, CpuConfig)

# Some of a config's `choices`, as pairs of name and value.
Pin = tuple[tuple[str, Any], ...]

_NARROW = 64


@lru_cache(maxsize=512)
def rank(
    problem: Problem, target: Target, instruction: str | None = None, pin: Pin = ()
) -> tuple[Config, ...]:
    """The legal configs, the best first. Raises Unsupported if there is none.

    The ranking depends on nothing but the arguments, so every host arrives at the same one.
    """
    if instruction is None:
        instructions = [each for each in CATALOG if target.name in each.targets]
    else:
        instructions = _pinned_instructions(instruction, problem, target)
    orientations = _orientations(problem)

    refusal = Unsupported(f"jax_mma has no kernel for {target.name}")
    if instructions:
        refusal = Unsupported(f"no legal tiling fits {dict(pin) or 'this product'}")
    for family in FAMILIES:
        ranked, refusals = [], []
        for unusual, oriented in enumerate(orientations):
            try:
                candidates = list(
                    family.candidates(oriented, target, instructions, pinned=bool(pin))
                )
            except Unsupported as reason:
                refusals.append(reason)
                continue
            copied = _copied_rows(candidates[0][1]) if candidates else 0
            ranked += [
                ((copied, unusual, cost), config)
                for cost, config in candidates
                if set(pin) <= config.choices.items()
            ]
        if ranked:
            return tuple(config for _, config in sorted(ranked, key=lambda each: each[0]))
        refusal = refusals[0] if refusals else refusal
    raise refusal


def _orientations(problem: Problem) -> list[Problem]:
    """The problem and its transpose, as far as a kernel can take them, the usual one first.

    A is usually the operand along which the output is contiguous, as the weight is in `x @ w`,
    unless that one is narrow. Swapping whenever n exceeds m would double the binaries for nothing.
    """
    usual = problem if problem.output_m_major else problem.swapped()
    both = [usual, usual.swapped()]
    if usual.m <= _NARROW and usual.m < usual.n:
        both.reverse()
    possible = [each for each in both if not each.b.sparse and not each.b.scales]
    if not possible:
        raise Unsupported(
            "a kernel takes group scales only on the sparse operand, or on one of two dense ones"
        )
    return possible


def _copied_rows(config: Config) -> int:
    """A kernel converts A itself, but B needs a pass, which should be small."""
    problem, b = config.problem, config.b
    is_copied = (b.type, b.layout) != (problem.b.type, problem.b.layout)
    return problem.matrices(b) * problem.n if is_copied else 0


def _pinned_instructions(name: str, problem: Problem, target: Target) -> list[Instruction]:
    named = [each for each in CATALOG if name in (each.name, each.shape_name)]
    if not named:
        names = {spelling for each in CATALOG for spelling in (each.name, each.shape_name)}
        [nearest] = get_close_matches(name, sorted(names), n=1, cutoff=0)
        raise Unsupported(
            f"no instruction is called {name!r}, on {target} or elsewhere; the nearest name is "
            f"{nearest!r}, and jax_mma.isa.instructions(target) lists them all"
        )
    types = {problem.a.type, problem.b.type}
    typed = [each for each in named if {each.a_type.stored, each.b_type.stored} == types]
    if not typed:
        raise Unsupported(
            f"{name} does not multiply {problem.a.type} by {problem.b.type} on {target} or "
            "elsewhere, and a pin never widens the operands"
        )
    available = [each for each in typed if target.name in each.targets]
    if not available:
        raise Unsupported(_missing_instruction(name, typed, target))
    if all(each.sparse for each in available) and not (problem.a.sparse or problem.b.sparse):
        raise Unsupported(f"{name} needs a sparse operand, which jax_mma.prune makes")
    return available


def _missing_instruction(name: str, elsewhere: Sequence[Instruction], target: Target) -> str:
    """Names the successor for the same types: the same tile with the nearest K, or the best."""
    missing = elsewhere[0]

    def distance(other: Instruction) -> tuple[float, ...]:
        same_tile = (other.m, other.n, other.blocks) == (missing.m, missing.n, missing.blocks)
        return (
            other.sparse != missing.sparse,
            other.c_type != missing.c_type,
            other.family != missing.family,
            not same_tile,
            abs(other.k - missing.k) if same_tile else 0,
            *preference(other),
        )

    types = missing.a_type.stored, missing.b_type.stored
    here = [each for each in CATALOG if target.name in each.targets]
    typed = [each for each in here if (each.a_type.stored, each.b_type.stored) == types]
    remedy = "nothing there takes these types as they are"
    if successor := min(typed, key=distance, default=None):
        remedy = f"its successor there is {successor.name} ({successor.shape_name})"
    targets = ", ".join(dict.fromkeys(other for each in elsewhere for other in each.targets))
    return f"{target} lacks {name} for these types, which only {targets} have; {remedy}"
