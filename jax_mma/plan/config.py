"""The planner's answer: a kernel to compile, how to launch it, and what must happen before."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from jax_mma.isa.dtypes import NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.launch import Launch
from jax_mma.plan.problem import Layout, Operand


class KernelConfig(Hashable, Protocol):
    """Everything that is compiled into a kernel. Each kernel family has its own class."""

    @property
    def instruction(self) -> Instruction: ...


class Tiling(NamedTuple):
    """How a problem is divided among blocks. The weight lies along a tile's rows."""

    weight_is_a: bool
    rows: int
    tokens: int
    cluster_rows: int = 1
    cluster_tokens: int = 1
    splits: int = 1

    @property
    def cluster_blocks(self) -> int:
        return self.cluster_rows * self.cluster_tokens * self.splits


@dataclass(frozen=True)
class Form:
    """How an operand lies in memory when the kernel reads it.

    Wherever that differs from how the caller passed it, XLA makes an extra pass over the operand.
    """

    type: NumberType
    layout: Layout
    extent: int  # padded; of a sparse operand only the indices are, unless its values have 6 bits
    depth: int  # padded
    parts: int = 1

    def changes(self, operand: Operand, depth: int) -> list[str]:
        changes = []
        if self.parts > 1:
            changes.append(f"split into {self.parts} {self.type} parts")
        elif self.type != operand.type:
            changes.append(f"converted to {self.type}")
        if self.layout is not operand.layout:
            changes.append("unpacked" if operand.layout.blocked else "transposed")
        if self.extent != operand.extent:
            only_indices = self.layout is Layout.SPARSE and self.type.bits != 6
            copied = "its indices padded" if only_indices else "padded"
            changes.append(f"{copied} from {operand.extent} to {self.extent} along the free axis")
        if self.depth != depth:
            changes.append(f"padded from {depth} to {self.depth} along the contracted axis")
        return changes


@dataclass(frozen=True)
class Plan:
    """Its launch names the buffers "weight", "indices", "scales", "tokens", "term0"... and "result"."""

    target: Target
    config: KernelConfig
    tiling: Tiling
    weight_form: Form
    token_form: Form
    launch: Launch
    summary: str
    xla_is_faster_because: str | None = None
