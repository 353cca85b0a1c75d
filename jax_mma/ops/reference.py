"""The sums in plain JAX. This is their definition, and the "xla" backend."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_mma.arrays.base import Operand, bits_of
from jax_mma.arrays.quantized import Quantized, widened
from jax_mma.isa.target import Target
from jax_mma.ops.dtypes import DType, has_wide_range, is_inexact, is_narrow
from jax_mma.ops.epilogue import evaluate
from jax_mma.ops.group_loop import contract_in_groups
from jax_mma.ops.scales import Labelled, split_outer_scales, unscaled_sum_dtype, with_powers_folded
from jax_mma.ops.spec import Inputs, Labels, Spec, align, beside, extra_pass
from jax_mma.plan.problem import Precision, ValueType, scaling_steps

_SHORT_SUMS = (Precision.DEFAULT, Precision.FAST_FP8)


def contract(
    spec: Spec,
    inputs: Inputs,
    sharding: NamedSharding | None = None,
    *,
    target: Target | None = None,
) -> jax.Array:
    """Where the `target` is known, XLA gets the types that are fastest and still right there."""
    labels = spec.labels
    if inputs.groups:
        with extra_pass("the groups are sliced out and multiplied one after another"):
            return contract_in_groups(spec, inputs, partial(contract, target=target))
    a, a_scales = split_outer_scales(inputs.a, labels.a, labels.result)
    b, b_scales = split_outer_scales(inputs.b, labels.b, labels.result)
    unscaled = unscaled_sum_dtype(spec, Inputs(a, b)) if a_scales or b_scales else spec.sum_dtype
    common = _common_dtype(_dense_dtype(a), _dense_dtype(b), unscaled)
    if spec.precision is Precision.BF16 and _are_f32_and_bf16(a, b):
        # The lowering relies on this rounding where it has absorbed a cast.
        common = jnp.dtype(jnp.bfloat16)
    if target and target.flushes_f16 and common == jnp.float16 and not spec.precision.allows_f16:
        common = jnp.dtype(jnp.float32)
    # Scaled values are f32, and only an operand that is f32 itself entitles XLA to round them.
    scaled = isinstance(a, Quantized) or isinstance(b, Quantized)
    has_f32 = any(each.dtype == jnp.float32 for each in (a, b))
    is_fast = spec.precision.allows_tf32 and (has_f32 or not scaled)
    is_fp8 = a.dtype == b.dtype == jnp.float8_e4m3fn and unscaled == jnp.float32 and not scaled
    if is_fp8 and target and target.is_nvidia_from(89) and spec.precision in _SHORT_SUMS:
        # To XLA, the highest precision means fp8 sums that are promoted to f32.
        common, is_fast = a.dtype, spec.precision is Precision.FAST_FP8

    with extra_pass(f"a is expanded to {common}"):
        lhs, a_scales = _expanded(a, labels.a, a_scales, common, has_wide_range(_dense_dtype(b)))
    with extra_pass(f"b is expanded to {common}"):
        rhs, b_scales = _expanded(b, labels.b, b_scales, common, has_wide_range(_dense_dtype(a)))
    precision = lax.Precision.DEFAULT if is_fast else lax.Precision.HIGHEST
    sums = _dot(lhs, rhs, labels, sharding, precision=precision, preferred_element_type=unscaled)
    sums = sums.astype(spec.sum_dtype)
    scales = [beside(sums, labels.result, scale, own) for scale, own in a_scales + b_scales]
    if not scales:
        return sums
    return evaluate(scaling_steps(len(scales), cast(ValueType, sums.dtype.name)), [sums, *scales])


def _expanded(
    operand: Operand, own: str, scales: list[Labelled], dtype: DType, faces_wide_range: bool
) -> tuple[jax.Array, list[Labelled]]:
    """The operand as an array of `dtype`, and the scales that are left for its sums."""
    dense = widened(operand, dtype)
    if not faces_wide_range or dtype == jnp.float64:
        return dense, scales
    return with_powers_folded(dense, own, scales)


def contract_on_cpu(spec: Spec, inputs: Inputs) -> jax.Array:
    """For two arrays. XLA's fast bf16 code needs two rows; for one, it converts the weight."""
    labels, sizes = spec.labels, spec.labels.sizes(inputs)
    vectors = [
        side
        for side, own, other in (("a", labels.a, labels.b), ("b", labels.b, labels.a))
        if all(sizes[label] == 1 for label in own if label not in other)
    ]
    if inputs.a.dtype != jnp.bfloat16 or len(vectors) != 1:
        return contract(spec, inputs)
    [side], pair = vectors, labels.unused()
    doubled: dict[str, Any] = {side: jnp.stack([getattr(inputs, side)] * 2)}
    relabelled: dict[str, Any] = {
        side: pair + getattr(labels, side),
        "result": pair + labels.result,
    }
    spec = replace(spec, labels=labels._replace(**relabelled))
    return contract(spec, inputs._replace(**doubled))[0]


def _dot(
    lhs: jax.Array, rhs: jax.Array, labels: Labels, sharding: NamedSharding | None, **options: Any
) -> jax.Array:
    """As `jnp.einsum`, which libraries such as Qwix replace while they run."""
    left, right, result = labels.a, labels.b, labels.result
    batch = "".join(label for label in result if label in left and label in right)
    left_free = "".join(label for label in left if label not in right)
    right_free = "".join(label for label in right if label not in left)
    order = batch + left_free + right_free
    if order != result == batch + right_free + left_free:
        return _dot(rhs, lhs, Labels(right, left, result), sharding, **options)

    numbers: Any = tuple(
        (tuple(map(left.index, shared)), tuple(map(right.index, shared)))
        for shared in (labels.contracted, batch)
    )
    if sharding is not None:
        entries = dict(zip(result, sharding.spec, strict=False))
        sharding = sharding.update(spec=PartitionSpec(*map(entries.get, order)))
    sums = lax.dot(lhs, rhs, dimension_numbers=numbers, out_sharding=sharding, **options)
    return align(sums, order, result)


def _are_f32_and_bf16(a: Operand, b: Operand) -> bool:
    is_scaled = isinstance(a, Quantized) or isinstance(b, Quantized)
    return not is_scaled and {a.dtype.name, b.dtype.name} == {"float32", "bfloat16"}


def _dense_dtype(operand: Operand) -> DType:
    if not isinstance(operand, Quantized):
        return operand.dtype
    # bf16 holds any narrow code times a power of two.
    only_exponents = operand.scale.dtype == jnp.float8_e8m0fnu and operand.global_scale is None
    return jnp.dtype(jnp.bfloat16 if only_exponents and is_narrow(operand.dtype) else jnp.float32)


def _common_dtype(a: DType, b: DType, sum_dtype: DType) -> DType:
    """The narrowest type that holds both exactly, and that XLA sums in `sum_dtype`."""
    if sum_dtype == jnp.int32 and all(each in (jnp.int8, jnp.int4) for each in (a, b)):
        return jnp.dtype(jnp.int8)
    # f16 lacks the range of e8m0, so that type counts as wide.
    wide = {each for each in (a, b) if not is_narrow(each) or each == jnp.float8_e8m0fnu}
    if sum_dtype != jnp.float32 or len(wide) > 1:
        return sum_dtype
    only = wide.pop() if wide else jnp.dtype(jnp.bfloat16)
    return only if bits_of(only) == 16 and is_inexact(only) else sum_dtype
