"""What pruning needs to know about a layer's inputs, in a size that does not grow with the data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from tqdm.auto import tqdm

from jax_mma.arrays.base import (
    Operand,
    StructuredMatrix,
    as_array,
    exportable,
    is_concrete,
    reshape_axes,
    todense,
)
from jax_mma.arrays.view import Axes, Folding, folding

Batch = TypeVar("Batch")

_MIN_NORMAL = float(jnp.finfo(jnp.float32).smallest_normal)
# An estimate of the output error folds a weight's output channels into this many.
_SKETCH_CHANNELS = 128

# SparseGPT inverts the Gram matrix, which would magnify the rounding errors of tf32.
matmul_in_f32 = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Statistics:
    """Sums over the tokens that a layer has seen. `a + b` covers the tokens of both.

    For a stack of layers, `jax.vmap(Statistics.of)` or the outputs of a scan give a stack of these.
    """

    # This is the sum of each token's outer product with itself, as float32 [..., K, K].
    gram: jax.Array
    tokens: jax.Array

    @staticmethod
    def of(inputs: ArrayLike) -> "Statistics":
        """From the `x` of `x @ w`, as [..., K]. Rows of zeros add nothing, so zero any padding."""
        return _statistics_of(as_array(inputs))

    def __add__(self, other: "Statistics") -> "Statistics":
        if self.gram.shape != other.gram.shape:
            raise ValueError(
                f"Cannot add statistics of shapes {self.gram.shape} and {other.gram.shape}. Both "
                "must come from the same layer's inputs, with the channels on the last axis."
            )
        return Statistics(self.gram + other.gram, self.tokens + other.tokens)

    def check_fit(self, shape: tuple[int, ...], axis: Axes) -> None:
        """Refuses a weight that these inputs cannot be multiplied with."""
        stack, channels = self.gram.shape[:-2], self.gram.shape[-1]
        if len(shape) < 2 or folding(shape, axis).k != channels:
            raise ValueError(
                f"The statistics have {channels} channels, which is not axis {axis} of a matrix of "
                f"shape {shape}. Pass this layer's inputs, with axis=-2 for `w` in `x @ w` or "
                "axis=-1 for an [out, in] weight. For a tuple of axes, merge those of the inputs."
            )
        if stack not in ((), folding(shape, axis).view.stored_shape[:-2]):
            raise ValueError(
                f"The statistics are stacked as {stack}, but the weight has shape {shape}. Give "
                "one set for each matrix, or one for all."
            )


@jax.jit
def is_finite(matrices: jax.Array) -> jax.Array:
    """For each matrix of a stack, as [..., 1, 1]."""
    return jnp.isfinite(matrices).all((-2, -1), keepdims=True)


def check_finite(weight: Operand, statistics: Statistics) -> None:
    """Traced arrays cannot be checked, so the callers also turn their results into NaN."""
    if _is_known_not_finite(statistics.gram):
        raise ValueError(
            "The inputs held NaN, infinity or numbers whose squares overflow float32. Check that "
            "the dense model runs."
        )
    if _is_known_not_finite(weight):
        raise ValueError("The weight holds NaN or infinity. Check that the dense model runs.")


def _is_known_not_finite(matrices: Operand) -> bool:
    finite = is_finite(todense(matrices))
    return is_concrete(finite) and not jax.device_get(finite).all()


def in_units_of(unit: jax.Array, array: jax.Array) -> jax.Array:
    """`array / unit`, roughly. XLA may multiply by the reciprocal, so that too must be normal."""
    return array / jnp.clip(unit, _MIN_NORMAL, 1 / _MIN_NORMAL)


def gathered(array: jax.Array) -> jax.Array:
    """Whole on each device. Explicit mesh axes allow no sum or loop over a sharded axis."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.reshard(array, sharding.update(spec=jax.P()))


@jax.jit
def _statistics_of(inputs: jax.Array) -> Statistics:
    if inputs.ndim == 0:
        raise ValueError("A layer's inputs have the shape [..., channels], but this is a scalar.")
    if jnp.iscomplexobj(inputs):
        raise TypeError(f"The inputs are {inputs.dtype}, but pruning needs real numbers.")
    rows = gathered(inputs).reshape(prod(inputs.shape[:-1]), inputs.shape[-1]).astype(jnp.float32)
    return Statistics(matmul_in_f32(rows.T, rows), jnp.int32(len(rows)))


def calibrate(
    layer_inputs: Callable[[Batch], Mapping[str, ArrayLike | Statistics]],
    batches: Iterable[Batch],
    *,
    progress: bool = True,
) -> dict[str, Statistics]:
    """Sums each layer's statistics over `batches`, holding one batch's inputs at a time.

    `layer_inputs(batch)` runs the model. It returns, by the path of each weight to prune, what that
    weight was multiplied with, or the `Statistics` of that.
    """
    totals: dict[str, Statistics] = {}
    for batch in tqdm(batches, "Calibrating", unit="batch", disable=not progress, leave=False):
        for path, inputs in layer_inputs(batch).items():
            new = inputs if isinstance(inputs, Statistics) else Statistics.of(inputs)
            totals[path] = totals[path] + new if path in totals else new
        # Otherwise dispatch runs ahead of the device, and the inputs of many batches pile up.
        jax.block_until_ready(totals)
    if not totals:
        raise ValueError(
            "Calibration saw no inputs: `batches` is empty or used up, or `layer_inputs` returns "
            "an empty dict."
        )
    return totals


def output_error(
    weight: Operand, pruned: Operand, statistics: Statistics, axis: Axes = -2
) -> jax.Array:
    """`|x @ weight - x @ pruned| / |x @ weight|` in the Frobenius norm, over the tokens seen."""
    weight, pruned = comparable(weight, pruned, statistics, axis)
    for each in (weight, pruned):
        check_finite(each, statistics)
    return _output_error(weight, pruned, statistics.gram, folding(weight.shape, axis))


def comparable(
    weight: Operand, pruned: Operand, statistics: Statistics, axis: Axes
) -> tuple[Operand, Operand]:
    """The two as arrays or matrices. Raises unless their shapes and the statistics fit."""
    weight, pruned = (
        each if isinstance(each, StructuredMatrix) else as_array(each) for each in (weight, pruned)
    )
    statistics.check_fit(weight.shape, axis)
    if pruned.shape != weight.shape:
        raise ValueError(
            f"The weight has shape {weight.shape}, but the pruned one {pruned.shape}. Pass both "
            "with their axes in the same order."
        )
    return weight, pruned


@partial(jax.jit, static_argnums=3)
def _output_error(weight: Operand, pruned: Operand, gram: jax.Array, folded: Folding) -> jax.Array:
    squares = (_squared_output(each, gram).sum() for each in _change(weight, pruned, folded))
    return _root_of_ratio(*squares)


@partial(jax.jit, static_argnums=3)
def estimated_error(
    weight: Operand, pruned: Operand, gram: jax.Array, folded: Folding
) -> jax.Array:
    """About the largest `output_error` in a stack, at a cost that is not K² for each column."""
    sketches = map(_sketch, _change(weight, pruned, folded))
    return _root_of_ratio(*(_squared_output(each, gram) for each in sketches)).max(initial=0)


def _change(weight: Operand, pruned: Operand, folded: Folding) -> tuple[jax.Array, jax.Array]:
    """What the weight lost, and the weight, as [..., K, N] in units that keep squares in range."""
    before, after = (
        jnp.moveaxis(folded.matrices(gathered(todense(each))), folded.axis, -2).astype(jnp.float32)
        for each in (weight, pruned)
    )
    largest = jnp.abs(before).max(initial=0)
    return in_units_of(largest, before - after), in_units_of(largest, before)


def _sketch(matrices: jax.Array) -> jax.Array:
    """Sums of columns with random signs, whose expected squared output is that of the columns."""
    n = matrices.shape[-1]
    if n <= _SKETCH_CHANNELS:
        return matrices
    signs = np.random.default_rng(0).choice([-1, 1], n).astype(np.float32)
    signed = matrices * jnp.expand_dims(signs, range(matrices.ndim - 1))
    runs = -(-n // _SKETCH_CHANNELS)
    padded = jnp.pad(signed, [*[(0, 0)] * (signed.ndim - 1), (0, runs * _SKETCH_CHANNELS - n)])
    return reshape_axes(padded, -1, 0, runs, _SKETCH_CHANNELS).sum(-2)


def _squared_output(matrices: jax.Array, gram: jax.Array) -> jax.Array:
    """For each matrix, in units that depend on `gram` alone. It is NaN if that is not finite."""
    gram = gathered(gram)
    gram = in_units_of(gram.max(initial=0), jnp.expand_dims(gram, range(matrices.ndim - gram.ndim)))
    squares = jnp.sum(matrices * matmul_in_f32(gram, matrices), (-2, -1))
    return jnp.where(jnp.isfinite(squares), jnp.maximum(squares, 0), jnp.nan)


def _root_of_ratio(lost: jax.Array, whole: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.where(lost == 0, 0, lost / whole))
