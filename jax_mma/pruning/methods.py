"""Wanda (Sun et al., 2023) and SparseGPT (Frantar and Alistarh, 2023), for one weight."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag, solve_triangular
from jax.typing import ArrayLike, DTypeLike

from jax_mma.arrays.base import StructuredMatrix, as_array, bits_of, matrix_axis, other_axis
from jax_mma.arrays.blocked import pad_k
from jax_mma.arrays.quantized import Quantized, quantize, round_to, scale_for
from jax_mma.arrays.sparse import SparseMatrix, prune
from jax_mma.pruning.statistics import (
    Statistics,
    check_finite,
    gathered,
    in_units_of,
    is_finite,
    matmul_in_f32,
)

# Channels are settled four at a time inside a block, and the rest is updated once for each block.
_MAX_BLOCK = 64
_FLOAT32 = np.finfo(np.float32)


class _Settled(NamedTuple):
    """Rows of a [K, N] weight that will not change any more.

    `values` are divided by their scale. `errors` are what each lost, over its pivot, and the later
    rows are updated from them.
    """

    values: jax.Array
    kept: jax.Array
    errors: jax.Array


def wanda(weight: ArrayLike, statistics: Statistics, axis: int = -2) -> SparseMatrix:
    """Ranks each element by its magnitude times the norm of its input channel. None changes."""
    weight, axis = _checked(weight, statistics, axis)
    return _wanda(weight, statistics.gram, axis)


def sparsegpt(
    weight: ArrayLike,
    statistics: Statistics,
    axis: int = -2,
    *,
    dtype: DTypeLike | None = None,
    group_size: int | None = None,
    damping: float = 0.01,
) -> SparseMatrix | Quantized:
    """Prunes the input channels in order, and lets the later ones make up for what was lost.

    Args:
      weight: A matrix or a stack of them.
      statistics: Of the weight's inputs: one set, or one for each matrix of the stack.
      axis: The contracted one: -2 for `w` in `x @ w`, or -1 for an [out, in] weight.
      dtype, group_size: If given, quantizes as `jax_mma.quantize` does, but in the same pass, so
        that rounding errors are made up for too. `group_size` is a multiple of 4.
      damping: This share of the Gram matrix's mean diagonal is added to its diagonal. More trusts
        the statistics less, and moves the result towards pruning by magnitude.
    """
    weight, axis = _checked(weight, statistics, axis)
    if dtype is not None:
        dtype = np.dtype(dtype)
        _run_checks_of(partial(quantize, dtype=dtype, axis=axis, group_size=group_size), weight)
    if group_size is not None and (dtype is None or group_size % 4):
        raise ValueError(
            f"group_size={group_size} with dtype={dtype}: a group size must be a multiple of 4, "
            "and needs a type to quantize to, such as jnp.int4."
        )
    if not 0 < damping < float(_FLOAT32.max):
        raise ValueError(f"damping={damping} must be positive and finite. Try the default, 0.01.")
    return _sparsegpt(weight, statistics.gram, float(damping), axis, dtype, group_size)


def _checked(weight: ArrayLike, statistics: Statistics, axis: int) -> tuple[jax.Array, int]:
    if isinstance(weight, StructuredMatrix):
        raise TypeError(f"The weight is a {type(weight).__name__} already. Pass its `.todense()`.")
    if not isinstance(statistics, Statistics):
        raise TypeError(
            f"Expected Statistics, not {type(statistics).__name__}. Pass `Statistics.of(inputs)`."
        )
    weight = as_array(weight)
    if not jnp.issubdtype(weight.dtype, jnp.floating) or bits_of(weight.dtype) < 16:
        raise TypeError(
            f"The weight is {weight.dtype}, but pruning needs floats of 16 bits or more. Multiply "
            "it by its scale first."
        )
    statistics.check_fit(weight.shape, axis)
    _run_checks_of(partial(prune, axis=axis), weight)
    check_finite(weight, statistics)
    return weight, matrix_axis(axis, weight.shape)


def _run_checks_of(function: Callable[[jax.Array], Any], weight: jax.Array) -> None:
    jax.eval_shape(function, jax.ShapeDtypeStruct(weight.shape, weight.dtype))


@partial(jax.jit, static_argnums=2)
def _wanda(weight: jax.Array, gram: jax.Array, axis: int) -> SparseMatrix:
    gram = jnp.expand_dims(gram, range(weight.ndim - gram.ndim))
    # With the floor, channels that were never active are still ranked by magnitude.
    norms = jnp.sqrt(jnp.maximum(jnp.diagonal(gram, 0, -2, -1), _FLOAT32.smallest_normal))
    scores = jnp.abs(weight.astype(jnp.float32)) * jnp.expand_dims(norms, other_axis(axis))
    return prune(_nan_unless_finite(weight, weight, gram), axis, scores=scores)


def _nan_unless_finite(result: jax.Array, weight: jax.Array, gram: jax.Array) -> jax.Array:
    """A pattern that was chosen from NaN or infinity looks like any other, so it must be marked."""
    return jnp.where(is_finite(weight) & is_finite(gram), result, jnp.nan)


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _sparsegpt(
    weight: jax.Array,
    gram: jax.Array,
    damping: float,
    axis: int,
    dtype: np.dtype[Any] | None,
    group_size: int | None,
) -> SparseMatrix | Quantized:
    factor = jnp.vectorize(partial(_inverse_factor, damping=damping), signature="(k,k)->(k,k)")
    settle = jnp.vectorize(
        partial(_settle_matrix, dtype=dtype, group_size=group_size),
        signature="(k,n),(k,k)->(k,n),(k,n),(groups,n)",
    )
    rows = jnp.moveaxis(gathered(weight), axis, -2).astype(jnp.float32)
    gram = jnp.expand_dims(gathered(gram), range(weight.ndim - gram.ndim))
    values, kept, scale = settle(rows, factor(gram))
    values, scale = (_nan_unless_finite(each, rows, gram) for each in (values, scale))
    sparse = prune(values, scores=kept).astype(weight.dtype if dtype is None else dtype)
    block_shape = (*[1] * (weight.ndim - 2), group_size or sparse.shape[-2], 1)
    result = sparse if dtype is None else Quantized(sparse, scale, block_shape=block_shape)
    return result if axis == -2 else result.mT


def _inverse_factor(gram: jax.Array, damping: float) -> jax.Array:
    """The upper triangular U whose Uᵀ U is the inverse of the damped Gram matrix.

    Row i of U, over U[i, i], is the least-squares way for the channels after i to stand in for it.
    """
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    # With next to no damping, a channel that was never active never displaces one that was.
    shares = jnp.diag(jnp.where(jnp.diagonal(gram) > 0, 1.0, 2.0**-40))
    # The diagonal is divided before it is summed, which could overflow.
    gram = in_units_of(jnp.sum(jnp.diagonal(gram) / len(gram)), gram)

    def attempt(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # Factoring in reverse order gives U's inverse, which saves inverting the Gram matrix.
        _, ridge = state
        return jnp.flip(jnp.linalg.cholesky(jnp.flip(gram + ridge * shares))), 10 * ridge

    # With few tokens, rounding can leave the matrix indefinite, and then it needs more damping.
    root, _ = lax.while_loop(
        lambda state: jnp.isnan(state[0]).any() & jnp.isfinite(gram).all(),
        attempt,
        attempt((identity, jnp.maximum(jnp.float32(damping), _FLOAT32.eps))),
    )
    return solve_triangular(root, identity)


def _settle_matrix(
    weight: jax.Array, factor: jax.Array, dtype: np.dtype[Any] | None, group_size: int | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The values, the pattern and the scales of a [K, N] weight."""
    k = len(weight)
    size = group_size or min(k, _MAX_BLOCK)
    # Channels of zeros fill the last block. They lose nothing, so they change no other.
    padding = -k % size
    weight, factor = (
        pad_k(weight, padding),
        block_diag(factor, jnp.eye(padding, dtype=factor.dtype)),
    )

    def scale_of(rows: jax.Array) -> jax.Array:
        largest = jnp.abs(rows).max(0, keepdims=True)
        return (
            jnp.ones_like(largest) if dtype is None else scale_for(largest, dtype, _FLOAT32.dtype)
        )

    channel_scale = scale_of(weight)

    def step(weight: jax.Array, start: jax.Array) -> tuple[jax.Array, Any]:
        block, factor_rows = (lax.dynamic_slice_in_dim(x, start, size) for x in (weight, factor))
        scale = scale_of(block) if group_size else channel_scale
        block_factor = lax.dynamic_slice_in_dim(factor_rows, start, size, axis=1)
        settled = _settle_block(block / scale, block_factor, dtype)
        return weight - matmul_in_f32(factor_rows.T, settled.errors * scale), (settled, scale)

    settled, scales = lax.scan(step, weight, jnp.arange(0, len(weight), size))[1]
    values, kept, _ = (each.reshape(weight.shape)[:k] for each in settled)
    return values, kept, scales[:, 0] if group_size else channel_scale


def _settle_block(block: jax.Array, factor: jax.Array, dtype: np.dtype[Any] | None) -> _Settled:
    def step(block: jax.Array, start: jax.Array) -> tuple[jax.Array, _Settled]:
        group, factor_rows = (lax.dynamic_slice_in_dim(x, start, 4) for x in (block, factor))
        group_factor = lax.dynamic_slice_in_dim(factor_rows, start, 4, axis=1)
        pivots = jnp.diagonal(group_factor)[:, None]
        # The square of a score is what dropping that element alone adds to the squared error.
        kept = prune(jnp.ones(group.shape, bool), scores=jnp.abs(group) / pivots).todense()
        values, errors = [], []
        for row in range(4):
            rounded = group[row] if dtype is None else round_to(group[row], dtype)
            values.append(jnp.where(kept[row], rounded.astype(jnp.float32), 0))
            errors.append((group[row] - values[row]) / pivots[row])
            group -= jnp.outer(group_factor[row], errors[row])
        settled = _Settled(jnp.stack(values), kept, jnp.stack(errors))
        return block - matmul_in_f32(factor_rows.T, settled.errors), settled

    _, groups = lax.scan(step, block, jnp.arange(0, len(block), 4))
    return _Settled(*(each.reshape(block.shape) for each in groups))
