"""prune, compress, quantize, and the matrices that they make."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_mma
from tests.support.oracle import (
    assert_exact,
    dtype_named,
    every_finite_value,
    f64,
    masked,
    normal,
    pruned,
)

QUANTIZED_TYPES = {
    "int8": 127,
    "int4": 7,
    "float8_e4m3fn": 448,
    "float8_e5m2": 57344,
    "float8_e4m3fnuz": 240,
    "float6_e2m3fn": 7.5,
    "float6_e3m2fn": 28,
    "float4_e2m1fn": 6,
}


@pytest.mark.parametrize("axis", [-2, -1, 1])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8", "int4", "float8_e4m3fnuz"])
def test_prune_keeps_the_two_largest_and_the_lower_index_in_a_tie(backend, random, dtype, axis):
    dense = random.integers(-8, 8, (2, 20, 44)).astype(np.float32).astype(dtype_named(dtype))
    w = jax.jit(jax_mma.prune, static_argnums=1)(dense, axis)
    assert (w.shape, w.ndim, w.dtype) == (dense.shape, 3, dense.dtype)
    assert_exact(w.todense(), pruned(dense, axis), dtype)
    assert_exact(w.mT.todense(), pruned(dense, axis).mT)


@pytest.mark.parametrize(
    ("group", "dtype", "kept"),
    [
        ([1, 2, 3, 4], "float32", [0, 0, 3, 4]),
        ([1, 1, 1, 1], "bfloat16", [1, 1, 0, 0]),
        ([-128, 0, 5, 1], "int8", [-128, 0, 5, 0]),
        ([1, 2, -(2**31), 3], "int32", [0, 0, -(2**31), 3]),
        ([np.inf, 9, np.nan, -np.inf], "float16", [np.inf, 0, np.nan, 0]),
        ([np.nan] * 4, "float32", [np.nan, np.nan, 0, 0]),
        ([0, 2.0**-140, 0, -(2.0**-149)], "float32", [0, 2.0**-140, 0, -(2.0**-149)]),
        ([0, 0, 2.0**-130, 2.0**-133], "bfloat16", [0, 0, 2.0**-130, 2.0**-133]),
    ],
)
def test_prune_at_the_extremes(backend, group, dtype, kept):
    # At the level that users have. Unoptimised, JAX 0.11.2 flushes subnormal bf16 as it moves it.
    options = {"xla_backend_optimization_level": 3}
    prune = jax.jit(lambda dense: jax_mma.prune(dense, axis=-1).todense(), compiler_options=options)
    assert_exact(prune(np.array([group], dtype_named(dtype))), [kept], dtype)


def test_prune_by_scores(random):
    dense, scores = normal(random, (16, 5)), np.float32(random.integers(-2, 3, (16, 5)))
    scores[scores == 0] *= random.choice([-1, 1], (scores == 0).sum())  # the two zeros tie
    assert_exact(jax_mma.prune(dense, scores=scores).todense(), pruned(dense, scores=scores))
    assert_exact(
        jax_mma.prune(dense, scores=scores > 0).todense(), pruned(dense, scores=scores > 0)
    )


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int4", "float8_e5m2", "float6_e3m2fn", "float4_e2m1fn"]
)
def test_compress_loses_nothing(random, dtype):
    dense = masked(random, masked(random, random.choice(every_finite_value(dtype), (68, 33))))
    w = jax_mma.compress(dense)
    assert w.dtype == dense.dtype
    assert_exact(w.todense(), f64(dense))


def test_compress_takes_a_concrete_array_inside_jit():
    constant = np.float32([[1], [0], [0], [2]])
    assert jax.jit(lambda x: x @ jax_mma.compress(constant))(jnp.ones(4)) == 3


@pytest.mark.parametrize("dtype", ["float32", "int8", "int4", "float6_e2m3fn"])
def test_astype_keeps_values_and_pattern(random, dtype):
    dense = masked(random, np.float32(random.integers(-3, 4, (2, 9, 100))), -1)
    w = jax_mma.compress(dense, -1).astype("bfloat16").astype(dtype)
    assert (w.shape, w.dtype) == (dense.shape, dtype_named(dtype))
    assert_exact(w.astype("float16").todense(), dense, "float16")


def test_casting_the_values_alone_still_multiplies_rightly(backend, random):
    dense = masked(random, np.float32(random.integers(-3, 4, (64, 8))))
    narrow = jax_mma.compress(dense).astype("int4")
    w = narrow.with_values(narrow.values.astype("bfloat16"))
    assert_exact(backend.matmul(jnp.eye(64, dtype="bfloat16"), w), dense)


def test_zeros_like_is_a_legal_matrix(backend, random):
    w = jax.tree.map(jnp.zeros_like, jax_mma.prune(normal(random, (32, 8))))
    assert_exact(backend.matmul(normal(random, (2, 32)), w), np.zeros((2, 8)))


def test_sizes():
    def bits(prepare):
        return (
            8
            * jax.eval_shape(prepare, jax.ShapeDtypeStruct((4096, 4096), "bfloat16")).nbytes
            / 4096**2
        )

    assert bits(jax_mma.prune) * 4096**2 / 8 == 18 * 2**20
    assert bits(lambda w: jax_mma.prune(w).astype("int8")) == 5
    assert bits(lambda w: jax_mma.quantize(jax_mma.prune(w), "int4", group_size=128)) == 3.25
    mx = {"group_size": 32, "scale_dtype": jnp.float8_e8m0fnu}
    assert bits(lambda w: jax_mma.quantize(w, "float6_e2m3fn", **mx)) == 6.25
    assert bits(lambda w: jax_mma.quantize(w, "float4_e2m1fn", **mx)) == 4.25


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
@pytest.mark.parametrize(
    ("axis", "group", "sparse"), [(-2, None, False), (-1, 16, False), (-2, 32, True)]
)
def test_quantize_rounds_to_the_nearest_value(random, dtype, axis, group, sparse):
    dense = normal(random, (2, 64, 48), "float32")
    dense[..., :16] = 0
    dense = masked(random, dense) if sparse else dense
    q = jax_mma.quantize(
        jax_mma.compress(dense) if sparse else dense, dtype, axis, group_size=group
    )
    assert (q.shape, q.dtype) == (dense.shape, dtype_named(dtype))

    size = group or dense.shape[axis]
    largest = np.abs(np.moveaxis(dense, axis, -1)).reshape(-1, size).max(-1)
    scale = np.repeat(f64(q.scale), size, axis)
    np.testing.assert_allclose(
        np.moveaxis(q.scale, axis, -1).ravel()[largest > 0],
        largest[largest > 0] / QUANTIZED_TYPES[dtype],
        rtol=1e-6,
    )
    nearest = np.abs((dense / scale)[..., None] - f64(every_finite_value(dtype))).min(-1)
    assert q.todense().dtype == np.float32
    assert np.all(
        np.abs(f64(q.todense()) - dense) / scale <= nearest + 1e-6 * QUANTIZED_TYPES[dtype]
    )
    assert not np.any(q.todense()[..., :16])


@pytest.mark.parametrize("dtype", ["float6_e2m3fn", "float6_e3m2fn"])
def test_fp6_ties_go_to_even(dtype):
    values = np.float32(np.arange(-512, 512) / 16).reshape(16, 64)
    largest = QUANTIZED_TYPES[dtype]
    w = jax_mma.prune(np.repeat(values, 4, 0)).astype(dtype)
    assert_exact(w.todense()[::4], f64(values.clip(-largest, largest).astype(dtype_named(dtype))))


def test_mx_scales_are_the_least_powers_of_two_that_fit(random):
    dense = normal(random, (64, 8), "float32") * np.float32(10.0 ** random.integers(-20, 20, 8))
    q = jax_mma.quantize(
        dense, "float4_e2m1fn", group_size=32, scale_dtype=ml_dtypes.float8_e8m0fnu
    )
    assert_exact(
        q.scale,
        2 ** np.ceil(np.log2(f64(np.abs(dense).reshape(2, 32, 8).max(1)) / 6)),
        "float8_e8m0fnu",
    )


def test_quantize_shows_infinity_and_nan():
    q = jax_mma.quantize(np.float32([[np.inf, 1, 1e-38], [-2, np.nan, 0]]), "int8")
    np.testing.assert_allclose(q.todense(), [[np.nan, np.nan, 0]] * 2, rtol=1e-6, atol=2e-38)


def test_one_scale_for_each_matrix_and_stacked_scalars(backend):
    x = jnp.ones(4, "bfloat16")
    q = jax_mma.quantize(np.float32([[[127]] * 4, [[-254]] * 4]), "int8", axis=None)
    assert_exact(q.scale, [[[1]], [[2]]])
    layers = [jax_mma.Quantized(jnp.ones((4, 2), "int8"), scale) for scale in (2.0, 3.0)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    assert_exact(jax_mma.matmul(x, stacked), [[8, 8], [12, 12]])
    assert_exact(jax.vmap(lambda w: w.T @ x)(stacked), [[8, 8], [12, 12]])
