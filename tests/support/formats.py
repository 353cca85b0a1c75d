"""Random quantized matrices whose products are exact."""

from typing import NamedTuple

import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jax_mma
from tests.support.oracle import dtype_named, f64, masked, small_integers

E4M3, E8M0, FP4, FP6 = "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn", "float6_e2m3fn"


class Format(NamedTuple):
    """Of a [rows, k] matrix. A block is the rows and the k for each scale, with 0 for all."""

    dtype: str
    block: tuple[int, int] | None = None
    scale: str = "float32"
    has_zero_points: bool = False
    has_global_scale: bool = False
    sparse: bool = False


def matrix_of(random, shape, form):
    """A stack of [rows, k] matrices, and its value in float64."""
    codes = small_integers(random, shape, form.dtype)
    if form.block is None:
        return jnp.asarray(codes), f64(codes)
    block = [length or size for length, size in zip(form.block, shape[-2:], strict=True)]
    counts = (
        *shape[:-2],
        *(-(-size // each) for size, each in zip(shape[-2:], block, strict=True)),
    )

    def repeated(per_block):
        rows = np.repeat(f64(per_block), block[0], -2)[..., : shape[-2], :]
        return np.repeat(rows, block[1], -1)[..., : shape[-1]]

    scale = (2.0 ** random.integers(-2, 1, counts)).astype(dtype_named(form.scale))
    zero_point, exact = None, f64(codes)
    if form.has_zero_points:
        info = ml_dtypes.iinfo(dtype_named(form.dtype))
        codes, zero_point = (
            random.integers(info.min, info.max + 1, each).astype(info.dtype)
            for each in (shape, counts)
        )
        exact = f64(codes) - repeated(zero_point)
    if form.sparse:
        kept = masked(random, np.ones(shape, np.float32), -1)
        codes = jax_mma.prune(codes.astype(np.float32), -1, scores=kept).astype(codes.dtype)
        exact *= kept
    elif "float6" in form.dtype:
        codes = jax_mma.Quantized(codes.swapaxes(-1, -2), 1.0).values.mT
    global_scale = np.float32(2.0**-9) if form.has_global_scale else None
    block_shape = (*[1] * (len(shape) - 2), *block)
    matrix = jax_mma.Quantized(
        codes, scale, zero_point, block_shape=block_shape, global_scale=global_scale
    )
    return matrix, exact * repeated(scale) * (global_scale or 1)


def asymmetric(dtype, group, **options):
    return Format(dtype, (1, group), has_zero_points=True, **options)


def mx(dtype, **options):
    return Format(dtype, (1, 32), E8M0, **options)
