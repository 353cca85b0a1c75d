"""One safetensors file: reading its tensors, and writing it atomically, one tensor at a time."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedReader
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy the names of the narrow types)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

DType = np.dtype[Any]
Shape = tuple[int, ...]

# Version 1 of our format stores exactly these types as themselves, so the table must not grow.
TYPES_BY_CODE: dict[str, DType] = {
    "BOOL": np.dtype("bool"),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype("bfloat16"),
    "C64": np.dtype("complex64"),
    "F8_E4M3": np.dtype("float8_e4m3fn"),
    "F8_E5M2": np.dtype("float8_e5m2"),
    "F8_E4M3FNUZ": np.dtype("float8_e4m3fnuz"),
    "F8_E5M2FNUZ": np.dtype("float8_e5m2fnuz"),
    "F8_E8M0": np.dtype("float8_e8m0fnu"),
}
_CODES_BY_TYPE = {dtype: code for code, dtype in TYPES_BY_CODE.items()}

# XLA's CPU client takes over a buffer with this alignment, and copies any other.
_ALIGNMENT = 64
# An empty tensor takes no bytes, so the file's length does not bound its other sizes.
_MAX_ELEMENTS = 2**48


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet. Several threads may read from one file."""

    stream: BufferedReader
    name: str
    dtype: DType
    shape: Shape
    offset: int

    def read(self) -> NDArray[Any]:
        array = aligned_empty(self.shape, self.dtype)
        data, done = _bytes_of(array), 0
        while done < len(data):  # one call reads at most 2 GiB
            count = os.preadv(self.stream.fileno(), [data[done:]], self.offset + done)
            if not count:
                raise self.error("was truncated while it was being read. Load it again.")
            done += count
        return array

    def expect(self, dtype: DType, shape: Shape, because: str) -> None:
        if (self.dtype, self.shape) != (dtype, shape):
            raise self.error(
                f"is {self.dtype} of shape {self.shape}, but must be {dtype} of shape {shape}, "
                f"because {because}. Fetch the checkpoint again."
            )

    def error(self, predicate: str) -> ValueError:
        return tensor_error(self.stream.name, self.name, predicate)


class TensorFile(NamedTuple):
    path: Path
    metadata: Mapping[str, str]
    tensors: Mapping[str, StoredTensor]


class Entry(NamedTuple):
    """One result of `load`, not read yet."""

    values: StoredTensor  # the main one of its tensors
    read: Callable[[], Any]  # gives a NumPy array, or a matrix with NumPy leaves


class UnwrittenTensor(NamedTuple):
    dtype: DType
    shape: Shape
    fetch: Callable[[], NDArray[Any]]


def tensor_error(path: Path | str, name: str, predicate: str) -> ValueError:
    return ValueError(f"{path}: tensor {name!r} {predicate}")


def aligned_empty(shape: Shape, dtype: DType) -> NDArray[Any]:
    size = prod(shape) * dtype.itemsize
    spacious = np.empty(size + _ALIGNMENT, np.uint8)
    return spacious[-spacious.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.ravel().view(np.uint8).data


def read_header(stream: BufferedReader) -> TensorFile:
    """The library parses and checks the header. It cannot read fp8 without PyTorch, so we read."""
    path = Path(stream.name)
    try:
        with safe_open(path, "numpy") as header:
            metadata = header.metadata() or {}
            parts = {name: header.get_slice(name) for name in header.offset_keys()}
            entries = {name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()}
    except SafetensorError as error:
        raise ValueError(
            _faulty_tensor(stream)
            or f"{path} is truncated, damaged or not a safetensors file ({error}). Fetch it again. "
            "A pickle (.pt, .bin) is never opened, so convert one to safetensors first."
        ) from error
    if not os.path.samestat(os.fstat(stream.fileno()), path.stat()):
        raise ValueError(f"{path} was replaced while it was being opened. Load it again.")

    # The library has checked that the tensors follow each other up to the file's end.
    tensors, offset = {}, path.stat().st_size
    for name, (code, shape) in reversed(entries.items()):
        if code not in TYPES_BY_CODE:
            raise tensor_error(path, name, f"has the unsupported type {code}. Widen it to 8 bits.")
        if prod(filter(None, shape)) > _MAX_ELEMENTS:
            raise tensor_error(path, name, f"has the impossible shape {shape}. Fetch it again.")
        offset -= prod(shape) * TYPES_BY_CODE[code].itemsize
        tensors[name] = StoredTensor(stream, name, TYPES_BY_CODE[code], tuple(shape), offset)
    return TensorFile(path, metadata, tensors)


def _faulty_tensor(stream: BufferedReader) -> str | None:
    """Why the library refused a file, if a tensor is to blame. Its own message names none."""
    header_size = int.from_bytes(stream.read(8), "little")
    data_size = os.fstat(stream.fileno()).st_size - 8 - header_size
    with suppress(ValueError, KeyError, TypeError, AttributeError):  # then the header is to blame
        entries = json.loads(stream.read(header_size)) if data_size >= 0 else {}
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            start, end = entry["data_offsets"]
            tensor = f"tensor {name!r}, {entry['dtype']} of shape {entry['shape']},"
            if end - start != prod(entry["shape"]) * TYPES_BY_CODE[entry["dtype"]].itemsize:
                return f"{stream.name}: {tensor} cannot take {end - start} bytes. Fetch it again."
            if end > data_size:
                return f"{stream.name} is truncated: {tensor} runs past its end. Fetch it again."
    return None


def write_file(
    path: Path, tensors: Mapping[str, UnwrittenTensor], metadata: Mapping[str, str]
) -> None:
    """The library's own writer needs every tensor in host memory at once."""
    path = path.resolve()  # so that a symbolic link stays one, and its target is written
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the folder {path.parent} first.")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"Cannot write {path}: it is a folder or a device. Name a file.")

    # With the widest types first, every tensor is aligned for readers that map the file.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    try:
        with TemporaryDirectory(prefix=".jax_mma-", dir=path.parent) as scratch:
            draft = Path(scratch, "draft")
            with draft.open("wb") as stream:
                stream.write(_header({name: tensors[name] for name in names}, metadata))
                for name in names:
                    stream.write(_bytes_of(tensors[name].fetch()))
                # Without this, a power cut could leave the new name on an empty file.
                stream.flush()
                os.fsync(stream.fileno())
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        error.add_note(f"Nothing was written to {path}.")
        raise


def _header(tensors: Mapping[str, UnwrittenTensor], metadata: Mapping[str, str]) -> bytes:
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, (dtype, shape, _) in tensors.items():
        start, end = end, end + prod(shape) * dtype.itemsize
        code = _CODES_BY_TYPE[dtype]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
