"""Checks and times the candidates of one product."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mma.arrays.base import Operand, bits_of
from jax_mma.arrays.blocked import BlockedMatrix, pack
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix, prune
from jax_mma.compiler.render import render
from jax_mma.ops.call import choose, multiply_in_jax, multiply_on_device
from jax_mma.ops.dtypes import is_inexact
from jax_mma.ops.groups import Groups
from jax_mma.ops.proof import passes_proof
from jax_mma.ops.spec import Inputs, Spec
from jax_mma.plan.config import Config, GpuConfig
from jax_mma.plan.problem import Problem
from jax_mma.plan.select import Pin
from jax_mma.runtime.device import Device
from jax_mma.runtime.table import XLA, Entry, Timing, describe_choices
from jax_mma.timing import Clock, Contender, random_array, rotation, turns

_MAX_CONFIGS = 8
# Each tile costs a compilation, whereas clusters and splits of one tile mostly share a binary.
_MAX_TILES = 3
_MAX_CONFIGS_PER_TILE = 3
_MIN_GAIN = 1.05
# A chain has enough calls to hide JAX's dispatch, unless fewer already take long. These are its
# most calls and its most multiplications. A call on a GPU is often far shorter than the dispatch.
_CPU_CHAIN = 8, 2**30
_GPU_CHAIN = 32, 2**39

Product = Callable[[Inputs], jax.Array]


def measure(
    problem: Problem, spec: Spec, device: Device, shapes: Inputs, clock: Clock
) -> Entry | None:
    """This is None if no kernel takes the product, so that there is no choice."""
    ranking, _, _ = choose(replace(spec, pin=()), shapes, device)
    if not ranking:
        return None
    if device.target.vendor != "cpu" and not (device.prover or device.compiler):
        raise RuntimeError(
            f"Cannot time products for {device.target}, since no such device is here. Tune where "
            "it is, and load the table here."
        )
    pins = [tuple(config.choices.items()) for config in _shortlist(ranking, device)]
    default = pins[0] if pins and choose(spec, shapes, device)[0] else XLA
    products: dict[Pin, Product] = {XLA: partial(multiply_in_jax, spec, device.target)}
    products |= {pin: partial(multiply_on_device, replace(spec, pin=pin), device) for pin in pins}

    with jax.default_device(device.prover or jax.local_devices(backend="cpu")[0]):
        a, b, terms = map(_example, (shapes.a, shapes.b, shapes.terms))
        up = None if shapes.up is None else _example(shapes.up, seed=1)
        inputs = Inputs(a, b, terms, up, shapes.groups and _example_groups(problem))
        work = (1 if problem.ragged else problem.batch_size) * problem.m * problem.n * problem.k
        on_gpu = device.prover and device.prover.platform == "gpu"
        most_calls, most_work = _GPU_CHAIN if on_gpu else _CPU_CHAIN
        calls = min(max(most_work // work, 1), most_calls)
        contenders = _contenders(products, inputs, calls)
        expected = contenders[XLA].result()[0]
        for pin in pins:
            if not _agree(contenders[pin].result()[0], expected):
                del contenders[pin]
                warnings.warn(
                    f"jax_mma's {describe_choices(pin)} disagrees with XLA on {device.kind}, and "
                    "is left out. Please report this as a bug.",
                    RuntimeWarning,
                    stacklevel=1,
                )
        for pin in turns(contenders):
            contenders[pin].take_turn(clock)

    times = {pin: each.microseconds / calls for pin, each in contenders.items()}
    fastest = min(times, key=times.__getitem__)
    keeps_default = default in times and times[default] < _MIN_GAIN * times[fastest]
    return Entry(
        device_kind=str(device.kind),
        target=device.target.name,
        sms=device.target.sms,
        problem=problem,
        chosen=default if keeps_default else fastest,
        default=default,
        timings=tuple(Timing(pin, round(time, 3)) for pin, time in times.items()),
    )


def _shortlist(ranking: Sequence[Config], device: Device) -> list[Config]:
    """The default first, and then the model's next best, spread over tiles and cluster sizes."""
    if not isinstance(ranking[0], GpuConfig):
        return list(ranking[:_MAX_CONFIGS])
    default, _ = device.compile_best(ranking)
    alike: dict[tuple[int, ...], list[GpuConfig]] = {}
    for config in ranking[ranking.index(default) :]:
        if isinstance(config, GpuConfig) and config.problem == default.problem:
            alike.setdefault((config.tile_m, config.tile_n, config.cluster_ctas), []).append(config)

    listed: list[Config] = []
    tiles: Counter[tuple[int, int]] = Counter()
    for config in filter(None, chain.from_iterable(zip_longest(*alike.values()))):
        tile = config.tile_m, config.tile_n
        has_room = tiles[tile] < _MAX_CONFIGS_PER_TILE and len({*tiles, tile}) <= _MAX_TILES
        if not has_room or len(listed) == _MAX_CONFIGS:
            continue
        binary = device.compile(render(config))
        is_sound = config == default or not binary.spilled_bytes
        if is_sound and passes_proof(config, device, binary.code, insists=False):
            tiles[tile] += 1
            listed.append(config)
    return listed


def _contenders(products: dict[Pin, Product], inputs: Inputs, calls: int) -> dict[Pin, Contender]:
    """Each makes a chain of calls, and every call has a copy of the weight that is not cached."""
    weight, other = sorted("ba", key=lambda name: -getattr(inputs, name).nbytes)
    rotated = [weight]
    if inputs.up is not None:
        rotated, other = ["b", "up"], "a"
    copies = rotation({name: getattr(inputs, name) for name in rotated})
    chains_of_copies = zip(*[copies] * calls, strict=False)

    def chained(product: Product, inputs: Inputs, weights: Sequence[Any]) -> list[jax.Array]:
        results: list[jax.Array] = []
        for copy in weights:
            operands = {**copy, other: getattr(inputs, other)}
            if results:
                operands[other] = _after(results[-1], operands[other])
            inputs = inputs._replace(**operands)  # type: ignore[arg-type]
            results.append(product(inputs))
        return results

    fixed = inputs._replace(**dict.fromkeys(rotated))  # type: ignore[arg-type]
    return {
        pin: replace(
            Contender.compiled(partial(chained, product), fixed, chains_of_copies),
            name=describe_choices(pin),
        )
        for pin, product in products.items()
    }


def _after(result: jax.Array, operand: Operand) -> Operand:
    """The operand, as something that XLA can have only once it has `result`."""

    def on_cpu(result: jax.Array, leaf: jax.Array) -> jax.Array:
        # Its runtime sees through barriers, and would run the calls of a chain side by side.
        origin = (0,) * leaf.ndim
        first = lax.dynamic_slice(leaf, origin, (1,) * leaf.ndim)
        is_nan = jnp.isnan(result.ravel()[0].astype(jnp.float32))
        return lax.dynamic_update_slice(
            leaf, lax.select(is_nan, jnp.zeros_like(first), first), origin
        )

    def elsewhere(result: jax.Array, leaf: jax.Array) -> jax.Array:
        return lax.optimization_barrier((result, leaf))[1]

    (first, *rest), structure = jax.tree.flatten(operand)
    first = lax.platform_dependent(result, first, cpu=on_cpu, default=elsewhere)
    return jax.tree.unflatten(structure, [first, *rest])


def _example_groups(problem: Problem) -> Groups:
    """The tokens are spread over all the groups at random, as by a balanced router."""
    assert problem.ragged
    tokens, listed = getattr(problem, problem.ragged.value), problem.listed_groups
    sizes = np.random.default_rng(0).multinomial(tokens, np.full(listed, 1 / listed))
    return Groups(jnp.asarray(sizes, jnp.int32), jnp.arange(problem.batch_size, dtype=jnp.int32))


def _example(shapes: Any, seed: int = 0) -> Any:
    """Small integers and powers of two, whose sums are exact in any order."""

    def integers(like: Any, dtype: Any) -> jax.Array:
        normal = random_array(like.shape, jnp.float32, spread=1, seed=len(like.shape) + 10 * seed)
        values = jnp.round(normal)
        is_unsigned = jnp.issubdtype(dtype, jnp.unsignedinteger)
        return jnp.clip(jnp.abs(values) if is_unsigned else values, -2, 2).astype(dtype)

    def power_of_two(like: Any) -> jax.Array:
        return jnp.exp2(integers(like, jnp.float32) % 2 - 2).astype(like.dtype)

    if isinstance(shapes, tuple):
        # Terms have no zeros, which as a factor would hide the sums.
        return tuple(power_of_two(x) if is_inexact(x.dtype) else jnp.ones_like(x) for x in shapes)
    if isinstance(shapes, Quantized):
        scale, global_scale = jax.tree.map(power_of_two, (shapes.scale, shapes.global_scale))
        values, zero_point = _example(shapes.codes, seed), jax.tree.map(_example, shapes.zero_point)
        return shapes.replace(
            values=values, scale=scale, zero_point=zero_point, global_scale=global_scale
        )
    if isinstance(shapes, BlockedMatrix):
        dense = integers(shapes, jnp.float32 if is_inexact(shapes.dtype) else shapes.dtype)
        if isinstance(shapes, SparseMatrix):
            return prune(dense, shapes.axis).astype(shapes.dtype)
        return pack(dense, shapes.dtype, shapes.axis)
    return integers(shapes, shapes.dtype)


def _agree(actual: jax.Array, expected: jax.Array) -> bool:
    """The sums are exact, so only the last bits of an activation can tip the final rounding."""
    relative, absolute = 0.0, 1.0
    if is_inexact(actual.dtype):
        relative = absolute = max(2 * float(jnp.finfo(actual.dtype).eps), 1e-3)
    wide = np.float64 if bits_of(actual.dtype) >= 32 else np.float32
    actual_values, expected_values = (x.astype(wide) for x in jax.device_get((actual, expected)))
    return np.allclose(actual_values, expected_values, relative, absolute, equal_nan=True)
