"""Multiplies by a weight, with the bias and the activation that follow as the epilogue."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_mma.arrays.convert import saturates
from jax_mma.arrays.view import NeedsExpanding
from jax_mma.arrays.viewed import Viewed
from jax_mma.compat import called_jaxpr, open_jaxpr
from jax_mma.compiler.epilogue import FLOAT_OPERATIONS
from jax_mma.ops.arguments import Options
from jax_mma.ops.epilogue import IDENTITIES
from jax_mma.ops.views import ViewedProduct, viewed_product
from jax_mma.rewriting.activation import activation_of
from jax_mma.rewriting.program import Atom, Node, Program
from jax_mma.rewriting.weight import Weight, as_arrays, is_weight, is_wide_float, operation_of

_ELEMENTWISE = {*FLOAT_OPERATIONS, *IDENTITIES, "broadcast_in_dim", "reshape"}
# Fused steps get unrounded sums. These would miss an equality that rounding makes, or for float16
# an overflow, and so they run after the kernel.
_SEEING_ROUNDING = {
    "bfloat16": {"eq", "ne", "is_finite"},
    "float16": {"eq", "ne", "is_finite", "lt", "le", "gt", "ge"},
}


@dataclass(frozen=True)
class _Fusion:
    """A product and the nodes that it takes over, of which the last one writes `result`."""

    product: ViewedProduct
    result: Atom
    nodes: tuple[Node, ...] = ()
    bias: Atom | None = None
    # The activation's nodes, with those that calculate its constants, and the atom that they read.
    activation: tuple[Node, ...] = ()
    sums: Atom | None = None
    is_narrowed: bool = False  # whether a conversion has asked for a rounding


def schedule_product(program: Program, node: Node, lhs: Any, rhs: Any) -> None:
    """Puts the `dot_general` back as a fused node, which runs once its bias is there."""
    fusion = _longest_fusion(program, _unfused(node, lhs, rhs))
    weight = rhs if is_weight(rhs) else lhs

    def run(*bias: Any) -> list[jax.Array]:
        try:
            return _run(node.equation, weight, fusion, *bias)
        except NeedsExpanding as reason:
            raise weight.refusal(operation_of(node.equation), str(reason)) from None

    inputs = [] if fusion.bias is None else [fusion.bias]
    program.fuse(fusion.nodes, Node(node.equation, inputs, [fusion.result], run))


def multiply_now(node: Node, lhs: Any, rhs: Any) -> list[jax.Array]:
    return _run(node.equation, rhs if is_weight(rhs) else lhs, _unfused(node, lhs, rhs))


def _unfused(node: Node, lhs: Any, rhs: Any) -> _Fusion:
    a, b = (each if is_weight(each) else Viewed.of(jnp.asarray(each)) for each in (lhs, rhs))
    numbers = node.equation.params["dimension_numbers"]
    return _Fusion(viewed_product(a, b, numbers), node.outputs[0])


def options_for(equation: Any, dtype: Any, sharding: Any) -> Options:
    return Options(
        precision=equation.params["precision"],
        # Our conversions to narrow types saturate, and those of lax do not.
        preferred_element_type=None if saturates(dtype) else dtype,
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )


def _run(equation: Any, weight: Weight, fusion: _Fusion, *bias: Any) -> list[jax.Array]:
    result = fusion.result.aval
    options = options_for(equation, result.dtype, (fusion.sums or fusion.result).aval.sharding)
    if fusion.activation:
        activation = activation_of(fusion.activation, fusion.sums, fusion.result)
        options = options._replace(activation=activation)
    [addend] = map(jnp.asarray, as_arrays(bias, "`add`")) if bias else [None]
    values = weight.multiplied(fusion.product, options, addend)
    return [values.reshape(result.shape).astype(result.dtype)]


def _longest_fusion(program: Program, fusion: _Fusion) -> _Fusion:
    """Takes over the nodes that use the sums, up to the last one after which none is needed."""
    longest, sums = fusion, fusion.result.aval
    if not is_wide_float(sums.dtype):
        return longest
    # How often each value of the fusion is still to be read.
    unread = Counter({fusion.result: program.readers[fusion.result]})
    constants: dict[Atom, tuple[Node, ...]] = {}
    for node in program.upcoming():
        outside = [each for each in node.variables if each not in unread]
        if len(outside) == len(node.variables):
            if all(each in constants for each in outside) and _is_elementwise(node):
                constants[node.outputs[0]] = (*_sources(outside, constants), node)
            continue
        extended = _extended(fusion, node, outside, constants)
        if extended is None:
            break
        [result] = node.outputs
        fusion = replace(extended, result=result, nodes=(*fusion.nodes, node))
        unread.subtract(each for each in node.variables if each in unread)
        unread[result] = program.readers[result]
        only_reshapes = fusion.activation and _is_plain_reshape(node)
        if (+unread).keys() == {result} and is_wide_float(result.aval.dtype) and not only_reshapes:
            longest = fusion
    return longest


def _sources(atoms: Sequence[Atom], constants: dict[Atom, tuple[Node, ...]]) -> list[Node]:
    return [node for atom in atoms for node in constants[atom]]


def _extended(
    fusion: _Fusion, node: Node, outside: Sequence[Atom], constants: dict[Atom, tuple[Node, ...]]
) -> _Fusion | None:
    """The order is: reshapes, transposes and conversions; a bias; and then elementwise steps."""
    if len(node.outputs) != 1:
        return None
    sums, result = fusion.result.aval, node.outputs[0].aval
    if node.name == "convert_element_type":
        if fusion.is_narrowed and result.dtype != node.inputs[0].aval.dtype:
            return None  # A round trip through a narrow type is there for its rounding.
        fusion = replace(fusion, is_narrowed=fusion.is_narrowed or _narrows(node.equation))
    is_fresh = fusion.bias is None and not fusion.activation
    if is_fresh and any(atom is fusion.result for atom in node.inputs):
        if node.name == "transpose":
            order = node.equation.params["permutation"]
            return replace(fusion, product=fusion.product.transposed(order))
        if _is_plain_reshape(node) and all(type(size) is int for size in result.shape):
            try:
                return replace(fusion, product=fusion.product.reshaped(result.shape))
            except NeedsExpanding:
                return None
        if node.name == "convert_element_type" and is_wide_float(result.dtype):
            return fusion
        is_bias = len(outside) == 1 and outside[0] not in constants
        if node.name == "add" and is_bias and result.shape == sums.shape:
            return replace(fusion, bias=outside[0])
    # Once a rearrangement is part of the product, the value from before it no longer exists.
    known = {fusion.sums or fusion.result, *(each.outputs[0] for each in fusion.activation)}
    if (
        all(atom in known or atom in constants for atom in node.variables)
        and _is_elementwise(node)
        and result.size == sums.size
        and sums.dtype != jnp.float64
    ):
        nodes = (*fusion.activation, *_sources(outside, constants), node)
        return replace(fusion, activation=nodes, sums=fusion.sums or fusion.result)
    return None


def _is_plain_reshape(node: Node) -> bool:
    return node.name == "squeeze" or (
        node.name == "reshape" and node.equation.params["dimensions"] is None
    )


def _is_elementwise(node: Node) -> bool:
    return not node.function and len(node.outputs) == 1 and _has_only_elementwise(node.equation)


def _has_only_elementwise(equation: Any) -> bool:
    if called := called_jaxpr(equation):
        equations, _, _, constants = open_jaxpr(called)
        is_plain = not constants and not any(map(_narrows, equations))
        return is_plain and all(map(_has_only_elementwise, equations))
    name = equation.primitive.name
    if any(name in _SEEING_ROUNDING.get(atom.aval.dtype.name, ()) for atom in equation.invars):
        return False
    if name not in _ELEMENTWISE or (name == "reshape" and equation.params["dimensions"]):
        return False
    result = equation.outvars[0].aval
    is_in_floats = result.dtype == bool or (
        is_wide_float(result.dtype) and result.dtype != jnp.float64
    )
    return is_in_floats and all(atom.aval.size in (1, result.size) for atom in equation.invars)


def _narrows(equation: Any) -> bool:
    if equation.primitive is not lax.convert_element_type_p:
        return False
    source, result = equation.invars[0].aval, equation.outvars[0].aval
    is_rounded = is_wide_float(source.dtype) and result.dtype in (jnp.bfloat16, jnp.float16)
    return is_rounded and result.dtype != source.dtype and result.shape != ()
