"""Defines clang's builtins for AMD's matrix instructions, from what their names say."""

import re
from dataclasses import dataclass

from tests.emulator.instruction.form import BITS, InstructionError, initializer, type_name
from tests.emulator.processors import Processor

_NAME = re.compile(
    r"(?P<kind>mfma_scale|mfma|smfmac|wmma|swmmac)_(?P<d>[a-z]+\d+)_(?P<m>\d+)x\d+x(?P<k>\d+)"
    r"_?(?P<inputs>\w+?)(?:_1k|_w32|_w32_gfx12)?"
)
_TYPES = {"i32": "s32", "i8": "s8", "iu8": "s8", "xf32": "tf32", "fp8": "e4m3", "bf8": "e5m2"}
_FP8_PAIRS = ("fp8_fp8", "fp8_bf8", "bf8_fp8", "bf8_bf8")

_CDNA = ("gfx908", "gfx90a", "gfx942", "gfx950")
_RDNA4 = ("gfx1200", "gfx1201")

# Names, separated by spaces, in which {} stands for each pairing of 8-bit floats.
_BUILTINS = {
    _CDNA: """
        mfma_f32_16x16x1f32 mfma_f32_32x32x1f32 mfma_f32_16x16x4f32 mfma_f32_32x32x2f32
        mfma_f32_16x16x4f16 mfma_f32_32x32x4f16 mfma_f32_16x16x16f16 mfma_f32_32x32x8f16
        mfma_i32_16x16x4i8 mfma_i32_32x32x4i8""",
    _CDNA[:2]: """
        mfma_f32_16x16x2bf16 mfma_f32_32x32x2bf16 mfma_f32_16x16x8bf16 mfma_f32_32x32x4bf16
        mfma_i32_16x16x16i8 mfma_i32_32x32x8i8""",
    _CDNA[1:]: """
        mfma_f32_16x16x4bf16_1k mfma_f32_32x32x4bf16_1k mfma_f32_16x16x16bf16_1k
        mfma_f32_32x32x8bf16_1k mfma_f64_16x16x4f64""",
    _CDNA[2:]: """
        mfma_f32_16x16x32_{} mfma_f32_32x32x16_{} mfma_i32_16x16x32_i8 mfma_i32_32x32x16_i8
        smfmac_f32_16x16x32_f16 smfmac_f32_32x32x16_f16 smfmac_f32_16x16x32_bf16
        smfmac_f32_32x32x16_bf16 smfmac_f32_16x16x64_{} smfmac_f32_32x32x32_{}
        smfmac_i32_16x16x64_i8 smfmac_i32_32x32x32_i8""",
    ("gfx942",): "mfma_f32_16x16x8_xf32 mfma_f32_32x32x4_xf32",
    ("gfx950",): """
        mfma_f32_16x16x32_f16 mfma_f32_32x32x16_f16 mfma_f32_16x16x32_bf16 mfma_f32_32x32x16_bf16
        mfma_i32_16x16x64_i8 mfma_i32_32x32x32_i8
        mfma_scale_f32_16x16x128_f8f6f4 mfma_scale_f32_32x32x64_f8f6f4
        smfmac_f32_16x16x64_f16 smfmac_f32_32x32x32_f16 smfmac_f32_16x16x64_bf16
        smfmac_f32_32x32x32_bf16 smfmac_f32_16x16x128_{} smfmac_f32_32x32x64_{}
        smfmac_i32_16x16x128_i8 smfmac_i32_32x32x64_i8""",
    _RDNA4: """
        wmma_f32_16x16x16_f16_w32_gfx12 wmma_f32_16x16x16_bf16_w32_gfx12
        wmma_f16_16x16x16_f16_w32_gfx12 wmma_bf16_16x16x16_bf16_w32_gfx12
        wmma_f32_16x16x16_{}_w32_gfx12 wmma_i32_16x16x16_iu8_w32_gfx12
        swmmac_f32_16x16x32_f16_w32 swmmac_f32_16x16x32_bf16_w32
        swmmac_f16_16x16x32_f16_w32 swmmac_bf16_16x16x32_bf16_w32
        swmmac_f32_16x16x32_{}_w32 swmmac_i32_16x16x32_iu8_w32""",
}

TARGETS_OF = {
    name.format(pair): targets
    for targets, names in _BUILTINS.items()
    for name in names.split()
    for pair in _FP8_PAIRS
}


@dataclass(frozen=True)
class _Signature:
    parameters: str
    zero_only: tuple[str, ...] = ()  # parameters whose other values are not emulated
    modifiers: str = "{}"
    types: tuple[str, str] | None = None  # of a and b, where parameters choose them


def define(builtin: str, function: str, processor: Processor) -> str:
    """A C++ function that does what `__builtin_amdgcn_<builtin>` does."""
    if builtin not in TARGETS_OF:
        raise InstructionError(f"{builtin} is not an emulated builtin")
    if processor.name not in TARGETS_OF[builtin]:
        raise InstructionError(f"{processor.name} lacks {builtin}")
    kind, d, m, k, inputs = _NAME.fullmatch(builtin).groups()
    m, k, d = int(m), int(k), _TYPES.get(d, d)
    # Whatever its formats, f8f6f4 takes registers for 8-bit elements.
    names = ["fp8"] if inputs == "f8f6f4" else inputs.split("_")
    a, b = (_TYPES.get(name, name) for name in (names[0], names[-1]))
    sparse = kind in ("smfmac", "swmmac")
    blocks = _blocks(builtin, m, k, a) if kind == "mfma" else 1
    bits = {
        "A": m * k * BITS[a] // (2 if sparse else 1),
        "B": k * m * BITS[b],
        "C": m * m * BITS[d],
    }
    sizes = {
        operand: blocks * count // 8 // processor.warp_threads for operand, count in bits.items()
    }

    signature = _signature(kind, inputs, sparse)
    a_type, b_type = signature.types or (_input_type(each, processor) for each in (a, b))
    flushes = processor.name == "gfx90a" and BITS[a] == 16
    form = initializer(
        family=f"emulator::Family::{'rdna4' if processor.name in _RDNA4 else 'cdna'}",
        **{"m": m, "n": m, "k": k, "blocks": blocks},
        **{"a_type": a_type, "b_type": b_type, "d_type": type_name(d)},
        sparse=sparse,
        arithmetic=f"emulator::Arithmetic::{'nearest_flushed' if flushes else 'nearest'}",
    )
    members = {"form": form, "modifiers": signature.modifiers} | {x: f"&{x}" for x in "abcd"}
    if sparse:
        members["indices"] = "index"
    if kind == "mfma_scale":
        members |= {"a_scales": "scales_a", "b_scales": "scales_b"}
    checks = [
        f'static_assert(sizeof({operand}) == {size}, "{operand} of {builtin} has {size} bytes");'
        for operand, size in sizes.items()
    ] + [f'emulator::require_zero("{name}", {name});' for name in signature.zero_only]
    return (
        f"template <class A, class B, class C> C {function}({signature.parameters}) {{"
        f" {' '.join(checks)} C d; emulator::mma({initializer(**members)}); return d; }}\n"
    )


def _blocks(builtin: str, m: int, k: int, dtype: str) -> int:
    """An MFMA too shallow to give every lane a full operand computes several blocks instead."""
    lane_elements = {"f16": 4, "bf16": 4 if builtin.endswith("_1k") else 2, "s8": 4}.get(dtype, 1)
    return max(64 * lane_elements // (m * k), 1)


def _input_type(name: str, processor: Processor) -> str:
    fnuz = processor.name == "gfx942" and name in ("e4m3", "e5m2")
    return type_name(name + "fnuz" if fnuz else name)


def _signature(kind: str, inputs: str, sparse: bool) -> _Signature:
    index = ", unsigned index" if sparse else ""
    if kind == "mfma_scale":
        return _Signature(
            "A a, B b, C c, int format_a, int format_b, unsigned byte_a, "
            "emulator::ScaleOperand scales_a, unsigned byte_b, emulator::ScaleOperand scales_b",
            modifiers=initializer(a_scale_byte="byte_a", b_scale_byte="byte_b"),
            types=("emulator::f8f6f4_type(format_a)", "emulator::f8f6f4_type(format_b)"),
        )
    if kind in ("mfma", "smfmac"):
        parameters = f"A a, B b, C c{index}, unsigned cbsz, unsigned abid"
        modifiers = initializer(cbsz="cbsz", abid="abid")
        if sparse:
            return _Signature(parameters, modifiers=modifiers)
        return _Signature(f"{parameters}, int blgp", zero_only=("blgp",), modifiers=modifiers)
    if inputs == "iu8":
        a, b = (f"{x}_signed ? {type_name('s8')} : {type_name('u8')}" for x in "ab")
        parameters = f"bool a_signed, A a, bool b_signed, B b, C c{index}, bool clamp"
        return _Signature(parameters, zero_only=("clamp",), types=(a, b))
    return _Signature(f"A a, B b, C c{index}")
