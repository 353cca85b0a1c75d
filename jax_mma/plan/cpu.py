"""The family of the kernel for CPUs, csrc/cpu. A is the weight, and B holds the tokens."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from jax_mma.isa.dtypes import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    S4,
    S8,
    S16,
    U4,
    U8,
    NumberType,
)
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.config import Config
from jax_mma.plan.cpu_epilogue import kernel_steps
from jax_mma.plan.problem import (
    Layout,
    Operand,
    Problem,
    Ragged,
    Unsupported,
    round_up,
    scaling_steps,
)


class InstructionSet(NamedTuple):
    """One build of the kernel."""

    name: str
    lanes: int  # of 32 bits; a tile has two vectors of rows
    tile_n: int
    # The time of a multiplication over that with AVX2, in our kernel and in XLA's.
    relative_time: float = 1
    relative_time_in_xla: float = 1
    has_integer_dots: bool = True
    has_vnni: bool = False  # dot products of any four bytes
    has_bf16_dots: bool = False


INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet("avx512_bf16", 16, 8, 0.5, 0.5, has_vnni=True, has_bf16_dots=True),
        InstructionSet("avx512", 16, 8, 0.5, 0.5),
        InstructionSet("avx_vnni", 8, 4, has_vnni=True),
        InstructionSet("avx2", 8, 4),
        InstructionSet("portable", 4, 4, 6.5, has_integer_dots=False),
    )
}

NARROW_WEIGHT_TYPES = (E4M3, E5M2, E2M1, S8, U8, S4, U4)
WEIGHT_TYPES = (BF16, F16, F32, *NARROW_WEIGHT_TYPES)  # The wide ones have to be 2:4, or experts.
TABLE_TYPES = (F32, BF16, F16, E4M3, E8M0)  # of scales and terms
_TOKEN_TYPES = (F32, BF16, S8, U8)

ITERATION_K = 128  # kIterationK of csrc/cpu/product.h
_STEP_K = 16  # kStepK, the least that can have its own scale
# Nothing is prefetched for the start of a part of K, so it must not be short.
_MIN_PART_K = 1024

# The times below are picoseconds of one Zen 3 core with AVX2. Only their ratios matter.
# These are for each token and each element of a dense or a 2:4 weight, by arithmetic.
_DENSE_PRODUCT = {F32: 22, BF16: 12, S16: 14, S8: 9.7}
_SPARSE_PRODUCT = {F32: 17.3, BF16: 11, S16: 9.7, S8: 6.2}
# Decoding a stored value into a tile. Each row costs as much again as so many elements along K.
_DECODING, _ROW_IN_ELEMENTS = 82, 40
# A single token needs no tile, and its decoding costs about as much as so many more tokens.
_SINGLE_DECODING_IN_TOKENS = 2
# These are for each element of the tokens, and of the output.
_PACKING, _WRITING, _WRITING_OF_INTEGERS = 200, 660, 840

_XLA_PRODUCT = 22.5
_XLA_BF16_PRODUCT = 35  # without dot products of bf16
_XLA_K_MAJOR_INTEGER_PRODUCT = 65
# XLA's time to expand one element of the weight: a dense byte by what it becomes, or any other.
_XLA_WIDENING = {S8: 80, F32: 220, BF16: 1900}
_XLA_EXPANSION = 830
# For each element of the output: writing it, scaling integer sums, and rounding it from f32.
_XLA_WRITING, _XLA_SCALING, _XLA_ROUNDING = 140, 130, 350
# What XLA's further operations cost in each call, unless the tokens were quantized for both.
_XLA_CALL = 1.9e7

# Up to so many tokens, a model's weights stream from memory, and it is their bytes that matter.
_FEW_TOKENS = 3
# A thread repays its waking with this much work.
_MIN_TIME_PER_THREAD = 7e6


@dataclass(frozen=True, kw_only=True)
class CpuConfig(Config):
    family = "cpu"
    reads_padding = False
    reads_gaps = True

    instruction_set: InstructionSet

    @classmethod
    def candidates(
        cls, problem: Problem, target: Target, instructions: Sequence[Instruction], *, pinned: bool
    ) -> Iterator[tuple[float, Self]]:
        if target.name != "cpu":
            return
        a = problem.a
        if problem.ragged is Ragged.K:
            raise Unsupported("the CPU kernel leaves the gradient of the experts' weights to XLA")
        dense_types = WEIGHT_TYPES if problem.ragged else NARROW_WEIGHT_TYPES
        if not a.sparse and a.type not in dense_types:
            raise Unsupported(
                "the CPU kernel needs an operand that is 2:4 along the contracted axis or has one "
                f"of the types {', '.join(map(str, dense_types))}, and leaves other dense "
                "products to XLA"
            )
        if target.vectors is None:
            reason = "the CPU extension is missing or out of date, so install jax_mma again"
            warnings.warn(f"Compressed products are slow: {reason}.", RuntimeWarning, stacklevel=1)
            raise Unsupported(reason)
        if problem.sum_type.bits > 32:
            raise Unsupported(f"the CPU kernel does not sum in {problem.sum_type}")
        if a.group_size % _STEP_K:
            raise Unsupported(
                f"the CPU kernel needs groups of a multiple of {_STEP_K}, not {a.group_size}"
            )
        if problem.b.group_size not in (0, a.group_size):
            raise Unsupported("the CPU kernel takes the tokens' scales only in the weight's groups")
        config = cls(
            problem=problem, target=target, instruction_set=INSTRUCTION_SETS[target.vectors]
        )
        yield config._time, config

    @property
    def a(self) -> Operand:
        """A narrow float that the kernel does not read is widened, which beats expanding it."""
        a = self.problem.a
        if a.type not in WEIGHT_TYPES:
            a = replace(a, type=BF16)
        if a.scales and a.scales.type not in TABLE_TYPES:
            a = replace(a, scales=a.scales._replace(type=F32))
        return a

    @property
    def b(self) -> Operand:
        b = self.problem.b
        scales = b.scales and b.scales._replace(type=F32, layout=Layout.K_MAJOR, group_rows=1)
        return replace(b, type=self._token_type, layout=Layout.K_MAJOR, scales=scales)

    @property
    def _token_type(self) -> NumberType:
        given = self.problem.b.type
        if given in _TOKEN_TYPES:
            return given
        return S8 if given.integer else BF16 if given.bits <= 8 else F32

    @property
    def arithmetic(self) -> NumberType:
        """The narrowest type that the kernel multiplies in, and that holds both operands."""
        a, tokens, vectors = self.a, self._token_type, self.instruction_set
        if tokens.integer and vectors.has_integer_dots:
            fits_bytes = a.type == S8 and vectors.has_vnni and not a.has_zero_points
            if tokens == S8 and (a.type.bits == 4 or fits_bytes):
                return S8
            if a.type in (S8, U8):
                return S16
        fits_bf16 = tokens == BF16 and a.type.significant_bits <= BF16.significant_bits
        return BF16 if fits_bf16 and vectors.has_bf16_dots else F32

    @property
    def _runs_epilogue(self) -> bool:
        """A pass of XLA's over the sums would take as long as a small layer's product."""
        problem = self.problem
        # A term that is a whole matrix lies like the result, which may be the other way round.
        has_transposed_term = not problem.output_m_major and any(
            term.varies_along_m and term.varies_along_n for term in problem.terms
        )
        is_float, is_whole = problem.epilogue[0].type == "float32", self.partial_outputs == 1
        return is_float and is_whole and not has_transposed_term and bool(kernel_steps(problem))

    @property
    def splits_gate(self) -> bool:
        return self.problem.a.is_paired and not self._runs_epilogue

    @property
    def kernel_problem(self) -> Problem:
        problem = replace(self.problem, output_m_major=True)
        if self._runs_epilogue:
            return replace(problem, output_type=BF16 if problem.output_type == BF16 else F32)
        if not problem.scale_terms:
            return problem.without_epilogue()
        return replace(
            problem,
            terms=problem.terms[: problem.scale_terms],
            epilogue=scaling_steps(problem.scale_terms, "float32"),
            output_type=F32,
        )

    @property
    def partial_outputs(self) -> int:
        """Threads that divide the rows of a [K, N] weight read short runs of memory. At one token
        that bounds the speed, so they divide K first. Their number has no say, and changes no bit.
        """
        a = self.a
        layouts = {a.layout, a.scales.layout if a.scales else a.layout}
        if layouts != {Layout.MN_MAJOR} or self.problem.n > 1 or self.problem.ragged or a.is_paired:
            return 1
        whole_groups = a.group_size or _STEP_K
        counts = (count for count in (8, 4, 2) if a.k % (count * whole_groups) == 0)
        return next((count for count in counts if a.k // count >= _MIN_PART_K), 1)

    @property
    def _time(self) -> float:
        """On one core."""
        problem, vectors = self.problem, self.instruction_set
        product = (_SPARSE_PRODUCT if problem.a.sparse else _DENSE_PRODUCT)[self.arithmetic]
        rows, k = round_up(problem.m, 2 * vectors.lanes), round_up(problem.k, _STEP_K)
        tokens = problem.output_matrices * problem.n
        if problem.n == 1:
            decoding = _SINGLE_DECODING_IN_TOKENS * product * k
        else:
            decoding = _DECODING * (k + _ROW_IN_ELEMENTS) / (2 if problem.a.sparse else 1)
        decoded = problem.busy_groups if problem.ragged else problem.batch_size
        each_row = (product * k * tokens + decoding * decoded) * vectors.relative_time
        writing = _WRITING_OF_INTEGERS if problem.b.type.integer else _WRITING
        moves = tokens * (_PACKING * round_up(problem.k, ITERATION_K) + writing * problem.m)
        return self._weights * rows * each_row + moves

    @property
    def _weights(self) -> int:
        return 2 if self.problem.a.is_paired else 1

    @property
    def _type_in_xla(self) -> NumberType:
        """What XLA expands the weight to, where S8 stands for any integers."""
        a, b = self.problem.a, self.problem.b
        if self.problem.sum_type.integer:
            return S8
        # Any scale but a power of two makes the expanded weight f32.
        stays_narrow = not b.scales and (not a.scales or a.scales.type == E8M0)
        is_narrow = all(each.type == BF16 or each.type.bits <= 8 for each in (a, b))
        return BF16 if stays_narrow and is_narrow else F32

    @property
    def _product_in_xla(self) -> float:
        vectors, is_k_major = self.instruction_set, self.problem.a.layout is Layout.K_MAJOR
        if self._type_in_xla == S8 and is_k_major:
            return _XLA_K_MAJOR_INTEGER_PRODUCT
        if self._type_in_xla == S8 and vectors.has_vnni:
            return _DENSE_PRODUCT[S8]
        # With an [out, in] weight, bf16 runs at the speed of f32.
        if self._type_in_xla == BF16 and not is_k_major:
            return _DENSE_PRODUCT[BF16] if vectors.has_bf16_dots else _XLA_BF16_PRODUCT
        return _XLA_PRODUCT

    @property
    def _time_in_xla(self) -> float:
        problem, vectors = self.problem, self.instruction_set
        a, tokens = problem.a, problem.batch_size * problem.n
        is_byte = a.type.bits == 8 and a.type.integer and not a.sparse
        expansion = _XLA_WIDENING[self._type_in_xla] if is_byte else _XLA_EXPANSION
        products = self._product_in_xla * vectors.relative_time_in_xla * tokens
        rows = round_up(problem.m, 2 * vectors.lanes)
        each_k = products * rows + expansion * problem.matrices(a) * problem.m
        if problem.b.type.integer:
            call, writing = 0.0, _XLA_WRITING + _XLA_SCALING
        else:
            call, writing = _XLA_CALL, _XLA_WRITING + _XLA_ROUNDING * (problem.output_type != F32)
        return call + self._weights * (problem.k * each_k + writing * tokens * problem.m)

    @property
    def max_threads(self) -> int:
        return max(1, int(self._time / _MIN_TIME_PER_THREAD))

    @property
    def xla_is_faster_because(self) -> str | None:
        if self.problem.n <= _FEW_TOKENS or self._time <= self._time_in_xla:
            return None
        return f"{self.problem.n} tokens repay expanding the weight once"

    @property
    def summary(self) -> dict[str, str]:
        vectors = self.instruction_set
        operations = "multiply-adds" if self.arithmetic == F32 else "dot products"
        threads = "one thread" if self.max_threads == 1 else "XLA's threads"
        return {
            "vectors": vectors.name,
            "tile": f"{2 * vectors.lanes} rows by up to {vectors.tile_n} tokens, in "
            f"{self.arithmetic.short_name} {operations}, on {threads}",
        }
