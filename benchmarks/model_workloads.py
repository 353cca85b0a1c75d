"""The rows for parts of a model: a layer of experts, a gate, and a whole decoding step."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_mma
from benchmarks.job import BASELINE, OURS
from benchmarks.rows import Row
from benchmarks.workloads import Workload, matmul, reference, result_bytes, tokens_for
from jax_mma.bench import Format
from jax_mma.timing import Contender, random_array, rotation

_LAYERS = 8
# Each is (block_m, block_n). Its own example searches far more, which would outlast the run.
_MOSAIC_TILES = ((64, 128), (128, 128), (192, 128))


def group_sizes(row: Row) -> jax.Array:
    """As from a balanced router."""
    shares = np.full(row.groups, 1 / row.groups)
    return jnp.asarray(np.random.default_rng(0).multinomial(row.m, shares), jnp.int32)


@lru_cache(maxsize=4)
def stack_of(chosen: Format, count: int, n: int, k: int, seed: int = 2) -> Any:
    """As [count, k, n], whichever way round the format stores it."""
    shape = (count, n, k) if chosen.transposed else (count, k, n)
    stored = chosen.store(random_array(shape, jnp.bfloat16, k**-0.5, seed=seed))
    return stored.mT if chosen.transposed else stored


@jax.jit
def in_bf16(weights: Any) -> Any:
    def expanded(weight: Any) -> jax.Array:
        return weight if isinstance(weight, jax.Array) else weight.todense().astype(jnp.bfloat16)

    return jax.tree.map(expanded, weights, is_leaf=lambda node: hasattr(node, "shape"))


def grouped(row: Row, chosen: Format) -> Workload:
    """No peer has compressed experts, so they all multiply the same numbers in bf16."""
    inputs = tokens_for(chosen, row.m, row.k), group_sizes(row)
    experts = stack_of(chosen, row.groups, row.n, row.k)

    def entrant(
        product: Callable[..., jax.Array], weight: Callable[[], Any], **options: Any
    ) -> Callable[[], Contender]:
        run = jax.jit(lambda inputs, w: product(inputs[0], w, inputs[1]), compiler_options=options)
        return lambda: Contender.compiled(run, inputs, rotation(weight()))

    @cache
    def dense() -> jax.Array:
        return in_bf16(experts)

    entrants = {
        OURS: entrant(partial(jax_mma.ragged_dot, backend="mma"), lambda: experts),
        BASELINE: entrant(
            lax.ragged_dot, partial(stack_of, chosen.plain, row.groups, row.n, row.k)
        ),
    }
    if jax.default_backend() == "gpu":
        flag = {"xla_gpu_experimental_use_ragged_dot_fusion": True}
        entrants["xla_cudnn"] = entrant(lax.ragged_dot, dense, **flag)
        for tile in _MOSAIC_TILES:
            entrants[f"mosaic_{tile[0]}"] = entrant(partial(_mosaic, *tile), dense)
    expected = reference(partial(jax_mma.ragged_dot, backend="xla"), chosen.result)
    untuned = (OURS, *(name for name in entrants if name.startswith("mosaic")))
    read = experts.nbytes // row.groups * int(np.count_nonzero(inputs[1]))
    details = {"bytes": inputs[0].nbytes + read + result_bytes(row, chosen)}
    return Workload(
        entrants, expected(inputs[0], dense(), inputs[1]), details=details, untuned=untuned
    )


def _mosaic(block_m: int, block_n: int, x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    block_n = 64 if w.shape[2] % block_n else block_n
    tiling = {"block_m": block_m, "block_n": block_n, "block_k": 64, "grid_block_n": 4}
    return ragged_dot(x, w, group_sizes=sizes, max_concurrent_steps=4, **tiling)


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def _gate_in_jnp(x: jax.Array, pair: Any) -> jax.Array:
    return _swiglu(*((x @ weight).astype(jnp.float32) for weight in pair)).astype(x.dtype)


def _beside_dense(
    row: Row, chosen: Format, weights_of: Callable[[Format], Any], ours: Any, in_jnp: Any
) -> Workload:
    tokens, weights = tokens_for(chosen, row.m, row.k), weights_of(chosen)
    entrants = {
        OURS: lambda: Contender.compiled(ours, tokens, rotation(weights)),
        BASELINE: lambda: Contender.compiled(in_jnp, tokens, rotation(weights_of(chosen.plain))),
    }
    return Workload(entrants, jax.jit(in_jnp)(tokens, in_bf16(weights)))


def gated(row: Row, chosen: Format) -> Workload:
    def pair_of(chosen: Format) -> Any:
        return tuple(stack_of(chosen, 1, row.n, row.k, seed)[0] for seed in (2, 3))

    # The product of two sums has the rounding errors of both.
    workload = _beside_dense(
        row, chosen, pair_of, partial(matmul, activation=_swiglu), _gate_in_jnp
    )
    return replace(workload, tolerance=2 * workload.tolerance)


def decoding(row: Row, chosen: Format) -> Workload:
    """Scanned gated MLPs. The wall clock sees gaps and copies, which sums of kernel times hide."""

    def layers_of(chosen: Format) -> Any:
        pair = tuple(stack_of(chosen, _LAYERS, row.n, row.k, seed) for seed in (2, 3))
        return pair, stack_of(chosen, _LAYERS, row.k, row.n, seed=4)

    def step(layer: Callable[..., jax.Array], x: jax.Array, layers: Any) -> jax.Array:
        return lax.scan(lambda x, weights: (layer(x, *weights), None), x, layers)[0]

    # The small factor keeps the tokens' size, as a model's norms would.
    def ours(x: jax.Array, pair: Any, down: Any) -> jax.Array:
        return matmul(matmul(x, pair, activation=_swiglu), down, c=x, alpha=1 / _LAYERS)

    def in_jnp(x: jax.Array, pair: Any, down: jax.Array) -> jax.Array:
        return x + _gate_in_jnp(x, pair) @ down / _LAYERS

    workload = _beside_dense(row, chosen, layers_of, partial(step, ours), partial(step, in_jnp))
    return replace(workload, by_wall_clock=True, details={"layers": _LAYERS, "clock": "wall time"})


WORKLOADS = {"grouped": grouped, "gated": gated, "decoding": decoding}
