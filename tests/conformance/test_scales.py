"""Products of quantized operands. Power-of-two scales keep every element exact."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.support.operands import quantized
from tests.support.oracle import assert_exact, dtype_named, f64, normal, small_integers

F32 = {"preferred_element_type": jnp.float32}


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize("sparse_axis", [None, -2])
@pytest.mark.parametrize(
    ("token_scales", "weight_scales"), [((), ()), ((24, 1), (1, 80)), ((3, 1), (1, 5))]
)
def test_scales_outside_the_sum(backend, random, dtype, sparse_axis, token_scales, weight_scales):
    x, exact_x = quantized(random, (24, 128), dtype, token_scales)
    w, exact_w = quantized(random, (128, 80), dtype, weight_scales, sparse_axis=sparse_axis)
    assert_exact(backend.matmul(x, w, bias=np.float32(1)), exact_x @ exact_w + 1, "float32")


@pytest.mark.sampled
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("dtype", "group", "scale_dtype"),
    [
        ("int4", 128, "float32"),
        ("int4", 96, "float16"),
        ("int8", 384, "bfloat16"),
        ("float8_e4m3fn", 64, "float8_e4m3fn"),
        ("float4_e2m1fn", 32, "float8_e8m0fnu"),
        ("float6_e3m2fn", 32, "float8_e8m0fnu"),
    ],
)
def test_group_scales(backend, random, dtype, group, scale_dtype, sparse):
    x = small_integers(random, (2, 19, 768))
    options = {"sparse_axis": -2 if sparse else None, "scale_dtype": scale_dtype}
    w, exact = quantized(random, (2, 768, 160), dtype, (2, 768 // group, 160), **options)
    assert_exact(backend.matmul(x, w, **F32), f64(x) @ exact)


@pytest.mark.parametrize("sparse_axis", [None, -1])
def test_group_scales_of_an_out_in_weight_on_either_side(backend, random, sparse_axis):
    x = small_integers(random, (8, 256), "float16")
    w, exact = quantized(random, (77, 256), "int4", (77, 4), sparse_axis=sparse_axis)
    assert_exact(backend.matmul(x, w, transpose_b=True, **F32), f64(x) @ exact.T)
    assert_exact(backend.matmul(w, x.T, **F32), exact @ f64(x).T)


@pytest.mark.parametrize("token_type", ["int8", "float8_e4m3fn", "float32"])
@pytest.mark.parametrize("group", [32, 128])
def test_block_scales_with_other_tokens(backend, random, token_type, group):
    x, exact_x = quantized(random, (8, 256), token_type, (8, 1))
    weight_type = "int8" if token_type == "float32" else token_type
    w, exact_w = quantized(random, (256, 128), weight_type, (256 // group, 2), sparse_axis=-2)
    assert_exact(backend.matmul(x, w), exact_x @ exact_w, "float32")


@pytest.mark.parametrize(
    ("token_scales", "weight_scales"), [((4, 2), (2, 16)), ((1, 1), (8, 16)), ((1, 64), (64, 1))]
)
def test_scales_that_no_kernel_takes(backend, random, token_scales, weight_scales):
    x, exact_x = quantized(random, (4, 64), "int8", token_scales)
    w, exact_w = quantized(random, (64, 16), "int8", weight_scales)
    assert_exact(jax_mma.matmul(x, w), exact_x @ exact_w, "float32")


@pytest.mark.parametrize("token_type", ["bfloat16", "float16"])
def test_scales_are_not_rounded_to_the_tokens_type(backend, random, token_type):
    x = normal(random, (8, 256), token_type)
    w = jax_mma.quantize(
        jax_mma.prune(1e6 * normal(random, (256, 64), "float32")), "int4", group_size=64
    )
    result, exact = backend.matmul(x, w, **F32), f64(x) @ f64(w.todense())
    assert np.max(np.abs(result - exact) / (np.abs(f64(x)) @ np.abs(f64(w.todense())))) < 2.0**-20
    assert backend.matmul(x, w).dtype == dtype_named(token_type)
