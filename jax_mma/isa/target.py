"""The processors that a product can be planned for."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    name: str
    vendor: Literal["cpu", "nvidia", "amd"]
    # SMs, compute units, or RDNA's pairs of them: the device's if known, else a typical one's.
    sms: int
    smem_bytes: int  # the most that one CTA may use
    vectors: str | None = None  # the instruction set of the CPU kernel, if it is usable

    @property
    def chiplets(self) -> int:
        """Those with an L2 of their own, which take a grid's CTAs in turn."""
        return 8 if self.name in ("gfx942", "gfx950") else 1

    @property
    def warp_threads(self) -> int:
        return 64 if self.name.startswith("gfx9") else 32

    @property
    def flushes_f16(self) -> bool:
        """Whether its matrix instructions read subnormal f16 values as zero."""
        return self.name == "gfx90a"

    @property
    def rounds_to_bf16(self) -> bool:
        """Whether an instruction does that."""
        return self.is_nvidia_from(80) or self.name == "gfx950"

    @property
    def widens_fp4(self) -> bool:
        """Whether an instruction does that."""
        return self.name == "gfx950"

    def is_nvidia_from(self, capability: int) -> bool:
        """Whether it is that generation, such as 80 for sm_80, or a later one."""
        return self.vendor == "nvidia" and int(self.name.removeprefix("sm_")) >= capability

    def __str__(self) -> str:
        return self.name


KIB = 1024

TARGETS = {
    target.name: target
    for target in (
        Target("cpu", "cpu", 1, 0),
        Target("sm_70", "nvidia", 80, 96 * KIB),
        Target("sm_75", "nvidia", 40, 64 * KIB),
        Target("sm_80", "nvidia", 108, 163 * KIB),
        Target("sm_86", "nvidia", 84, 99 * KIB),
        Target("sm_89", "nvidia", 142, 99 * KIB),
        Target("sm_90", "nvidia", 132, 227 * KIB),
        Target("sm_100", "nvidia", 148, 227 * KIB),
        Target("sm_120", "nvidia", 170, 99 * KIB),
        Target("gfx908", "amd", 120, 64 * KIB),
        Target("gfx90a", "amd", 110, 64 * KIB),
        Target("gfx942", "amd", 304, 64 * KIB),
        Target("gfx950", "amd", 256, 160 * KIB),
        Target("gfx1200", "amd", 16, 64 * KIB),
        Target("gfx1201", "amd", 32, 64 * KIB),
    )
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(
            f"Unknown target {name!r}. Use one of: {', '.join(TARGETS)}. An A100 is sm_80, an H100 "
            "sm_90, a B200 sm_100, an MI300 gfx942 and an MI350 gfx950."
        )
    return TARGETS[name]
