"""Emits the custom call of a plan, after any pass that brings an operand into the kernel's form."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from jax_mma.arrays.base import Operand
from jax_mma.arrays.blocked import BlockedMatrix
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.ops.spec import Inputs
from jax_mma.plan.config import Form, Plan
from jax_mma.plan.problem import Layout
from jax_mma.runtime import record
from jax_mma.runtime.device import Device


def call_kernel(plan: Plan, device: Device, binary: bytes, inputs: Inputs) -> jax.Array:
    """`plan.problem` of flattened inputs, as [batch, a, b]."""
    problem = plan.problem
    sides = [(inputs.a, problem.a.layout), (inputs.b, problem.b.layout)]
    weight, tokens = sides if plan.tiling.weight_is_a else sides[::-1]
    buffers = _buffers("weight", *weight, plan.weight_form) | _buffers(
        "tokens", *tokens, plan.token_form
    )
    buffers |= {f"term{index}": inputs.terms[index] for index in range(len(problem.terms))}

    shape = (plan.partial_results, problem.batch_size, problem.a.extent, problem.b.extent)
    call = jax.ffi.ffi_call(device.call_name, jax.ShapeDtypeStruct(shape, problem.result_type.name))
    launch_record = record.encode(plan.launch, binary, [*buffers, "result"])
    results = call(*buffers.values(), record=launch_record, binary=binary)
    # One by one, because XLA may reorder a reduction.
    return reduce(jnp.add, jnp.unstack(results))


def _buffers(name: str, operand: Operand, layout: Layout, form: Form) -> dict[str, jax.Array]:
    if isinstance(operand, Quantized):
        return _buffers(name, operand.values, layout, form) | {"scales": operand.scale}
    if not form.layout.blocked:
        return {name: _in_dense_form(operand, layout, form)}
    assert isinstance(operand, BlockedMatrix)
    buffers = {name: _padded(operand.values, 2, form.value_extent(operand.values.shape[2]))}
    if isinstance(operand, SparseMatrix):
        buffers["indices"] = _padded(operand.indices, 2, form.extent)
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
    """As [matrix, part, ...]. Like take_part of csrc/device/common/conversion.cuh."""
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
