"""A matrix instruction as data."""

from dataclasses import dataclass, field

from jax_mma.isa.dtypes import NumberType
from jax_mma.isa.layout import LaneLayout


@dataclass(frozen=True, kw_only=True)
class Instruction:
    """Computes `blocks` independent products C[m, n] += A[m, k] B[k, n].

    If it is sparse, A is 2:4 along k, and `k` counts the pruned positions too. `a_layout` then
    describes the kept values as an m by k/2 matrix, and `index_layout` the 4-bit indices as an m by
    k/4 one. A layout is None where the operand never lies in registers, or where, as with wmma, the
    vendor does not say how it lies there.
    """

    name: str
    family: str  # wgmma, mma or wmma on NVIDIA; mfma or rdna on AMD
    m: int
    n: int
    k: int
    blocks: int = 1
    sparse: bool = False
    a_type: NumberType
    b_type: NumberType
    c_type: NumberType
    targets: tuple[str, ...]

    # One index register can hold this many instructions' indices. NVIDIA's selector then picks the
    # lanes that are read, and AMD's abid the bits.
    index_sets: int = 1
    short_sums: bool = False  # it adds with only about 13 fraction bits
    scale_k: int = 0  # If it can apply e8m0 scales to both operands, each covers so much of k.
    cycles: int | None = None  # where the vendor states them
    builtin: str | None = None  # AMD's, after __builtin_amdgcn_
    a_layout: LaneLayout | None = field(default=None, repr=False, compare=False)
    b_layout: LaneLayout | None = field(default=None, repr=False, compare=False)
    c_layout: LaneLayout | None = field(default=None, repr=False, compare=False)
    index_layout: LaneLayout | None = field(default=None, repr=False, compare=False)

    @property
    def shape_name(self) -> str:
        """As Accera spells it, which names a multi-block MFMA by the 64x64 tile of its passes."""
        scale = self.blocks if self.family == "mfma" else 1
        return f"M{self.m * scale}xN{self.n * scale}xK{self.k}_B{self.blocks}"

    @property
    def rate(self) -> float:
        """Multiplications in a cycle, pruned ones included; 0 where the vendor states no cycles."""
        return self.m * self.n * self.k * self.blocks / self.cycles if self.cycles else 0

    @property
    def stored_k(self) -> int:
        """How many values of a row of A it takes."""
        return self.k // 2 if self.sparse else self.k
