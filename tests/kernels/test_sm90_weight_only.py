"""Hopper's main loops for a quantized weight and 16-bit tokens."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.support.backends import pinned_tile
from tests.support.oracle import (
    assert_exact,
    dtype_named,
    every_finite_value,
    f64,
    masked,
    normal,
    small_integers,
)

K, N = 416, 264
# The codes' type, the group size, the scales' type, and whether there are zero points.
FORMATS = {
    "int4": ("int4", 128, "bfloat16", False),
    "int4 channels": ("int4", K, "float32", False),
    "int4 zero points": ("int4", 32, "float32", True),
    "uint4 zero points": ("uint4", 64, "float16", True),
    "mxfp4": ("float4_e2m1fn", 32, "float8_e8m0fnu", False),
    "fp4": ("float4_e2m1fn", 64, "float32", False),
}


def weight(random, name, layout, scales):
    """It has every code. `scales(shape)` draws its scales."""
    dtype, group, scale_type, has_zero_points = FORMATS[name]
    groups = (-(-K // group), N)
    codes = random.choice(every_finite_value(dtype), (K, N))
    scale = scales(groups).astype(dtype_named(scale_type))
    zero_point = random.choice(every_finite_value(dtype), groups) if has_zero_points else None
    if layout == "K-major":
        parts = (each if each is None else each.T.copy() for each in (codes, scale, zero_point))
        return jax_mma.Quantized(*parts, block_shape=(1, group)).T
    values = jax_mma.compress(masked(random, codes)) if layout == "2:4" else codes
    return jax_mma.Quantized(values, scale, zero_point, block_shape=(group, 1))


def expanded(w):
    return f64(w.dequantized(np.float32))


@pytest.mark.sampled
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("layout", ["K-major", "MN-major", "2:4"])
@pytest.mark.parametrize(
    ("token_type", "tile"),
    [("bfloat16", (128, 16)), ("bfloat16", (256, 128)), ("float16", (64, 64))],
    ids=["narrow", "wide", "f16"],
)
def test_every_code_in_every_layout(kernel_backend, random, name, layout, token_type, tile):
    x = small_integers(random, (tile[1] - 3, K), token_type)
    w = weight(random, name, layout, lambda shape: 2.0 ** random.integers(-3, 3, shape))
    with pinned_tile(*tile):
        result = kernel_backend.matmul(x, w, preferred_element_type=jnp.float32)
    assert_exact(result, f64(x) @ expanded(w))


@pytest.mark.parametrize("name", ["int4", pytest.param("fp4", marks=pytest.mark.share)])
def test_only_many_tokens_at_the_default_precision_round_the_weight(kernel_backend, random, name):
    w = weight(random, name, "K-major", lambda shape: normal(random, shape, "float32"))
    exact, x = expanded(w), np.eye(K, dtype=jnp.bfloat16)[::4]

    def rows(x, **options):
        with pinned_tile(128, 128):
            return kernel_backend.matmul(x, w, preferred_element_type=jnp.float32, **options)

    rounded = rows(x)
    assert_exact(rounded, f64(exact[::4].astype(jnp.bfloat16)))
    jax_mma.testing.assert_matmul_close(rounded, x, w, preferred_element_type=jnp.float32)
    assert_exact(rows(x, precision="highest"), exact[::4])
    assert_exact(rows(x[:64]), exact[:256:4])
    with pytest.raises(AssertionError, match="elements are wrong"):
        jax_mma.testing.assert_matmul_close(
            rounded, x, w, preferred_element_type=jnp.float32, precision="highest"
        )
