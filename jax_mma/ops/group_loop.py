"""The sums of a ragged product in plain JAX, as a loop over each group's tiles of tokens.

Unlike `lax.ragged_dot`, it multiplies no token by another group's matrix, so NaN stays in its
group, and a group without tokens is not read.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_mma.arrays.base import Operand, StructuredMatrix, todense
from jax_mma.ops.spec import Inputs, Spec, align

_MAX_TILE = 512


def contract_in_groups(
    spec: Spec, inputs: Inputs, contract: Callable[[Spec, Inputs], jax.Array]
) -> jax.Array:
    """`contract` gives the sums of one tile, as an ordinary product."""
    labels, sizes, groups = spec.labels, spec.labels.sizes(inputs), inputs.groups
    assert groups
    group, token = labels.ragged[0], labels.ragged[1]
    zeros = jnp.zeros_like(groups.numbers, spec.sum_dtype, spec.result_shape(inputs))
    if 0 in sizes.values():
        return zeros
    tokens, bounds = sizes[token], groups.bounds(sizes[token])
    tile = 1
    if isinstance(tokens, int):
        tile = min(1 << (tokens // len(groups.sizes)).bit_length(), _MAX_TILE, tokens)
    # A tile's product has the groups' axis, with one element, only if an operand has it.
    tile_labels = labels.kept if labels.selected else labels.result.replace(group, "")
    tile_spec = replace(spec, labels=labels._replace(result=tile_labels, ragged=""))

    def add_tile(number: Any, place: Any, sums: jax.Array) -> jax.Array:
        begin = bounds[number] + place * tile
        first = jnp.minimum(begin, tokens - tile)
        rows = first + jnp.arange(tile, dtype=jnp.int32)
        is_own = (begin <= rows) & (rows < bounds[number + 1])
        starts, lengths = {group: number, token: first}, {group: 1, token: tile}

        def part(operand: Operand, own: str) -> Operand:
            label = group if group in own else token
            sliced = _slice(operand, own.index(label), starts[label], lengths[label])
            if labels.selected:
                return sliced
            # The other groups' tokens would enter the sums, and a zero does not hide NaN.
            dense = todense(sliced)
            return jnp.where(align(is_own, token, own), dense, jnp.zeros((), dense.dtype))

        new = contract(tile_spec, Inputs(part(inputs.a, labels.a), part(inputs.b, labels.b)))
        label = token if labels.selected else group
        axis = labels.result.index(label)
        old = lax.dynamic_slice_in_dim(sums, starts[label], lengths[label], axis)
        if labels.selected:
            new = jnp.where(align(is_own, token, labels.result), new[0], old)
        else:
            new = old + jnp.expand_dims(new, axis)
        return lax.dynamic_update_slice_in_dim(sums, new, starts[label], axis)

    def add_group(number: Any, sums: jax.Array) -> jax.Array:
        tiles = -((bounds[number] - bounds[number + 1]) // tile)
        return lax.fori_loop(jnp.int32(0), tiles, lambda i, s: add_tile(number, i, s), sums)

    return lax.fori_loop(jnp.int32(0), jnp.int32(sizes[group]), add_group, zeros)


def _slice(operand: Operand, axis: int, start: jax.Array, length: int) -> Operand:
    def pick(leaf: jax.Array, at: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(leaf, start, length, at, allow_negative_indices=False)

    return (
        operand.along(axis, pick) if isinstance(operand, StructuredMatrix) else pick(operand, axis)
    )
