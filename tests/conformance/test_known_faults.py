"""Faults that users of other libraries met, each with its right answer, small and tiled up."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.support.backends import BACKENDS
from tests.support.oracle import W, X, assert_exact, dtype_named, f64


def bf16(values):
    return jnp.asarray(np.asarray(values, np.float32), jnp.bfloat16)


@pytest.fixture(params=[(1, 1), (100, 41)], ids=["small", "tiled"])
def repeats(request):
    """How often the example is repeated along the outputs and along K."""
    return request.param


@pytest.fixture(params=["sparse", "dense"])
def layer(request, backend, repeats):
    """x -> x W^T with W repeated, scaled so that the example's answers still hold, twice over."""
    outputs, depth = repeats
    weight = bf16(np.tile(W, repeats))
    weight = jax_mma.compress(weight, axis=-1) if request.param == "sparse" else weight

    def apply(x, bias=(0, 0)):
        bias = np.tile(np.float32(bias), outputs) * depth
        result = backend.matmul(
            bf16(np.tile(x, depth)),
            weight,
            transpose_b=True,
            bias=bias,
            preferred_element_type=jnp.float32,
        )
        copies = f64(result).reshape(*result.shape[:-1], outputs, 2) / depth
        np.testing.assert_array_equal(copies, np.broadcast_to(copies[..., :1, :], copies.shape))
        return copies[..., 0, :]

    return apply


def test_bias_follows_the_outputs(layer):
    assert_exact(layer([X] * 3, bias=[100, 200]), [[157, 322]] * 3)


@pytest.mark.parametrize("tokens", [1, 3, 133])
def test_one_packing_serves_any_token_count(layer, tokens):
    assert_exact(layer([X] * tokens), [[57, 122]] * tokens)


def test_one_token_or_none(layer):
    assert_exact(layer(X), [57, 122])
    assert layer(np.zeros((0, 8))).shape == (0, 2)


def test_the_result_is_not_transposed(layer):
    assert_exact(layer([X, X[::-1], 0 * X]), [[57, 122], [33, 112], [0, 0]])


def test_nan_stays_in_its_row(layer):
    assert_exact(layer([X, np.nan * X]), [[57, 122], [np.nan, np.nan]])


def test_negative_zero_is_not_a_value(backend):
    weight = jax_mma.compress(bf16([[-0.0, -0.0, 3, 4]]), axis=-1)
    assert_exact(backend.matmul(weight, bf16([1, 2, 3, 4])), [25])


def test_a_pruned_position_is_absent(kernel_backend):
    weight = jax_mma.compress(bf16([[1, 0, 2, 0]]), axis=-1)
    assert_exact(kernel_backend.matmul(weight, bf16([1, np.inf, 1, np.nan])), [3])


def test_a_wider_result_is_not_rounded_first(backend):
    result = backend.matmul(bf16([256, 1]), bf16([1, 1]), preferred_element_type=jnp.float32)
    assert_exact(result, 257, "float32")


def test_the_result_is_rounded_once(backend):
    # Rounding the sum, 257, to bf16 before the bias would give 256.
    assert_exact(backend.matmul(bf16([[256, 1]]), bf16([[1], [1]]), bias=bf16([1])), [[258]])


@pytest.mark.parametrize(
    ("dtype", "value", "expected", "result_dtype"),
    [("int8", 100, 40000, "int32"), ("float8_e4m3fn", 16, 1024, "float32")],
)
def test_narrow_types_do_not_overflow(backend, repeats, dtype, value, expected, result_dtype):
    rows, depth = repeats
    x = np.full((rows, 4 * depth), value, np.float32).astype(dtype_named(dtype))
    result = backend.matmul(x, x, transpose_b=True)
    assert_exact(result, np.full((rows, rows), expected * depth), result_dtype)


@pytest.mark.parametrize("sparse", [False, True])
def test_fp8_sums_keep_their_small_terms(backend, sparse):
    x = np.float32([16] + [0.125] * 4095)
    if sparse:
        x = np.pad(x.reshape(-1, 2), [(0, 0), (0, 2)]).ravel()
    x = jnp.asarray(x[None], jnp.float8_e4m3fn)
    w = jax_mma.compress(x.T) if sparse else x.T
    assert 317 <= backend.matmul(x, w)[0, 0] <= 319.984375
    assert_exact(backend.matmul(x, w, precision="highest"), [[319.984375]])


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("float8_e4m3fn", [0, 1, np.nan]), ("float8_e4m3fnuz", [np.nan, 0.5, 240])],
)
@pytest.mark.parametrize("other", ["bfloat16", "float16", "float8_e4m3fn"])
def test_the_fp8_families_are_not_confused(backend, dtype, expected, other):
    codes = np.uint8([[0x80, 0x38, 0x7F]]).view(dtype_named(dtype))
    one = np.ones((1, 1), dtype_named(other))
    assert_exact(backend.matmul(one, codes), [expected])
    assert_exact(backend.matmul(codes.T, one).T, [expected])


def test_gradients_pass_through_a_packed_weight(backend):
    weight = jax_mma.compress(bf16(W), axis=-1)

    def loss(values, x):
        return backend.matmul(weight.with_values(values), x).sum()

    by_values, by_x = jax.grad(loss, (0, 1))(weight.values, bf16(X))
    assert_exact(by_x, [1, 0, 7, 6, 7, 11, 0, 4])
    assert_exact(weight.with_values(by_values).todense(), (W != 0) * X)


def test_a_stack_of_weights_can_be_mapped(backend):
    weights = jax_mma.compress(bf16([W, 2 * W]), axis=-1)
    result = jax.vmap(lambda weight: backend.matmul(weight, bf16(X)))(weights)
    assert_exact(result, [[57, 122], [114, 244]])


def test_two_threads(backend):
    weight = jax_mma.compress(bf16(W), axis=-1)

    def work(scale):
        with BACKENDS[backend.name]():
            return [f64(backend.matmul(weight, bf16(scale * X))) for _ in range(20)]

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(work, [1, 2])
    assert_exact(first, [[57, 122]] * 20)
    assert_exact(second, [[114, 244]] * 20)


def test_a_result_past_two_to_the_31_elements(kernel_backend):
    if kernel_backend.name != "gpu":
        pytest.skip("too large to emulate")
    ones = jnp.ones((65536, 64), jnp.bfloat16)
    for columns in (32769, 32776):  # stored by threads, and by TMA
        result = kernel_backend.matmul(ones, ones[:columns], transpose_b=True)
        assert result[-1, -1] == 64
        assert result.min() == result.max() == 64
