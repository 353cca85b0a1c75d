"""The emulator's mma, mma.sp and wmma: lane maps, arithmetic, and the parsing of their PTX."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.emulator.harness import DriverError, launch
from tests.emulator.instruction import InstructionError, translate
from tests.emulator.probe import (
    DTYPES,
    LEGAL_NIBBLES,
    Probe,
    bits_of,
    expand,
    places_from,
    small_integers,
    unpack,
)
from tests.emulator.processors import PROCESSORS
from tests.support.reference_data import nvidia_layout


def asm(mnemonic, *operands):
    """Each operand is PTX as it is, or a format and the bindings that fill it."""
    bindings = [each for operand in operands if isinstance(operand, tuple) for each in operand[1]]
    outputs = [each for each in bindings if each.startswith('"=')]
    numbers = itertools.count()

    def spelt(operand):
        if isinstance(operand, str):
            return operand
        return operand[0] % ", ".join(f"%{next(numbers)}" for _ in operand[1])

    ptx = f"{mnemonic} {', '.join(map(spelt, operands))};"
    return f'asm volatile("{ptx}" : {", ".join(outputs)} : {", ".join(bindings[len(outputs) :])});'


def vector(name, dtype, count, use=""):
    """Of `count` registers, from the words `name`."""
    kind, cpp, words = {"f32": ("f", "float", 1), "f64": ("d", "double", 2)}.get(
        dtype, ("r", "int", 1)
    )
    return "{%s}", [f'"{use}{kind}"(as<{cpp}>(({name}) + {words * i}))' for i in range(count)]


@dataclass(frozen=True)
class Mma:
    m: int
    k: int
    a: str
    b: str
    d: str
    sparse: bool = False
    selector: int = 0

    @property
    def blocks(self):
        return 4 if (self.m, self.k, self.a) == (8, 4, "f16") else 1

    def statement(self):
        def registers(name, dtype, size, use=""):
            count = self.blocks * size // 32 * bits_of(dtype) // max(32, bits_of(dtype))
            return vector(name, dtype, count, use)

        return asm(
            f"mma{'.sp::ordered_metadata' * self.sparse}.sync.aligned.m{self.m}n8k{self.k}.row.col"
            f".{self.d}.{self.a}.{self.b}.{self.d}",
            registers("d", self.d, self.m * 8, "="),
            registers("a", self.a, self.m * self.k // (1 + self.sparse)),
            registers("b", self.b, self.k * 8),
            registers("c", self.d, self.m * 8),
            *([("%s", ['"r"(index)']), ("%s", [f'"n"({self.selector})'])] if self.sparse else []),
        )


DENSE = {
    Mma(8, 4, "f16", "f16", "f16"): "SM70_8x8x4_F16F16F16F16_TN",
    Mma(8, 4, "f16", "f16", "f32"): "SM70_8x8x4_F32F16F16F32_TN",
    Mma(16, 8, "f16", "f16", "f32"): "SM75_16x8x8_F32F16F16F32_TN",
    Mma(8, 16, "s8", "s8", "s32"): "SM75_8x8x16_S32S8S8S32_TN",
    Mma(16, 8, "bf16", "bf16", "f32"): "SM80_16x8x8_F32F16F16F32_TN",
    Mma(16, 16, "f16", "f16", "f16"): "SM80_16x8x16_F16F16F16F16_TN",
    Mma(16, 16, "f16", "f16", "f32"): "SM80_16x8x16_F32F16F16F32_TN",
    Mma(16, 16, "bf16", "bf16", "f32"): "SM80_16x8x16_F32BF16BF16F32_TN",
    Mma(16, 4, "tf32", "tf32", "f32"): "SM80_16x8x4_F32TF32TF32F32_TN",
    Mma(16, 8, "tf32", "tf32", "f32"): "SM80_16x8x8_F32TF32TF32F32_TN",
    Mma(8, 4, "f64", "f64", "f64"): "SM80_8x8x4_F64F64F64F64_TN",
    Mma(8, 16, "u8", "u8", "s32"): "SM80_8x8x16_S32S8S8S32_TN",
    Mma(16, 16, "u8", "s8", "s32"): "SM80_16x8x16_S32S8S8S32_TN",
    Mma(16, 32, "s8", "u8", "s32"): "SM80_16x8x32_S32S8S8S32_TN",
    Mma(16, 16, "e5m2", "e5m2", "f32"): "SM80_16x8x16_S32S8S8S32_TN",
    Mma(16, 32, "e4m3", "e5m2", "f32"): "SM89_16x8x32_F32E4M3E4M3F32_TN",
    Mma(16, 4, "f64", "f64", "f64"): "SM90_16x8x4_F64F64F64F64_TN",
    Mma(16, 8, "f64", "f64", "f64"): "SM90_16x8x8_F64F64F64F64_TN",
    Mma(16, 16, "f64", "f64", "f64"): "SM90_16x8x16_F64F64F64F64_TN",
}
SPARSE_16 = Mma(16, 32, "bf16", "bf16", "f32", sparse=True)
SPARSE_8 = Mma(16, 64, "e5m2", "e4m3", "f32", sparse=True)
SPARSE = [
    SPARSE_16,
    Mma(16, 32, "f16", "f16", "f16", sparse=True, selector=1),
    SPARSE_8,
    Mma(16, 64, "u8", "s8", "s32", sparse=True),
]
BAD_SELECTORS = [replace(SPARSE_16, selector=2), replace(SPARSE_8, selector=1)]
PROBE = Probe("sm_90", {mma: mma.statement() for mma in (*DENSE, *SPARSE, *BAD_SELECTORS)})


def places_of(layout, bits, threads=range(32)):
    return places_from({at: (t, v * bits) for (t, v), at in layout.items() if t in threads})


def check_product(random, mma, places, metadata_places=None):
    types = (mma.a, mma.b, mma.d)
    values = [small_integers(random, t, p.shape[:-1]) for t, p in zip(types, places, strict=True)]
    registers = [PROBE.pack(*each) for each in zip(values, types, places, strict=True)]
    a, b, c = values
    if mma.sparse:
        nibbles = random.choice(LEGAL_NIBBLES, metadata_places.shape[:-1])
        registers.append(PROBE.pack(nibbles, "nibble", metadata_places))
        a = expand(a, nibbles)
    np.testing.assert_array_equal(unpack(PROBE.run(mma, *registers), mma.d, places[2]), a @ b + c)


@pytest.mark.parametrize("mma", DENSE, ids=DENSE.get)
def test_dense_lane_maps_match_the_vendors(random, mma):
    atom = DENSE[mma]
    places = [
        places_of(nvidia_layout(f"{atom[:4].lower()}_mma", atom, operand), bits_of(dtype))
        for operand, dtype in zip("ABC", (mma.a, mma.b, mma.d), strict=True)
    ]
    # The table has only the first of Volta's products. The others are 4, 8 and 12 lanes further on.
    check_product(random, mma, [p + [[[[4 * q, 0]]] for q in range(mma.blocks)] for p in places])


@pytest.mark.parametrize("mma", SPARSE, ids=lambda mma: mma.a)
def test_sparse_lane_maps_match_the_vendors(random, mma):
    if bits_of(mma.a) == 8:
        atom = "SM120_SPARSE_16x8x64_F32E4M3E4M3_TN"
        a, b, c, e = (nvidia_layout("sm120_mma_sparse", atom, operand) for operand in "ABCE")
        suppliers = range(32)
    else:
        # CuTe has no 16-bit mma.sp, but PTX draws it like the first warp of a sparse wgmma.
        atom = "SM90_SPARSE_64x8x32_F32BF16BF16_RS"
        a, c, e = (nvidia_layout("sm90_wgmma_sparse", atom, operand) for operand in "ACE")
        b = {(t, v): (2 * (t % 4) + 8 * (v // 2) + v % 2, t // 4) for t, v in np.ndindex(32, 8)}
        suppliers = [t for t in range(32) if t % 4 // 2 == mma.selector]
    bits = bits_of(mma.a)
    places = [places_of(a, bits // 2)[:, ::2], places_of(b, bits), places_of(c, bits_of(mma.d))]
    check_product(random, mma, places, places_of(e, 1, suppliers)[:, ::4])


@pytest.mark.parametrize(("target", "expected"), [("sm_89", 2.0**14), ("sm_120", 2.0**14 + 1)])
def test_only_ada_cuts_fp8_sums_short(target, expected):
    mma = Mma(16, 32, "e4m3", "e4m3", "f32")
    probe, first_two = Probe(target, {mma: mma.statement()}), np.array([[0, 0], [0, 8]])
    operand = probe.pack([128, 1], "e4m3", first_two)
    assert probe.run(mma, operand, operand).view(np.float32)[0, 0] == expected


@pytest.mark.parametrize(
    ("mma", "a", "c", "expected"),
    [
        (Mma(16, 16, "bf16", "bf16", "f32"), 3, 2**25, 2**25),
        (Mma(16, 16, "f16", "f16", "f16"), 3, 4096, 4100),
        (Mma(8, 16, "s8", "s8", "s32"), 1, 2**31 - 1, -(2**31)),
    ],
)
def test_f32_sums_are_cut_f16_sums_round_and_integers_wrap(mma, a, c, expected):
    first = np.zeros((1, 2), int)
    registers = [PROBE.pack([v], t, first) for v, t in ((a, mma.a), (1, mma.b), (c, mma.d))]
    assert unpack(PROBE.run(mma, *registers), mma.d, first) == expected


@pytest.mark.parametrize("nibble", [0x0, 0x1, 0xF])
def test_unordered_metadata_is_reported(nibble):
    with pytest.raises(DriverError, match=r"nibble 0 of .* in lane 0 is illegal"):
        PROBE.run(SPARSE_16, index=PROBE.zeros() + (0x40 | nibble))


@pytest.mark.parametrize("mma", BAD_SELECTORS)
def test_an_illegal_selector_is_reported(mma):
    with pytest.raises(DriverError, match=f"selector {mma.selector} is out of range"):
        PROBE.run(mma)


@pytest.mark.parametrize(
    ("mma", "last_without", "first_with"),
    [
        (Mma(16, 8, "f16", "f16", "f32"), "sm_70", "sm_75"),
        (Mma(8, 16, "s8", "s8", "s32"), "sm_70", "sm_75"),
        (SPARSE_16, "sm_75", "sm_80"),
        (SPARSE_8, "sm_86", "sm_89"),
        (Mma(16, 4, "f64", "f64", "f64"), "sm_89", "sm_90"),
        (Mma(8, 4, "f16", "f16", "f32"), "gfx942", "sm_70"),
    ],
)
def test_a_target_refuses_what_it_lacks(mma, last_without, first_with):
    translate(mma.statement(), PROCESSORS[first_with])
    with pytest.raises(InstructionError, match=f"{last_without} lacks"):
        translate(mma.statement(), PROCESSORS[last_without])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mma.sp", "mmb.sp", "no emulated instruction"),
        ('%17;"', '%17"', "ends in a semicolon"),
        (".aligned", "", "are required"),
        ("::ordered_metadata", "", r"\.sp is not emulated"),
        ("row.col", "col.row", "only .row.col"),
        ("k32", "k64", "no emulated shape"),
        ("bf16.bf16", "bf16.f16", "multiplies bf16 by f16"),
        ("bf16.f32", "bf16.f16", "the same as d's"),
        ("%4, %5, ", "%4, ", "a needs 4 registers, not 3"),
        ("{%4, %5, %6, %7}", "%4", "a must be in braces"),
        ("{%0, ", "{%12, ", 'd must be bound with "=f"'),
        ("{%12, ", "{%0, ", 'c must be bound with "f"'),
        ("%16, %17", "%17, %16", 'e must be bound with "r"'),
    ],
)
def test_malformed_mma_is_rejected(old, new, message):
    with pytest.raises(InstructionError, match=message):
        translate(SPARSE_16.statement().replace(old, new), PROCESSORS["sm_90"])


@dataclass(frozen=True)
class Wmma:
    """Loads A, B and C from 4 KiB of shared memory each, and stores D over C."""

    shape: tuple[int, int, int]
    dtype: str
    d: str
    registers: tuple[int, int, int]  # of A, B and C, from PTX's tables
    layouts: tuple[str, str, str] = ("row", "col", "row")

    def statements(self):
        shape = "m{}n{}k{}".format(*self.shape)
        types = (self.dtype, self.dtype, self.d)

        def fragment(i, use=""):
            return vector("abc"[i], types[i], self.registers[i], use)

        def transfer(action, i):
            mnemonic = f"wmma.{action}.sync.aligned.{self.layouts[i]}.{shape}.shared.{types[i]}"
            address = "[%s]", [f'"r"(shared + {4096 * i})']
            stride = "%s", [f'"r"(stride / {bits_of(types[i]) // 8})']
            moved = (address, fragment(i)) if action == "store.d" else (fragment(i, "="), address)
            return asm(mnemonic, *moved, stride)

        named = "" if self.dtype == "f16" else f".{self.dtype}" * 2
        layouts = ".".join(self.layouts[:2])
        product = f"wmma.mma.sync.aligned.{layouts}.{shape}.{self.d}{named}.{self.d}"
        return "\n".join(
            [
                *(transfer(f"load.{role}", i) for i, role in enumerate("abc")),
                asm(product, fragment(2, "="), *map(fragment, range(3))),
                transfer("store.d", 2),
            ]
        )


WMMA_F16 = Wmma((16, 16, 16), "f16", "f32", (8, 8, 8))
WMMAS = [
    WMMA_F16,
    Wmma((32, 8, 16), "f16", "f16", (8, 8, 4), ("col", "row", "col")),
    Wmma((8, 32, 16), "f16", "f32", (8, 8, 8), ("row", "row", "col")),
    Wmma((16, 16, 16), "bf16", "f32", (4, 4, 8), ("col", "col", "row")),
    Wmma((32, 8, 16), "bf16", "f32", (8, 2, 8)),
    Wmma((16, 16, 16), "u8", "s32", (2, 2, 8)),
    Wmma((8, 32, 16), "s8", "s32", (1, 4, 8), ("col", "row", "row")),
    Wmma((16, 16, 8), "tf32", "f32", (4, 4, 8)),
]


def run_wmma(statements, memory, offset=0, lane_offset=0, stride=128, warps=1):
    """Returns what shared memory holds afterwards."""
    header = f"""namespace jax_mma {{
      template <class T> T& as(uint32_t* words) {{ return *reinterpret_cast<T*>(words); }}
      inline void multiply(uint32_t shared, uint32_t stride) {{
        uint32_t a[8], b[8], c[8];
        {statements}
      }} }}"""
    body = """
      for (uint32_t i = lane; warp == 0 && i < 3072; i += 32) {
        store_smem(shared + 4 * i, buffers[0][i]);
      }
      sync_cta();
      multiply(shared + buffers[1][0] + buffers[1][1] * lane, buffers[1][2]);
      for (uint32_t i = lane; i < 3072; i += 32) {
        store_global(buffers[2] + i, load_smem<uint32_t>(shared + 4 * i));
      }
    """
    after = np.zeros_like(memory)
    operands = [memory, np.array([offset, lane_offset, stride], np.uint32)]
    launch(body, operands=operands, results=[after], instruction=header, threads=32 * warps)
    return after


def wmma_is_right(random, wmma, statements):
    m, n, k = wmma.shape
    types, shapes = (wmma.dtype, wmma.dtype, wmma.d), ((m, k), (k, n), (m, n))

    def matrix(memory, i):
        lines = memory[i].view(DTYPES[types[i]])
        return (lines.T if wmma.layouts[i] == "col" else lines)[: shapes[i][0], : shapes[i][1]]

    memory = np.full((3, 32, 128), 0xFF, np.uint8)
    a, b, c = values = [small_integers(random, *each) for each in zip(types, shapes, strict=True)]
    for i in range(3):
        matrix(memory, i)[:] = values[i]
    return np.array_equal(matrix(run_wmma(statements, memory), 2), a @ b + c)


@pytest.mark.parametrize("wmma", WMMAS, ids=str)
def test_wmma_multiplies_through_memory(random, wmma):
    assert wmma_is_right(random, wmma, wmma.statements())


def test_wmma_needs_the_layouts_that_were_loaded(random):
    assert not wmma_is_right(random, WMMA_F16, WMMA_F16.statements().replace("row.col", "row.row"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": 16}, "address 0x410 is not aligned to its fragment of 32 bytes"),
        ({"stride": 80}, "stride of 80 bytes is not a multiple of 32"),
        ({"stride": 16}, "shorter than its lines of 32"),
        ({"lane_offset": 32}, "different addresses"),
        ({"offset": 8192}, "out of range"),
        ({"warps": 2}, "races with an earlier store"),
    ],
)
def test_a_faulty_wmma_access_is_reported(options, message):
    with pytest.raises(DriverError, match=message):
        run_wmma(WMMA_F16.statements(), np.zeros(3072, np.uint32), **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".shared", ".global", "in .shared"),
        ("a.sync.aligned.row", "a.sync.aligned", "one type and one layout"),
        ("row.col", "row", "each need a layout"),
        ("f32.f32", "f32.f16.f16.f32", "unnamed if f16"),
        ("k16", "k8", "no emulated wmma"),
        ("shared.f16", "shared.bf16", "sm_70 lacks"),
        ("shared.f32", "shared.f16", "r needs 4 registers, not 8"),
        ("[%8]", "%8", "in brackets"),
    ],
)
def test_malformed_wmma_is_rejected(old, new, message):
    with pytest.raises(InstructionError, match=message):
        translate(WMMA_F16.statements().replace(old, new), PROCESSORS["sm_70"])
