"""One device's GEMM: output[batch, m, n] = epilogue(sum over k of A[m, k] * B[n, k])."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial, reduce
from math import prod
from typing import Literal, NamedTuple, cast

from jax_mma.isa.dtypes import NumberType

# One 16-bit word of a 2:4 operand's metadata covers this many elements along K.
METADATA_WORD_K = 16


class Unsupported(Exception):
    """No kernel fits. The message says why, as a sentence without its full stop."""


class Layout(Enum):
    K_MAJOR = "[m or n, k]"
    MN_MAJOR = "[k, m or n]"
    SPARSE = "2:4 values and metadata, in blocks along K"
    PACKED = "6-bit values, in blocks along K"

    @property
    def blocked(self) -> bool:
        return self in (Layout.SPARSE, Layout.PACKED)


class Ragged(Enum):
    """The axis that a ragged product cuts into consecutive groups, one for each of its batch.

    The kernel reads the groups' sizes on the device, and stays inside its buffers whatever they
    are. Along M or N all groups write one output matrix, each its own rows, and rows of no group
    are zero. Along K each group sums its own range into its own matrix, which may be all zeros.
    """

    M = "m"
    N = "n"
    K = "k"


class Precision(Enum):
    """The least accurate arithmetic that the caller accepts."""

    DEFAULT = "the default precision"  # tf32 for f32 operands, and fp8 sums promoted to f32
    FAST_FP8 = "fp8 sums left in the tensor core"
    BF16 = "operands rounded to bf16"
    F16 = "operands rounded to f16"
    F16_SUMS = "operands and sums rounded to f16"
    TF32 = "operands rounded to tf32"
    BF16_X3 = "three products of two bf16 parts"
    F32 = "f32 operands and sums"
    BF16_X9 = "nine products of three bf16 parts"
    F64 = "f64 operands and sums"

    @property
    def allows_f16(self) -> bool:
        return self in (Precision.F16, Precision.F16_SUMS)

    @property
    def allows_tf32(self) -> bool:
        return self not in (Precision.BF16_X3, Precision.F32, Precision.BF16_X9, Precision.F64)


ValueType = Literal["float32", "float64", "int32", "bool"]


class Step(NamedTuple):
    """One operation of an epilogue, on the results of earlier steps.

    `operation` is the name of a `jax.lax` primitive, "input" or "constant". `number` is an input's
    position (the sum, then the terms, or UP_SUM), a constant's bits, or the exponent of
    "integer_pow".
    """

    operation: str
    type: ValueType
    arguments: tuple[int, ...] = ()
    number: int = 0


# An elementwise function as data, which can be hashed, rendered as C++ and replayed in JAX. The
# first step is the sum, and the last is the result.
Steps = tuple[Step, ...]


F32_ONE_BITS = 0x3F800000
# A gate's second sum is the last input, whichever terms come before it.
UP_SUM = -1


def identity(type_name: str) -> Steps:
    return (Step("input", cast(ValueType, type_name)),)


def scaling_steps(count: int, value_type: ValueType) -> Steps:
    """They multiply the sum by the first `count` terms."""
    steps = [Step("input", value_type, number=number) for number in range(1 + count)]
    append_scaling(steps, 0, range(1, 1 + count))
    return tuple(steps)


def append_scaling(steps: list[Step], sums: int, scales: Sequence[int]) -> int:
    """Multiplies one step by others, in an order that keeps it in range, and returns the result.

    A huge scale could make the sum overflow before a small one brought it back, and the product of
    two small scales could underflow. So each further scale acts before the first one if it is under
    1, and otherwise after it.
    """
    value_type = steps[sums].type

    def step(
        operation: str, *arguments: int, result: ValueType = value_type, number: int = 0
    ) -> int:
        steps.append(Step(operation, result, arguments, number))
        return len(steps) - 1

    factors = list(scales)
    if len(scales) > 1 and value_type == "float32":
        one, factors = step("constant", number=F32_ONE_BITS), factors[:1]
        for scale in scales[1:]:
            is_small = step("lt", step("abs", scale), one, result="bool")
            before, after = (
                step("select_n", is_small, one, scale),
                step("select_n", is_small, scale, one),
            )
            factors = [before, *factors, after]
    return reduce(partial(step, "mul"), factors, sums)


class Term(NamedTuple):
    """A contiguous array that the epilogue reads, broadcast against the output."""

    type: NumberType
    varies_along_m: bool
    varies_along_n: bool
    batch_strides: tuple[int, ...]


class GroupScales(NamedTuple):
    """One scale for each `group_rows` rows of an operand and `group_size` elements along K.

    The last group along either axis may be short. Zero points have the type of the operand's
    values, and are laid out like the scales.
    """

    type: NumberType
    group_size: int
    layout: Layout
    has_zero_points: bool = False
    group_rows: int = 1

    def shape(self, operand: "Operand") -> tuple[int, int]:
        """How many scales one of the operand's matrices has, along its rows and along K."""
        return ceil_div(operand.mn, self.group_rows), ceil_div(operand.k, self.group_size)


@dataclass(frozen=True)
class Operand:
    """A stack of matrices in global memory."""

    type: NumberType
    layout: Layout
    mn: int  # m for A, and n for B
    k: int
    batch_strides: tuple[int, ...] = (0,)  # in matrices; 0 where the operand is broadcast
    scales: GroupScales | None = None
    parts: int = 1  # Each matrix is stored as the sum of this many bf16 matrices.
    # Whether the values are narrow codes with scales, and the other operand is bf16 or f32. The
    # sums of such codes can overflow where the scaled sums do not.
    holds_codes: bool = False
    scale_terms: tuple[int, ...] = ()  # those of the problem's terms that are this one's scales
    # Whether this is a gate's weight. The up weight then lies in buffers of its own, in the same
    # format, and the epilogue takes the sums of both.
    is_paired: bool = False
    up_scale_terms: tuple[int, ...] = ()

    @property
    def sparse(self) -> bool:
        return self.layout is Layout.SPARSE

    @property
    def group_size(self) -> int:
        """This is 0 without group scales."""
        return self.scales.group_size if self.scales else 0

    @property
    def has_zero_points(self) -> bool:
        return self.scales is not None and self.scales.has_zero_points

    @property
    def block_k(self) -> int:
        """How many elements along K one block of a sparse or packed operand stands for."""
        return block_values(self.type.bits) * (2 if self.sparse else 1)

    def aligned(self) -> "Operand":
        """Pads the contiguous axis to a multiple of 16 bytes, which GPU kernels load at once."""
        if self.layout is Layout.K_MAJOR:
            return replace(self, k=round_up(self.k, 128 // self.type.bits))
        # A row has 2 bytes in a line of metadata, and 12 bytes in a line of 6-bit blocks.
        rows = {Layout.SPARSE: 8, Layout.PACKED: 4}.get(self.layout, 128 // self.type.bits)
        return replace(self, mn=round_up(self.mn, rows))

    @property
    def pads_only_metadata(self) -> bool:
        """A sparse operand's blocks of values are aligned anyway, unless they have 6 bits."""
        return self.sparse and self.type.bits != 6

    def nbytes(self, rows: int, k: int) -> int:
        """The size of `rows` by `k` elements, with their metadata and without their scales."""
        bits = self.type.bits / 2 + 1 if self.sparse else self.type.bits
        return int(self.parts * rows * k * bits) // 8


@dataclass(frozen=True)
class Problem:
    """A is the matrix instruction's first operand, the only one that can be sparse."""

    a: Operand
    b: Operand
    sum_type: NumberType
    epilogue: Steps
    output_type: NumberType
    terms: tuple[Term, ...] = ()
    # So many of the first terms are the operands' scales that are constant along K. The epilogue
    # begins by multiplying the sum by each of them in turn.
    scale_terms: int = 0
    batch: tuple[int, ...] = (1,)  # at least one axis
    precision: Precision = Precision.DEFAULT
    output_m_major: bool = False  # whether the output is stored as [batch, n, m]
    swap_ab: bool = False  # whether A is the caller's right operand
    ragged: Ragged | None = None
    listed_groups: int = 0  # how many sizes there are; the batch is a run of these groups

    @property
    def m(self) -> int:
        return self.a.mn

    @property
    def n(self) -> int:
        return self.b.mn

    @property
    def k(self) -> int:
        return self.a.k

    @property
    def batch_size(self) -> int:
        return prod(self.batch)

    @property
    def output_matrices(self) -> int:
        return 1 if self.ragged in (Ragged.M, Ragged.N) else self.batch_size

    @property
    def tokens(self) -> int:
        """The size of the ragged axis, and 0 without one."""
        return getattr(self, self.ragged.value) if self.ragged else 0

    @property
    def mean_group(self) -> int:
        """The mean size of the groups that have tokens, if the router spreads those evenly."""
        return ceil_div(self.tokens, self.listed_groups)

    @property
    def busy_groups(self) -> int:
        """How many of the groups at hand then have tokens."""
        return min(self.batch_size, ceil_div(self.tokens * self.batch_size, self.listed_groups))

    def matrices(self, operand: Operand) -> int:
        """How many matrices the operand holds."""
        axes = zip(self.batch, operand.batch_strides, strict=True)
        return prod(size for size, stride in axes if stride)

    def swapped(self) -> "Problem":
        """The transposed product, which writes the very same output."""
        terms = tuple(
            Term(element, varies_along_n, varies_along_m, strides)
            for element, varies_along_m, varies_along_n, strides in self.terms
        )
        return replace(
            self,
            a=self.b,
            b=self.a,
            terms=terms,
            output_m_major=not self.output_m_major,
            swap_ab=not self.swap_ab,
            ragged={Ragged.M: Ragged.N, Ragged.N: Ragged.M}.get(self.ragged, self.ragged),  # type: ignore[arg-type]
        )

    def without_epilogue(self) -> "Problem":
        steps = identity(self.sum_type.name)
        a, b = (replace(each, scale_terms=()) for each in (self.a, self.b))
        return replace(
            self, a=a, b=b, terms=(), scale_terms=0, epilogue=steps, output_type=self.sum_type
        )

    def with_only_scales(self) -> "Problem":
        """Without the steps of the epilogue that come after the scales."""
        steps = scaling_steps(self.scale_terms, cast(ValueType, self.sum_type.name))
        terms = self.terms[: self.scale_terms]
        return replace(self, terms=terms, epilogue=steps, output_type=self.sum_type)


def block_values(bits: int) -> int:
    """How many stored values of one row lie together in a sparse or packed operand.

    A block is the 16 bytes that wgmma reads from a row at once. Wider types keep the 16-bit count,
    so that a block still has a whole metadata word, and 6-bit types keep the 8-bit one.
    """
    return 32 if bits <= 4 else 16 if bits <= 8 else 8


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
