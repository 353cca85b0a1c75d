"""Lowers the primitive: finds the device, and then how the product is spread over devices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_mma.arrays.base import StructuredMatrix
from jax_mma.isa.target import TARGETS
from jax_mma.ops.call import multiply_in_jax, multiply_on_device
from jax_mma.ops.finish import finish
from jax_mma.ops.primitive import matmul_p
from jax_mma.ops.reference import contract
from jax_mma.ops.sharding import multiply_on_auto_mesh, multiply_on_explicit_mesh
from jax_mma.ops.spec import Inputs, Spec
from jax_mma.ops.split import mesh_of
from jax_mma.ops.transposes import absorb_transposes
from jax_mma.runtime import device as devices
from jax_mma.runtime.device import Device


def _lower(platform: str, ctx: Any, *values: Any, spec: Spec, needs_devices: Any) -> Any:
    device = _device(platform, ctx, spec)
    spec, leaves, avals, match_scales = absorb_transposes(spec, values, ctx.avals_in)
    multiply = _implementation(ctx, spec, device, avals)
    lower = mlir.lower_fun(lambda *each: multiply(*match_scales(each)), multiple_results=False)
    return lower(ctx.replace(avals_in=avals), *leaves)


def _implementation(
    ctx: Any, spec: Spec, device: Device, avals: Sequence[Any]
) -> Callable[..., jax.Array]:
    mesh = mesh_of(avals)
    sharding = ctx.avals_out[0].sharding if mesh.explicit_axes else None
    inputs = spec.inputs(avals)
    plain = not any(isinstance(each, StructuredMatrix) for each in (inputs.a, inputs.b))
    count = _automatic_devices(ctx.module_context.axis_context)
    if sharding is not None and not (mesh.auto_axes or mesh.manual_axes):
        return partial(multiply_on_explicit_mesh, spec, device, sharding)
    same_types = inputs.a.dtype == inputs.b.dtype
    if device.target.vendor == "cpu" and plain and same_types and not spec.options.needs_kernel:
        # XLA partitions its own product, and the program then needs no callback to be cached.
        return partial(_multiply_plainly, spec, sharding)
    if count > 1:
        known_mesh = AbstractMesh((count,), ("devices",)) if mesh.empty else mesh
        return partial(multiply_on_auto_mesh, spec, device, known_mesh, sharding)
    return lambda *leaves: multiply_on_device(spec, device, spec.inputs(leaves))


def _multiply_plainly(spec: Spec, sharding: Any, *leaves: jax.Array) -> jax.Array:
    inputs = spec.inputs(leaves)
    if sharding is not None:
        return multiply_in_jax(spec, inputs, sharding)
    return finish(spec, _dense_sums_on_cpu(spec, inputs), inputs.terms)


def _dense_sums_on_cpu(spec: Spec, inputs: Inputs) -> jax.Array:
    """XLA's fast bf16 code needs two rows, and for one it converts the weight to f32."""
    labels = spec.labels
    operands: list[Any] = [inputs.a, inputs.b]
    sizes = labels.sizes(inputs)
    own = [labels.a, labels.b]
    vectors = [
        side
        for side in (0, 1)
        if all(sizes[label] == 1 for label in own[side] if label not in own[1 - side])
    ]
    pair = labels.unused() if inputs.a.dtype == jnp.bfloat16 and len(vectors) == 1 else ""
    if pair:
        [side] = vectors
        operands[side], own[side] = jnp.stack([operands[side]] * 2), pair + own[side]
    subscripts = f"{own[0]},{own[1]}->{pair}{labels.result}"
    sums = contract(subscripts, operands[0], operands[1], spec.sum_dtype, spec.options.precision)
    return sums[0] if pair else sums


def _automatic_devices(axis_context: Any) -> int:
    """Among how many devices XLA's partitioner will divide this code."""
    if not isinstance(axis_context, mlir.SPMDAxisContext):
        return axis_context.num_devices
    count = axis_context.mesh.size
    for axis in axis_context.manual_axes:
        count //= axis_context.mesh.shape[axis]
    return count


def _device(platform: str, ctx: Any, spec: Spec) -> Device:
    if platform == "cpu":
        return spec.options.stand_in or Device(TARGETS["cpu"])
    gpu = _known_gpu(ctx, spec)
    if gpu is None or (gpu.target.name in TARGETS and devices.platform_of(gpu.target) != platform):
        return Device(devices.unknown_target(f"an unnamed device of {platform}"))
    if gpu.target.name in TARGETS:
        devices.register_call(platform)
    return gpu


def _known_gpu(ctx: Any, spec: Spec) -> Device | None:
    if spec.options.stand_in:
        return Device(spec.options.stand_in.target)
    assigned = getattr(ctx.module_context.axis_context, "device_assignment", None)
    if assigned and assigned[0].platform == "gpu":
        return devices.device_of(assigned[0])
    meshes = (jax.sharding.get_abstract_mesh(), mesh_of(ctx.avals_in))
    for described in (mesh.abstract_device for mesh in meshes):
        if described and described.platform == "gpu":
            return devices.device_of_kind(described.device_kind, described.num_cores)
    return next(map(devices.device_of, devices.local_gpus()), None)


# Not cacheable, because a cached rule is lowered as a function and cannot see its operands' origin.
mlir.register_lowering(matmul_p, partial(_lower, "this platform"), cacheable=False)
for _platform in ("cpu", "cuda", "rocm"):
    mlir.register_lowering(matmul_p, partial(_lower, _platform), _platform, cacheable=False)
