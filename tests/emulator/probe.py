"""Runs one product of one warp on given registers, for the emulator's own tests."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.emulator.harness import launch
from tests.emulator.processors import PROCESSORS

DTYPES = {
    "f64": np.float64,
    "f32": np.float32,
    "tf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "s32": np.int32,
    "s8": np.int8,
    "u8": np.uint8,
}
LEGAL_NIBBLES = (0x4, 0x8, 0x9, 0xC, 0xD, 0xE)

# For each element of an array, its lane and its first bit there, along one more axis.
Places = np.ndarray

_LANE_BYTES = 128

_HEADER = """
namespace jax_mma {{
using namespace arch;
template <class T> T& as(uint32_t* words) {{ return *reinterpret_cast<T*>(words); }}
inline void execute(uint32_t choice, uint32_t* a, uint32_t* b, uint32_t* c, uint32_t* d,
                    uint32_t index, const uint32_t* options) {{
  switch (choice) {{ {cases} }}
}}
}}
"""
_BODY = """
  uint32_t d[32] = {};
  const auto mine = [&](int buffer) { return buffers[buffer] + 32 * lane; };
  execute(*buffers[4], mine(0), mine(1), mine(2), d, *mine(3), buffers[4] + 1);
  for (uint32_t i = 0; i < 32; ++i) store_global(mine(5) + i, d[i]);
"""


@dataclass(frozen=True)
class Probe:
    """One kernel for many instructions, because building takes far longer than running.

    Each statement sets the words `d` from the words `a`, `b` and `c`, `index` and `options`.
    """

    target: str
    statements: Mapping[Hashable, str]

    @property
    def lanes(self) -> int:
        return PROCESSORS[self.target].warp_threads

    def zeros(self) -> np.ndarray:
        """The bytes of every lane's registers."""
        return np.zeros((self.lanes, _LANE_BYTES), np.uint8)

    def run(self, name, a=None, b=None, c=None, index=None, options: Sequence[int] = ()):
        """Returns the registers `d`. Registers and options that are left out are zero."""
        cases = "".join(f"case {i}: {s} break;\n" for i, s in enumerate(self.statements.values()))
        choice = np.array([list(self.statements).index(name), *options, 0, 0, 0], np.uint32)
        d = self.zeros()
        launch(
            _BODY,
            operands=[*(self.zeros() if x is None else x for x in (a, b, c, index)), choice],
            results=[d],
            instruction=_HEADER.format(cases=cases),
            target=self.target,
            threads=self.lanes,
        )
        return d

    def pack(self, values: np.ndarray, dtype: str, places: Places) -> np.ndarray:
        """`dtype` may also be "nibble"."""
        width = 4 if dtype == "nibble" else bits_of(dtype)
        stored = np.asarray(values).astype(DTYPES.get(dtype, np.uint8))[..., None].view(np.uint8)
        bits = np.zeros((self.lanes, 8 * _LANE_BYTES), np.uint8)
        bits[_bit_indices(places, width)] = np.unpackbits(stored, -1, width, "little")
        return np.packbits(bits, -1, "little")


def unpack(registers: np.ndarray, dtype: str, places: Places) -> np.ndarray:
    bits = np.unpackbits(registers, -1, bitorder="little")[_bit_indices(places, bits_of(dtype))]
    return np.packbits(bits, -1, "little").view(DTYPES[dtype])[..., 0].astype(np.float64)


def bits_of(dtype: str) -> int:
    integer = np.issubdtype(DTYPES[dtype], np.integer)
    return (ml_dtypes.iinfo if integer else ml_dtypes.finfo)(DTYPES[dtype]).bits


def places_from(table: Mapping[tuple[int, ...], Sequence[int]]) -> Places:
    """From a map of every index of an array to its lane and first bit."""
    places = np.full((*(np.max(list(table), axis=0) + 1), 2), -1)
    for index, place in table.items():
        places[index] = place[:2]
    assert (places >= 0).all()
    return places


def small_integers(random: np.random.Generator, dtype: str, shape: Sequence[int]) -> np.ndarray:
    """Every type holds them, and their sums of products, exactly. Bytes also use their top bit."""
    values = random.integers(-2, 3, shape).astype(np.float64)
    return values % 256 if dtype == "u8" else values


def expand(stored: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
    """The dense matrix that a 2:4-sparse one stands for."""
    groups = np.zeros((*nibbles.shape, 4))
    kept = np.stack([nibbles % 4, nibbles // 4], axis=-1)
    np.put_along_axis(groups, kept, stored.reshape(kept.shape), axis=-1)
    return groups.reshape(*stored.shape[:-1], -1)


def _bit_indices(places: Places, width: int) -> tuple[np.ndarray, np.ndarray]:
    return places[..., :1], places[..., 1:] + np.arange(width)
