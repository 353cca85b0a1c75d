"""The product with the arguments and result types of `lax.ragged_dot`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mma.arrays.base import StructuredMatrix
from jax_mma.ops.arguments import Options
from jax_mma.ops.dot_general import unconverted_dtype
from jax_mma.ops.gate import check_pair, multiply_gated
from jax_mma.ops.groups import Groups
from jax_mma.ops.product import multiply
from jax_mma.ops.spec import Inputs, Labels

_LABELS = Labels("mk", "gkn", "mn", ragged="gm")


def check_offset(offset: Any, sizes: Any, rhs: Any) -> None:
    """An offset on the device is not read. If it is out of range, the groups have no tokens."""
    held = (rhs[0] if isinstance(rhs, tuple) else rhs).shape
    if not isinstance(offset, int | np.integer) or not held or sizes.ndim != 1:
        return
    if not 0 <= offset <= sizes.shape[0] - held[0]:
        raise ValueError(
            f"With group_offset={offset}, rhs would hold groups {offset} to "
            f"{offset + held[0] - 1}, but group_sizes lists {sizes.shape[0]}. List all the groups."
        )


def multiply_ragged(
    lhs: Any, rhs: Any, sizes: Any, offset: Any, terms: Mapping[str, Any], options: Options
) -> jax.Array:
    if isinstance(rhs, tuple):
        check_pair(rhs, terms, options)
    weight = rhs[0] if isinstance(rhs, tuple) else rhs
    _check_shapes(lhs, weight, terms)
    groups = groups_of(sizes, offset, weight.shape[0])
    if isinstance(rhs, tuple):
        return multiply_gated(lhs, rhs, _LABELS, terms, options, groups)
    is_plain = not isinstance(lhs, StructuredMatrix) and not isinstance(rhs, StructuredMatrix)
    if terms or options.activation or not is_plain:
        return multiply(lhs, rhs, _LABELS, terms, options, groups=groups)

    by_lax = partial(lax.dot, preferred_element_type=options.preferred_element_type)
    dtype = jax.eval_shape(by_lax, *(jax.ShapeDtypeStruct((1,), x.dtype) for x in (lhs, rhs))).dtype
    unconverted = unconverted_dtype(Inputs(lhs, rhs), _LABELS, dtype)
    options = options._replace(preferred_element_type=unconverted)
    return multiply(lhs, rhs, _LABELS, {}, options, groups=groups).astype(dtype)


def _check_shapes(lhs: Any, rhs: Any, terms: Mapping[str, Any]) -> None:
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1]:
        raise ValueError(
            f"ragged_dot takes lhs[tokens, K] and rhs[groups, K, N], but got {lhs.shape} and "
            f"{rhs.shape}. For weights that are stored as [groups, N, K], pass `rhs.mT`."
        )
    if getattr(lhs, "fold", None) or getattr(rhs, "fold", None):
        raise ValueError("An operand is compressed along other axes than K. Compress it along K.")
    for bias in terms.values():
        if jnp.shape(bias) not in ((rhs.shape[0], rhs.shape[2]), rhs.shape[2:]):
            raise ValueError(
                f"A bias of shape {jnp.shape(bias)} does not fit rhs of shape {rhs.shape}. Give it "
                "the shape [groups, N], or [N] for all groups."
            )


def groups_of(sizes: jax.Array, offset: jax.Array | None, count: int) -> Groups:
    """For `count` matrices, of which the first is that of group `offset`."""
    if sizes.ndim != 1 or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(
            f"group_sizes must be a vector of integers, not {sizes.dtype}{list(sizes.shape)}. "
            "Count each group's tokens, as with `jnp.bincount(experts, length=groups)`."
        )
    listed = len(sizes)
    if listed < count or (listed > count and offset is None):
        raise ValueError(
            f"group_sizes lists {listed} groups, but rhs holds {count}. If those are only some of "
            "the groups, list them all and pass the number of the first as `group_offset`."
        )
    sharding = jax.typeof(sizes).sharding
    if any(sharding.spec):
        sizes = jax.reshard(sizes, sharding.update(spec=jax.P()))
    numbers = jnp.arange(count, dtype=jnp.int32)
    if offset is None:
        return Groups(_as_int32(sizes), numbers)
    if offset.size != 1 or not jnp.issubdtype(offset.dtype, jnp.integer):
        raise TypeError(
            f"group_offset must be one integer, not {offset.dtype}{list(offset.shape)}. Pass the "
            "number of the first group that rhs holds."
        )
    first = _as_int32(offset.reshape(()))
    return Groups(
        _as_int32(sizes), numbers + jnp.where((first < 0) | (first > listed), listed, first)
    )


def _as_int32(numbers: jax.Array) -> jax.Array:
    """A number that is too large for it stays too large, and a negative one stays negative."""
    limits = jnp.iinfo(numbers.dtype)
    if limits.max > 2**31 - 1:
        numbers = jnp.clip(numbers, max(limits.min, -1), 2**31 - 1)
    return numbers.astype(jnp.int32)
