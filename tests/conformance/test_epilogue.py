"""alpha, beta, c, bias and the activation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_mma
from tests.emulator import emulate
from tests.support.activations import FUSED
from tests.support.oracle import assert_exact, f64, masked, normal, small_integers

F32 = {"preferred_element_type": jnp.float32}

NOT_FUSED = {
    "softmax": jax.nn.softmax,
    "flip": lambda x: x[..., ::-1],
    "sine": jnp.sin,
    "captures_an_array": lambda x: x * np.arange(24, dtype=np.float32),
    "halves_the_columns": jax.nn.glu,
    "ramp": lambda x: x + lax.broadcasted_iota(x.dtype, x.shape, 1),
}


@pytest.mark.parametrize("name", [*FUSED, *NOT_FUSED])
def test_activations(backend, random, name):
    x, w = normal(random, (8, 16)), jax_mma.prune(normal(random, (16, 24)))
    options = {"bias": normal(random, 24), "activation": (FUSED | NOT_FUSED)[name], **F32}
    layer = partial(backend.matmul, **options)
    for result in (layer(x, w), jax.jit(layer)(x, w)):
        jax_mma.testing.assert_matmul_close(result, x, w, **options)
    passes = jax_mma.explain(x, w, target="sm_90", **options).passes
    assert bool(passes) == (name in NOT_FUSED)


@pytest.mark.parametrize(
    "activation",
    [
        jax.nn.relu,
        jax.nn.gelu,
        jax.nn.sigmoid,
        jnp.tanh,
        lambda x: lax.clamp(-1.0, x, 1.0) + jnp.sign(x) + jnp.round(x) + jnp.floor(x) - jnp.ceil(x),
    ],
)
def test_activations_of_extreme_values_match_jax(backend, activation):
    values = jnp.asarray(
        [[np.nan, np.inf, -np.inf, 1e30, -1e30, 1e-20, -100, 2.5, -0.5]], "bfloat16"
    )
    ones = jnp.ones((1, 1), "bfloat16")
    result = backend.matmul(ones, values, activation=jax.jit(activation), **F32)
    np.testing.assert_allclose(result, activation(values.astype("float32")), rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("large", [False, True])
def test_an_activation_with_state_is_read_on_every_call(backend, large):
    slope = 2.0

    def activation(x):
        return slope * x

    x, w = jnp.ones((257 if large else 1, 8), jnp.bfloat16), jnp.ones((8, 256), jnp.bfloat16)
    assert backend.matmul(x, w, activation=activation)[0, 0] == 16
    slope = 3.0
    assert backend.matmul(x, w, activation=activation)[0, 0] == 24


@pytest.mark.parametrize(
    ("dtype", "preferred", "expected"),
    [("bfloat16", None, 258), ("int8", None, 258), ("int8", "int8", 127)],
)
def test_a_small_eager_call_does_not_trace_its_activation(dtype, preferred, expected):
    traced = []

    def activation(x):
        traced.append(isinstance(x, jax.core.Tracer))
        return x + 1

    x, w = jnp.asarray([64, 64], dtype), jnp.asarray([2, 2], dtype)
    options = {"bias": 1, "activation": activation, "preferred_element_type": preferred}
    layer = partial(jax_mma.matmul, x, w, **options)
    eager, staged = layer(), jax.jit(layer)()
    assert traced == [False, True]
    assert_exact(eager, expected, staged.dtype.name)


@pytest.mark.parametrize("staged", [jax.jit, jax.checkpoint])
def test_derivatives_see_an_activation_as_it_was_when_called(backend, staged):
    ones = jnp.ones((1, 8), jnp.bfloat16)

    def layers(x):
        total = 0
        for slope in (1, 2, 3):
            total += backend.matmul(x, ones.T, activation=lambda y: slope * y, **F32)  # noqa: B023
        return total[0, 0]

    value, gradient = jax.value_and_grad(staged(layers))(ones)
    assert value == 48
    assert_exact(gradient, 6 * f64(ones))


def test_an_activations_imaginary_part_is_kept(backend):
    ones = jnp.ones(8, jnp.bfloat16)
    assert backend.matmul(ones, ones, activation=lambda x: 1j * x) == 8j


def test_an_activation_may_multiply_integers_into_a_float(backend):
    square = jax.jit(lambda x: lax.mul(x, x, out_dtype=jnp.float32))
    x = np.full(256, 64, np.int8)
    assert_exact(backend.matmul(x, x, activation=square), 2.0**40, "float32")


def test_an_activation_may_capture_a_tracer(backend):
    ones = jnp.ones((1, 8), jnp.bfloat16)

    def layer(slope):
        return backend.matmul(ones, ones.T, bias=1.0, activation=lambda x: slope * x, **F32)[0, 0]

    assert jax.jit(jax.value_and_grad(layer))(2.0) == (18, 9)


@pytest.mark.sampled
@pytest.mark.parametrize("sparse_side", ["a", "b"])
@pytest.mark.parametrize(
    "shape", [(), (72,), (33, 1), (33, 72), (3, 1, 72), (3, 33, 1), (3, 1, 1), (3, 33, 72)]
)
def test_terms_broadcast_against_the_result(backend, random, sparse_side, shape):
    a = masked(random, small_integers(random, (3, 33, 16)), -1)
    b = masked(random, small_integers(random, (16, 72)), -2)
    given = (jax_mma.compress(a, -1), b) if sparse_side == "a" else (a, jax_mma.compress(b))
    c, bias = small_integers(random, shape, "float32"), small_integers(random, shape[1:], "float16")
    result = backend.matmul(*given, c=c, bias=bias, alpha=0.5, beta=-2, **F32)
    assert_exact(result, 0.5 * f64(a) @ f64(b) - 2 * f64(c) + f64(bias))


@pytest.mark.parametrize("traced", [False, True])
def test_beta_of_zero_hides_nan_in_c(backend, traced):
    ones = jnp.ones((2, 8), jnp.bfloat16)

    def product(alpha, beta):
        c = jnp.asarray([[np.nan, np.inf], [1, 2]])
        return backend.matmul(ones, ones.T, c=c, alpha=alpha, beta=beta)

    product = jax.jit(product) if traced else product
    assert_exact(product(2.0, 0.0), [[16, 16], [16, 16]])
    assert_exact(product(2.0, 3.0), [[np.nan, np.inf], [19, 22]])


def test_a_transposed_c(backend, random):
    a, b, c = (small_integers(random, shape) for shape in [(5, 8), (8, 16), (16, 5)])
    result = jax.jit(lambda a, b, c: backend.matmul(a, b, c=c.T))(a, b, c)
    assert_exact(result, f64(a) @ f64(b) + f64(c).T)


def test_integer_epilogues_are_exact(backend):
    x = jnp.full((2, 2048), 127, jnp.int8)
    total = 127 * 127 * 2048
    result = backend.matmul(
        x, x.T, alpha=3.0, bias=jnp.asarray([1, -4 * total]), activation=jax.nn.relu
    )
    assert_exact(result, [[3 * total + 1, 0]] * 2, "int32")


@pytest.mark.parametrize(
    "options", [{"alpha": 0.5}, {"bias": np.float32(-1.5)}, {"activation": lambda x: x / 2}]
)
def test_fractions_make_an_integer_product_float(backend, options):
    ones = jnp.ones((1, 3), jnp.int8)
    assert_exact(backend.matmul(ones, ones.T, **options), [[1.5]], "float32")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"alpha": 1e6}, [2**31 - 1, -(2**31)]),
        ({"alpha": 1e6, "preferred_element_type": jnp.int8}, [127, -128]),
        ({"alpha": 2**20, "preferred_element_type": jnp.float32}, [2.0**40, -(2.0**40)]),
        ({"activation": jnp.square, "preferred_element_type": jnp.float32}, [2.0**40, 2.0**40]),
        ({"bias": np.int32([2**31 - 2, 2**31 - 2])}, [2**31 - 1, 2**31 - 2 - 2**20]),
        # Out of range only on the way.
        ({"alpha": 2**12, "beta": 3, "c": np.int32([-(2**30) - 1, 2**30])}, [2**30 - 3, -(2**30)]),
    ],
)
def test_an_integer_epilogue_never_wraps(backend, options, expected):
    x, w = np.full((1, 256), 64, np.int8), np.full((256, 2), [64, -64], np.int8)  # sums of 2^20
    assert_exact(backend.matmul(x, w, **options), [expected])


INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


@pytest.mark.sampled
@pytest.mark.parametrize("result", INTEGERS)
@pytest.mark.parametrize(
    ("x_type", "w_type"),
    [("int8", "int8"), ("uint8", "uint8"), ("int8", "uint16"), ("uint16", "uint16")],
)
@pytest.mark.parametrize(
    "terms", [{}, {"bias": -(10**5)}, {"alpha": -(2**18)}, {"alpha": 2**62, "bias": 2**40}]
)
def test_integers_of_any_width_and_sign_saturate(x_type, w_type, result, terms):
    x, w = (np.array([np.iinfo(t).min, 1, np.iinfo(t).max], t) for t in (x_type, w_type))
    with jax.enable_x64(), emulate("sm_80"):
        actual = jax_mma.matmul(x[:, None], w[None], preferred_element_type=result, **terms)
    exact = np.outer(x.astype(object), w.astype(object)) * terms.get("alpha", 1)
    exact = np.clip(exact + terms.get("bias", 0), np.iinfo(result).min, np.iinfo(result).max)
    assert (actual.dtype, actual.tolist()) == (result, exact.tolist())


@pytest.mark.parametrize("unsigned", ["uint16", "uint32"])
def test_a_narrow_operand_keeps_its_sign_beside_an_unsigned_one(unsigned):
    assert_exact(jax_mma.matmul(np.int8([-3]), np.array([5], unsigned)), -15, "int32")


def test_a_fraction_of_64_bit_sums_is_calculated_in_64_bits():
    with jax.enable_x64():
        half = jax_mma.matmul(np.int64([2**40 + 2]), np.int64([1]), alpha=0.5)
    assert_exact(half, 2**39 + 1, "float64")
