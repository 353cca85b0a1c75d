"""The whole equation of a call, and how much of it goes into the primitive."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from jax_mma.arrays.base import Operand
from jax_mma.arrays.convert import convert, saturates
from jax_mma.arrays.quantized import Quantized
from jax_mma.ops import autodiff, batching, fusion, lowering, reference, types  # noqa: F401 (rules)
from jax_mma.ops.local import beside, multiply_in_jax
from jax_mma.ops.primitive import bind, vary_alike
from jax_mma.ops.reference import Activation
from jax_mma.ops.spec import Inputs, Labels, Options, Spec
from jax_mma.ops.split import explicit_result_sharding
from jax_mma.ops.types import DType
from jax_mma.plan.expression import ValueType


@dataclass(frozen=True)
class Equation:
    """Static parts only. `term_names` are those of reference.epilogue, in the order of the terms."""

    plain: Spec  # the product alone, which returns the sums
    labels: Labels
    term_names: tuple[str, ...]
    activation: Activation | None
    sums: jax.ShapeDtypeStruct  # as the epilogue receives them
    result_dtype: DType | None  # None to keep the epilogue's own type

    def __call__(self, inputs: Inputs) -> jax.Array:
        if self.plain.options.backend == "xla":
            return self._unfused(inputs)
        spec, unfused_because = self.fusion
        if not spec.epilogue and not unfused_because and not saturates(spec.result_dtype):
            return bind(spec, inputs)

        fused = jax.custom_jvp(lambda inputs: bind(spec, inputs))
        # The derivative needs the sums themselves, and any custom rule of the activation.
        inside = replace(self, activation=None, result_dtype=None) if unfused_because else self
        fused.defjvp(inside._jvp, symbolic_zeros=True)
        if not unfused_because:
            return fused(inputs)
        if not spec.epilogue:
            return self._unfused(inputs)
        assert self.activation
        return self._converted(self.activation(fused(inputs)))

    @cached_property
    def fusion(self) -> tuple[Spec, str | None]:
        """The primitive's share, and the reason if the rest has to follow it in plain JAX."""
        if not self.term_names and not self.activation:
            dtype = self.plain.sum_dtype if self.result_dtype is None else self.result_dtype
            return replace(self.plain, result_dtype=dtype), None
        if self.sums.dtype not in (
            self.plain.sum_dtype,
            jnp.float32,
        ) or self.sums.dtype.name not in get_args(ValueType):
            return self.plain, f"it calculates in {self.sums.dtype}"
        try:
            return self._fused(self.activation, self.result_dtype), None
        except fusion.NotFusable as error:
            reason = str(error)
        return self._fused(None, None) if self.term_names else self.plain, reason

    def _fused(self, activation: Activation | None, dtype: DType | None) -> Spec:
        def epilogue(sums: jax.Array, *terms: jax.Array) -> jax.Array:
            return reference.epilogue(
                sums, dict(zip(self.term_names, terms, strict=True)), activation
            )

        expression = fusion.fuse(epilogue, self.sums, 1 + len(self.term_names))
        dtype = jnp.dtype(expression[-1].type) if dtype is None else dtype
        return replace(self.plain, labels=self.labels, epilogue=expression, result_dtype=dtype)

    def _unfused(self, inputs: Inputs) -> jax.Array:
        operands = Inputs(inputs.a, inputs.b)
        if self.plain.options.backend == "xla":
            avals = jax.tree.map(jax.typeof, operands)
            sharding = explicit_result_sharding(self.plain.labels, avals, self.plain.result_spec)
            sums = multiply_in_jax(self.plain, operands, sharding)
        else:
            sums = bind(self.plain, operands)
        terms = {
            name: beside(sums, self.labels.result, term.astype(self.sums.dtype), labels)
            for name, term, labels in zip(
                self.term_names, inputs.terms, self.labels.terms, strict=True
            )
        }
        return self._converted(
            reference.epilogue(sums.astype(self.sums.dtype), terms, self.activation)
        )

    def _converted(self, values: jax.Array) -> jax.Array:
        return values if self.result_dtype is None else convert(values, self.result_dtype)

    def _jvp(self, primals: tuple[Inputs], tangents: tuple[Inputs]) -> tuple[jax.Array, jax.Array]:
        leaves, structure = jax.tree.flatten(primals[0])
        moving = {
            index: tangent
            for index, tangent in enumerate(structure.flatten_up_to(tangents[0]))
            if not isinstance(tangent, SymbolicZero)
        }

        def of_moving(values: Mapping[int, jax.Array]) -> jax.Array:
            return self._unfused(
                structure.unflatten([values.get(*each) for each in enumerate(leaves)])
            )

        result, tangent = jax.jvp(
            of_moving, ({index: leaves[index] for index in moving},), (moving,)
        )
        if (
            not self.activation
            and set(self.term_names) <= {"bias", "c"}
            and not saturates(result.dtype)
        ):
            # The tangent does not need the sums then, so the result can still come from one kernel.
            result = self(primals[0])
        return result, tangent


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
    epilogue_dtype = types.epilogue_dtype(sum_dtype, [array for array, _ in terms.values()])
    arrays = tuple(
        array.astype(epilogue_dtype) if jax.typeof(array).weak_type else array
        for array, _ in terms.values()
    )
    leaves, structure = jax.tree.flatten(Inputs(a, b, arrays))
    inputs = structure.unflatten(vary_alike(leaves))

    # A scale can take the cotangent of the sums out of f16's range, but not out of bf16's.
    only_adds = set(terms) <= {"bias", "c", "beta"}
    narrow_cotangent = dtype == natural and (
        dtype == jnp.bfloat16 or (dtype == jnp.float16 and only_adds)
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
    # Unless the caller names a type, nothing that the epilogue adds is cut off: no fraction of an
    # integer product, and no imaginary part of a real one.
    may_outgrow = jnp.issubdtype(epilogue_dtype, jnp.complexfloating) or (
        not types.is_inexact(natural) and (activation or types.is_inexact(epilogue_dtype))
    )
    equation = Equation(
        plain,
        labels._replace(terms=tuple(each for _, each in terms.values())),
        tuple(terms),
        activation,
        jax.ShapeDtypeStruct(plain.result_shape(inputs), epilogue_dtype),
        None if preferred_dtype is None and may_outgrow else dtype,
    )
    return equation, inputs


def _split_off_scale(
    side: str, operand: Operand, labels: Labels
) -> tuple[Any, dict[str, tuple[jax.Array, str]]]:
    if not isinstance(operand, Quantized):
        return operand, {}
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
