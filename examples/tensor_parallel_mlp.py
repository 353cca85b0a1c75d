"""An MLP whose 2:4 int8 weights are split over every device, with one all-reduce.

To try it on a CPU: JAX_NUM_CPU_DEVICES=4 python examples/tensor_parallel_mlp.py
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jax_mma

WIDTH, HIDDEN = 256, 1024


@jax.jit
def mlp(x: jax.Array, up: jax_mma.Quantized, down: jax_mma.Quantized, bias: jax.Array) -> jax.Array:
    hidden = jax_mma.matmul(x, up, activation=jax.nn.gelu)  # each device makes its own columns
    return jax_mma.matmul(hidden, down, bias=bias, c=x)  # the sums meet before bias and residual


def compressed(key: jax.Array, shape: tuple[int, int]) -> jax_mma.Quantized:
    return jax_mma.quantize(jax_mma.prune(jax.random.normal(key, shape) / shape[0] ** 0.5), "int8")


def main() -> None:
    x_key, up_key, down_key = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(x_key, (8, WIDTH), jnp.bfloat16)
    up, down = compressed(up_key, (WIDTH, HIDDEN)), compressed(down_key, (HIDDEN, WIDTH))
    bias = jnp.ones(WIDTH, jnp.bfloat16)
    on_one_device = mlp(x, up, down, bias)

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("model",))):
        up = jax.device_put(up, jax_mma.shardings(up, P(None, "model")))
        down = jax.device_put(down, jax_mma.shardings(down, P("model", None)))
        program = mlp.lower(x, up, down, bias).compile().as_text()
        result = mlp(x, up, down, bias)

    difference = abs(jax.device_get(result) - jax.device_get(on_one_device)).max()
    print(f"devices: {jax.device_count()}")
    print(f"all-reduces: {program.count(' all-reduce(') + program.count(' all-reduce-start(')}")
    print(f"largest difference from one device: {float(difference):.4f}")


if __name__ == "__main__":
    main()
