"""Makes a kernel prove itself on a device before its first use there.

A misread lane map or descriptor must never become a wrong result. The proof runs the very binary,
in the same cluster shape, on a small ragged product whose sums are exact.
"""

import hashlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jax_mma.arrays.base import Operand
from jax_mma.arrays.blocked import pack
from jax_mma.arrays.convert import convert
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import prune
from jax_mma.compiler import cache
from jax_mma.isa.dtypes import F32, F64, U4, U8, NumberType
from jax_mma.ops.epilogue import evaluate
from jax_mma.ops.flatten import kernel_buffers, output_of
from jax_mma.ops.spec import Inputs
from jax_mma.plan import problem as planned
from jax_mma.plan.config import GpuConfig
from jax_mma.plan.problem import Layout, Precision, Problem, ceil_div, round_up
from jax_mma.runtime.device import Device

# It goes round the deepest pipeline, and ends inside a stage and inside a block of 2:4 values.
_K = 3560
_BATCH = 2
_MAX_GROUP_ROWS = 3
# A sum then has few non-zero products: an activation does not saturate, and no sum is rounded.
_NONZEROS_IN_B = 16
_PASSED = b"passed"

_failures: dict[tuple[object, ...], str] = {}

Array = np.ndarray[Any, Any]


def passes_proof(config: GpuConfig, device: Device, binary: bytes, *, insists: bool) -> bool:
    """Whether the kernel may be used. A pass is remembered on disk, and a failure in memory.

    A failure raises RuntimeError if the caller `insists` on a kernel, and otherwise warns once.
    """
    if device.prover is None:
        return True
    small, kind = shrunk(config), device.prover.device_kind
    shape = config.cluster_m, config.cluster_n, config.split_k, small.problem.m, small.problem.n
    # Only the launch says how many rows share a scale.
    shares_scales = any(each.scales and each.scales.group_rows > 1 for each in (config.a, config.b))
    key = ("proof", hashlib.sha256(binary).hexdigest(), shape, shares_scales, kind)
    if key not in _failures:
        if cache.read(*key) == _PASSED:
            return True
        # A new thread has none of the caller's traces, meshes or JAX settings.
        with ThreadPoolExecutor(1) as thread:
            wrong, total = thread.submit(_count_wrong, small, device, binary).result()
        if not wrong:
            cache.write(_PASSED, *key)
            return True
        _failures[key] = (
            f"jax_mma's {config.instruction.name} kernel ({config.summary['tile']}) got {wrong} of "
            f"{total} elements of a test product wrong on this {kind}, so it will not be used. "
            "Please report this as a bug, with the output of `jax-mma check`."
        )
        if not insists:
            warnings.warn(f"{_failures[key]} XLA runs such products.", RuntimeWarning, stacklevel=1)
    if insists:
        raise RuntimeError(f'{_failures[key]} Meanwhile, pass backend="xla" or "auto".')
    return False


def shrunk(config: GpuConfig) -> GpuConfig:
    """The same kernel on two cluster tiles of two matrices, which are ragged along every axis."""
    problem = config.problem
    m, n = config.tile_m * config.cluster_m + 32, config.tile_n * config.cluster_n
    # Whether the output's lines are aligned decides which code stores them, so that stays.
    line = problem.m if problem.output_m_major else problem.n
    raggedness = 3 if line * config.kernel_problem.output_type.bits % 128 else 0
    m, n = (m - raggedness, n - 3) if problem.output_m_major else (m - 3, n - raggedness)
    # Every split needs an iteration.
    missing_iterations = max(0, config.split_k - ceil_div(_K, config.iteration_k))
    k = _K + missing_iterations * config.iteration_k

    def of_depth(k: int) -> GpuConfig:
        outer_axes = len(problem.batch) - 1
        shared, own = (0,) * (outer_axes + 1), (0,) * outer_axes + (1,)
        small = replace(
            problem,
            a=replace(_in_small_blocks(problem.a), mn=m, k=k, batch_strides=own),
            b=replace(_in_small_blocks(problem.b), mn=n, k=k, batch_strides=own),
            batch=(1,) * outer_axes + (_BATCH,),
            terms=tuple(term._replace(batch_strides=shared) for term in problem.terms),
        )
        # With one SM, a persistent CTA goes through several tiles.
        return replace(config, problem=small, target=replace(config.target, cores=1))

    # A main loop with long intervals is only compiled where they divide K.
    ragged = of_depth(k)
    if ragged.iteration_k == config.iteration_k:
        return ragged
    return of_depth(round_up(k, config.iteration_k))


def _in_small_blocks(operand: planned.Operand) -> planned.Operand:
    """Even the narrowest tile then has rows with different scales."""
    if operand.scales is None:
        return operand
    group_rows = min(operand.scales.group_rows, _MAX_GROUP_ROWS)
    return replace(operand, scales=operand.scales._replace(group_rows=group_rows))


def _count_wrong(config: GpuConfig, device: Device, binary: bytes) -> tuple[int, int]:
    problem, random = config.kernel_problem, np.random.default_rng(0)
    a = _example(random, problem.a, density=1)
    b = _example(random, problem.b, density=_NONZEROS_IN_B / problem.k)
    if problem.precision not in (Precision.BF16, Precision.F16_SUMS):
        # f32 gets second bf16 parts. No two of them meet, since a kernel may drop that product.
        for parity, (operand, example) in enumerate([(problem.a, a), (problem.b, b)]):
            if operand.type == F32:
                example.values[..., parity::2] *= 1 + 2.0**-8

    def as_stored(array: Array) -> Array:
        return array.swapaxes(1, 2).copy() if problem.output_m_major else array

    sums = as_stored(_scaled(problem.a, a) @ _scaled(problem.b, b).swapaxes(1, 2))
    terms = []
    for term in problem.terms:
        shape = (
            1,
            problem.m if term.varies_along_m else 1,
            problem.n if term.varies_along_n else 1,
        )
        terms.append(as_stored(_powers_of_two(random, term.type, shape)))

    @jax.jit
    def actual_and_expected(a: Any, b: Any, terms: Any, sums: Any) -> tuple[jax.Array, jax.Array]:
        a, b = _stored(problem.a, a), _stored(problem.b, b)
        inputs = Inputs(b, a, terms) if problem.swap_ab else Inputs(a, b, terms)
        buffers = kernel_buffers(config, inputs)
        outputs = device.call(config.launch(), binary, buffers, output_of(config))
        actual = reduce(jnp.add, jnp.split(outputs, config.partial_outputs))
        return actual, convert(evaluate(problem.epilogue, [sums, *terms]), actual.dtype)

    with jax.enable_x64(problem.sum_type == F64):
        results = actual_and_expected(*jax.device_put((a, b, terms, sums), device.prover))
    actual, expected = (each.astype(np.float64) for each in jax.device_get(results))
    right = np.isclose(actual, expected, *_tolerances(problem), equal_nan=True)
    return int(np.sum(~right)), right.size


def _tolerances(problem: Problem) -> tuple[float, float]:
    """The relative and the absolute one. Only an activation's last bits may tip the rounding."""
    after_scales = problem.epilogue[len(problem.with_only_scales().epilogue) :]
    if all(step.operation in ("input", "add", "mul") for step in after_scales):
        return 0, 0
    if problem.output_type.integer:
        return 0, int(problem.epilogue[-1].type == "float32")
    unit = 2.0 ** (1 - problem.output_type.significant_bits)
    return max(unit, 1e-4), max(unit / 16, 1e-4)


def random_pattern(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Which elements a matrix keeps that is 2:4 along its last axis."""
    groups = np.tile([True, True, False, False], (*shape[:-1], shape[-1] // 4, 1))
    return random.permuted(groups, axis=-1).reshape(shape)


class _Example(NamedTuple):
    """An operand as [matrix, m or n, k], with any scales and zero points for its groups."""

    values: Any  # less their zero points
    scale: Any = None
    zero_point: Any = None


def _example(random: np.random.Generator, operand: planned.Operand, density: float) -> _Example:
    """Every operand type holds its codes."""
    shape = (_BATCH, operand.mn, operand.k)
    is_unsigned = operand.type in (U8, U4)
    choices = [1, 2] if is_unsigned and not operand.has_zero_points else [-2, -1, 1, 2]
    values = random.choice(np.array(choices, np.float32), shape)
    values *= random.random(shape) < density
    if operand.sparse:
        values *= random_pattern(random, shape)
    if operand.scales is None:
        return _Example(values)
    groups = (_BATCH, *operand.scales.shape(operand))
    scale = _powers_of_two(random, operand.scales.type, groups)
    if not operand.has_zero_points:
        return _Example(values, scale)
    info = ml_dtypes.iinfo(operand.type.name)
    zero_point = random.integers(info.min + 2, info.max - 1, groups).astype(np.float32)
    return _Example(values, scale, zero_point)


def _for_each_element(operand: planned.Operand, per_group: Any) -> Any:
    assert operand.scales
    rows = np.arange(operand.mn) // operand.scales.group_rows
    return per_group[:, rows][:, :, np.arange(operand.k) // operand.group_size]


def _scaled(operand: planned.Operand, example: _Example) -> Array:
    if operand.scales is None:
        return example.values
    return example.values * _for_each_element(operand, example.scale.astype(np.float32))


def _powers_of_two(
    random: np.random.Generator, element: NumberType, shape: tuple[int, ...]
) -> Array:
    return random.choice([1, 2] if element.integer else [0.25, 0.5, 1], shape).astype(element.name)


def _stored(operand: planned.Operand, example: _Example) -> Operand:
    def laid_out(array: jax.Array, layout: Layout) -> jax.Array:
        return array.mT if layout is Layout.MN_MAJOR else array

    codes, dtype = example.values, np.dtype(operand.type.name)
    if operand.has_zero_points:
        codes += _for_each_element(operand, example.zero_point)
    stored: Operand
    if operand.layout is Layout.SPARSE:
        stored = prune(codes, axis=-1, scores=jnp.abs(example.values)).astype(dtype)
    elif operand.layout is Layout.PACKED:
        stored = pack(codes, dtype, axis=-1)
    else:
        stored = laid_out(codes, operand.layout).astype(dtype)
    if operand.scales is None:
        return stored
    layout = operand.scales.layout
    quantized = Quantized(stored, 1.0).replace(scale=laid_out(example.scale, layout))
    if not operand.has_zero_points:
        return quantized
    return quantized.replace(zero_point=laid_out(example.zero_point, layout).astype(dtype))
