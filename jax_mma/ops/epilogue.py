"""What follows the sums: terms and an activation, as functions and as steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import prod
from typing import Any, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxpr_as_fun

from jax_mma.compat import called_jaxpr
from jax_mma.compiler.epilogue import can_render
from jax_mma.ops.dtypes import DType, is_inexact
from jax_mma.plan.problem import UP_SUM, Step, Steps, ValueType, append_scaling, identity

# It takes the sums, or those of a gate's two weights.
Activation = Callable[..., jax.Array]

# Each step is repeated for every accumulator register, so a long function compiles slowly.
_MAX_STEPS = 64
IDENTITIES = {"copy", "stop_gradient", "pvary"}

# An earlier step's number, or a scalar that is known now.
_Value = int | np.ndarray[Any, Any]


class NotFusable(Exception):
    """The message names what stands in the way."""


@dataclass(frozen=True)
class Epilogue:
    """`activation(alpha * sums + beta * c + bias)`, calculated in `dtype`.

    That of a gate is `activation(alpha * sums + bias, alpha * up_sums + up_bias)`.

    It has two forms. Derivatives need the caller's function, to follow any custom rule that it has.
    Kernels and shards need `steps`, which hold for any shape, and which `traced` fills in.
    """

    dtype: DType
    term_names: tuple[str, ...]  # of the terms that take part, in the order of Inputs.terms
    # Equal steps compile to the same code, so the function takes no part in comparisons.
    activation: Activation | None = field(default=None, compare=False, repr=False)
    steps: Steps = ()
    is_gate: bool = False

    def with_terms(self, sums: Sequence[jax.Array], terms: Sequence[jax.Array]) -> list[jax.Array]:
        """Combines sums and terms into the activation's inputs. Integers saturate."""
        named = dict(zip(self.term_names, terms, strict=True))
        shared = {name: term for name, term in named.items() if not name.endswith("bias")}
        biases = ({"bias": named[name]} if name in named else {} for name in ("bias", "up_bias"))
        return [
            _with_terms(own, shared | bias, self.dtype)
            for own, bias in zip(sums, biases, strict=False)
        ]

    def traced(self, sums: Any) -> "Epilogue":
        """Fills in `steps` for sums of that JAX type. Raises NotFusable if no kernel can run it."""
        if self.dtype not in (sums.dtype, jnp.float32):
            raise NotFusable(f"it calculates in {self.dtype}")
        first_steps, arguments = _steps_of_terms(self.dtype, self.term_names, self.is_gate)
        if self.activation is None:
            return replace(self, steps=first_steps)

        # The function is traced at the result's shape, since on a scalar even softmax would look
        # elementwise. A new partial bypasses JAX's cache of traces, which would miss a change to a
        # variable that the function reads.
        values, steps = [sums.update(dtype=self.dtype)] * len(arguments), list(first_steps)
        jaxpr = jax.make_jaxpr(partial(activate, self.activation))(*values)
        [result] = _inline(steps, jaxpr, arguments, sums.shape)
        if jaxpr.out_avals[0].shape != sums.shape or jaxpr.out_avals[0].dtype == bool:
            raise NotFusable("it changes the shape or returns booleans")
        last = _step_of(steps, result)
        if len({step.type == "float64" for step in steps if step.type != "bool"}) > 1:
            raise NotFusable("it mixes float64 with narrower types")
        if len(steps) > _MAX_STEPS:
            raise NotFusable(f"it has more than {_MAX_STEPS} operations")
        # Derivatives replay this trace, since they too may be taken after such a change.
        return replace(self, activation=partial(_replay, jaxpr), steps=tuple(steps[: last + 1]))


def after_scales(owners: Sequence[str], epilogue: Epilogue | None, dtype: DType) -> Epilogue:
    """Steps that multiply the sums by more terms, which come first, and then do the rest.

    Each of those terms is a scale of its owner: "a", "b" or "up". The result serves only to run a
    product, so it has steps but no function.
    """
    old = epilogue.steps if epilogue else identity(dtype.name)
    value_type, count = old[0].type, len(owners)
    steps = [Step("input", value_type, number=number) for number in range(1 + count)]

    def scaled(sums: int, weight: str) -> int:
        own = [place for place, owner in enumerate(owners, 1) if owner in ("a", weight)]
        return append_scaling(steps, sums, own)

    moved = [scaled(0, "b")]
    for step in old[1:]:
        is_input = step.operation == "input"
        is_up_sum = is_input and step.number == UP_SUM
        number = step.number + count if is_input and not is_up_sum else step.number
        arguments = tuple(moved[each] for each in step.arguments)
        steps.append(Step(step.operation, step.type, arguments, number))
        moved.append(scaled(len(steps) - 1, "up") if is_up_sum else len(steps) - 1)
    return Epilogue(np.dtype(value_type), (), steps=tuple(steps))


def activate(activation: Activation | None, *values: jax.Array) -> jax.Array:
    result: object = activation(*values) if activation else values[0]
    if not isinstance(result, jax.Array):
        raise TypeError(
            f"The activation returned a {type(result).__name__}, but must return one JAX array. "
            "Do anything else to matmul's result."
        )
    return result


def evaluate(steps: Steps, inputs: Sequence[jax.Array]) -> jax.Array:
    """The first input has the result's shape, and the others broadcast against it."""
    values: list[jax.Array] = []
    for step in steps:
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


# Outside jit each constant would be a transfer to the device, which a transfer guard refuses.
@partial(jax.jit, static_argnums=2, inline=True)
def _with_terms(sums: jax.Array, terms: dict[str, jax.Array], dtype: DType) -> jax.Array:
    values = _combined(sums, terms, dtype)
    if not terms or is_inexact(dtype):
        return values
    # Integers wrap, but stay right modulo their range, so an estimate in floats shows overflow.
    lost = _combined(sums, terms, np.dtype(np.float32)) - values.astype(jnp.float32)
    limits = jnp.iinfo(dtype)
    half_range = 2.0 ** (limits.bits - 1)
    values = jnp.where(lost > half_range, dtype.type(limits.max), values)
    return jnp.where(lost < -half_range, dtype.type(limits.min), values)


def _combined(sums: jax.Array, terms: dict[str, jax.Array], dtype: DType) -> jax.Array:
    values = sums.astype(dtype)
    terms = {name: term.astype(dtype) for name, term in terms.items()}
    if "alpha" in terms:
        values = values * terms["alpha"]
    if "beta" in terms:
        beta, c = terms["beta"], terms["c"]
        if is_inexact(c.dtype):
            # Finite elements of c stay, so that the derivative by beta is right at 0 too.
            c = jnp.where((beta == 0) & ~jnp.isfinite(c), 0, c)
        values = values + beta * c
    elif "c" in terms:
        values = values + terms["c"]
    if "bias" in terms:
        values = values + terms["bias"]
    return values


def _replay(jaxpr: Any, *values: jax.Array) -> jax.Array:
    return jaxpr_as_fun(jaxpr)(*values)[0]


@cache
def _steps_of_terms(dtype: DType, names: tuple[str, ...], is_gate: bool) -> tuple[Steps, list[int]]:
    """The steps, and those among them that the activation takes."""
    numbers = [*range(1 + len(names)), *([UP_SUM] if is_gate else [])]
    steps = [Step("input", _value_type(dtype), number=number) for number in numbers]
    sums, terms = [0, len(steps) - 1] if is_gate else [0], list(range(1, 1 + len(names)))
    scalars = jax.tree.map(lambda _: jax.ShapeDtypeStruct((), dtype), (sums, terms))
    jaxpr = jax.make_jaxpr(Epilogue(dtype, names).with_terms)(*scalars)
    results = [_step_of(steps, each) for each in _inline(steps, jaxpr, sums + terms, ())]
    return tuple(steps[: max(results) + 1]), results


def _inline(
    steps: list[Step], closed: Any, arguments: Sequence[_Value], shape: tuple[int, ...]
) -> list[_Value]:
    """Appends a closed jaxpr to `steps`. Its arrays must be scalars, or be as large as `shape`."""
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
        results = [read(atom) for atom in equation.invars]
        if called := called_jaxpr(equation):
            results = _inline(steps, called, results, shape)
        elif equation.primitive.name not in IDENTITIES:
            results = [_append_equation(steps, equation, results, shape)]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in closed.jaxpr.outvars]


def _append_equation(
    steps: list[Step], equation: Any, arguments: list[_Value], shape: tuple[int, ...]
) -> _Value:
    name, parameters = equation.primitive.name, equation.params
    if len(equation.outvars) != 1 or not arguments:
        raise NotFusable(f"it uses {name}")
    result, first = equation.outvars[0].aval, equation.invars[0].aval
    # A broadcast's dimensions ascend, so between equal shapes it moves nothing.
    if name == "broadcast_in_dim" and first.shape in ((), result.shape):
        return arguments[0]
    # Every array has all the elements, so a reshape leaves them paired as they were.
    if name == "reshape" and parameters["dimensions"] is None:
        return arguments[0]
    if name == "convert_element_type" and result.dtype == first.dtype:
        return arguments[0]
    if name == "convert_element_type" and not isinstance(arguments[0], int):
        return arguments[0].astype(result.dtype)

    numbers = tuple(_step_of(steps, argument) for argument in arguments)
    step = Step(name, _value_type(result.dtype), numbers, parameters.get("y", 0))
    rounds_away = (
        name == "round" and parameters["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN
    )
    is_elementwise = result.shape == () or result.size == prod(shape)
    if not is_elementwise or rounds_away or not can_render(step, tuple(steps)):
        raise NotFusable(f"it uses {name}")
    return _append(steps, step)


def _step_of(steps: list[Step], value: _Value) -> int:
    if isinstance(value, int):
        return value
    value_type = _value_type(value.dtype)
    bits = value.view(_bits_dtype(value_type))
    return _append(steps, Step("constant", value_type, number=int(bits)))


def _append(steps: list[Step], step: Step) -> int:
    if step not in steps:
        steps.append(step)
    return steps.index(step)


def _value_type(dtype: Any) -> ValueType:
    if dtype.name not in get_args(ValueType):
        raise NotFusable(f"it calculates in {dtype}")
    return cast(ValueType, dtype.name)


def _bits_dtype(value_type: ValueType) -> str:
    return f"u{np.dtype(value_type).itemsize}"
