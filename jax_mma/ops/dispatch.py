"""Runs a product with as little tracing as its activation allows."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jax_mma import compat
from jax_mma.arrays.convert import convert
from jax_mma.ops.arguments import Options, belongs_to, matmul_labels
from jax_mma.ops.epilogue import activate
from jax_mma.ops.gate import matmul_gated
from jax_mma.ops.product import before_activation, describe, multiply, sums_may_wrap
from jax_mma.ops.ragged_dot import multiply_ragged

# Up to this many elements, an activation's own passes over the result cost less than tracing it.
_SMALL_RESULT = 2**16
_LEFT_OUT = jax.nn.identity  # The types depend on whether there is an activation.


def run_matmul(a: Any, b: Any, terms: dict[str, Any], options: Options) -> jax.Array:
    activation = options.activation
    if activation is None or _is_stateless(activation):
        return _compiled_matmul(a, b, terms, options)
    if compat.is_eager() and not isinstance(b, tuple):
        started = _start_if_small(a, b, terms, options._replace(activation=_LEFT_OUT))
        if started:
            values, rounded = started
            return rounded(activate(activation, values))
    return _matmul(a, b, terms, options)


def run_ragged_dot(*arguments: Any, options: Options) -> jax.Array:
    """The arguments are those of `multiply_ragged`."""
    can_be_kept = options.activation is None or _is_stateless(options.activation)
    product: Any = _compiled_ragged_dot if can_be_kept else multiply_ragged
    return product(*arguments, options)


def _matmul(a: Any, b: Any, terms: dict[str, Any], options: Options) -> jax.Array:
    if isinstance(b, tuple):
        return matmul_gated(a, b, terms, options)
    return multiply(*matmul_labels(a, b, options), terms, options)


# They are inlined, so that the lowering sees where an operand such as `w.T` comes from.
_INLINE = compat.INLINE_WHILE_TRACING
_compiled_matmul = jax.jit(_matmul, static_argnums=3, inline=_INLINE)
_compiled_ragged_dot = jax.jit(multiply_ragged, static_argnums=5, inline=_INLINE)


def _is_stateless(function: Callable[..., Any]) -> bool:
    """Whether its trace can be kept. Any other function may read a variable that has changed."""
    belongs_to_jax = any(belongs_to(module, function) for module in (jax.nn, jnp, lax))
    return belongs_to_jax or compat.is_jitted(function)  # jit keeps its own trace anyway.


@partial(jax.jit, static_argnums=3)
def _start_if_small(
    a: Any, b: Any, terms: dict[str, Any], options: Options
) -> tuple[jax.Array, Partial] | None:
    """What the activation gets, and the rounding that follows it."""
    spec, inputs, result_dtype = describe(*matmul_labels(a, b, options), terms, options)
    if spec.needs_kernel or prod(spec.result_shape(inputs)) > _SMALL_RESULT:
        return None
    if sums_may_wrap(spec.sum_dtype, spec.labels, inputs):
        return None  # Only the activation itself can tell whether they need a wider type.
    rounded = jax.jit(lambda values: convert(values, result_dtype(values.dtype)))
    return before_activation(spec, inputs), Partial(rounded)
