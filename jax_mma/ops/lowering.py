"""Lowers the primitive: finds the device, and then how the product is spread over devices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec

from jax_mma import compat
from jax_mma.arrays.base import StructuredMatrix
from jax_mma.arrays.quantized import Quantized
from jax_mma.isa.target import TARGETS
from jax_mma.ops.call import multiply_on_device
from jax_mma.ops.dtypes import is_narrow
from jax_mma.ops.reference import contract, contract_on_cpu
from jax_mma.ops.sharding import mesh_of, multiply_on_auto_mesh, multiply_on_explicit_mesh
from jax_mma.ops.spec import Spec
from jax_mma.plan.problem import Precision
from jax_mma.runtime import device as devices
from jax_mma.runtime.device import Device


def lower(platform: str, ctx: Any, *values: Any, spec: Spec, needs_devices: Any) -> Any:
    device = _device(platform, ctx, spec)
    leaves, avals = list(values), list(ctx.avals_in)
    spec, mismatched = _absorb_transposes(spec, leaves, avals)
    if device.target.vendor != "cpu" and (uncast := _absorb_cast(spec, leaves, avals)):
        # These operands are plain arrays, and a transpose may have come before the cast.
        spec, _ = _absorb_transposes(uncast, leaves, avals)
    implementation = _implementation(ctx, spec, device, avals)

    def multiply(*leaves: jax.Array) -> jax.Array:
        return implementation(*(x.mT if i in mismatched else x for i, x in enumerate(leaves)))

    return mlir.lower_fun(multiply, multiple_results=False)(ctx.replace(avals_in=avals), *leaves)


def _absorb_transposes(spec: Spec, values: list[Any], avals: list[Any]) -> tuple[Spec, list[int]]:
    """Reads `w.T` from `w`, by changing the labels, and `values` and `avals` in place.

    A custom call fixes its operands' layouts, so XLA would copy the transpose on every call. An
    operand's first plain array shows whether it was transposed, since the other forms only flip a
    flag. The returned list has the positions of its further plain arrays. The caller transposes
    those back to match, and XLA cancels that pair of transposes.
    """
    places = spec.inputs(range(len(avals)))
    mismatched: list[int] = []
    # A gate's two weights share their labels, so both are read from their sources or neither is.
    for side, names in (("a", ["a"]), ("b", ["b"] if places.up is None else ["b", "up"])):
        arrays = [_plain_arrays(getattr(places, name)) for name in names]
        if not all(arrays) or (ndim := avals[arrays[0][0]].ndim) < 2:
            continue
        sources = {own[0]: compat.source_of_transpose(values[own[0]]) for own in arrays}
        if any(order != _swapped(range(ndim)) for _, order in sources.values()):
            continue
        for first, (source, _) in sources.items():
            aval = avals[first]
            entries = PartitionSpec(*_swapped(tuple(aval.sharding.spec)))
            values[first] = source
            avals[first] = aval.update(
                shape=_swapped(aval.shape), sharding=aval.sharding.update(spec=entries)
            )
        swapped: dict[str, Any] = {side: "".join(_swapped(getattr(spec.labels, side)))}
        flipped = {name: _with_flags_flipped(getattr(places, name)) for name in names}
        places = places._replace(**flipped)
        labels = spec.labels._replace(**swapped)
        spec = replace(spec, labels=labels, structure=jax.tree.structure(places))
        mismatched += [place for own in arrays for place in own[1:]]
    return spec, mismatched


def _absorb_cast(spec: Spec, values: list[Any], avals: list[Any]) -> Spec | None:
    """Reads `w.astype(bf16)` from a float32 `w`, by changing `values` and `avals` in place.

    The returned spec has the kernel round the weight as it loads it, exactly as the cast would. The
    weight is the larger operand.
    """
    places: Any = spec.inputs(range(len(avals)))
    weights = [places.b] if places.up is None else [places.b, places.up]
    is_plain_bf16 = all(
        isinstance(place, int) and avals[place].dtype == jnp.bfloat16
        for place in (places.a, *weights)
    )
    if not is_plain_bf16 or spec.sum_dtype != jnp.float32 or spec.instruction:
        return None
    a_size, b_size = avals[places.a].size, avals[places.b].size
    if not (isinstance(a_size, int) and isinstance(b_size, int)):
        return None
    if a_size > b_size and places.up is None and places.groups is None:
        weights = [places.a]
    sources = {place: compat.float32_source_of_cast(values[place]) for place in weights}
    if any(source is None for source in sources.values()):
        return None
    for place, source in sources.items():
        values[place], avals[place] = source, avals[place].update(dtype=jnp.dtype(jnp.float32))
    return replace(spec, precision=Precision.BF16)


def _plain_arrays(places: Any) -> list[int]:
    """For an operand whose leaves are their own positions, those that `.T` has to move."""
    children = [places]
    if isinstance(places, Quantized):
        sides = places.scale, places.stored_zero_point, places.global_scale
        children = [places.codes, *sides]
    return [child for child in children if isinstance(child, int)]


def _with_flags_flipped(operand: Any) -> Any:
    def flipped(child: Any) -> Any:
        return child.mT if isinstance(child, StructuredMatrix) else child

    if not isinstance(operand, Quantized):
        return operand
    return operand.replace(
        values=flipped(operand.codes),
        zero_point=flipped(operand.stored_zero_point),
        uneven_block=operand.uneven_block[::-1],
    )


def _swapped(items: Sequence[Any]) -> tuple[Any, ...]:
    return (*items[:-2], items[-1], items[-2])


def _implementation(
    ctx: Any, spec: Spec, device: Device, avals: Sequence[Any]
) -> Callable[..., jax.Array]:
    mesh = mesh_of(avals)
    sharding = ctx.avals_out[0].sharding if mesh.explicit_axes else None
    if sharding is not None and not (mesh.auto_axes or mesh.manual_axes):
        return partial(multiply_on_explicit_mesh, spec, device, sharding)

    a, b, *_, groups = spec.inputs(avals)
    is_structured = any(isinstance(each, StructuredMatrix) for each in (a, b))
    plain = a.dtype == b.dtype and not is_structured and not groups
    if device.target.vendor == "cpu" and plain and not (is_narrow(a.dtype) or spec.needs_kernel):
        # XLA partitions its own product, and the program then needs no callback to be cached.
        return partial(_multiply_plainly, spec, sharding)

    if (count := compat.automatic_device_count(ctx)) > 1:
        known_mesh = AbstractMesh((count,), ("devices",)) if mesh.empty else mesh
        return partial(multiply_on_auto_mesh, spec, device, known_mesh, sharding)
    return lambda *leaves: multiply_on_device(spec, device, spec.inputs(leaves))


def _multiply_plainly(spec: Spec, sharding: Any, *leaves: jax.Array) -> jax.Array:
    inputs = spec.inputs(leaves)
    sums = (
        contract_on_cpu(spec, each) if sharding is None else contract(spec, each, sharding)
        for each in inputs.each_product
    )
    return spec.finish(inputs, *sums)


def _device(platform: str, ctx: Any, spec: Spec) -> Device:
    if platform == "cpu":
        return spec.stand_in or devices.with_vectors(Device(TARGETS["cpu"]), spec.cpu_vectors)
    gpu = _known_gpu(ctx, spec)
    if gpu is None or (gpu.target.name in TARGETS and devices.platform_of(gpu.target) != platform):
        return Device(devices.unknown_target(f"an unnamed device of {platform}"))
    if gpu.target.name in TARGETS:
        devices.register_call(platform)
    return gpu


def _known_gpu(ctx: Any, spec: Spec) -> Device | None:
    if spec.stand_in:
        return Device(spec.stand_in.target, kind=spec.stand_in.kind)
    assigned = compat.assigned_devices(ctx)
    if assigned and assigned[0].platform == "gpu":
        return devices.device_of(assigned[0])
    meshes = (jax.sharding.get_abstract_mesh(), mesh_of(ctx.avals_in))
    for described in (mesh.abstract_device for mesh in meshes):
        if described and described.platform == "gpu":
            return devices.device_of_kind(described.device_kind, described.num_cores)
    return next(map(devices.device_of, devices.local_gpus()), None)
