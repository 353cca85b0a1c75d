"""Ways to compress a weight of any rank. Each takes an array and its contracted axes."""

import jax.numpy as jnp

import jax_mma


def formats(int4_group):
    return {
        "2:4": jax_mma.prune,
        "int8": lambda w, axis: jax_mma.quantize(w, jnp.int8, axis),
        "int4": lambda w, axis: jax_mma.quantize(
            w, jnp.uint4, axis, group_size=int4_group, symmetric=False
        ),
        "2:4 int4": lambda w, axis: jax_mma.quantize(
            jax_mma.prune(w, axis), jnp.int4, axis, group_size=32
        ),
    }
