"""6-bit floats, four to three bytes. JAX 0.10 has no such arrays, so bf16 carries the values."""

from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from jax_mma.arrays.base import reshape_axes

_SIGN = 32


def pack(values: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """Rounds to nearest even and saturates. Value i of the last axis takes bits 6i to 6i + 5."""
    return _regroup(_encode(values, dtype), from_bits=6, to_bits=8).astype(jnp.uint8)


def unpack(data: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    return _decode(_regroup(data.astype(jnp.int32), from_bits=8, to_bits=6), dtype)


def nearest(values: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """The values that packing would leave."""
    return _decode(_encode(values, dtype), dtype)


def _encode(values: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    info = ml_dtypes.finfo(dtype)
    values = values.astype(jnp.float32)
    # The type has no NaN, whose exponent would spill into the neighbouring codes.
    magnitude = jnp.where(jnp.isnan(values), 0, jnp.minimum(jnp.abs(values), float(info.max)))
    exponent = jnp.maximum(
        (lax.bitcast_convert_type(magnitude, jnp.int32) >> 23) - 127, info.minexp
    )
    # The significand includes the implicit bit, which adds the 1 that the exponent field lacks.
    significand = jnp.round(magnitude * _power_of_two(info.nmant - exponent)).astype(jnp.int32)
    sign = _SIGN * jnp.signbit(values).astype(jnp.int32)
    return sign + ((exponent - info.minexp) << info.nmant) + significand


def _decode(codes: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    info = ml_dtypes.finfo(dtype)
    binade = jnp.maximum((codes % _SIGN >> info.nmant) - 1, 0)
    significand = (codes % _SIGN - (binade << info.nmant)).astype(jnp.float32)
    magnitude = significand * _power_of_two(binade + info.minexp - info.nmant)
    return jnp.where(codes >= _SIGN, -magnitude, magnitude).astype(jnp.bfloat16)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def _regroup(fields: jax.Array, from_bits: int, to_bits: int) -> jax.Array:
    """Cuts the same string of bits, 24 at a time, into fields of another width."""
    words = fields.shape[-1] * from_bits // 24
    fields = reshape_axes(fields, -1, 0, words, 24 // from_bits)

    def shifts(bits: int) -> jax.Array:
        return jnp.arange(0, 24, bits, dtype=jnp.int32).reshape(*[1] * (fields.ndim - 1), -1)

    joined = jnp.sum(fields << shifts(from_bits), -1, jnp.int32, keepdims=True)
    cut = (joined >> shifts(to_bits)) & (2**to_bits - 1)
    return reshape_axes(cut, -2, 0, words * 24 // to_bits)
