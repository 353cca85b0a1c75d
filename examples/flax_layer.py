"""A Flax layer for sparse and quantized weights.

`flax.linen.Dense(dot_general=jax_mma.dot_general)` serves dense weights, but it refuses a pytree.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jax_mma


class CompressedDense(nn.Module):
    """The compressed weight lives in a collection of its own, where no optimizer sees it."""

    features: int
    compress: Callable[[jax.Array], Any] = jax_mma.prune
    activation: Callable[[jax.Array], jax.Array] | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def initial_weight() -> Any:
            shape = (x.shape[-1], self.features)
            return self.compress(
                nn.initializers.lecun_normal()(self.make_rng("params"), shape, x.dtype)
            )

        weight = self.variable("compressed", "kernel", initial_weight).value
        bias = self.param("bias", nn.initializers.ones, (self.features,))
        return jax_mma.matmul(x, weight, bias=bias, activation=self.activation)


def sparse_int4(dense: jax.Array) -> jax_mma.Quantized:
    return jax_mma.quantize(jax_mma.prune(dense), "int4", group_size=128)


def main() -> None:
    x = jax.random.normal(jax.random.key(1), (4, 256), jnp.bfloat16)
    for compress in (jax_mma.prune, sparse_int4):
        layer = CompressedDense(64, compress, jax.nn.silu)
        variables = layer.init(jax.random.key(0), x)
        y = jax.jit(layer.apply)(variables, x)

        weight, bias = variables["compressed"]["kernel"], variables["params"]["bias"]
        jax_mma.testing.assert_matmul_close(y, x, weight, bias=bias, activation=jax.nn.silu)
        print(f"{compress.__name__}: {8 * weight.nbytes / (256 * 64)} bits for each weight")


if __name__ == "__main__":
    main()
