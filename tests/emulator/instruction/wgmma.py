"""PTX's wgmma.mma_async, dense and sparse."""

import re
from dataclasses import dataclass

from tests.emulator.instruction.asm import Operands
from tests.emulator.instruction.form import InstructionError, initializer, require_target, type_name
from tests.emulator.processors import Processor

_WGMMA = re.compile(
    r"wgmma\.mma_async(?P<sparse>\.sp)?\.sync\.aligned\.m64n(?P<n>\d+)k(?P<k>\d+)"
    r"\.(?P<d>\w+)\.(?P<a>\w+)\.(?P<b>\w+)"
)


@dataclass(frozen=True)
class _Family:
    """Input types that may be paired with each other."""

    inputs: tuple[str, ...]
    accumulator: str
    dense_k: int


_FAMILIES = (
    _Family(("f16",), "f32", 16),
    _Family(("bf16",), "f32", 16),
    _Family(("tf32",), "f32", 8),
    _Family(("e4m3", "e5m2"), "f32", 32),
    _Family(("s8", "u8"), "s32", 32),
)


def _check_types_and_shape(wgmma: re.Match[str]) -> None:
    d, a, b = wgmma.group("d", "a", "b")
    n, k = int(wgmma["n"]), int(wgmma["k"])
    for family in _FAMILIES:
        if d == family.accumulator and a in family.inputs and b in family.inputs:
            break
    else:
        raise InstructionError(f"no emulated wgmma multiplies {a} by {b} into {d}")
    n_step = 16 if d == "s32" and n > 32 else 8
    if k != family.dense_k * (2 if wgmma["sparse"] else 1) or n % n_step or not 8 <= n <= 256:
        raise InstructionError(f"m64n{n}k{k} is no shape of this wgmma")


def translate(mnemonic: str, operands: Operands, processor: Processor) -> str:
    wgmma = _WGMMA.fullmatch(mnemonic)
    if not wgmma:
        raise InstructionError("no emulated instruction has this form")
    require_target(processor.sm == 90, processor)
    _check_types_and_shape(wgmma)
    floating = wgmma["d"] == "f32"
    d = operands.vector("d", int(wgmma["n"]) // 2, "+f" if floating else "+r")
    if d != [f"d[{i}]" for i in range(len(d))]:
        raise InstructionError("the accumulators must be d[0], d[1] and so on")

    a_in_registers = operands.next_is_vector()
    uniform = {
        "n": wgmma["n"],
        "a_type": type_name(wgmma["a"]),
        "b_type": type_name(wgmma["b"]),
        "sparse": bool(wgmma["sparse"]),
        "a_in_registers": a_in_registers,
    }
    per_thread = {"d": "d"}
    if a_in_registers:
        per_thread["a"] = "{" + ", ".join(operands.vector("a", 4, "r")) + "}"
    else:
        uniform["a_descriptor"] = operands.scalar("a-desc", "l")
    uniform["b_descriptor"] = operands.scalar("b-desc", "l")
    if wgmma["sparse"]:
        per_thread["metadata"] = operands.scalar("sp-meta", "r")
        uniform["selector"] = operands.scalar("sp-sel", "n")
    uniform["scale_d"] = operands.scalar("scale-d", "n")
    if floating:
        uniform["scale_a"] = operands.scalar("imm-scale-a", "n")
        uniform["scale_b"] = operands.scalar("imm-scale-b", "n")
    if wgmma["a"] in ("f16", "bf16"):
        if not a_in_registers:
            uniform["transpose_a"] = operands.scalar("imm-trans-a", "n")
        uniform["transpose_b"] = operands.scalar("imm-trans-b", "n")
    operands.finish()
    return f"emulator::wgmma({initializer(uniform=initializer(**uniform), **per_thread)});"
