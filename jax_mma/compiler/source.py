"""A kernel's complete source, held in memory."""

import hashlib
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from jax_mma.isa.target import Target


@dataclass(frozen=True)
class KernelSource:
    main: str
    headers: tuple[tuple[str, str], ...]  # the name to include, and the text

    @cached_property
    def digest(self) -> str:
        texts = (self.main, *(text for header in self.headers for text in header))
        return hashlib.sha256("\0".join(texts).encode()).hexdigest()


class Compiled(NamedTuple):
    binary: bytes
    log: str


def headers_for(target: Target) -> tuple[tuple[str, str], ...]:
    """The device code with the vendor's files as arch/, and target.cuh."""
    own = f"arch/{target.vendor}/"
    headers = [
        (name.replace(own, "arch/"), text)
        for name, text in _device_files()
        if name.startswith(own) or not name.startswith("arch/")
    ]
    return (*headers, ("target.cuh", _target_header(target)))


def _target_header(target: Target) -> str:
    features = {
        "kLoadsMatrices": target.is_nvidia_from(75),
        "kRoundsToBf16": target.rounds_to_bf16,
        "kComputesInBf16": target.is_nvidia_from(80),
        "kConvertsFp8": target.is_nvidia_from(89),
        "kWidensFp4": target.name == "gfx950",
        "kWidensFnuz": target.name == "gfx942",
        "kWidensOcp": target.name in ("gfx950", "gfx1200", "gfx1201"),
    }
    library = f"#define JAX_MMA_HAS_MATH_LIBRARY {int(target.vendor == 'nvidia')}"
    lines = [
        f"constexpr unsigned kWarpThreads = {target.warp_threads};",
        *(f"constexpr bool {name} = {str(value).lower()};" for name, value in features.items()),
    ]
    return "\n".join(["#pragma once", library, "namespace jax_mma::target {", *lines, "}", ""])


@cache
def _device_files() -> tuple[tuple[str, str], ...]:
    """csrc/device, which a wheel carries beside this file."""
    here = Path(__file__).parent
    root = here / "device" if (here / "device").is_dir() else here.parents[1] / "csrc" / "device"
    return tuple(
        (path.relative_to(root).as_posix(), path.read_text(encoding="utf-8"))
        for path in sorted(root.rglob("*.cuh"))
    )


@cache
def package_digest() -> str:
    """Changes whenever this package's code does, released or not."""
    modules = sorted(Path(__file__).parents[1].rglob("*.py"))
    return KernelSource(
        "".join(path.read_text(encoding="utf-8") for path in modules), _device_files()
    ).digest
