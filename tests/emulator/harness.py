"""Launches a few lines of device code straight through the driver, for the emulator's own tests."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from jax_mma.compiler.source import headers_for
from jax_mma.isa.target import TARGETS
from tests.emulator.build import kernel_library, machine_library
from tests.emulator.processors import PROCESSORS

_SOURCE = """
#include "arch/async_copy.cuh"
#include "arch/cluster.cuh"
#include "arch/mbarrier.cuh"
#include "arch/numbers.cuh"
#include "arch/packed.cuh"
#include "arch/tma.cuh"
#include "arch/vectors.cuh"
#include "arch/warpgroup.cuh"
#include "instruction.cuh"

namespace jax_mma {{
using namespace arch;

struct Parameters {{
  TensorMap maps[2];
  uint32_t* buffers[8];
}};

JAX_MMA_KERNEL(jax_mma_kernel, Parameters, {bound}, 1) {{
  const auto& maps = parameters.maps;
  const auto& buffers = parameters.buffers;
  const uint32_t thread = thread_index(), lane = lane_index(), warp = thread / kWarpThreads;
  const uint32_t rank = cluster_rank();
  const SmemAddress shared = emulator::smem_start();  // also in less than a warp
  {body}
}}
}}
"""

_MAX_DYNAMIC_SHARED_BYTES = 8
_CLUSTER_DIMENSION = 4
_TYPE_OF_SIZE = {1: 0, 2: 1, 4: 2}
_SWIZZLES = (0, 32, 64, 128)


class DriverError(Exception):
    pass


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint32 * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint32),
    )


@dataclass(frozen=True)
class TensorMap:
    """`box` is in the array's order of axes. `overrides` replaces the driver's arguments."""

    array: np.ndarray
    box: tuple[int, ...]
    swizzle_bytes: int = 0
    overrides: dict[str, Any] = field(default_factory=dict)

    def encode(self, destination: int) -> None:
        given = {
            "rank": self.array.ndim,
            "address": self.array.ctypes.data,
            "extents": self.array.shape[::-1],
            "strides": self.array.strides[-2::-1],
            "element_strides": (1,) * self.array.ndim,
        } | self.overrides
        call_driver(
            "cuTensorMapEncodeTiled",
            c_void_p(destination),
            _TYPE_OF_SIZE[self.array.itemsize],
            given["rank"],
            c_void_p(given["address"]),
            _c_array(c_uint64, given["extents"]),
            _c_array(c_uint64, given["strides"]),
            _c_array(c_uint32, self.box[::-1]),
            _c_array(c_uint32, given["element_strides"]),
            0,
            _SWIZZLES.index(self.swizzle_bytes),
            0,
            0,
        )


def launch(
    body: str,
    *,
    operands: Sequence[np.ndarray] = (),
    results: Sequence[np.ndarray] = (),
    maps: Sequence[TensorMap] = (),
    instruction: str = "",
    target: str = "sm_90",
    blocks: int = 1,
    threads: int = 128,
    bound: int | None = None,
    cluster: int = 1,
    shared_bytes: int = 16384,
    opt_in_bytes: int | None = None,
) -> None:
    """Runs `body`, whose `buffers` are the operands and then the results. _SOURCE has its scope."""
    source = _SOURCE.format(body=body, bound=bound or threads)
    headers = {**dict(headers_for(TARGETS[target])), "instruction.cuh": instruction}
    image = bytes(kernel_library(source, headers, target))

    buffers = [*operands, *results]
    parameter = aligned_zeros(40, np.uint64)
    for index, tensor_map in enumerate(maps):
        tensor_map.encode(parameter[16 * index :].ctypes.data)
    parameter[32 : 32 + len(buffers)] = [buffer.ctypes.data for buffer in buffers]

    extents = _c_array(c_size_t, [n for each in buffers for n in (each.ctypes.data, each.nbytes)])
    stream = _c_array(c_size_t, [ctypes.addressof(extents), len(operands), len(results)])
    parameters = _c_array(c_void_p, [parameter.ctypes.data])

    module, function = c_void_p(), c_void_p()
    if not PROCESSORS[target].sm:
        call_driver("hipModuleLoadData", byref(module), image)
        call_driver("hipModuleGetFunction", byref(function), module, b"jax_mma_kernel")
        sizes = (blocks, 1, 1, threads, 1, 1, shared_bytes)
        call_driver("hipModuleLaunchKernel", function, *sizes, stream, parameters, None)
        return
    call_driver("cuModuleLoadData", byref(module), image)
    call_driver("cuModuleGetFunction", byref(function), module, b"jax_mma_kernel")
    if opt_in_bytes is not None:
        call_driver("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, opt_in_bytes)
    attribute = _LaunchAttribute(id=_CLUSTER_DIMENSION, value=(cluster, 1, 1))
    config = _LaunchConfig(
        grid=(blocks, 1, 1),
        block=(threads, 1, 1),
        shared_bytes=shared_bytes,
        stream=ctypes.addressof(stream),
        attributes=ctypes.pointer(attribute),
        attribute_count=1,
    )
    call_driver("cuLaunchKernelEx", byref(config), function, parameters, None)


def call_driver(name: str, *arguments: Any) -> None:
    if error := getattr(_driver(), name)(*arguments):
        if name.startswith("hip"):
            raise DriverError(_driver().hipGetErrorString(error).decode())
        description = c_char_p()
        _driver().cuGetErrorName(error, byref(description))
        raise DriverError(description.value.decode())


def aligned_zeros(count: int, dtype: Any) -> np.ndarray:
    """Aligned to 64 bytes, as a tensor map must be. NumPy promises only 16."""
    size = count * np.dtype(dtype).itemsize
    storage = np.zeros(size + 64, np.uint8)
    return storage[-storage.ctypes.data % 64 :][:size].view(dtype)


def wgmma_header(mnemonic: str, operands: str, registers: int) -> str:
    """An instruction.cuh. `operands` follow d, and name their bindings as in `{a_descriptor}`."""
    d_type, constraint = ("int32_t", "+r") if ".s32." in mnemonic else ("float", "+f")
    inputs = {
        "a_descriptor": '"l"(a_descriptor)',
        "b_descriptor": '"l"(b_descriptor)',
        "metadata": '"r"(metadata)',
        **{f"a{i}": f'"r"(a[{i}])' for i in range(4)},
    }
    numbers = {name: f"%{registers + i}" for i, name in enumerate(inputs)}
    numbers["a"] = "{" + ", ".join(numbers[f"a{i}"] for i in range(4)) + "}"
    d = ", ".join(f"%{i}" for i in range(registers))
    outputs = ", ".join(f'"{constraint}"(d[{i}])' for i in range(registers))
    return f"""
namespace jax_mma {{
using Sum = {d_type};
JAX_MMA_DEVICE void multiply(Sum (&d)[{registers}], uint64_t a_descriptor, uint64_t b_descriptor,
                             uint32_t metadata = 0x44444444, const uint32_t (&a)[4] = {{}}) {{
  asm volatile("{mnemonic} {{{d}}}, {operands.format(**numbers)};"
               : {outputs}
               : {", ".join(inputs.values())});
}}
}}
"""


def _c_array(element: Any, values: Sequence[int]) -> Any:
    return (element * len(values))(*values)


@cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL(str(machine_library()))
    driver.hipGetErrorString.restype = c_char_p
    return driver
