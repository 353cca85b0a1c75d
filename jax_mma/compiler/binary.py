"""The binary of a kernel, from memory, from disk or from the compiler."""

from functools import lru_cache

from jax_mma.compiler import cache, nvrtc
from jax_mma.compiler.source import KernelSource
from jax_mma.isa.target import Target


@lru_cache(maxsize=256)
def binary_for(source: KernelSource, target: Target) -> bytes:
    key = (source.digest, nvrtc.version(), nvrtc.options(target))
    binary = cache.read(*key)
    if binary is None:
        binary = nvrtc.compile_cubin(source, target).binary
        cache.write(binary, *key)
    return binary
