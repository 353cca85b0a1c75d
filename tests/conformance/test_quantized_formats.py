"""The quantized formats that are published, inside the GPU kernels and with no pass beside them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from jax_mma.settings import pinned
from tests.emulator import Fault, emulate
from tests.support.backends import running_on
from tests.support.formats import E4M3, FP4, FP6, Format, asymmetric, matrix_of, mx
from tests.support.oracle import assert_exact, f64, small_integers

F32 = {"preferred_element_type": jnp.float32}
QUICK_TARGETS = ("sm_90", "sm_80", "gfx942")
OTHER_TARGETS = ("sm_75", "sm_120", "gfx90a", "gfx950", "gfx1201")

on_each_place = pytest.mark.parametrize("place", ["emulator", "gpu"])


BF16, F16, FP32, INT8 = map(Format, ("bfloat16", "float16", "float32", "int8"))
NVFP4 = Format(FP4, (1, 16), E4M3, has_global_scale=True)
BLOCK_FP8, TOKEN_FP8 = Format(E4M3, (128, 128)), Format(E4M3, (1, 128))

# The tokens, the weight and k. Those with a k of 416 or 800 have a short last group.
PRODUCTS = {
    "gptq": (F16, asymmetric("uint4", 128, scale="float16"), 800),
    "sparse uint4": (BF16, asymmetric("uint4", 64, sparse=True), 416),
    "uint8 channels": (BF16, asymmetric("uint8", 0), 416),
    "int8 by uint4": (INT8, asymmetric("uint4", 128), 384),
    "nvfp4": (BF16, NVFP4, 352),
    "deepseek": (TOKEN_FP8, BLOCK_FP8, 800),
    # CI's share ends here.
    "awq": (BF16, asymmetric("uint4", 32, scale="bfloat16"), 352),
    "int4 groups of 16": (BF16, asymmetric("int4", 16), 352),
    "sparse int8 in f32": (FP32, asymmetric("int8", 128, sparse=True), 416),
    "uint8 groups": (F16, asymmetric("uint8", 128), 640),
    "int8 by uint8": (INT8, asymmetric("uint8", 64), 416),
    "int8 by sparse int4": (INT8, asymmetric("int4", 0, sparse=True), 416),
    "fp8 by uint4": (Format(E4M3), asymmetric("uint4", 64), 416),
    "one zero point": (BF16, Format("int8", (0, 0), has_zero_points=True), 416),
    "plain uint4": (INT8, Format("uint4", (1, 0)), 416),
    "sparse nvfp4": (F16, NVFP4._replace(sparse=True), 352),
    "block fp8": (BF16, BLOCK_FP8, 800),
    "sparse deepseek": (TOKEN_FP8, BLOCK_FP8._replace(sparse=True), 800),
    "int8 groups": (Format("int8", (1, 64)), asymmetric("uint4", 64), 416),
    "longer token groups": (Format("int8", (1, 128)), asymmetric("uint4", 32), 416),
    "mxfp4": (mx(FP4), mx(FP4), 416),
    "mxfp8": (mx(E4M3), mx(E4M3), 400),
}


def cases(names, by_default=(), in_ci=()):
    """The default run has those pairs of target and name, and CI's share has those names too."""

    def marks(target, name):
        is_in_share = name in in_ci and target in QUICK_TARGETS
        mark = pytest.mark.share if is_in_share else pytest.mark.sweep
        return [] if (target, name) in by_default else [mark]

    return [
        pytest.param(target, name, marks=marks(target, name))
        for target in QUICK_TARGETS + OTHER_TARGETS
        for name in names
        if target != "sm_75" or PRODUCTS[name][0] not in (BF16, FP32)
    ]


def passes_beside(x, w, target, **options):
    """Those over the weight or any scales. Tokens may have to take the instruction's type."""
    passes = jax_mma.explain(x, w, target=target, backend="mma", **options).passes
    return [each for each in passes if "scales" in each or each.startswith("b ")]


@on_each_place
@pytest.mark.parametrize(
    ("target", "name"),
    cases(
        PRODUCTS,
        by_default=[
            ("sm_90", "sparse uint4"),
            ("sm_90", "deepseek"),
            ("sm_80", "nvfp4"),
            ("gfx942", "uint8 channels"),
        ],
        in_ci=list(PRODUCTS)[:6],
    ),
)
def test_an_out_in_weight(place, target, name, random):
    tokens, weight, k = PRODUCTS[name]
    x, exact_x = matrix_of(random, (2, 19, k), tokens)
    w, exact_w = matrix_of(random, (2, 136, k), weight)
    with running_on(place, target) as backend:
        result = backend.matmul(x, w, transpose_b=True, **F32)
    assert_exact(result, exact_x @ exact_w.swapaxes(1, 2))
    assert not passes_beside(x, w, target, transpose_b=True)


@on_each_place
@pytest.mark.parametrize(
    ("target", "name"),
    cases(
        ["gptq", "uint8 channels", "int8 by uint4", "nvfp4", "deepseek"],
        by_default=[("gfx942", "gptq")],
        in_ci=["gptq"],
    ),
)
def test_an_in_out_weight_of_odd_sizes(place, target, name, random):
    tokens, weight, k = PRODUCTS[name]
    x, exact_x = matrix_of(random, (70, k - 3), tokens)
    w, exact_w = matrix_of(random, (141, k - 3), weight)
    w = jax.block_until_ready(w.mT)
    with running_on(place, target) as backend:
        assert_exact(backend.matmul(x, w, **F32), exact_x @ exact_w.T)


@on_each_place
@pytest.mark.parametrize(("target", "name"), cases(["sparse uint4", "nvfp4", "deepseek", "mxfp4"]))
def test_large_tiles_with_split_k(place, target, name, random):
    tokens, weight, k = PRODUCTS[name]
    x, exact_x = matrix_of(random, (150, 3 * k), tokens)
    w, exact_w = matrix_of(random, (300, 3 * k), weight)
    bias = np.arange(300, dtype=np.float32)
    tile_n = 128 if target == "sm_90" else 64
    with running_on(place, target) as backend, pinned(tile_m=128, tile_n=tile_n, split_k=2):
        result = backend.matmul(x, w, transpose_b=True, bias=bias, **F32)
    assert_exact(result, exact_x @ exact_w.T + bias)


@pytest.mark.parametrize(
    ("target", "fp8", "instruction"),
    [
        ("sm_90", E4M3, "wgmma.m64n128k32.f32.e4m3.e4m3"),
        ("sm_89", E4M3, "mma.m16n8k32.f32.e4m3.e4m3"),
        ("gfx942", "float8_e4m3fnuz", "v_mfma_f32_16x16x32_fp8_fp8.e4m3fnuz.e4m3fnuz"),
        ("gfx950", E4M3, "v_mfma_scale_f32_16x16x128_f8f6f4.e4m3.e4m3"),
        ("gfx1201", E4M3, "v_wmma_f32_16x16x16_fp8_fp8"),
    ],
)
def test_deepseeks_recipe_runs_on_the_fp8_instruction(target, fp8, instruction):
    codes = jax.ShapeDtypeStruct((4096, 4096), fp8)
    x = jax_mma.Quantized(codes, jax.ShapeDtypeStruct((4096, 32), "float32"))
    w = jax_mma.Quantized(codes, jax.ShapeDtypeStruct((32, 32), "float32"))
    choice = jax_mma.explain(x, w, transpose_b=True, target=target)
    assert (choice.instruction, choice.passes) == (instruction, ())


@on_each_place
@pytest.mark.parametrize(
    ("tokens", "weight", "shape"),
    [
        (FP4, FP4, "16x16x128"),
        (E4M3, FP6, "32x32x64"),
        pytest.param(E4M3, E4M3, "16x16x128", marks=pytest.mark.sweep),
        pytest.param("float8_e5m2", FP4, "16x16x128", marks=pytest.mark.sweep),
        pytest.param("float6_e3m2fn", E4M3, "16x16x128", marks=pytest.mark.sweep),
        pytest.param(FP6, FP4, "32x32x64", marks=pytest.mark.sweep),
    ],
)
def test_gfx950_applies_mx_scales_in_its_instruction(place, tokens, weight, shape, random):
    x, exact_x = matrix_of(random, (40, 672), mx(tokens))
    w, exact_w = matrix_of(random, (136, 672), mx(weight))
    options = {"transpose_b": True}
    if shape == "32x32x64":
        options["instruction"] = "M32xN32xK64_B1"
    choice = jax_mma.explain(x, w, target="gfx950", **options)
    assert f"scale_f32_{shape}" in choice.instruction
    assert not choice.ranking[0].arithmetic.promotes
    with running_on(place, "gfx950") as backend:
        assert_exact(backend.matmul(x, w, **options), exact_x @ exact_w.T)


@on_each_place
@pytest.mark.sweep
@pytest.mark.parametrize("weight", [E4M3, FP6, FP4])
@pytest.mark.parametrize("tokens", ["float8_e5m2", "float6_e3m2fn", FP4])
def test_gfx950_multiplies_narrow_floats_as_they_are(place, tokens, weight, random):
    x, exact_x = matrix_of(random, (24, 416), Format(tokens, (1, 0)))
    w, exact_w = matrix_of(random, (136, 416), Format(weight, (1, 0)))
    assert "f8f6f4" in jax_mma.explain(x, w, transpose_b=True, target="gfx950").instruction
    with running_on(place, "gfx950") as backend:
        assert_exact(backend.matmul(x, w, transpose_b=True), exact_x @ exact_w.T)


def test_scan_and_the_gradient_of_the_tokens(kernel_backend, random):
    x = small_integers(random, (8, 160), "float32")
    w, exact = matrix_of(random, (2, 160, 160), asymmetric("uint4", 64))

    def total(x):
        def layer(sums, w):
            return sums + kernel_backend.matmul(x, w, transpose_b=True, precision="highest"), None

        return jax.lax.scan(layer, jnp.zeros_like(x), w)[0]

    result, pull_back = jax.vjp(jax.jit(total), x)
    assert_exact(result, f64(x) @ exact.sum(0).T)
    assert_exact(pull_back(x)[0], f64(x) @ exact.sum(0))


SCALES = "common/group_scales.cuh"
# The target, the product, and a fault in what only that kind of product uses.
FAULTS = {
    "zero point": ("sm_90", "gptq", Fault(SCALES, "% 2 * 4;", "% 2 * 3;")),
    "short group": ("sm_90", "gptq", Fault(SCALES, "(k, array.k - 1)", "(k, array.k - 128)")),
    "power": ("gfx942", "nvfp4", Fault(SCALES, "inverse_of_power(power)", "1")),
    "e4m3 scale": ("sm_80", "nvfp4", Fault(SCALES, "{scale.bits}", "{scale.bits & ~8u}")),
    "block of rows": ("sm_90", "block fp8", Fault(SCALES, "/ array.group_rows", "/ 128")),
    "token scale": ("sm_90", "deepseek", Fault("sm90/stage.cuh", "[value % 2]", "[0]")),
    "mx scale": (
        "gfx950",
        "mxfp4",
        Fault("warp_mma/warp_tile.cuh", "offset(lane / Fragments::kM,", "offset(0,"),
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=[pytest.mark.sweep] * (i > 0)) for i, each in enumerate(FAULTS)],
)
def test_the_first_use_proof_sees_a_fault_in(name, random):
    target, product, fault = FAULTS[name]
    tokens, weight, _ = PRODUCTS[product]
    x, exact_x = matrix_of(random, (19, 768), tokens)
    w, exact_w = matrix_of(random, (136, 768), weight)
    options = {"transpose_b": True, "backend": "mma", **F32}
    with emulate(target, prove=True):
        assert_exact(jax_mma.matmul(x, w, **options), exact_x @ exact_w.T)
    with emulate(target, fault=fault, prove=True), pytest.raises(RuntimeError, match="wrong"):
        jax_mma.matmul(x, w, **options)
