"""The groups of a ragged product: runs of tokens, each of which has its own matrix of weights."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_mma.arrays.base import take_positions


class Groups(NamedTuple):
    """A negative size counts as zero, and rows past the last token are cut off."""

    sizes: jax.Array  # int32, for all groups
    # The consecutive numbers of the groups whose matrices are at hand. As an array, this is sharded
    # with those matrices. A number that is not a position in `sizes` has no tokens.
    numbers: jax.Array

    def bounds(self, tokens: Any) -> jax.Array:
        """Where each group that is at hand begins, and then where the last one ends."""
        count = len(self.numbers)
        first = self.numbers[:1] if count else jnp.zeros(1, jnp.int32)
        places = first + jnp.arange(count + 1, dtype=jnp.int32)
        return self._all_bounds(tokens).at[places].get(mode="clip")

    def of_tokens(self, tokens: Any) -> tuple[jax.Array, jax.Array]:
        """For each token, its group among those at hand, and whether it has one."""
        bounds, rows = self.bounds(tokens), jnp.arange(tokens, dtype=jnp.int32)
        groups = jnp.searchsorted(bounds[1:-1], rows, side="right", method="scan_unrolled")
        return groups, (bounds[0] <= rows) & (rows < bounds[-1])

    def for_each_token(self, per_group: jax.Array, axis: int, tokens: Any) -> jax.Array:
        """Replaces an axis of groups by one of tokens. Tokens without a group get zeros."""
        if not len(self.numbers):
            return jnp.zeros((*per_group.shape[:axis], tokens, *per_group.shape[axis + 1 :]))
        groups, _ = self.of_tokens(tokens)
        return self.zero_outside(take_positions(per_group, groups, axis), axis)

    def zero_outside(self, array: jax.Array, axis: int) -> jax.Array:
        """Clears the tokens along `axis` that are in no group at hand."""
        _, is_inside = self.of_tokens(array.shape[axis])
        others = [each for each in range(array.ndim) if each != axis]
        return jnp.where(lax.expand_dims(is_inside, others), array, jnp.zeros((), array.dtype))

    def among(self, first: jax.Array, count: int, tokens: int) -> Self:
        """For a shard that has `count` of the tokens, from `first` on."""
        return self._replace(sizes=jnp.diff(jnp.clip(self._all_bounds(tokens) - first, 0, count)))

    def _all_bounds(self, tokens: Any) -> jax.Array:
        sizes = jnp.pad(jnp.clip(self.sizes, 0, tokens), (1, 0))
        # A plain running sum of huge sizes would wrap.
        return lax.associative_scan(lambda a, b: a + jnp.minimum(b, tokens - a), sizes)
