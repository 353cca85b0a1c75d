"""Inputs and right answers in NumPy float64. Nothing here uses the package under test."""

from itertools import combinations

import ml_dtypes
import numpy as np

INDEX_PAIRS = list(combinations(range(4), 2))

# The example of the documentation and of many tests: W is [out, in], and W x = [57, 122].
W = np.array([[1, 0, 2, 0, 0, 3, 0, 4], [0, 0, 5, 6, 7, 8, 0, 0]], np.float64)
X = np.arange(1, 9, dtype=np.float64)


def dtype_named(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def f64(array):
    return np.asarray(array).astype(np.float64)


def small_integers(random, shape, dtype="bfloat16"):
    """Values that every operand type holds, and whose sums are exact."""
    least = 0 if dtype.startswith("uint") else -3
    return random.integers(least, 4, shape).astype(np.float32).astype(dtype_named(dtype))


def normal(random, shape, dtype="bfloat16"):
    return random.standard_normal(shape).astype(dtype_named(dtype))


def every_finite_value(dtype):
    dtype = dtype_named(dtype)
    info = ml_dtypes.finfo(dtype) if "float" in dtype.name else ml_dtypes.iinfo(dtype)
    values = np.arange(2**info.bits, dtype=np.uint8).view(dtype)
    return values[np.isfinite(f64(values))]


def masked(random, dense, axis=-2):
    """`dense` with a random two of every four elements along `axis` set to zero."""
    moved = np.moveaxis(dense, axis, -1)
    keeps = random.permuted(np.tile([True, True, False, False], (moved.size // 4, 1)), axis=1)
    kept = np.where(keeps.reshape(moved.shape), moved, np.zeros((), dense.dtype))
    return np.ascontiguousarray(np.moveaxis(kept, -1, axis))


def pruned(dense, axis=-2, scores=None):
    """Keeps the two highest scores or magnitudes of every four, the lower index in a tie."""
    keys = np.moveaxis(np.abs(f64(dense)) if scores is None else f64(scores), axis, -1)
    order = np.argsort(-keys.reshape(-1, 4), axis=1, kind="stable")
    keeps = (np.argsort(order, axis=1) < 2).reshape(keys.shape)
    return np.where(np.moveaxis(keeps, -1, axis), f64(dense), 0)


def assert_exact(actual, expected, dtype=None):
    """Every element is `expected`, rounded once to the result's type."""
    actual = np.asarray(actual)
    assert dtype is None or actual.dtype == dtype_named(dtype)
    rounded = f64(np.asarray(expected, np.float64).astype(actual.dtype))
    np.testing.assert_array_equal(f64(actual), rounded, strict=True)
