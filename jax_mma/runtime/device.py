"""Where a product runs: a target, and the way to compile and launch kernels for it."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax

from jax_mma.compiler.binary import Binary, binary_for
from jax_mma.compiler.render import render
from jax_mma.compiler.source import KernelSource
from jax_mma.isa.target import TARGETS, Target
from jax_mma.plan.config import Config, GpuConfig
from jax_mma.plan.launch import Launch
from jax_mma.runtime import record
from jax_mma.runtime.cpu import CPU_CALL, instruction_set, register_cpu_call

_CALL = "jax_mma_launch"
_PLATFORMS = {"nvidia": "cuda", "amd": "rocm"}

# An abstract mesh knows its devices only by their product names.
_PRODUCTS = {
    "sm_70": ("V100",),
    "sm_75": ("T4",),
    "sm_80": ("A100", "A800", "A30"),
    "sm_86": ("A10", "A10G", "A40"),
    "sm_89": ("L4", "L40", "L40S"),
    "sm_90": ("H100", "H200", "H800", "H20", "GH200"),
    "sm_100": ("B200", "GB200"),
    "gfx908": ("MI100",),
    "gfx90a": ("MI210", "MI250", "MI250X"),
    "gfx942": ("MI300A", "MI300X", "MI308X", "MI325X"),
    "gfx950": ("MI350X", "MI355X"),
    "gfx1200": ("9060",),
    "gfx1201": ("9070", "R9700"),
}


@dataclass(frozen=True)
class Device:
    target: Target
    call_name: str = _CALL
    compiler: Callable[[KernelSource], bytes] | None = None  # in place of the vendor's
    prover: Any = None  # the local jax.Device on which a kernel proves itself before its first use
    kind: str | None = None  # what tuning tables call it, if more than its target is known

    def compile(self, source: KernelSource) -> Binary:
        if self.compiler:
            return Binary(self.compiler(source), spilled_bytes=0)
        return binary_for(source, self.target)

    def compile_best(self, ranking: Sequence[Config]) -> tuple[GpuConfig, bytes]:
        """The first config that the compiler builds without a spill, or else with the least.

        What the compiler reports is cached with the binary, so the choice does not depend on what
        a host has compiled before.
        """
        built = []
        for config in ranking:
            assert isinstance(config, GpuConfig)
            built.append((config, self.compile(render(config))))
            if not built[-1][1].spilled_bytes:
                break
        best, binary = min(built, key=lambda each: each[1].spilled_bytes)
        return best, binary.code

    def call(
        self,
        launch: Launch,
        binary: bytes,
        buffers: dict[str, jax.Array],
        output: jax.ShapeDtypeStruct,
    ) -> jax.Array:
        """Emits the custom call of a kernel that writes the buffer named "output"."""
        launch_record = record.encode(launch, binary, [*buffers, "output"])
        call = jax.ffi.ffi_call(self.call_name, output, vmap_method="sequential")
        return call(*buffers.values(), record=launch_record, binary=binary)


def with_vectors(cpu: Device, forced: str | None) -> Device:
    """The CPU with the instruction set that its kernel would use."""
    vectors = instruction_set(forced)
    return replace(cpu, target=replace(cpu.target, vectors=vectors), kind=f"CPU with {vectors}")


def unknown_target(name: str) -> Target:
    """A target that is not in the catalog, and so has no kernel."""
    return Target(name, "cpu", 1, 0)


def device_of(device: Any) -> Device:
    """Takes a jax.Device, which may be real or only described."""
    if device.platform == "cpu":
        return Device(TARGETS["cpu"])
    capability = str(getattr(device, "compute_capability", "")).partition(":")[0]
    name = capability if capability.startswith("gfx") else "sm_" + capability.replace(".", "")
    if name not in TARGETS:
        return Device(unknown_target(device.device_kind))
    target = replace(TARGETS[name], sms=getattr(device, "core_count", TARGETS[name].sms))
    return Device(target, prover=_local_gpu(device.device_kind), kind=device.device_kind)


def device_of_kind(kind: str, sms: int | None) -> Device:
    """Takes what an abstract mesh knows about its GPUs."""
    if local := _local_gpu(kind):
        return device_of(local)
    words = re.findall(r"\w+", kind)
    for name, target in TARGETS.items():
        if any(word in words for word in (name, *_PRODUCTS.get(name, ()))):
            return Device(replace(target, sms=sms or target.sms), kind=kind)
    return Device(unknown_target(kind))


def local_gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="gpu")
    except RuntimeError:  # JAX's way of saying that there is no such backend
        return []


def _local_gpu(kind: str) -> Any:
    return next((each for each in local_gpus() if each.device_kind == kind), None)


def platform_of(target: Target) -> str:
    return _PLATFORMS.get(target.vendor, "cpu")


@cache
def register_call(platform: str) -> None:
    """Registers the launcher for "cuda" or "rocm". This loads no driver."""
    import _jax_mma_launcher

    handlers = getattr(_jax_mma_launcher, f"{platform}_handlers")()
    jax.ffi.register_ffi_target(_CALL, handlers, platform=platform.upper())


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts jax_mma's custom calls.

    It also registers those calls, so a process that only runs an exported program calls it too.
    """
    for platform in _PLATFORMS.values():
        register_call(platform)
    register_cpu_call()
    names = [_CALL, CPU_CALL, *map(_stand_in_call, _PLATFORMS.values())]
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]


_stand_in = jax.make_user_context(None)


def current_stand_in() -> Device | None:
    return _stand_in.value


def current_device() -> Device:
    """Where an uncommitted array would be multiplied."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        chosen = jax.local_devices(backend=chosen)[0]
    return (chosen.platform == "cpu" and current_stand_in()) or device_of(chosen)


def stand_in(
    target: Target,
    driver_library: str,
    compile: Callable[[KernelSource], bytes],
    prove: bool = False,
) -> AbstractContextManager[None]:
    """Makes products on the CPU run `target`'s kernels, through a library with the driver's API.

    The choice is part of jit's cache key, so `compile` must be hashable. A process can open only
    one such library for each vendor.
    """
    platform = platform_of(target)
    _register_stand_in(platform, driver_library)
    prover = jax.local_devices(backend="cpu")[0] if prove else None
    return _stand_in(
        Device(target, _stand_in_call(platform), compile, prover, f"emulated {target}")
    )


def _stand_in_call(platform: str) -> str:
    return f"{_CALL}_on_{platform}_stand_in"


@cache
def _register_stand_in(platform: str, driver_library: str) -> None:
    import _jax_mma_launcher

    handler = getattr(_jax_mma_launcher, f"open_{platform}_stand_in")(driver_library)
    jax.ffi.register_ffi_target(_stand_in_call(platform), handler)
