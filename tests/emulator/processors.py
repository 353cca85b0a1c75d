"""The emulated GPUs, from their vendors' documentation and not from the package's targets."""

from dataclasses import dataclass

_KIB = 1024


@dataclass(frozen=True)
class Processor:
    name: str
    warp_threads: int
    shared_bytes: int  # the most that one block can have

    @property
    def sm(self) -> int:
        """80 for sm_80, and 0 for AMD's."""
        return int(self.name.removeprefix("sm_")) if self.name.startswith("sm_") else 0

    def header(self) -> str:
        """Describes the processor to the machine."""
        # From sm_80 on, the system keeps the start of the shared window for itself.
        shared_start = _KIB if self.sm >= 80 else 0
        members = (
            f'"{self.name}", {self.sm}, {self.warp_threads}, {shared_start}, {self.shared_bytes}'
        )
        return (
            '#pragma once\n#include "machine/instructions.h"\n'
            f"namespace jax_mma::emulator {{ constexpr Processor kProcessor{{{members}}}; }}\n"
        )


PROCESSORS = {
    processor.name: processor
    for processor in (
        Processor("sm_70", 32, 96 * _KIB),
        Processor("sm_75", 32, 64 * _KIB),
        Processor("sm_80", 32, 163 * _KIB),
        Processor("sm_86", 32, 99 * _KIB),
        Processor("sm_89", 32, 99 * _KIB),
        Processor("sm_90", 32, 227 * _KIB),
        Processor("sm_100", 32, 227 * _KIB),
        Processor("sm_120", 32, 99 * _KIB),
        Processor("gfx908", 64, 64 * _KIB),
        Processor("gfx90a", 64, 64 * _KIB),
        Processor("gfx942", 64, 64 * _KIB),
        Processor("gfx950", 64, 160 * _KIB),
        Processor("gfx1200", 32, 64 * _KIB),
        Processor("gfx1201", 32, 64 * _KIB),
    )
}
