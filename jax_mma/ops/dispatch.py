"""Runs a call of matmul with as little tracing as its activation allows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jax.tree_util import Partial

from jax_mma.compat import INLINE_WHILE_TRACING
from jax_mma.ops.arguments import StaticArguments, matmul_equation
from jax_mma.ops.finish import activate
from jax_mma.ops.product import belongs_to

# Up to this many elements, an activation's own passes over the result cost less than tracing it.
_SMALL_RESULT = 2**16

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def run_matmul(a: Any, b: Any, terms: dict[str, Any], static: StaticArguments) -> jax.Array:
    activation = static.activation
    if activation is None or _is_stateless(activation):
        return _compiled_matmul(a, b, terms, static)
    if get_opaque_trace_state() == _EAGER and (
        started := _start_if_small(a, b, terms, static._replace(activation=_LEFT_OUT))
    ):
        values, converted = started
        return converted(activate(activation, values))
    return _matmul(a, b, terms, static)


def _matmul(a: Any, b: Any, terms: dict[str, Any], static: StaticArguments) -> jax.Array:
    equation, inputs = matmul_equation(a, b, terms, static)
    return equation(inputs)


# Inlined, so that the lowering sees where an operand such as `w.T` comes from.
_compiled_matmul = jax.jit(_matmul, static_argnums=3, inline=INLINE_WHILE_TRACING)
_JITTED = type(_compiled_matmul)
_LEFT_OUT = jax.nn.identity  # the types depend on whether there is an activation


def _is_stateless(function: Callable[..., Any]) -> bool:
    """Whether its trace can be kept. Any other function may read a variable that has changed."""
    belongs_to_jax = any(belongs_to(module, function) for module in (jax.nn, jnp, lax))
    return belongs_to_jax or isinstance(function, _JITTED)  # jit keeps its own trace anyway


@partial(jax.jit, static_argnums=3)
def _start_if_small(
    a: Any, b: Any, terms: dict[str, Any], static: StaticArguments
) -> tuple[jax.Array, Partial] | None:
    """What the activation gets, and the conversion that follows it."""
    equation, inputs = matmul_equation(a, b, terms, static)
    if equation.plain.options.needs_kernel or equation.sums.size > _SMALL_RESULT:
        return None
    return equation.before_activation(inputs), Partial(jax.jit(equation.converted))
