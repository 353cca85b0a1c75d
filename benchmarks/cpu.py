"""Times the CPU kernel. docs/cpu.md has the method.

    python -m benchmarks.cpu table --ggml FOLDER    the table of docs/cpu.md
    python -m benchmarks.cpu experts                the table of `ragged_dot` there
    python -m benchmarks.cpu auto                   checks `auto` on shapes drawn afresh

Run it on an idle machine. On a busy one, pin it to a core with `taskset`: it then counts CPU time.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_mma
from benchmarks.ggml import Ggml
from jax_mma.runtime.cpu import instruction_set
from jax_mma.settings import cpu_vectors
from jax_mma.timing import random_array, turns

Call = Callable[[], Any]

_CHAIN_WEIGHTS = 200_000_000  # They stream from memory, as those of a model do.
_MIN_SHARE_OF_BEST = 0.9
# ggml's threads spin after a call, and would slow down the next contender.
_REST_SECONDS = 0.05
_TURN_SECONDS = 0.05


class Format(NamedTuple):
    weight: str
    peer: str = ""  # ggml's type
    group_size: int | None = None
    sparse: bool = False
    out_in: bool = False  # whether it is stored as `load` gives it, and used as `x @ w.T`
    int8_tokens: bool = False

    def stored(self, dense: jax.Array) -> Any:
        weight: Any = jax_mma.prune(dense) if self.sparse else dense
        if self.weight in ("bfloat16", "float16", "float32"):
            return weight.astype(self.weight)
        scale_dtype = jnp.bfloat16 if self.group_size else jnp.float32
        weight = jax_mma.quantize(
            weight, self.weight, group_size=self.group_size, scale_dtype=scale_dtype
        )
        # By itself, `.mT` would leave the bytes of 4-bit values as they are.
        return weight.mT.replace(values=weight.values.mT) if self.out_in else weight

    def operands(self, x: jax.Array, weight: Any) -> tuple[Any, Any]:
        tokens = jax_mma.quantize(x, jnp.int8, axis=-1) if self.int8_tokens else x
        return tokens, weight.mT if self.out_in else weight

    def multiply(self, x: jax.Array, weight: Any, backend: Any = "auto") -> jax.Array:
        operands = self.operands(x, weight)
        return jax_mma.matmul(*operands, preferred_element_type=x.dtype, backend=backend)

    def __str__(self) -> str:
        parts = [("2:4 " if self.sparse else "") + self.weight]
        return ", ".join(parts + ["[out, in]"] * self.out_in + ["int8 tokens"] * self.int8_tokens)


INT4, INT8 = Format("int4", "Q4_0", group_size=128), Format("int8", "Q8_0")
FORMATS = (
    INT4._replace(sparse=True, int8_tokens=True),
    INT8._replace(sparse=True, int8_tokens=True),
    Format("bfloat16", "BF16", sparse=True),
    INT4._replace(int8_tokens=True),
    INT4._replace(int8_tokens=True, out_in=True),
    INT8._replace(int8_tokens=True),
    INT4._replace(sparse=True),
    INT4,
    INT4._replace(out_in=True),
    INT8,
)
# ggml has nothing like these.
OTHER_FORMATS = (
    Format("float32", sparse=True),
    Format("float16", sparse=True),
    Format("float8_e4m3fn"),
    Format("float8_e4m3fn", sparse=True),
    Format("float4_e2m1fn", group_size=32, out_in=True),
    INT8._replace(out_in=True),
    INT8._replace(out_in=True, int8_tokens=True),
)
EXPERT_FORMATS = (
    Format("float32"),
    Format("bfloat16"),
    Format("bfloat16", sparse=True),
    INT4,
    INT4._replace(sparse=True, int8_tokens=True),
    Format("float4_e2m1fn", group_size=32, out_in=True),
)


def least_seconds(calls: dict[Any, Call], rounds: int, rest: float = 0) -> dict[Any, float]:
    """Whatever else the machine does can only add to a time."""
    clock = time.process_time if len(os.sched_getaffinity(0)) == 1 else time.perf_counter
    least = dict.fromkeys(calls, float("inf"))
    for name in turns(calls, rounds):
        time.sleep(rest)
        turn_end = clock() + _TURN_SECONDS
        while (start := clock()) < turn_end:
            jax.block_until_ready(calls[name]())
            least[name] = min(least[name], clock() - start)
    return least


def _chain(
    multiply: Callable[..., jax.Array], weights: list[Any], repeats: int
) -> Callable[[np.ndarray], Call]:
    copies = [jax.tree.map(jnp.copy, each) for each in weights * repeats]

    @jax.jit
    def run(x: jax.Array, weights: list[Any]) -> jax.Array:
        for weight in weights:
            x = multiply(x, weight)
        return x

    return lambda tokens: partial(run, jnp.asarray(tokens, jnp.bfloat16), copies)


def _check(name: object, actual: Any, expected: np.ndarray) -> None:
    """Rounding every weight to four bits costs about a sixth, and a wrong product all of it."""
    error = np.linalg.norm(np.float32(actual) - expected) / np.linalg.norm(expected)
    if not error < 0.3:
        raise RuntimeError(f"The result of {name} is wrong, by {error:.2f} of its size.")


def table(options: argparse.Namespace) -> None:
    """For a chain of MLPs. Each figure is ggml's time over ours."""
    shapes = [(options.width, options.hidden), (options.hidden, options.width)]
    repeats = max(1, round(options.weights / (2 * options.width * options.hidden)))
    dense = [random_array(shape, jnp.float32, shape[0] ** -0.5, seed=2) for shape in shapes]
    on_host, ggml = [np.asarray(each) for each in dense], Ggml(options.ggml)
    x = np.asarray(random_array((max(options.tokens), options.width), jnp.float32, 1, seed=1))

    chains: dict[Any, Callable[[np.ndarray], Call]] = {}
    for peer in dict.fromkeys(each.peer for each in FORMATS):
        _check(peer, ggml.chain(on_host, 1, peer)(x)(), x @ on_host[0] @ on_host[1])
        chains[peer] = ggml.chain(on_host, repeats, peer)
    for each in FORMATS:
        weights = [each.stored(weight) for weight in dense]
        first, second = (np.float32((w.mT if each.out_in else w).todense()) for w in weights)
        _check(each, _chain(each.multiply, weights, 1)(x)(), x @ first @ second)
        chains[each] = _chain(each.multiply, weights, repeats)

    columns = [
        least_seconds(
            {name: chain(x[:count]) for name, chain in chains.items()},
            options.rounds,
            _REST_SECONDS,
        )
        for count in options.tokens
    ]
    _print_row("Weight", "ggml", *(f"{n} token{'s' * (n > 1)}" for n in options.tokens))
    _print_row("---", "---", *["--:"] * len(columns))
    for each in FORMATS:
        _print_row(each, each.peer, *(f"{t[each.peer] / t[each]:.2f}" for t in columns))
    for peer in dict.fromkeys(each.peer for each in FORMATS):
        print(f"{peer} takes", ", ".join(f"{1e3 * times[peer]:.1f}" for times in columns), "ms")


def _in_one_call(form: Format, x: jax.Array, experts: Any, sizes: jax.Array) -> jax.Array:
    return jax_mma.ragged_dot(*form.operands(x, experts), sizes, preferred_element_type=x.dtype)


def _one_by_one(form: Format, groups: list[jax.Array], experts: list[Any]) -> list[jax.Array]:
    return [form.multiply(x, expert) for x, expert in zip(groups, experts, strict=True)]


def experts(options: argparse.Namespace) -> None:
    """Each figure is another way's time over that of `ragged_dot`."""
    count, shape = options.experts, (options.width, options.hidden)
    dense = random_array((count, *shape), jnp.float32, shape[0] ** -0.5, seed=2)
    random, even = np.random.default_rng(0), np.full(count, 1 / count)
    routings = [np.int32(random.multinomial(mean * count, even)) for mean in options.tokens]
    tokens = [random_array((sizes.sum(), shape[0]), jnp.float32, 1, seed=1) for sizes in routings]
    # lax.ragged_dot takes no compressed weight, and XLA's product is at its fastest in f32.
    by_lax = [
        least_seconds({"lax": partial(jax.jit(lax.ragged_dot), x, dense, sizes)}, 2)["lax"]
        for x, sizes in zip(tokens, routings, strict=True)
    ]
    peers = ("`lax.ragged_dot`", "One by one")
    _print_row("Experts", *(f"{peer}, {mean}" for peer in peers for mean in options.tokens))
    _print_row("---", *["--:"] * 2 * len(routings))
    for form in EXPERT_FORMATS:
        stack = jax.jit(form.stored)(dense)
        apart = [jax.tree.map(itemgetter(i), stack) for i in range(count)]
        columns = []
        for x, sizes in zip(tokens, routings, strict=True):
            x = x.astype(jnp.float32 if form.weight == "float32" else jnp.bfloat16)
            busy = np.flatnonzero(sizes)
            groups = jax.device_put(np.split(np.asarray(x), np.cumsum(sizes[busy])[:-1]))
            calls = {
                "ours": partial(jax.jit(partial(_in_one_call, form)), x, stack, jnp.asarray(sizes)),
                "apart": partial(
                    jax.jit(partial(_one_by_one, form)), groups, [apart[i] for i in busy]
                ),
            }
            _check(form, calls["ours"](), np.float32(np.concatenate(calls["apart"]())))
            columns.append(least_seconds(calls, options.rounds))
        _print_row(
            form,
            *(f"{t / times['ours']:.1f}" for t, times in zip(by_lax, columns, strict=True)),
            *(f"{times['apart'] / times['ours']:.2f}" for times in columns),
        )
    print("lax.ragged_dot takes", ", ".join(f"{1e3 * seconds:.1f}" for seconds in by_lax), "ms")


def auto(options: argparse.Namespace) -> None:
    """Fails if the choice of `auto` is much slower than the other backend for any shape."""
    seed = int(time.time()) if options.seed is None else options.seed
    random, formats, worst = np.random.default_rng(seed), FORMATS + OTHER_FORMATS, 1.0
    _print_row("Weight", "Tokens", "K", "N", "Kernel, µs", "XLA, µs", "auto", "Share of the best")
    for _ in range(options.shapes):
        each = formats[random.integers(len(formats))]
        tokens, k, n = (int(2 ** random.uniform(*ends)) for ends in ((0, 11), (3, 9.5), (5, 12)))
        k *= 4
        x = random_array((tokens, k), random.choice(["bfloat16", "float32"]), 1, seed=1)
        weight = each.stored(random_array((k, n), jnp.float32, 1, seed=2))
        calls = {
            backend: partial(jax.jit(partial(each.multiply, backend=backend)), x, weight)
            for backend in ("mma", "xla")
        }
        times = least_seconds(calls, options.rounds)
        # Under jit a product absorbs `.mT`, which explain learns from `transpose_b`.
        tokens_given, _ = jax.eval_shape(each.operands, x, weight)
        chosen = jax_mma.explain(
            tokens_given, weight, transpose_b=each.out_in, preferred_element_type=x.dtype
        ).backend
        share = min(times.values()) / times[chosen]
        worst = min(worst, share)
        microseconds = (f"{1e6 * seconds:.0f}" for seconds in times.values())
        _print_row(each, f"{tokens} {x.dtype}", k, n, *microseconds, chosen, f"{share:.2f}")
    print(f"With --seed {seed}, the worst share is {worst:.2f}.")
    if worst < _MIN_SHARE_OF_BEST:
        raise SystemExit(1)


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    versus, check = commands.add_parser("table"), commands.add_parser("auto")
    versus.add_argument("--ggml", type=Path, required=True, help="the folder of libggml-cpu.so")
    versus.add_argument("--width", type=int, default=2048)
    versus.add_argument("--hidden", type=int, default=5632)
    versus.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 256])
    versus.add_argument("--weights", type=float, default=_CHAIN_WEIGHTS, help="in the whole chain")
    check.add_argument("--shapes", type=int, default=30)
    check.add_argument("--seed", type=int)
    ragged = commands.add_parser("experts")
    ragged.add_argument("--experts", type=int, default=16)
    ragged.add_argument("--width", type=int, default=2048)
    ragged.add_argument("--hidden", type=int, default=768)
    ragged.add_argument("--tokens", type=int, nargs="+", default=[2, 128], help="for a mean expert")
    for command, run in ((versus, table), (ragged, experts), (check, auto)):
        command.add_argument("--rounds", type=int, default=4)
        command.set_defaults(run=run)
    options = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    cores, vectors = len(os.sched_getaffinity(0)), instruction_set(cpu_vectors.value)
    print(f"JAX {jax.__version__}, {vectors}, {cores} cores, load {os.getloadavg()[0]:.1f}\n")
    options.run(options)


if __name__ == "__main__":
    main()
