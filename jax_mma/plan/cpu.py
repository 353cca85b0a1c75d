"""The family of the 2:4 kernel for CPUs, csrc/cpu. A is the weight, and B holds the tokens."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from jax_mma.isa.dtypes import BF16, E4M3, E5M2, F16, F32, S4, S8, S32, NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.config import Config
from jax_mma.plan.problem import Layout, Operand, Problem, Unsupported, block_values


class InstructionSet(NamedTuple):
    """One build of the kernel."""

    name: str
    lanes: int  # the rows of a tile
    tile_n: int
    has_dot_products: bool = False  # of bf16 pairs, and of four 8-bit integers
    # Each tile along N decodes A anew, so beyond this it pays to copy fp8 to bf16.
    max_fp8_n: int = 128


INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet("avx512_bf16", lanes=16, tile_n=16, has_dot_products=True),
        InstructionSet("avx512", lanes=16, tile_n=16),
        InstructionSet("avx2", lanes=8, tile_n=8),
        InstructionSet("portable", lanes=4, tile_n=8, max_fp8_n=0),
    )
}

WEIGHT_TYPES = (BF16, F16, F32, E4M3, E5M2, S8, S4)

# Decoding a vector of weights costs about as much as multiplying it by this many tokens.
_DECODING_IN_TOKENS = 3
# A thread repays its waking with about this many vector multiplications.
_MIN_WORK_PER_THREAD = 30_000

# Beyond these token counts it pays to expand the weight, for arithmetic that XLA has and we lack.
_MAX_N_IN_PORTABLE_CODE = 16
_MAX_INTEGER_N_IN_F32 = 64


@dataclass(frozen=True, kw_only=True)
class CpuConfig(Config):
    family = "cpu"

    instruction_set: InstructionSet

    @classmethod
    def candidates(
        cls, problem: Problem, target: Target, instructions: Sequence[Instruction], *, pinned: bool
    ) -> Iterator[tuple[float, Self]]:
        if target.name != "cpu":
            return
        if not problem.a.sparse:
            raise Unsupported(
                "the CPU kernel needs an operand that is 2:4 along the contracted axis, and leaves "
                "dense products to XLA"
            )
        if problem.b.scales:
            raise Unsupported("the CPU kernel takes group scales only on the sparse operand")
        if target.vectors is None:
            reason = "the CPU extension is missing or out of date, so install jax_mma again"
            warnings.warn(f"Sparse products are slow: {reason}.", RuntimeWarning, stacklevel=1)
            raise Unsupported(reason)
        config = cls(
            problem=problem, target=target, instruction_set=INSTRUCTION_SETS[target.vectors]
        )
        a = config.a
        if a.type not in WEIGHT_TYPES:
            known = ", ".join(map(str, WEIGHT_TYPES))
            raise Unsupported(f"the CPU kernel takes no {a.type} weights, only {known}")
        if a.has_zero_points or a.k % (a.group_size or 1):
            raise Unsupported("the CPU kernel takes no zero points or short last group")
        if a.group_size % _min_group_size(a.type):
            raise Unsupported(
                f"the CPU kernel needs {a.type} scaled in groups of a multiple of "
                f"{_min_group_size(a.type)}, not {a.group_size}"
            )
        yield config._work, config

    @property
    def a(self) -> Operand:
        """A narrow float that the kernel does not read is widened, which beats expanding it."""
        a = self.problem.a
        readable = (
            a.type in WEIGHT_TYPES
            and a.group_size % _min_group_size(a.type) == 0
            and self.problem.n <= self.instruction_set.max_fp8_n
        )
        widens = a.type.bits <= 8 and not a.type.integer and not readable
        scales = a.scales and a.scales._replace(type=F32, layout=Layout.MN_MAJOR, group_rows=1)
        return replace(a, type=BF16 if widens else a.type, scales=scales)

    @property
    def b(self) -> Operand:
        return replace(self.problem.b, type=self._b_type, layout=Layout.K_MAJOR)

    @property
    def _b_type(self) -> NumberType:
        """The narrowest that the kernel has arithmetic for, and that holds both operands."""
        if not self.instruction_set.has_dot_products:
            return F32
        narrow = S8 if self.problem.sum_type == S32 else BF16
        bits = max(self.a.type.significant_bits, self.problem.b.type.significant_bits)
        return narrow if bits <= narrow.significant_bits else F32

    @property
    def kernel_problem(self) -> Problem:
        problem = replace(self.problem, output_m_major=True)
        # A pass of XLA's only to round the sums would take as long as a small layer's product.
        only_rounds = len(problem.epilogue) == 1 and problem.output_type == BF16
        return problem if only_rounds and problem.sum_type == F32 else problem.without_epilogue()

    @property
    def _work(self) -> int:
        """In vector multiplications."""
        problem = self.problem
        values_per_vector = self.instruction_set.lanes * 32 // self._b_type.bits
        vectors = problem.batch_size * problem.m * problem.k // 2 // values_per_vector
        return vectors * (problem.n + _DECODING_IN_TOKENS)

    @property
    def max_threads(self) -> int:
        return max(1, self._work // _MIN_WORK_PER_THREAD)

    @property
    def xla_is_faster_because(self) -> str | None:
        name, n = self.instruction_set.name, self.problem.n
        if name == "portable" and n > _MAX_N_IN_PORTABLE_CODE:
            lack = "has no shuffle instruction"
        elif (self._b_type, self.problem.sum_type) == (F32, S32) and n > _MAX_INTEGER_N_IN_F32:
            lack = "multiplies these integers as f32"
        else:
            return None
        return f"the {name} kernel {lack}, and {n} tokens repay expanding the weight"

    @property
    def summary(self) -> dict[str, str]:
        arithmetic = {F32: "f32 multiply-adds", BF16: "bf16 dot products", S8: "int8 dot products"}
        threads = "one thread" if self.max_threads == 1 else "XLA's threads"
        return {
            "vectors": self.instruction_set.name,
            "tile": f"{self.instruction_set.lanes} rows by up to {self.instruction_set.tile_n} "
            f"tokens, in {arithmetic[self._b_type]}, on {threads}",
        }


def _min_group_size(weight: NumberType) -> int:
    """The least that can have its own scale. The kernel reads 4-bit blocks in halves."""
    return 2 * block_values(max(weight.bits, 8))
