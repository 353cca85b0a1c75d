"""Where each part of a quantized operand is applied: before, within or after the sums."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_mma.arrays.base import Operand, todense
from jax_mma.arrays.blocked import BlockedMatrix
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.isa.target import Target
from jax_mma.ops import dtypes
from jax_mma.ops.dtypes import DType
from jax_mma.ops.epilogue import after_scales
from jax_mma.ops.groups import Groups
from jax_mma.ops.spec import Inputs, Spec, align, beside, extra_pass, values_of, without_unit_axes

# An array, with a label for each of its axes.
Labelled = tuple[jax.Array, str]

_F32_EXPONENT = 0x7F800000
# This leaves room for any sum, and two such powers keep the smallest code a normal bf16.
_MIN_POWER = 2.0**-50


def why_expanded(
    operand: Quantized, own: str, other: Operand, other_labels: str, contracted: str
) -> str | None:
    """The reason if no kernel could apply this operand's scales or permutation.

    Groups have to run along the last of the `contracted` labels.
    """
    if _varying(operand.scale, own, contracted) or operand.has_zero_point:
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


def permuted_like(
    operand: Quantized, own: str, other: Any, labels: str, groups: Groups | None
) -> tuple[Operand, str]:
    """The other operand with its K in the order in which `operand` is stored, and its labels.

    It gains the batch axes along which the permutation varies. With groups, each token takes the
    order of its own group instead.
    """
    assert operand.permuted_axis is not None
    k = own[operand.permuted_axis]
    permutation = operand.permutation
    if groups and permutation.ndim > 2 and permutation.shape[0] > 1:
        permutation = groups.for_each_token(permutation, 0, other.shape[0])
        own = labels[0] + own[1:]
    varying = _varying(permutation, own, own)
    wider = "".join(label for label in varying if label not in labels) + labels
    positions = align(*without_unit_axes(permutation, own, wider), wider)
    other = jax.tree.map(lambda leaf: align(leaf, labels, wider), other)

    def take(values: jax.Array, positions: jax.Array) -> jax.Array:
        return jnp.take_along_axis(values, positions, wider.index(k), mode="promise_in_bounds")

    values = todense(values_of(other))
    sharding = jax.typeof(values).sharding
    if sharding.mesh.explicit_axes:
        # A gather has no sharding rule, so the compiler finds the way.
        taken = jax.sharding.auto_axes(
            take, axes=sharding.mesh.explicit_axes, out_sharding=PartitionSpec(*sharding.spec)
        )(values, positions)
    else:
        taken = take(values, positions)
    return (other.replace(values=taken) if isinstance(other, Quantized) else taken), wider


def split_outer_scales(
    operand: Operand, own: str, result: str, *, only_global: bool = False
) -> tuple[Operand, list[Labelled]]:
    """Takes out the scales that are constant along K, and so can wait for the sums.

    They come back with labels of the result. With `only_global`, the operand keeps its own scale.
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
    is_constant = not operand.has_zero_point and not _varying(operand.scale, own, contracted)
    if is_constant and not only_global:
        outer, inner = [operand.repeated_scale(kept), *outer], operand.codes
    # An operand with nothing along K has no scale either.
    outer = [scale if scale.size else jnp.ones((1,) * scale.ndim) for scale in outer]
    return inner, [without_unit_axes(scale, own, result) for scale in outer]


def with_powers_folded(
    codes: jax.Array, own: str, scales: list[Labelled]
) -> tuple[jax.Array, list[Labelled]]:
    """The codes, in a type with f32's range, and the scales that are left for their sums.

    Codes can be far larger than the numbers for which they stand, and would make the sums of huge
    values overflow. So they take over a small scale's power of two, which changes no other bit.
    """
    remaining = []
    for scale, labels in scales:
        scale = scale.astype(jnp.float32)
        exponent = lax.bitcast_convert_type(lax.stop_gradient(scale), jnp.int32) & _F32_EXPONENT
        power = jnp.clip(lax.bitcast_convert_type(exponent, jnp.float32), _MIN_POWER, 1)
        codes *= beside(codes, own, power, labels).astype(codes.dtype)
        remaining.append((scale / power, labels))
    return codes, remaining


def _as_partner(
    name: str, operand: Operand, own: str, scales: list[Labelled], other: Operand
) -> tuple[Operand, list[Labelled]]:
    """A kernel adjusts the codes of only one operand, and XLA widens those of its partner."""
    other_comes_first = isinstance(other, SparseMatrix | Quantized)
    are_codes = bool(scales) and dtypes.is_narrow(operand.dtype)
    if not (are_codes and other_comes_first and dtypes.has_wide_range(other.dtype)):
        return operand, scales
    if isinstance(operand, SparseMatrix | Quantized):
        return operand, scales
    with extra_pass(f"{name} is copied: converted to bfloat16"):
        return with_powers_folded(todense(operand).astype(jnp.bfloat16), own, scales)


def _has_wide_group_scales(operand: Operand, own: str, kept: str) -> bool:
    """Whether narrow codes have scales that act within the sums, and that may be huge."""
    inner, _ = split_outer_scales(operand, own, kept)
    if not isinstance(inner, Quantized) or not dtypes.is_narrow(inner.dtype):
        return False
    return dtypes.has_wide_range(inner.scale.dtype) or inner.scale.dtype == jnp.float8_e8m0fnu


def outer_scales_as_terms(spec: Spec, inputs: Inputs, target: Target) -> tuple[Spec, Inputs]:
    """The same product, with an epilogue that begins by applying those scales."""
    labels = spec.labels

    # One operand's group scales could make a sum overflow that the other's scale would bring back,
    # and then that scale cannot wait. The CPU kernel instead repeats such a sum with more headroom.
    both_narrow = dtypes.is_narrow(inputs.a.dtype) and dtypes.is_narrow(inputs.b.dtype)
    a_is_urgent = both_narrow and _has_wide_group_scales(inputs.b, labels.b, labels.kept)
    b_is_urgent = both_narrow and _has_wide_group_scales(inputs.a, labels.a, labels.kept)
    a_is_urgent = a_is_urgent and target.vendor != "cpu"
    with extra_pass("scales are repeated for each row"):
        a, a_scales = split_outer_scales(inputs.a, labels.a, labels.kept, only_global=a_is_urgent)
    operands, scales = {}, {}
    for name in ("b",) if inputs.up is None else ("b", "up"):
        with extra_pass("scales are repeated for each row"):
            operands[name], scales[name] = split_outer_scales(
                getattr(inputs, name), labels.b, labels.kept, only_global=b_is_urgent
            )
    a, a_scales = _as_partner("a", a, labels.a, a_scales, operands["b"])
    for name, weight in operands.items():
        operands[name], scales[name] = _as_partner(name, weight, labels.b, scales[name], a)
    owned = [(name, *each) for name, own in {"a": a_scales, **scales}.items() for each in own]
    if not owned:
        return spec, inputs
    owners, arrays, scale_labels = zip(*owned, strict=True)
    inputs = inputs._replace(a=a, terms=arrays + inputs.terms, **operands)  # type: ignore[arg-type]
    spec = replace(
        spec,
        labels=labels._replace(terms=scale_labels + labels.terms),
        epilogue=after_scales(owners, spec.epilogue, spec.sum_dtype),
        sum_dtype=unscaled_sum_dtype(spec, inputs),
        scale_terms=owners,
    )
    return spec, inputs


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
