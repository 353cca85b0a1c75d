"""What only a GPU can show: a busy chip, CUDA graphs, and results past 2^31 elements."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.experts import WEIGHTS, expanded
from tests.support.oracle import assert_exact, f64, small_integers

pytestmark = pytest.mark.parametrize("kernel_backend", ["gpu"], indirect=True)

F32 = {"preferred_element_type": jnp.float32}


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("tokens", [1, 50, 300, 2000])
def test_every_run_on_a_busy_chip_is_exact(kernel_backend, random, kind, tokens):
    """A race shows only when all SMs compete for memory, and then only now and again."""
    x, w = small_integers(random, (tokens, 2048)), WEIGHTS[kind](random, (2048, 3072))
    expected = np.float32(f64(x)) @ np.float32(expanded(w))

    @jax.jit
    def wrong_elements(x, w, expected):
        def step(count, sign):
            result = kernel_backend.matmul(x * sign, w, precision="highest", **F32)
            return count + jnp.sum(result != expected * sign), None

        return jax.lax.scan(step, 0, jnp.tile(jnp.array([1, -1], x.dtype), 100))[0]

    assert wrong_elements(x, w, expected) == 0


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_command_buffer_follows_its_buffers(kernel_backend, random, kind):
    """A graph holds the tensor maps by value, so XLA must record it anew when an address moves."""
    multiply = partial(kernel_backend.matmul, **F32)
    options = {"xla_gpu_graph_min_graph_size": 1}
    layers = jax.jit(lambda x, ws: [multiply(x, w) for w in ws], compiler_options=options)
    calls = [
        (
            jnp.asarray(small_integers(random, (5, 1024))),
            jax.device_put([WEIGHTS[kind](random, (1024, 512)) for _ in range(3)]),
        )
        for _ in range(3)
    ]
    order = [0, 0, 0, 1, 2, 1, 0, 2, 2]
    # The results stay alive, so that each call writes to other addresses.
    results = [layers(*calls[index]) for index in order]
    for index, outputs in zip(order, results, strict=True):
        x, weights = calls[index]
        for output, w in zip(outputs, weights, strict=True):
            assert_exact(output, f64(x) @ expanded(w))


@pytest.mark.parametrize("outputs", [2**15 + 64, 2**15 + 1], ids=["by TMA", "by threads"])
def test_a_result_past_32_bit_indices(kernel_backend, random, outputs):
    tokens, period = 2**16 + 110, 127
    x, w = small_integers(random, (period, 16)), small_integers(random, (16, outputs))
    repeated = np.arange(tokens) % period
    result = kernel_backend.matmul(jnp.asarray(x)[repeated], w)
    assert result.size > 2**31
    expected = (f64(x) @ f64(w)).astype(result.dtype)
    assert jax.jit(lambda result, rows: jnp.all(result == rows[repeated]))(result, expected)
