"""The emulator's wgmma: lane maps, descriptors, arithmetic, and the parsing of its PTX."""

from dataclasses import dataclass

import numpy as np
import pytest

from tests.emulator.harness import DriverError, launch, wgmma_header
from tests.emulator.instruction import InstructionError, translate
from tests.emulator.probe import DTYPES
from tests.emulator.processors import PROCESSORS
from tests.support.reference_data import nvidia_layout

# Shared memory holds A's tile and then B's.
A_START, TILE_BYTES = 1024, 24576

ONE_PRODUCT = f"""
  for (uint32_t word = thread; word < {2 * TILE_BYTES // 4}; word += 128) {{
    store_smem(shared + 4 * word, buffers[0][word]);
  }}
  fence_async_proxy();
  sync_threads(0, 128);
  const auto* descriptors = reinterpret_cast<const uint64_t*>(buffers[1]);
  uint32_t a[4];
  Sum d[N / 2];
  memcpy(a, buffers[2] + 4 * thread, sizeof(a));
  memcpy(d, buffers[4] + N / 2 * thread, sizeof(d));
  wgmma_fence();
  multiply(d, descriptors[0], descriptors[1], buffers[3][thread], a);
  wgmma_commit();
  wgmma_wait<0>();
  for (uint32_t i = 0; i < N / 2; ++i) {{
    store_global(buffers[5] + N / 2 * thread + i, bit_cast<uint32_t>(d[i]));
  }}
"""


def tile(matrix, start, swizzle, mn_major):
    """The bytes and descriptor of an [mn, k] matrix, in PTX's canonical layouts.

    These are built from atoms of eight lines, each as wide as the swizzle. A gap of one atom after
    each row of atoms makes the two offsets differ.
    """
    lines = np.ascontiguousarray(matrix.T if mn_major else matrix).view(np.uint8)
    width = swizzle or 16
    lines = np.pad(lines, ((0, 0), (0, -lines.shape[1] % width + width)), constant_values=0xFF)
    atoms = lines.reshape(len(lines) // 8, 8, -1, width // 16, 16).swapaxes(1, 2).copy()
    for line in range(8):
        atoms[:, :, line] = atoms[:, :, line, np.arange(width // 16) ^ line * width // 128]
    down, across = atoms.strides[:2]
    leading, stride = (down, across) if mn_major and not swizzle else (across, down)
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    descriptor = start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62
    return np.pad(atoms.ravel(), (0, TILE_BYTES - atoms.size)), descriptor


@dataclass(frozen=True)
class Wgmma:
    a_type: str = "bf16"
    b_type: str = "bf16"
    n: int = 8
    sparse: bool = False
    a_in_registers: bool = False
    selector: int = 0
    scale_d: int = 1
    scale_a: int = 1
    transpose_a: bool = False
    transpose_b: bool = False

    @property
    def element_bytes(self):
        return np.dtype(DTYPES[self.a_type]).itemsize

    @property
    def stored_k(self):
        return 32 // self.element_bytes

    @property
    def k(self):
        return self.stored_k * (2 if self.sparse else 1)

    @property
    def is_integer(self):
        return self.a_type in ("s8", "u8")

    def header(self):
        mnemonic = (
            f"wgmma.mma_async{'.sp' * self.sparse}.sync.aligned.m64n{self.n}k{self.k}"
            f".{'s32' if self.is_integer else 'f32'}.{self.a_type}.{self.b_type}"
        )
        operands = ["{a}" if self.a_in_registers else "{a_descriptor}", "{b_descriptor}"]
        operands += ["{metadata}", self.selector] * self.sparse
        operands += [self.scale_d] + [self.scale_a, 1] * (not self.is_integer)
        if self.element_bytes == 2:
            operands += [int(self.transpose_a)] * (not self.a_in_registers)
            operands += [int(self.transpose_b)]
        return wgmma_header(mnemonic, ", ".join(map(str, operands)), self.n // 2)

    def run(self, a, b, d=0, metadata=0x44444444, swizzle=0):
        """`d` and the result are by thread and value, as is `a` if it is in registers."""
        a, b = np.asarray(a).astype(DTYPES[self.a_type]), np.asarray(b).astype(DTYPES[self.b_type])
        in_shared = np.zeros((64, self.stored_k), a.dtype) if self.a_in_registers else a
        a_tile, a_descriptor = tile(in_shared, A_START, swizzle, self.transpose_a)
        b_tile, b_descriptor = tile(b.T, A_START + TILE_BYTES, swizzle, self.transpose_b)
        d = np.full((128, self.n // 2), d, np.int32 if self.is_integer else np.float32)
        result = np.empty_like(d)
        launch(
            f"constexpr uint32_t N = {self.n};" + ONE_PRODUCT,
            instruction=self.header(),
            operands=[
                np.concatenate([a_tile, b_tile]),
                np.array([a_descriptor, b_descriptor], np.uint64),
                np.ascontiguousarray(a),
                np.full(128, metadata, np.uint32),
                d,
            ],
            results=[result],
            shared_bytes=2 * TILE_BYTES,
        )
        return result

    def dot(self, a_row, b_column, d=0, **options):
        """With every row of A alike, and every column of B."""
        a, b = np.zeros((64, self.stored_k)), np.zeros((self.k, self.n))
        a[:, : len(a_row)] = a_row
        b.T[:, : len(b_column)] = b_column
        (result,) = np.unique(self.run(a, b, d, **options))
        return result


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape)


def positions(file_stem, atom, operand):
    """Rows and columns, each by thread and value."""
    layout = nvidia_layout(file_stem, atom, operand)
    return tuple(np.array([layout[key] for key in sorted(layout)]).T.reshape(2, 128, -1))


@pytest.mark.parametrize(
    ("atom", "dtype", "n"),
    [
        ("64x8x16_F32BF16BF16_RS", "bf16", 8),
        ("64x96x16_F32BF16BF16_RS", "bf16", 96),
        ("64x256x16_F32BF16BF16_RS", "bf16", 256),
        ("64x8x8_F32TF32TF32_RS_TN", "tf32", 8),
        ("64x8x32_S32S8S8_RS_TN", "s8", 8),
        ("64x8x32_F32E4M3E4M3_RS_TN", "e4m3", 8),
    ],
)
def test_dense_lane_maps_match_the_vendors(atom, dtype, n):
    in_a, in_c = (positions("sm90_wgmma", f"SM90_{atom}", operand) for operand in "AC")
    wgmma = Wgmma(dtype, dtype, n, a_in_registers=True)
    a, b, c = integers(64, wgmma.k), integers(wgmma.k, n, seed=1), integers(64, n, seed=2)
    np.testing.assert_array_equal(wgmma.run(a[in_a], b, c[in_c]), (a @ b + c)[in_c])


@pytest.mark.parametrize("a_in_registers", [False, True])
@pytest.mark.parametrize(
    ("atom", "dtype", "selector"),
    [
        ("64x8x32_F32BF16BF16_RS", "bf16", 0),
        ("64x8x32_F32BF16BF16_RS", "bf16", 1),
        ("64x8x16_F32TF32TF32_RS_TN", "tf32", 0),
        ("64x8x16_F32TF32TF32_RS_TN", "tf32", 1),
        ("64x8x64_S32S8S8_RS_TN", "s8", 0),
        ("64x8x64_F32E4M3E4M3_RS_TN", "e4m3", 0),
    ],
)
def test_sparse_lane_maps_match_the_vendors(atom, dtype, selector, a_in_registers):
    (a_rows, a_columns), in_c, (e_rows, e_columns) = (
        positions("sm90_wgmma_sparse", f"SM90_SPARSE_{atom}", operand) for operand in "ACE"
    )
    wgmma = Wgmma(dtype, dtype, sparse=True, a_in_registers=a_in_registers, selector=selector)
    kept = {0x4: [0, 1], 0x8: [0, 2], 0x9: [1, 2], 0xC: [0, 3], 0xD: [1, 3], 0xE: [2, 3]}
    kept, group = ({0x4: [0], 0xE: [1]}, 2) if dtype == "tf32" else (kept, 4)
    nibbles = np.random.default_rng(2).choice(list(kept), (64, wgmma.k // group))
    stored, b = integers(64, wgmma.stored_k), integers(wgmma.k, 8, seed=1)
    columns = [[group * i + p for i, code in enumerate(row) for p in kept[code]] for row in nibbles]
    a = np.zeros((64, wgmma.k))
    np.put_along_axis(a, np.array(columns), stored, axis=1)

    metadata = nibbles[e_rows[:, ::group], e_columns[:, ::group] // group] @ 16 ** np.arange(8)
    if wgmma.element_bytes > 1:
        metadata[np.arange(128) % 4 // 2 != selector] = 0  # illegal, if it were read
    if a_in_registers:
        stored = stored[a_rows[:, ::2], a_columns[:, ::2] // 2]
    np.testing.assert_array_equal(wgmma.run(stored, b, metadata=metadata), (a @ b)[in_c])


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_shared_layouts(sparse, transpose_a, transpose_b, swizzle):
    wgmma = Wgmma(n=80, sparse=sparse, transpose_a=transpose_a, transpose_b=transpose_b)
    a, b = integers(64, 16), integers(wgmma.k, 80, seed=1)
    metadata = 0xE4E4E4E4  # reaches all of B
    if sparse and swizzle == 32 and not transpose_b:
        with pytest.raises(DriverError, match="past the width of its swizzle"):
            wgmma.run(a, b, metadata=metadata, swizzle=swizzle)
        return
    faced = b[np.tile([0, 1, 6, 7], 4) + np.repeat([0, 8, 16, 24], 4)] if sparse else b
    # [warp, lower, quad, block, lane, pair] to [warp, quad, lane, block, lower, pair]
    expected = (a @ faced).reshape(4, 2, 8, 10, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(128, 40)
    np.testing.assert_array_equal(wgmma.run(a, b, metadata=metadata, swizzle=swizzle), expected)


@pytest.mark.parametrize(
    ("wgmma", "a", "b", "d", "expected"),
    [
        (Wgmma(scale_d=0), [2], [3], np.nan, 6),
        (Wgmma(scale_a=-1), [2], [3], 1, -5),
        (Wgmma(), [1.5], [2**-24], 1, 1),  # toward zero
        (Wgmma(), [2**127], [4], 0, np.inf),
        (Wgmma(), [0], [np.inf], 0, np.nan),
        (Wgmma("f16", "f16"), [2**-24], [65504], 0, 65504 * 2**-24),
        (Wgmma("tf32", "tf32"), [1 + 2**-10 + 2**-11 + 2**-12], [1], 0, 1 + 2**-10),
        (Wgmma("e4m3", "e5m2"), [448], [-57344], 0, -448 * 57344),
        (Wgmma("e5m2", "e4m3"), [np.inf, 1], [2**-9, 1], 0, np.inf),
        (Wgmma("e4m3", "e4m3"), [np.nan], [1], 0, np.nan),
        (Wgmma("e4m3", "e4m3"), [16] + [0.125] * 31, [16] + [0.125] * 31, 0, 256),
        (Wgmma("e4m3", "e4m3"), [0.125] * 32, [0.125] * 32, 256, 256),
        (Wgmma("e4m3", "e4m3"), [0.125] * 32, [0.25] * 32, 256, 257),
        (Wgmma("s8", "u8"), [-128], [255], 0, -32640),
        (Wgmma("u8", "s8"), [255], [1], 2**31 - 1, -(2**31) + 254),
        (Wgmma(sparse=True), [1, 2], [3, 4, np.inf, np.nan], 0, 11),
        (Wgmma(sparse=True), [1, 0], [3, np.inf, 0, 0], 0, np.nan),
    ],
)
def test_arithmetic(wgmma, a, b, d, expected):
    np.testing.assert_equal(wgmma.dot(a, b, d), expected)


@pytest.mark.parametrize(
    ("dtype", "nibble"), [("bf16", 0x0), ("bf16", 0x5), ("s8", 0xA), ("s8", 0xF), ("tf32", 0x8)]
)
def test_illegal_metadata_is_reported(dtype, nibble):
    with pytest.raises(DriverError, match=r"nibble 1 of metadata .* is illegal"):
        Wgmma(dtype, dtype, sparse=True).dot([1], [1], metadata=0x44444404 | nibble << 4)


@pytest.mark.parametrize(
    ("wgmma", "message"),
    [
        (Wgmma("s8", "s8", sparse=True, selector=1), "selector 1 is out of range"),
        (Wgmma(scale_d=2), "scale-d must be"),
        (Wgmma(scale_a=0), "must be 1 or -1"),
        (Wgmma(transpose_b=2), "transpose flags"),
    ],
)
def test_illegal_immediates_are_reported(wgmma, message):
    with pytest.raises(DriverError, match=message):
        wgmma.dot([1], [1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".sp.sync", ".sync.sp", "no emulated instruction"),
        (".sp.", ".", "no shape"),
        ("m64n8k", "m64n12k", "no shape"),
        ("m64n8k", "m64n16k", "needs 8 registers"),
        ("bf16.bf16", "bf16.f16", "multiplies bf16 by f16"),
        ("%0, %1", "%1, %0", "accumulators must be"),
        ('"+f"(d[0])', '"=f"(d[0])', r'd must be bound with "\+f"'),
        ("%5, %6", "%6, %5", 'b-desc must be bound with "l"'),
        (", 0, 0;", ", 0;", "end before imm-trans-b"),
        (", 0, 0;", ", 0, 0, 0;", "one too many"),
    ],
)
def test_malformed_ptx_is_rejected(old, new, message):
    with pytest.raises(InstructionError, match=message):
        translate(Wgmma(sparse=True).header().replace(old, new), PROCESSORS["sm_90"])
