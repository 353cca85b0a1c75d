"""A kernel's complete source, held in memory."""

import hashlib
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path


@dataclass(frozen=True)
class KernelSource:
    main: str
    headers: tuple[tuple[str, str], ...]  # the name to include, and the text

    @cached_property
    def digest(self) -> str:
        texts = (self.main, *(text for header in self.headers for text in header))
        return hashlib.sha256("\0".join(texts).encode()).hexdigest()


@cache
def device_headers() -> tuple[tuple[str, str], ...]:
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
        "".join(path.read_text(encoding="utf-8") for path in modules), device_headers()
    ).digest
