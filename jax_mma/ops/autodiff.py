"""Derivatives. Without an epilogue the primitive is linear in each float leaf, and with one it is
differentiated as that product followed by the caller's own functions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_mma.arrays.base import StructuredMatrix
from jax_mma.arrays.convert import convert, saturates
from jax_mma.ops.dtypes import is_narrow
from jax_mma.ops.finish import activate, apply_terms
from jax_mma.ops.primitive import bind, matmul_p
from jax_mma.ops.spec import Inputs, Labels, Spec


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, spec: Spec, needs_devices: Any
) -> tuple[jax.Array, Any]:
    moving = {
        index: tangent
        for index, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }
    if moving and (spec.epilogue or saturates(spec.result_dtype)):
        return _jvp_through_epilogue(spec, primals, moving)
    result = bind(spec, spec.inputs(primals))
    spec = replace(spec, result_spec=_spec_of(jax.typeof(result)))
    products = [
        bind(spec, spec.inputs([*primals[:i], tangent, *primals[i + 1 :]]))
        for i, tangent in moving.items()
    ]
    if not products:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, reduce(jnp.add, products)


def _unfused(spec: Spec, leaves: Sequence[Any], replaced: dict[int, Any]) -> jax.Array:
    """The product followed by the caller's own functions, as a function of some of the leaves."""
    inputs = spec.inputs([replaced.get(*each) for each in enumerate(leaves)])
    sums = bind(spec.sums_only, Inputs(inputs.a, inputs.b))
    if spec.definition:
        sums = apply_terms(spec.definition, spec.labels, sums, inputs.terms)
        sums = activate(spec.definition.activation, sums)
    return convert(sums, spec.result_dtype)


def _jvp_through_epilogue(
    spec: Spec, primals: Sequence[Any], moving: dict[int, Any]
) -> tuple[jax.Array, Any]:
    moved = {index: primals[index] for index in moving}
    result, tangent = jax.jvp(partial(_unfused, spec, primals), (moved,), (moving,))
    names, activation, _ = spec.definition or ((), None, None)
    only_adds = not activation and set(names) <= {"bias", "c"}
    if only_adds and not saturates(spec.result_dtype):
        # The tangent does not need the sums then, so the result can still come from one kernel.
        result = bind(spec, spec.inputs(primals))
    return result, tangent


def _transpose(cotangent: Any, *leaves: Any, spec: Spec, needs_devices: Any) -> list[Any]:
    cotangents: list[Any] = [None] * len(leaves)
    if type(cotangent) is ad.Zero:
        return cotangents
    unknown = {i: leaf.aval for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)}
    if spec.definition:
        # Not from grad, but from linear_transpose, a linear solver or the user's own JVP rule.
        function = partial(_unfused, spec, leaves)
        if "beta" in spec.definition.term_names:
            # The test for NaN in c has no transpose, but a linear function is its own derivative.
            transposed = jax.vjp(function, jax.tree.map(ad.zeros_like_aval, unknown))[1]
        else:
            transposed = jax.linear_transpose(function, unknown)
        [by_leaf] = transposed(cotangent)
        return [by_leaf.get(index) for index in range(len(leaves))]
    [(linear, aval)] = unknown.items()

    def inputs_with(leaf: Any) -> Inputs:
        return spec.inputs([*leaves[:linear], leaf, *leaves[linear + 1 :]])

    inputs = inputs_with(aval)
    side = 0 if linear < len(jax.tree.leaves(inputs.a)) else 1
    operand: Any = inputs[side]
    other: Any = inputs[1 - side]

    # The gradient of a structured operand is that of its dense form, carried back through todense.
    def dense_form(leaf: Any) -> jax.Array:
        return inputs_with(leaf)[side].todense()  # type: ignore[union-attr]

    structured = isinstance(operand, StructuredMatrix)
    dense = jax.make_jaxpr(dense_form)(aval).out_avals[0] if structured else aval
    # The primitive would saturate a narrow gradient, where JAX expects a plain conversion.
    dtype = spec.sum_dtype if is_narrow(dense.dtype) else dense.dtype
    backward = Spec(
        structure=None,
        labels=Labels(spec.labels.result, spec.labels[1 - side], spec.labels[side]),  # type: ignore[arg-type]
        sum_dtype=spec.sum_dtype,
        result_dtype=dtype,
        options=spec.options._replace(instruction=None, tiling=None, backward=True),
        result_spec=_spec_of(dense),
    )
    if spec.cotangent_dtype is not None:
        cotangent = cotangent.astype(spec.cotangent_dtype)
    gradient = bind(backward, Inputs(cotangent, other)).astype(dense.dtype)
    if structured:
        [gradient] = jax.linear_transpose(dense_form, aval)(gradient)
    cotangents[linear] = gradient
    return cotangents


def _spec_of(aval: Any) -> Any:
    return aval.sharding.spec if aval.sharding.mesh.explicit_axes else None


ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
