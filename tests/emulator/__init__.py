"""Runs the project's GPU kernels on the host. README.md says what is modelled and checked."""

import ctypes
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from jax_mma.compiler.source import KernelSource
from jax_mma.isa.target import target_named
from jax_mma.runtime.device import stand_in
from tests.emulator.build import kernel_library, machine_library


@dataclass(frozen=True)
class Fault:
    """A fault to plant in a kernel: `old` becomes `new` in the header of that include name."""

    header: str
    old: str
    new: str

    def plant(self, headers: dict[str, str]) -> dict[str, str]:
        if self.header.startswith("arch/"):
            raise ValueError(f"a fault in {self.header} would be lost: the emulator replaces it")
        text = headers[self.header]
        if (count := text.count(self.old)) != 1:
            raise ValueError(f"{self.old!r} occurs {count} times in {self.header}, not once")
        return headers | {self.header: text.replace(self.old, self.new)}


@dataclass(frozen=True)
class _HostCompiler:
    target: str
    fault: Fault | None

    def __call__(self, source: KernelSource) -> bytes:
        headers = dict(source.headers)
        if self.fault:
            headers = self.fault.plant(headers)
        return bytes(kernel_library(source.main, headers, self.target))


def emulate(
    target: str, *, cores: int | None = None, fault: Fault | None = None, prove: bool = False
) -> AbstractContextManager[None]:
    """Makes products on the CPU plan for `target`, and run its kernels through the real launcher.

    With few `cores`, small problems give each block of a persistent kernel several tiles.
    """
    described = target_named(target)
    if cores is not None:
        described = replace(described, sms=cores)
    return stand_in(described, str(machine_library()), _HostCompiler(target, fault), prove)


def launch_count() -> int:
    """How many kernels this process has begun. JAX is asynchronous, so await results first."""
    return _counter("launch_count")


def cta_count() -> int:
    """How many CTAs those kernels had."""
    return _counter("cta_count")


def bytes_read() -> int:
    """How much those kernels have read from global memory."""
    return _counter("bytes_read")


def _counter(name: str) -> int:
    count = getattr(ctypes.CDLL(str(machine_library())), f"jax_mma_emulator_{name}")
    count.restype = ctypes.c_uint64
    return count()
