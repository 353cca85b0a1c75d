"""Runs one device's share on every device of a mesh, with the collectives that the split needs."""

import hashlib
import re
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jax_mma.compat import with_named_sharding
from jax_mma.compiler.source import package_digest
from jax_mma.ops.call import multiply_on_device
from jax_mma.ops.finish import finish
from jax_mma.ops.spec import Inputs, Spec
from jax_mma.ops.split import Split, choose_split, pieces_of_labels
from jax_mma.runtime.device import Device


def _multiply_shard(spec: Spec, device: Device, split: Split, *leaves: jax.Array) -> jax.Array:
    inputs = spec.inputs(leaves)
    spec = replace(spec, result_spec=None)
    if not (split.summed or split.scattered):
        return multiply_on_device(spec, device, inputs)

    # The epilogue is not linear, so it waits for the whole sums, which travel unrounded.
    sums = multiply_on_device(spec.sums_only, device, Inputs(inputs.a, inputs.b))
    for label, axes in split.scattered.items():
        dimension = spec.labels.result.index(label)
        sums = lax.psum_scatter(sums, axes, scatter_dimension=dimension, tiled=True)
    return finish(spec, lax.psum(sums, split.summed), inputs.terms)


def multiply_on_explicit_mesh(
    spec: Spec, device: Device, result_sharding: NamedSharding, *leaves: jax.Array
) -> jax.Array:
    """The operands' types hold their shardings, so this needs no callback from the compiler."""
    mesh = result_sharding.mesh
    avals = spec.inputs([jax.typeof(leaf) for leaf in leaves])
    split = choose_split(spec.labels, avals, mesh.shape, result_sharding.spec)
    specs = split.leaf_specs(spec.labels, avals)
    with jax.sharding.use_abstract_mesh(mesh):  # type: ignore[arg-type]
        sharded = jax.shard_map(
            partial(_multiply_shard, spec, device, split),
            in_specs=tuple(specs),
            out_specs=split.result_spec(spec.labels.result),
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
        return jax.numpy.zeros(
            spec.result_shape(inputs), spec.result_dtype, out_sharding=result_sharding
        )

    rule, factors = _sharding_rule(spec, inputs)
    product.def_partition(
        partial(_partition, spec, device, mesh),
        decode_shardings=False,
        sharding_rule=rule,
        **factors,
    )
    # The program holds only the address of the callback. Where JAX leaves that out of its
    # persistent cache's key, two different products would share an entry unless something else told
    # them apart.
    identity = repr((spec, device.target, device.call_name, package_digest()))
    with set_xla_metadata(jax_mma=hashlib.sha256(identity.encode()).hexdigest()):
        return product(*leaves)


def _partition(
    spec: Spec, device: Device, outer_mesh: Any, mesh: Any, leaves: Any, result: Any
) -> tuple[Any, ...]:
    """`mesh` is empty inside a partly manual shard_map, and if no operand has a NamedSharding."""
    mesh = outer_mesh if mesh.empty else mesh
    # Shardings count only the axes that are not manual, but collectives all devices.
    free = {name: size for name, size in mesh.shape.items() if name not in mesh.manual_axes}
    sharding_mesh = AbstractMesh(tuple(free.values()), tuple(free))
    leaves, result = jax.tree.map(partial(with_named_sharding, sharding_mesh), (leaves, result))
    inputs = spec.inputs(leaves)
    split = choose_split(spec.labels, inputs, mesh.shape, result.sharding.spec)
    manual = AbstractMesh(
        mesh.axis_sizes, mesh.axis_names, (AxisType.Manual,) * len(mesh.axis_names)
    )

    def shard(*leaves: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(manual):
            return _multiply_shard(spec, device, split, *leaves)

    named = partial(NamedSharding, sharding_mesh)
    specs = split.leaf_specs(spec.labels, inputs)
    return mesh, shard, named(split.result_spec(spec.labels.result)), tuple(map(named, specs))


def _sharding_rule(spec: Spec, inputs: Inputs) -> tuple[str, dict[str, Any]]:
    """An einsum-like rule in which each label is its divisible part, times an indivisible rest."""
    pieces = pieces_of_labels(spec.labels, inputs)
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
    operands = ", ".join(map(array, spec.labels.of_leaves(inputs), shapes))
    rule = f"{operands} -> {array(spec.labels.result, spec.result_shape(inputs))}"
    # The rule must state the size of a factor that is nowhere a whole axis.
    whole = set(re.sub(r"\(.*?\)", "", rule).replace(",", " ").split())
    used = set(re.findall(r"\w+", rule))
    return rule, {
        "reduction_factors": tuple(label for label in spec.labels.contracted if label in used),
        "need_replication_factors": tuple(rests),
        **{factor: size for factor, size in (pieces | rests).items() if factor in used - whole},
    }
