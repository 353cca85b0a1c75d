"""The extension that holds the CPU kernel, and the instruction sets that it can use here."""

from functools import cache
from typing import Any

import jax
import numpy as np

from jax_mma.plan.cpu import CpuConfig

CPU_CALL = "jax_mma_multiply_on_cpu"
_INTERFACE_VERSION = 2  # kInterfaceVersion of csrc/cpu/module.cc


def supported_instruction_sets() -> list[str]:
    """The builds of the kernel that this processor can run, the fastest first."""
    extension = _extension()
    return extension.instruction_sets() if extension else []


def instruction_set(forced: str | None) -> str | None:
    """This is None if the extension is unusable."""
    supported = supported_instruction_sets()
    if not supported:
        return None
    if forced is not None and forced not in supported:
        raise ValueError(
            f"JAX_MMA_CPU_VECTORS or jax_mma.settings.cpu_vectors asks for {forced!r}, but this "
            f"processor runs only {', '.join(supported)}. Name one of those, or none."
        )
    return forced or supported[0]


def call_cpu_kernel(
    config: CpuConfig, buffers: dict[str, jax.Array], output: jax.ShapeDtypeStruct
) -> jax.Array:
    register_cpu_call()
    problem = config.problem
    return jax.ffi.ffi_call(CPU_CALL, output)(
        *(buffers[name] for name in ("a", "metadata", "b", "scales") if name in buffers),
        instruction_set=config.instruction_set.name,
        batch=np.array(problem.batch, np.int64),
        weight_strides=np.array(problem.a.batch_strides, np.int64),
        token_strides=np.array(problem.b.batch_strides, np.int64),
        most_threads=np.int64(config.max_threads),
    )


@cache
def register_cpu_call() -> None:
    if extension := _extension():
        jax.ffi.register_ffi_target(CPU_CALL, extension.handler(), platform="cpu")


def _extension() -> Any:
    """None if it is missing or stale, as when a checkout shadows an older install."""
    try:
        import _jax_mma_cpu
    except ModuleNotFoundError:
        return None
    return _jax_mma_cpu if _jax_mma_cpu.INTERFACE_VERSION == _INTERFACE_VERSION else None
