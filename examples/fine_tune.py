"""Fine-tunes a pruned layer with optax while its 2:4 pattern stays fixed.

Only `values` is a parameter. The indices stay outside the optimizer, which would corrupt them.
"""

import jax
import jax.numpy as jnp
import optax

import jax_mma

STEPS = 100


def main() -> None:
    mixing_key, x_key, w_key = jax.random.split(jax.random.key(0), 3)
    # The inputs are correlated, as real ones are, so kept weights can make up for pruned ones.
    x = jax.random.normal(x_key, (256, 32)) @ jax.random.normal(mixing_key, (32, 128)) / 6
    x = x.astype(jnp.bfloat16)
    dense = jax.random.normal(w_key, (128, 64)) / 11
    wanted = jax.nn.gelu(x @ dense)

    pruned = jax_mma.prune(dense)  # its f32 values are the master copy
    optimizer = optax.adamw(1e-2)

    def loss(values: jax.Array) -> jax.Array:
        w = pruned.with_values(values.astype(jnp.bfloat16))
        return jnp.mean((jax_mma.matmul(x, w, activation=jax.nn.gelu) - wanted) ** 2)

    @jax.jit
    def step(values: jax.Array, state: optax.OptState) -> tuple[jax.Array, optax.OptState]:
        updates, state = optimizer.update(jax.grad(loss)(values), state, values)
        return optax.apply_updates(values, updates), state

    values, state = pruned.values, optimizer.init(pruned.values)
    for _ in range(STEPS):
        values, state = step(values, state)

    tuned = pruned.with_values(values)
    print(f"loss after pruning: {loss(pruned.values):.5f}")
    print(f"loss after {STEPS} steps: {loss(values):.5f}")
    print(f"same pattern: {jnp.array_equal(tuned.todense() != 0, pruned.todense() != 0)}")


if __name__ == "__main__":
    main()
