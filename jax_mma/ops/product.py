"""Turns a call into a Spec, and runs in plain JAX what the primitive cannot take of it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_mma import settings
from jax_mma.arrays.base import Operand
from jax_mma.arrays.convert import convert
from jax_mma.arrays.quantized import Quantized
from jax_mma.ops import arguments, dtypes
from jax_mma.ops.arguments import Options, belongs_to, without_unit_axes
from jax_mma.ops.dtypes import DType
from jax_mma.ops.epilogue import Epilogue, NotFusable, activate
from jax_mma.ops.primitive import bind, result_aval, vary_alike
from jax_mma.ops.reference import contract
from jax_mma.ops.spec import Inputs, Labels, Spec, extra_pass
from jax_mma.runtime.device import current_stand_in

# From the type that the activation returns to the result's.
ResultDType = Callable[[DType], DType]


def multiply(
    a: Operand, b: Operand, labels: Labels, terms: Mapping[str, Any], options: Options
) -> jax.Array:
    spec, inputs, result_dtype = describe(a, b, labels, terms, options)
    try:
        fused = _fused(spec, inputs)
    except NotFusable as reason:
        with extra_pass(f"the epilogue is finished after the kernel, because {reason}"):
            values = activate(options.activation, before_activation(spec, inputs))
            return convert(values, result_dtype(values.dtype))
    return bind(replace(fused, result_dtype=result_dtype(fused.result_dtype)), inputs)


def before_activation(spec: Spec, inputs: Inputs) -> jax.Array:
    """The unrounded sums with their terms."""
    assert spec.epilogue
    spec = replace(spec, epilogue=replace(spec.epilogue, activation=None))
    try:
        return bind(_fused(spec, inputs), inputs)
    except NotFusable:
        operands = Inputs(inputs.a, inputs.b)
    if spec.backend == "xla":
        sharding = _sums_aval(spec, inputs).sharding
        sums = contract(spec, operands, sharding if sharding.mesh.explicit_axes else None)
    else:
        sums = bind(spec.sums_only, operands)
    assert spec.epilogue
    return spec.epilogue.with_terms(sums, spec.terms_beside(sums, inputs.terms))


def _fused(spec: Spec, inputs: Inputs) -> Spec:
    """With a traced epilogue, whose last step's type it returns. It may raise NotFusable."""
    assert spec.epilogue
    if spec.backend == "xla":
        raise NotFusable("there is none")
    if not spec.epilogue.term_names and not spec.epilogue.activation:
        return replace(spec, epilogue=None, result_dtype=spec.epilogue.dtype)
    epilogue = spec.epilogue.traced(_sums_aval(spec, inputs))
    return replace(spec, epilogue=epilogue, result_dtype=jnp.dtype(epilogue.steps[-1].type))


def _sums_aval(spec: Spec, inputs: Inputs) -> Any:
    return result_aval(spec.sums_only, jax.tree.map(jax.typeof, Inputs(inputs.a, inputs.b)))


def describe(
    a: Operand, b: Operand, labels: Labels, terms: Mapping[str, Any], options: Options
) -> tuple[Spec, Inputs, ResultDType]:
    """The whole call, with an epilogue that is not traced yet, and so with no final type."""
    arguments.check_sparse_operands(a, b, labels)
    sizes = labels.sizes(Inputs(a, b))
    shape = tuple(sizes[label] for label in labels.result)
    result_spec = arguments.explicit_spec(options.out_sharding, (a, b), len(shape))
    preferred = dtypes.preferred_dtype(options.preferred_element_type)
    natural = dtypes.natural_dtype(a, b)
    dtype = natural if preferred is None else preferred

    # Each term is an array with its labels. Scales that are constant along K join them.
    a, a_terms = _split_off_scale("a", a, labels.a, labels.result)
    b, b_terms = _split_off_scale("b", b, labels.b, labels.result)
    labelled = a_terms | b_terms
    for name in sorted(terms):
        labelled[name] = arguments.labelled_term(name, terms[name], labels.result, shape)

    precision = dtypes.precision_of(options.precision)
    grouped = isinstance(a, Quantized) or isinstance(b, Quantized)
    sum_dtype = dtypes.sum_dtype(a.dtype, b.dtype, dtype, precision, grouped=grouped)
    arrays = [array for array, _ in labelled.values()]
    activation = options.activation
    epilogue_dtype = dtypes.epilogue_dtype(sum_dtype, arrays, dtype, activated=bool(activation))
    if epilogue_dtype.kind != "u":  # An unsigned type would take away a Python number's sign.
        arrays = [convert(x, epilogue_dtype) if jax.typeof(x).weak_type else x for x in arrays]
    leaves, structure = jax.tree.flatten(Inputs(a, b, tuple(arrays)))

    # A scale can take the cotangent of the sums out of f16's range, but not out of bf16's. Any
    # activation may hold a scale, except the usual ones.
    unscaled = set(labelled) <= {"bias", "c", "beta"} and (
        activation is None or belongs_to(jax.nn, activation)
    )
    holds_cotangent = dtype == jnp.bfloat16 or (dtype == jnp.float16 and unscaled)
    spec = Spec(
        labels=labels._replace(terms=tuple(own for _, own in labelled.values())),
        sum_dtype=sum_dtype,
        result_dtype=dtype,
        precision=precision,
        epilogue=Epilogue(epilogue_dtype, tuple(labelled), activation),
        result_spec=result_spec,
        cotangent_dtype=dtype if holds_cotangent and dtype == natural else None,
        backend=options.backend,
        instruction=options.instruction,
        stand_in=current_stand_in(),
        cpu_vectors=settings.cpu_vectors.value,
        pin=settings.pin.value,
    )
    result_dtype = partial(
        dtypes.result_dtype, natural, preferred, epilogue_dtype, activated=bool(activation)
    )
    return spec, jax.tree.unflatten(structure, vary_alike(leaves)), result_dtype


def _split_off_scale(
    name: str, operand: Operand, own: str, result: str
) -> tuple[Any, dict[str, tuple[jax.Array, str]]]:
    if not isinstance(operand, Quantized):
        return operand, {}
    kept = tuple(axis for axis, label in enumerate(own) if label in result)
    contracted = [axis for axis in range(len(own)) if axis not in kept]
    with extra_pass(f"the scales of {name} are repeated for each row"):
        scale = operand.repeated_scale(kept)
        if operand.is_plain and all(scale.shape[axis] <= 1 for axis in contracted):
            scale = scale if scale.size else jnp.ones((1,) * scale.ndim)
            return operand.values, {f"{name}_scale": without_unit_axes(scale, own, result)}
        shape = [operand.shape[i] if i in kept else size for i, size in enumerate(scale.shape)]
        if operand.is_plain and len(contracted) == 1 and tuple(shape) != operand.shape:
            return operand.replace(scale=jnp.broadcast_to(scale, shape)), {}
    with extra_pass(f"{name} is dequantized"):
        return operand.todense(), {}
