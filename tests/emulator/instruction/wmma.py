"""PTX's wmma.load, wmma.mma and wmma.store."""

from tests.emulator.instruction.asm import Operands
from tests.emulator.instruction.form import InstructionError, initializer, require_target, type_name
from tests.emulator.instruction.warp import WARP_THREADS, Qualifiers, product_call
from tests.emulator.processors import Processor

_SHAPES = ("m16n16k16", "m32n8k16", "m8n32k16")

# By input type: its shapes, its accumulators, and the first SM that has it.
_INPUTS = {
    "f16": (_SHAPES, ("f32", "f16"), 70),
    "s8": (_SHAPES, ("s32",), 72),
    "u8": (_SHAPES, ("s32",), 72),
    "bf16": (_SHAPES, ("f32",), 80),
    "tf32": (("m16n16k8",), ("f32",), 80),
}


def translate(mnemonic: str, operands: Operands, processor: Processor) -> str:
    qualifiers = Qualifiers.of(mnemonic)
    others = {word.removesuffix("::cta") for word in qualifiers.others}
    if others == {"mma"}:
        return _product(qualifiers, operands, processor)
    for action, role in (("load", "a"), ("load", "b"), ("load", "c"), ("store", "d")):
        if others == {action, role, "shared"}:
            return _transfer(role, qualifiers, operands, processor)
    raise InstructionError("only plain products, and loads and stores in .shared, are emulated")


def _product(qualifiers: Qualifiers, operands: Operands, processor: Processor) -> str:
    match qualifiers.types:
        case (d, c) if c == d:
            a = "f16"
        case (d, a, b, c) if c == d and a == b != "f16":
            pass
        case _:
            raise InstructionError(
                "a and b must have one type, unnamed if f16, and so must c and d"
            )
    if len(qualifiers.layouts) != 2:
        raise InstructionError("a and b each need a layout")
    _check_types(qualifiers.shape, processor, input_type=a, accumulator=d)
    m, n, k = qualifiers.mnk
    form = {
        "family": "emulator::Family::wmma",
        **{"m": m, "n": n, "k": k},
        **{"a_type": type_name(a), "b_type": type_name(a), "d_type": type_name(d)},
        "a_column_major": qualifiers.layouts[0] == "col",
        "b_column_major": qualifiers.layouts[1] == "col",
    }
    types = {"a": a, "b": a, "d": d}
    elements = {role: _elements(role, dtype, qualifiers) for role, dtype in types.items()}
    return product_call(form, operands, types, elements)


def _transfer(role: str, qualifiers: Qualifiers, operands: Operands, processor: Processor) -> str:
    if len(qualifiers.types) != 1 or len(qualifiers.layouts) != 1:
        raise InstructionError("one type and one layout are required")
    (dtype,) = qualifiers.types
    is_input = role in "ab"
    _check_types(
        qualifiers.shape, processor, **{"input_type" if is_input else "accumulator": dtype}
    )
    elements = _elements(role, dtype, qualifiers)
    if role == "d":
        address = operands.shared_address("p")
        fragment = operands.registers("r", dtype, elements)
    else:
        fragment = operands.registers("r", dtype, elements, written=True)
        address = operands.shared_address("p")
    stride = operands.scalar("stride", "r", "n")
    operands.finish()
    rows, columns = _extent(role, qualifiers)
    matrix = initializer(
        operand=f"emulator::Operand::{role if is_input else 'accumulator'}",
        rows=rows,
        columns=columns,
        type=type_name(dtype),
        column_major=qualifiers.layouts == ("col",),
        address=f"arch::bit_cast<uint32_t>({address})",
        stride=f"arch::bit_cast<uint32_t>({stride})",
    )
    array = "emulated_fragment"
    if role == "d":
        return f"{{ {fragment.read_into(array)} emulator::wmma_store({matrix}, {array}); }}"
    load = f"emulator::wmma_load({matrix}, {array});"
    return f"{{ {fragment.declare(array)} {load} {fragment.write_from(array)} }}"


def _check_types(
    shape: str, processor: Processor, input_type: str | None = None, accumulator: str | None = None
) -> None:
    first_sms = [
        first_sm
        for name, (shapes, accumulators, first_sm) in _INPUTS.items()
        if shape in shapes and input_type in (None, name) and accumulator in (None, *accumulators)
    ]
    if not first_sms:
        raise InstructionError(f"no emulated wmma has these types in the shape {shape}")
    require_target(processor.sm >= min(first_sms), processor)


def _extent(role: str, qualifiers: Qualifiers) -> tuple[int, int]:
    m, n, k = qualifiers.mnk
    return {"a": (m, k), "b": (k, n)}.get(role, (m, n))


def _elements(role: str, dtype: str, qualifiers: Qualifiers) -> int:
    """An f16 input has eight registers whatever its shape."""
    rows, columns = _extent(role, qualifiers)
    return 16 if dtype == "f16" and role in "ab" else rows * columns // WARP_THREADS
