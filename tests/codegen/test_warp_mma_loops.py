"""What the machine code of the warp_mma kernel spends its instructions on."""

import re
from collections import Counter
from dataclasses import replace

import pytest

from jax_mma.bench import FORMATS
from jax_mma.plan.problem import Layout, Ragged
from tests.support.machine_code import GPUS, best_config, check, ranking_of_format, swept
from tests.support.main_loops import BOOKKEEPING, EXPERTS, opcodes, plans

AMD_BOOKKEEPING = re.compile(
    r"s_(?!barrier)\w+|v_(add|mov|lshl_add|mad)_[ub](32|64)\w*|v_accvgpr\w+"
)


def main_loop(config):
    code = check(config)
    assert (config.family, code.spilled_bytes) == ("warp_mma", 0)
    if config.target.vendor == "amd":
        return re.findall(r"^\s+([a-z]\w+)", code.main_loop(), re.MULTILINE)
    return [each.split(".")[0] for each in opcodes(code.main_loop())]


def variant(config, kind):
    problem = config.problem
    if kind == "gate":
        problem = replace(problem, a=replace(problem.a, is_paired=True))
        return replace(config, problem=problem, tile_m=config.tile_m // 2)
    return replace(config, problem=replace(problem, ragged=Ragged[kind], listed_groups=EXPERTS))


@pytest.mark.parametrize(
    ("target", "name", "kind"),
    [
        ("sm_80", "sparse_bf16", "N"),
        *(
            pytest.param(*case, marks=pytest.mark.share)
            for case in [
                ("sm_80", "dense_bf16", "K"),
                ("sm_80", "dense_int4", "gate"),
                ("gfx942", "dense_bf16", "K"),
                ("gfx942", "sparse_bf16", "gate"),
                ("gfx950", "dense_mxfp4_weight", "N"),
            ]
        ),
    ],
)
def test_groups_and_gates_have_the_plain_main_loop(target, name, kind):
    plain = best_config(ranking_of_format(target, name, name.startswith("sparse")))
    if kind == "K":
        tokens = replace(plain.problem.b, layout=Layout.MN_MAJOR)
        plain = replace(plain, problem=replace(plain.problem, b=tokens))
    loops = main_loop(variant(plain, kind)), main_loop(plain)
    bookkeeping = AMD_BOOKKEEPING if target.startswith("gfx") else BOOKKEEPING
    work = [Counter(each for each in loop if not bookkeeping.fullmatch(each)) for loop in loops]
    assert work[0] == work[1]
    assert len(loops[0]) <= 1.03 * len(loops[1]) + 4


def products():
    """Neighbours differ in both target and format, so that few of them cover all of both."""
    targets = [each for each in GPUS if each not in ("sm_70", "sm_75", "sm_90")]
    for shift in range(len(targets)):
        for index, name in enumerate(FORMATS):
            yield targets[(shift + index) % len(targets)], name, (2, 40, 2000)[index % 3]


@pytest.mark.parametrize(
    ("target", "name", "tokens"), list(swept(products(), lambda target, *_: [target]))
)
def test_gated_experts_have_no_spill(target, name, tokens):
    gated = "act_order" not in name  # Each weight would have its own order.
    main_loop(best_config(plans(name, EXPERTS * tokens, target, grouped=True, gated=gated)))


@pytest.mark.parametrize(
    ("target", "sparse"),
    [
        ("gfx950", False),
        pytest.param("gfx950", True, marks=pytest.mark.share),
        pytest.param("gfx942", False, marks=pytest.mark.share),
        pytest.param("gfx942", True, marks=pytest.mark.share),
    ],
)
def test_mxfp4_leaves_the_matrix_unit_little_to_wait_for(target, sparse):
    """A wave issues an instruction every four cycles. llvm-mca's model is finer."""
    config = best_config(ranking_of_format(target, "dense_mxfp4_weight", sparse))
    products = config.tile_m * config.tile_n * config.iteration_k // config.warps
    matrix_cycles = products / config.instruction.rate
    assert not config.arithmetic.promotes
    assert matrix_cycles / (4 * len(main_loop(config))) > 0.8
