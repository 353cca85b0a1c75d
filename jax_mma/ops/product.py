"""Turns a call into a Spec, and runs in plain JAX what the primitive cannot take of it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_mma import settings
from jax_mma.arrays.base import Operand, todense
from jax_mma.arrays.blocked import BlockedMatrix
from jax_mma.arrays.convert import convert
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.view import NeedsExpanding
from jax_mma.ops import arguments, dtypes, scales
from jax_mma.ops.arguments import Options, belongs_to
from jax_mma.ops.dtypes import DType
from jax_mma.ops.epilogue import Epilogue, NotFusable, activate
from jax_mma.ops.flatten import contracted_in_order
from jax_mma.ops.groups import Groups
from jax_mma.ops.primitive import bind, result_aval, vary_alike
from jax_mma.ops.reference import contract
from jax_mma.ops.spec import Inputs, Labels, ResultDType, Spec, extra_pass, values_of
from jax_mma.runtime.device import current_stand_in
from jax_mma.runtime.table import Tuning, table_at


def multiply(
    a: Operand,
    b: Operand,
    labels: Labels,
    terms: Mapping[str, Any],
    options: Options,
    *,
    may_expand: bool = True,
    groups: Groups | None = None,
) -> jax.Array:
    spec, inputs, result_dtype = describe(
        a, b, labels, terms, options, may_expand=may_expand, groups=groups
    )
    try:
        return bind_fused(spec, inputs, result_dtype)
    except NotFusable as reason:
        with finished_after_kernel(reason):
            values = activate(options.activation, before_activation(spec, inputs))
            return spec.rounded(inputs, values, result_dtype)


def bind_fused(spec: Spec, inputs: Inputs, result_dtype: ResultDType) -> jax.Array:
    """It may raise NotFusable."""
    fused = _fused(spec, inputs)
    return bind(replace(fused, result_dtype=result_dtype(fused.result_dtype)), inputs)


def finished_after_kernel(reason: NotFusable) -> AbstractContextManager[None]:
    return extra_pass(f"the epilogue is finished after the kernel, because {reason}")


def before_activation(spec: Spec, inputs: Inputs) -> jax.Array:
    """The unrounded sums with their terms."""
    assert spec.epilogue
    spec = replace(spec, epilogue=replace(spec.epilogue, activation=None))
    try:
        return bind(_fused(spec, inputs), inputs)
    except NotFusable:
        [operands] = inputs.each_product
    # Groups take a loop in plain JAX, and only the primitive has a derivative for that.
    if spec.backend == "xla" and not inputs.groups:
        sharding = _sums_aval(spec, inputs).sharding
        sums = contract(spec, operands, sharding if sharding.mesh.explicit_axes else None)
    else:
        sums = bind(spec.sums_only, operands)
    return spec.with_terms(inputs, [sums])[0]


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
    return result_aval(spec.sums_only, jax.tree.map(jax.typeof, inputs.each_product[0]))


def describe(
    a: Operand,
    b: Operand,
    labels: Labels,
    terms: Mapping[str, Any],
    options: Options,
    *,
    may_expand: bool = True,
    groups: Groups | None = None,
) -> tuple[Spec, Inputs, ResultDType]:
    """The whole call, with an epilogue that is not traced yet, and so with no final type."""
    arguments.check_sparse_operands(a, b, labels)
    sizes = labels.sizes(Inputs(a, b))
    shape = tuple(sizes[label] for label in labels.result)
    result_spec = arguments.explicit_spec(options.out_sharding, (a, b), len(shape))
    preferred = dtypes.preferred_dtype(options.preferred_element_type)
    natural = dtypes.natural_dtype(a, b)
    dtype = natural if preferred is None else preferred

    a, b, labels = _as_kernels_read_them(
        a, b, labels, groups, may_expand=may_expand and not options.needs_kernel
    )
    # The bias of a ragged product has groups where the result has tokens.
    of_terms = (
        labels.result.replace(labels.ragged[1], labels.ragged[0]) if groups else labels.result
    )
    labelled = {
        name: arguments.labelled_term(name, terms[name], of_terms, tuple(map(sizes.get, of_terms)))  # type: ignore[arg-type]
        for name in sorted(terms)
    }
    arrays = [array for array, _ in labelled.values()]
    activation = options.activation
    sum_dtype, epilogue_dtype = _working_dtypes(Inputs(a, b, tuple(arrays)), labels, dtype, options)
    if epilogue_dtype.kind != "u":  # An unsigned type would take away a Python number's sign.
        arrays = [convert(x, epilogue_dtype) if jax.typeof(x).weak_type else x for x in arrays]
    leaves, structure = jax.tree.flatten(Inputs(a, b, tuple(arrays), groups=groups))

    # A scale can take the cotangent of the sums out of f16's range, but not out of bf16's. Any
    # activation may hold a scale, except the usual ones.
    has_scale = "alpha" in terms or isinstance(a, Quantized) or isinstance(b, Quantized)
    unscaled = not has_scale and (activation is None or belongs_to(jax.nn, activation))
    holds_cotangent = dtype == jnp.bfloat16 or (dtype == jnp.float16 and unscaled)
    spec = Spec(
        labels=labels._replace(terms=tuple(own for _, own in labelled.values())),
        sum_dtype=sum_dtype,
        result_dtype=dtype,
        precision=dtypes.precision_of(options.precision),
        epilogue=Epilogue(epilogue_dtype, tuple(labelled), activation),
        result_spec=result_spec,
        cotangent_dtype=dtype if holds_cotangent and dtype == natural else None,
        backend=options.backend,
        instruction=options.instruction,
        stand_in=current_stand_in(),
        cpu_vectors=settings.cpu_vectors.value,
        pin=settings.pin.value,
        tuning=_current_tuning(),
    )
    result_dtype = partial(
        dtypes.result_dtype, natural, preferred, epilogue_dtype, activated=bool(activation)
    )
    return spec, jax.tree.unflatten(structure, vary_alike(leaves)), result_dtype


def _current_tuning() -> Tuning | None:
    if settings.tuning.value is None and settings.TUNING_FILE:
        return table_at(settings.TUNING_FILE)
    return settings.tuning.value


def sums_may_wrap(sum_dtype: DType, labels: Labels, inputs: Inputs) -> bool:
    """Whether narrow integers have so many products that their int32 sums could overflow."""
    a, b = inputs.a.dtype, inputs.b.dtype
    narrow = sum_dtype == jnp.int32 and dtypes.is_narrow(a) and dtypes.is_narrow(b)
    return narrow and dtypes.may_overflow(a, b, labels.contracted_size(inputs))


def _working_dtypes(
    inputs: Inputs, labels: Labels, result: DType, options: Options
) -> tuple[DType, DType]:
    """The types of the sums and of the epilogue."""
    a, b, terms = inputs.a, inputs.b, inputs.terms
    k, precision = labels.contracted_size(inputs), dtypes.precision_of(options.precision)

    def for_result(dtype: DType) -> tuple[DType, DType]:
        sums = dtypes.sum_dtype(a, b, k, dtype, precision)
        return sums, dtypes.epilogue_dtype(sums, terms, dtype, activated=bool(options.activation))

    sums, epilogue = for_result(result)
    if not sums_may_wrap(sums, labels, inputs):
        return sums, epilogue
    # A term or the activation may turn the sums into floats, which must not start from a wrap.
    shape = tuple(map(labels.sizes(inputs).get, labels.result))
    values = jax.ShapeDtypeStruct(shape, epilogue)
    returned = jax.eval_shape(partial(activate, options.activation), values).dtype
    floats = [each for each in (epilogue, returned) if dtypes.is_inexact(each)]
    return for_result(jnp.dtype(jnp.float32)) if floats else (sums, epilogue)


def _as_kernels_read_them(
    a: Operand, b: Operand, labels: Labels, groups: Groups | None, *, may_expand: bool
) -> tuple[Operand, Operand, Labels]:
    """Applies a permutation to the other operand, and expands what no kernel could read."""
    operands = {
        name: each.at_full_rank() if isinstance(each, Quantized) else each
        for name, each in (("a", a), ("b", b))
    }
    for name, other in ("ba", "ab"):
        operand, own = operands[name], getattr(labels, name)
        along_k = contracted_in_order(labels, Inputs(operands["a"], operands["b"]))
        reason = _why_blocks_need_expanding(values_of(operand), own, along_k)
        if isinstance(operand, Quantized) and not reason:
            reason = scales.why_expanded(
                operand, own, operands[other], getattr(labels, other), along_k
            )
        if reason and not may_expand:
            raise NeedsExpanding(
                f"No kernel can read operand {name} of shape {operand.shape} as it is stored, "
                f"because {reason}. Compress it as a matrix along the contracted axis, or pass its "
                "`.todense()`."
            )
        if reason:
            with extra_pass(f"{name} is expanded, because {reason}"):
                operands[name] = todense(operand)
        elif isinstance(operand, Quantized) and operand.permutation is not None:
            with extra_pass(f"{other} is put into the order in which {name} is stored"):
                operands[other], wider = scales.permuted_like(
                    operand, own, operands[other], getattr(labels, other), groups
                )
            operands[name] = operand.replace(permutation=None)
            labels = labels._replace(**{other: wider})  # type: ignore[arg-type]
    return operands["a"], operands["b"], labels


def _why_blocks_need_expanding(values: Operand, own: str, along_k: str) -> str | None:
    if not isinstance(values, BlockedMatrix):
        return None
    if not along_k.endswith(own[values.axis]):
        return "it is packed along an axis that is not the contracted one"
    if len(along_k) > 1 and values.padding:
        return "its last block is short, along one of several contracted axes"
    return None
