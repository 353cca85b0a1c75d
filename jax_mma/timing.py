"""The timing core of `bench`, `tune` and the benchmarks. docs/performance.md has the method."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle
from math import ceil
from statistics import median
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_mma.compat import kernel_milliseconds

ROUNDS = 3
_ROTATED_BYTES = 256 * 2**20  # five times an H100's L2
_MAX_COPIES = 128
_MAX_CALLS_PER_TURN = 9
_TURN_SECONDS = 0.1
_RANDOM_PERIOD = 1_048_573  # a prime, so that no two rows or tiles are alike

# A clock makes a number of calls, each of which waits for its result, and gives their microseconds.
Clock = Callable[[Callable[[], object], int], list[float]]
Name = TypeVar("Name")


def random_array(shape: tuple[int, ...], dtype: DTypeLike, spread: float, seed: int) -> jax.Array:
    """Normal values. They are made on the host, where a new shape costs no compilation."""
    count = int(np.prod(shape))
    values = np.random.default_rng(seed).standard_normal(min(count, _RANDOM_PERIOD), np.float32)
    values = np.clip(spread * values, -127, 127).astype(dtype)
    repeated = np.resize(values.view(f"u{values.itemsize}"), shape)
    return jax.device_put(repeated.view(dtype))


def wall_clock(call: Callable[[], object], calls: int) -> list[float]:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    return times


def kernel_clock(call: Callable[[], object], calls: int) -> list[float]:
    """Adds up the times of each call's kernels."""
    milliseconds = kernel_milliseconds(lambda: deque((call() for _ in range(calls)), maxlen=0))
    return sums_per_call([1e3 * each for each in milliseconds], calls)


def sums_per_call(kernel_times: list[float], calls: int) -> list[float]:
    kernels, surplus = divmod(len(kernel_times), calls)
    if surplus or not kernels:
        raise RuntimeError(f"The profiler recorded {len(kernel_times)} kernels in {calls} calls.")
    return [sum(kernel_times[kernels * call : kernels * (call + 1)]) for call in range(calls)]


def try_clock(clock: Clock) -> Clock:
    """Raises unless the clock works here, and goes on working after its first turn."""
    ones = jnp.ones(1024)

    def call() -> None:
        jnp.negative(ones).block_until_ready()

    call()
    if min(clock(call, 2) + clock(call, 2)) <= 0:
        raise RuntimeError("The clock does not advance.")
    return clock


@cache
def best_clock() -> Clock:
    try:
        return try_clock(kernel_clock)
    except (ImportError, RuntimeError):  # It is no NVIDIA GPU, or another profiler holds it.
        return wall_clock


def rotation(weight: Any, copy: Callable[[Any], Any] = jnp.copy) -> Iterator[Any]:
    """Copies of a weight without end, each of which has left the caches before it comes again."""
    parts = jax.tree.leaves(weight, is_leaf=lambda node: hasattr(node, "nbytes"))
    count = min(ceil(_ROTATED_BYTES / sum(part.nbytes for part in parts)), _MAX_COPIES)
    copies = [jax.tree.map(copy, weight) for _ in range(count - 1)]
    return cycle([weight, *jax.block_until_ready(copies)])


@dataclass
class Contender:
    """`run` takes a weight and waits for its result.

    Each call is thus alone on the device: XLA cannot merge or hoist it, and its kernels overlap no
    other call's.
    """

    run: Callable[[Any], Any]
    weights: Iterator[Any]
    to_jax: Callable[[Any], Any] = lambda result: result
    name: str = ""
    times: list[float] = field(default_factory=list)

    @classmethod
    def compiled(
        cls, function: Callable[..., Any], fixed: Any, weights: Iterator[Any]
    ) -> "Contender":
        """Times the JAX function `function(fixed, weight)`, which it compiles first."""
        jitted: Any = function if hasattr(function, "lower") else jax.jit(function)
        executable = jitted.lower(fixed, next(weights)).compile()
        return cls(lambda weight: jax.block_until_ready(executable(fixed, weight)), weights)

    def result(self) -> Any:
        return self.to_jax(self._call())

    def take_turn(self, clock: Clock) -> None:
        # The first call wakes the device, and tells how many more fit in a turn.
        [first] = wall_clock(self._call, 1)
        calls = min(max(int(1e6 * _TURN_SECONDS / first), 1), _MAX_CALLS_PER_TURN)
        self.times += clock(self._call, calls)

    @property
    def microseconds(self) -> float:
        return median(self.times)

    def _call(self) -> Any:
        return self.run(next(self.weights))


def turns(names: Iterable[Name], rounds: int = ROUNDS) -> Iterator[Name]:
    """Each round starts with another contender, so that none always meets a cool device."""
    order = list(names)
    for _ in range(rounds):
        yield from order
        order = order[1:] + order[:1]
