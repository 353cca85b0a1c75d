"""A matrix instruction as data."""

from dataclasses import dataclass, field

from jax_mma.isa.dtypes import NumberType
from jax_mma.isa.layout import LaneLayout


@dataclass(frozen=True)
class Instruction:
    """Computes `blocks` independent products C[m, n] += A[m, k] B[k, n].

    If it is sparse, A is 2:4 along k, and `k` counts the pruned positions too. `a_layout` then
    describes the kept values as an m by k/2 matrix, and `index_layout` the 4-bit indices as an m by
    k/4 one. A layout is None where the operand never lies in registers.
    """

    name: str
    family: str
    m: int
    n: int
    k: int
    blocks: int
    sparse: bool
    a_type: NumberType
    b_type: NumberType
    c_type: NumberType
    sum_fraction_bits: int | None  # kept while adding; None if sums are exact
    targets: tuple[str, ...]
    a_layout: LaneLayout | None = field(repr=False, compare=False)
    b_layout: LaneLayout | None = field(repr=False, compare=False)
    c_layout: LaneLayout | None = field(repr=False, compare=False)
    index_layout: LaneLayout | None = field(repr=False, compare=False)

    @property
    def shape_name(self) -> str:
        """The shape as Accera spells it."""
        return f"M{self.m}xN{self.n}xK{self.k}_B{self.blocks}"
