"""Makes a product's activation from the elementwise nodes that are fused into it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jax_mma.compat import bind_equation, called_jaxpr, open_jaxpr
from jax_mma.ops.epilogue import Activation
from jax_mma.rewriting.program import Atom, Node


@dataclass(frozen=True)
class SharedActivation:
    """It equals any other with the same steps, so that equal layers can share a trace."""

    steps: Hashable
    function: Activation = field(compare=False)

    def __call__(self, values: jax.Array) -> jax.Array:
        return self.function(values)


def activation_of(nodes: Sequence[Node], sums: Atom, result: Atom) -> Activation:
    """The nodes get unrounded sums, and so calculate in float32 throughout.

    Derivatives follow the nodes as they were written, and so keep any custom rule.
    """
    steps = [(node.equation, node.inputs, node.outputs) for node in nodes]

    def replayed(bind: Callable[..., Sequence[Any]], values: jax.Array) -> jax.Array:
        [activated] = _replay(bind, steps, {sums: values}, [result])
        return activated.reshape(values.shape)

    def as_written(values: jax.Array) -> jax.Array:
        return replayed(bind_equation, values.astype(sums.aval.dtype)).astype(values.dtype)

    @jax.custom_jvp
    def activation(values: jax.Array) -> jax.Array:
        return replayed(_bind_in_float32, values.astype(jnp.float32)).astype(values.dtype)

    activation.defjvp(
        lambda primals, tangents: (activation(*primals), jax.jvp(as_written, primals, tangents)[1])
    )
    # JAX shares the jaxpr of a jitted function among its calls, but makes any other one anew.
    if any(called_jaxpr(node.equation) and node.name != "jit" for node in nodes):
        return activation
    return SharedActivation(_described(nodes, sums, result), activation)


def _described(nodes: Sequence[Node], sums: Atom, result: Atom) -> Hashable:
    """All that the nodes calculate, with numbers in place of their variables."""
    numbers = {sums: 0}

    def name(atom: Atom) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()  # 0.0 and -0.0 compare equal.
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def step(node: Node) -> Hashable:
        atoms = map(name, (*node.inputs, *node.outputs))
        return node.equation.primitive, *node.equation.params.items(), *atoms

    return *map(step, nodes), name(result)


def _replay(
    bind: Callable[..., Sequence[Any]],
    steps: Sequence[tuple[Any, Sequence[Atom], Sequence[Atom]]],
    values: dict[Atom, Any],
    results: Sequence[Atom],
) -> list[Any]:
    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation, inputs, outputs in steps:
        values.update(zip(outputs, bind(equation, list(map(read, inputs))), strict=True))
    return list(map(read, results))


def _bind_in_float32(equation: Any, arguments: Sequence[Any]) -> Sequence[Any]:
    if called := called_jaxpr(equation):
        equations, inputs, results, _ = open_jaxpr(called)
        steps = [(each, each.invars, each.outvars) for each in equations]
        return _replay(_bind_in_float32, steps, dict(zip(inputs, arguments, strict=True)), results)
    wide = [
        each.astype(jnp.float32) if atom.aval.dtype in (jnp.bfloat16, jnp.float16) else each
        for each, atom in zip(arguments, equation.invars, strict=True)
    ]
    if equation.primitive is lax.convert_element_type_p and equation.outvars[0].aval.dtype != bool:
        return [lax.convert_element_type(wide[0], jnp.float32)]
    return bind_equation(equation, wide)
