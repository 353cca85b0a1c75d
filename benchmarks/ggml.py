"""A chain of products in ggml, the library of llama.cpp's kernels, through its C interface."""

import ctypes
import os
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

_TYPES = {"F32": 0, "Q4_0": 2, "Q8_0": 8, "BF16": 30}
_METADATA_BYTES = 2**24


class _ContextOptions(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# The type of the result, and those of the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _ContextOptions),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "nbytes": (c_size_t, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


class Ggml:
    """`folder` holds libggml-cpu.so, which should be built for this processor."""

    def __init__(self, folder: Path) -> None:
        ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self._backend = self._call("backend_cpu_init")
        self._call("backend_cpu_set_n_threads", self._backend, len(os.sched_getaffinity(0)))

    def chain(
        self, weights: Sequence[np.ndarray], repeats: int, type_name: str
    ) -> Callable[[np.ndarray], Callable[[], np.ndarray]]:
        """Stores `repeats` copies of the [K, N] weights. The result takes tokens, and gives a call
        that multiplies them by each weight in turn.
        """
        context, type_number = self._context(), _TYPES[type_name]
        tensors = [
            self._call("new_tensor_2d", context, type_number, *each.shape)
            for each in list(weights) * repeats
        ]
        self._allocate(context, repacked=type_name == "Q4_0")

        @cache
        def quantized(index: int) -> np.ndarray:
            rows = np.ascontiguousarray(weights[index].T, np.float32)
            data = np.empty(self._call("nbytes", tensors[index]), np.uint8)
            source, destination = rows.ctypes.data, data.ctypes.data
            self._call("quantize_chunk", type_number, source, destination, 0, *rows.shape, None)
            return data

        for index, tensor in enumerate(tensors):
            self._copy("set", tensor, quantized(index % len(weights)))
        return lambda tokens: self._graph(tensors, tokens, weights[-1].shape[1])

    def _graph(self, weights: list[int], tokens: np.ndarray, n: int) -> Callable[[], np.ndarray]:
        context = self._context()
        first = last = self._call("new_tensor_2d", context, _TYPES["F32"], *tokens.shape[::-1])
        for weight in weights:
            last = self._call("mul_mat", context, weight, last)
        graph = self._call("new_graph", context)
        self._call("build_forward_expand", graph, last)
        self._allocate(context, repacked=False)
        self._copy("set", first, np.ascontiguousarray(tokens, np.float32))
        result = np.empty((len(tokens), n), np.float32)

        def run() -> np.ndarray:
            if self._call("backend_graph_compute", self._backend, graph):
                raise RuntimeError("ggml could not compute the products.")
            self._copy("get", last, result)
            return result

        return run

    def _allocate(self, context: int, *, repacked: bool) -> None:
        """As llama.cpp does, this lets ggml interleave the rows of weights where that is faster."""
        kind = self._call("backend_cpu_buffer_type")
        if repacked:
            registry, name = self._call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts"
            address = self._call("backend_reg_get_proc_address", registry, name)
            for extra in ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(None):
                if extra is None:
                    break
                kind = extra if self._call("backend_buft_name", extra) == b"CPU_REPACK" else kind
        self._call("backend_alloc_ctx_tensors_from_buft", context, kind)

    def _context(self) -> int:
        return self._call("init", _ContextOptions(_METADATA_BYTES, None, True))

    def _copy(self, direction: str, tensor: int, array: np.ndarray) -> None:
        self._call(f"backend_tensor_{direction}", tensor, array.ctypes.data, 0, array.nbytes)

    def _call(self, name: str, *arguments: Any) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *function.argtypes = _SIGNATURES[name]
        return function(*arguments)
