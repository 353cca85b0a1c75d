"""Where a product runs: a target, and the way to compile and launch kernels for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax

from jax_mma.compiler.binary import binary_for
from jax_mma.compiler.source import KernelSource
from jax_mma.isa.target import TARGETS, Target

CUDA_CALL = "jax_mma_launch"
STAND_IN_CALL = "jax_mma_launch_on_stand_in"

# A mesh knows its devices only by such names.
_HOPPER_KINDS = ("H100", "H200", "H800", "H20", "GH200")


@dataclass(frozen=True)
class Device:
    target: Target
    call_name: str = CUDA_CALL
    compiler: Callable[[KernelSource], bytes] | None = None  # in place of the vendor's
    prover: Any = None  # the local jax.Device on which a kernel proves itself before its first use

    def compile(self, source: KernelSource) -> bytes:
        return self.compiler(source) if self.compiler else binary_for(source, self.target)


def unknown_target(name: str) -> Target:
    """One for which there is no kernel."""
    return Target(name, "cpu", 1, 0)


def device_of(device: Any) -> Device:
    """From a jax.Device, real or only described."""
    if device.platform == "cpu":
        return Device(TARGETS["cpu"])
    capability = str(getattr(device, "compute_capability", ""))
    name = capability if capability.startswith("gfx") else "sm_" + capability.replace(".", "")
    if name not in TARGETS:
        return Device(unknown_target(device.device_kind))
    target = replace(TARGETS[name], cores=getattr(device, "core_count", TARGETS[name].cores))
    return Device(target, prover=_local_gpu(device.device_kind))


def device_of_kind(kind: str, cores: int | None) -> Device:
    """From what an abstract mesh knows about its GPUs."""
    if local := _local_gpu(kind):
        return device_of(local)
    if not any(word in _HOPPER_KINDS for word in kind.replace("-", " ").split()):
        return Device(unknown_target(kind))
    return Device(replace(TARGETS["sm_90"], cores=cores or TARGETS["sm_90"].cores))


def local_gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="gpu")
    except RuntimeError:  # JAX's way of saying that there is no such backend
        return []


def _local_gpu(kind: str) -> Any:
    return next((each for each in local_gpus() if each.device_kind == kind), None)


@cache
def register_cuda_call() -> None:
    import _jax_mma_launcher

    jax.ffi.register_ffi_target(CUDA_CALL, _jax_mma_launcher.cuda_handlers(), platform="CUDA")


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts jax_mma's custom calls.

    It also registers those calls, so a process that only runs an exported program calls it too.
    """
    register_cuda_call()
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in (CUDA_CALL, STAND_IN_CALL)]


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

    The choice is part of jit's cache key, so `compile` must be hashable. A process can open only one
    such library.
    """
    _register_stand_in(driver_library)
    prover = jax.local_devices(backend="cpu")[0] if prove else None
    return _stand_in(Device(target, STAND_IN_CALL, compile, prover))


@cache
def _register_stand_in(driver_library: str) -> None:
    import _jax_mma_launcher

    jax.ffi.register_ffi_target(STAND_IN_CALL, _jax_mma_launcher.open_stand_in(driver_library))
