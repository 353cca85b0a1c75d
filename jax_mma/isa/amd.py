"""AMD's matrix instructions: MFMA and SMFMAC on CDNA, and WMMA and SWMMAC on RDNA4.

An instruction is named after its mnemonic on the newest target that has it. Where one mnemonic
serves several types, they follow after dots.
"""

from collections.abc import Iterator
from itertools import product

from jax_mma.isa import dtypes
from jax_mma.isa.dtypes import BF16, E4M3, E5M2, F16, F32, F64, S8, S32, TF32, U8, NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.layout import LaneLayout, Mode

_CDNA = ("gfx908", "gfx90a", "gfx942", "gfx950")
_UP_TO_CDNA2, _FROM_CDNA2, _FROM_CDNA3 = _CDNA[:2], _CDNA[1:], _CDNA[2:]
_CDNA3, _CDNA4 = ("gfx942",), ("gfx950",)
_RDNA4 = ("gfx1200", "gfx1201")

# The same spelling reads FNUZ values on gfx942 and OCP values everywhere else.
_OCP, _FNUZ = (E4M3, E5M2), (dtypes.E4M3_FNUZ, dtypes.E5M2_FNUZ)
_SPELLINGS = {S8: "i8", S32: "i32", TF32: "xf32"} | dict(
    zip(_OCP + _FNUZ, ("fp8", "bf8") * 2, strict=True)
)

# These are in the order of the scaled instructions' format codes.
SCALED_FORMATS = (E4M3, E5M2, dtypes.E2M3, dtypes.E3M2, dtypes.E2M1)


def _spelling(element: NumberType) -> str:
    return _SPELLINGS.get(element, element.short_name)


def _operand_spelling(a: NumberType, b: NumberType) -> str:
    return f"{_spelling(a)}_{_spelling(b)}" if a in _OCP + _FNUZ else _spelling(a)


def _type_suffix(a: NumberType, b: NumberType) -> str:
    return f".{a.short_name}.{b.short_name}"


def _input_layout(m: int, k: int, run: int, *, lanes: int = 64, blocks: int = 1) -> LaneLayout:
    """Lanes go through the rows, then the blocks, and then along K in runs."""
    groups = lanes // (m * blocks)
    return LaneLayout(
        (Mode(m, rows=1), Mode(blocks, blocks=1), Mode(groups, columns=run)),
        (Mode(run, columns=1), Mode(k // (groups * run), columns=groups * run)),
    )


def _result_layout(m: int, run: int, *, lanes: int = 64, blocks: int = 1) -> LaneLayout:
    """Lanes go through the columns, and then down the rows in runs."""
    one_block = _input_layout(m, m, run, lanes=lanes).transposed
    return LaneLayout(one_block.thread_modes, (*one_block.value_modes, Mode(blocks, blocks=1)))


def _mfma(
    m: int, k: int, a: NumberType, b: NumberType, targets: tuple[str, ...], blocks: int = 1
) -> Instruction:
    c = S32 if a.integer else F64 if a == F64 else F32
    stem, types = f"mfma_{_spelling(c)}_{m}x{m}x{k}", _operand_spelling(a, b)
    # Builtins and older mnemonics run the type on, and mark CDNA2's longer bf16 with "_1k".
    from_cdna3 = "gfx90a" not in targets
    separator = "_" if from_cdna3 else ""
    marker = "_1k" if a == BF16 and targets == _FROM_CDNA2 else ""
    builtin = f"{stem}{separator}{types}{marker}"
    block_count = f"_{blocks}b" if blocks > 1 else ""
    mnemonic = builtin if targets == _UP_TO_CDNA2 else f"{stem}{block_count}_{types}"
    layout = _input_layout(m, k, k * m * blocks // 64, blocks=blocks)
    # Cycles are those of gfx942, or of the only generation that has the instruction.
    half_rate = a in (F32, F64) or targets == _UP_TO_CDNA2 or blocks > 1
    return Instruction(
        name=f"v_{mnemonic}" + (_type_suffix(a, b) if a in _OCP + _FNUZ else ""),
        family="mfma",
        m=m,
        n=m,
        k=k,
        blocks=blocks,
        a_type=a,
        b_type=b,
        c_type=c,
        targets=targets,
        short_sums=a in _OCP,
        cycles=2 * m if half_rate else m,
        builtin=builtin,
        a_layout=layout,
        b_layout=layout.transposed,
        c_layout=_result_layout(m, 1 if c == F64 else 4, blocks=blocks),
    )


def _smfmac(m: int, k: int, a: NumberType, b: NumberType, targets: tuple[str, ...]) -> Instruction:
    c = S32 if a.integer else F32
    builtin = f"smfmac_{_spelling(c)}_{m}x{m}x{k}_{_operand_spelling(a, b)}"
    lane_k = k * m // 64
    return Instruction(
        name=f"v_{builtin}" + (_type_suffix(a, b) if a in _OCP + _FNUZ else ""),
        family="mfma",
        m=m,
        n=m,
        k=k,
        sparse=True,
        a_type=a,
        b_type=b,
        c_type=c,
        targets=targets,
        index_sets=32 // lane_k,
        short_sums=a in _OCP,
        cycles=m,
        builtin=builtin,
        a_layout=_input_layout(m, k // 2, lane_k // 2),
        # B comes in runs of 16 bytes, so in gfx950's wide forms a lane's B does not face its own A.
        b_layout=_input_layout(m, k, 128 // b.bits).transposed,
        c_layout=_result_layout(m, 4),
        index_layout=_input_layout(m, k // 4, lane_k // 4),
    )


def _scaled_mfma(m: int, a: NumberType, b: NumberType) -> Instruction:
    k = 2048 // m
    builtin = f"mfma_scale_f32_{m}x{m}x{k}_f8f6f4"
    a_layout, b_layout = (_input_layout(m, k, 16 if each.bits == 8 else 32) for each in (a, b))
    eight_bit = 8 in (a.bits, b.bits)
    return Instruction(
        name=f"v_{builtin}{_type_suffix(a, b)}",
        family="mfma",
        m=m,
        n=m,
        k=k,
        a_type=a,
        b_type=b,
        c_type=F32,
        targets=_CDNA4,
        short_sums=eight_bit,
        scale_k=32,
        cycles=2 * m if eight_bit else m,
        builtin=builtin,
        a_layout=a_layout,
        b_layout=b_layout.transposed,
        c_layout=_result_layout(m, 4),
    )


def _rdna(a: NumberType, b: NumberType, c: NumberType, sparse: bool) -> Instruction:
    k = 32 if sparse else 16
    types = "iu8" if a.integer else _operand_spelling(a, b)
    mnemonic = f"{'swmmac' if sparse else 'wmma'}_{_spelling(c)}_16x16x{k}_{types}"
    # A run counts stored values.
    run = 64 // a.bits
    return Instruction(
        name=f"v_{mnemonic}" + (_type_suffix(a, b) if a.integer else ""),
        family="rdna",
        m=16,
        n=16,
        k=k,
        sparse=sparse,
        a_type=a,
        b_type=b,
        c_type=c,
        targets=_RDNA4,
        builtin=f"{mnemonic}_w32" + ("" if sparse else "_gfx12"),
        a_layout=_input_layout(16, 16, run, lanes=32),
        b_layout=_input_layout(16, k, run * k // 16, lanes=32).transposed,
        c_layout=_result_layout(16, 8, lanes=32),
        index_layout=_input_layout(16, 8, run // 2, lanes=32) if sparse else None,
    )


def _cdna_instructions(m: int) -> Iterator[Instruction]:
    """K is given for 16x16. The 32x32 form of each has half that K."""
    dense = (
        (F32, 4, _CDNA),
        (F16, 16, _CDNA),
        (BF16, 8, _UP_TO_CDNA2),
        (BF16, 16, _FROM_CDNA2),
        (S8, 16, _UP_TO_CDNA2),
        (S8, 32, _FROM_CDNA3),
        (TF32, 8, _CDNA3),
        (F16, 32, _CDNA4),
        (BF16, 32, _CDNA4),
        (S8, 64, _CDNA4),
    )
    for element, k, targets in dense:
        yield _mfma(m, k * 16 // m, element, element, targets)
    blocked = (
        (F32, 1, _CDNA),
        (F16, 4, _CDNA),
        (S8, 4, _CDNA),
        (BF16, 2, _UP_TO_CDNA2),
        (BF16, 4, _FROM_CDNA2),
    )
    for element, k, targets in blocked:
        yield _mfma(m, k, element, element, targets, blocks=64 // m)

    for element in (F16, BF16, S8):
        yield _smfmac(m, 8192 // (m * element.bits), element, element, _FROM_CDNA3)
        yield _smfmac(m, 16384 // (m * element.bits), element, element, _CDNA4)
    for encodings, targets in ((_FNUZ, _CDNA3), (_OCP, _CDNA4)):
        for a, b in product(encodings, repeat=2):
            yield _mfma(m, 512 // m, a, b, targets)
            yield _smfmac(m, 1024 // m, a, b, targets)
    for a, b in product(_OCP, repeat=2):
        yield _smfmac(m, 2048 // m, a, b, _CDNA4)
    for a, b in product(SCALED_FORMATS, repeat=2):
        yield _scaled_mfma(m, a, b)


def _rdna_instructions(sparse: bool) -> Iterator[Instruction]:
    for element, c in ((F16, F32), (BF16, F32), (F16, F16), (BF16, BF16)):
        yield _rdna(element, element, c, sparse)
    for types, c in (((S8, U8), S32), (_OCP, F32)):
        yield from (_rdna(a, b, c, sparse) for a, b in product(types, repeat=2))


INSTRUCTIONS = (
    *_cdna_instructions(16),
    *_cdna_instructions(32),
    _mfma(16, 4, F64, F64, _FROM_CDNA2),
    *_rdna_instructions(sparse=False),
    *_rdna_instructions(sparse=True),
)
