"""How a pair of types is multiplied with the instructions at hand.

Every conversion chosen here is exact, except that f32 is cut to the precision that was asked for,
and that the default precision lets `with_scaled_codes` round a weight to bf16.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_mma.isa.dtypes import (
    BF16,
    E5M2,
    E5M2_FNUZ,
    E8M0,
    F16,
    F32,
    F64,
    S4,
    S8,
    TF32,
    U4,
    NumberType,
)
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.problem import Operand, Precision, Problem, Unsupported, ceil_div

_SIGNIFICANT_BITS = {
    Precision.BF16: 8,
    Precision.BF16_X3: 16,
    Precision.F32: 24,
    Precision.BF16_X9: 24,
}

# fp8 sums lose the terms that are 2^13 times smaller than the largest, and f32 holds only this many
# products of 8-bit integers exactly. So accumulators are promoted at least this often.
MAX_INTERVAL_K = 128

# Up to this many tokens a product waits for memory, and exact scales cost little.
MAX_TOKENS_WITH_EXACT_SCALES = 64

# Codes are converted in pairs, which in a 2:4 operand stand for so many elements of one group.
_QUAD = 4


class Arithmetic(NamedTuple):
    """The types that the instruction gets. An f32 operand may be a sum of several bf16 parts."""

    a_type: NumberType
    b_type: NumberType
    a_parts: int = 1
    b_parts: int = 1
    max_order: int = 0  # Parts i and j are multiplied if i + j is at most this.
    # Whether each interval's accumulators leave the matrix unit, for ordinary arithmetic to add up.
    promotes: bool = False
    # Whether A's codes take over their scales' powers of two as they are converted, so that their
    # sums cannot overflow before the scaled sums would.
    folds_powers: bool = False
    mma_scales: bool = False  # whether the instruction applies both operands' group scales itself
    scales_codes: bool = False  # whether A's codes meet their group scales as they are converted

    @property
    def products(self) -> int:
        """How many instructions stand for one."""
        orders = [i + j for i in range(self.a_parts) for j in range(self.b_parts)]
        return sum(order <= self.max_order for order in orders)


def choose_arithmetic(
    problem: Problem, target: Target, instructions: Sequence[Instruction]
) -> tuple[Arithmetic, list[Instruction]]:
    """The best arithmetic that any of `instructions` can do, and those that can do it."""
    a = problem.a
    if (a.has_zero_points or a.holds_codes) and a.group_size % _QUAD:
        raise Unsupported(f"the group size must be a multiple of {_QUAD}")
    if a.has_zero_points and a.type.bits > 8:
        raise Unsupported(f"no kernel subtracts zero points from {a.type}")
    accepts_short_sums = problem.precision in (Precision.DEFAULT, Precision.FAST_FP8)
    too_deep: list[Instruction] = []
    for arithmetic in _fastest_first(problem, target, instructions):
        typed = [
            each
            for each in instructions
            if (each.a_type, each.b_type) == (arithmetic.a_type, arithmetic.b_type)
            and (accepts_short_sums or not each.short_sums)
        ]
        if fitting := [each for each in typed if _takes_scales(each, problem)]:
            return arithmetic._replace(mma_scales=True), fitting
        # Any other scale applies to whole instructions.
        if fitting := [each for each in typed if a.group_size % each.k == 0]:
            return arithmetic._replace(
                promotes=_promotes(problem, arithmetic, fitting[0]),
                folds_powers=a.holds_codes and arithmetic.a_type != F16,
            ), fitting
        too_deep = typed or too_deep
    if too_deep:
        multiple = min(each.k for each in too_deep)
        raise Unsupported(f"the group size must be a multiple of {multiple}")
    native = ", ".join(dict.fromkeys(each.a_type.name for each in instructions))
    raise Unsupported(
        f"no instruction here multiplies {problem.a.type.name} by {problem.b.type.name} with "
        f"{problem.precision.value}; they take {native}, and the narrower types that those hold"
    )


def with_scaled_codes(problem: Problem, arithmetic: Arithmetic, tile_n: int) -> Arithmetic:
    """Moves A's group scales from the sums to the codes where it may, which spares promotion.

    It may where bf16 holds each scaled code exactly. At the default precision a wide tile may also
    round them, once. f16 lacks the range for either.
    """
    a, b = problem.a, problem.b
    if not a.scales or a.type.bits > 8 or b.scales or {b.type, arithmetic.a_type} != {BF16}:
        return arithmetic
    is_wide = min(problem.n, tile_n) > MAX_TOKENS_WITH_EXACT_SCALES
    if not is_exact_in_bf16(a) and not (is_wide and problem.precision is Precision.DEFAULT):
        return arithmetic
    return arithmetic._replace(promotes=False, folds_powers=False, scales_codes=True)


def is_exact_in_bf16(operand: Operand) -> bool:
    """Whether bf16 has the bits for each code times its group's scale."""
    assert operand.scales
    code, scale = operand.type, operand.scales.type
    code_bits = code.bits if operand.has_zero_points else code.significant_bits
    return scale == E8M0 or code_bits + scale.significant_bits <= BF16.significant_bits


def _takes_scales(instruction: Instruction, problem: Problem) -> bool:
    return bool(instruction.scale_k) and all(
        scales and scales.type == E8M0 and scales.group_size % instruction.scale_k == 0
        for scales in (problem.a.scales, problem.b.scales)
    )


def _promotes(problem: Problem, arithmetic: Arithmetic, instruction: Instruction) -> bool:
    # AMD's sums are short only within an instruction, which promotion cannot mend.
    short = instruction.short_sums and not instruction.builtin
    loses_bits = short and problem.precision is Precision.DEFAULT
    # Most matrix units truncate at every addition, which would waste the lower parts. CDNA rounds.
    wastes_parts = arithmetic.max_order > 0 and instruction.family != "mfma"
    changes_kind = instruction.c_type.integer != problem.sum_type.integer
    return loses_bits or wastes_parts or changes_kind or problem.a.scales is not None


def _fastest_first(
    problem: Problem, target: Target, instructions: Sequence[Instruction]
) -> Iterator[Arithmetic]:
    a, b, precision = problem.a.type, problem.b.type, problem.precision
    wide_types = {each for each in (a, b) if each.bits > 8}
    if F64 in wide_types:
        yield Arithmetic(a, b)
        return
    if not wide_types:
        # An 8-bit code less its zero point needs nine bits.
        if not (problem.a.has_zero_points and a.bits == 8):
            yield Arithmetic(S8 if a in (S4, U4) else a, S8 if b in (S4, U4) else b)
        # Widening to f16 takes the fewest instructions. But there the smallest e5m2 values are
        # subnormal, and gfx90a would flush them.
        if not {a, b} & {E5M2, E5M2_FNUZ}:
            yield Arithmetic(F16, F16)
    # bf16 and f16 each hold every value of every narrower type.
    if wide_types <= {BF16}:
        yield Arithmetic(BF16, BF16)
    # f16's subnormals begin at 6e-5, which gradients often stay under.
    would_flush = target.flushes_f16 and F16 in wide_types and not precision.allows_f16
    if wide_types <= ({F16, F32} if precision.allows_f16 else {F16}) and not would_flush:
        yield Arithmetic(F16, F16)
    if F32 in wide_types or len(wide_types) > 1 or would_flush:
        in_parts = _in_bf16_parts(a, b, precision)
        if in_parts.products == 1:
            yield in_parts
        if precision.allows_tf32 or F32 not in wide_types:
            yield Arithmetic(TF32, TF32)
        # Parts cost a pass and smaller tiles, so their products must be much faster.
        if 4 * in_parts.products <= _bf16_speedup(instructions):
            yield in_parts
        yield Arithmetic(F32, F32)
        yield in_parts
    if would_flush and wide_types == {F16}:
        yield Arithmetic(F16, F16)  # Only a pin leaves nothing else.


def _bf16_speedup(instructions: Sequence[Instruction]) -> float:
    """Over f32 instructions, or 0 where there are none."""

    def best_rate(element: NumberType) -> float:
        return max((each.rate for each in instructions if each.a_type == element), default=0)

    return best_rate(BF16) / best_rate(F32) if best_rate(F32) else 0


def _in_bf16_parts(a: NumberType, b: NumberType, precision: Precision) -> Arithmetic:
    wanted_bits = _SIGNIFICANT_BITS.get(precision, TF32.significant_bits)

    def parts(bits: int) -> int:
        return ceil_div(min(bits, wanted_bits), BF16.significant_bits)

    a_parts, b_parts = parts(a.significant_bits), parts(b.significant_bits)
    max_order = a_parts + b_parts - 2
    if precision is not Precision.BF16_X9:
        max_order = min(max_order, parts(wanted_bits) - 1)
    return Arithmetic(BF16, BF16, a_parts, b_parts, max_order)
