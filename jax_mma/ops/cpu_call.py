"""Emits the custom call of the CPU kernel, which returns sums and leaves any epilogue to XLA."""

from dataclasses import replace
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from jax_mma.arrays.base import Operand, todense
from jax_mma.arrays.blocked import BlockedMatrix
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.isa.dtypes import BY_NAME, F32
from jax_mma.ops.dtypes import is_inexact, is_narrow
from jax_mma.ops.flatten import Flat, flatten, values_of, with_values
from jax_mma.ops.spec import Inputs, Spec
from jax_mma.plan import cpu, problem
from jax_mma.plan.cpu import CpuPlan
from jax_mma.plan.problem import Layout
from jax_mma.runtime.cpu import CPU_CALL, instruction_set, register_cpu_call


def plan_for_cpu(spec: Spec, inputs: Inputs) -> tuple[Flat, CpuPlan]:
    """Flattens the product without its epilogue. Raises Unsupported if the kernel does not fit."""
    may_round = spec.result_dtype == jnp.bfloat16 and not spec.epilogue
    dtype = spec.result_dtype if may_round else spec.sum_dtype
    sums_only = replace(spec.sums_only, result_dtype=dtype)
    widenings: list[str] = []
    a, b = (_readable(name, spec, inputs, widenings) for name in "ab")
    flat = flatten(sums_only, Inputs(a, b))
    cpu.check(flat.problem)  # first, so that a dense product needs no extension
    plan = cpu.plan(flat.problem, instruction_set(spec.options.cpu_vectors))
    passes = widenings + flat.passes + _passes(flat, plan)
    if spec.epilogue:
        passes.append("the epilogue is applied to the kernel's sums")
    return replace(flat, passes=passes), plan


def _readable(name: str, spec: Spec, inputs: Inputs, passes: list[str]) -> Operand:
    """Widens narrow floats that the kernel does not read. That costs less than expanding them."""
    operand, own = getattr(inputs, name), getattr(spec.labels, name)
    values = values_of(operand)
    dtype = values.dtype
    if not (isinstance(values, SparseMatrix) and is_narrow(dtype) and is_inexact(dtype)):
        return operand
    tokens = prod(size for label, size in spec.labels.sizes(inputs).items() if label not in own)
    group_depth = None
    if isinstance(operand, Quantized):
        group_depth = operand.shape[values.axis] // operand.scale.shape[values.axis]
    vectors = instruction_set(spec.options.cpu_vectors)
    if cpu.reads_as_stored(BY_NAME.get(dtype.name), group_depth, tokens, vectors):
        return operand
    passes.append(f"{name} is copied: converted to bfloat16")
    return with_values(operand, values.astype(jnp.bfloat16))


def call_cpu_kernel(flat: Flat, plan: CpuPlan) -> jax.Array:
    """The sums, with the result's axes."""
    register_cpu_call()
    weight, tokens = plan.weight_first(flat.problem.a, flat.problem.b)
    weight_input, token_input = plan.weight_first(flat.inputs.a, flat.inputs.b)
    sparse, scales = _sparse_and_scales(weight_input, weight)
    shape = (flat.problem.batch_size, tokens.extent, weight.extent)
    sums = jax.ffi.ffi_call(CPU_CALL, jax.ShapeDtypeStruct(shape, plan.sum_type.name))(
        sparse.values,
        sparse.indices,
        _depth_major(token_input, tokens.layout).astype(plan.token_type.name),
        *scales,
        instruction_set=plan.instruction_set.name,
        batch=np.array(flat.problem.batch, np.int64),
        weight_strides=np.array(weight.batch_strides, np.int64),
        token_strides=np.array(tokens.batch_strides, np.int64),
        most_threads=np.int64(plan.most_threads),
    )
    return flat.restore(sums.mT if plan.weight_is_a else sums)


def _sparse_and_scales(
    weight: Operand, planned: problem.Operand
) -> tuple[SparseMatrix, list[jax.Array]]:
    """The scales, if there are any, as [matrix, group, row]."""
    scales = []
    if isinstance(weight, Quantized) and planned.scales:
        scale = weight.scale if planned.scales.layout is Layout.TRANSPOSED else weight.scale.mT
        weight, scales = weight.values, [scale.astype(jnp.float32)]
    assert isinstance(weight, SparseMatrix)
    return weight, scales


def _depth_major(tokens: Operand, layout: Layout) -> jax.Array:
    transposed = (
        tokens.axis == -2 if isinstance(tokens, BlockedMatrix) else layout is Layout.TRANSPOSED
    )
    return todense(tokens).mT if transposed else todense(tokens)


def _passes(flat: Flat, plan: CpuPlan) -> list[str]:
    """What `call_cpu_kernel` has XLA do around the kernel."""
    weight, tokens = plan.weight_first(flat.problem.a, flat.problem.b)
    weight_name, token_name = plan.weight_first(*flat.names)
    scales = weight.scales
    passes = {
        f"{token_name} is transposed": tokens.layout is Layout.TRANSPOSED,
        f"{token_name} is converted to {plan.token_type}": tokens.type != plan.token_type,
        f"the scales of {weight_name} are copied, as float32[group, row]": scales is not None
        and (scales.layout is Layout.DEPTH_MAJOR or scales.type != F32),
        "the sums are transposed": plan.weight_is_a and min(weight.extent, tokens.extent) > 1,
    }
    return [description for description, happens in passes.items() if happens]
