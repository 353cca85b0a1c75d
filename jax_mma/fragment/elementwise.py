"""Applies a function to every element of a fragment, wherever that element lies."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

from jax_mma.fragment.memory import representable
from jax_mma.fragment.types import Fragment, require_fragment

# fmt: off
_ELEMENTWISE = {
    "add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp",
    "floor", "ceil", "round", "nextafter", "reduce_precision", "is_finite", "select_n",
    "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "clz", "population_count",
    "shift_left", "shift_right_arithmetic", "shift_right_logical",
    "square", "sqrt", "rsqrt", "cbrt", "pow", "integer_pow", "polynomial",
    "exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "erf", "erfc", "erf_inv",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2",
    "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "lgamma", "digamma", "polygamma", "igamma", "igammac", "zeta", "bessel_i0e", "bessel_i1e",
    "convert_element_type", "bitcast_convert_type", "copy", "stop_gradient", "pvary",
}
# These are elementwise if the code inside them is.
_CONTAINERS = {
    "jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "cond",
    "while",
}
# fmt: on


def map(function: Callable[..., jax.Array], fragment: Fragment, *others: Fragment) -> Fragment:
    """`function` of the matching elements of fragments that have one instruction and role.

    It must treat every element alike and keep the type. It may capture scalars, also traced ones.
    """
    fragments = (fragment, *others)
    for each in fragments:
        require_fragment(each, "What fragment.map applies a function to")
        if (each.instruction, each.role) != (fragment.instruction, fragment.role):
            raise ValueError(
                f"The elements of {fragment!r} and {each!r} lie in different places. Load both "
                "with one instruction and role."
            )
    # It is traced at the matrix's shape. One that indexes the matrix then gets our error below.
    arguments = [each.values.reshape(each.shape) for each in fragments]
    traced = jax.make_jaxpr(function)(*arguments)
    if obstacle := _obstacle(traced.jaxpr):
        raise ValueError(
            f"fragment.map takes a function that treats every element alike, but this one "
            f"{obstacle}. Store the fragment, apply it to the matrix, and load the result."
        )
    shape, dtype = arguments[0].shape, arguments[0].dtype
    if [(each.shape, each.dtype) for each in traced.out_avals] != [(shape, dtype)]:
        found = ", ".join(each.str_short() for each in traced.out_avals) or "nothing"
        raise TypeError(
            f"The function gives {found} for {fragment!r}. Return one array of the same shape, "
            f"converted with `.astype(jnp.{dtype})`."
        )
    values = representable(function(*arguments), fragment.operand)
    return replace(fragment, values=values.reshape(fragment.values.shape))


def _obstacle(jaxpr: Any) -> str | None:
    """What keeps the function from being elementwise, if anything does."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        has_arrays = any(each.aval.shape for each in (*equation.invars, *equation.outvars))
        spreads_scalar = name == "broadcast_in_dim" and not equation.invars[0].aval.shape
        if not has_arrays or spreads_scalar:
            continue
        if name not in _ELEMENTWISE | _CONTAINERS:
            return f"uses {name}"
        for inner in jaxprs_in_params(equation.params):
            if obstacle := _obstacle(inner):
                return obstacle
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    captured: list[Any] = [*jaxpr.constvars, *(atom for atom in atoms if isinstance(atom, Literal))]
    return "captures an array" if any(each.aval.shape for each in captured) else None
