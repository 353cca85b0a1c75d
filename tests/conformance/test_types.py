"""Operand types, result types and precision."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import DotAlgorithmPreset as Preset

import jax_mma
from tests.support.operands import FP8, INTEGERS, NARROW, WIDE
from tests.support.oracle import (
    assert_exact,
    dtype_named,
    every_finite_value,
    f64,
    masked,
    normal,
    small_integers,
)


def promised_dtype(a, b):
    wide = {a, b} & set(WIDE)
    if wide:
        return wide.pop() if len(wide) == 1 else "float32"
    return "int32" if {a, b} <= set(INTEGERS) else "float32"


def sparse_matrix(dense, axis=-2):
    return jax_mma.compress(dense.astype(np.float32), axis).astype(dense.dtype)


def check_pair(backend, random, a_type, b_type, sparse):
    a, b = small_integers(random, (9, 288), a_type), small_integers(random, (288, 96), b_type)
    b = masked(random, b) if sparse else b
    result = backend.matmul(a, sparse_matrix(b) if sparse else b)
    assert_exact(result, f64(a) @ f64(b), promised_dtype(a_type, b_type))


@pytest.mark.sampled
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("a_type", "b_type"),
    [
        *((each, each) for each in WIDE + NARROW),
        ("int8", "uint8"),
        ("uint8", "int4"),
        ("float8_e4m3fn", "float8_e5m2"),
        ("float8_e5m2fnuz", "float8_e4m3fnuz"),
        ("int8", "float8_e4m3fn"),
        ("float16", "bfloat16"),
        ("float32", "int8"),
        ("int8", "bfloat16"),
    ],
)
def test_pairs_of_types(backend, random, a_type, b_type, sparse):
    check_pair(backend, random, a_type, b_type, sparse)


@pytest.mark.sweep
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("a_type", "b_type"), list(product(WIDE + NARROW, repeat=2)))
def test_every_pair_of_types(backend, random, a_type, b_type, sparse):
    check_pair(backend, random, a_type, b_type, sparse)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("token_type", "layout"),
    [("bfloat16", "[K, N]"), ("float16", "[N, K]"), ("bfloat16", "sparse"), ("float16", "sparse")],
)
@pytest.mark.parametrize("weight_type", NARROW)
def test_every_weight_value_is_widened_exactly(backend, random, weight_type, token_type, layout):
    w = random.choice(every_finite_value(weight_type), (64, 128))
    w = masked(random, w) if layout == "sparse" else w
    given = {"[K, N]": lambda: w, "[N, K]": w.T.copy, "sparse": lambda: sparse_matrix(w)}[layout]()
    identity = jnp.eye(64, dtype=token_type)
    options = {"transpose_b": layout == "[N, K]", "preferred_element_type": jnp.float32}
    assert_exact(backend.matmul(identity, given, **options), f64(w))


@pytest.mark.parametrize("token_type", ["bfloat16", "float16"])
@pytest.mark.parametrize("weight_type", FP8)
def test_infinite_and_nan_weights_stay_so(backend, weight_type, token_type):
    w = np.arange(256, dtype=np.uint8).view(dtype_named(weight_type))[None]
    assert_exact(backend.matmul(jnp.ones((1, 1), token_type), w), f64(w))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int4"])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_integers_over_their_whole_range(backend, random, dtype, transpose_b):
    a = random.choice(every_finite_value("int8"), (20, 320))
    b = random.choice(every_finite_value(dtype), (320, 160))
    result = backend.matmul(a, b.T.copy() if transpose_b else b, transpose_b=transpose_b)
    assert_exact(result, f64(a) @ f64(b), "int32")


@pytest.mark.parametrize("sparse_side", ["a", "b"])
@pytest.mark.parametrize(
    ("dtype", "largest"),
    [
        ("int8", 127),
        ("int16", 32767),
        ("int32", 2**31 - 1),
        ("uint8", 255),
        ("float8_e4m3fn", 448),
        ("float8_e5m2", 57344),
        ("float8_e4m3fnuz", 240),
    ],
)
def test_narrow_results_round_and_saturate(backend, dtype, largest, sparse_side):
    values = np.tile(np.float32([0.5, 1.5, 2.5, -3, 100, 1e12, -1e12, 40000]), 2)
    w = jax_mma.compress(jnp.zeros((4, 16), "bfloat16").at[0].set(values.astype(jnp.bfloat16)))
    ones = jnp.ones((16, 4), "bfloat16")
    options = {"preferred_element_type": dtype_named(dtype)}
    if sparse_side == "a":
        result = backend.matmul(w.T, ones.T, **options).T
    else:
        result = backend.matmul(ones, w, **options)
    exact = np.tile(f64(w.todense()[0]), (16, 1))
    least = 0 if dtype == "uint8" else -largest - ("int" in dtype)
    assert_exact(
        result, np.clip(np.round(exact) if "int" in dtype else exact, least, largest), dtype
    )


def test_integer_sums_saturate_in_a_narrow_result(backend):
    x = jnp.asarray([[100] * 4, [-100] * 4], jnp.int8)
    result = backend.matmul(x, x.T, preferred_element_type=jnp.int16)
    assert_exact(result, [[32767, -32768], [-32768, 32767]], "int16")


@pytest.mark.sampled
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("precision", "bits"),
    [
        (None, 10),
        ("high", 10),
        ("highest", 22),
        (Preset.BF16_BF16_F32, 7),
        (Preset.F16_F16_F32, 10),
        (Preset.F16_F16_F16, 10),
        (Preset.TF32_TF32_F32, 10),
        (Preset.BF16_BF16_F32_X3, 15),
        (Preset.BF16_BF16_F32_X9, 22),
        (Preset.F32_F32_F32, 22),
    ],
)
def test_f32_is_as_accurate_as_asked(backend, random, precision, bits, sparse):
    a, b = normal(random, (16, 512), "float32"), normal(random, (512, 64), "float32")
    b = masked(random, b) if sparse else b
    result = backend.matmul(a, jax_mma.compress(b) if sparse else b, precision=precision)
    error = np.abs(f64(result) - f64(a) @ f64(b)) / (np.abs(f64(a)) @ np.abs(f64(b)))
    assert error.max() < 2.0**-bits


def test_the_default_precision_setting_is_honoured(backend):
    a = jnp.full((1, 1), 1 + 2.0**-23, jnp.float32)
    with jax.default_matmul_precision("highest"):
        assert_exact(backend.matmul(a, jnp.ones((1, 1))), a)


@pytest.mark.parametrize("side", ["tokens", "weight"])
def test_f32_keeps_infinities_and_its_largest_values(backend, side):
    largest = np.finfo(np.float32).max
    values = np.float32([[np.inf, -np.inf, np.nan, largest, -largest, 1e-30]])
    factors = np.float32([[1], [1 - 2.0**-12]])
    if side == "weight":
        result = backend.matmul(factors, values, precision="highest")
    else:
        result = backend.matmul(
            np.tile(values.T, (1, 1)), np.tile(factors.T, 40), precision="highest"
        ).T[:2]
    np.testing.assert_allclose(result, f64(factors) @ f64(values), rtol=2.0**-22)


def test_fast_fp8_accumulation_is_only_used_when_named(backend, random):
    a, b = normal(random, (8, 1024), "float8_e4m3fn"), normal(random, (64, 1024), "float8_e5m2")
    for precision in (None, Preset.ANY_F8_ANY_F8_F32_FAST_ACCUM):
        options = {"precision": precision, "transpose_b": True}
        jax_mma.testing.assert_matmul_close(backend.matmul(a, b, **options), a, b, **options)


@pytest.mark.parametrize("sparse", [False, True])
def test_f64(backend, random, sparse):
    a, b = normal(random, (9, 40), "float64"), masked(random, normal(random, (40, 17), "float64"))
    with jax.enable_x64():
        given = jax_mma.compress(b) if sparse else b
        result = jax_mma.matmul(a, given, bias=b[0], alpha=1 / 3, activation=jax.nn.relu)
    assert result.dtype == np.float64
    np.testing.assert_allclose(result, np.maximum(a @ b / 3 + b[0], 0), atol=1e-14)


def test_f64_precision_widens_f32_operands(backend):
    a = np.float32([[1, 2.0**-30]])
    with jax.enable_x64():
        options = {"precision": Preset.F64_F64_F64, "preferred_element_type": np.float64}
        assert_exact(jax_mma.matmul(a, np.ones((2, 1), np.float32), **options), [[1 + 2.0**-30]])


def test_x64_mode_changes_nothing_for_narrow_types(backend, random):
    x, w = normal(random, (4, 32)), normal(random, (32, 8))
    options = {"alpha": 0.5, "bias": 1, "activation": jax.nn.leaky_relu}
    expected = backend.matmul(x, jax_mma.prune(w), **options)
    with jax.enable_x64():
        assert_exact(backend.matmul(x, jax_mma.prune(w), **options), f64(expected), "bfloat16")
        assert not jax_mma.explain(x, w, target="sm_90", **options).passes


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32", "bool", "complex64"])
def test_types_without_a_kernel_follow_jnp(backend, random, dtype):
    a, b = (random.integers(0, 4, shape).astype(dtype) for shape in [(3, 8), (8, 5)])
    b = masked(random, b * 1j if dtype == "complex64" else b).astype(dtype)
    for given in (b, jax_mma.compress(b)):
        np.testing.assert_array_equal(
            jax_mma.matmul(a, given), np.asarray(jnp.matmul(a, b)), strict=True
        )


@pytest.mark.parametrize(("dtype", "expected"), [("int16", [-6, 6]), ("uint8", [0, 6])])
def test_an_activation_may_return_four_bits(backend, dtype, expected):
    options = {"activation": lambda x: x.astype("int4"), "preferred_element_type": dtype}
    assert_exact(backend.matmul(np.int8([[-3], [3]]), np.int8([2]), **options), expected, dtype)
