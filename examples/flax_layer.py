"""A stock Flax transformer layer goes to 2:4 and to int4, with no change to its code."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

import jax_mma
from jax_mma import pruning


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x += nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x))
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(x.shape[-1])(nn.LayerNorm()(x))))


def main() -> None:
    model = Layer()
    *batches, x = jax.random.normal(jax.random.key(0), (5, 2, 128, 128))
    params = jax.jit(model.init)(jax.random.key(1), x)
    exact = jax.jit(model.apply)(params, x)

    methods = {"2:4": pruning.wanda, "int4": partial(pruning.gptq, dtype=jnp.int4, group_size=128)}
    for name, method in methods.items():
        compressed, report = pruning.compress_model(model.apply, params, batches, method)
        y = jax.jit(jax_mma.rewrite(model.apply))(compressed, x)

        change = jnp.linalg.norm(y - exact) / jnp.linalg.norm(exact)
        print(report)
        print(f"{name} changes the result by: {change:.3f}")


if __name__ == "__main__":
    main()
