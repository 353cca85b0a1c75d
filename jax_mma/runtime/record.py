"""Writes the launch record that csrc/host/record.h reads."""

import hashlib
import struct
from collections.abc import Sequence

from jax_mma.plan.launch import Argument, Launch, Pointer, TensorMap

_VERSION = 1
_TENSOR_MAP_BYTES = 128


def encode(launch: Launch, binary: bytes, buffers: Sequence[str]) -> bytes:
    """`buffers` names the custom call's operands and then its results."""
    parameter = bytearray()
    pointers: list[bytes] = []
    tensor_maps: list[bytes] = []

    def place(argument: Argument) -> None:
        """Appends it as a C compiler lays out a struct."""
        alignment = _alignment(argument)
        parameter.extend(bytes(-len(parameter) % alignment))
        match argument:
            case Pointer(buffer):
                if buffer:
                    pointers.append(_words(len(parameter), buffers.index(buffer)))
                parameter.extend(bytes(8))
            case TensorMap(buffer=buffer):
                if buffer:
                    tensor_maps.append(_tensor_map(argument, len(parameter), buffers.index(buffer)))
                parameter.extend(bytes(_TENSOR_MAP_BYTES))
            case int():
                parameter.extend(_words(argument))
            case list():
                for member in argument:
                    place(member)
                parameter.extend(bytes(-len(parameter) % alignment))

    place(launch.arguments)
    header = _words(
        _VERSION,
        launch.blocks,
        launch.threads,
        launch.cluster_blocks,
        launch.shared_bytes,
        len(pointers),
        len(tensor_maps),
        len(parameter),
    )
    return b"".join([header, hashlib.sha256(binary).digest(), *pointers, *tensor_maps, parameter])


def _alignment(argument: Argument) -> int:
    if isinstance(argument, list):
        return max(map(_alignment, argument))
    return 64 if isinstance(argument, TensorMap) else 8 if isinstance(argument, Pointer) else 4


def _tensor_map(tensor: TensorMap, offset: int, buffer: int) -> bytes:
    extents = tensor.columns, tensor.lines, tensor.matrices
    box = tensor.box_columns, tensor.box_lines
    return _words(offset, buffer, tensor.element_bytes, tensor.swizzle_bytes, *extents, *box)


def _words(*numbers: int) -> bytes:
    return struct.pack(f"={len(numbers)}I", *numbers)
