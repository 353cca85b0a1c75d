"""Shapes, broadcasting and layouts. Small integers make every element exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.support.oracle import assert_exact, f64, masked, small_integers

F32 = {"preferred_element_type": jnp.float32}


def operands(random, a_shape, b_shape, sparse, dtype="bfloat16"):
    """Dense arrays for the oracle, and what the product gets."""
    a, b = small_integers(random, a_shape, dtype), small_integers(random, b_shape, dtype)
    if sparse == "a":
        a = masked(random, a, -1)
        return a, b, jax_mma.compress(a, -1), b
    if sparse == "b":
        b = masked(random, b, -2)
        return a, b, a, jax_mma.compress(b, -2)
    return a, b, a, b


@pytest.mark.sampled
@pytest.mark.parametrize("sparse", [None, "a", "b"])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 4), (7, 63, 12), (9, 65, 68), (65, 127, 132), (129, 257, 60), (255, 136, 1028)],
)
def test_ragged_sizes(backend, random, sparse, m, n, k):
    a, b, *given = operands(random, (m, k), (k, n), sparse)
    assert_exact(backend.matmul(*given, **F32), f64(a) @ f64(b), "float32")


@pytest.mark.parametrize("k", [1, 7, 65])
def test_depths_that_only_dense_operands_have(backend, random, k):
    a, b, *given = operands(random, (5, k), (k, 9), None)
    assert_exact(backend.matmul(*given), f64(a) @ f64(b), "bfloat16")


@pytest.mark.parametrize("sparse", [None, "a", "b"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_products_still_have_their_epilogue(backend, random, sparse, m, n, k):
    _, _, *given = operands(random, (m, k), (k, n), sparse)
    result = backend.matmul(*given, bias=np.arange(n) - 1.0, activation=jax.nn.relu)
    assert_exact(result, np.zeros((m, n)) + np.maximum(np.arange(n) - 1, 0), "bfloat16")


@pytest.mark.sampled
@pytest.mark.parametrize("sparse", [None, "a", "b"])
@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_transposed_operands(backend, random, sparse, transpose_a, transpose_b):
    dtype = "float16" if transpose_a else "bfloat16"
    a, b, left, right = operands(random, (72, 136), (136, 200), sparse, dtype)
    result = backend.matmul(
        left.T if transpose_a else left,
        right.T if transpose_b else right,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
    )
    assert_exact(result, f64(a) @ f64(b), dtype)


def test_transposes_inside_jit(backend, random):
    a, b = small_integers(random, (3, 40, 24)), small_integers(random, (72, 40))
    scale = np.float32(2.0 ** random.integers(-2, 2, (72, 2)))

    @jax.jit
    def products(a, b, quantized):
        return backend.matmul(a.mT, b.T, **F32), jax_mma.matmul(a.mT, quantized.T, **F32)

    plain, scaled = products(a, b, jax_mma.Quantized(b.astype(np.int8), scale))
    assert_exact(plain, f64(a).mT @ f64(b).T)
    assert_exact(scaled, f64(a).mT @ (f64(b) * np.repeat(scale, 20, 1)).T)


@pytest.mark.sampled
@pytest.mark.parametrize("sparse", [None, "a", "b"])
@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((3,), (3,)), ((2, 3), ()), ((), (2, 3)), ((2, 1), (3,)), ((2, 1, 2), (1, 3, 2)), ((1,), ())],
)
def test_batch_axes_broadcast(backend, random, sparse, a_batch, b_batch):
    a, b, *given = operands(random, (*a_batch, 5, 24), (*b_batch, 24, 16), sparse)
    assert_exact(backend.matmul(*given, **F32), f64(a) @ f64(b))


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "sparse"),
    [
        ((24,), (24,), None),
        ((24,), (24, 9), "b"),
        ((24,), (3, 24, 16), None),
        ((24,), (3, 24, 16), "b"),
        ((9, 24), (24,), "a"),
        ((3, 9, 24), (24,), None),
        ((3, 9, 24), (24,), "a"),
    ],
)
def test_vectors(backend, random, a_shape, b_shape, sparse):
    a, b, *given = operands(random, a_shape, b_shape, sparse)
    assert_exact(backend.matmul(*given, **F32), f64(a) @ f64(b))


def test_the_matmul_operator_from_either_side(backend, random):
    a, b, _, sparse = operands(random, (5, 24), (24, 16), "b")
    for x in (a, jnp.asarray(a)):
        assert_exact(x @ sparse, f64(a) @ f64(b))
        assert_exact(sparse.T @ x.T, (f64(a) @ f64(b)).T)


def test_repeated_runs_agree_bit_for_bit(backend, random):
    x = jnp.asarray(random.standard_normal((9, 4096)), jnp.bfloat16)
    w = jax_mma.prune(jnp.asarray(random.standard_normal((4096, 128)), jnp.bfloat16))
    first, *rest = (np.asarray(backend.matmul(x, w, **F32)) for _ in range(4))
    assert all(first.tobytes() == each.tobytes() for each in rest)
    jax_mma.testing.assert_matmul_close(first, x, w, **F32)
