"""A gate: two weights multiply the same tokens, and one activation takes both sums."""

from collections.abc import Mapping
from dataclasses import replace
from inspect import signature
from typing import Any

import jax

from jax_mma.arrays.base import Operand
from jax_mma.ops.arguments import Options, matmul_labels
from jax_mma.ops.epilogue import NotFusable, activate
from jax_mma.ops.groups import Groups
from jax_mma.ops.product import before_activation, bind_fused, describe, finished_after_kernel
from jax_mma.ops.spec import Inputs, Labels, Spec


def check_pair(pair: tuple[Any, ...], terms: Mapping[str, Any], options: Options) -> None:
    if not _takes_two(options.activation):
        raise TypeError(
            "A pair of weights needs an activation that takes both sums, such as "
            "`lambda gate, up: jax.nn.silu(gate) * up`."
        )
    if "c" in terms:
        raise TypeError("A pair of weights takes no `c`. Add it to the result.")
    gate, up = (
        (structure, [(leaf.shape, leaf.dtype) for leaf in leaves])
        for leaves, structure in map(jax.tree.flatten, pair)
    )
    if gate != up:
        described = [f"{each.dtype}{list(each.shape)}" for each in pair]
        first, second = described if described[0] != described[1] else map(repr, pair)
        raise ValueError(
            f"The weights of a pair need one shape and format, but these are {first} and {second}. "
            "Compress both alike, or multiply by each on its own. If only one 4-bit weight has "
            "been transposed, call `.repacked()` on it."
        )


def _takes_two(activation: Any) -> bool:
    """A second parameter with a default, as in `jax.nn.leaky_relu`, is no place for sums."""
    try:
        parameters = signature(activation).parameters.values()
    except (TypeError, ValueError):
        return callable(activation)
    is_open = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return is_open or sum(each.default is each.empty for each in parameters) >= 2


def matmul_gated(
    a: Any, pair: tuple[Any, ...], terms: Mapping[str, Any], options: Options
) -> jax.Array:
    check_pair(pair, terms, options)
    (a, gate, labels), (_, up, _) = [matmul_labels(a, weight, options) for weight in pair]
    return multiply_gated(a, (gate, up), labels, terms, options)


def multiply_gated(
    a: Operand,
    pair: tuple[Operand, Operand],
    labels: Labels,
    terms: Mapping[str, Any],
    options: Options,
    groups: Groups | None = None,
) -> jax.Array:
    """`terms` has the up weight's bias as "up_bias"."""
    activation = options.activation
    # Each half is described as a product of its own, whose types an activation may widen.
    single = options._replace(activation=lambda sums: activate(activation, sums, sums))
    shared = {name: term for name, term in terms.items() if name not in ("bias", "up_bias")}
    halves = [
        describe(a, weight, labels, shared | bias, single, groups=groups)
        for weight, name in zip(pair, ("bias", "up_bias"), strict=True)
        for bias in [{"bias": terms[name]} if name in terms else {}]
    ]
    (spec, inputs, result_dtype), (up_spec, up_inputs, _) = halves
    try:
        if getattr(pair[0], "permutation", None) is not None:
            raise NotFusable("each weight has its own order of the contracted axis")
        return bind_fused(*_joined(spec, inputs, up_spec, up_inputs, activation), result_dtype)
    except NotFusable as reason:
        with finished_after_kernel(reason):
            sums = before_activation(spec, inputs), before_activation(up_spec, up_inputs)
            return spec.rounded(inputs, activate(activation, *sums), result_dtype)


def _joined(
    spec: Spec, inputs: Inputs, up_spec: Spec, up_inputs: Inputs, activation: Any
) -> tuple[Spec, Inputs]:
    assert spec.epilogue and up_spec.epilogue
    if (spec.sum_dtype, spec.epilogue.dtype) != (up_spec.sum_dtype, up_spec.epilogue.dtype):
        raise NotFusable("the two biases differ in type")
    names, labels, terms = spec.epilogue.term_names, spec.labels, inputs.terms
    if "bias" in up_spec.epilogue.term_names:
        place = up_spec.epilogue.term_names.index("bias")
        names, terms = (*names, "up_bias"), (*terms, up_inputs.terms[place])
        labels = labels._replace(terms=(*labels.terms, up_spec.labels.terms[place]))
    epilogue = replace(spec.epilogue, term_names=names, activation=activation, is_gate=True)
    joined = inputs._replace(terms=terms, up=up_inputs.b)
    return replace(spec, labels=labels, epilogue=epilogue), joined
