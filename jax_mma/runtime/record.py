"""Writes the launch record that csrc/host/record.h reads."""

import hashlib
import struct
from collections.abc import Sequence

from jax_mma.plan.launch import Launch, Pointer, TensorMap

_VERSION, _PERSISTENT_VERSION = 1, 2


def encode(launch: Launch, binary: bytes, buffers: Sequence[str]) -> bytes:
    """`buffers` names the custom call's operands and then its results."""
    fields, size = launch.layout()
    parameters = bytearray(size)
    pointers, tensor_maps = [], []
    for _, offset, value in fields:
        if isinstance(value, int):
            parameters[offset : offset + 4] = _words(value)
        elif isinstance(value, Pointer) and value.buffer:
            pointers.append(_words(offset, buffers.index(value.buffer)))
        elif isinstance(value, TensorMap) and value.buffer:
            tensor_maps.append(_tensor_map(value, offset, buffers.index(value.buffer)))

    grid = launch.ctas, launch.threads, launch.cluster_ctas, launch.smem_bytes
    version = _PERSISTENT_VERSION if launch.has_persistent_clusters else _VERSION
    header = _words(version, *grid, len(pointers), len(tensor_maps), size)
    return b"".join([header, hashlib.sha256(binary).digest(), *pointers, *tensor_maps, parameters])


def _tensor_map(tensor: TensorMap, offset: int, buffer: int) -> bytes:
    extents = tensor.columns, tensor.lines, tensor.matrices
    box = tensor.box_columns, tensor.box_lines
    return _words(offset, buffer, tensor.element_bytes, tensor.swizzle_bytes, *extents, *box)


def _words(*numbers: int) -> bytes:
    return struct.pack(f"={len(numbers)}I", *numbers)
