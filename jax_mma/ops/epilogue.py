"""Turns a traced elementwise function into an Expression, and an Expression back into JAX."""

from collections.abc import Sequence
from typing import Any, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jax_mma.compiler.epilogue import can_render
from jax_mma.plan.expression import Expression, Step, ValueType

# Each step is repeated for every accumulator register, so a long function compiles slowly.
_MOST_STEPS = 64
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
_IDENTITIES = {"copy", "stop_gradient", "pvary"}

# An earlier step's number, or a scalar that is known now.
_Value = int | np.ndarray[Any, Any]


class NotFusable(Exception):
    """The message names what stands in the way."""


def fuse(terms: Any, activation: Any | None) -> Expression:
    """Joins two closed jaxprs: one of the sums and the terms, as scalars, and one of its result.

    The activation is traced at the result's true shape, which tells softmax from an identity.
    """
    shape = activation.in_avals[0].shape if activation else ()
    builder = _Builder(shape)
    inputs = [
        builder.add(Step("input", _value_type(aval.dtype), number=position))
        for position, aval in enumerate(terms.in_avals)
    ]
    outputs = builder.inline(terms, inputs)
    if activation:
        outputs = builder.inline(activation, outputs)
        if activation.out_avals[0].shape != shape or activation.out_avals[0].dtype == bool:
            raise NotFusable("it changes the shape or returns booleans")
    last = builder.step_of(outputs[0])
    if len({step.type == "float64" for step in builder.steps if step.type != "bool"}) > 1:
        raise NotFusable("it mixes float64 with narrower types")
    if len(builder.steps) > _MOST_STEPS:
        raise NotFusable(f"it has more than {_MOST_STEPS} operations")
    return tuple(builder.steps[: last + 1])


def evaluate(expression: Expression, inputs: Sequence[jax.Array]) -> jax.Array:
    """The first input has the result's shape, and the others broadcast against it."""
    values: list[jax.Array] = []
    for step in expression:
        arguments = [values[index] for index in step.arguments]
        match step.operation:
            case "input":
                value = inputs[step.number].astype(step.type)
                value = jnp.broadcast_arrays(value, inputs[0])[0]
            case "constant":
                constant = np.array(step.number, _bits_dtype(step.type)).view(step.type)
                value = jnp.full_like(inputs[0], constant, step.type)
            case "integer_pow":
                value = lax.integer_pow(arguments[0], step.number)
            case "convert_element_type":
                value = arguments[0].astype(step.type)
            case "round":
                value = jnp.round(arguments[0])
            case "and" | "or" | "not":
                value = getattr(lax, f"bitwise_{step.operation}")(*arguments)
            case _:
                value = getattr(lax, step.operation)(*arguments)
        values.append(value)
    return values[-1]


def _value_type(dtype: Any) -> ValueType:
    if dtype.name not in get_args(ValueType):
        raise NotFusable(f"it calculates in {dtype}")
    return cast(ValueType, dtype.name)


def _bits_dtype(value_type: ValueType) -> str:
    return f"u{np.dtype(value_type).itemsize}"


class _Builder:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.steps: list[Step] = []

    def add(self, step: Step) -> int:
        if step not in self.steps:
            self.steps.append(step)
        return self.steps.index(step)

    def step_of(self, value: _Value) -> int:
        if isinstance(value, int):
            return value
        value_type = _value_type(value.dtype)
        bits = value.view(_bits_dtype(value_type))
        return self.add(Step("constant", value_type, number=int(bits)))

    def inline(self, closed: Any, arguments: Sequence[_Value]) -> list[_Value]:
        if closed.consts:
            raise NotFusable("it captures arrays")
        known = dict(zip(closed.jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> _Value:
            if not isinstance(atom, Literal):
                return known[atom]
            aval: Any = atom.aval
            if aval.shape:
                raise NotFusable("it captures arrays")
            return np.asarray(atom.val, aval.dtype)

        for equation in closed.jaxpr.eqns:
            results = self._apply(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in closed.jaxpr.outvars]

    def _apply(self, equation: Any, arguments: list[_Value]) -> list[_Value]:
        name, parameters = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.inline(parameters[_CALLS[name]], arguments)
        if name in _IDENTITIES:
            return arguments
        if len(equation.outvars) != 1 or not arguments:
            raise NotFusable(f"it uses {name}")
        aval, first = equation.outvars[0].aval, equation.invars[0].aval
        # Its dimensions ascend, so between equal shapes it moves nothing.
        if name == "broadcast_in_dim" and first.shape in ((), aval.shape):
            return arguments[:1]
        if name == "convert_element_type" and aval.dtype == first.dtype:
            return arguments
        if name == "convert_element_type" and not isinstance(arguments[0], int):
            return [arguments[0].astype(aval.dtype)]

        steps = tuple(self.step_of(argument) for argument in arguments)
        step = Step(name, _value_type(aval.dtype), steps, parameters.get("y", 0))
        rounds_away = (
            name == "round" and parameters["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN
        )
        if (
            aval.shape not in ((), self.shape)
            or rounds_away
            or not can_render(step, tuple(self.steps))
        ):
            raise NotFusable(f"it uses {name}")
        return [self.add(step)]
