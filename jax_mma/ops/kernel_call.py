"""Emits the custom call of a plan, after any pass that brings an operand into the kernel's form."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_mma.arrays.base import Operand
from jax_mma.arrays.blocked import BlockedMatrix
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.ops.spec import Inputs
from jax_mma.plan.config import Form, Plan
from jax_mma.plan.problem import Layout, Problem
from jax_mma.runtime import record
from jax_mma.runtime.device import Device


def call_kernel(
    problem: Problem, plan: Plan, device: Device, binary: bytes, inputs: Inputs
) -> jax.Array:
    """The product of flattened inputs, as [batch, a, b]."""
    sides = [(inputs.a, problem.a.layout), (inputs.b, problem.b.layout)]
    weight, tokens = sides if plan.tiling.weight_is_a else sides[::-1]
    buffers = _weight_buffers(*weight, plan.weight_form)
    buffers["tokens"] = _in_dense_form(*tokens, plan.token_form)
    buffers |= {f"term{index}": term for index, term in enumerate(inputs.terms)}

    shape = (problem.batch_size, problem.a.extent, problem.b.extent)
    call = jax.ffi.ffi_call(device.call_name, jax.ShapeDtypeStruct(shape, problem.result_type.name))
    launch_record = record.encode(plan.launch, binary, [*buffers, "result"])
    return call(*buffers.values(), record=launch_record, binary=binary)


def _weight_buffers(weight: Operand, layout: Layout, form: Form) -> dict[str, jax.Array]:
    if isinstance(weight, Quantized):
        return _weight_buffers(weight.values, layout, form) | {"scales": weight.scale}
    if not isinstance(weight, BlockedMatrix):
        return {"weight": _in_dense_form(weight, layout, form)}
    buffers = {
        "weight": _padded(weight.values, 2, form.extent) if weight.packed_type else weight.values
    }
    if isinstance(weight, SparseMatrix):
        buffers["indices"] = _padded(weight.indices, 2, form.extent)
    return buffers


def _in_dense_form(operand: Operand, layout: Layout, form: Form) -> jax.Array:
    if isinstance(operand, BlockedMatrix):
        layout = Layout.DEPTH_MAJOR if operand.axis == -1 else Layout.TRANSPOSED
        operand = operand.todense()
    assert isinstance(operand, jax.Array)
    array = operand if layout is form.layout else operand.mT
    array = _bf16_parts(array, form.parts) if form.parts > 1 else array.astype(form.type.name)
    return _padded(array, -1, form.extent if form.layout is Layout.TRANSPOSED else form.depth)


def _bf16_parts(array: jax.Array, count: int) -> jax.Array:
    """As [matrix, part, ...]. This is take_part of csrc/device/tile/pairs.cuh."""
    largest = float(jnp.finfo(jnp.bfloat16).max)
    rest, parts = array.astype(jnp.float32), []
    for _ in range(count):
        limited = jnp.where(jnp.isfinite(rest), jnp.clip(rest, -largest, largest), rest)
        # XLA may drop a conversion to bf16 and back as excess precision, but not this.
        part = lax.reduce_precision(limited, exponent_bits=8, mantissa_bits=7)
        parts.append(part.astype(jnp.bfloat16))
        rest = rest - part
    return jnp.stack(parts, axis=1)


def _padded(array: jax.Array, axis: int, size: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths) if size > array.shape[axis] else array
