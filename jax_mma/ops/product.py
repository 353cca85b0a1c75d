"""The whole equation of a call, and how much of it goes into the primitive."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from types import ModuleType
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.sharding import PartitionSpec

from jax_mma.arrays.base import Operand
from jax_mma.arrays.convert import convert
from jax_mma.arrays.quantized import Quantized
from jax_mma.ops import autodiff, batching, lowering, reference  # noqa: F401 (rules)
from jax_mma.ops import dtypes as types
from jax_mma.ops import epilogue as fusion
from jax_mma.ops.call import multiply_in_jax
from jax_mma.ops.dtypes import DType
from jax_mma.ops.finish import activate, apply_terms
from jax_mma.ops.primitive import bind, result_aval, vary_alike
from jax_mma.ops.spec import Activation, Definition, Inputs, Labels, Options, Spec
from jax_mma.plan.expression import ValueType


@dataclass(frozen=True)
class Equation:
    plain: Spec  # the product alone, which returns the sums
    labels: Labels
    definition: Definition
    sums: Any  # the JAX type of what the activation gets
    preferred_dtype: DType | None
    natural_dtype: DType

    def __call__(self, inputs: Inputs) -> jax.Array:
        if self.plain.options.backend != "xla":
            spec, unfused_because = self.fusion
            if not unfused_because:
                return bind(spec, inputs)
        return self.converted(activate(self.definition.activation, self.before_activation(inputs)))

    def before_activation(self, inputs: Inputs) -> jax.Array:
        """The unrounded sums with their terms."""
        operands = Inputs(inputs.a, inputs.b)
        if self.plain.options.backend == "xla":
            sharding = self.sums.sharding if self.sums.sharding.mesh.explicit_axes else None
            sums = multiply_in_jax(self.plain, operands, sharding)
        elif (spec := self._without_activation()).epilogue:
            return bind(spec, inputs)
        else:
            sums = bind(spec, operands)
        return apply_terms(self.definition, self.labels, sums, inputs.terms)

    def converted(self, values: jax.Array) -> jax.Array:
        return convert(values, self._result_dtype(values.dtype))

    @cached_property
    def fusion(self) -> tuple[Spec, str | None]:
        """The primitive's share, and the reason if the rest has to follow it in plain JAX."""
        term_names, activation, dtype = self.definition
        if not term_names and not activation:
            return replace(self.plain, result_dtype=self._result_dtype(dtype)), None
        if not self._kernels_have_the_type:
            return self.plain, f"it calculates in {dtype}"
        try:
            spec = self._fused(activation)
        except fusion.NotFusable as error:
            return self._without_activation(), str(error)
        return replace(spec, result_dtype=self._result_dtype(spec.result_dtype)), None

    @property
    def _kernels_have_the_type(self) -> bool:
        dtype = self.definition.dtype
        return dtype in (self.plain.sum_dtype, jnp.float32) and dtype.name in get_args(ValueType)

    def _without_activation(self) -> Spec:
        fits = self.definition.term_names and self._kernels_have_the_type
        return self._fused(None) if fits else self.plain

    def _fused(self, activation: Activation | None) -> Spec:
        term_names, _, dtype = self.definition
        traced = replay = None
        if activation:
            # Derivatives replay this trace. They may be taken much later, when a variable that the
            # function reads, such as a loop's, has changed. The new lambda misses JAX's cache.
            traced = jax.make_jaxpr(lambda values: activate(activation, values))(self.sums)
            replay = partial(_replay, traced)
        expression = fusion.fuse(_traced_terms(term_names, dtype), traced)
        return replace(
            self.plain,
            labels=self.labels,
            epilogue=expression,
            definition=Definition(term_names, replay, dtype),
            result_dtype=jnp.dtype(expression[-1].type),
        )

    def _result_dtype(self, calculated: DType) -> DType:
        """Unless the caller names a type, nothing that the epilogue adds is cut off: no fraction of
        an integer product, and no imaginary part of a real one."""
        if self.preferred_dtype is not None:
            return self.preferred_dtype
        is_complex = "c" in (calculated.kind, self.definition.dtype.kind)
        outgrows_integers = not types.is_inexact(self.natural_dtype) and (
            self.definition.activation or types.is_inexact(calculated)
        )
        return calculated if is_complex or outgrows_integers else self.natural_dtype


def _replay(traced: Any, values: jax.Array) -> jax.Array:
    return jaxpr_as_fun(traced)(values)[0]


@cache
def _traced_terms(names: tuple[str, ...], dtype: DType) -> Any:
    def with_terms(sums: jax.Array, *terms: jax.Array) -> jax.Array:
        return reference.with_terms(sums, dict(zip(names, terms, strict=True)), dtype)

    return jax.make_jaxpr(with_terms)(*[jax.ShapeDtypeStruct((), dtype)] * (1 + len(names)))


def equation_for(
    a: Operand,
    b: Operand,
    labels: Labels,
    terms: Mapping[str, tuple[jax.Array, str]],
    activation: Activation | None,
    preferred_dtype: DType | None,
    result_spec: PartitionSpec | None,
    options: Options,
) -> tuple[Equation, Inputs]:
    """`terms` holds each array with its labels. Scales that are constant along K join them."""
    natural = types.natural_dtype(a, b)
    (a, a_terms), (b, b_terms) = _split_off_scale("a", a, labels), _split_off_scale("b", b, labels)
    terms = {**a_terms, **b_terms, **terms}

    dtype = natural if preferred_dtype is None else preferred_dtype
    grouped = isinstance(a, Quantized) or isinstance(b, Quantized)
    sum_dtype = types.sum_dtype(a.dtype, b.dtype, dtype, options.precision, grouped=grouped)
    arrays = [array for array, _ in terms.values()]
    epilogue_dtype = types.epilogue_dtype(sum_dtype, arrays, dtype, activated=bool(activation))
    if epilogue_dtype.kind != "u":  # which would take a Python number's sign
        arrays = [convert(x, epilogue_dtype) if jax.typeof(x).weak_type else x for x in arrays]
    leaves, structure = jax.tree.flatten(Inputs(a, b, tuple(arrays)))
    inputs = jax.tree.unflatten(structure, vary_alike(leaves))

    # A scale can take the cotangent of the sums out of f16's range, but not out of bf16's. Any
    # activation may hold a scale, except the usual ones.
    unscaled = set(terms) <= {"bias", "c", "beta"} and (
        activation is None or belongs_to(jax.nn, activation)
    )
    narrow_cotangent = dtype == natural and (
        dtype == jnp.bfloat16 or (dtype == jnp.float16 and unscaled)
    )
    plain = Spec(
        structure=None,
        labels=labels,
        sum_dtype=sum_dtype,
        result_dtype=sum_dtype,
        options=options,
        result_spec=result_spec,
        cotangent_dtype=dtype if narrow_cotangent else None,
    )
    equation = Equation(
        plain,
        labels._replace(terms=tuple(each for _, each in terms.values())),
        Definition(tuple(terms), activation, epilogue_dtype),
        result_aval(plain, jax.tree.map(jax.typeof, inputs._replace(terms=()))).update(
            dtype=epilogue_dtype
        ),
        preferred_dtype,
        natural,
    )
    return equation, inputs


def belongs_to(module: ModuleType, function: Activation) -> bool:
    return getattr(module, getattr(function, "__name__", ""), None) is function


def _split_off_scale(
    side: str, operand: Operand, labels: Labels
) -> tuple[Any, dict[str, tuple[jax.Array, str]]]:
    if not isinstance(operand, Quantized):
        return operand, {}
    if not operand.is_plain:
        return operand.todense(), {}
    own: str = getattr(labels, side)
    kept = tuple(axis for axis, label in enumerate(own) if label in labels.result)
    contracted = [axis for axis in range(len(own)) if axis not in kept]
    scale = operand.repeated_scale(kept)
    if all(scale.shape[axis] <= 1 for axis in contracted):
        scale = scale if scale.size else jnp.ones((1,) * scale.ndim)
        return operand.values, {f"{side}_scale": without_unit_axes(scale, own, labels.result)}
    if len(contracted) > 1 or scale.shape[contracted[0]] == operand.shape[contracted[0]]:
        return operand.todense(), {}
    shape = [operand.shape[axis] if axis in kept else size for axis, size in enumerate(scale.shape)]
    return Quantized(operand.values, jnp.broadcast_to(scale, shape)), {}


def without_unit_axes(array: jax.Array, labels: str, order: str) -> tuple[jax.Array, str]:
    """A term that broadcasts along its axes of one, with the other axes in the result's order."""
    unit = [axis for axis, size in enumerate(array.shape) if isinstance(size, int) and size == 1]
    rest = "".join(label for axis, label in enumerate(labels) if axis not in unit)
    ordered = "".join(label for label in order if label in rest)
    return jnp.squeeze(array, unit).transpose([rest.index(label) for label in ordered]), ordered
