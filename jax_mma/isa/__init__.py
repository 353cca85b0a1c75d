"""The catalog of matrix instructions."""

from jax_mma.isa import amd, nvidia
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import target_named

__all__ = ["Instruction", "instructions"]

CATALOG = nvidia.INSTRUCTIONS + amd.INSTRUCTIONS


def instructions(target: str | None = None) -> tuple[Instruction, ...]:
    """The instructions that jax_mma can use on `target`, or on any target."""
    if target is None:
        return CATALOG
    name = target_named(target).name
    return tuple(each for each in CATALOG if name in each.targets)
