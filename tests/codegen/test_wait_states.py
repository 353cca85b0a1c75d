"""AMD code waits long enough for its matrix instructions, even where clang 22 forgets to."""

import re

import jax
import pytest

import jax_mma
from jax_mma import fragment, isa
from jax_mma.compiler import clang
from jax_mma.fragment import probe
from jax_mma.isa.target import TARGETS
from tests.support.machine_code import machine_code
from tests.support.wait_states import results_used_too_early

GFX950 = TARGETS["gfx950"]
SCALED = fragment.instruction("v_mfma_scale_f32_32x32x64_f8f6f4.e4m3.e4m3")
MFMA = "v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[16:23], v[24:31], v[0:15]"


@pytest.mark.parametrize("tokens", [64, 256])
def test_a_product_in_which_clang_leaves_one_out(tokens):
    weight = jax.eval_shape(
        lambda dense: jax_mma.quantize(dense, "float8_e4m3fn", group_size=64),
        jax.ShapeDtypeStruct((4096, 4096), "float32"),
    )
    x = jax.ShapeDtypeStruct((tokens, 4096), "float8_e4m3fn")
    config = jax_mma.explain(x, weight, target="gfx950", instruction=SCALED.name).ranking[0]
    assert not results_used_too_early(machine_code(config).text, SCALED, GFX950)


@pytest.mark.parametrize(
    "instruction",
    {
        each.builtin: each
        for each in isa.instructions("gfx950")
        if each.cycles == 64 and (each.blocks > 1 or each.k == 64)
    }.values(),
    ids=lambda each: each.name,
)
def test_every_16_pass_instruction_gets_one_more(instruction):
    text = clang.assembly(probe.source(instruction, probe.Modifiers(), GFX950), GFX950)
    assert re.search(r"v_mfma.*\n\ts_nop 0\n", text)
    assert not results_used_too_early(text, instruction, GFX950)


@pytest.mark.parametrize(
    ("lines", "too_early"),
    [
        (["s_nop 15", "s_nop 3", "v_mov_b32 v40, v15"], False),
        (["s_nop 15", "s_nop 2", "v_mov_b32 v40, v15"], True),
        (["s_nop 15", "s_nop 2", "v_mov_b32 v40, v16"], False),
        (["ds_write_b64 v40, v[2:3]"], True),
        (["v_mov_b32 v3, 0"], True),
        ([MFMA], False),
        (["v_mfma_f32_32x32x64_f8f6f4 v[32:47], v[0:7], v[24:31], 0"], True),
        (["s_cbranch_scc1 .L1", "s_nop 15", "s_nop 15", ".L1:", "v_mov_b32 v40, v0"], True),
    ],
)
def test_the_check_can_fail(lines, too_early):
    assembly = "\n".join([MFMA, *lines, "s_endpgm"])
    assert bool(results_used_too_early(assembly, SCALED, GFX950)) == too_early
