"""The planner: one loop ranks the kernel families' candidates, and the best is held against XLA."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from math import gcd
from typing import Any

from jax_mma.isa import CATALOG
from jax_mma.isa.dtypes import BF16, E8M0, S4, S8
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.arithmetic import MAX_INTERVAL_K
from jax_mma.plan.config import Config, GpuConfig
from jax_mma.plan.cpu import CpuConfig
from jax_mma.plan.problem import Layout, Operand, Problem, Ragged, Unsupported
from jax_mma.plan.sm90 import Sm90Config
from jax_mma.plan.warp_mma import WarpMmaConfig, preference

# Where two serve one target, the faster comes first, and the other takes what that one refuses.
FAMILIES: tuple[type[Config], ...] = (Sm90Config, WarpMmaConfig, CpuConfig)

# Some of a config's `choices`, as pairs of name and value.
Pin = tuple[tuple[str, Any], ...]
Ranking = tuple[Config, ...]

_NARROW = 64

# Under this many cycles, a product is bound by its launch, however much of the chip it fills.
_SHORT_CYCLES = 15_000
_MIN_SHARE_OF_SMS = 0.6
_MAX_TILE_OVER_MATRIX = 4
# For the pass that expands a weight: in bytes a cycle for each SM, and the cycles of its launch.
_EXPANSION_RATE = 10
_EXPANSION_LAUNCH = 4000
_MODEL_ERROR = 1.1
# XLA's dense rate over ours, where it has a faster instruction.
_XLA_SPEEDUPS = {"sm_100": 2.5}


@lru_cache(maxsize=512)
def rank(
    problem: Problem, target: Target, instruction: str | None = None, pin: Pin = ()
) -> Ranking:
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


def why_xla_is_faster(config: Config) -> str | None:
    """The cautious default: XLA runs unless our best config has nothing against it."""
    if config.problem.ragged:
        return None  # XLA multiplies every token by every group's matrix.
    if not isinstance(config, GpuConfig) or config.xla_is_faster_because:
        return config.xla_is_faster_because
    a, b = config.problem.a, config.problem.b
    is_compressed = a.layout.blocked or a.scales or a.type.bits < max(b.type.bits, 8)
    return _why_expanding_is_faster(config) if is_compressed else _why_not_dense(config)


def _why_not_dense(config: GpuConfig) -> str | None:
    problem, sms = config.problem, config.target.sms
    if config.target.name in _XLA_SPEEDUPS:
        return f"the kernel does not use the fastest instructions of {config.target.name}"

    tile = config.tile_m * config.tile_n * config.tile_k
    used = min(problem.m, config.tile_m) * min(problem.k, config.tile_k)
    used *= min(max(problem.n, 16), config.tile_n)  # No instruction gains by fewer columns.
    if problem.batch_size > 1 and tile >= _MAX_TILE_OVER_MATRIX * used:
        return "each of these small matrices would fill little of a tile"

    b_is_padded = (config.b.mn, config.b.k) != (problem.n, problem.k)
    if config.a != problem.a or (b_is_padded and problem.n > problem.m):
        return "the kernel needs a padded copy of the weight, to align its contiguous axis"

    ctas = config.cluster_tiles * config.cluster_ctas
    if ctas < _MIN_SHARE_OF_SMS * sms and config.cycles > _SHORT_CYCLES:
        return f"the kernel would keep only {ctas} of {sms} SMs busy"
    return None


def _why_expanding_is_faster(config: GpuConfig) -> str | None:
    """XLA's product of the expanded A is taken to cost what our own would."""
    problem, target = config.problem, config.target
    a, b = problem.a, problem.b
    # XLA keeps scaled values exact, and only a power of two leaves them within bf16.
    exact_in_bf16 = a.scales and a.scales.type == E8M0 and b.type.significant_bits <= 8
    if problem.n <= _NARROW or b.scales or b.layout.blocked or (a.scales and not exact_in_bf16):
        return None
    if a.type.bits > 16 or b.type.bits > 16:
        return None
    is_native = not a.scales and (
        b.type.bits > 8 or a.type == b.type or (a.type, b.type) == (S4, S8)
    )
    element = b.type if is_native and b.type.bits >= 8 else BF16
    dense_a = Operand(element, Layout.K_MAJOR, a.mn, a.k, a.batch_strides, is_paired=a.is_paired)
    try:
        dense = rank(replace(problem, a=dense_a, b=replace(b, type=element)), target)[0]
    except Unsupported:
        return None
    assert isinstance(dense, GpuConfig)

    rows = problem.matrices(a) * a.mn * (2 if a.is_paired else 1)
    moved = a.nbytes(rows, a.k) + dense_a.nbytes(rows, a.k)
    expansion = _EXPANSION_LAUNCH + moved / (_EXPANSION_RATE * target.sms)
    xla = expansion + dense.cycles / _XLA_SPEEDUPS.get(target.name, 1)
    if config.cycles > _MODEL_ERROR * xla:
        return f"{problem.n} tokens repay expanding the weight once"
    return None


def _orientations(problem: Problem) -> list[Problem]:
    """The problem and its transpose, as far as a kernel can take them, the usual one first.

    A is usually the operand along which the output is contiguous, as the weight is in `x @ w`,
    unless that one is narrow. Swapping whenever n exceeds m would double the binaries for nothing.
    """
    usual = problem if problem.output_m_major else problem.swapped()
    both = [usual, usual.swapped()]
    if usual.m <= _NARROW and usual.m < usual.n:
        both.reverse()
    # The weights of a gate or of groups are A, whatever their size.
    both = [each for each in both if each.ragged is not Ragged.M and not each.b.is_paired]
    possible = [each for each in both if _can_be_b(each.b, each.a)]
    if not possible:
        raise Unsupported(
            "a kernel takes zero points and group scales on the sparse operand, or on one of two "
            "dense ones; the other may only have scales, in groups that end where those do"
        )
    return possible


def _can_be_b(b: Operand, a: Operand) -> bool:
    """Only A's codes are adjusted by a kernel, and B's scales are applied together with A's."""
    needs_conversion = b.sparse or b.has_zero_points or b.holds_codes
    if b.scales and (not a.scales or b.group_size % gcd(a.group_size, MAX_INTERVAL_K)):
        return False
    return not needs_conversion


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
