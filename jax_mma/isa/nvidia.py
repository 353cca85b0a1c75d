"""NVIDIA's matrix instructions."""

from itertools import product

from jax_mma.isa.dtypes import BF16, E4M3, E5M2, F16, F32, S8, S32, U8, NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.layout import Digit, LaneLayout

# The hardware has every multiple of 8. These are the widths that a kernel tile has.
WGMMA_WIDTHS = (8, 16, 32, 64, 128, 192, 256)

_WGMMA_TYPES = (
    (BF16, BF16),
    (F16, F16),
    *product((E4M3, E5M2), repeat=2),
    *product((S8, U8), repeat=2),
)

# A warp's lanes form eight quads, one for each row, and each warp has 16 rows of its own.
_QUADS_AND_WARPS = (Digit(8, rows=1), Digit(4, rows=16))
_LOWER_ROW = Digit(2, rows=8)


def _warpgroup_layout(run: int, columns: int) -> LaneLayout:
    """A thread holds `run` neighbours of two rows, and again after the rest of its quad."""
    return LaneLayout(
        (Digit(4, columns=run), *_QUADS_AND_WARPS),
        (Digit(run, columns=1), _LOWER_ROW, Digit(columns // (4 * run), columns=4 * run)),
    )


# With 16-bit types both pairs of a quad have a place for each index, and the selector picks a pair.
_INDEX_LAYOUTS = {
    16: LaneLayout(
        (Digit(2, columns=4), Digit(2), *_QUADS_AND_WARPS), (Digit(4, columns=1), _LOWER_ROW)
    ),
    8: LaneLayout((_LOWER_ROW, Digit(2, columns=8), *_QUADS_AND_WARPS), (Digit(8, columns=1),)),
}


def _wgmma(a: NumberType, b: NumberType, n: int, sparse: bool) -> Instruction:
    stored_depth = 256 // a.bits
    k = 2 * stored_depth if sparse else stored_depth
    c = S32 if a.integer else F32
    types = f"{c.short_name}.{a.short_name}.{b.short_name}"
    return Instruction(
        name=f"wgmma{'.sp' if sparse else ''}.m64n{n}k{k}.{types}",
        family="wgmma",
        m=64,
        n=n,
        k=k,
        blocks=1,
        sparse=sparse,
        a_type=a,
        b_type=b,
        c_type=c,
        sum_fraction_bits=None if a.integer else 13 if a.bits == 8 else 25,
        targets=("sm_90",),
        a_layout=_warpgroup_layout(32 // a.bits, stored_depth),
        b_layout=None,
        c_layout=_warpgroup_layout(2, n),
        index_layout=_INDEX_LAYOUTS[a.bits] if sparse else None,
    )


WGMMA = {
    (a, b, n, sparse): _wgmma(a, b, n, sparse)
    for (a, b), sparse, n in product(_WGMMA_TYPES, (False, True), WGMMA_WIDTHS)
}

INSTRUCTIONS = tuple(WGMMA.values())
