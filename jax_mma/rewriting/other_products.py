"""Rules for `lax.ragged_dot`, and for jax_mma's own products of what was traced as an array."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_mma.arrays.view import NeedsExpanding
from jax_mma.arrays.viewed import Viewed
from jax_mma.ops.arguments import Options
from jax_mma.ops.groups import Groups
from jax_mma.ops.primitive import bind, finish_as_written, matmul_p
from jax_mma.ops.ragged_dot import groups_of
from jax_mma.ops.spec import Inputs, Spec
from jax_mma.ops.views import ViewedProduct, viewed_product
from jax_mma.rewriting.products import options_for
from jax_mma.rewriting.weight import Weight, is_weight


def _ragged_dot_general(equation: Any, lhs: Any, rhs: Any, sizes: jax.Array) -> list[jax.Array]:
    """Nothing is fused, because the function's own epilogue acts on the rows of no group too."""
    numbers = equation.params["ragged_dot_dimension_numbers"]
    contracted, (batch, _) = numbers.dot_dimension_numbers
    has_offset = equation.params["group_offset"] is not None
    if is_weight(lhs) or batch or has_offset or not numbers.rhs_group_dimensions:
        raise NeedsExpanding("only the groups of `lax.ragged_dot` can be compressed")
    [axis] = numbers.rhs_group_dimensions
    groups = groups_of(jnp.asarray(sizes), None, rhs.shape[axis])
    product = _in_groups(jnp.asarray(lhs), rhs, contracted, axis, groups)
    result = equation.outvars[0].aval
    options = options_for(equation, result.dtype, result.sharding)
    return [rhs.multiplied_in_groups(product, options).astype(result.dtype)]


def _in_groups(
    tokens: Any, weight: Weight, contracted: Sequence[Sequence[int]], axis: int, groups: Groups
) -> ViewedProduct:
    """The groups run along the weight's `axis`."""
    if tokens.ndim != 1 + len(contracted[0]) or 0 in contracted[0]:
        raise NeedsExpanding("the tokens are not along their first axis alone")
    others = [each for each in range(len(weight.shape)) if each != axis]
    expert = weight.transposed([axis, *others]).without_leading_axis()
    numbers = (contracted[0], [others.index(each) for each in contracted[1]]), ((), ())
    product = viewed_product(Viewed.of(tokens), expert, numbers)
    if product.b is not expert.stored:
        raise NeedsExpanding("a stored axis is only partly contracted")
    return product.in_groups(groups)


def _our_product(equation: Any, *leaves: Any) -> list[jax.Array]:
    """Its epilogue then follows the kernel. Outside rewrite, the call fuses it."""
    spec: Spec = equation.params["spec"]
    inputs = spec.inputs(leaves)
    operands = [each for each in (inputs.a, inputs.b, inputs.up) if is_weight(each)]
    if len(operands) != sum(map(is_weight, leaves)):
        raise NeedsExpanding("it is not an operand of the product")
    sharding = equation.outvars[0].aval.sharding
    options = Options(
        precision=spec.precision,
        preferred_element_type=spec.sum_dtype,
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
        backend=spec.backend,
    )
    sums = [_sums(spec, each, options) for each in inputs.each_product]
    return [finish_as_written(spec, inputs, sums)]


def _sums(spec: Spec, inputs: Inputs, options: Options) -> jax.Array:
    labels = spec.labels
    a: Any = inputs.a
    b: Any = inputs.b
    weight = b if is_weight(b) else a
    if not is_weight(weight):
        return bind(spec.sums_only, inputs)  # the dense half of a gate

    def axes_of(shared: str) -> tuple[list[int], list[int]]:
        return [labels.a.index(each) for each in shared], [labels.b.index(each) for each in shared]

    if inputs.groups:
        if is_weight(a) or not labels.selected or labels.selected not in labels.b:
            raise NeedsExpanding("only the groups of a ragged product can be compressed")
        axis = labels.b.index(labels.selected)
        product = _in_groups(a, b, axes_of(labels.contracted), axis, inputs.groups)
        return weight.multiplied_in_groups(product, options)

    batch = "".join(label for label in labels.result if label in labels.a and label in labels.b)
    free = "".join(label for label in labels.a + labels.b if label not in batch + labels.contracted)
    lhs, rhs = (each if is_weight(each) else Viewed.of(each) for each in (a, b))
    product = viewed_product(lhs, rhs, (axes_of(labels.contracted), axes_of(batch)))
    in_order = product.transposed([(batch + free).index(label) for label in labels.result])
    return weight.multiplied(in_order, options, None)


RULES: dict[str, Callable[..., list[jax.Array]]] = {
    "ragged_dot_general": _ragged_dot_general,
    matmul_p.name: _our_product,
}
