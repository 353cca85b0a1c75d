"""dot_general against lax.dot_general, and in the libraries that take one."""

from contextlib import nullcontext

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_mma
from jax_mma.settings import pinned
from tests.emulator import emulate, launch_count
from tests.support.oracle import assert_exact, f64, masked, small_integers
from tests.support.sampling import examples

MATRICES = (((1,), (0,)), ((), ()))
TYPES = [
    ("bfloat16", None),
    ("bfloat16", "float32"),
    ("float16", None),
    ("float32", None),
    ("float8_e4m3fn", None),
    ("int8", None),
    ("int8", "int32"),
    ("uint8", None),
    ("int16", None),
    ("int32", "float32"),
]


@st.composite
def contractions(draw):
    """Two shapes and their dimension numbers."""
    axes = {role: [f"{role}{i}" for i in range(draw(st.integers(0, 2)))] for role in "bklr"}
    sizes = {axis: draw(st.sampled_from([1, 2, 3, 8])) for each in axes.values() for axis in each}
    lhs, rhs = (draw(st.permutations(axes["b"] + axes["k"] + axes[own])) for own in "lr")
    numbers = tuple(
        tuple(tuple(map(side.index, axes[role])) for side in (lhs, rhs)) for role in "kb"
    )
    return [sizes[axis] for axis in lhs], [sizes[axis] for axis in rhs], numbers


@pytest.mark.parametrize("target", [None, "sm_90", "gfx942"])
@examples(10, 30)
def test_against_lax(target, count):
    check = given(st.just(target), contractions(), st.sampled_from(TYPES))(check_against_lax)
    settings(max_examples=count)(check)()


def check_against_lax(target, contraction, types):
    (lhs_shape, rhs_shape, numbers), (dtype, preferred) = contraction, types
    random = np.random.default_rng(0)
    factor = 20 if "int" in dtype else 1  # so that narrow integers wrap
    lhs, rhs = (
        jnp.asarray(small_integers(random, shape, dtype)) * factor
        for shape in (lhs_shape, rhs_shape)
    )
    expected = lax.dot_general(lhs, rhs, numbers, preferred_element_type=preferred)
    with emulate(target) if target else nullcontext():
        actual = jax_mma.dot_general(lhs, rhs, numbers, preferred_element_type=preferred)
    assert_exact(actual, f64(expected), expected.dtype.name)


@examples(4, 15)
def test_gradients_against_lax(count):
    settings(max_examples=count)(given(contractions())(check_gradients_against_lax))()


def check_gradients_against_lax(contraction):
    *shapes, numbers = contraction
    lhs, rhs = (small_integers(np.random.default_rng(0), shape, "float32") for shape in shapes)

    def gradients(dot_general):
        return jax.grad(lambda *both: jnp.sum(dot_general(*both, numbers) ** 2), (0, 1))(lhs, rhs)

    with emulate("gfx942"), jax.default_matmul_precision("highest"):
        for actual, expected in zip(
            gradients(jax_mma.dot_general), gradients(lax.dot_general), strict=True
        ):
            assert_exact(actual, expected)


@pytest.mark.parametrize(
    "numbers",
    [
        (((1,), (1,)), ((), ())),
        (((1,), (1,)), ((0,), (0,))),
        (((0, 1), (0, 1)), ((), ())),
        (((1,), (1,)), ((2,), (2,))),
    ],
)
@pytest.mark.parametrize("grouped", [False, True])
def test_sparse_and_quantized_operands(backend, random, numbers, grouped):
    x, dense = (
        small_integers(random, (3, 64, 8)),
        masked(random, small_integers(random, (3, 64, 8))),
    )
    w = jax_mma.compress(dense)
    if grouped:
        w = jax_mma.Quantized(w.astype("int8"), np.float32(2.0 ** random.integers(0, 3, (3, 2, 8))))
    expected = lax.dot_general(np.float32(x), np.float32(w.todense()), numbers, "highest")
    assert_exact(jax_mma.dot_general(x, w, numbers), expected, "bfloat16")


@pytest.mark.parametrize("preferred", ["int8", "uint8", "int16", "uint32"])
def test_a_sparse_operand_wraps_as_its_dense_form_does(backend, preferred):
    x, w = np.int8([[100] * 4, [-100] * 4]), np.int8([[100], [0], [127], [0]])
    actual = jax_mma.dot_general(x, jax_mma.compress(w), MATRICES, None, preferred)
    assert_exact(actual, (np.int64(x) @ np.int64(w)).astype(preferred), preferred)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="lax deprecates it")
@pytest.mark.parametrize("other", ["float32", "int8"])
def test_floats_become_integers_as_in_lax(other):
    operands = np.float32([[1.75, 2.5], [-100.5, 0.75]]), np.array([[3], [1]], other)
    expected = lax.dot_general(*operands, MATRICES, None, jnp.int32)
    assert_exact(jax_mma.dot_general(*operands, MATRICES, None, jnp.int32), expected, "int32")


def linen_layer(dot_general, x):
    layer = nn.Dense(
        24, dtype="bfloat16", dot_general=dot_general, kernel_init=nn.initializers.ones
    )
    variables = nn.Dense(24, kernel_init=nn.initializers.ones).init(jax.random.key(0), x)
    return layer.apply(variables, x)


def nnx_layer(dot_general, x):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    options = {"dtype": "bfloat16", "kernel_init": nn.initializers.ones, "rngs": nnx.Rngs(0)}
    return nnx.Linear(16, 24, dot_general=dot_general, **options)(x)


def einsum(dot_general, x):
    return jnp.einsum("bik,bjk->bji", x, x[:, :3], _dot_general=dot_general)


@pytest.mark.parametrize("use", [linen_layer, nnx_layer, einsum])
def test_as_a_drop_in(random, use):
    x = jnp.asarray(small_integers(random, (2, 5, 16)))
    expected, launches = use(lax.dot_general, x), launch_count()
    # The empty pin keeps these tiny matrices from going to XLA as faster.
    with emulate("sm_90"), pinned():
        assert_exact(use(jax_mma.dot_general, x), f64(expected), "bfloat16")
    assert launch_count() == launches + 1
