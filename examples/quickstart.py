"""Prunes a layer to 2:4, multiplies by it, and checks the result. It runs on a GPU or the CPU."""

import jax
import jax.numpy as jnp

import jax_mma


def main() -> None:
    x_key, w_key = jax.random.split(jax.random.key(0))
    x = jax.random.normal(x_key, (16, 1024), jnp.bfloat16)
    dense = jax.random.normal(w_key, (1024, 2048), jnp.bfloat16) / 32
    bias = jnp.ones(2048, jnp.bfloat16)

    w = jax_mma.prune(dense)  # keeps the larger two of every four along K
    print(f"{w} takes {w.nbytes / dense.nbytes:.0%} of the dense bytes.\n")

    @jax.jit
    def layer(x: jax.Array, w: jax_mma.SparseMatrix, bias: jax.Array) -> jax.Array:
        return jax_mma.matmul(x, w, bias=bias, activation=jax.nn.gelu)

    y = layer(x, w, bias)
    jax_mma.testing.assert_matmul_close(y, x, w, bias=bias, activation=jax.nn.gelu)
    print(f"All {y.size} results agree with float64.\n")

    print("On this device:", jax_mma.explain(x, w, bias=bias, activation=jax.nn.gelu), sep="\n")
    on_hopper = jax_mma.explain(x, w, bias=bias, activation=jax.nn.gelu, target="sm_90")
    print("\nOn an H100:", on_hopper, sep="\n")


if __name__ == "__main__":
    main()
