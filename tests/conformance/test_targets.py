"""The warp_mma kernel on every target: its types, layouts, tiles, splits and epilogue."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from jax_mma.settings import pinned
from tests.support.backends import pinned_tile, running_on
from tests.support.operands import quantized
from tests.support.oracle import (
    assert_exact,
    dtype_named,
    every_finite_value,
    f64,
    masked,
    normal,
    small_integers,
)
from tests.support.refusals import lacks_tile
from tests.support.targets import OTHERS, USUAL, lacks_bf16, on_targets, on_tiles

F32 = {"preferred_element_type": jnp.float32}


@pytest.fixture(params=["emulator", "gpu"])
def matmul(request, target):
    with running_on(request.param, target) as backend:
        yield backend.matmul


@pytest.mark.sampled
@on_targets(USUAL + OTHERS)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_fused_layer(matmul, random, target, sparse):
    x, w = normal(random, (2, 21, 200), "float16"), normal(random, (200, 141), "float16")
    w = jax_mma.prune(w) if sparse else w
    options = {"bias": normal(random, 141), "c": normal(random, (2, 21, 141)), "alpha": 0.125}
    options["activation"] = jax.nn.gelu
    jax_mma.testing.assert_matmul_close(matmul(x, w, **options), x, w, **options)


@pytest.mark.sampled
@on_targets()
@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("form", ["a.T", "b.T", "sparse a"])
def test_layouts(matmul, random, target, form, dtype):
    a = masked(random, small_integers(random, (3, 75, 164), dtype), -1)
    b = small_integers(random, (2, 1, 164, 83), dtype)
    left = {"a.T": a.mT.copy(), "b.T": a, "sparse a": jax_mma.compress(a, -1)}[form]
    right = b.mT.copy() if form == "b.T" else b
    result = matmul(left, right, transpose_a=form == "a.T", transpose_b=form == "b.T")
    assert_exact(result, f64(a) @ f64(b))


@pytest.mark.sampled
@on_targets(["sm_80", "gfx950"])
@pytest.mark.parametrize("sparse", [False, True])
@on_tiles((128, 8), (128, 32), (64, 64), (256, 128), (256, 256))
def test_tiles_and_splits(matmul, random, target, tile, sparse):
    rows, tokens = tile
    for splits, depth in [(1, 16), (1, 1000), (3, 1000)]:
        x = small_integers(random, (tokens + 8, depth), "float16")
        w = masked(random, small_integers(random, (depth, rows + 8), "float16"))
        given = jax_mma.compress(w) if sparse else w
        options = {"bias": 0.5, "activation": jax.nn.relu}
        with pinned_tile(rows, tokens, split_k=splits):
            if lacks_tile(target, tile, sparse=sparse, groups=False):
                assert "No legal tiling" in jax_mma.explain(x, given, **options).reason
                continue
            assert_exact(matmul(x, given, **options), (f64(x) @ f64(w) + 0.5).clip(0))


@pytest.mark.sampled
@on_targets(["sm_70", "gfx942"])
@pytest.mark.parametrize("layout", ["[K, N]", "[N, K]", "sparse"])
@pytest.mark.parametrize(
    "weight_type",
    [
        "uint8",
        "int4",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float6_e2m3fn",
        "float4_e2m1fn",
    ],
)
def test_every_weight_value_is_widened_exactly(matmul, random, target, weight_type, layout):
    values = every_finite_value(weight_type)
    w = masked(random, random.choice(values, (128, 128)))
    if layout == "sparse":
        given = jax_mma.compress(w.astype(np.float32)).astype(w.dtype)
    else:
        given = w.T.copy() if layout == "[N, K]" else w
    identity = jnp.eye(
        128, dtype="float16" if lacks_bf16(target) or layout == "[N, K]" else "bfloat16"
    )
    assert_exact(matmul(identity, given, transpose_b=layout == "[N, K]", **F32), f64(w))


@pytest.mark.sampled
@on_targets(["gfx950"])
@pytest.mark.parametrize("token_type", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "weight_type", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
)
def test_infinite_and_nan_weights_stay_so(matmul, target, weight_type, token_type):
    if token_type == "bfloat16" and lacks_bf16(target):
        pytest.skip("it has no bf16")
    w = np.arange(256, dtype=np.uint8).view(dtype_named(weight_type))[None]
    result = np.asarray(matmul(jnp.ones((1, 1), token_type), w))
    assert_exact(result, f64(w))


@pytest.mark.sampled
@on_targets()
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("a_type", "b_type"), [("int8", "int4"), ("uint8", "uint8")])
def test_integer_sums_past_two_to_the_24_are_exact(matmul, random, target, a_type, b_type, sparse):
    a = random.choice(every_finite_value(a_type), (9, 4096))
    b = masked(random, random.choice(every_finite_value(b_type), (4096, 32)))
    assert_exact(matmul(a, jax_mma.compress(b) if sparse else b), f64(a) @ f64(b), "int32")


@pytest.mark.sampled
@on_targets()
@pytest.mark.parametrize("sparse_axis", [None, -2])
@pytest.mark.parametrize(
    ("token_type", "dtype", "group", "scale_dtype"),
    [
        ("float16", "int4", 128, "float32"),
        ("float16", "float4_e2m1fn", 32, "float8_e8m0fnu"),
        ("int8", "int8", 64, "bfloat16"),
    ],
)
def test_group_scales(matmul, random, target, token_type, dtype, group, scale_dtype, sparse_axis):
    x = small_integers(random, (19, 384), token_type)
    w, exact = quantized(
        random,
        (384, 160),
        dtype,
        (384 // group, 160),
        sparse_axis=sparse_axis,
        scale_dtype=scale_dtype,
    )
    assert_exact(matmul(x, w, **F32), f64(x) @ exact)


def stored_as(layout, codes, scale):
    if layout == "[N, K]":
        return jax_mma.Quantized(codes.T.copy(), scale.T.copy()).mT
    if layout == "sparse":
        codes = jax_mma.compress(codes.astype(np.float32)).astype(codes.dtype)
    return jax_mma.Quantized(codes, scale)


@pytest.mark.sampled
@on_targets(["sm_80", "gfx942", "gfx950"])
@pytest.mark.parametrize("layout", ["[K, N]", "[N, K]", "sparse"])
@pytest.mark.parametrize(
    ("dtype", "group", "scale_dtype"),
    [
        ("float4_e2m1fn", 32, "float8_e8m0fnu"),
        ("float4_e2m1fn", 16, "float8_e4m3fn"),
        ("float8_e4m3fn", 32, "float8_e8m0fnu"),
        pytest.param("int8", 64, "float8_e8m0fnu", marks=pytest.mark.sweep),
    ],
)
def test_codes_take_exact_scales_whole(matmul, random, target, layout, dtype, group, scale_dtype):
    if lacks_bf16(target):
        pytest.skip("it has no bf16")
    codes = masked(random, random.choice(every_finite_value(dtype), (192, 136)))
    scales = np.arange(256, dtype=np.uint8).view(dtype_named(scale_dtype))
    # Every scale that keeps the weight a normal f32 is here, and NaN.
    scales = scales[~(abs(f64(scales)) > 2.0**118) & ~(abs(f64(scales) - 2.0**-118) < 2.0**-118)]
    scale = random.choice(scales, (192 // group, 136))
    x, w = jnp.eye(192, dtype=jnp.bfloat16), stored_as(layout, codes, scale)
    assert jax_mma.explain(x, w, target=target, backend="mma").ranking[0].arithmetic.scales_codes
    expected = f64(x) @ (f64(codes) * np.repeat(f64(scale), group, 0))
    assert_exact(matmul(x, w, precision="highest", **F32), expected)


@pytest.mark.parametrize("target", ["gfx942"])
@pytest.mark.parametrize("layout", ["[N, K]", "sparse"])
def test_every_fp4_code_with_every_mx_scale(matmul, random, target, layout):
    """Each column has one code, since a NaN or an infinity would hide any others."""
    columns = np.arange(16 * 256)
    k = random.integers(64, size=len(columns))
    codes, scale = np.zeros((64, len(columns)), np.uint8), np.full((2, len(columns)), 127, np.uint8)
    codes[k, columns], scale[k // 32, columns] = divmod(columns, 256)
    codes, scale = codes.view(jnp.float4_e2m1fn), scale.view(jnp.float8_e8m0fnu)
    result = matmul(jnp.ones((1, 64), jnp.bfloat16), stored_as(layout, codes, scale), **F32)
    with np.errstate(over="ignore"):
        assert_exact(result, [f64(codes[k, columns]) * f64(scale[k // 32, columns])])


@pytest.mark.parametrize("target", ["gfx942", pytest.param("gfx1201", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("layout", ["[N, K]", "sparse"])
def test_fp4_codes_take_scales_of_either_sign(matmul, random, target, layout):
    codes = masked(random, random.choice(every_finite_value("float4_e2m1fn"), (320, 72)))
    # Scales with few bits make ties, and rounding must not carry out of this NaN.
    scale = normal(random, (10, 72), "bfloat16").astype(np.float32)
    scale[3, 0] = np.uint32(0x7FFFFFFF).view(np.float32)
    x, w = jnp.eye(320, dtype=jnp.bfloat16), stored_as(layout, codes, scale)
    exact = f64(x) @ (f64(codes) * np.repeat(f64(scale), 32, 0))
    with pinned(tile_n=128):
        assert_exact(matmul(x, w, **F32), f64(exact.astype(jnp.bfloat16)))


@pytest.mark.sampled
@on_targets(["sm_80", "gfx942", "gfx950"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
def test_only_the_default_precision_rounds_the_weight(matmul, random, target, sparse, symmetric):
    if lacks_bf16(target):
        pytest.skip("it has no bf16")
    w = normal(random, (256, 72), "float32")
    dtype, options = "int4" if symmetric else "uint4", {"group_size": 32, "symmetric": symmetric}
    w = jax_mma.quantize(jax_mma.prune(w) if sparse else w, dtype, **options)
    # Scales with few bits make ties, and rounding must not carry out of this NaN.
    scale = np.array(w.scale.astype(jnp.bfloat16), np.float32)
    scale[:, 0] = np.uint32(0x7FFFFFFF).view(np.float32)
    x, w = jnp.eye(256, dtype=jnp.bfloat16), w.replace(scale=jnp.asarray(scale))
    exact = f64(x) @ f64(w.dequantized(np.float32))
    # Only a wide tile rounds, and these targets may have no room for one beside 2:4 codes.
    if not (sparse and target in ("gfx908", "gfx90a", "gfx1200", "gfx1201")):
        with pinned(tile_n=128):
            assert_exact(matmul(x, w, **F32), f64(exact.astype(jnp.bfloat16)))
    assert_exact(matmul(x, w, precision="highest", **F32), exact)


@pytest.mark.sampled
@on_targets(["gfx942"])
@pytest.mark.parametrize("sparse_axis", [None, -2])
@on_tiles((128, 16), (128, 64), (256, 64))
def test_group_scales_on_every_tile(matmul, random, target, tile, sparse_axis):
    x = small_integers(random, (tile[1] - 3, 384), "float16")
    w, exact = quantized(random, (384, 72), "int4", (3, 72), sparse_axis=sparse_axis)
    with pinned_tile(*tile):
        if lacks_tile(target, tile, sparse=bool(sparse_axis), groups=True):
            assert "No legal tiling" in jax_mma.explain(x, w).reason
            return
        assert_exact(matmul(x, w, **F32), f64(x) @ exact)


@pytest.mark.sampled
@on_targets(["sm_80", "gfx942", "gfx1201"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("precision", "bits"), [(None, 10), ("highest", 21)])
def test_f32(matmul, random, target, precision, bits, sparse):
    if lacks_bf16(target):
        pytest.skip("its tensor cores cannot reach f32's range")
    a, b = (
        normal(random, (16, 256), "float32"),
        masked(random, normal(random, (256, 72), "float32")),
    )
    result = matmul(a, jax_mma.compress(b) if sparse else b, precision=precision)
    error = np.abs(f64(result) - f64(a) @ f64(b)) / (np.abs(f64(a)) @ np.abs(f64(b)))
    assert error.max() < 2.0**-bits


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "gfx950"])
def test_parts_of_f32_keep_infinities_nans_and_the_largest_values(matmul, target):
    codes = [0x7F800000, 0xFF800000, 0xFFFFFFFF, 0x7F800001, 0x7F7FFFFF, 0xFF7F8000, 0x3F807FFF]
    values = np.uint32(codes).view(np.float32)
    w = jax_mma.prune(jnp.zeros((4, 7)).at[0].set(1))
    w = w.with_dense(jnp.zeros((4, 7)).at[0].set(values))
    x = np.float32([[1, 0, 0, 0], [1 - 2.0**-12, 0, 0, 0]])
    with np.errstate(invalid="ignore"):
        expected = f64(x[:, :1]) * f64(values)
    np.testing.assert_allclose(matmul(x, w, precision="highest"), expected, rtol=2.0**-22)


@pytest.mark.parametrize("target", ["gfx942"])
def test_each_matrix_of_a_batch_has_its_own_parts(matmul, random, target):
    x = small_integers(random, (3, 9, 40), "float32") * 257
    w = masked(random, small_integers(random, (3, 40, 24), "float32"))
    assert_exact(matmul(x, jax_mma.compress(w)), f64(x) @ f64(w))


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
@pytest.mark.parametrize("sparse", [False, True])
def test_f64(matmul, random, target, sparse):
    a, b = normal(random, (9, 40), "float64"), masked(random, normal(random, (40, 77), "float64"))
    with jax.enable_x64():
        options = {"bias": b[0], "alpha": 1 / 3, "activation": jax.nn.relu}
        given = jax_mma.compress(b) if sparse else b
        result = matmul(a, given, **options)
        assert not any(
            "epilogue is" in each for each in jax_mma.explain(a, given, **options).passes
        )
    np.testing.assert_allclose(result, np.maximum(a @ b / 3 + b[0], 0), rtol=0, atol=1e-14)


@pytest.mark.parametrize("target", ["sm_89", "sm_120", "gfx950", "gfx1201"])
def test_fp8_sums_keep_their_small_terms(matmul, target):
    x = jnp.asarray([[16] + [0.125] * 4095], jnp.float8_e4m3fn)
    assert 317 <= matmul(x, x.T)[0, 0] <= 319.984375
    assert_exact(matmul(x, x.T, precision="highest"), [[319.984375]])


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("float8_e4m3fn", [0, 1, np.nan]), ("float8_e4m3fnuz", [np.nan, 0.5, 240])],
)
def test_the_fp8_families_are_not_confused(matmul, target, dtype, expected):
    codes = np.uint8([[0x80, 0x38, 0x7F]]).view(dtype_named(dtype))
    assert_exact(matmul(np.ones((1, 1), codes.dtype), codes), [expected])


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "gfx1201"])
def test_f16_sums_only_where_they_are_asked_for(matmul, target):
    x = jnp.asarray([[2048] + [0] * 62 + [1]], jnp.float16)
    ones = jnp.ones((64, 1), jnp.float16)
    assert_exact(matmul(x, ones, **F32), [[2049]])
    assert_exact(matmul(x, ones, precision=jax.lax.DotAlgorithmPreset.F16_F16_F16, **F32), [[2048]])


@pytest.mark.parametrize("target", ["sm_75"])
@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
)
def test_rounding_in_software(matmul, target, dtype):
    values = np.arange(0, 2**16, 4, dtype=np.uint16).view(np.float16)[None]  # with every tie
    result = matmul(jnp.ones((1, 1), "float16"), values, preferred_element_type=dtype_named(dtype))
    largest = float(jnp.finfo(dtype).max) if "8" in dtype else np.inf
    assert_exact(result, f64(values).clip(-largest, largest), dtype)


@pytest.mark.parametrize("target", ["gfx942"])
@pytest.mark.parametrize(
    "function",
    [
        jnp.tanh,
        jnp.expm1,
        jnp.log1p,
        jax.lax.erf,
        jax.lax.erfc,
        partial(jax.nn.gelu, approximate=False),
    ],
)
def test_functions_that_amd_has_no_library_for(matmul, target, function):
    magnitudes = np.concatenate(
        [np.geomspace(1e-20, 1, 500), np.linspace(0, 9, 1500), [90, 1e30, np.inf]]
    )
    values = np.float32([*magnitudes, *-magnitudes, np.nan])[None]
    result = matmul(np.ones((1, 1), np.float32), values, activation=function, precision="highest")
    with jax.enable_x64():
        expected = np.asarray(function(f64(values)))
    with np.errstate(over="ignore"):
        # exp(-x^2) magnifies the rounding of its argument by x^2.
        tolerance = 1e-6 * (1 + np.minimum(np.nan_to_num(f64(values)), 9).clip(-9) ** 2 / 4)
        assert np.isclose(result, np.float32(expected), tolerance, 1e-37, equal_nan=True).all()


@on_targets(["sm_70"])
def test_integer_sums_stay_exact_when_f16_sums_are_allowed(matmul, target):
    x, w = np.full((8, 256), 127, np.int8), np.full((256, 8), 255, np.uint8)
    assert_exact(matmul(x, w, precision="F16_F16_F16"), np.full((8, 8), 127 * 255 * 256))
