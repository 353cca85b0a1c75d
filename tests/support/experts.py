"""Weights in every format, and the right answers for ragged products and gates."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_mma
from tests.support.oracle import f64, masked, small_integers


def _scales(random, shape, dtype="float32"):
    return jnp.asarray(2.0 ** random.integers(-2, 2, shape), dtype)


def _quantized(dtype, group_size=None, *, sparse=False, scale="float32", zero_points=False):
    def make(random, shape):
        *batch, k, n = shape
        codes = small_integers(random, shape, dtype)
        values = jax_mma.compress(masked(random, codes)) if sparse else codes
        groups = (*batch, -(-k // (group_size or k)), n)
        return jax_mma.Quantized(
            values,
            _scales(random, groups, scale),
            small_integers(random, groups, dtype) if zero_points else None,
            block_shape=(*[1] * len(batch), group_size or k, 1),
        )

    return make


def _as_loaded(make):
    """Stored as [out, in]."""

    def transposed(random, shape):
        w = make(random, shape)
        return jax_mma.Quantized(w.values.mT, w.scale.mT, block_shape=w.mT.block_shape).mT

    return transposed


def _act_order(random, shape):
    w = _quantized("uint4", 32, zero_points=True)(random, shape)
    order = random.permuted(np.broadcast_to(np.arange(shape[-2]), shape[:-1]), axis=-1)
    return w.replace(permutation=jnp.asarray(order[..., None], jnp.int32))


# Each takes a generator and a shape [..., K, N]. All their products with small integers are exact.
WEIGHTS = {
    "bf16": lambda random, shape: jnp.asarray(small_integers(random, shape)),
    "2:4": lambda random, shape: jax_mma.compress(masked(random, small_integers(random, shape))),
    "int8": _quantized("int8"),
    "2:4 int4": _quantized("int4", 64, sparse=True),
    "zero points": _quantized("uint4", 64, zero_points=True),
    "mxfp4": _as_loaded(_quantized("float4_e2m1fn", 32, scale="float8_e8m0fnu")),
    "2:4 fp8": _quantized("float8_e4m3fn", sparse=True),
    "act-order": _act_order,
}


def expanded(w):
    return f64(w if isinstance(w, jax.Array | np.ndarray) else w.todense())


def rows_of_groups(sizes, tokens, held, offset=0):
    """The slice of the tokens for each of the `held` groups."""
    ends = np.minimum(np.cumsum([0, *(max(int(size), 0) for size in sizes)]), tokens)
    return [slice(ends[group], ends[group + 1]) for group in range(offset, offset + held)]


def ragged(x, weights, sizes, offset=0, biases=None, activation=lambda sums: sums):
    """In float64. `weights` and `biases` have one entry, or two for a gate."""
    x, weights = expanded(x), [expanded(w) for w in weights]
    biases = [np.zeros(w[:, 0].shape) for w in weights] if biases is None else map(f64, biases)
    halves = list(zip(weights, biases, strict=True))
    result = np.zeros((len(x), weights[0].shape[-1]))
    for group, rows in enumerate(rows_of_groups(sizes, len(x), len(weights[0]), offset)):
        result[rows] = activation(*(x[rows] @ w[group] + bias[group] for w, bias in halves))
    return result


def lopsided(gate, up):
    """It is exact, and would notice if the two were swapped."""
    return abs(gate) - 2 * up


HUGE = 2**31 - 1


SIZES = {
    "even": [40, 35, 37, 38],
    "empty ones": [0, 149, 0, 1],
    "too few": [3, 0, 70, 9],
    "none": [0, 0, 0, 0],
    "too many": [100, 40, 40, 40],
    "negative": [-5, 20, -HUGE - 1, 30],
    "huge": [7, HUGE, HUGE, HUGE],
}
