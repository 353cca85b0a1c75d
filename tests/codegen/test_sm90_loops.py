"""What the machine code of Hopper's kernel spends its instructions on."""

import re
from collections import Counter
from dataclasses import replace

import jax
import pytest

import jax_mma
from jax_mma.bench import FORMATS
from jax_mma.compiler.binary import binary_for
from jax_mma.compiler.render import render
from jax_mma.plan.problem import Ragged
from tests.support.machine_code import SIZE, best_config, machine_code, registers_touched_in_flight
from tests.support.main_loops import BOOKKEEPING, EXPERTS, opcodes, plans


def plan(name, tokens, **choices):
    return plans(name, tokens, "sm_90", **choices)[0]


def sound_code(config):
    code = machine_code(config)
    assert config.family == "sm90"
    assert code.spilled_bytes == 0
    assert not re.search(r"C75\d\d", code.log), code.log
    assert not registers_touched_in_flight(code.text)
    return code


def assert_same_main_loop(config, other):
    loops = [opcodes(sound_code(each).main_loop()) for each in (config, other)]
    work = [
        Counter(each for each in loop if not BOOKKEEPING.fullmatch(each.split(".")[0]))
        for loop in loops
    ]
    assert work[0] == work[1]
    assert len(loops[0]) <= 1.03 * len(loops[1]) + 4


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("sparse_bf16", 2000),
        pytest.param("dense_bf16", 2000, marks=pytest.mark.share),
        pytest.param("sparse_int4", 12, marks=pytest.mark.share),
    ],
)
def test_groups_have_the_plain_main_loop(name, tokens):
    grouped = plan(name, EXPERTS * tokens, grouped=True)
    assert_same_main_loop(grouped, plan(name, tokens, tile_m=grouped.tile_m, tile_n=grouped.tile_n))


@pytest.mark.share
def test_groups_along_k_have_the_plain_main_loop():
    matrix = jax.ShapeDtypeStruct((SIZE, SIZE), "bfloat16")
    plain = jax_mma.explain(matrix, matrix, transpose_a=True, target="sm_90", backend="mma")
    config = plain.ranking[0]
    problem = replace(config.problem, ragged=Ragged.K, listed_groups=EXPERTS)
    assert_same_main_loop(replace(config, problem=problem), config)


@pytest.mark.sweep
@pytest.mark.parametrize("tokens", [2, 40, 2000])
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("grouped", "gated"), [(True, False), (False, True), (True, True)])
def test_groups_and_gates_have_no_spill(name, tokens, grouped, gated):
    tokens *= EXPERTS if grouped else 1
    sound_code(best_config(plans(name, tokens, "sm_90", grouped=grouped, gated=gated)))


def issue_share(config, loop):
    """The issue slots of a scheduler's two warps, over a stage's time at 13 bytes a cycle."""
    a = config.a
    scale_bytes = config.tile_m * config.tile_k // a.group_size * a.scales.type.bits // 8
    return 2 * len(opcodes(loop)) / ((a.nbytes(config.tile_m, config.tile_k) + scale_bytes) / 13)


@pytest.mark.parametrize(
    ("name", "sparse", "tokens", "limit"),
    [
        ("dense_int4", True, 16, 0.5),
        ("dense_int4", False, 16, 0.5),
        pytest.param("dense_int4", True, 64, 0.5, marks=pytest.mark.share),
        pytest.param("dense_int4", False, 64, 0.7, marks=pytest.mark.share),
        pytest.param("dense_mxfp4_weight", True, 16, 0.5, marks=pytest.mark.share),
        pytest.param("dense_mxfp4_weight", False, 16, 0.7, marks=pytest.mark.share),
    ],
)
def test_decoding_leaves_the_schedulers_idle(name, sparse, tokens, limit):
    config = plan(name, tokens, sparse=sparse, tile_m=128, tile_n=tokens)
    loop = sound_code(config).main_loop()
    assert issue_share(config, loop) <= limit
    assert not re.search(r"LDG|LDS\.U8", loop)
    # Codes are converted while products are in flight.
    assert re.search(r"HGMMA((?!DEPBAR.LE gsb0, 0x0).)*(HFMA2|HMUL2)", loop, re.DOTALL)


@pytest.mark.share
@pytest.mark.parametrize("name", ["dense_int4", "sparse_uint4", "dense_mxfp4_weight"])
def test_many_tokens_get_a_large_tile_without_promotion(name):
    assert plan(name, SIZE).tile_m * plan(name, SIZE).tile_n >= 128 * 256
    loop = sound_code(plan(name, SIZE, tile_m=128, tile_n=256)).main_loop()
    assert not re.search(r"LDG|FFMA", loop)


def test_a_small_layer_has_few_fixed_costs():
    config = plan("sparse_int4", 1)
    text = sound_code(config).text
    assert "MEMBAR.ALL.GPU" not in text
    assert "MUFU.RCP" not in text  # A division of integers would start with it.
    # Split sums travel one way, and no load waits for another CTA.
    assert "STAS.128" in text and "LD.E" not in text

    parameters = config.launch().parameters
    assert parameters["b_map"].box_lines == parameters["b_box_lines"] == 1


@pytest.mark.parametrize(
    ("name", "tile", "stores"),
    [
        ("dense_bf16", (128, 256), 4),
        pytest.param("sparse_bf16", (256, 192), 6, marks=pytest.mark.share),
    ],
)
def test_the_epilogue_moves_wide_chunks_by_tma(name, tile, stores):
    residual = jax.ShapeDtypeStruct((SIZE, SIZE), "bfloat16")
    text = sound_code(plan(name, SIZE, c=residual, tile_m=tile[0], tile_n=tile[1])).text
    found = Counter(opcodes(text))
    assert found["UTMASTG.3D"] == stores
    assert {each for each in found if re.match("STSM|LDG", each)} == {"STSM.16.MT88.4"}


@pytest.mark.share
def test_wgmmas_that_wait_for_lack_of_registers_count_as_a_spill():
    config = plan("dense_fp8", EXPERTS * 2000, grouped=True, gated=True, tile_m=128, tile_n=192)
    code = machine_code(config)
    assert "serialized" in code.log and " 0 bytes stack frame" in code.log
    assert binary_for(render(config), config.target).spilled_bytes > 0
