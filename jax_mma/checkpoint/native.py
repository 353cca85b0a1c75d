"""Our own format. Every later release must open each version in docs/file-format.md."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jax_mma.arrays.base import as_tuples, bits_of
from jax_mma.arrays.blocked import BlockedMatrix
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.checkpoint import matrices, packing
from jax_mma.checkpoint.container import (
    Entry,
    StoredTensor,
    TensorFile,
    UnwrittenTensor,
    tensor_error,
)
from jax_mma.checkpoint.placement import fetch_packed
from jax_mma.plan.problem import ceil_div

_METADATA_KEY = "jax_mma"
# The arrays of a Quantized, besides its values.
_ARRAYS = ("scale", "zero_point", "global_scale", "permutation")
# The fields that each version allows beside those that describe the values.
_FIELDS = {1: {"scale"}, 2: {*_ARRAYS, "block_shape", "fold"}}

Description = dict[str, Any]
Parts = dict[str, UnwrittenTensor]


def encode(tensors: Mapping[str, Any]) -> tuple[Parts, dict[str, str]]:
    """The tensors and the metadata of the file."""
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"save(path, tensors) takes a dict, not {type(tensors).__name__}. Give each tensor a "
            "name, as in {'weight': w}."
        )
    unwritten: Parts = {}
    descriptions = {}
    taken: set[str] = set()
    for name, tensor in _flattened(tensors, ""):
        _check_savable(name, tensor)
        if isinstance(tensor, Quantized | BlockedMatrix) or packing.is_packed(tensor.dtype):
            descriptions[name], parts = _encode_parts(name, tensor)
            parts = {f"{name}:{part}": each for part, each in parts.items()}
        else:
            parts = {name: _encode_array(tensor)}
        if twice := taken & {name, *parts}:
            raise ValueError(f"Two tensors would be stored as {min(twice)!r}. Rename one.")
        taken |= {name, *parts}
        unwritten |= parts
    # The lowest version, so that the most releases can read the file.
    fields = {field for each in descriptions.values() for field in each} & _FIELDS[max(_FIELDS)]
    version = min(version for version, allowed in _FIELDS.items() if fields <= allowed)
    manifest = {"version": version, "tensors": descriptions}
    return unwritten, {_METADATA_KEY: json.dumps(manifest, sort_keys=True)}


def _flattened(tensors: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tensors.items():
        # Flax numbers the modules of a list.
        if type(key) is not int and not isinstance(key, str):
            raise TypeError(f"A name must be a string or an integer, but one is {key!r}.")
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _check_savable(name: str, tensor: Any) -> None:
    if name == "__metadata__":
        raise TypeError("A name must be a string other than '__metadata__'. Rename that tensor.")
    if not isinstance(tensor, jax.Array | np.ndarray | np.generic | Quantized | BlockedMatrix):
        raise TypeError(
            f"{name!r} is a {type(tensor).__name__}, not an array, a SparseMatrix, a Quantized or "
            "a dict of those. Convert it, and give the items of a list names."
        )
    for leaf in jax.tree.leaves(tensor):
        if leaf.dtype.name not in packing.TYPES_BY_NAME:
            raise TypeError(
                f"{name!r} has the type {leaf.dtype}, which the format lacks. Convert it to one of "
                f"{', '.join(packing.TYPES_BY_NAME)}."
            )
    values = tensor.codes if isinstance(tensor, Quantized) else tensor
    if isinstance(values, SparseMatrix):
        values.check_leaves()
    if isinstance(tensor, Quantized):
        try:
            _quantized(values, _encode_parts(name, tensor)[0], _arrays_of(tensor))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The parts of {name!r} do not fit together, so `load` would refuse it. {error}"
            ) from error
        if tensor.permutation is not None and not _is_permutation(fetch_packed(tensor.permutation)):
            raise ValueError(
                f"The permutation of {name!r} is none, as after arithmetic on every leaf of a "
                "tree. Change only its scales."
            )


def _arrays_of(matrix: Quantized) -> dict[str, Any]:
    arrays = matrix.scale, matrix.stored_zero_point, matrix.global_scale, matrix.permutation
    return {part: each for part, each in zip(_ARRAYS, arrays, strict=True) if each is not None}


def _encode_parts(name: str, tensor: Any) -> tuple[Description, Parts]:
    if getattr(tensor, "fold", None):
        description, parts = _encode_parts(name, tensor.unfolded)
        return description | {"fold": tensor.fold}, parts
    if isinstance(tensor, Quantized):
        description, parts = _encode_parts(name, tensor.codes)
        for part, array in _arrays_of(tensor).items():
            description[part], parts[part] = _describe(array), _encode_array(array)
        if any(tensor.uneven_block):
            description["block_shape"] = tensor.block_shape
        return description, parts
    if not isinstance(tensor, BlockedMatrix):
        return _describe(tensor), {"values": _encode_array(tensor)}

    *rows, k = _stored_shape(tensor.shape, tensor.axis)
    description = _describe(tensor) | {"axis": tensor.axis}
    layout = packing.packed_layout(tensor.dtype, (*rows, k // tensor.k_per_value))
    values = UnwrittenTensor(*layout, lambda: matrices.rows_of(tensor, fetch_packed(tensor.blocks)))
    if not isinstance(tensor, SparseMatrix):
        return description, {"values": values}

    def fetch_bitmask() -> NDArray[Any]:
        bitmask = matrices.bitmask_of(fetch_packed(tensor.indices), k)
        if bitmask is None:
            raise ValueError(
                f"The indices of {name!r} are no 2:4 pattern, as after arithmetic on every leaf of "
                "a tree. Change a SparseMatrix only through `astype` and `with_values`."
            )
        return bitmask

    bitmask = UnwrittenTensor(packing.BYTE, (*rows, ceil_div(k, 8)), fetch_bitmask)
    return description | {"layout": "2:4"}, {"values": values, "bitmask": bitmask}


def _describe(tensor: Any) -> Description:
    return {"layout": "dense", "dtype": tensor.dtype.name, "shape": tensor.shape}


def _encode_array(array: Any) -> UnwrittenTensor:
    layout = packing.packed_layout(array.dtype, array.shape)
    return UnwrittenTensor(*layout, lambda: fetch_packed(array))


def _stored_shape(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if axis == -2 else shape


def wrote(file: TensorFile) -> bool:
    return _METADATA_KEY in file.metadata


def described(file: TensorFile) -> dict[str, tuple[Entry, list[str]]]:
    """Each tensor that is stored in parts, with the names of its parts."""
    fields, descriptions = _manifest(file)
    entries = {}
    for name, description in descriptions.items():
        if not _is_valid(description, fields):
            raise tensor_error(
                file.path, name, f"has the invalid description {description}. The file is damaged."
            )
        if name in file.tensors:
            raise file.tensors[name].error(
                "is stored both whole and in parts. The file is damaged."
            )
        parts = ["values", *(part for part in _ARRAYS if part in description)]
        parts += ["bitmask"] if description["layout"] == "2:4" else []
        stored = {}
        for part in parts:
            if f"{name}:{part}" not in file.tensors:
                raise tensor_error(file.path, f"{name}:{part}", "is missing. The file is damaged.")
            stored[part] = file.tensors[f"{name}:{part}"]
        for part in sorted({"bitmask", *_ARRAYS}.difference(parts)):
            if stray := file.tensors.get(f"{name}:{part}"):
                raise stray.error(f"is not in the description of {name!r}. The file is damaged.")
        entry = Entry(stored["values"], partial(_read, description, stored))
        entries[name] = entry, [tensor.name for tensor in stored.values()]
    return entries


def _manifest(file: TensorFile) -> tuple[set[str], dict[str, Any]]:
    try:
        manifest = json.loads(file.metadata[_METADATA_KEY])
        if manifest["version"] in _FIELDS:
            return _FIELDS[manifest["version"]], {**manifest["tensors"]}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{file.path}: the {_METADATA_KEY!r} metadata is malformed ({error!r}). The file is "
            "damaged."
        ) from error
    raise ValueError(
        f"{file.path} has format version {manifest['version']!r}, but this release reads up to "
        f"version {max(_FIELDS)}. Upgrade to a newer jax_mma."
    )


def _read(description: Description, stored: Mapping[str, StoredTensor]) -> Any:
    if "fold" in description:
        unfolded = {field: value for field, value in description.items() if field != "fold"}
        return _read(unfolded, stored).folded(as_tuples(description["fold"]))
    dtype, axis = packing.TYPES_BY_NAME[description["dtype"]], description.get("axis")
    shape = _stored_shape(tuple(description["shape"]), axis)
    if description["layout"] == "2:4":
        values: Any = matrices.read_sparse(stored["values"], stored["bitmask"], dtype, shape)
    else:
        values = matrices.read_dense(stored["values"], dtype, shape, is_blocked=axis is not None)
    values = values.mT if axis == -2 else values
    arrays = {
        part: _read(description[part], {"values": stored[part]})
        for part in _ARRAYS
        if part in description
    }
    if not arrays:
        return values
    arrays["scale"] = packing.as_numpy(arrays["scale"])
    try:
        matrix = _quantized(values, description, arrays)
    except (ValueError, TypeError) as error:
        raise stored["scale"].error(f"and the other parts do not fit together. {error}") from error
    if "permutation" in arrays and not _is_permutation(arrays["permutation"]):
        raise stored["permutation"].error("is no permutation. The file is damaged.")
    return matrix


def _is_permutation(array: NDArray[Any]) -> bool:
    """Along whichever matrix axis is longer than 1."""
    orders = array.reshape(*array.shape[:-2], prod(array.shape[-2:]))
    return not orders.size or bool((np.sort(orders) == np.arange(orders.shape[-1])).all())


def _quantized(values: Any, description: Description, arrays: Mapping[str, Any]) -> Quantized:
    for part, dtype in (("zero_point", values.dtype), ("permutation", np.dtype(np.int32))):
        if part in arrays and arrays[part].dtype != dtype:
            raise TypeError(f"Its {part} is {arrays[part].dtype}, but must be {dtype}.")
    if "zero_point" in arrays and arrays["zero_point"].shape != arrays["scale"].shape:
        raise ValueError("Its zero_point must have the shape of its scale.")
    if "permutation" in arrays and arrays["permutation"].ndim != values.ndim:
        raise ValueError("Its permutation must have the rank of its values.")

    # A scalar that was stacked has only the batch axes, and the constructor refuses that.
    def at_full_rank(array: Any) -> jax.ShapeDtypeStruct:
        missing = values.ndim - array.ndim
        return jax.ShapeDtypeStruct((*array.shape, *[1] * missing), array.dtype)

    shapes = {part: at_full_rank(array) for part, array in arrays.items()}
    return matrices.quantized(values, description.get("block_shape"), **shapes).replace(**arrays)


def _is_valid(description: Any, fields: set[str]) -> bool:
    match description:
        case {"layout": layout, "dtype": str(dtype), "shape": list(shape), **others}:
            extras: dict[str, Any] = {field: others.pop(field) for field in fields & others.keys()}
            if "fold" in extras:
                is_matrix = "scale" in extras or "axis" in others
                if not (is_matrix and _are_sizes(shape) and _is_fold(extras.pop("fold"), shape)):
                    return False
            if dtype not in packing.TYPES_BY_NAME or (extras and "scale" not in extras):
                return False
            if not _are_sizes(shape) or not _are_sizes(extras.pop("block_shape", [])):
                return False
            if not all(_is_valid(each, set()) and "axis" not in each for each in extras.values()):
                return False
            if others in ({"axis": -2}, {"axis": -1}) and len(shape) >= 2:
                is_six_bit = bits_of(packing.TYPES_BY_NAME[dtype]) == 6
                return layout == "2:4" or (layout == "dense" and is_six_bit)
            return layout == "dense" and not others
    return False


def _is_fold(fold: Any, shape: list[int]) -> bool:
    """Whether the parts of each matrix axis cover it exactly once."""
    if not isinstance(fold, list) or len(fold) < 2 or len(shape) < 2:
        return False
    covered = {-2: 1, -1: 1}
    try:
        for axis, stride, size in sorted(fold, key=lambda p: (p[2] is None, p[1], p[2] != 1)):
            size = shape[axis] // stride if size is None else size
            if stride != covered[axis] or not _are_sizes([-axis, stride, size]):
                return False
            covered[axis] *= size
    except (TypeError, ValueError, LookupError, ZeroDivisionError):
        return False
    return list(covered.values()) == shape[-2:]


def _are_sizes(sizes: Any) -> bool:
    return isinstance(sizes, list) and all(type(size) is int and size >= 0 for size in sizes)
