"""The one primitive, and its rules. Its operands are the leaves of Inputs.

Write it as Y = E(S(A, B), T). S contracts the operands A and B into sums, and the elementwise
epilogue E combines each sum with the terms T. Every rule below binds the primitive again, with
other labels or operands, so the rules compose with each other to any depth. A gate is
E(S(A, B), S(A, B_up), T), and groups only leave products out of S, which stays linear.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jax_mma import compat
from jax_mma.arrays.base import StructuredMatrix
from jax_mma.arrays.convert import saturates
from jax_mma.ops.dtypes import is_narrow
from jax_mma.ops.epilogue import activate
from jax_mma.ops.lowering import lower
from jax_mma.ops.scales import split_outer_scales
from jax_mma.ops.sharding import explicit_result_sharding, mesh_of
from jax_mma.ops.spec import Inputs, Labels, Spec

matmul_p = Primitive("jax_mma_matmul")


def bind(spec: Spec, inputs: Inputs) -> jax.Array:
    leaves, structure = jax.tree.flatten(inputs)
    leaves = vary_alike(leaves)
    mesh = mesh_of([jax.typeof(leaf) for leaf in leaves])
    all_explicit = mesh.explicit_axes and not (mesh.auto_axes or mesh.manual_axes)
    all_manual = mesh.manual_axes and not (mesh.auto_axes or mesh.explicit_axes)
    needs_devices = None if all_explicit or all_manual else compat.request_for_devices()
    return matmul_p.bind(
        *leaves, spec=replace(spec, structure=structure), needs_devices=needs_devices
    )


def vary_alike(arrays: list[Any]) -> list[Any]:
    """Inside shard_map, marks every array as varying along all the axes that any of them does."""
    manual_types = [jax.typeof(array).manual_axis_type for array in arrays]
    if any(each.unreduced for each in manual_types):
        raise ValueError("Cannot multiply or add an unreduced array. Call `lax.psum` on it first.")
    varying = [each.varying for each in manual_types]
    union = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(union - axes), to="varying") if axes != union else array
        for array, axes in zip(arrays, varying, strict=True)
    ]


def result_aval(spec: Spec, inputs: Inputs) -> Any:
    """The result's JAX type, from those of the inputs."""
    avals = jax.tree.leaves(inputs)
    shape = spec.result_shape(inputs)
    sharding = explicit_result_sharding(spec.labels, inputs, spec.result_spec)
    sharding = sharding or NamedSharding(mesh_of(avals), PartitionSpec(*[None] * len(shape)))
    return avals[0].update(shape=shape, dtype=spec.result_dtype, weak_type=False, sharding=sharding)


def products_saveable(primitive: Primitive, *_: Any, **__: Any) -> bool:
    """A `jax.checkpoint` policy that saves jax_mma's products, and those of `lax.dot_general`."""
    return primitive in (matmul_p, lax.dot_general_p)


@lru_cache(maxsize=1024)
def _compiled(spec: Spec) -> Callable[..., jax.Array]:
    def jax_mma_matmul(*leaves: jax.Array) -> jax.Array:
        return bind(spec, spec.inputs(leaves))

    return jax.jit(jax_mma_matmul)


def _eager(*leaves: jax.Array, spec: Spec, needs_devices: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(spec)(*leaves)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, spec: Spec, needs_devices: Any
) -> tuple[jax.Array, Any]:
    """With ' for a tangent, S' = S(A', B) + S(A, B').

    S is linear in each float leaf of an operand, be it values or scales, so each such leaf that has
    a tangent adds one product. Where there is an epilogue, JAX differentiates E(S, T) as the caller
    wrote it, and so comes back here for S alone.
    """
    moving = {
        index: tangent
        for index, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }
    if not moving:
        result = bind(spec, spec.inputs(primals))
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())

    epilogue = spec.epilogue
    if epilogue or saturates(spec.result_dtype):
        moved = {index: primals[index] for index in moving}
        result, tangent = jax.jvp(partial(_unfused, spec, primals), (moved,), (moving,))
        only_adds = epilogue and not epilogue.activation and {"bias", "c"} >= {*epilogue.term_names}
        if only_adds and not saturates(spec.result_dtype):
            # Y' = S' + T' does not need S, so Y can still come from one kernel.
            result = bind(spec, spec.inputs(primals))
        return result, tangent

    result = bind(spec, spec.inputs(primals))
    spec = replace(spec, result_spec=_explicit_spec_of(jax.typeof(result)))
    products = [bind(spec, _with_leaves(spec, primals, {i: moving[i]})) for i in moving]
    return result, reduce(jnp.add, products)


def _transpose(cotangent: Any, *leaves: Any, spec: Spec, needs_devices: Any) -> list[Any]:
    """With G for the cotangent of S, that of A is S(G, B), and that of B is S(G, A).

    Such a backward product contracts the axes that G shares with the other operand alone, which
    takes only a change of labels. It gives the gradient of a dense matrix. For a sparse or
    quantized operand, JAX carries that back to the leaf through `todense`.
    """
    unknown = {i: leaf.aval for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)}
    if type(cotangent) is ad.Zero:
        return [None] * len(leaves)
    if spec.epilogue:
        # This comes not from grad, but from linear_transpose, a solver or the user's own JVP rule.
        function = partial(_unfused, spec, leaves)
        if "beta" in spec.epilogue.term_names:
            # The test for NaN in c has no transpose, but a linear function is its own derivative.
            transposed = jax.vjp(function, jax.tree.map(ad.zeros_like_aval, unknown))[1]
        else:
            transposed = jax.linear_transpose(function, unknown)
        [by_leaf] = transposed(cotangent)
        return [by_leaf.get(index) for index in range(len(leaves))]

    [(linear, aval)] = unknown.items()
    inputs: Any = _with_leaves(spec, leaves, unknown)
    own, other = ("a", "b") if linear < len(jax.tree.leaves(inputs.a)) else ("b", "a")

    def dense_form(leaf: Any) -> jax.Array:
        return getattr(_with_leaves(spec, leaves, {linear: leaf}), own).todense()

    labels = spec.labels
    structured = isinstance(getattr(inputs, own), StructuredMatrix)
    dense = jax.make_jaxpr(dense_form)(aval).out_avals[0] if structured else aval
    backward = replace(
        spec,
        labels=labels._replace(
            a=labels.result, b=getattr(labels, other), result=getattr(labels, own)
        ),
        # The primitive would saturate a narrow gradient, where JAX expects a plain conversion.
        result_dtype=spec.sum_dtype if is_narrow(dense.dtype) else dense.dtype,
        result_spec=_explicit_spec_of(dense),
        cotangent_dtype=None,
        backward=True,
        instruction=None,
        pin=None if spec.pin is None else (),
    )
    # Scales that followed the sums come before the backward product, which contracts along them.
    factor, scales = split_outer_scales(getattr(inputs, other), backward.labels.b, labels.kept)
    for scale, scale_labels in scales:
        scale = spec.beside(cotangent, inputs, scale.astype(spec.sum_dtype), scale_labels)
        cotangent = cotangent.astype(spec.sum_dtype) * scale
    if spec.cotangent_dtype is not None:
        cotangent = cotangent.astype(spec.cotangent_dtype)
    gradient = bind(backward, Inputs(cotangent, factor, groups=inputs.groups)).astype(dense.dtype)
    if structured:
        [gradient] = jax.linear_transpose(dense_form, aval)(gradient)
    return [gradient if index == linear else None for index in range(len(leaves))]


def _unfused(spec: Spec, leaves: Sequence[Any], replaced: dict[int, Any]) -> jax.Array:
    """S followed by the caller's own functions, as a function of some of the leaves."""
    inputs = _with_leaves(spec, leaves, replaced)
    sums = [bind(spec.sums_only, each) for each in inputs.each_product]
    return finish_as_written(spec, inputs, sums)


def finish_as_written(spec: Spec, inputs: Inputs, sums: Sequence[jax.Array]) -> jax.Array:
    """E by the caller's own functions, so that its derivative follows their custom rules."""
    if not spec.epilogue:
        return spec.finish(inputs, *sums)
    values = spec.with_terms(inputs, sums)
    return spec.rounded(inputs, activate(spec.epilogue.activation, *values))


def _with_leaves(spec: Spec, leaves: Sequence[Any], replaced: dict[int, Any]) -> Inputs:
    return spec.inputs([replaced.get(index, leaf) for index, leaf in enumerate(leaves)])


def _explicit_spec_of(aval: Any) -> PartitionSpec | None:
    return aval.sharding.spec if aval.sharding.mesh.explicit_axes else None


def _batch(
    axis_data: Any,
    leaves: Sequence[Any],
    axes: Sequence[int | None],
    *,
    spec: Spec,
    needs_devices: Any,
) -> tuple[jax.Array, int | None]:
    """The mapped axis becomes one more label, so mapped tokens make one larger product."""
    inputs = spec.inputs(leaves)
    if all(axis is None for axis in axes):
        return bind(spec, inputs), None
    if inputs.groups:
        return _one_after_another(spec, leaves, axes), 0

    remaining_axes = iter(axes)
    arguments = [jax.tree.leaves(each) for each in (inputs.a, inputs.b, *inputs.terms, inputs.up)]
    argument_axes = [[next(remaining_axes) for _ in each] for each in arguments]
    mapped = [any(axis is not None for axis in each) for each in argument_axes]
    if inputs.up is not None:
        mapped[1] = mapped[-1] = mapped[1] or mapped[-1]  # The two weights share their labels.
    if not (mapped[0] or mapped[1]):
        # Only terms are mapped, but every label of the result must come from an operand.
        smaller = min((0, 1), key=lambda side: sum(leaf.size for leaf in arguments[side]))
        mapped[smaller if inputs.up is None else 0] = True

    def to_front(leaf: jax.Array, axis: int | None) -> jax.Array:
        return batching.bdim_at_front(leaf, axis, axis_data.size, axis_data.explicit_mesh_axis)

    new_leaves = [
        to_front(leaf, axis) if is_mapped else leaf
        for own, own_axes, is_mapped in zip(arguments, argument_axes, mapped, strict=True)
        for leaf, axis in zip(own, own_axes, strict=True)
    ]
    label = spec.labels.unused()
    old_labels = zip((spec.labels.a, spec.labels.b, *spec.labels.terms), mapped[:-1], strict=True)
    a, b, *terms = (label + own if is_mapped else own for own, is_mapped in old_labels)
    spec = replace(spec, labels=Labels(a, b, label + spec.labels.result, tuple(terms)))
    if spec.epilogue and spec.epilogue.activation:
        activation = jax.vmap(spec.epilogue.activation)
        spec = replace(spec, epilogue=replace(spec.epilogue, activation=activation))
    if spec.result_spec is not None:
        result_spec = PartitionSpec(axis_data.explicit_mesh_axis, *spec.result_spec)
        spec = replace(spec, result_spec=result_spec)
    return bind(spec, spec.inputs(new_leaves)), 0


def _one_after_another(spec: Spec, leaves: Sequence[Any], axes: Sequence[int | None]) -> jax.Array:
    """Tokens of several ragged products do not lie in consecutive groups, so they cannot merge."""
    mapped = {
        i: jnp.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    return lax.map(lambda each: bind(spec, _with_leaves(spec, leaves, each)), mapped)


matmul_p.def_abstract_eval(lambda *avals, spec, **_: result_aval(spec, spec.inputs(avals)))
matmul_p.def_impl(_eager)
ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
batching.fancy_primitive_batchers[matmul_p] = _batch
# A cacheable rule would be lowered as a function, and could not see where its operands come from.
mlir.register_lowering(matmul_p, partial(lower, "this platform"), cacheable=False)
for _platform in ("cpu", "cuda", "rocm"):
    mlir.register_lowering(matmul_p, partial(lower, _platform), _platform, cacheable=False)
