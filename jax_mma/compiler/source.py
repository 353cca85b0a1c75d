"""A kernel's complete source, held in memory."""

import hashlib
import os
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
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
        return hashlib.sha256(b"".join(map(_digest_of, texts))).hexdigest()


@lru_cache(maxsize=1024)
def _digest_of(text: str) -> bytes:
    """Kernels share nearly all their text, which is hashed once."""
    return hashlib.sha256(text.encode()).digest()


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
        "kWidensFp4": target.widens_fp4,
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
    # pathlib would take three times as long, in every process that lowers a kernel.
    files = {}
    for folder, _, names in os.walk(root):
        for path in (f"{folder}/{name}" for name in names if name.endswith(".cuh")):
            with open(path, "rb") as file:  # noqa: PTH123
                files[path.removeprefix(f"{root}/")] = file.read().decode()
    return tuple(sorted(files.items()))


@cache
def package_digest() -> str:
    """Changes whenever this package's code does, released or not."""
    modules = sorted(Path(__file__).parents[1].rglob("*.py"))
    return KernelSource(
        "".join(path.read_text(encoding="utf-8") for path in modules), _device_files()
    ).digest
