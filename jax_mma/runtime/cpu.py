"""The extension that holds the CPU kernel, and the instruction sets that it can use here."""

from functools import cache
from itertools import chain
from typing import Any

import jax
import numpy as np

from jax_mma.plan.cpu import ITERATION_K, TABLE_TYPES, CpuConfig
from jax_mma.plan.cpu_epilogue import kernel_steps, scale_terms_of_weights
from jax_mma.plan.problem import Layout, Problem, Term, ceil_div

CPU_CALL = "jax_mma_multiply_on_cpu"
_INTERFACE_VERSION = 4  # kInterfaceVersion of csrc/cpu/module.cc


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
    problem, a, scales = config.kernel_problem, config.a, config.a.scales
    parts = config.partial_outputs
    buffers = buffers | (_with_k_in_parts(buffers, parts) if parts > 1 else {})

    def present(*names: str, prefix: str = "") -> list[jax.Array]:
        return [buffers[prefix + name] for name in names if prefix + name in buffers]

    weights = [present("a", "metadata", "scales", "zero_points", prefix=up) for up in ("", "up_")]
    terms = [_as_stack(buffers[f"term{i}"], term, problem) for i, term in enumerate(problem.terms)]
    further = [present("b_scales"), terms, present("group_sizes", "group_numbers")]
    counted = [present("metadata"), present("scales", "zero_points"), *further]
    scale_terms = [sum(1 << term for term in own) for own in scale_terms_of_weights(problem)]
    matrices, n, k = buffers["b"].shape
    packed_tokens = jax.ShapeDtypeStruct(
        (matrices, ceil_div(k, ITERATION_K), n, ITERATION_K), config.arithmetic.name
    )
    # The parts are the first axis of the batch.
    strides = [[1, *(parts * step for step in each.batch_strides)] for each in (a, problem.b)]
    strides += [[0, *term.batch_strides] for term in problem.terms]
    result, _ = jax.ffi.ffi_call(CPU_CALL, (output, packed_tokens))(
        buffers["b"],
        *chain(*weights, *further),
        operand_counts=np.array([len(each) for each in counted], np.int64),
        instruction_set=config.instruction_set.name,
        layout=a.layout.name,
        weight_type=a.type.short_name,
        has_integer_sums=problem.sum_type.integer,
        scale_terms=np.array(scale_terms, np.int64),
        # The bits of a negative constant wrap.
        steps=np.array(kernel_steps(problem), np.int64).astype(np.int32).ravel(),
        group_size=np.int64(a.group_size),
        group_rows=np.int64(scales.group_rows if scales else 1),
        has_k_major_groups=scales is not None and scales.layout is Layout.K_MAJOR,
        batch=np.array([parts, *problem.batch], np.int64),
        batch_strides=np.array(strides, np.int64).ravel(),
        max_threads=np.int64(config.max_threads),
    )
    return result


def _with_k_in_parts(buffers: dict[str, jax.Array], parts: int) -> dict[str, jax.Array]:
    """For a [K, N] weight and one token. K is outermost, so a part can be a matrix of its own."""

    def split(name: str, stack: jax.Array) -> jax.Array:
        shape = (1, -1) if name.startswith("b") else (-1, stack.shape[2])
        return stack.reshape(parts * len(stack), *shape)

    return {name: split(name, each) for name, each in buffers.items() if "term" not in name}


def _as_stack(array: jax.Array, term: Term, problem: Problem) -> jax.Array:
    """As [matrix, token or 1, row or 1], in a type that the kernel reads."""
    tokens, rows = problem.n if term.varies_along_n else 1, problem.m if term.varies_along_m else 1
    array = array if term.type in TABLE_TYPES else array.astype(np.float32)
    return array.reshape(-1, tokens, rows)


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
