"""PTX's mma and mma.sp."""

from dataclasses import dataclass

from tests.emulator.instruction.asm import Operands
from tests.emulator.instruction.form import InstructionError, require_target, type_name
from tests.emulator.instruction.warp import WARP_THREADS, Qualifiers, product_call
from tests.emulator.processors import Processor


@dataclass(frozen=True)
class _Family:
    """Input types that may be paired with each other, and the first SM that has each shape."""

    inputs: tuple[str, ...]
    accumulators: tuple[str, ...]
    dense: dict[str, int]
    sparse: dict[str, int]


_FAMILIES = (
    _Family(
        ("f16",), ("f32", "f16"), {"m8n8k4": 70, "m16n8k8": 75, "m16n8k16": 80}, {"m16n8k32": 80}
    ),
    _Family(("bf16",), ("f32",), {"m16n8k8": 80, "m16n8k16": 80}, {"m16n8k32": 80}),
    _Family(("tf32",), ("f32",), {"m16n8k4": 80, "m16n8k8": 80}, {}),
    _Family(
        ("s8", "u8"), ("s32",), {"m8n8k16": 75, "m16n8k16": 80, "m16n8k32": 80}, {"m16n8k64": 80}
    ),
    _Family(("e4m3", "e5m2"), ("f32",), {"m16n8k16": 89, "m16n8k32": 89}, {"m16n8k64": 89}),
    _Family(("f64",), ("f64",), {"m8n8k4": 80, "m16n8k4": 90, "m16n8k8": 90, "m16n8k16": 90}, {}),
)


def translate(mnemonic: str, operands: Operands, processor: Processor) -> str:
    qualifiers = Qualifiers.of(mnemonic)
    sparse = "sp::ordered_metadata" in qualifiers.others
    if unknown := qualifiers.others - {"sp::ordered_metadata"}:
        raise InstructionError(f".{min(unknown)} is not emulated")
    if qualifiers.layouts != ("row", "col"):
        raise InstructionError("only .row.col is emulated")
    require_target(processor.sm >= _first_sm(qualifiers, sparse), processor)

    d, a, b, _ = qualifiers.types
    m, n, k = qualifiers.mnk
    quad_pairs = qualifiers.shape == "m8n8k4" and a == "f16"
    blocks = 4 if quad_pairs else 1
    # Hopper and sm_100 widen fp8 to f16 first, and sm_120 has a wider adder than Ada.
    narrow = a in ("e4m3", "e5m2") and processor.sm == 89
    form = {
        "family": f"emulator::Family::{'mma_quad_pairs' if quad_pairs else 'mma'}",
        **{"m": m, "n": n, "k": k, "blocks": blocks},
        **{"a_type": type_name(a), "b_type": type_name(b), "d_type": type_name(d)},
        "sparse": sparse,
        "arithmetic": f"emulator::Arithmetic::{'narrow' if narrow else 'toward_zero'}",
    }
    sizes = {"a": m * k // (2 if sparse else 1), "b": k * n, "d": m * n}
    elements = {role: blocks * size // WARP_THREADS for role, size in sizes.items()}
    return product_call(form, operands, {"a": a, "b": b, "d": d}, elements)


def _first_sm(qualifiers: Qualifiers, sparse: bool) -> int:
    if len(qualifiers.types) != 4 or qualifiers.types[0] != qualifiers.types[3]:
        raise InstructionError("the types must be those of d, a, b and c, with c's the same as d's")
    d, a, b, _ = qualifiers.types
    for family in _FAMILIES:
        if d in family.accumulators and a in family.inputs and b in family.inputs:
            shapes = family.sparse if sparse else family.dense
            if qualifiers.shape not in shapes:
                raise InstructionError(f"{qualifiers.shape} is no emulated shape of this mma")
            return shapes[qualifiers.shape]
    raise InstructionError(f"no emulated mma multiplies {a} by {b} into {d}")
