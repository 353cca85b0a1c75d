"""NVIDIA's matrix instructions, on the targets where they run on tensor cores."""

from collections.abc import Iterator
from itertools import product

from jax_mma.isa.dtypes import BF16, E4M3, E5M2, F16, F32, F64, S8, S32, TF32, U8, NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.layout import LaneLayout, Mode
from jax_mma.isa.target import TARGETS

# The hardware has every multiple of 8. These are the widths that a kernel tile has.
WGMMA_WIDTHS = (8, 16, 32, 64, 128, 192, 256)

_FP8_PAIRS = tuple(product((E4M3, E5M2), repeat=2))
_INTEGER_PAIRS = tuple(product((S8, U8), repeat=2))
# Elsewhere the assembler accepts warp-level fp8, but converts it to f16.
_FP8_TARGETS = ("sm_89", "sm_120")

_QUADS = Mode(8, rows=1)  # a warp's lanes form eight quads, one for each row


def _from(capability: int) -> tuple[str, ...]:
    return tuple(name for name, target in TARGETS.items() if target.is_nvidia_from(capability))


def _quad_layout(rows: int, columns: int, run: int) -> LaneLayout:
    """A thread holds `run` neighbours of a row, and again after the rest of its quad.

    Of 16 rows it holds two, eight apart. Of 64, each of four warps has 16.
    """
    return LaneLayout(
        (Mode(4, columns=run), _QUADS, Mode(max(rows // 16, 1), rows=16)),
        (
            Mode(run, columns=1),
            Mode(min(rows // 8, 2), rows=8),
            Mode(columns // (4 * run), columns=4 * run),
        ),
    )


def _index_layout(rows: int, bits: int) -> LaneLayout:
    warps, lower_row = Mode(rows // 16, rows=16), Mode(2, rows=8)
    if bits == 8:
        return LaneLayout((lower_row, Mode(2, columns=8), _QUADS, warps), (Mode(8, columns=1),))
    # Both pairs of a quad have a place for each index, and the selector picks a pair.
    return LaneLayout((Mode(2, columns=4), Mode(2), _QUADS, warps), (Mode(4, columns=1), lower_row))


def _name(family: str, shape: tuple[int, int, int], *types: NumberType) -> str:
    """With the types of C, A and B, in PTX's order."""
    return "{}.m{}n{}k{}.".format(family, *shape) + ".".join(each.short_name for each in types)


def _accumulator_type(a: NumberType) -> NumberType:
    return S32 if a.integer else F64 if a == F64 else F32


def _mma(
    shape: tuple[int, int, int],
    a: NumberType,
    b: NumberType,
    targets: tuple[str, ...],
    *,
    c: NumberType | None = None,
    sparse: bool = False,
) -> Instruction:
    """A warp's mma, or with 64 rows a warpgroup's wgmma."""
    m, n, k = shape
    c = c or _accumulator_type(a)
    family = "wgmma" if m == 64 else "mma"
    run = max(32 // a.bits, 1)
    return Instruction(
        name=_name(f"{family}.sp" if sparse else family, shape, c, a, b),
        family=family,
        m=m,
        n=n,
        k=k,
        sparse=sparse,
        a_type=a,
        b_type=b,
        c_type=c,
        targets=targets,
        index_sets=2 if sparse and a.bits == 16 else 1,
        short_sums=a in (E4M3, E5M2),
        a_layout=_quad_layout(m, k // 2 if sparse else k, run),
        b_layout=_quad_layout(n, k, run).transposed if family == "mma" else None,
        c_layout=_quad_layout(m, n, 2),
        index_layout=_index_layout(m, a.bits) if sparse else None,
    )


def _volta_mma(c: NumberType) -> Instruction:
    """Product q belongs to lanes 4q to 4q + 3, with rows 0 to 3, and to the four lanes 16 later."""
    upper_modes = (Mode(4, blocks=1), Mode(2, rows=4))
    a_layout = LaneLayout((Mode(4, rows=1), *upper_modes), (Mode(4, columns=1),))
    if c == F16:
        c_layout = LaneLayout(a_layout.thread_modes, (Mode(8, columns=1),))
    else:
        c_layout = LaneLayout(
            (Mode(2, rows=1), Mode(2, columns=2), *upper_modes),
            (Mode(2, columns=1), Mode(2, rows=2), Mode(2, columns=4)),
        )
    return Instruction(
        name=_name("mma", (8, 8, 4), c, F16, F16),
        family="mma",
        m=8,
        n=8,
        k=4,
        blocks=4,
        a_type=F16,
        b_type=F16,
        c_type=c,
        targets=("sm_70", "sm_75"),  # later targets run it on scalar units
        a_layout=a_layout,
        b_layout=a_layout.transposed,
        c_layout=c_layout,
    )


def _wmma(
    shape: tuple[int, int, int], a: NumberType, c: NumberType, capability: int
) -> Instruction:
    m, n, k = shape
    name, targets = _name("wmma", shape, c, a, a), _from(capability)
    return Instruction(
        name=name, family="wmma", m=m, n=n, k=k, a_type=a, b_type=a, c_type=c, targets=targets
    )


def _warp_instructions() -> Iterator[Instruction]:
    for c in (F32, F16):
        yield _volta_mma(c)
        yield _mma((16, 8, 8), F16, F16, _from(75), c=c)
        yield _mma((16, 8, 16), F16, F16, _from(80), c=c)
        yield _mma((16, 8, 32), F16, F16, _from(80), c=c, sparse=True)
    yield _mma((16, 8, 16), BF16, BF16, _from(80))
    yield _mma((16, 8, 32), BF16, BF16, _from(80), sparse=True)
    # The sparse tf32 instructions keep one of two, which cannot hold every 2:4 pattern.
    yield _mma((16, 8, 4), TF32, TF32, _from(80))
    yield _mma((16, 8, 8), TF32, TF32, _from(80))
    for a, b in _INTEGER_PAIRS:
        yield _mma((8, 8, 16), a, b, _from(75))
    for pairs, targets in ((_INTEGER_PAIRS, _from(80)), (_FP8_PAIRS, _FP8_TARGETS)):
        for a, b in pairs:
            yield _mma((16, 8, 32), a, b, targets)
            yield _mma((16, 8, 64), a, b, targets, sparse=True)
    yield _mma((8, 8, 4), F64, F64, _from(80))
    for k in (4, 8, 16):
        yield _mma((16, 8, k), F64, F64, _from(90))

    for shape in ((16, 16, 16), (32, 8, 16), (8, 32, 16)):
        yield from (_wmma(shape, F16, c, 70) for c in (F32, F16))
        yield from (_wmma(shape, a, S32, 75) for a in (S8, U8))
        yield _wmma(shape, BF16, F32, 80)
    yield _wmma((16, 16, 8), TF32, F32, 80)


WGMMA = {
    (a, b, n, sparse): _mma(
        (64, n, (512 if sparse else 256) // a.bits), a, b, ("sm_90",), sparse=sparse
    )
    for a, b in ((BF16, BF16), (F16, F16), *_FP8_PAIRS, *_INTEGER_PAIRS)
    for sparse in (False, True)
    for n in WGMMA_WIDTHS
}

INSTRUCTIONS = (*WGMMA.values(), *_warp_instructions())
