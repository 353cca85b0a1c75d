"""What the real compilers make of the kernels: the right opcode, no spills and no serialisation."""

import re
from functools import partial

import jax
import pytest

from jax_mma.bench import FORMATS
from jax_mma.compiler import nvrtc
from jax_mma.compiler.render import render
from jax_mma.isa import instructions
from jax_mma.isa.target import TARGETS
from tests.support.machine_code import (
    GPUS,
    SIZE,
    best_config,
    check,
    machine_code,
    ranking_for,
    ranking_of_format,
    registers_touched_in_flight,
    swept,
)

GELU = {"bias": jax.ShapeDtypeStruct((SIZE,), "bfloat16"), "activation": jax.nn.gelu}
RESIDUAL = GELU | {
    "c": jax.ShapeDtypeStruct((SIZE, SIZE), "bfloat16"),
    "activation": partial(jax.nn.gelu, approximate=False),
}

# The tokens' type, the weight's type, the group size, and options.
KINDS = {
    "bf16": ("bfloat16", "bfloat16", None, GELU),
    "f16": ("float16", "float16", None, {"transpose_a": True, "preferred_element_type": "float32"}),
    "bf16 residual": ("bfloat16", "bfloat16", None, RESIDUAL),
    "f32": ("float32", "float32", None, {}),
    "f32 highest": ("float32", "float32", None, {"precision": "highest"}),
    "f64": ("float64", "float64", None, {}),
    "int8": ("int8", "int8", None, {}),
    "int8 bias": (
        "int8",
        "int8",
        None,
        {"alpha": 3, "bias": jax.ShapeDtypeStruct((SIZE,), "int32")},
    ),
    "uint8": ("uint8", "uint8", None, {}),
    "fp8": (
        "float8_e4m3fn",
        "float8_e4m3fn",
        None,
        GELU | {"preferred_element_type": "float8_e4m3fn"},
    ),
    "fnuz": ("float8_e4m3fnuz", "float8_e4m3fnuz", None, {}),
    "int8 weight": ("bfloat16", "int8", None, GELU),
    "int4 groups": ("float16", "int4", 128, GELU),
    "fp6 groups": ("bfloat16", "float6_e2m3fn", 32, {}),
    "fp4 groups": ("bfloat16", "float4_e2m1fn", 32, {}),
}
# These are formats of the benchmark, which either a dense or a 2:4 weight may have.
FORMAT_KINDS = {
    "uint4 zero points": "dense_uint4",
    "uint8 zero points": "dense_uint8_weight",
    "nvfp4": "dense_nvfp4_weight",
    "fp8 blocks": "dense_block_fp8_weight",
    "deepseek": "dense_block_fp8",
    "mxfp8": "dense_mxfp8",
    "mxfp4": "dense_mxfp4",
}


def has_instruction(target, kind):
    if kind == "f64":
        return target not in ("sm_70", "sm_75", "gfx908", "gfx1200", "gfx1201")
    tokens = KINDS[kind][0] if kind in KINDS else FORMATS[FORMAT_KINDS[kind]].tokens
    return target not in ("sm_70", "sm_75") or tokens not in ("bfloat16", "float32")


def ranking_of(target, kind, sparse):
    if kind in FORMAT_KINDS:
        return ranking_of_format(target, FORMAT_KINDS[kind], sparse)
    return ranking_for(target, *KINDS[kind], sparse)


def products(targets):
    """Neighbours differ in both target and kind, so that few of them cover all of both."""
    kinds = [*KINDS, *FORMAT_KINDS]
    for shift in range(len(kinds)):
        for sparse in (False, True):
            for index, target in enumerate(targets):
                kind = kinds[(shift + index + 7 * sparse) % len(kinds)]
                if has_instruction(target, kind):
                    yield target, kind, sparse


def by_tile(ranking):
    """The configs of each tile that differ in their source, as the planner would try them."""
    tiles = {}
    for config in ranking:
        if config.problem == ranking[0].problem and config.split_k == 1:
            tiles.setdefault((config.tile_m, config.tile_n), {}).setdefault(render(config), config)
    return [list(configs.values()) for configs in tiles.values()]


def test_the_compiler_is_the_one_that_reports_inserted_fences():
    assert nvrtc.version(TARGETS["sm_90"]) == (13, 0)


def tile_cases(cases):
    """The sweep compiles every tile. CI takes one, of each case with a new target or kind."""
    seen = set()
    for place, (target, kind, sparse) in enumerate(cases):
        name = f"{target}-{kind}-{sparse}"
        yield pytest.param(target, kind, sparse, None, marks=pytest.mark.sweep, id=name)
        if not seen >= {target, kind}:
            yield pytest.param(target, kind, sparse, place, marks=pytest.mark.share, id=f"{name}-1")
        seen |= {target, kind}


def tiles_of(target, kind, sparse, place):
    tiles = by_tile(ranking_of(target, kind, sparse))
    return tiles if place is None else [tiles[place // 2 % len(tiles)]]


# wgmma has no f64, and its sparse form is deeper than NVFP4's groups.
ON_WGMMA = [
    case for case in products(["sm_90"]) if case[1] != "f64" and case[1:] != ("nvfp4", True)
]


@pytest.mark.parametrize(("target", "kind", "sparse", "place"), list(tile_cases(ON_WGMMA)))
def test_every_tile_of_the_sm90_kernel(target, kind, sparse, place):
    spilling = 0
    for [config] in tiles_of(target, kind, sparse, place):
        code = check(config)
        spilling += code.spilled_bytes > 0
        # With fewer registers at entry, a consumer would wait for ever for its share.
        at_entry = int(re.search(r"Used (\d+) registers", code.log)[1])
        assert (
            at_entry * (config.consumers + 1)
            >= config.producer_registers + config.consumers * config.consumer_registers
        )
        assert {"UTMALDG", "UTMASTG", "USETMAXREG"} <= set(re.findall(r"\b[A-Z]+\b", code.text))
        assert not registers_touched_in_flight(code.text)
    assert spilling <= 1  # The planner passes over it, but should keep its choice of tiles.


def test_the_search_for_registers_in_flight_can_fail():
    config = ranking_for("sm_90", *KINDS["int4 groups"], sparse=True)[0]
    weakened = machine_code(config).text.replace("gsb0, 0x0", "gsb0, 0x1")
    assert registers_touched_in_flight(weakened)


QUICK_PRODUCTS = {
    ("sm_90", "bf16", True),
    ("sm_90", "deepseek", False),
    ("sm_80", "f16", True),
    ("gfx942", "f16", True),
    ("gfx950", "mxfp4", False),
    ("gfx1201", "f16", True),
}


def spill_features(target, kind, sparse):
    """CI compiles each target and each kind."""
    return [target, kind]


@pytest.mark.parametrize(
    ("target", "kind", "sparse"),
    list(swept(products(GPUS), spill_features, lambda *case: case in QUICK_PRODUCTS)),
)
def test_the_config_that_runs_has_no_spill(target, kind, sparse):
    ranking = ranking_of(target, kind, sparse)
    config = best_config(ranking)
    assert check(config).spilled_bytes == 0
    # Each config that is passed over costs a compilation at first use.
    assert len({render(each) for each in ranking[: ranking.index(config)]}) <= 8


@pytest.mark.parametrize("target", GPUS)
def test_only_the_expected_types_lack_a_kernel(target):
    for kind in KINDS:
        if not has_instruction(target, kind):
            with pytest.raises(ValueError, match="no instruction here multiplies"):
                ranking_for(target, *KINDS[kind], sparse=False)


@pytest.mark.parametrize(
    ("target", "kind", "sparse", "place"),
    list(tile_cases(products([each for each in GPUS if each != "sm_90"]))),
)
def test_every_tile_of_the_warp_mma_kernel(target, kind, sparse, place):
    tiles = tiles_of(target, kind, sparse, place)
    usable = [any(check(config).spilled_bytes == 0 for config in tile) for tile in tiles]
    assert 2 * sum(usable) >= len(usable) or place is not None  # One tile alone may spill.


@pytest.mark.parametrize(
    ("instruction", "target"),
    list(
        swept(
            ((each, target) for each in instructions() for target in each.targets),
            lambda each, target: [
                (target, each.family, each.sparse),
                (each.family, each.a_type),
                (each.family, each.b_type, each.c_type),
            ],
        )
    ),
)
def test_every_instruction_of_the_catalog(instruction, target):
    options = {"instruction": instruction.name, "precision": "ANY_F8_ANY_F8_F32_FAST_ACCUM"}
    types = instruction.b_type.stored.name, instruction.a_type.stored.name
    config = best_config(ranking_for(target, *types, None, options, instruction.sparse))
    assert check(config).spilled_bytes == 0
