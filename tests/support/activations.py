"""Activations that run inside the kernel."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

FUSED = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "exact_gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "clip": lambda x: jnp.clip(x, -1, 2.5),
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "softplus": jax.nn.softplus,
    "hard_swish": jax.nn.hard_swish,
    "squared_relu": lambda x: jnp.square(jax.nn.relu(x)),
    "soft_cap": lambda x: 3 * jnp.tanh(x / 3),
    "roots_and_logs": lambda x: (
        lax.rsqrt(1 + x**2) + jnp.sqrt(abs(x) + 1) + jnp.log(2 + x * x) ** -2
    ),
    "logic": lambda x: jnp.where(
        ~(x > 1) & (x >= -1) | ~jnp.isfinite(x), lax.erf(x), -jnp.exp2(x / 9)
    ),
}
