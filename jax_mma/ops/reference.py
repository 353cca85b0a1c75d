"""The product in plain JAX. This is its definition, and the "xla" backend."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jax_mma.arrays.base import Operand, bits_of
from jax_mma.arrays.quantized import Quantized, widened
from jax_mma.ops.dtypes import DType, is_inexact, is_narrow
from jax_mma.plan.problem import Precision


def contract(
    subscripts: str,
    a: Operand,
    b: Operand,
    sum_dtype: DType,
    precision: Precision,
    sharding: NamedSharding | None = None,
) -> jax.Array:
    # Scaled values are f32, and only an operand that is f32 itself entitles XLA to round them.
    scaled = isinstance(a, Quantized) or isinstance(b, Quantized)
    has_f32 = any(each.dtype == jnp.float32 for each in (a, b))
    may_round = precision.allows_tf32 and (has_f32 or not scaled)
    common = _common_dtype(_dense_dtype(a), _dense_dtype(b), sum_dtype)
    return jnp.einsum(
        subscripts,
        widened(a, common),
        widened(b, common),
        precision=lax.Precision.DEFAULT if may_round else lax.Precision.HIGHEST,
        preferred_element_type=sum_dtype,
        out_sharding=sharding,
    )


def _dense_dtype(operand: Operand) -> DType:
    return jnp.dtype(jnp.float32) if isinstance(operand, Quantized) else operand.dtype


def _common_dtype(a: DType, b: DType, sum_dtype: DType) -> DType:
    """The narrowest type that holds both exactly, and that XLA sums in `sum_dtype`."""
    if sum_dtype == jnp.int32 and all(each in (jnp.int8, jnp.int4) for each in (a, b)):
        return jnp.dtype(jnp.int8)
    # f16 lacks the range of e8m0, so that type counts as wide.
    wide = {each for each in (a, b) if not is_narrow(each) or each == jnp.float8_e8m0fnu}
    if sum_dtype != jnp.float32 or len(wide) > 1:
        return sum_dtype
    only = wide.pop() if wide else jnp.dtype(jnp.bfloat16)
    return only if bits_of(only) == 16 and is_inexact(only) else sum_dtype


def with_terms(sums: jax.Array, terms: Mapping[str, jax.Array], dtype: DType) -> jax.Array:
    """What the activation gets, calculated in `dtype`. Integers saturate."""
    values = _combined(sums, terms, dtype)
    if not terms or is_inexact(dtype):
        return values
    # Integers wrap, but stay right modulo their range. So an estimate in floats shows any overflow.
    lost = _combined(sums, terms, np.dtype(np.float32)) - values.astype(jnp.float32)
    limits = jnp.iinfo(dtype)
    half_range = 2.0 ** (limits.bits - 1)
    values = jnp.where(lost > half_range, dtype.type(limits.max), values)
    return jnp.where(lost < -half_range, dtype.type(limits.min), values)


def _combined(sums: jax.Array, terms: Mapping[str, jax.Array], dtype: DType) -> jax.Array:
    values = sums.astype(dtype)
    terms = {name: term.astype(dtype) for name, term in terms.items()}
    for name in ("a_scale", "b_scale", "alpha"):
        if name in terms:
            values = values * terms[name]
    if "beta" in terms:
        beta, c = terms["beta"], terms["c"]
        if is_inexact(c.dtype):
            # Finite elements of c stay, so that the derivative by beta is right at 0 too.
            c = jnp.where((beta == 0) & ~jnp.isfinite(c), 0, c)
        values = values + beta * c
    elif "c" in terms:
        values = values + terms["c"]
    if "bias" in terms:
        values = values + terms["bias"]
    return values
