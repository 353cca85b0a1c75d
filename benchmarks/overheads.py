"""What jax_mma costs on the host: compiling, lowering and eager calls. It needs NVRTC, but no GPU.

Each figure is the least CPU time among several new processes, which other load changes little.
"""

import os
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh

import jax_mma
from jax_mma.bench import FORMATS

_PROCESSES = 3
_WIDTH = 4096
_LAYERS = 32
_KERNELS = (("dense_bf16", 4096), ("sparse_bf16", 16), ("sparse_bf16", 4096), ("sparse_int4", 256))
_H100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100", 132, "gpu"))


def trace_and_lower(
    function: Callable[..., Any], *arguments: Any, platform: str = "cuda"
) -> tuple[float, float]:
    """Milliseconds for each, for the CPU or for an H100 that is only described."""
    with jax.sharding.use_abstract_mesh(_H100 if platform == "cuda" else AbstractMesh((), ())):
        start = time.process_time()
        traced = jax.jit(function).trace(*arguments)
        middle = time.process_time()
        traced.lower(lowering_platforms=(platform,))
        return 1e3 * (middle - start), 1e3 * (time.process_time() - middle)


def start_jax() -> None:
    """JAX's first lowering loads much that has nothing to do with us."""
    trace_and_lower(lambda x: jnp.tanh(x @ x), jax.ShapeDtypeStruct((8, 8), jnp.float32))


def lower_kernels() -> list[float]:
    """The first also loads NVRTC and the launcher, and reads the headers."""
    start_jax()
    times = []
    for case, m in _KERNELS:
        chosen = FORMATS[case]
        operands = (
            jax.eval_shape(partial(chosen.random_tokens, m, _WIDTH)),
            jax.eval_shape(partial(chosen.random_weight, _WIDTH, _WIDTH)),
        )
        options = chosen.options | {"backend": "mma"}
        times.append(trace_and_lower(lambda *ab, o=options: jax_mma.matmul(*ab, **o), *operands)[1])
    return times


def lower_model(case: str | None) -> list[float]:
    """Layers of two products with biases and a GELU. Without a case, in `jnp.matmul`."""
    start_jax()
    chosen = FORMATS[case or "dense_bf16"]

    def dense(x: jax.Array, weight: Any, bias: jax.Array, activation: Any = None) -> jax.Array:
        if case is None:
            result = jnp.matmul(x, weight) + bias
            return activation(result) if activation else result
        options = chosen.options | {"bias": bias, "activation": activation, "backend": "mma"}
        return jax_mma.matmul(x, weight, **options)

    def model(x: jax.Array, layers: list[Any]) -> jax.Array:
        for up, down in layers:
            x = x + dense(dense(x, *up, jax.nn.gelu), *down)
        return x

    def parameters(n: int, k: int) -> tuple[Any, Any]:
        weight = jax.eval_shape(partial(chosen.random_weight, n, k))
        return weight, jax.ShapeDtypeStruct((n,), jnp.bfloat16)

    layer = parameters(4 * _WIDTH, _WIDTH), parameters(_WIDTH, 4 * _WIDTH)
    tokens = jax.ShapeDtypeStruct((256, _WIDTH), jnp.bfloat16)
    return [sum(trace_and_lower(model, tokens, [layer] * _LAYERS))]


def _squared_relu(x: jax.Array) -> jax.Array:
    return jnp.square(jax.nn.relu(x))


_EAGER_CALLS: dict[str, Callable[..., jax.Array]] = {
    "jnp": lambda x, sparse, bias: jnp.matmul(x, x),
    "dense": lambda x, sparse, bias: jax_mma.matmul(x, x),
    "sparse": lambda x, sparse, bias: jax_mma.matmul(x, sparse),
    "jnp, bias, GELU": lambda x, sparse, bias: jax.nn.gelu(jnp.matmul(x, x) + bias),
    "dense, bias, GELU": lambda x, sparse, bias: jax_mma.matmul(
        x, x, bias=bias, activation=jax.nn.gelu
    ),
    "jnp, bias, own activation": lambda x, sparse, bias: _squared_relu(jnp.matmul(x, x) + bias),
    "dense, bias, own activation": lambda x, sparse, bias: jax_mma.matmul(
        x, x, bias=bias, activation=_squared_relu
    ),
}


def call_eagerly() -> list[float]:
    """Microseconds, on operands so small that the call is all there is."""
    # Waking another thread would take longer than the call, by an amount that varies.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    x = jnp.ones((8, 8))
    operands = x, jax_mma.prune(x), jnp.ones(8)

    def microseconds(call: Callable[..., jax.Array]) -> float:
        times = timeit.repeat(
            lambda: call(*operands).block_until_ready(),
            timer=time.process_time,
            number=20,
            repeat=30,
        )
        return 1e6 * min(times) / 20

    return [microseconds(call) for call in _EAGER_CALLS.values()]


def least(cache: str | None, measure: Callable[..., list[float]], *arguments: Any) -> list[float]:
    """Without a cache folder, each process gets an empty one."""
    runs = []
    for _ in range(_PROCESSES):
        with TemporaryDirectory() as empty, ProcessPoolExecutor(1, get_context("spawn")) as process:
            os.environ["JAX_MMA_CACHE_DIR"] = cache or empty
            runs.append(process.submit(measure, *arguments).result())
    return [min(times) for times in zip(*runs, strict=True)]


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    print(f"JAX {jax.__version__}")
    with TemporaryDirectory() as cache:  # the first of the processes fills it
        cold, warm = least(None, lower_kernels), least(cache, lower_kernels)
        for (case, m), first, cached in zip(_KERNELS, cold, warm, strict=True):
            print(
                f"{case}, {m} tokens: first use {first:.0f} ms, from the disk cache {cached:.1f} ms"
            )
        for case in (None, "dense_bf16", "sparse_bf16"):
            [milliseconds] = least(cache, lower_model, case)
            print(f"{_LAYERS} layers, traced and lowered, {case or 'jnp'}: {milliseconds:.0f} ms")
        for name, microseconds in zip(_EAGER_CALLS, least(cache, call_eagerly), strict=True):
            print(f"eager {name}: {microseconds:.1f} us")


if __name__ == "__main__":
    main()
