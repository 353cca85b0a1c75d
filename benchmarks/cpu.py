"""Times the CPU kernel against dense `jnp.matmul`, and prints the tables of docs/cpu.md.

Run it as `python -m benchmarks.cpu`, on an idle machine.
"""

import os
import time
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_mma
from jax_mma.bench import check
from jax_mma.runtime.cpu import supported_instruction_sets
from jax_mma.settings import cpu_vectors
from jax_mma.timing import Contender, random_array, rotation, turns, wall_clock

TOKEN_COUNTS = (1, 4, 16, 64, 512)
_LEAST_ROUNDS = 2
_SECONDS_PER_ROW = 1.0
_TOLERANCE = 2**-5


class Layer(NamedTuple):
    size: int  # of both axes of the weight
    cached: bool

    def weights(self, weight: Any) -> Iterator[Any]:
        return repeat(weight) if self.cached else rotation(weight)

    def __str__(self) -> str:
        return f"{self.size} x {self.size}, {'in the cache' if self.cached else 'from memory'}"


class Types(NamedTuple):
    name: str
    tokens: str
    weight: str
    group_size: int | None = None

    def random(self, shape: tuple[int, int], seed: int) -> jax.Array:
        return random_array(shape, self.tokens, 32 if self.tokens == "int8" else 1, seed)

    def sparse_and_dense(self, size: int) -> tuple[Any, jax.Array]:
        """The same numbers, the dense ones in the tokens' type."""
        sparse: Any = jax_mma.prune(self.random((size, size), seed=2))
        if self.weight != self.tokens:
            sparse = jax_mma.quantize(sparse, self.weight, group_size=self.group_size)
        return sparse, jax.jit(lambda weight: weight.todense().astype(self.tokens))(sparse)


LAYERS = (Layer(1024, cached=True), Layer(8192, cached=False))
TYPES = (
    Types("bf16", "bfloat16", "bfloat16"),
    Types("f16", "float16", "float16"),
    Types("f32", "float32", "float32"),
    Types("int8", "int8", "int8"),
    Types("bf16 x int8", "bfloat16", "int8"),
    Types("bf16 x fp8", "bfloat16", "float8_e4m3fn"),
    Types("bf16 x int4", "bfloat16", "int4", group_size=128),
)


def least_times(contenders: dict[str, Contender]) -> dict[str, float]:
    """In microseconds. Whatever else the machine does can only add to a time."""
    deadline = time.perf_counter() + _SECONDS_PER_ROW
    while True:
        for name in turns(contenders, _LEAST_ROUNDS):
            contenders[name].times += _turn(contenders[name])
        if time.perf_counter() > deadline:
            return {name: min(each.times) for name, each in contenders.items()}


def _turn(contender: Contender) -> list[float]:
    """Calls for a few milliseconds, and at least once."""
    times: list[float] = []
    while sum(times) < 20_000:
        times += wall_clock(contender.result, 1)
    return times


def rows(layer: Layer, types: Types) -> Iterator[list[str]]:
    sparse, dense = types.sparse_and_dense(layer.size)
    sparse_weights, dense_weights = layer.weights(sparse), layer.weights(dense)
    # Left to return int8, jnp.matmul wraps around, and beyond one token is 100 times slower.
    sum_type = jnp.int32 if types.tokens == "int8" else None
    in_jnp = partial(jnp.matmul, preferred_element_type=sum_type)

    for count in TOKEN_COUNTS:
        tokens = types.random((count, layer.size), seed=1)
        contenders = {"dense": Contender.compiled(in_jnp, tokens, dense_weights)}
        marks = {}
        for name in supported_instruction_sets():
            with cpu_vectors(name):
                contenders[name] = Contender.compiled(jax_mma.matmul, tokens, sparse_weights)
                marks[name] = "" if jax_mma.explain(tokens, sparse).backend == "mma" else " (XLA)"
        expected = contenders["dense"].result()
        for name in marks:
            check(contenders[name].result(), expected, _TOLERANCE)

        times = least_times(contenders)
        speedups = [f"{times['dense'] / times[name]:.2f}{mark}" for name, mark in marks.items()]
        yield [types.name, str(count), f"{times['dense']:,.0f}", *speedups]


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at first")
    header = ["types", "tokens", "dense, µs", *supported_instruction_sets()]
    for layer in LAYERS:
        print(f"\n### {layer}\n")
        _print_row(header)
        _print_row(["---"] + ["--:"] * (len(header) - 1))
        for types in TYPES:
            for cells in rows(layer, types):
                _print_row(cells)


if __name__ == "__main__":
    main()
