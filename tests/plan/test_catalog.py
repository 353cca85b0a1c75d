"""The catalog against the vendors' own tables, and against the scope that it promises."""

from collections import Counter
from itertools import product

import pytest

from jax_mma import isa
from tests.support.reference_data import AMD_ARCHITECTURES, amd_layout, amd_mnemonic, nvidia_layout

ROWS = {row.name: row for row in isa.instructions()}
WITH_LAYOUTS = [row for row in ROWS.values() if row.family != "wmma"]


def places(layout):
    return {
        place: layout.element(*place)
        for place in product(range(layout.threads), range(layout.values))
    }


def test_names_are_unique():
    assert len(ROWS) == len(isa.instructions())


def test_every_layout_covers_its_matrix_evenly():
    for row in WITH_LAYOUTS:
        shapes = [(row.m, row.stored_k), (row.k, row.n), (row.m, row.n), (row.m, row.k // 4)]
        layouts = [row.a_layout, row.b_layout, row.c_layout, row.index_layout]
        for shape, layout in zip(shapes, layouts, strict=True):
            if layout and (row.family != "wgmma" or row.n <= 16):
                counts = Counter(places(layout).values())
                assert set(counts) == set(product(range(row.blocks), *map(range, shape))), row.name
                assert len(set(counts.values())) == 1, row.name


NVIDIA_ATOMS = {
    "mma.m8n8k4.f16.f16.f16": ("sm70_mma", "SM70_8x8x4_F16F16F16F16_TN"),
    "mma.m8n8k4.f32.f16.f16": ("sm70_mma", "SM70_8x8x4_F32F16F16F32_TN"),
    "mma.m16n8k8.f32.f16.f16": ("sm75_mma", "SM75_16x8x8_F32F16F16F32_TN"),
    "mma.m8n8k16.s32.s8.s8": ("sm75_mma", "SM75_8x8x16_S32S8S8S32_TN"),
    "mma.m16n8k16.f16.f16.f16": ("sm80_mma", "SM80_16x8x16_F16F16F16F16_TN"),
    "mma.m16n8k16.f32.f16.f16": ("sm80_mma", "SM80_16x8x16_F32F16F16F32_TN"),
    "mma.m16n8k16.f32.bf16.bf16": ("sm80_mma", "SM80_16x8x16_F32BF16BF16F32_TN"),
    "mma.m16n8k4.f32.tf32.tf32": ("sm80_mma", "SM80_16x8x4_F32TF32TF32F32_TN"),
    "mma.m16n8k8.f32.tf32.tf32": ("sm80_mma", "SM80_16x8x8_F32TF32TF32F32_TN"),
    "mma.m8n8k4.f64.f64.f64": ("sm80_mma", "SM80_8x8x4_F64F64F64F64_TN"),
    "mma.m16n8k32.s32.s8.s8": ("sm80_mma", "SM80_16x8x32_S32S8S8S32_TN"),
    "mma.m16n8k32.f32.e4m3.e4m3": ("sm89_mma", "SM89_16x8x32_F32E4M3E4M3F32_TN"),
    "mma.sp.m16n8k64.f32.e4m3.e4m3": ("sm120_mma_sparse", "SM120_SPARSE_16x8x64_F32E4M3E4M3_TN"),
    "wgmma.m64n8k32.s32.s8.s8": ("sm90_wgmma", "SM90_64x8x32_S32S8S8_RS_TN"),
    "wgmma.m64n8k32.f32.e4m3.e4m3": ("sm90_wgmma", "SM90_64x8x32_F32E4M3E4M3_RS_TN"),
    "wgmma.sp.m64n8k32.f32.bf16.bf16": ("sm90_wgmma_sparse", "SM90_SPARSE_64x8x32_F32BF16BF16_RS"),
    "wgmma.sp.m64n8k64.s32.s8.s8": ("sm90_wgmma_sparse", "SM90_SPARSE_64x8x64_S32S8S8_RS_TN"),
    "wgmma.sp.m64n8k64.f32.e4m3.e4m3": (
        "sm90_wgmma_sparse",
        "SM90_SPARSE_64x8x64_F32E4M3E4M3_RS_TN",
    ),
    **{
        f"mma.m16n8k{k}.f64.f64.f64": ("sm90_mma", f"SM90_16x8x{k}_F64F64F64F64_TN")
        for k in (4, 8, 16)
    },
    **{
        f"wgmma.m64n{n}k16.f32.bf16.bf16": ("sm90_wgmma", f"SM90_64x{n}x16_F32BF16BF16_RS")
        for n in (8, 16, 32, 64, 128, 192, 256)
    },
}


@pytest.mark.parametrize("name", NVIDIA_ATOMS)
def test_nvidia_layouts(name):
    row = ROWS[name]
    # The tables count a sparse A's pruned positions, and an index by its four bits.
    operands = {
        "A": (row.a_layout, 1 + row.sparse),
        "B": (row.b_layout, 1),
        "C": (row.c_layout, 1),
        "E": (row.index_layout, 4),
    }
    for operand, (layout, step) in operands.items():
        if layout:
            table = nvidia_layout(*NVIDIA_ATOMS[name], operand)
            expected = {
                (thread, value // step): (0, r, c // step)
                for (thread, value), (r, c) in table.items()
                if value % step == 0
            }
            assert {
                place: element for place, element in places(layout).items() if element.block == 0
            } == expected, operand


@pytest.mark.parametrize("target", AMD_ARCHITECTURES)
def test_amd_layouts(target):
    for row in isa.instructions(target):
        mnemonic = amd_mnemonic(f"__builtin_amdgcn_{row.builtin}", target.replace("1200", "1201"))
        assert mnemonic, row.name
        operands = {
            "A": (row.a_layout, row.a_type.bits),
            "B": (row.b_layout, row.b_type.bits),
            "D": (row.c_layout, row.c_type.bits),
            "K": (row.index_layout, 4),
        }
        for operand, (layout, bits) in operands.items():
            if not layout:
                continue
            table = amd_layout(AMD_ARCHITECTURES[target], mnemonic, operand)
            for (lane, value), (block, r, c) in places(layout).items():
                # For a sparse A the table names a group of four and the field of its two values.
                in_group = c % 2 if operand == "A" and row.sparse else 0
                column = (
                    4 * c if operand == "K" else c // 2 * 4 if operand == "A" and row.sparse else c
                )
                assert table[block, r, column][:2] == (lane, (value - in_group) * bits), (
                    row.name,
                    operand,
                )


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        (
            "v_smfmac_f32_16x16x64_f16",
            {
                (0, 0): (0, 0),
                (0, 2): (0, 4),
                (0, 4): (1, 0),
                (1, 0): (2, 0),
                (2, 0): (0, 8),
                (3, 7): (3, 13),
            },
        ),
        (
            "v_smfmac_f32_16x16x128_fp8_fp8.e4m3.e4m3",
            {(0, 8): (1, 0), (1, 0): (2, 0), (2, 0): (0, 16), (3, 1): (2, 17)},
        ),
    ],
)
def test_gfx950_pairs_a_with_b_as_a_published_probe_found(name, pairs):
    """With every index keeping positions 0 and 1. Places are (lane / 16, element)."""
    row = ROWS[name]
    for (a_group, a_value), (b_group, b_value) in pairs.items():
        stored = row.a_layout.element(16 * a_group, a_value).column
        assert row.b_layout.element(16 * b_group, b_value).row == stored // 2 * 4 + stored % 2


def test_every_shape_of_accera_is_there():
    def shapes(target, dtype):
        rows = isa.instructions(target)
        return {
            row.shape_name for row in rows if row.a_type.stored.name == dtype and not row.sparse
        }

    def amd(blocked, large, small):
        return {
            f"M64xN64xK{blocked}_B4",
            f"M64xN64xK{blocked}_B2",
            f"M32xN32xK{large}_B1",
            f"M16xN16xK{small}_B1",
        }

    assert shapes("gfx908", "float32") == amd(1, 2, 4)
    assert shapes("gfx908", "bfloat16") == amd(2, 4, 8)
    assert shapes("gfx908", "float16") == shapes("gfx908", "int8") == amd(4, 8, 16)
    assert "M16xN16xK8_B1" in shapes("sm_80", "float32")
    for dtype in ("float16", "bfloat16", "int8", "uint8"):
        assert shapes("sm_80", dtype) >= {"M16xN16xK16_B1", "M32xN8xK16_B1", "M8xN32xK16_B1"}


def test_every_smfmac_is_there():
    def sparse_shapes(target):
        return {
            (row.a_type.bits, row.a_type.integer, row.m, row.k)
            for row in isa.instructions(target)
            if row.sparse
        }

    narrow = {(16, False, 16, 32), (16, False, 32, 16)} | {
        (8, kind, m, 1024 // m) for kind in (False, True) for m in (16, 32)
    }
    assert sparse_shapes("gfx942") == narrow
    assert sparse_shapes("gfx950") == narrow | {(*rest, 2 * k) for *rest, k in narrow}
