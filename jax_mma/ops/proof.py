"""Makes a kernel without hardware evidence prove itself on the device before its first use there.

A misread lane map or descriptor must become an error, never a wrong result. The proof runs the very
binary, in the same cluster shape, on a small ragged product whose sums are exact.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jax_mma.arrays.base import Operand
from jax_mma.arrays.blocked import pack
from jax_mma.arrays.convert import convert
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import prune
from jax_mma.compiler import cache
from jax_mma.isa import dtypes
from jax_mma.isa.dtypes import NumberType
from jax_mma.ops import epilogue as fusion
from jax_mma.ops.kernel_call import call_kernel
from jax_mma.ops.spec import Inputs
from jax_mma.plan import problem as planned
from jax_mma.plan.config import Plan
from jax_mma.plan.evidence import has_run_on_hardware
from jax_mma.plan.problem import Layout, Precision, Problem, ceil_div, round_up
from jax_mma.plan.select import select
from jax_mma.runtime.device import Device

# It goes round the deepest ring of stages, and ends inside a stage and a block of 2:4 values.
_DEPTH = 3560
_BATCH = 2
# A sum then has few non-zero products: an activation does not saturate, and no sum is rounded.
_NONZERO_TOKENS = 16
_PASSED = b"passed"

Array = np.ndarray[Any, Any]


def prove(plan: Plan, device: Device, binary: bytes) -> None:
    """Raises RuntimeError if the kernel is wrong. A pass is remembered on disk."""
    if device.prover is None or has_run_on_hardware(plan):
        return
    small_plan = plan_for_proof(plan)
    shape = plan.tiling, small_plan.problem.b.extent
    key = ("proof", hashlib.sha256(binary).hexdigest(), shape, device.prover.device_kind)
    if cache.read(*key) == _PASSED:
        return
    # A new thread has none of the caller's traces, meshes or JAX settings.
    with ThreadPoolExecutor(1) as thread:
        wrong, total = thread.submit(_count_wrong, small_plan, device, binary).result()
    if wrong:
        raise RuntimeError(
            f"jax_mma's {plan.config.instruction.name} kernel ({plan.summary}) got {wrong} of "
            f"{total} elements of a test product wrong on this {device.prover.device_kind}, so it "
            'will not be used. Pass backend="xla", and please report this message.'
        )
    cache.write(_PASSED, *key)


def plan_for_proof(plan: Plan) -> Plan:
    # With one core, a block goes through several tiles.
    small_plan = select(_small(plan), replace(plan.target, cores=1), plan.pin, plan.tiling)
    assert small_plan.config == plan.config
    return small_plan


def _small(plan: Plan) -> Problem:
    """The same kind of problem, of two patches and two matrices, and ragged along every axis."""
    problem, tiling = plan.problem, plan.tiling
    rows, tokens = tiling.rows * tiling.cluster_rows + 32, tiling.tokens * tiling.cluster_tokens
    a_extent, b_extent = (rows, tokens) if tiling.weight_is_a else (tokens, rows)
    # Whether the result's lines are aligned decides which code stores them.
    b_extent -= 3 * bool(problem.b.extent * problem.result_type.bits % 128)
    outer_axes = len(problem.batch) - 1
    shared, own = (0,) * (outer_axes + 1), (0,) * outer_axes + (1,)
    groups = [each.scales.group_depth for each in (problem.a, problem.b) if each.scales]
    # Every split needs a step.
    step = plan.config.step_depth
    depth = _DEPTH + step * max(0, tiling.splits - ceil_div(_DEPTH, step))
    return replace(
        problem,
        a=replace(problem.a, extent=a_extent - 3, batch_strides=own),
        b=replace(problem.b, extent=b_extent, batch_strides=own),
        depth=round_up(depth, max(groups, default=1)),
        batch=(1,) * outer_axes + (_BATCH,),
        terms=tuple(replace(term, batch_strides=shared) for term in problem.terms),
    )


def _count_wrong(plan: Plan, device: Device, binary: bytes) -> tuple[int, int]:
    problem, random = plan.problem, np.random.default_rng(0)
    weight_is_a, token_density = plan.tiling.weight_is_a, _NONZERO_TOKENS / problem.depth
    a = _example(random, problem.a, problem.depth, 1 if weight_is_a else token_density)
    b = _example(random, problem.b, problem.depth, token_density if weight_is_a else 1)
    if problem.precision not in (Precision.BF16, Precision.F16_SUMS):
        # f32 gets second bf16 parts. No two of them meet, since a kernel may drop that product.
        for parity, (operand, (values, _)) in enumerate([(problem.a, a), (problem.b, b)]):
            values[..., parity::2] *= 1 + 2.0**-8 * (operand.type == dtypes.F32)
    sums = _scaled(*a) @ _scaled(*b).mT
    terms = [
        _powers_of_two(
            random,
            term.type,
            (problem.a.extent**term.varies_along_a, problem.b.extent**term.varies_along_b),
        )
        for term in problem.terms
    ]

    @jax.jit
    def actual_and_expected(a: Any, b: Any, terms: Any, sums: Any) -> tuple[jax.Array, jax.Array]:
        inputs = Inputs(_stored(problem.a, *a), _stored(problem.b, *b), tuple(terms))
        expected = convert(
            fusion.evaluate(problem.epilogue, [sums, *terms]), problem.result_type.name
        )
        return call_kernel(plan, device, binary, inputs), expected

    with jax.enable_x64(problem.sum_type == dtypes.F64):
        results = actual_and_expected(*jax.device_put((a, b, terms, sums), device.prover))
    actual, expected = (np.asarray(each).astype(np.float64) for each in results)
    # Sums are exact. Only an activation's last bits may differ, and tip the final rounding.
    inexact = any(step.operation not in ("input", "add", "mul") for step in problem.epilogue)
    if problem.result_type.integer:
        tolerance = {"rtol": 0.0, "atol": float(inexact and problem.epilogue[-1].type == "float32")}
    else:
        unit = 2.0 ** (1 - problem.result_type.significant_bits)
        tolerance = {"rtol": inexact * max(unit, 1e-4), "atol": inexact * max(unit / 16, 1e-4)}
    return int(np.sum(~np.isclose(actual, expected, equal_nan=True, **tolerance))), actual.size


def _example(
    random: np.random.Generator, operand: planned.Operand, depth: int, density: float
) -> tuple[Array, Array]:
    """Values, which every operand type holds, and scales, both as [matrix, extent, depth]."""
    shape = (_BATCH, operand.extent, depth)
    values = random.choice(
        np.array([1, 2] if operand.type == dtypes.U8 else [-2, -1, 1, 2], np.float32), shape
    )
    values *= random.random(shape) < density
    if operand.layout is Layout.SPARSE:
        keeps = random.permuted(np.tile([True, True, False, False], (values.size // 4, 1)), axis=1)
        values *= keeps.reshape(shape)
    if operand.scales is None:
        return values, np.ones((1, 1, 1), np.float32)
    groups = depth // operand.scales.group_depth
    return values, _powers_of_two(random, operand.scales.type, (*shape[:2], groups))


def _scaled(values: Array, scale: Array) -> Array:
    return values * np.repeat(scale.astype(np.float32), values.shape[2] // scale.shape[2], axis=2)


def _powers_of_two(
    random: np.random.Generator, element: NumberType, shape: tuple[int, ...]
) -> Array:
    return random.choice([1, 2] if element.integer else [0.25, 0.5, 1], shape).astype(
        _dtype(element)
    )


def _dtype(element: NumberType) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, element.name, element.name))


def _stored(operand: planned.Operand, values: jax.Array, scale: jax.Array) -> Operand:
    def laid_out(array: jax.Array, layout: Layout) -> jax.Array:
        return array.mT if layout is Layout.TRANSPOSED else array

    stored: Operand
    if operand.layout is Layout.SPARSE:
        stored = prune(values, axis=-1).astype(_dtype(operand.type))
    elif operand.layout is Layout.PACKED:
        stored = pack(values, _dtype(operand.type), axis=-1)
    else:
        stored = laid_out(values, operand.layout).astype(_dtype(operand.type))
    if operand.scales is None:
        return stored
    return Quantized(stored, 1.0).replace(scale=laid_out(scale, operand.scales.layout))
