"""Sums and values stay in range wherever the true result is ordinary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.support.backends import running_on
from tests.support.oracle import assert_exact, f64

INNER = (((1,), (0,)), ((), ()))
DEEP = 150_528  # an image of 224 x 224 x 3


@pytest.mark.parametrize(
    "options",
    [
        {"preferred_element_type": jnp.float32},
        {"alpha": 0.5},
        {"bias": np.float32(0)},
        {"activation": lambda sums: sums * 0.5},
    ],
)
def test_integer_sums_under_a_float_result_do_not_wrap(backend, options):
    x = np.full((1, DEEP), 200, np.uint8)
    factor = 0.5 if options.keys() & {"alpha", "activation"} else 1
    np.testing.assert_allclose(backend.matmul(x, x.T, **options), factor * 200**2 * DEEP, 1e-3)


def test_dot_general_gives_what_lax_gives_for_deep_integer_sums(backend):
    x = np.full((1, DEEP), 200, np.uint8)
    np.testing.assert_allclose(jax_mma.dot_general(x, x.T, INNER, None, "float32"), 6.02112e9, 1e-3)
    wrapped = jax.lax.dot_general(x, x.T, INNER, None, "int32")
    assert_exact(jax_mma.dot_general(x, x.T, INNER, None, "int32"), f64(wrapped))


@pytest.mark.parametrize("sparse", [False, True])
def test_quantized_sums_do_not_wrap(backend, random, sparse):
    column = random.random((600_000, 1), np.float32)
    tokens = jax_mma.quantize(column, jnp.int8).T
    weight = jax_mma.quantize(jax_mma.prune(column) if sparse else column, jnp.int8)
    expected = f64(tokens.todense()) @ f64(weight.todense())
    np.testing.assert_allclose(backend.matmul(tokens, weight), expected, 1e-3)


def test_shallow_integer_sums_stay_exact_under_a_float_result(backend):
    x = np.int8([[127] * 2048 + [1] + [127] * 2048])
    w = np.int8([[127] * 2048 + [1] + [-127] * 2048]).T
    assert_exact(backend.matmul(x, jax_mma.Quantized(w, 0.5)), [[0.5]])


@pytest.mark.parametrize("place", ["emulator", "gpu"])
@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("weight_type", ["float16", "int8", "2:4"])
def test_gfx90a_keeps_subnormal_f16(place, precision, weight_type):
    x = np.full((1, 64), 5e-5, np.float16)
    w = np.full((64, 8), 100, "float16" if weight_type == "2:4" else weight_type)
    w = jax_mma.prune(w) if weight_type == "2:4" else w
    with running_on(place, "gfx90a") as backend:
        result = backend.matmul(x, w, precision=precision)
    np.testing.assert_allclose(result, 0.16 if weight_type == "2:4" else 0.32, 2e-3)


@pytest.mark.parametrize("place", ["emulator", "gpu"])
def test_gfx90a_keeps_small_f16_gradients(place):
    x, w = jnp.ones((128, 64), jnp.float16), jnp.ones((64, 256), jnp.float16)
    with running_on(place, "gfx90a") as backend:
        gradient = jax.grad(lambda w: backend.matmul(x, w).mean())(w)
    assert_exact(gradient, np.full((64, 256), 1 / 256))


@pytest.mark.parametrize("backend_name", ["xla", "auto"])
@pytest.mark.parametrize("token_type", ["float32", "bfloat16"])
@pytest.mark.parametrize(("token", "weight"), [(1e33, 0.01), (1e-33, 0.01), (1e-33, 1e20)])
def test_xla_scales_codes_before_their_sums_overflow(backend_name, token_type, token, weight):
    x = jnp.full((1, 4096), token, token_type)
    w = jax_mma.quantize(jnp.full((4096, 8), weight), jnp.int8)

    def product(x):
        return jax_mma.matmul(x, w, backend=backend_name, preferred_element_type=jnp.float32)

    for result in (product(x), jax.vjp(product, x)[0]):
        np.testing.assert_allclose(result, f64(x) @ f64(w.todense()), 1e-4)
