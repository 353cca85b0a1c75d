"""assert_matmul_close accepts right results and rejects slightly wrong ones."""

import jax
import numpy as np
import pytest

import jax_mma
from jax_mma.testing import assert_matmul_close
from tests.emulator import emulate
from tests.support.oracle import dtype_named, f64, normal


@pytest.mark.parametrize("activation", [None, jax.nn.gelu])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_one_missing_product_in_one_element_is_found(random, dtype, activation):
    a, b = normal(random, (16, 512), dtype), normal(random, (512, 16), dtype)
    options = {"activation": activation, "precision": "highest", "bias": 60.0, "alpha": 0.5}
    right = np.array(jax_mma.matmul(a, b, **options))
    assert_matmul_close(right, a, b, **options)
    right[3, 5] -= np.abs(f64(a[3]) * f64(b[:, 5])).max() / 2
    with pytest.raises(
        AssertionError, match=r"1 of 256 elements are wrong. The first, at \[3, 5\]"
    ):
        assert_matmul_close(right, a, b, **options)


@pytest.mark.parametrize(("rounded_to", "precision"), [("bfloat16", None), ("float16", "highest")])
def test_less_precision_than_was_asked_for_is_found(random, rounded_to, precision):
    a, b = normal(random, (32, 8), "float32"), normal(random, (8, 32), "float32")
    coarse = np.float32(f64(a.astype(dtype_named(rounded_to))) @ f64(b))
    with pytest.raises(AssertionError, match="wrong"):
        assert_matmul_close(coarse, a, b, precision=precision)


def test_sums_in_bf16_are_found(random):
    a, b = np.abs(normal(random, (4, 1024))), np.abs(normal(random, (1024, 4)))
    with pytest.raises(AssertionError, match="wrong"):
        assert_matmul_close(np.add.reduce(a[:, :, None] * b, axis=1), a, b)


def test_lost_f16_subnormals_are_found_unless_f16_arithmetic_was_asked_for():
    a, b = np.full((1, 64), 1000, np.float16), np.full((64, 1), 5e-5, np.float16)
    flushed = np.zeros((1, 1), np.float16)
    with emulate("gfx90a"):
        assert_matmul_close(flushed, a, b, precision="F16_F16_F32")
        with pytest.raises(AssertionError, match="wrong"):
            assert_matmul_close(flushed, a, b)


def test_integers_must_be_exact():
    a = np.full((1, 4096), 127, np.int8)
    assert_matmul_close(np.int32([[127 * 127 * 4096]]), a, a.T)
    with pytest.raises(AssertionError, match="wrong"):
        assert_matmul_close(np.int32([[127 * 127 * 4096 + 1]]), a, a.T)


@pytest.mark.parametrize(
    ("actual", "value"), [(np.nan, 1), (1, np.nan), (np.inf, 1), (-np.inf, np.inf)]
)
def test_nan_and_infinity_must_match(actual, value):
    one = np.float32([[1]])
    assert_matmul_close(one * value, one * value, one)
    with pytest.raises(AssertionError, match="wrong"):
        assert_matmul_close(one * actual, one * value, one)


@pytest.mark.parametrize("actual", [np.ones((2, 1), "float32"), np.ones((1, 2), "float16")])
def test_shape_and_type_must_match(actual):
    with pytest.raises(AssertionError, match=r"should be float32\[1, 2\]"):
        assert_matmul_close(actual, np.float32([[1]]), np.float32([[1, 1]]))


def test_an_activation_with_the_wrong_formula_is_found(random):
    a, b = normal(random, (16, 16)), normal(random, (16, 16))
    options = {"preferred_element_type": "float32"}
    exact_gelu = jax_mma.matmul(a, b, activation=lambda x: jax.nn.gelu(x, False), **options)
    with pytest.raises(AssertionError, match="wrong"):
        assert_matmul_close(exact_gelu, a, b, activation=jax.nn.gelu, **options)
