"""Conversion to a result's or a quantized value's type."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

from jax_mma.arrays.base import bits_of


def saturates(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) or bits_of(dtype) <= 8


def convert(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds to nearest even. Integers and floats of 8 bits or fewer saturate."""
    dtype = np.dtype(dtype)
    if values.dtype == dtype or dtype == np.bool_ or not saturates(dtype):
        return values.astype(dtype)
    return _saturated(values, dtype)


# Outside jit each bound would be a transfer to the device, which a transfer guard refuses.
@partial(jax.jit, static_argnums=1, inline=True)
def _saturated(values: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    if not jnp.issubdtype(dtype, jnp.integer):
        largest = float(ml_dtypes.finfo(dtype).max)
        wide = values if values.dtype == jnp.float64 else values.astype(jnp.float32)
        return jnp.clip(wide, -largest, largest).astype(dtype)

    minimum, maximum = int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    if jnp.issubdtype(values.dtype, jnp.integer):
        values = values if bits_of(values.dtype) >= 8 else values.astype(jnp.int8)
        source = np.iinfo(values.dtype)
        bounds = np.array([max(minimum, source.min), min(maximum, source.max)], values.dtype)
        return jnp.clip(values, *bounds).astype(dtype)
    # XLA itself saturates and turns NaN into 0, for the wide types that a float bound would miss.
    rounded = jnp.round(values)
    return (rounded if bits_of(dtype) >= 32 else jnp.clip(rounded, minimum, maximum)).astype(dtype)
