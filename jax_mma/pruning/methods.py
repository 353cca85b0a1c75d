"""Wanda (Sun et al., 2023), SparseGPT and GPTQ (Frantar et al., 2023), for one weight."""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag, solve_triangular
from jax.typing import ArrayLike, DTypeLike

from jax_mma.arrays.base import StructuredMatrix, as_array, bits_of, other_axis
from jax_mma.arrays.blocked import pack, pad_k
from jax_mma.arrays.convert import convert
from jax_mma.arrays.quantized import Quantized, quantize, round_to
from jax_mma.arrays.sparse import SparseMatrix, prune
from jax_mma.arrays.view import Axes, Folding, folding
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


class _Format(NamedTuple):
    """What a weight is to become. Without a `dtype` its values are not rounded."""

    is_sparse: bool
    dtype: np.dtype[Any] | None
    group_size: int | None
    symmetric: bool


class _Grid(NamedTuple):
    """For each column of some rows, as `quantize` chooses them."""

    scale: jax.Array
    zero_point: jax.Array | None


class _Settled(NamedTuple):
    """Rows of a [K, N] weight that will not change any more.

    `values` are as they will be stored. `errors` are what each lost, in units of its scale and over
    its pivot, and the later rows are updated from them.
    """

    values: jax.Array
    kept: jax.Array
    errors: jax.Array


def wanda(weight: ArrayLike, statistics: Statistics, axis: Axes = -2) -> SparseMatrix:
    """Ranks each element by its magnitude times the norm of its input channel. None changes."""
    weight = _checked(weight, statistics, axis)
    _run_checks_of(partial(prune, axis=axis), weight)
    return _wanda(weight, statistics.gram, folding(weight.shape, axis))


def sparsegpt(
    weight: ArrayLike,
    statistics: Statistics,
    axis: Axes = -2,
    *,
    dtype: DTypeLike | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    damping: float = 0.01,
) -> SparseMatrix | Quantized:
    """Prunes the input channels in order, and lets the later ones make up for what was lost.

    Args:
      weight: A matrix, a stack of them, or a weight of any other rank.
      statistics: Of the weight's inputs: one set, or one for each matrix of the stack.
      axis: The contracted one, or a tuple of those: -2 for `w` in `x @ w`, or -1 for an [out, in]
        weight.
      dtype, group_size, symmetric: If given, quantizes as `jax_mma.quantize` does, but in the same
        pass, so that rounding errors are made up for too. `group_size` is a multiple of 4.
      damping: This share of the Gram matrix's mean diagonal is added to its diagonal. More trusts
        the statistics less, and moves the result towards pruning by magnitude.
    """
    weight = _checked(weight, statistics, axis)
    _run_checks_of(partial(prune, axis=axis), weight)
    if group_size is not None and (dtype is None or group_size % 4):
        raise ValueError(
            f"group_size={group_size} with dtype={dtype}: a group size must be a multiple of 4, "
            "and needs a type to quantize to, such as jnp.int4."
        )
    if dtype is None and not symmetric:
        raise ValueError("symmetric=False needs a type to quantize to, such as dtype=jnp.uint4.")
    wanted = _Format(True, None if dtype is None else np.dtype(dtype), group_size, symmetric)
    return _compensated(weight, statistics, axis, wanted, damping)


def gptq(
    weight: ArrayLike,
    statistics: Statistics,
    axis: Axes = -2,
    *,
    dtype: DTypeLike,
    group_size: int | None = None,
    symmetric: bool = True,
    damping: float = 0.01,
) -> Quantized:
    """Rounds the input channels in order, and lets the later ones make up for what was lost.

    It is `sparsegpt` without the pruning, and its result has the format of `jax_mma.quantize`.
    """
    weight = _checked(weight, statistics, axis)
    if dtype is None:
        raise ValueError("gptq needs a type to quantize to, such as dtype=jnp.int4.")
    wanted = _Format(False, np.dtype(dtype), group_size, symmetric)
    return _compensated(weight, statistics, axis, wanted, damping)


def _compensated(
    weight: jax.Array, statistics: Statistics, axis: Axes, wanted: _Format, damping: float
) -> Any:
    if wanted.dtype is not None:
        options: dict[str, Any] = {"group_size": wanted.group_size, "symmetric": wanted.symmetric}
        _run_checks_of(partial(quantize, dtype=wanted.dtype, axis=axis, **options), weight)
    if not 0 < damping < float(_FLOAT32.max):
        raise ValueError(f"damping={damping} must be positive and finite. Try the default, 0.01.")
    return _settle(weight, statistics.gram, float(damping), folding(weight.shape, axis), wanted)


def _checked(weight: ArrayLike, statistics: Statistics, axis: Axes) -> jax.Array:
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
    check_finite(weight, statistics)
    return weight


def _run_checks_of(function: Callable[[jax.Array], Any], weight: jax.Array) -> None:
    jax.eval_shape(function, jax.ShapeDtypeStruct(weight.shape, weight.dtype))


@partial(jax.jit, static_argnums=2)
def _wanda(weight: jax.Array, gram: jax.Array, folded: Folding) -> SparseMatrix:
    weight = folded.matrices(gathered(weight)) if folded.fold else weight
    gram = jnp.expand_dims(gram, range(weight.ndim - gram.ndim))
    # With the floor, channels that were never active are still ranked by magnitude.
    norms = jnp.sqrt(jnp.maximum(jnp.diagonal(gram, 0, -2, -1), _FLOAT32.smallest_normal))
    scores = jnp.abs(weight.astype(jnp.float32)) * jnp.expand_dims(norms, other_axis(folded.axis))
    marked = _nan_unless_finite(weight, weight, gram)
    return prune(marked, folded.axis, scores=scores).folded(folded.fold)


def _nan_unless_finite(result: jax.Array, weight: jax.Array, gram: jax.Array) -> jax.Array:
    """A pattern that was chosen from NaN or infinity looks like any other, so it must be marked."""
    return jnp.where(is_finite(weight) & is_finite(gram), result, jnp.nan)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _settle(
    weight: jax.Array, gram: jax.Array, damping: float, folded: Folding, wanted: _Format
) -> SparseMatrix | Quantized:
    rows = jnp.moveaxis(folded.matrices(gathered(weight)), folded.axis, -2).astype(jnp.float32)
    gram = gathered(gram)
    factor, settle = (
        partial(_inverse_factor, damping=damping),
        partial(_settle_matrix, wanted=wanted),
    )
    for _ in rows.shape[:-2]:
        settle = jax.vmap(settle, (0, 0 if gram.ndim > 2 else None))
    values, kept, grid = settle(rows, jnp.vectorize(factor, signature="(k,k)->(k,k)")(gram))
    gram = jnp.expand_dims(gram, range(rows.ndim - gram.ndim))
    values, scale = (_nan_unless_finite(each, rows, gram) for each in (values, grid.scale))

    dtype = weight.dtype if wanted.dtype is None else wanted.dtype
    result: Any
    if wanted.is_sparse:
        result = prune(values, scores=kept).astype(dtype)
    else:
        result = pack(values, dtype, -2) if bits_of(dtype) == 6 else convert(values, dtype)
    if wanted.dtype is not None:
        zero_point = None if grid.zero_point is None else convert(grid.zero_point, dtype)
        block_shape = (*[1] * (rows.ndim - 2), wanted.group_size or folded.k, 1)
        result = Quantized(result, scale, zero_point, block_shape=block_shape)
    return (result if folded.axis == -2 else result.mT).folded(folded.fold)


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
    weight: jax.Array, factor: jax.Array, wanted: _Format
) -> tuple[jax.Array, jax.Array, _Grid]:
    """The values, the pattern and the scales of a [K, N] weight."""
    k = len(weight)
    size = min(k, wanted.group_size or _MAX_BLOCK)
    # Channels of zeros fill the last block. They lose nothing, so they change no other.
    padding = -k % size
    weight, factor = (
        pad_k(weight, padding),
        block_diag(factor, jnp.eye(padding, dtype=factor.dtype)),
    )
    channel_grid = _grid_of(weight, wanted)

    def step(weight: jax.Array, start: jax.Array) -> tuple[jax.Array, Any]:
        block, factor_rows = (lax.dynamic_slice_in_dim(x, start, size) for x in (weight, factor))
        grid = _grid_of(block, wanted) if wanted.group_size else channel_grid
        block_factor = lax.dynamic_slice_in_dim(factor_rows, start, size, axis=1)
        settled = _settle_block(block / grid.scale, block_factor, grid.zero_point, wanted)
        return weight - matmul_in_f32(factor_rows.T, settled.errors * grid.scale), (settled, grid)

    settled, grids = lax.scan(step, weight, jnp.arange(0, len(weight), size))[1]
    values, kept, _ = (each.reshape(weight.shape)[:k] for each in settled)
    grid = jax.tree.map(lambda each: each[:, 0], grids) if wanted.group_size else channel_grid
    return values, kept, grid


def _grid_of(rows: jax.Array, wanted: _Format) -> _Grid:
    if wanted.dtype is None:
        return _Grid(jnp.ones_like(rows[:1]), None)
    rounded = quantize(rows, wanted.dtype, symmetric=wanted.symmetric)
    zero_point = None if wanted.symmetric else rounded.zero_point.astype(jnp.float32)
    return _Grid(rounded.scale, zero_point)


def _settle_block(
    block: jax.Array, factor: jax.Array, zero_point: jax.Array | None, wanted: _Format
) -> _Settled:
    size = gcd(len(block), 4)

    def nearest(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What is stored for the row, and what that stands for."""
        if wanted.dtype is None:
            return row, row
        if zero_point is None:
            stored = round_to(row, wanted.dtype).astype(jnp.float32)
            return stored, stored
        stored = convert(jnp.round(row) + zero_point[0], wanted.dtype).astype(jnp.float32)
        return stored, stored - zero_point[0]

    def step(block: jax.Array, start: jax.Array) -> tuple[jax.Array, _Settled]:
        group, factor_rows = (lax.dynamic_slice_in_dim(x, start, size) for x in (block, factor))
        group_factor = lax.dynamic_slice_in_dim(factor_rows, start, size, axis=1)
        pivots = jnp.diagonal(group_factor)[:, None]
        kept = jnp.ones(group.shape, bool)
        if wanted.is_sparse:
            # The square of a score is what dropping that element alone adds to the squared error.
            kept = prune(kept, scores=jnp.abs(group) / pivots).todense()
        values, errors = [], []
        for row in range(size):
            stored, meant = (jnp.where(kept[row], each, 0) for each in nearest(group[row]))
            values.append(stored)
            errors.append((group[row] - meant) / pivots[row])
            group -= jnp.outer(group_factor[row], errors[row])
        settled = _Settled(jnp.stack(values), kept, jnp.stack(errors))
        return block - matmul_in_f32(factor_rows.T, settled.errors), settled

    _, groups = lax.scan(step, block, jnp.arange(0, len(block), size))
    return _Settled(*(each.reshape(block.shape) for each in groups))
