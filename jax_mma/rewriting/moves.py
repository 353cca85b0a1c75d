"""Rules for the primitives that only rearrange, select, place or convert a weight.

A rule takes the equation, the weight and the other arguments, and returns the results. It raises
NeedsExpanding if the stored form cannot follow.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_mma.arrays.base import bits_of
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.arrays.view import NeedsExpanding
from jax_mma.compat import bind_equation
from jax_mma.rewriting.weight import Weight, is_wide_float

Results = Sequence[Weight | jax.Array]


def _transpose(equation: Any, weight: Weight) -> Results:
    return [weight.transposed(equation.params["permutation"])]


def _reshape(equation: Any, weight: Weight) -> Results:
    if equation.primitive is lax.reshape_p and equation.params["dimensions"]:
        weight = weight.transposed(equation.params["dimensions"])
    return [weight.reshaped(equation.outvars[0].aval.shape)]


def _broadcast_in_dim(equation: Any, weight: Weight) -> Results:
    """New axes are stored ones, so they repeat the compressed weight, as they would a dense one."""
    shape, kept = equation.outvars[0].aval.shape, equation.params["broadcast_dimensions"]
    own = dict(zip(kept, weight.shape, strict=True))
    repeated = [axis for axis, size in enumerate(shape) if own.get(axis, 1) != size]
    others = [axis for axis in range(len(shape)) if axis not in repeated]
    weight = weight.reshaped([shape[axis] for axis in others])
    if repeated:
        sizes = [shape[axis] for axis in repeated]
        weight = weight.map_leaves(lambda leaf: lax.broadcast(leaf, sizes)).with_leading_axes(sizes)
    return [weight.transposed([(repeated + others).index(axis) for axis in range(len(shape))])]


def _convert_element_type(equation: Any, weight: Weight) -> Results:
    """Kernels widen for themselves, and scaled codes need no second rounding."""
    dtype, stored = equation.outvars[0].aval.dtype, weight.stored
    if dtype != weight.dtype and not is_wide_float(dtype):
        raise NeedsExpanding(f"its new type, {dtype}, is no float of 16 bits or more")
    if isinstance(stored, SparseMatrix) and 8 < bits_of(dtype) <= bits_of(stored.dtype):
        stored = stored.with_values(stored.values.astype(dtype))
    return [replace(weight, stored=stored, dtype=dtype, weak_type=False)]


def _sliced(weight: Weight, axis: int, start: int, stop: int, step: int = 1) -> Weight:
    if (start, stop, step) == (0, weight.shape[axis], 1):
        return weight
    return weight.sliced(axis, lambda leaf, at: lax.slice_in_dim(leaf, start, stop, step, at))


def _slice(equation: Any, weight: Weight) -> Results:
    parameters = equation.params
    steps = parameters["strides"] or [1] * len(weight.shape)
    bounds = zip(parameters["start_indices"], parameters["limit_indices"], steps, strict=True)
    for axis, (start, stop, step) in enumerate(bounds):
        weight = _sliced(weight, axis, start, stop, step)
    return [weight.looked_up()]


def _rev(equation: Any, weight: Weight) -> Results:
    """A slice with a negative step ends in this."""
    for axis in equation.params["dimensions"]:
        if weight.shape[axis] > 1:
            weight = weight.sliced(axis, lambda leaf, at: lax.rev(leaf, [at]))
    return [weight]


def _split(equation: Any, weight: Weight) -> Results:
    """`unstack` too, whose results lack the axis."""
    axis = equation.params["axis"]
    sizes = [int(size) for size in equation.params.get("sizes", [1] * weight.shape[axis])]
    return [
        _sliced(weight, axis, stop - size, stop).reshaped(result.aval.shape).looked_up()
        for size, stop, result in zip(sizes, accumulate(sizes), equation.outvars, strict=True)
    ]


def _dynamic_slice(equation: Any, weight: Weight, *starts: jax.Array) -> Results:
    def pick(start: jax.Array, size: int, leaf: jax.Array, at: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(leaf, start, size, at, allow_negative_indices=False)

    for axis, (start, size) in enumerate(zip(starts, equation.params["slice_sizes"], strict=True)):
        if size != weight.shape[axis]:
            weight = weight.sliced(axis, partial(pick, start, size))
    return [weight.looked_up()]


def _gather(equation: Any, weight: Weight, starts: jax.Array) -> Results:
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    result = equation.outvars[0].aval
    cut = [axis for axis, size in enumerate(sizes) if size != weight.shape[axis]]
    indexed = [axis for axis in numbers.start_index_map if axis in cut] or numbers.start_index_map
    if numbers.operand_batching_dims or len(indexed) != 1 or sizes[indexed[0]] != 1:
        raise NeedsExpanding("it takes other things than single positions along one axis")
    [axis] = indexed
    for other in set(cut) - {axis}:
        weight = _sliced(weight, other, 0, sizes[other])

    starts = starts.astype(jnp.int32) if starts.dtype.itemsize < 4 else starts
    # Of all the starts, only this one can be other than zero once they are clamped.
    if len(numbers.start_index_map) > 1:
        starts = lax.index_in_dim(starts, numbers.start_index_map.index(axis), -1)
    given = lax.squeeze(starts, [-1])
    number = starts.dtype.type
    positions = lax.clamp(number(0), given, number(weight.shape[axis] - 1))

    taken = weight.taken(axis, positions)
    window = [size for each, size in enumerate(sizes) if each not in numbers.collapsed_slice_dims]
    batch = [each for each in range(result.ndim) if each not in numbers.offset_dims]
    order = [[*batch, *numbers.offset_dims].index(each) for each in range(result.ndim)]
    picked = taken.reshaped([*positions.shape, *window]).transposed(order).looked_up()
    if equation.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return [picked]
    is_inside, fill = lax.eq(positions, given), equation.params["fill_value"]
    if len(numbers.start_index_map) > 1:
        raise NeedsExpanding("it fills in for positions along several axes")
    if isinstance(picked, Weight):
        return [_nan_outside(picked, is_inside, fill)]
    sharding = jax.typeof(picked).sharding
    explicit = sharding if sharding.mesh.explicit_axes else None
    is_inside = lax.broadcast_in_dim(is_inside, picked.shape, batch, out_sharding=explicit)
    return [lax.select(is_inside, picked, lax.full_like(picked, fill))]


def _nan_outside(weight: Weight, is_inside: jax.Array, fill: Any) -> Weight:
    """NaN in a matrix's values or scales stands for the NaN that `jnp.take` would fill in."""

    def holds_nan(leaf: jax.Array) -> bool:
        return jnp.issubdtype(leaf.dtype, jnp.floating) and bits_of(leaf.dtype) >= 8

    def marked(leaf: jax.Array) -> jax.Array:
        keeps = jnp.expand_dims(is_inside, range(is_inside.ndim, leaf.ndim))
        return jnp.where(keeps, leaf, jnp.asarray(jnp.nan, leaf.dtype)) if holds_nan(leaf) else leaf

    if not np.isnan(fill) or not any(map(holds_nan, jax.tree.leaves(weight))):
        raise NeedsExpanding(f'positions out of range would need {fill} for it, unlike mode="clip"')
    return weight.map_leaves(marked)


def _on_each_leaf(equation: Any, weight: Weight) -> Results:
    return [weight.map_leaves(lambda leaf: bind_equation(equation, [leaf])[0])]


def _unchanged(equation: Any, weight: Weight) -> Results:
    return [weight]


def _pvary(equation: Any, weight: Weight) -> Results:
    def varying(leaf: jax.Array) -> jax.Array:
        missing = set(equation.params["axes"]) - jax.typeof(leaf).manual_axis_type.varying
        return lax.pcast(leaf, tuple(missing), to="varying")

    return [weight.map_leaves(varying)]


def placed(weight: Weight, sharding: Any, place: Callable[[jax.Array, Any], jax.Array]) -> Weight:
    """Where a weight lies changes no result, so a split that its leaves cannot have is left out."""
    if not isinstance(sharding, NamedSharding) or PartitionSpec.UNCONSTRAINED in sharding.spec:
        return weight
    try:
        return weight.map_leaves(place, weight.leaf_shardings(sharding))
    except NeedsExpanding:
        return weight


def _sharding_constraint(equation: Any, weight: Weight) -> Results:
    return [placed(weight, equation.params["sharding"], lax.with_sharding_constraint)]


def _reshard(equation: Any, weight: Weight) -> Results:
    return [placed(weight, equation.outvars[0].aval.sharding, jax.reshard)]


def _device_put(equation: Any, *values: Any) -> Results:
    def put(value: Any, device: Any) -> Any:
        if isinstance(value, Weight) and isinstance(device, NamedSharding):
            return placed(value, device, jax.device_put)
        return jax.device_put(value, device)

    return list(map(put, values, equation.params["devices"]))


def _optimization_barrier(equation: Any, *values: Any) -> Results:
    return lax.optimization_barrier(values)


RULES: dict[str, Callable[..., Results]] = {
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast_in_dim,
    "convert_element_type": _convert_element_type,
    "slice": _slice,
    "rev": _rev,
    "split": _split,
    "unstack": _split,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "copy": _unchanged,
    "name": _on_each_leaf,
    "stop_gradient": _on_each_leaf,
    "optimization_barrier": _optimization_barrier,
    "pvary": _pvary,
    "sharding_constraint": _sharding_constraint,
    "reshard": _reshard,
    "device_put": _device_put,
}
