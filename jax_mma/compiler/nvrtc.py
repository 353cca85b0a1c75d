"""NVIDIA's run-time compiler, through its C interface."""

import ctypes
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from jax_mma.compiler.source import Compiled, KernelSource
from jax_mma.isa.target import Target

_OLDEST_VERSION = (12, 5)
_OLDEST_WITH_OWN_CACHE = (12, 9)
_WHEELS = {12: "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", 13: "nvidia/cu13/lib/libnvrtc.so.13"}
_BUILTINS = "libnvrtc-builtins.so."
_REMEDY = (
    'Install it with `pip install "jax[cuda13]"`, or `pip install -U nvidia-cuda-nvrtc-cu12` '
    'for CUDA 12, or pass backend="xla".'
)


@cache
def _wheel_for(target: Target) -> Path | None:
    """Both major versions may be installed, as when PyTorch brings its own.

    CUDA 13 dropped Volta, and a driver that runs JAX's CUDA 12 plugin may be too old for its code.
    """
    only_plugin_is_12 = find_spec("jax_cuda12_plugin") and not find_spec("jax_cuda13_plugin")
    library = _WHEELS[12 if only_plugin_is_12 or target.name == "sm_70" else 13]
    return next(filter(Path.exists, (Path(entry, library) for entry in sys.path)), None)


@cache
def _builtins_beside(library: Path) -> list[Path]:
    return list(library.parent.glob(f"{_BUILTINS}*"))


def _library_for(target: Target) -> ctypes.CDLL:
    return _library(_wheel_for(target))


@cache
def _library(wheel: Path | None) -> ctypes.CDLL:
    """Without the wheel, pathfinder takes the newest that it finds."""
    try:
        path = wheel or Path(load_nvidia_dynamic_lib("nvrtc").abs_path or "")
    except DynamicLibNotFoundError as error:
        raise RuntimeError(
            f"jax_mma compiles its kernels with NVRTC, which was not found. {_REMEDY}"
        ) from error
    # NVRTC opens its builtins by name, which fails for a wheel's folder unless they are loaded.
    for builtins in _builtins_beside(path):
        ctypes.CDLL(str(builtins))
    library = ctypes.CDLL(str(path))
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def version(target: Target) -> tuple[int, int]:
    """A wheel's is in the name of its builtins, so cached kernels need no loading of NVRTC."""
    wheel = _wheel_for(target)
    if wheel and len(builtins := _builtins_beside(wheel)) == 1:
        major, minor, *_ = builtins[0].name.removeprefix(_BUILTINS).split(".")
        return int(major), int(minor)
    return _version_of(_library_for(target))


def _version_of(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _check(library, library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor)))
    return major.value, minor.value


def options(target: Target) -> tuple[str, ...]:
    found = version(target)
    if found < _OLDEST_VERSION:
        raise RuntimeError(
            "jax_mma needs NVRTC {}.{} or later, but found {}.{}. ".format(*_OLDEST_VERSION, *found)
            + _REMEDY
        )
    if not target.is_nvidia_from(75) and found >= (13, 0):
        raise RuntimeError(
            f"CUDA 13 dropped {target}. Install jax[cuda12], which brings NVRTC 12, or pass "
            'backend="xla".'
        )
    if target.is_nvidia_from(100) and found < (12, 8):
        raise RuntimeError(f"{target} needs NVRTC 12.8 or later. {_REMEDY}")
    return (
        # wgmma exists only in the chip-specific variant of its target.
        f"--gpu-architecture={target.name}{'a' if target.name == 'sm_90' else ''}",
        "--std=c++17",
        "--device-as-default-execution-space",  # for lambdas
        # As in XLA's own kernels: within 2 ulp, and without the call that costs registers.
        "--prec-div=false",
        "--prec-sqrt=false",
        "--ptxas-options=-v",
        *(["--no-cache"] if found >= _OLDEST_WITH_OWN_CACHE else []),
    )


def compile(source: KernelSource, target: Target) -> Compiled:
    """Always machine code: a driver rejects PTX from a compiler that is newer than itself."""
    library = _library_for(target)
    flags = options(target)
    names, texts = zip(*source.headers, strict=True)
    program = ctypes.c_void_p()
    _check(
        library,
        library.nvrtcCreateProgram(
            ctypes.byref(program),
            source.main.encode(),
            b"kernel.cu",
            len(names),
            _strings(texts),
            _strings(names),
        ),
    )
    try:
        status = library.nvrtcCompileProgram(program, len(flags), _strings(flags))
        log = _output(library, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        _check(library, status, log)
        return Compiled(_output(library, program, "CUBIN"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(strings: tuple[str, ...]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(strings))(*(string.encode() for string in strings))


def _output(library: ctypes.CDLL, program: ctypes.c_void_p, name: str) -> bytes:
    size = ctypes.c_size_t()
    _check(library, getattr(library, f"nvrtcGet{name}Size")(program, ctypes.byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    _check(library, getattr(library, f"nvrtcGet{name}")(program, buffer))
    return buffer.raw


def _check(library: ctypes.CDLL, status: int, log: str = "") -> None:
    if status:
        name = library.nvrtcGetErrorString(status).decode()
        raise RuntimeError(
            f'NVRTC failed with {name}. backend="xla" runs the product without it.\n{log}'
        )
