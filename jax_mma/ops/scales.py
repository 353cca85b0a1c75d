"""Where each part of a quantized operand is applied: before, within or after the sums."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_mma.arrays.base import Operand
from jax_mma.arrays.blocked import BlockedMatrix
from jax_mma.arrays.quantized import Quantized
from jax_mma.ops import dtypes
from jax_mma.ops.dtypes import DType
from jax_mma.ops.epilogue import after_scales
from jax_mma.ops.spec import Inputs, Spec, align, extra_pass, values_of, without_unit_axes

# An array, with a label for each of its axes.
Labelled = tuple[jax.Array, str]


def at_full_rank(operand: Quantized) -> Quantized:
    """Gives every leaf an axis for each label. A scalar that was stacked has only batch axes."""

    def expanded(leaf: jax.Array) -> jax.Array:
        return jnp.expand_dims(leaf, tuple(range(leaf.ndim, operand.ndim)))

    leaves = {name: getattr(operand, name) for name in ("scale", "zero_point", "global_scale")}
    return operand.replace(**jax.tree.map(expanded, leaves))


def why_expanded(
    operand: Quantized, own: str, other: Operand, other_labels: str, contracted: str
) -> str | None:
    """The reason if no kernel could apply this operand's scales or permutation.

    Groups have to run along the last of the `contracted` labels.
    """
    if _varying(operand.scale, own, contracted) or operand.zero_point is not None:
        axis = own.index(contracted[-1]) if contracted else None
        if axis is None or operand.block_shape[axis] == 1:
            return "it has a scale for each element along the contracted axis"
        if len(contracted) > 1 and operand.shape[axis] % operand.block_shape[axis]:
            return "its last group is short, along one of several contracted axes"
    if operand.global_scale is not None and _varying(operand.global_scale, own, contracted):
        return "its global scale varies along the contracted axis"
    if operand.permuted_axis is None:
        return None
    if own[operand.permuted_axis] != contracted:
        return "it is permuted along an axis that is not the contracted one"
    has_groups = isinstance(other, Quantized) and _varying(other.scale, other_labels, contracted)
    is_permuted = isinstance(other, Quantized) and other.permutation is not None
    if has_groups or is_permuted or isinstance(values_of(other), BlockedMatrix):
        return "its permutation cannot be applied to the other operand, which has blocks or groups"
    return None


def permuted_like(operand: Quantized, own: str, other: Any, labels: str) -> tuple[Operand, str]:
    """The other operand with its K in the order in which `operand` is stored, and its labels.

    It gains the batch axes along which the permutation varies.
    """
    assert operand.permuted_axis is not None
    k = own[operand.permuted_axis]
    varying = _varying(operand.permutation, own, own)
    wider = "".join(label for label in varying if label not in labels) + labels
    positions = align(*without_unit_axes(operand.permutation, own, wider), wider)
    other = jax.tree.map(lambda leaf: align(leaf, labels, wider), other)

    def take(values: jax.Array, positions: jax.Array) -> jax.Array:
        return jnp.take_along_axis(values, positions, wider.index(k), mode="promise_in_bounds")

    values = values_of(other)
    sharding = jax.typeof(values).sharding
    if sharding.mesh.explicit_axes:
        # A gather has no sharding rule, so the compiler finds the way.
        taken = jax.sharding.auto_axes(
            take, axes=sharding.mesh.explicit_axes, out_sharding=PartitionSpec(*sharding.spec)
        )(values, positions)
    else:
        taken = take(values, positions)
    return (other.replace(values=taken) if isinstance(other, Quantized) else taken), wider


def split_outer_scales(operand: Operand, own: str, result: str) -> tuple[Operand, list[Labelled]]:
    """Takes out the scales that are constant along K, and so can wait for the sums.

    They come back with labels of the result.
    """
    if not isinstance(operand, Quantized):
        return operand, []
    contracted = "".join(label for label in own if label not in result)
    kept = tuple(axis for axis, label in enumerate(own) if label in result)
    outer: list[jax.Array] = []
    inner: Operand = operand
    if operand.global_scale is not None:
        if _varying(operand.global_scale, own, contracted):
            return operand, []
        outer, inner = [operand.global_scale], operand.replace(global_scale=None)
    if operand.zero_point is None and not _varying(operand.scale, own, contracted):
        outer, inner = [operand.repeated_scale(kept), *outer], operand.values
    # An operand with nothing along K has no scale either.
    outer = [scale if scale.size else jnp.ones((1,) * scale.ndim) for scale in outer]
    return inner, [without_unit_axes(scale, own, result) for scale in outer]


def outer_scales_as_terms(spec: Spec, inputs: Inputs) -> tuple[Spec, Inputs]:
    """The same product, with an epilogue that begins by applying those scales."""
    labels = spec.labels
    with extra_pass("scales are repeated for each row"):
        a, a_scales = split_outer_scales(inputs.a, labels.a, labels.result)
        b, b_scales = split_outer_scales(inputs.b, labels.b, labels.result)
    if not (scales := a_scales + b_scales):
        return spec, inputs
    arrays, scale_labels = zip(*scales, strict=True)
    spec = replace(
        spec,
        labels=labels._replace(terms=scale_labels + labels.terms),
        epilogue=after_scales(len(scales), spec.epilogue, spec.sum_dtype),
        sum_dtype=unscaled_sum_dtype(spec, Inputs(a, b)),
        scale_terms="a" * len(a_scales) + "b" * len(b_scales),
    )
    return spec, Inputs(a, b, arrays + inputs.terms)


def unscaled_sum_dtype(spec: Spec, unscaled: Inputs) -> DType:
    """Without their outer scales, two integer operands can have exact sums."""
    if spec.sum_dtype != jnp.float32:
        return spec.sum_dtype
    k = spec.labels.contracted_size(unscaled)
    return dtypes.sum_dtype(unscaled.a, unscaled.b, k, spec.sum_dtype, spec.precision)


def _varying(array: jax.Array, own: str, labels: str) -> str:
    """Those of `labels` along which an array with the axes `own` has several elements."""
    sizes = zip(own, array.shape, strict=True)
    return "".join(label for label, size in sizes if label in labels and size not in (0, 1))
