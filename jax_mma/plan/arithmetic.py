"""How a pair of types is multiplied on matrix units that have bf16, f16, OCP fp8 and 8-bit integers.

Every conversion chosen here is exact, except that f32 is cut to the precision that was asked for.
"""

from dataclasses import dataclass

from jax_mma.isa.dtypes import BF16, E4M3, E5M2, F16, F32, S4, S8, NumberType
from jax_mma.plan.problem import Precision, ceil_div

_NATIVE_FP8 = (E4M3, E5M2)

_SIGNIFICANT_BITS = {
    Precision.BF16: 8,
    Precision.BF16_X3: 16,
    Precision.F32: 24,
    Precision.BF16_X9: 24,
}


@dataclass(frozen=True)
class Arithmetic:
    weight_type: NumberType
    token_type: NumberType
    weight_parts: int = 1
    token_parts: int = 1
    finest_grade: int = 0  # parts i and j are multiplied if i + j is at most this
    promotes: bool = False  # short sums leave the matrix unit, to be added up in f32

    @property
    def products(self) -> int:
        return sum(
            i + j <= self.finest_grade
            for i in range(self.weight_parts)
            for j in range(self.token_parts)
        )


def arithmetic_for(
    weight: NumberType, tokens: NumberType, precision: Precision, *, eight_bit_allowed: bool
) -> Arithmetic:
    if eight_bit_allowed and weight.integer and tokens.integer:
        return Arithmetic(S8 if weight == S4 else weight, S8 if tokens == S4 else tokens)
    if eight_bit_allowed and weight in _NATIVE_FP8 and tokens in _NATIVE_FP8:
        if precision is Precision.FAST_FP8:
            return Arithmetic(weight, tokens)
        if precision is Precision.DEFAULT:
            return Arithmetic(weight, tokens, promotes=True)

    # bf16 and f16 each hold every value of every narrower type.
    wide_types = {each for each in (weight, tokens) if each.bits > 8}
    if wide_types <= {BF16}:
        return Arithmetic(BF16, BF16)
    if wide_types == {F16} or (precision is Precision.F16 and wide_types <= {F16, F32}):
        return Arithmetic(F16, F16)
    return _in_bf16_parts(weight, tokens, precision)


def _in_bf16_parts(weight: NumberType, tokens: NumberType, precision: Precision) -> Arithmetic:
    wanted_bits = _SIGNIFICANT_BITS.get(precision, F16.significant_bits)  # tf32 has as many as f16

    def parts(bits: int) -> int:
        return ceil_div(min(bits, wanted_bits), BF16.significant_bits)

    weight_parts, token_parts = parts(weight.significant_bits), parts(tokens.significant_bits)
    finest_grade = weight_parts + token_parts - 2
    if precision is not Precision.BF16_X9:
        finest_grade = min(finest_grade, parts(wanted_bits) - 1)
    return Arithmetic(BF16, BF16, weight_parts, token_parts, finest_grade, finest_grade > 0)
