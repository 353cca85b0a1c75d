"""Operands of every kind, and the same product in plain JAX to compare transformations with."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_mma
from tests.support.oracle import dtype_named, f64, masked, small_integers

WIDE = ["float32", "float16", "bfloat16"]
INTEGERS = ["int8", "uint8", "int4"]
FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
NARROW = [*INTEGERS, *FP8, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]


def quantized(random, shape, dtype, scale_shape, *, sparse_axis=None, scale_dtype="float32"):
    """The operand, and its value in float64."""
    values = small_integers(random, shape, dtype)
    values = values if sparse_axis is None else masked(random, values, sparse_axis)
    scale = np.asarray(2.0 ** random.integers(-2, 3, scale_shape)).astype(dtype_named(scale_dtype))
    exact = f64(scale)
    for axis, count in enumerate(scale_shape):
        exact = np.repeat(exact, shape[axis] // count, axis)
    given = values
    if sparse_axis is not None:
        given = jax_mma.compress(values.astype(np.float32), sparse_axis).astype(values.dtype)
    return jax_mma.Quantized(given, scale), f64(values) * exact


def weight_of(kind, random, shape):
    """A weight of small dyadic numbers."""
    w = masked(random, small_integers(random, shape))
    if kind == "dense":
        return jnp.asarray(w)
    if kind == "sparse":
        return jax_mma.compress(w)
    groups = 1 if kind == "channel scales" else shape[-2] // 32
    scale = np.float32(2.0 ** random.integers(-1, 1, (*shape[:-2], groups, shape[-1])))
    values = jax_mma.compress(w).astype("int4") if kind == "sparse groups" else w.astype(np.int8)
    return jax_mma.Quantized(values, scale)


def dense(w):
    return jnp.asarray(w.todense() if hasattr(w, "todense") else w, jnp.float32)


def plain(x, w, *, bias=0, c=0, alpha=1, beta=1, activation=lambda x: x):
    product = jnp.matmul(f32(x), dense(w), precision="highest")
    return activation(alpha * product + beta * f32(c) + f32(bias))


def trainable(w):
    """The float leaf of a weight, and the function that rebuilds the weight from it."""
    if isinstance(w, jax_mma.Quantized):
        return w.scale, lambda scale: jax_mma.Quantized(w.values, scale)
    return (w.values, w.with_values) if isinstance(w, jax_mma.SparseMatrix) else (w, lambda w: w)


def f32(tree):
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), tree)
