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
from jax_mma.ops.groups import Groups
from jax_mma.ops.spec import Inputs
from jax_mma.plan import problem as planned
from jax_mma.plan.config import GpuConfig
from jax_mma.plan.problem import Layout, Precision, Problem, Ragged, ceil_div, round_up
from jax_mma.runtime.device import Device

# It goes round the deepest pipeline, and ends inside a stage and inside a block of 2:4 values.
_K = 3560
_BATCH = 2
_MAX_GROUP_ROWS = 3
# Of the tokens. The matrices are those of the middle groups, so some tokens are in neither.
_GROUP_SHARES = (0.07, 0.61, 0.23, 0.09)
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
    if problem.ragged is Ragged.N:
        n += config.tile_n * config.cluster_n  # One group then has several tiles.
    # Every split needs an iteration.
    missing_iterations = max(0, config.split_k - ceil_div(_K, config.iteration_k))
    k = _K + missing_iterations * config.iteration_k

    def of_depth(k: int) -> GpuConfig:
        outer_axes = len(problem.batch) - 1
        shared, own = (0,) * (outer_axes + 1), (0,) * outer_axes + (1,)
        a_strides = shared if problem.ragged is Ragged.K else own
        b_strides = shared if problem.ragged else own
        small = replace(
            problem,
            a=replace(_in_small_blocks(problem.a), mn=m, k=k, batch_strides=a_strides),
            b=replace(_in_small_blocks(problem.b), mn=n, k=k, batch_strides=b_strides),
            listed_groups=len(_GROUP_SHARES) if problem.ragged else 0,
            batch=(1,) * outer_axes + (_BATCH,),
            terms=tuple(term._replace(batch_strides=shared) for term in problem.terms),
        )
        # With one SM, a persistent CTA goes through several tiles.
        return replace(config, problem=small, target=replace(config.target, sms=1))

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
    weights = [
        _example(random, problem.a, problem.matrices(problem.a), density=1)
        for _ in range(2 if problem.a.is_paired else 1)
    ]
    a = weights[0]
    b = _example(random, problem.b, problem.matrices(problem.b), _NONZEROS_IN_B / problem.k)
    if problem.precision not in (Precision.BF16, Precision.F16_SUMS):
        # f32 gets second bf16 parts. No two of them meet, since a kernel may drop that product.
        for parity, (operand, example) in enumerate([(problem.a, a), (problem.b, b)]):
            if operand.type == F32:
                example.values[..., parity::2] *= 1 + 2.0**-8

    def as_stored(array: Array) -> Array:
        return array.swapaxes(1, 2).copy() if problem.output_m_major else array

    groups, is_in_group = _example_groups(problem)
    scaled_b = _scaled(problem.b, b).swapaxes(1, 2) * is_in_group
    sums = [as_stored(_scaled(problem.a, each) @ scaled_b) for each in weights]
    is_written = (
        as_stored(is_in_group.max(0, keepdims=True)) if problem.ragged is Ragged.N else True
    )
    if problem.ragged is Ragged.N:
        sums = [each.sum(0, keepdims=True) for each in sums]
    terms = []
    for term in problem.terms:
        shape = (
            1,
            problem.m if term.varies_along_m else 1,
            problem.n if term.varies_along_n else 1,
        )
        terms.append(as_stored(_powers_of_two(random, term.type, shape)))

    @jax.jit
    def actual_and_expected(
        weights: Any, b: Any, terms: Any, groups: Any, sums: Any, is_written: Any
    ) -> tuple[jax.Array, jax.Array]:
        (a, *up), b = [_stored(problem.a, each) for each in weights], _stored(problem.b, b)
        operands: Any = (b, a) if problem.swap_ab else (a, b)
        buffers = kernel_buffers(
            config, Inputs(*operands)._replace(terms=terms, up=up[0] if up else None, groups=groups)
        )
        outputs = device.call(config.launch(), binary, buffers, output_of(config))
        actual = reduce(jnp.add, jnp.split(outputs, config.partial_outputs))
        expected = evaluate(problem.epilogue, [sums[0], *terms, *sums[1:]])
        return actual, convert(jnp.where(is_written, expected, 0), actual.dtype)

    arguments = weights, b, terms, groups, sums, is_written
    with jax.enable_x64(problem.sum_type == F64):
        results = actual_and_expected(*jax.device_put(arguments, device.prover))
    actual, expected = (each.astype(np.float64) for each in jax.device_get(results))
    right = np.isclose(actual, expected, *_tolerances(problem), equal_nan=True)
    return int(np.sum(~right)), right.size


def _example_groups(problem: Problem) -> tuple[Groups | None, Array]:
    """With them comes which elements of B each matrix multiplies, as [matrix, k or 1, n or 1]."""
    if not problem.ragged:
        return None, np.ones((1, 1, 1), bool)
    tokens = problem.k if problem.ragged is Ragged.K else problem.n
    sizes = (tokens * np.array(_GROUP_SHARES)).astype(np.int32) | 1
    numbers = np.arange(1, 1 + _BATCH, dtype=np.int32)
    is_in_group = np.searchsorted(sizes.cumsum(), np.arange(tokens), "right") == numbers[:, None]
    groups = Groups(sizes, numbers)  # type: ignore[arg-type]
    return groups, np.expand_dims(is_in_group, 2 if problem.ragged is Ragged.K else 1)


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


def _example(
    random: np.random.Generator, operand: planned.Operand, matrices: int, density: float
) -> _Example:
    """Every operand type holds its codes."""
    shape = (matrices, operand.mn, operand.k)
    is_unsigned = operand.type in (U8, U4)
    choices = [1, 2] if is_unsigned and not operand.has_zero_points else [-2, -1, 1, 2]
    values = random.choice(np.array(choices, np.float32), shape)
    values *= random.random(shape) < density
    if operand.sparse:
        values *= random_pattern(random, shape)
    if operand.scales is None:
        return _Example(values)
    groups = (matrices, *operand.scales.shape(operand))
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
