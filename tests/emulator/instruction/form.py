"""What all families of instructions are translated into: the structs of machine/instructions.h."""

from tests.emulator.processors import Processor

# fmt: off
BITS = {
    "f64": 64, "f32": 32, "tf32": 32, "s32": 32, "f16": 16, "bf16": 16,
    "e4m3": 8, "e5m2": 8, "s8": 8, "u8": 8,
}
# fmt: on


class InstructionError(Exception):
    """The instruction is malformed, absent from the target, or not emulated."""


def require_target(available: bool, processor: Processor) -> None:
    if not available:
        raise InstructionError(f"{processor.name} lacks this instruction")


def type_name(name: str) -> str:
    return f"emulator::Type::{name}"


def initializer(**members: object) -> str:
    """A designated initializer, whose members must come in the struct's order."""
    values = {k: str(v).lower() if isinstance(v, bool) else v for k, v in members.items()}
    return "{" + ", ".join(f".{name} = {value}" for name, value in values.items()) + "}"
