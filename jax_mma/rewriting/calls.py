"""Rules that carry weights into the jaxprs of jit, loops, branches, shard_map and custom rules.

Each traces the call anew through JAX's public function, to which a Weight is a pytree. A rule takes
the interpreter, the equation and its arguments, and returns the results.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import NamedSharding, PartitionSpec

from jax_mma.arrays.placement import mesh_axes
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.view import NeedsExpanding, View
from jax_mma.compat import bind_equation, open_jaxpr, returns_filler, scan_counts
from jax_mma.ops.primitive import vary_alike
from jax_mma.rewriting.moves import placed
from jax_mma.rewriting.weight import Weight, as_arrays, is_weight

Values = Sequence[Any]


class Interpreter(Hashable, Protocol):
    def evaluate(self, jaxpr: Any, *arguments: Any) -> list[Any]: ...

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Traces `function` with arrays in place of the weights, and evaluates that."""

    @property
    def in_backward_pass(self) -> "Interpreter": ...


def _jit(interpreter: Interpreter, equation: Any, *arguments: Any) -> Values:
    parameters = equation.params
    arguments = tuple(map(_constrained, arguments, parameters["in_shardings"]))
    results = _jitted(interpreter, parameters["jaxpr"], parameters["name"])(*arguments)
    return list(map(_constrained, results, parameters["out_shardings"]))


@lru_cache(maxsize=256)
def _jitted(interpreter: Interpreter, jaxpr: Any, name: str) -> Callable[..., Values]:
    """Layers that shared one trace in the dense model share one here."""

    def call(*arguments: Any) -> Values:
        return interpreter.evaluate(jaxpr, *arguments)

    call.__name__ = name
    return jax.jit(call)


def _constrained(value: Any, sharding: Any) -> Any:
    if not isinstance(sharding, NamedSharding):
        return value
    place: Any = jax.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
    return placed(value, sharding, place) if is_weight(value) else place(value, sharding)


def _remat(interpreter: Interpreter, equation: Any, *arguments: Any) -> Values:
    parameters = equation.params
    body = partial(interpreter.evaluate, parameters["jaxpr"])
    prevent_cse = parameters["prevent_cse"]
    if not parameters["differentiated"]:
        policy = parameters["policy"]
        return jax.checkpoint(body, prevent_cse=np.any(prevent_cse).item(), policy=policy)(
            *arguments
        )
    # This is the second forward pass of a gradient, which XLA must not merge with the first.
    return body(*(lax.optimization_barrier(arguments) if np.any(prevent_cse) else arguments))


def _scan(interpreter: Interpreter, equation: Any, *arguments: Any) -> Values:
    parameters = equation.params
    constant_count, carry_count = scan_counts(equation)
    constants, rest = arguments[:constant_count], arguments[constant_count:]
    stacks = [
        each.without_leading_axis() if is_weight(each) else each for each in rest[carry_count:]
    ]

    def body(carry: Any, slices: Values) -> tuple[Any, Values]:
        results = interpreter.evaluate(parameters["jaxpr"], *constants, *carry, *slices)
        return _carried(carry, results[:carry_count], "scan"), results[carry_count:]

    options = {name: parameters[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(body, list(rest[:carry_count]), stacks, **options)
    length = [parameters["length"]]
    return carry + [each.with_leading_axes(length) if is_weight(each) else each for each in stacked]


def _carried(before: Values, after: Values, loop: str) -> Values:
    """A loop's state has one structure, so a weight can be part of it only as it came in."""
    for old, new in zip(before, after, strict=True):
        if is_weight(old) and len({jax.tree.structure(old), jax.tree.structure(new)}) > 1:
            raise NeedsExpanding(f"{loop} replaces it from one iteration to the next")
    return [
        new if is_weight(old) else as_arrays([new], f"The state of {loop}")[0]
        for old, new in zip(before, after, strict=True)
    ]


def _while(interpreter: Interpreter, equation: Any, *arguments: Any) -> Values:
    parameters = equation.params
    first, second = parameters["cond_nconsts"], parameters["body_nconsts"]
    for_condition, for_body = arguments[:first], arguments[first : first + second]

    def condition(carry: Values) -> jax.Array:
        return interpreter.evaluate(parameters["cond_jaxpr"], *for_condition, *carry)[0]

    def body(carry: Values) -> Values:
        results = interpreter.evaluate(parameters["body_jaxpr"], *for_body, *carry)
        return _carried(carry, results, "while_loop")

    return lax.while_loop(condition, body, list(arguments[first + second :]))


def _cond(interpreter: Interpreter, equation: Any, index: Any, *arguments: Any) -> Values:
    jaxprs = equation.params["branches"]
    returned = _weights_of_branches(interpreter, jaxprs, arguments)

    def branch(jaxpr: Any) -> Values:
        results = interpreter.evaluate(jaxpr, *arguments)
        for place, result in enumerate(results):
            if place not in returned:
                [results[place]] = as_arrays([result], "Returning from a branch")
            elif not is_weight(result):
                results[place] = jax.tree.map(jnp.zeros_like, returned[place])
        return results

    branches = [partial(branch, jaxpr) for jaxpr in jaxprs]
    platforms = equation.params.get("branches_platforms")
    if platforms is None:
        return lax.switch(index, branches)
    by_platform = {
        name: branch
        for names, branch in zip(platforms, branches, strict=True)
        for name in names or ["default"]
    }
    return lax.platform_dependent(**by_platform)


def _weights_of_branches(
    interpreter: Interpreter, jaxprs: Values, arguments: Values
) -> dict[int, Weight]:
    """The results that can be weights, by their place.

    Under grad, a branch returns its weights for the backward pass, and the others return fillers
    there that nothing reads.
    """
    # Only a result with as many elements as a weight's matrix is worth a second trace.
    least = min(prod(each.view.stored_shape[-2:]) for each in arguments if is_weight(each))
    if not any(
        isinstance(size := getattr(result.aval, "size", 0), int) and size >= least
        for result in open_jaxpr(jaxprs[0])[2]
    ):
        return {}
    each_branch = [
        jax.eval_shape(partial(interpreter.evaluate, each, *arguments)) for each in jaxprs
    ]
    returned = {}
    for place, results in enumerate(zip(*each_branch, strict=True)):
        weights = [each for each in results if is_weight(each)]
        others = [jaxpr for jaxpr, each in zip(jaxprs, results, strict=True) if not is_weight(each)]
        forms = {(jax.tree.structure(each), *jax.tree.leaves(each)) for each in weights}
        if len(forms) == 1 and all(returns_filler(jaxpr, place) for jaxpr in others):
            returned[place] = weights[0]
    return returned


def _shard_map(interpreter: Interpreter, equation: Any, *arguments: Any) -> Values:
    parameters = equation.params
    mesh, specs = parameters["mesh"], list(parameters["in_specs"])
    inputs, views = list(arguments), {}
    for place, weight in enumerate(arguments):
        if is_weight(weight):
            inputs[place], specs[place], views[place] = _split(weight, mesh, specs[place])

    def shard(*shards: Any) -> Values:
        def as_weight(place: int) -> Weight:
            leaves, structure = jax.tree.flatten(shards[place])
            stored = jax.tree.unflatten(structure, vary_alike(leaves))
            return replace(arguments[place], stored=stored, view=views[place])

        values = [as_weight(place) if place in views else each for place, each in enumerate(shards)]
        results = interpreter.evaluate(parameters["jaxpr"], *values)
        return tuple(as_arrays(results, "Returning from shard_map"))

    return jax.shard_map(
        shard,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=tuple(parameters["out_specs"]),
        axis_names=parameters["newly_manual_axes"],
        check_vma=parameters["check_vma"],
    )(*inputs)


def _split(weight: Weight, mesh: Any, spec: PartitionSpec) -> tuple[Any, Any, View]:
    """What is stored, the specs of its leaves, and the view of one shard."""
    shards = [prod(mesh.shape[name] for name in own) for own in mesh_axes(spec, len(weight.shape))]
    divided = [axis for axis, count in enumerate(shards) if count > 1]
    for axis in divided:
        # In [model, 3, heads, depth], the heads can be split once the 3 is an axis of its own.
        while not weight.view.is_outermost(part := weight.view.axes[axis][0]):
            outer = (each for each in weight.view.parts if each.axis == part.axis)
            weight = weight.stacked(max(outer, key=lambda each: each.stride))

    stored, view = weight.stored, weight.view
    stored_shape, axes = list(view.stored_shape), list(view.axes)
    for axis in divided:
        part, *inner = axes[axis]
        if part.size % shards[axis]:
            raise NeedsExpanding(f"the shards of axis {axis} cut across its stored axes")
        if isinstance(stored, Quantized) and (
            part.axis == stored.permuted_axis
            or stored.cuts_blocks(stored.ndim + part.axis, shards[axis])
        ):
            raise NeedsExpanding(f"the shards of axis {axis} cut its groups of scales")
        stored_shape[part.axis] //= shards[axis]
        share = part._replace(size=part.size // shards[axis])
        axes[axis] = (share, *inner) if share.size > 1 else tuple(inner)

    shardings = weight.leaf_shardings(NamedSharding(mesh.abstract_mesh, spec))
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    if mesh.are_all_axes_explicit:
        stored = jax.reshard(stored, shardings)
    return stored, specs, View(tuple(stored_shape), tuple(axes))


def _custom_jvp(interpreter: Interpreter, equation: Any, *arguments: Any) -> Values:
    """The user's rule is rewritten too. A weight that is trained gets a dense tangent."""

    def rule(primals: Values, tangents: Values) -> Any:
        moving = {
            place: _dense_tangent(primals[place], tangent) if is_weight(tangent) else tangent
            for place, tangent in enumerate(tangents)
            if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent))
        }

        def differentiated(primals: Values, moving: dict[int, Any]) -> Any:
            moved = {place: primals[place] for place in moving}
            return jax.jvp(partial(_called_with, equation, primals), (moved,), (moving,))

        results = interpreter.call(differentiated, primals, moving)
        return tuple(as_arrays(each, "Returning from custom_jvp") for each in results)

    function = jax.custom_jvp(partial(_primal, interpreter, equation))
    function.defjvp(rule, symbolic_zeros=True)
    return function(*arguments)


def _custom_vjp(interpreter: Interpreter, equation: Any, *arguments: Any) -> Values:
    """The user's rules are rewritten too. A weight that is trained gets a dense cotangent."""

    def forward(*marked: Any) -> tuple[Values, Any]:
        primals = custom_vjp_primal_tree_values(marked)
        moving = [
            place
            for place, each in enumerate(marked)
            if any(leaf.perturbed for leaf in jax.tree.leaves(each))
        ]

        def differentiated(primals: Values) -> Any:
            moved = {place: primals[place] for place in moving}
            return jax.vjp(partial(_called_with, equation, primals), moved)

        results, pullback = interpreter.call(differentiated, primals)
        trained = {place: primals[place] for place in moving if is_weight(primals[place])}
        return as_arrays(results, "Returning from custom_vjp"), (pullback, trained)

    def backward(residuals: Any, cotangents: Values) -> tuple[Any, ...]:
        pullback, trained = residuals
        cotangents = list(map(_instantiated, cotangents))
        [by_place] = interpreter.in_backward_pass.call(lambda f, g: f(g), pullback, cotangents)
        for place, weight in trained.items():
            [by_place[place]] = jax.vjp(type(weight).todense, weight)[1](by_place[place])
        return tuple(by_place.get(place) for place in range(len(equation.invars)))

    function = jax.custom_vjp(partial(_primal, interpreter, equation))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*arguments)


def _primal(interpreter: Interpreter, equation: Any, *arguments: Any) -> Values:
    results = interpreter.evaluate(equation.params["call_jaxpr"], *arguments)
    return as_arrays(results, "Returning from a function with a custom derivative")


def _called_with(equation: Any, arguments: Values, replaced: dict[int, Any]) -> Values:
    return bind_equation(equation, [replaced.get(*each) for each in enumerate(arguments)])


def _dense_tangent(weight: Weight, tangent: Weight) -> jax.Array:
    return jax.jvp(type(weight).todense, (weight,), (jax.tree.map(_instantiated, tangent),))[1]


def _instantiated(tangent: Any) -> Any:
    if not isinstance(tangent, SymbolicZero):
        return tangent
    if tangent.dtype == jax.dtypes.float0:
        return np.zeros(tangent.shape, tangent.dtype)
    return jax.interpreters.ad.zeros_like_aval(tangent.aval)


def _closed_call(interpreter: Interpreter, equation: Any, *arguments: Any) -> Values:
    return interpreter.evaluate(equation.params["call_jaxpr"], *arguments)


RULES: dict[str, Callable[..., Values]] = {
    "jit": _jit,
    "closed_call": _closed_call,
    "remat2": _remat,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
}
