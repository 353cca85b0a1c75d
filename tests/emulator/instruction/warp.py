"""What PTX's mma and wmma share: their qualifiers, and the operands d, a, b and c."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tests.emulator.instruction.asm import Operands
from tests.emulator.instruction.form import BITS, InstructionError, initializer

WARP_THREADS = 32


@dataclass(frozen=True)
class Qualifiers:
    """The assembler accepts the kinds in any order. Within a kind, the order matters."""

    shape: str
    layouts: tuple[str, ...]
    types: tuple[str, ...]
    others: frozenset[str]

    @classmethod
    def of(cls, mnemonic: str) -> "Qualifiers":
        words = mnemonic.split(".")[1:]
        shapes = [word for word in words if re.fullmatch(r"m\d+n\d+k\d+", word)]
        layouts = tuple(word for word in words if word in ("row", "col"))
        types = tuple(word for word in words if word in BITS)
        if len(shapes) != 1 or not {"sync", "aligned"} <= set(words):
            raise InstructionError("one shape, .sync and .aligned are required")
        others = frozenset(words) - {*shapes, *layouts, *types, "sync", "aligned"}
        return cls(shapes[0], layouts, types, others)

    @property
    def mnk(self) -> tuple[int, ...]:
        return tuple(int(size) for size in re.findall(r"\d+", self.shape))


def product_call(
    form: Mapping[str, object],
    operands: Operands,
    types: Mapping[str, str],
    elements: Mapping[str, int],
) -> str:
    """`types` and `elements` describe a lane's share of a, b and d, and c is like d."""
    d = operands.registers("d", types["d"], elements["d"], written=True)
    inputs = "".join(
        operands.registers(role, types[like], elements[like]).read_into(f"emulated_{role}")
        for role, like in zip("abc", "abd", strict=True)
    )
    members = {"form": initializer(**form), "modifiers": "{}"}
    members |= {role: f"emulated_{role}" for role in "abcd"}
    if form.get("sparse"):
        members["indices"] = f"arch::bit_cast<uint32_t>({operands.scalar('e', 'r')})"
        members["modifiers"] = initializer(selector=operands.scalar("f", "n"))
    operands.finish()
    call = f"emulator::mma({initializer(**members)});"
    return f"{{ {inputs} {d.declare('emulated_d')} {call} {d.write_from('emulated_d')} }}"
