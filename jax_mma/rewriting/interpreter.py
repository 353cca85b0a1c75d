"""Traces a function with arrays in place of its weights, and evaluates that with the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding

from jax_mma import compat
from jax_mma.arrays.view import NeedsExpanding
from jax_mma.rewriting import calls, moves, other_products
from jax_mma.rewriting.products import multiply_now, schedule_product
from jax_mma.rewriting.program import Node, Program
from jax_mma.rewriting.weight import as_arrays, is_weight, operation_of

# A jitted function up to this size, such as `jnp.take` or one layer's product, is spliced into its
# caller, so that what follows can be fused. A larger one keeps a trace that its callers share.
_MAX_SPLICED_EQUATIONS = 12


@dataclass(frozen=True)
class Interpreter:
    # A gradient contracts a weight along its other axis, so its products expand what they must.
    is_backward: bool = False

    @property
    def in_backward_pass(self) -> "Interpreter":
        return Interpreter(is_backward=True)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Only weights are traced as arguments, so the other leaves need not be arrays."""
        leaves, structure = jax.tree.flatten(arguments, is_leaf=is_weight)
        weights = {place: leaf for place, leaf in enumerate(leaves) if is_weight(leaf)}
        if not weights:
            return function(*arguments)
        returned: list[Any] = []

        def with_arrays(arrays: dict[int, jax.Array]) -> list[Any]:
            given = jax.tree.unflatten(structure, [arrays.get(*each) for each in enumerate(leaves)])
            results, result_structure = jax.tree.flatten(function(*given))
            # No tracer may outlive its trace, so None, which is no leaf, keeps its place.
            untraced = [None if isinstance(each, jax.core.Tracer) else each for each in results]
            returned.extend((untraced, result_structure))
            return [each for each in results if isinstance(each, jax.core.Tracer)]

        jaxpr = jax.make_jaxpr(with_arrays)({at: each.abstract() for at, each in weights.items()})
        results = iter(self.evaluate(jaxpr, *weights.values()))
        untraced, result_structure = returned
        return result_structure.unflatten(
            next(results) if leaf is None else leaf for leaf in untraced
        )

    def evaluate(self, jaxpr: Any, *arguments: Any) -> list[Any]:
        program = Program(jaxpr, arguments)
        for node, values in program:
            with compat.context_of(node.equation):
                if node.function:
                    program.write(node, node.function(*values))
                elif any(map(is_weight, values)):
                    is_backward = self.is_backward or compat.is_transposed(node.equation)
                    Interpreter(is_backward)._follow_weights(program, node, values)
                else:
                    program.write(node, compat.bind_equation(node.equation, values))
        return program.results()

    def _follow_weights(self, program: Program, node: Node, values: Sequence[Any]) -> None:
        equation, name, reason = node.equation, node.name, None
        try:
            if name == "jit" and _is_small(equation) and not compat.is_transposed(equation):
                return program.splice(node, equation.params["jaxpr"])
            if name == "dot_general" and self.is_backward:
                return program.write(node, multiply_now(node, *values))
            if name == "dot_general":
                return schedule_product(program, node, *values)
            if name in other_products.RULES:
                return program.write(node, other_products.RULES[name](equation, *values))
            if name in calls.RULES:
                return program.write(node, calls.RULES[name](self, equation, *values))
            if name in moves.RULES and (
                is_weight(values[0]) or equation.primitive.multiple_results
            ):
                return program.write(node, moves.RULES[name](equation, *values))
        except NeedsExpanding as error:
            reason = str(error)
        if name in ("dot_general", *other_products.RULES) and self.is_backward:
            arrays = [each.todense() if is_weight(each) else each for each in values]
        else:
            arrays = as_arrays(values, operation_of(equation), reason)
        return program.write(node, compat.bind_equation(equation, arrays))


def _is_small(call: Any) -> bool:
    shardings = (*call.params["in_shardings"], *call.params["out_shardings"])
    if any(isinstance(each, NamedSharding) for each in shardings):
        return False
    return len(call.params["jaxpr"].eqns) <= _MAX_SPLICED_EQUATIONS
