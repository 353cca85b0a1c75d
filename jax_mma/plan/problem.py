"""A product as a kernel sees it: result[batch, i, j] = epilogue(sum of a[i, k] * b[j, k])."""

from dataclasses import dataclass
from enum import Enum
from math import prod

from jax_mma.isa.dtypes import F32, F64, S32, NumberType
from jax_mma.plan.expression import Expression

INDEX_WORD_DEPTH = 16


class Unsupported(Exception):
    """No kernel fits. The message says why, as a sentence without its full stop."""


class Layout(Enum):
    DEPTH_MAJOR = "[extent, depth]"
    TRANSPOSED = "[depth, extent]"
    SPARSE = "2:4 values and indices, in blocks along the depth"
    PACKED = "6-bit values, in blocks along the depth"

    @property
    def blocked(self) -> bool:
        return self in (Layout.SPARSE, Layout.PACKED)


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


@dataclass(frozen=True)
class GroupScales:
    type: NumberType
    group_depth: int
    layout: Layout


@dataclass(frozen=True)
class Operand:
    type: NumberType
    layout: Layout
    extent: int
    batch_strides: tuple[int, ...]  # in matrices; 0 where the operand is broadcast
    scales: GroupScales | None = None


@dataclass(frozen=True)
class Term:
    """A contiguous array that the epilogue reads, broadcast against the result."""

    type: NumberType
    varies_along_a: bool
    varies_along_b: bool
    batch_strides: tuple[int, ...]


@dataclass(frozen=True)
class Problem:
    a: Operand
    b: Operand
    depth: int
    batch: tuple[int, ...]  # at least one axis
    terms: tuple[Term, ...]
    epilogue: Expression
    result_type: NumberType
    precision: Precision = Precision.DEFAULT

    @property
    def batch_size(self) -> int:
        return prod(self.batch)

    @property
    def sum_type(self) -> NumberType:
        if self.a.type == F64:
            return F64
        exact = all(each.type.integer and not each.scales for each in (self.a, self.b))
        return S32 if exact else F32

    def matrices(self, batch_strides: tuple[int, ...]) -> int:
        """How many matrices an operand or term with these strides holds."""
        return prod(size for size, stride in zip(self.batch, batch_strides, strict=True) if stride)


def block_values(bits: int) -> int:
    """How many stored values of one row lie together in a sparse or packed operand.

    A block is the 16 bytes that wgmma reads from a row at once. Wider types keep the 16-bit count,
    so that a block still has a whole index word, and 6-bit types keep the 8-bit one.
    """
    return 32 if bits <= 4 else 16 if bits <= 8 else 8


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
