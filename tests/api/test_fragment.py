"""Fragments: the catalog against the emulator and GPUs, the probe's machine code, and refusals."""

import re
from contextlib import nullcontext
from dataclasses import FrozenInstanceError, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from jax_mma import fragment, isa
from jax_mma.compiler import clang, nvrtc
from jax_mma.fragment import probe
from jax_mma.isa.target import target_named
from jax_mma.runtime.device import Device
from tests.emulator import emulate, launch_count
from tests.support.backends import running_on
from tests.support.oracle import (
    INDEX_PAIRS,
    assert_exact,
    every_finite_value,
    f64,
    masked,
    small_integers,
)

DENSE = "mma.m16n8k16.f32.f16.f16"
SPARSE = "mma.sp.m16n8k32.f32.f16.f16"
VOLTA = "mma.m8n8k4.f32.f16.f16"
SMFMAC = "v_smfmac_f32_16x16x32_f16"
FOUR_BLOCKS = "v_mfma_f32_16x16x4_4b_f16"
FP6_BY_FP4 = "v_mfma_scale_f32_16x16x128_f8f6f4.e2m3.e2m1"

# One for each way in which operands reach an instruction.
QUICK = {
    VOLTA,
    SPARSE,
    "wmma.m32n8k16.s32.s8.s8",
    "wgmma.sp.m64n16k32.f32.bf16.bf16",
    "v_mfma_f64_16x16x4_f64",
    FP6_BY_FP4,
    "v_swmmac_f16_16x16x32_f16",
}
EVERY_ROW_AND_TARGET = [
    pytest.param(
        row,
        target,
        id=f"{row.name}-{target}",
        marks=() if row.name in QUICK and target == row.targets[-1] else pytest.mark.sweep,
    )
    for row in isa.instructions()
    for target in row.targets
]


def matrices(random, row, depths=1):
    """A, `depths` instructions deep, and B and C."""
    blocks = (row.blocks,) if row.blocks > 1 else ()
    a = small_integers(random, (*blocks, row.m, depths * row.k), row.a_type.stored.name)
    b = small_integers(random, (*blocks, row.k, row.n), row.b_type.stored.name)
    c = small_integers(random, (*blocks, row.m, row.n), row.c_type.name)
    return masked(random, a, axis=-1) if row.sparse else a, b, c


def loaded(name, *arrays):
    return [fragment.load(array, name, role) for array, role in zip(arrays, "ABC", strict=False)]


def zeros(name, role):
    row = fragment.instruction(name)
    shapes = {"A": (row.m, row.stored_k), "B": (row.k, row.n), "C": (row.m, row.n)}
    shape = (row.blocks,) * (row.blocks > 1) + shapes[role]
    return fragment.load(np.zeros(shape, getattr(row, f"{role.lower()}_type").name), row, role)


def random_positions(random, rows, values):
    return random.choice(INDEX_PAIRS, (rows, values // 2)).reshape(rows, values)


def expanded(kept, positions):
    dense = np.zeros((kept.shape[0], 2 * kept.shape[1]))
    np.put_along_axis(dense, np.arange(kept.shape[1]) // 2 * 4 + positions, f64(kept), axis=1)
    return dense


def on(place, target):
    return nullcontext() if place == "catalog" else running_on(place, target)


everywhere = pytest.mark.parametrize("place", ["catalog", "emulator", "gpu"])


@everywhere
@pytest.mark.parametrize(("row", "target"), EVERY_ROW_AND_TARGET)
def test_row(random, row, target, place):
    a, b, c = matrices(random, row, row.index_sets)
    last = row.index_sets - 1
    launches = launch_count()
    with on(place, target), jax.enable_x64(row.c_type.bits == 64):
        operands = [fragment.load(b, row, "B"), fragment.load(c, row, "C")]
        if row.sparse:
            sparse = jax_mma.compress(a, axis=-1)
            result = fragment.mma(
                fragment.load(sparse, row, "A", (0, last * row.k)),
                *operands,
                fragment.load_index(sparse, row, sets=row.index_sets),
                **{"abid" if target.startswith("gfx") else "selector": last},
            )
        else:
            result = fragment.mma(fragment.load(a, row, "A"), *operands)
        expected = f64(a)[..., last * row.k :] @ f64(b) + f64(c)
        assert_exact(fragment.store(result), expected, row.c_type.name)
    assert launch_count() - launches == (place == "emulator")


@pytest.mark.parametrize(("row", "target"), EVERY_ROW_AND_TARGET)
def test_the_probe_compiles(row, target):
    target = target_named(target)
    source = probe.source(row, probe.Modifiers(choice=row.index_sets - 1), target)
    if target.vendor == "amd":
        assert (
            len(re.findall(r"\bv_(?:mfma|smfmac|wmma|swmmac)_", clang.assembly(source, target)))
            == 1
        )
    else:
        log = nvrtc.compile(source, target).log
        assert " 0 bytes spill stores" in log
        assert "C75" not in log  # the assembler had to add a fence or a wait


def test_cbsz_and_abid_reach_the_machine_code():
    target = target_named("gfx942")
    source = probe.source(fragment.instruction(SMFMAC), probe.Modifiers(1, 3), target)
    assert re.search(rf"{SMFMAC} .* cbsz:1 abid:3", clang.assembly(source, target))


def test_only_the_device_exposes_a_wrong_lane_map(random):
    row = fragment.instruction(VOLTA)
    f16_sums = fragment.instruction("mma.m8n8k4.f16.f16.f16")
    wrong = replace(row, name="misread", c_layout=f16_sums.c_layout)
    a, b, c = matrices(random, row)
    expected = f64(a) @ f64(b) + f64(c)
    assert_exact(fragment.store(fragment.mma(*loaded(wrong, a, b, c))), expected)
    with emulate("sm_75"):
        assert (f64(fragment.store(fragment.mma(*loaded(wrong, a, b, c)))) != expected).any()


def test_a_device_without_the_instruction_follows_the_catalog(random):
    a, b, c = matrices(random, fragment.instruction(VOLTA))
    launches = launch_count()
    with emulate("gfx942"):
        result = fragment.store(fragment.mma(*loaded(VOLTA, a, b, c)))
    assert_exact(result, f64(a) @ f64(b) + f64(c))
    assert launch_count() == launches


@pytest.mark.parametrize(
    ("target", "platform", "name"), [("sm_90", "cuda", DENSE), ("gfx942", "rocm", FOUR_BLOCKS)]
)
def test_the_launch_is_lowered_only_for_its_platform(monkeypatch, target, platform, name):
    monkeypatch.setattr(fragment.product, "current_device", lambda: Device(target_named(target)))
    traced = jax.jit(lambda: product(name)).trace()
    assert "@jax_mma_launch(" in traced.lower(lowering_platforms=(platform,)).as_text()
    assert "jax_mma_launch" not in traced.lower(lowering_platforms=("cpu",)).as_text()


@everywhere
def test_voltas_four_products_are_independent(place):
    """The example of NVIDIA's forum, on raw registers: quad pair q has A = q + 1 and B = 1."""
    row = fragment.instruction(VOLTA)
    quad_pair = np.arange(32)[:, None] // 4 % 4
    with on(place, "sm_75"):
        a = fragment.Fragment(jnp.tile(quad_pair + 1, 4).astype(jnp.float16), row, "A")
        b = fragment.Fragment(jnp.ones((32, 4), jnp.float16), row, "B")
        result = fragment.mma(a, b, zeros(VOLTA, "C"))
    sums = np.array([4, 8, 12, 16])
    assert_exact(result.values, np.tile(sums[quad_pair], 8))
    assert_exact(fragment.store(result), np.tile(sums[:, None, None], (8, 8)))


@pytest.mark.parametrize(
    "row",
    [row for row in isa.instructions() if "smfmac" in row.name and row.a_type == row.b_type],
    ids=lambda row: row.name,
)
def test_amds_index_bits(random, row):
    """Lane i + M g has row i from k = g E, and set s starts at bit s E, with E = K M / 64."""
    depth = row.k * row.m // 64
    positions = random_positions(random, row.m, 32 // depth * row.k // 2)
    nibbles = (positions[:, 0::2] + 4 * positions[:, 1::2]).reshape(row.m, 32 // depth, -1)
    expected = np.zeros(64, np.uint32)
    for (i, s, group), nibble in np.ndenumerate(nibbles):
        g, q = divmod(group, depth // 4)
        expected[i + row.m * g] |= int(nibble) << s * depth + 4 * q
    index = jax.jit(lambda each: fragment.load_index(each, row, sets=32 // depth))(positions)
    np.testing.assert_array_equal(index.values, expected)


def test_nvidias_index_bits():
    """Row 9, k 20 to 23 is in bits 20 to 23 of lane 5, and under selector 1 of lane 7."""
    positions = np.tile([0, 1], (16, 16))
    positions[9, 10:12], positions[9, 26:28] = (2, 3), (1, 2)
    expected = np.full(32, 0x44444444)
    expected[5], expected[7] = 0x44E44444, 0x44944444
    np.testing.assert_array_equal(fragment.load_index(positions, SPARSE, sets=2).values, expected)


@everywhere
@pytest.mark.parametrize(("cbsz", "abid", "chosen"), [(0, 2, 2), (1, 2, 0)])
def test_abid_chooses_the_index_set_unless_cbsz_is_set(random, place, cbsz, abid, chosen):
    kept, b = (small_integers(random, shape, "float16") for shape in ((16, 16), (32, 16)))
    positions = random_positions(random, 16, 64)
    with on(place, "gfx942"):
        index = fragment.load_index(positions, SMFMAC, sets=4)
        operands = (*loaded(SMFMAC, kept, b), zeros(SMFMAC, "C"), index)
        result = fragment.store(fragment.mma(*operands, cbsz=cbsz, abid=abid))
    assert_exact(result, expanded(kept, np.split(positions, 4, axis=1)[chosen]) @ f64(b))


@everywhere
def test_cbsz_broadcasts_blocks_of_a(random, place):
    a, b, c = matrices(random, fragment.instruction(FOUR_BLOCKS))
    with on(place, "gfx942"):
        result = fragment.store(fragment.mma(*loaded(FOUR_BLOCKS, a, b, c), cbsz=1, abid=1))
    assert_exact(result, f64(a)[[1, 1, 3, 3]] @ f64(b) + f64(c))


def test_nan_that_faces_a_pruned_position_is_not_read():
    b = np.ones((32, 8), np.float16)
    b[2::4] = np.nan
    index = fragment.load_index(np.tile([0, 3], (16, 8)), SPARSE)
    operands = loaded(SPARSE, np.ones((16, 16), np.float16), b)
    assert_exact(fragment.mma(*operands, zeros(SPARSE, "C"), index).values, np.full((32, 4), 16))


@everywhere
def test_every_narrow_value_survives_packing(place):
    a = np.resize(every_finite_value("float6_e2m3fn"), (16, 128))
    b = np.zeros((128, 16), "float4_e2m1fn")
    b[np.arange(16) * 7, np.arange(16)] = every_finite_value("float4_e2m1fn")
    with on(place, "gfx950"):
        fragments = loaded(FP6_BY_FP4, a, b)
        assert fragments[0].dtype == a.dtype
        assert_exact(fragment.store(fragments[0]), f64(a), "bfloat16")
        result = fragment.mma(*fragments, zeros(FP6_BY_FP4, "C"))
    assert_exact(fragment.store(result), f64(a) @ f64(b))


def test_the_catalog_rounds_tf32_inputs():
    a, b = np.full((16, 4), 1 + 3 * 2**-12, np.float32), np.ones((4, 8), np.float32)
    operands = loaded("mma.m16n8k4.f32.tf32.tf32", a, b, np.zeros((16, 8), np.float32))
    assert_exact(fragment.mma(*operands).values, np.full((32, 4), 4 * (1 + 2**-10)))


def test_six_bit_fragments_hold_only_six_bit_values():
    a = fragment.load(jnp.full((16, 128), 1.07, jnp.bfloat16), FP6_BY_FP4, "A")
    assert set(f64(a.values).flat) == {1.125}
    assert set(f64(fragment.map(lambda x: 100 * x, a).values).flat) == {7.5}


@everywhere
def test_a_sparse_gemm_under_jit_with_traced_offsets(random, place):
    a = masked(random, small_integers(random, (32, 128), "float16"), axis=-1)
    b = small_integers(random, (128, 24), "float16")

    @jax.jit
    def tile(sparse, b, result, i, j):
        def step(depth, sums):
            index = fragment.load_index(sparse, SPARSE, (i, 32 * depth))
            left = fragment.load(sparse, SPARSE, "A", (i, 32 * depth))
            return fragment.mma(left, fragment.load(b, SPARSE, "B", (32 * depth, j)), sums, index)

        sums = jax.lax.fori_loop(0, 4, step, zeros(SPARSE, "C"))
        return fragment.store(fragment.map(jax.nn.relu, sums), result, (1, i, j))

    with on(place, "sm_90"):
        result = tile(jax_mma.compress(a, axis=-1), b, -jnp.ones((2, 32, 24)), 16, 8)
    expected = -np.ones((2, 32, 24))
    expected[1, 16:, 8:16] = np.maximum(f64(a) @ f64(b), 0)[16:, 8:16]
    assert_exact(result, expected)


@everywhere
def test_vmap_and_grad(random, place):
    a, b, c = matrices(random, fragment.instruction(VOLTA))

    def total(a):
        return fragment.store(fragment.mma(*loaded(VOLTA, a, b, c))).sum()

    stack = np.stack([a, 2 * a])
    with on(place, "sm_75"):
        totals, gradients = jax.jit(jax.vmap(jax.value_and_grad(total)))(stack)
    assert_exact(totals, (f64(stack) @ f64(b) + f64(c)).sum((1, 2, 3)))
    assert_exact(gradients, np.ones((2, 4, 8, 8)) @ f64(b).swapaxes(1, 2))


def test_a_fragment_is_typed_opaque_and_immutable():
    c = zeros(VOLTA, "C")
    assert repr(c) == f"Fragment(C: float32[4, 8, 8] of {VOLTA})"
    with pytest.raises(FrozenInstanceError):
        c.role = "A"
    with pytest.raises(TypeError, match=r"fragment\.store"):
        np.asarray(c)
    with pytest.raises(ValueError, match=r"needs float16\[32, 4\].*fragment\.load"):
        fragment.Fragment(c.values, c.instruction, "A")
    with pytest.raises(ValueError, match=r"but has float16\[32, 8\]"):
        fragment.store(jax.tree.map(lambda leaf: leaf.astype(jnp.float16), c))


@pytest.mark.parametrize(
    "function",
    [
        jnp.sin,
        jax.nn.softplus,
        lambda x: jax.nn.gelu(x, approximate=False),
        lambda x: jnp.where(x > 0, x, jnp.zeros_like(x)) * jnp.sqrt(2.0),
        lambda x: x / x.shape[-1],
    ],
)
def test_map(random, function):
    c = random.standard_normal((16, 8), np.float32)
    result = jax.jit(lambda each: fragment.map(function, each))(fragment.load(c, DENSE, "C"))
    np.testing.assert_array_equal(fragment.store(result), jax.jit(function)(c))


def test_map_takes_several_fragments_and_traced_scalars(random):
    c, d = small_integers(random, (2, 16, 8), "float32")
    axpy = jax.jit(lambda alpha, *each: fragment.map(lambda x, y: alpha * x + y, *each))
    result = axpy(3.0, fragment.load(c, DENSE, "C"), fragment.load(d, DENSE, "C"))
    assert_exact(fragment.store(result), 3 * c + d)
    with pytest.raises(ValueError, match="one instruction and role"):
        fragment.map(jnp.add, zeros(DENSE, "A"), zeros(DENSE, "B"))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (jax.nn.softmax, ValueError, "uses reduce_max"),
        (jnp.flip, ValueError, "uses rev"),
        (lambda x: jnp.cumsum(x, 0), ValueError, "uses cumsum"),
        (lambda x: x - x[0, 0], ValueError, "uses .*slice"),
        (jnp.tril, ValueError, "uses iota"),
        (lambda x: x * np.eye(16, 8, dtype=np.float32), ValueError, "captures an array"),
        (lambda x: x > 0, TypeError, r"gives bool\[16,8\].*astype\(jnp.float32\)"),
        (lambda x: 1.0, TypeError, "same shape"),
    ],
)
def test_map_refuses(function, error, message):
    with pytest.raises(error, match=message):
        fragment.map(function, zeros(DENSE, "C"))


@pytest.mark.parametrize(
    ("arguments", "options", "name"),
    [
        (("M32xN32xK8_B1", jnp.float16), {}, "v_mfma_f32_32x32x8_f16"),
        (("M64xN64xK4_B4", jnp.float16), {}, FOUR_BLOCKS),
        (("M16xN8xK32_B1", jnp.int8, jnp.uint8), {}, "mma.m16n8k32.s32.s8.u8"),
        (("M8xN8xK4_B4",), {}, VOLTA),
        (("M8xN8xK4_B4",), {"c_dtype": jnp.float16}, "mma.m8n8k4.f16.f16.f16"),
        (("M16xN16xK32_B1", jnp.float16), {"target": "gfx950"}, "v_mfma_f32_16x16x32_f16"),
        (("M16xN16xK32_B1", jnp.float16), {"target": "gfx950", "sparse": True}, SMFMAC),
    ],
)
def test_accera_shapes(arguments, options, name):
    assert fragment.instruction(*arguments, **options).name == name


def test_the_device_settles_an_ambiguous_shape():
    with pytest.raises(ValueError, match=r"can mean wmma.*v_mfma.*the target"):
        fragment.instruction("M16xN16xK16_B1", jnp.float16)
    with emulate("gfx1201"):
        assert fragment.instruction("M16xN16xK16_B1", "float16").name == "v_wmma_f32_16x16x16_f16"


HALVES = np.ones((32, 64), np.float16)
FIRST_TWO = np.tile([0, 1], (16, 8))


def product(name, roles="ABC", index=None, **modifiers):
    index = fragment.load_index(FIRST_TWO, index) if index else None
    return fragment.mma(*(zeros(name, role) for role in roles), index, **modifiers)


REFUSALS = {
    f"nearest name is '{DENSE}'": lambda: fragment.load(HALVES, DENSE[:-1], "A"),
    "No form of M8xN8xK4_B4 .* Use one of": lambda: fragment.instruction("M8xN8xK4_B4", "int8"),
    'Unknown role .D.. Use "A"': lambda: fragment.load(HALVES, DENSE, "D"),
    r"is float32, but the array is float16.*astype": lambda: fragment.load(HALVES, DENSE, "C"),
    "after the array": lambda: fragment.load(DENSE, HALVES, "A"),
    "not an Instruction": lambda: fragment.Fragment(HALVES, DENSE, "A"),
    "cannot take a tile": lambda: fragment.store(zeros(DENSE, "A"), jax_mma.prune(HALVES), (0, 0)),
    "jax_enable_x64": lambda: fragment.load(np.ones((8, 4)), "mma.m8n8k4.f64.f64.f64", "A"),
    r"\(16, 8\), but .* Pass an `offset`": lambda: fragment.load(HALVES, DENSE, "B"),
    r"\(4, 8, 4\), but .* at least as large": lambda: fragment.load(HALVES, VOLTA, "A", (0, 0)),
    "offset 17 .* from 0 to 16": lambda: fragment.load(HALVES, DENSE, "A", (17, 0)),
    "offset -1 .* from 0 to 48": lambda: fragment.load(HALVES, DENSE, "A", (0, -1)),
    "is 3. Give an integer for each axis": lambda: fragment.load(HALVES, DENSE, "A", 3),
    r"0.5\). Give an integer": lambda: fragment.load(HALVES, DENSE, "A", (0, 0.5)),
    "offset 57 .* from 0 to 56": lambda: fragment.store(zeros(DENSE, "B"), HALVES, (0, 57)),
    "C of .* but the array is float16": lambda: fragment.store(zeros(DENSE, "C"), HALVES, (0, 0)),
    "is dense. Load .*todense": lambda: fragment.load(jax_mma.prune(HALVES), DENSE, "A", (0, 0)),
    "prune with axis=-1": lambda: fragment.load(jax_mma.prune(HALVES), SPARSE, "A", (0, 0)),
    "multiple of 4": lambda: fragment.load(jax_mma.prune(HALVES, -1), SPARSE, "A", (0, 2)),
    "no scales": lambda: fragment.load(jax_mma.Quantized(HALVES, 2.0), DENSE, "A", (0, 0)),
    "positions 1 and 0": lambda: fragment.load_index(1 - FIRST_TWO, SPARSE),
    "positions 0 and 4": jax.jit(lambda: fragment.load_index(4 * FIRST_TWO, SPARSE)),
    "Positions are integers": lambda: fragment.load_index(HALVES, SPARSE, (0, 0)),
    "cannot hold 3 sets": lambda: fragment.load_index(FIRST_TWO, SPARSE, sets=3),
    "Use a sparse instruction": lambda: fragment.load_index(FIRST_TWO, DENSE),
    "a must be a Fragment": lambda: fragment.mma(HALVES, HALVES, HALVES),
    r"a must be the A .* is Fragment\(B": lambda: product(DENSE, "BAC"),
    f"c must be the C of {DENSE}": lambda: fragment.mma(
        zeros(DENSE, "A"), zeros(DENSE, "B"), zeros(SPARSE, "C")
    ),
    "takes no index. Leave it out": lambda: product(DENSE, index=SPARSE),
    "index operand, but got None": lambda: product(SPARSE),
    "index operand, but got SparseIndex": lambda: product(SPARSE, index=SMFMAC),
    "Pass sets=2": lambda: product(SPARSE, index=SPARSE, selector=1),
    "abid=1. Choose .* `selector`": lambda: product(SPARSE, index=SPARSE, abid=1),
    "selector=1. Choose .* `abid`": lambda: product(SMFMAC, index=SMFMAC, selector=1),
    "abid=4. Use 0 to 3": lambda: product(SMFMAC, index=SMFMAC, abid=4),
    "cbsz=3. Use 0 to 2": lambda: product(FOUR_BLOCKS, cbsz=3),
    r"below 2\*\*cbsz": lambda: product(FOUR_BLOCKS, cbsz=1, abid=2),
    "not traced": lambda: jax.jit(lambda cbsz: product(FOUR_BLOCKS, cbsz=cbsz))(1),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_remedy(message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        REFUSALS[message]()
