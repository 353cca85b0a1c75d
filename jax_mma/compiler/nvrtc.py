"""NVIDIA's run-time compiler, through its C interface."""

import ctypes
from functools import cache
from pathlib import Path

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from jax_mma.compiler.source import Compiled, KernelSource
from jax_mma.isa.target import Target

_OLDEST_VERSION = (12, 5)
_OLDEST_WITH_OWN_CACHE = (12, 9)
_REMEDY = (
    'Install it with `pip install "jax[cuda13]"`, or `pip install -U nvidia-cuda-nvrtc-cu12` '
    'for CUDA 12, or pass backend="xla".'
)


@cache
def _library() -> ctypes.CDLL:
    try:
        found = load_nvidia_dynamic_lib("nvrtc")
    except DynamicLibNotFoundError as error:
        raise RuntimeError(
            f"jax_mma compiles its kernels with NVRTC, which was not found. {_REMEDY}"
        ) from error
    # NVRTC opens its builtins by name, which fails for a wheel's folder unless they are loaded.
    for builtins in Path(found.abs_path or "").parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    library = ctypes.CDLL(found.abs_path)
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _check(_library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor)))
    return major.value, minor.value


def options(target: Target) -> tuple[str, ...]:
    found = version()
    if found < _OLDEST_VERSION:
        raise RuntimeError(
            "jax_mma needs NVRTC {}.{} or later, but found {}.{}. ".format(*_OLDEST_VERSION, *found)
            + _REMEDY
        )
    if not target.is_nvidia_from(75) and found >= (13, 0):
        raise RuntimeError(
            f"CUDA 13 dropped {target}. Install jax[cuda12] in its place, for NVRTC 12, or pass "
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
    library = _library()
    flags = options(target)
    names, texts = zip(*source.headers, strict=True)
    program = ctypes.c_void_p()
    _check(
        library.nvrtcCreateProgram(
            ctypes.byref(program),
            source.main.encode(),
            b"kernel.cu",
            len(names),
            _strings(texts),
            _strings(names),
        )
    )
    try:
        status = library.nvrtcCompileProgram(program, len(flags), _strings(flags))
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        _check(status, log)
        return Compiled(_output(program, "CUBIN"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(strings: tuple[str, ...]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(strings))(*(string.encode() for string in strings))


def _output(program: ctypes.c_void_p, name: str) -> bytes:
    size = ctypes.c_size_t()
    _check(getattr(_library(), f"nvrtcGet{name}Size")(program, ctypes.byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    _check(getattr(_library(), f"nvrtcGet{name}")(program, buffer))
    return buffer.raw


def _check(status: int, log: str = "") -> None:
    if status:
        name = _library().nvrtcGetErrorString(status).decode()
        raise RuntimeError(
            f'NVRTC failed with {name}. backend="xla" runs the product without it.\n{log}'
        )
