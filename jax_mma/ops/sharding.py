"""Divides a product among the devices of a mesh, and adds the collectives that this needs."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jax_mma.arrays.base import leaf_axes, todense
from jax_mma.arrays.placement import MeshAxes, mesh_axes, padded_axis
from jax_mma.arrays.quantized import Quantized
from jax_mma.compat import with_named_sharding
from jax_mma.compiler.source import package_digest
from jax_mma.ops.call import multiply_on_device
from jax_mma.ops.spec import Inputs, Labels, Spec, values_of
from jax_mma.runtime.device import Device


@dataclass(frozen=True)
class Partition:
    """The mesh axes that divide each label. No mesh axis divides two labels."""

    multiplied: Mapping[str, MeshAxes]  # while the operands are multiplied
    scattered: Mapping[str, MeshAxes]  # further, by a reduce-scatter of the partial sums
    summed: MeshAxes  # the axes of the all-reduce that remains
    mesh_shape: Mapping[Any, int]

    def shards(self, label: str | None) -> int:
        return prod(self.mesh_shape[axis] for axis in self.multiplied.get(label or "", ()))

    def operand_spec(self, labels: Sequence[str | None], leaf: Any) -> PartitionSpec:
        """Scales stay whole along an axis on which the shards would not have whole groups."""
        return PartitionSpec(
            *(
                self.multiplied.get(label) if label and size % self.shards(label) == 0 else None
                for label, size in zip(labels, leaf.shape, strict=True)
            )
        )

    def result_spec(self, labels: Sequence[str | None]) -> PartitionSpec:
        def axes(label: str) -> MeshAxes | None:
            return self.multiplied.get(label, ()) + self.scattered.get(label, ()) or None

        return PartitionSpec(*(axes(label or "") for label in labels))

    def leaf_specs(self, labels: Labels, inputs: Inputs) -> list[PartitionSpec]:
        leaves, structure = jax.tree.flatten(inputs)
        terms = jax.tree.unflatten(structure, range(len(leaves))).terms
        return [
            self.result_spec(own) if place in terms else self.operand_spec(own, leaves[place])
            for place, own in enumerate(_leaf_labels(labels, inputs))
        ]


def _leaf_labels(labels: Labels, inputs: Inputs) -> list[tuple[str | None, ...]]:
    """As `of_leaves`, but with None where scales are broadcast or end in a short block."""
    each_leaf = iter(labels.of_leaves(inputs))
    result = []
    for operand in (inputs.a, inputs.b, *inputs.terms, inputs.up):
        result += [next(each_leaf) for _ in jax.tree.leaves(values_of(operand))]
        if isinstance(operand, Quantized):
            uneven = ((None,) * operand.ndim + operand.uneven_block)[2:]
            sides = (operand.scale, operand.stored_zero_point, operand.global_scale)
            for side in (each for each in sides if each is not None):
                short = [
                    bool(uneven[axis]) or axis == padded_axis(side) for axis in range(side.ndim)
                ]
                [leaf], [own] = jax.tree.leaves(side), leaf_axes(side)
                axes = zip(next(each_leaf), leaf.shape, own, strict=True)
                result.append(tuple(None if n == 1 or short[at or 0] else x for x, n, at in axes))
    return [*result, *each_leaf]


def _pieces_of_labels(labels: Labels, inputs: Inputs) -> dict[str, int]:
    """Into how many equal parts, of whole blocks and groups, each label can be cut."""
    pieces = dict.fromkeys(labels.a + labels.b + labels.ragged, 0)
    for leaf, own in zip(jax.tree.leaves(inputs), _leaf_labels(labels, inputs), strict=True):
        for size, label in zip(leaf.shape, own, strict=True):
            if label and isinstance(size, int):  # A symbolic size is left to JAX's own checks.
                pieces[label] = gcd(pieces[label], size)
    for operand, own_labels in ((inputs.a, labels.a), (inputs.b, labels.b)):
        if (axis := padded_axis(operand)) is not None:
            pieces[own_labels[axis]] = 1
    return pieces


def _choose_partition(
    labels: Labels, inputs: Inputs, mesh_shape: Mapping[Any, int], result_spec: PartitionSpec | None
) -> Partition:
    """Divides the labels so that little of `inputs` has to move. Terms follow the result."""
    # A shard may cut a group of scales, which is far cheaper than gathering the values.
    values = inputs._replace(a=values_of(inputs.a), b=values_of(inputs.b), up=None)
    pieces = _pieces_of_labels(labels, values)
    wanted: dict[str, MeshAxes] = {}
    if result_spec is not None:
        wanted = dict(zip(labels.result, mesh_axes(result_spec, len(labels.result)), strict=True))

    multiplied: dict[str, MeshAxes] = {}
    for label, axes in _candidate_splits(labels, inputs, wanted):
        taken = {axis for each in multiplied.values() for axis in each}
        free = tuple(axis for axis in axes if axis not in taken)
        if (
            free
            and label not in multiplied
            and pieces[label] % prod(map(mesh_shape.__getitem__, free)) == 0
        ):
            multiplied[label] = free

    summed = [axis for label in labels.contracted for axis in multiplied.get(label, ())]
    scattered = {}
    for label, axes in wanted.items():
        have = multiplied.get(label, ())
        further = axes[len(have) :]
        whole = pieces[label] % prod(map(mesh_shape.__getitem__, axes)) == 0
        # The epilogue finds a token's group by its place, so ragged tokens are not scattered.
        if label in labels.ragged:
            continue
        if further and whole and axes[: len(have)] == have and set(further) <= set(summed):
            scattered[label] = further
            summed = [axis for axis in summed if axis not in further]
    return Partition(multiplied, scattered, tuple(summed), mesh_shape)


def _candidate_splits(
    labels: Labels, inputs: Inputs, wanted: Mapping[str, MeshAxes]
) -> Iterator[tuple[str, MeshAxes]]:
    """Pairs labels with mesh axes that could divide them, starting with what moves least data."""
    leaves, leaf_labels = jax.tree.leaves(inputs), labels.of_leaves(inputs)
    a, b = (
        {
            label: axes
            for label, axes in zip(leaf_labels[i], _mesh_axes_of(leaves[i]), strict=True)
            if label and axes
        }
        for i in (0, len(jax.tree.leaves(inputs.a)))  # the values, not the indices or scales
    )
    held = [*a.items(), *b.items()]
    # Experts hold far more than the tokens, so they stay where they are.
    yield from (each for each in [*held, *wanted.items()] if each[0] == labels.ragged[:1])
    yield from ((label, axes) for label, axes in a.items() if b.get(label) == axes)
    yield from ((label, axes) for label, axes in held if wanted.get(label) == axes)
    yield from ((label, axes) for label, axes in held if label in labels.result)
    yield from reversed(held)  # Contracted axes remain. b's come first, as it is the weight.
    yield from wanted.items()


def _mesh_axes_of(leaf: Any) -> list[MeshAxes]:
    sharding = getattr(leaf, "sharding", None)
    spec = sharding.spec if isinstance(sharding, NamedSharding) else PartitionSpec()
    return mesh_axes(spec, len(leaf.shape))


def mesh_of(avals: Sequence[Any]) -> Any:
    """The abstract mesh of a call, which is empty if nothing says what it is."""
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals))
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def explicit_result_sharding(
    labels: Labels, inputs: Inputs, result_spec: PartitionSpec | None
) -> NamedSharding | None:
    """The sharding in the result's type. None unless the mesh has Explicit axes."""
    mesh = mesh_of(jax.tree.leaves(inputs))
    if not mesh.explicit_axes:
        return None
    if result_spec is None:
        result_spec = _choose_partition(labels, inputs, mesh.shape, None).result_spec(labels.result)
    return NamedSharding(
        mesh, PartitionSpec(*(each or None for each in mesh_axes(result_spec, len(labels.result))))
    )


def _with_own_scales(operand: Any, whole: Any, labels: str, partition: Partition) -> Any:
    """A shard of `whole` that holds only the scales of its own values.

    Where the shards cut groups, each got all the scales. It then takes its own, in groups that are
    small enough for every shard to begin with one.
    """
    if not isinstance(whole, Quantized):
        return operand
    uneven = list(((None,) * whole.ndim + whole.uneven_block)[2:])
    for axis, label in enumerate(labels):
        count, size = whole.scale.shape[axis], operand.shape[axis]
        # Zero points are also whole where shards would cut their bytes.
        sides = {"scale": operand.scale, "zero_point": operand.stored_zero_point}
        uncut = {name: x for name, x in sides.items() if x is not None and x.shape[axis] == count}
        if count == 1 or size == whole.shape[axis] or not uncut:
            continue
        old = whole.block_shape[axis]
        new = gcd(old, size)
        start = lax.axis_index(partition.multiplied[label]) * size
        groups = (start + jnp.arange(0, size, new, dtype=jnp.int32)) // old
        own = {name: jnp.take(todense(x), groups, axis, mode="clip") for name, x in uncut.items()}
        operand, uneven[axis] = operand.replace(**own), None
    return operand.replace(uneven_block=(None, None, *uneven)[-2:])


def _multiply_shard(
    spec: Spec, device: Device, partition: Partition, whole: Inputs, *leaves: jax.Array
) -> jax.Array:
    labels, inputs = spec.labels, spec.inputs(leaves)
    inputs = inputs._replace(
        a=_with_own_scales(inputs.a, whole.a, labels.a, partition),
        b=_with_own_scales(inputs.b, whole.b, labels.b, partition),
        up=_with_own_scales(inputs.up, whole.up, labels.b, partition),
    )
    if inputs.groups and (token_axes := partition.multiplied.get(labels.ragged[1])):
        count, tokens = (labels.sizes(each)[labels.ragged[1]] for each in (inputs, whole))
        own = inputs.groups.among(lax.axis_index(token_axes) * count, count, tokens)
        inputs = inputs._replace(groups=own)
    spec = replace(spec, result_spec=None)

    def whole_sums(operands: Inputs) -> jax.Array:
        sums = multiply_on_device(spec.sums_only, device, operands)
        for label, axes in partition.scattered.items():
            dimension = labels.result.index(label)
            sums = lax.psum_scatter(sums, axes, scatter_dimension=dimension, tiled=True)
        return lax.psum(sums, partition.summed)

    if partition.summed or partition.scattered:
        # The epilogue is not linear, so it waits for the whole sums, which travel unrounded.
        result = spec.finish(inputs, *map(whole_sums, inputs.each_product))
    else:
        result = multiply_on_device(spec, device, inputs)
    # Each shard of the groups has finished its own tokens, and has zeros for the others.
    return lax.psum(result, partition.multiplied.get(labels.selected, ()))


def multiply_on_explicit_mesh(
    spec: Spec, device: Device, result_sharding: NamedSharding, *leaves: jax.Array
) -> jax.Array:
    """The operands' types hold their shardings, so this needs no callback from the compiler."""
    mesh = result_sharding.mesh
    avals = spec.inputs([jax.typeof(leaf) for leaf in leaves])
    partition = _choose_partition(spec.labels, avals, mesh.shape, result_sharding.spec)
    specs = partition.leaf_specs(spec.labels, avals)
    with jax.sharding.use_abstract_mesh(mesh):  # type: ignore[arg-type]
        sharded = jax.shard_map(
            partial(_multiply_shard, spec, device, partition, avals),
            in_specs=tuple(specs),
            out_specs=partition.result_spec(spec.labels.result),
            check_vma=False,
        )
        result = sharded(*map(jax.sharding.reshard, leaves, specs))
        return jax.sharding.reshard(result, result_sharding.spec)


def multiply_on_auto_mesh(
    spec: Spec, device: Device, mesh: Any, result_sharding: NamedSharding | None, *leaves: jax.Array
) -> jax.Array:
    """XLA propagates shardings by our rule, and then calls back for the code of one shard."""
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    inputs = spec.inputs(shapes)

    @custom_partitioning
    def product(*leaves: jax.Array) -> jax.Array:
        # Only its type is used: with several devices, XLA always asks `partition` for the code.
        return jnp.zeros(spec.result_shape(inputs), spec.result_dtype, out_sharding=result_sharding)

    rule, factors = _sharding_rule(spec, inputs)
    product.def_partition(
        partial(_partition_for_xla, spec, device, mesh),
        decode_shardings=False,
        sharding_rule=rule,
        **factors,
    )
    # The program holds only the address of the callback. Where JAX leaves that out of its
    # persistent cache's key, two different products would share an entry unless something else told
    # them apart.
    identity = repr((spec, device.target, device.call_name, device.kind, package_digest()))
    with set_xla_metadata(jax_mma=hashlib.sha256(identity.encode()).hexdigest()):
        return product(*leaves)


def _partition_for_xla(
    spec: Spec, device: Device, outer_mesh: Any, mesh: Any, leaves: Any, result: Any
) -> tuple[Any, ...]:
    """`mesh` is empty inside a partly manual shard_map, and if no operand has a NamedSharding."""
    mesh = outer_mesh if mesh.empty else mesh
    # Shardings count only the axes that are not manual, but collectives all devices.
    free = {name: size for name, size in mesh.shape.items() if name not in mesh.manual_axes}
    sharding_mesh = AbstractMesh(tuple(free.values()), tuple(free))
    leaves, result = jax.tree.map(partial(with_named_sharding, sharding_mesh), (leaves, result))
    inputs = spec.inputs(leaves)
    partition = _choose_partition(spec.labels, inputs, mesh.shape, result.sharding.spec)
    manual = AbstractMesh(
        mesh.axis_sizes, mesh.axis_names, (AxisType.Manual,) * len(mesh.axis_names)
    )

    def shard(*leaves: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(manual):
            return _multiply_shard(spec, device, partition, inputs, *leaves)

    named = partial(NamedSharding, sharding_mesh)
    specs = partition.leaf_specs(spec.labels, inputs)
    return mesh, shard, named(partition.result_spec(spec.labels.result)), tuple(map(named, specs))


def _sharding_rule(spec: Spec, inputs: Inputs) -> tuple[str, dict[str, Any]]:
    """An einsum-like rule in which each label is its divisible part, times an indivisible rest."""
    pieces = _pieces_of_labels(spec.labels, inputs)
    rests: dict[str, int] = {}

    def axis(label: str | None, size: int) -> str:
        if label and size == pieces[label]:
            return label
        divisible = pieces[label] if label else 1
        rest = f"rest{len(rests)}"
        rests[rest] = size // divisible
        return f"({label} {rest})" if divisible > 1 else rest

    def array(labels: Any, shape: tuple[int, ...]) -> str:
        return " ".join(map(axis, labels, shape))

    shapes = [leaf.shape for leaf in jax.tree.leaves(inputs)]
    operands = ", ".join(map(array, _leaf_labels(spec.labels, inputs), shapes))
    rule = f"{operands} -> {array(spec.labels.result, spec.result_shape(inputs))}"
    # The rule must state the size of a factor that is nowhere a whole axis.
    whole = set(re.sub(r"\(.*?\)", "", rule).replace(",", " ").split())
    used = dict.fromkeys(re.findall(r"\w+", rule))  # XLA wants factors in the order of their use.
    summed = spec.labels.contracted + spec.labels.selected
    return rule, {
        "reduction_factors": tuple(factor for factor in used if factor in set(summed)),
        "need_replication_factors": tuple(rests),
        **{
            factor: size
            for factor, size in (pieces | rests).items()
            if factor in used.keys() - whole
        },
    }
