"""Between the host and the devices, a few tensors at a time."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import NDArray

from jax_mma.arrays.base import bits_of
from jax_mma.arrays.placement import shardings
from jax_mma.checkpoint.container import DType, Entry, Shape
from jax_mma.checkpoint.packing import as_numpy, pack
from jax_mma.compat import outside_any_trace

ShardingFor = Callable[[str, Shape], NamedSharding | None]

# How many tensors are read and converted while one is placed. It bounds the host's memory.
_READ_AHEAD = 2


def read_and_place(
    entries: Mapping[str, Entry], sharding_for: ShardingFor | None
) -> dict[str, Any]:
    """Only the calling thread places, because JAX's settings, such as x64, are per thread."""
    results = {}
    # Inside `jit` too, the results are arrays and not tracers.
    with outside_any_trace(), ThreadPoolExecutor(_READ_AHEAD) as pool:
        submissions = (pool.submit(entry.read) for entry in entries.values())
        reading = deque(islice(submissions, _READ_AHEAD))
        for name, entry in entries.items():
            tensor = reading.popleft().result()
            reading.extend(islice(submissions, 1))
            sharding = sharding_for(name, tensor.shape) if sharding_for else None
            # Waiting frees the host's copy before more tensors are read.
            results[name] = jax.block_until_ready(_place(name, entry, tensor, sharding))
    return results


def _place(name: str, entry: Entry, tensor: Any, sharding: NamedSharding | None) -> Any:
    if not isinstance(sharding, NamedSharding | None):
        raise TypeError(
            f"shardings gave a {type(sharding).__name__} for {name!r}. Give a NamedSharding, or "
            "None for the default device."
        )
    tensor = as_numpy(tensor)
    is_array = isinstance(tensor, np.ndarray)
    for leaf in jax.tree.leaves(tensor):
        if not _jax_holds(leaf.dtype):
            if is_array:
                return tensor
            raise entry.values.error(
                f"belongs to a matrix with {leaf.dtype} in it, which JAX would round. Turn on "
                "jax_enable_x64."
            )
    if sharding is None:
        return jax.tree.map(_put, tensor)
    try:
        if is_array:
            sharding.check_compatible_aval(tensor.shape)
            return _put(tensor, sharding)
        return jax.tree.map(_put, tensor, shardings(tensor, sharding))
    except ValueError as error:
        raise ValueError(
            f"Cannot shard {name!r}, of shape {tensor.shape}, by {sharding.spec}. {error}"
        ) from error


def _put(leaf: NDArray[Any], sharding: NamedSharding | None = None) -> jax.Array:
    if sharding is None:
        return jax.device_put(leaf, may_alias=True)
    # Unlike `device_put`, this does not make the hosts of a cluster compare their copies.
    with jax.transfer_guard_host_to_device("allow"):
        return jax.make_array_from_callback(leaf.shape, sharding, lambda index: leaf[index])


def fetch_packed(array: Any) -> NDArray[Any]:
    """`pack` for an array or Nibbles anywhere."""
    return pack(jax.tree.map(_fetch, array))


def _fetch(array: Any) -> NDArray[Any]:
    """It fetches a copy, because an array keeps its host value."""
    if not isinstance(array, jax.Array):
        return array
    is_on_cpu = [device.platform for device in array.devices()] == ["cpu"]
    is_view = is_on_cpu and bits_of(array.dtype) >= 8
    return jax.device_get(array if is_view else jax.device_put(array, may_alias=False))


def _jax_holds(dtype: DType) -> bool:
    return bits_of(dtype) != 6 and jax.dtypes.canonicalize_dtype(dtype) == dtype
