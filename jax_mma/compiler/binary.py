"""The binary of a kernel, from memory, from disk or from the vendor's compiler."""

import re
from functools import lru_cache
from typing import NamedTuple

from jax_mma.compiler import cache, clang, nvrtc
from jax_mma.compiler.source import KernelSource
from jax_mma.isa.target import Target

# How ptxas and clang report the memory that a thread needs because its registers do not suffice.
_SPILL_REPORT = re.compile(r"(\d+) bytes stack frame|ScratchSize \[bytes/lane\]: (\d+)")
# Instead of spilling, ptxas may wait for each wgmma before the next. That counts as one register.
_SERIALIZED_FOR_REGISTERS = "(C7512)"
_REGISTER_BYTES = 4
_COUNT_BYTES = 4


class Binary(NamedTuple):
    code: bytes
    spilled_bytes: int


@lru_cache(maxsize=256)
def binary_for(source: KernelSource, target: Target) -> Binary:
    compiler = clang if target.vendor == "amd" else nvrtc
    key = (source.digest, compiler.version(target), compiler.options(target))
    entry = cache.read(*key)
    if entry is None:
        code, log = compiler.compile(source, target)
        entry = spilled_bytes(log).to_bytes(_COUNT_BYTES) + code
        cache.write(entry, *key)
    return Binary(entry[_COUNT_BYTES:], int.from_bytes(entry[:_COUNT_BYTES]))


def spilled_bytes(log: str) -> int:
    spilled = sum(int(nvidia or amd) for nvidia, amd in _SPILL_REPORT.findall(log))
    return spilled + _REGISTER_BYTES * (_SERIALIZED_FOR_REGISTERS in log)
