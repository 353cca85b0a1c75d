"""Times `jax_mma.matmul` beside `jnp.matmul`, on any device. docs/performance.md has the method."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import cycle
from math import inf
from statistics import median
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_mma.api import explain, matmul
from jax_mma.arrays.base import Operand, bits_of, todense
from jax_mma.arrays.quantized import quantize
from jax_mma.arrays.sparse import prune
from jax_mma.compat import kernel_milliseconds

_ROTATED_BYTES = 256 * 2**20  # five times an H100's L2
_MAX_COPIES = 128
ROUNDS = 3
_MAX_CALLS_PER_TURN = 9
_TURN_SECONDS = 0.1
_RANDOM_PERIOD = 1_048_573  # a prime, so that no two rows or tiles are alike
_FAST_FP8 = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM

# Makes a number of calls, each of which waits for its result, and gives their microseconds.
Clock = Callable[[Callable[[], object], int], list[float]]


@dataclass(frozen=True)
class Format:
    """The operands and options of `tokens[m, k] @ weight[k, n]`.

    Two 8-bit operands have no scales, which is the one form that every library takes.
    """

    tokens: str
    weight: str
    result: str = "bfloat16"
    sparse: bool = False
    group_size: int | None = None
    scale: str = "float32"
    precision: lax.PrecisionLike = None

    @property
    def transposed(self) -> bool:
        """Whether the weight is stored as [n, k], as the matrix units want narrow types."""
        return self.sparse or bits_of(self.weight) <= 8

    @property
    def plain(self) -> "Format":
        """What `jnp.matmul` would be given instead."""
        if self.tokens == "float32":
            return Format("float32", "float32", "float32", precision=self.precision)
        return Format("bfloat16", "bfloat16")

    @property
    def options(self) -> dict[str, Any]:
        return {
            "transpose_b": self.transposed,
            "precision": self.precision,
            "preferred_element_type": jnp.dtype(self.result),
        }

    def tolerance(self, k: int) -> float:
        """For `check`. A misplaced tile gives more than 1."""
        if self.precision == "highest" and self.result == "float32":
            return 2**-12
        # Fast fp8 sums are cut to 13 bits at every step.
        return 2**-5 + (k * 2**-17 if self.precision is _FAST_FP8 else 0)

    def random_tokens(self, m: int, k: int) -> jax.Array:
        return random_array((m, k), self.tokens, 32 if self.tokens == "int8" else 1, seed=1)

    def random_weight(self, n: int, k: int) -> Operand:
        shape = (n, k) if self.transposed else (k, n)
        return self.store(random_array(shape, self.plain.weight, k**-0.5, seed=2))

    def store(self, weight: jax.Array) -> Operand:
        stored = prune(weight, axis=-1) if self.sparse else weight
        if bits_of(self.weight) > 8:
            return stored
        quantized = quantize(
            stored, self.weight, -1, group_size=self.group_size, scale_dtype=self.scale
        )
        return quantized.values if bits_of(self.tokens) == 8 else quantized

    @partial(jax.jit, static_argnums=0)
    def expand(self, weight: Operand) -> jax.Array:
        """The same numbers as a weight of the plain format."""
        dense = todense(weight).astype(self.plain.weight)
        return dense.T if self.transposed else dense


_BF16, _FP8 = "bfloat16", "float8_e4m3fn"
FORMATS = {
    "dense_bf16": Format(_BF16, _BF16),
    "sparse_bf16": Format(_BF16, _BF16, sparse=True),
    "dense_fp8": Format(_FP8, _FP8, precision=_FAST_FP8),
    "sparse_fp8": Format(_FP8, _FP8, sparse=True, precision=_FAST_FP8),
    "dense_fp8_accurate": Format(_FP8, _FP8),
    "sparse_fp8_accurate": Format(_FP8, _FP8, sparse=True),
    "dense_int8": Format("int8", "int8", "int32"),
    "sparse_int8": Format("int8", "int8", sparse=True),
    "dense_int4": Format(_BF16, "int4", group_size=128, scale=_BF16),
    "sparse_int4": Format(_BF16, "int4", sparse=True, group_size=128, scale=_BF16),
    "dense_int8_weight": Format(_BF16, "int8"),
    "sparse_int8_weight": Format(_BF16, "int8", sparse=True),
    "dense_fp8_weight": Format(_BF16, _FP8),
    "dense_fp6_weight": Format(_BF16, "float6_e2m3fn"),
    "dense_mxfp4_weight": Format(_BF16, "float4_e2m1fn", group_size=32, scale="float8_e8m0fnu"),
    "dense_f32": Format("float32", "float32", "float32", precision="highest"),
    "sparse_f32": Format("float32", "float32", "float32", sparse=True, precision="highest"),
}
DEFAULT_FORMATS = ("dense_bf16", "sparse_bf16")


def random_array(shape: tuple[int, ...], dtype: DTypeLike, spread: float, seed: int) -> jax.Array:
    """Normal values. They are made on the host, where a new shape costs no compilation."""
    count = int(np.prod(shape))
    values = np.random.default_rng(seed).standard_normal(min(count, _RANDOM_PERIOD), np.float32)
    values = np.clip(spread * values, -127, 127).astype(dtype)
    repeated = np.resize(values.view(f"u{values.itemsize}"), shape)
    return jax.device_put(repeated.view(dtype))


@jax.jit
def _worst_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """As a share of the element's own magnitude plus the typical one."""
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    size = jnp.abs(expected) + jnp.sqrt(jnp.mean(expected**2))
    errors = jnp.where(actual == expected, 0, jnp.abs(actual - expected) / size)
    return jnp.where(jnp.isnan(errors), inf, errors).max()


def check(actual: Any, expected: Any, tolerance: float) -> None:
    error = max(map(float, jax.tree.leaves(jax.tree.map(_worst_error, actual, expected))))
    if error > tolerance:
        raise RuntimeError(
            f"The result is wrong: an element is off by {error:.3g} of its size, and rounding "
            f"explains {tolerance:.3g}."
        )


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
def _best_clock() -> Clock:
    try:
        return try_clock(kernel_clock)
    except (ImportError, RuntimeError):  # not an NVIDIA GPU, or another profiler holds it
        return wall_clock


def rotation(weight: Any, copy: Callable[[Any], Any] = jnp.copy) -> Iterator[Any]:
    """Copies of a weight without end, each of which has left the caches before it comes again."""
    parts = weight if isinstance(weight, tuple) else (weight,)
    count = min(-(-_ROTATED_BYTES // sum(part.nbytes for part in parts)), _MAX_COPIES)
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
    times: list[float] = field(default_factory=list)

    @classmethod
    def compiled(
        cls, function: Callable[..., Any], fixed: Any, weights: Iterator[Any]
    ) -> "Contender":
        """For the JAX function `function(fixed, weight)`."""
        executable = jax.jit(function).lower(fixed, next(weights)).compile()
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


def turns(names: Iterable[str], rounds: int = ROUNDS) -> Iterator[str]:
    """Each round starts with another contender, so that none always meets a cool device."""
    order = list(names)
    for _ in range(rounds):
        yield from order
        order = order[1:] + order[:1]


class Comparison(NamedTuple):
    format: str
    backend: str  # "mma" for our kernel, or "xla"
    ours_us: float
    jnp_us: float  # on dense operands: f32 for the f32 formats, otherwise bf16
    device_time: bool  # or else wall time, which includes JAX's dispatch

    @property
    def speedup(self) -> float:
        return self.jnp_us / self.ours_us


def compare(m: int, n: int, k: int, *formats: str) -> list[Comparison]:
    """Checks and times `x[m, k] @ w[k, n]` in the named `FORMATS`, on the default device."""
    if min(m, n, k) < 1:
        raise ValueError(f"Sizes must be positive, but {m=}, {n=} and {k=}.")
    formats = formats or DEFAULT_FORMATS
    for name in formats:
        if name not in FORMATS:
            raise ValueError(f"Unknown format {name!r}. Use one of {', '.join(FORMATS)}.")
        group = FORMATS[name].group_size or (4 if FORMATS[name].sparse else 1)
        if k % group:
            raise ValueError(f"{name} has groups of {group} along k. Use k={k + -k % group}.")
    return [_compare(m, n, k, name) for name in formats]


def _compare(m: int, n: int, k: int, name: str) -> Comparison:
    chosen, plain = FORMATS[name], FORMATS[name].plain
    tokens, weight = chosen.random_tokens(m, k), chosen.random_weight(n, k)
    in_jnp = partial(jnp.matmul, precision=plain.precision)
    ours = Contender.compiled(partial(matmul, **chosen.options), tokens, rotation(weight))
    theirs = Contender.compiled(
        in_jnp, plain.random_tokens(m, k), rotation(plain.random_weight(n, k))
    )
    expected = in_jnp(tokens.astype(plain.tokens), chosen.expand(weight))
    check(ours.result(), expected, chosen.tolerance(k))

    explanation = explain(tokens, weight, **chosen.options)
    [device] = tokens.devices()
    clock = _best_clock() if device.platform == "gpu" else wall_clock
    contenders = {"ours": ours, "jnp": theirs}
    for turn in turns(contenders):
        contenders[turn].take_turn(clock)
    return Comparison(
        name, explanation.backend, ours.microseconds, theirs.microseconds, clock is kernel_clock
    )
