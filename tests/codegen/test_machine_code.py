"""What the real compilers make of the kernels: the right opcode, no spills and no serialisation."""

import re
from functools import partial

import jax
import pytest

import jax_mma
from jax_mma.compiler import nvrtc
from jax_mma.isa.target import TARGETS
from jax_mma.plan.sm90 import configs_for as hopper_configs
from jax_mma.plan.tiled.tiles import configs_for as tiled_configs
from tests.conformance.test_instructions import ROWS
from tests.support.machine_code import machine_code, opcode, registers_touched_in_flight

SIZE = 4096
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


SPILLING_ON_SM_100 = {
    ("f32", True),
    ("int8", False),
    ("int8 bias", False),
    ("uint8", False),
    ("int4 groups", True),
}


def plan_for(target, tokens_type, weight_type, group, options, sparse):
    def stored(dense):
        weight = jax_mma.prune(dense) if sparse else dense
        if group or "float6_" in weight_type:
            quantized = jax_mma.quantize(weight, weight_type, group_size=group)
            return quantized if group else quantized.values
        return weight.astype(weight_type)

    def tokens(dense):
        return (
            jax_mma.quantize(dense, tokens_type, axis=-1).values
            if "float6_" in tokens_type
            else dense.astype(tokens_type)
        )

    with jax.enable_x64(weight_type == "float64"):
        matrix = jax.ShapeDtypeStruct((SIZE, SIZE), "float32")
        operands = jax.eval_shape(tokens, matrix), jax.eval_shape(stored, matrix)
        return jax_mma.explain(*operands, target=target, **options).plan


def check(config, target):
    code = machine_code(config, target)
    assert code.spilled_bytes == 0
    assert not re.search(r"C75\d\d", code.log), code.log
    assert re.search(opcode(config.instruction, target), code.main_loop())
    return code


def swept_unless(quick, *values):
    return pytest.param(*values, marks=() if quick else pytest.mark.sweep)


def test_the_compiler_is_the_one_that_reports_inserted_fences():
    assert nvrtc.version(TARGETS["sm_90"]) == (13, 0)


@pytest.mark.parametrize(
    ("kind", "sparse"),
    [
        swept_unless(kind == "bf16" or (kind, sparse) == ("int4 groups", True), kind, sparse)
        for kind in KINDS
        for sparse in (False, True)
        if kind != "f64"
    ],
)
def test_every_tile_of_the_hopper_kernel(kind, sparse):
    tokens_type, weight_type, group, options = KINDS[kind]
    plan = plan_for("sm_90", tokens_type, weight_type, group, options | {"backend": "mma"}, sparse)
    for config in hopper_configs(plan.config.product):
        code = check(config, plan.target)
        # With fewer registers at entry, a consumer would wait for ever for its share.
        at_entry = int(re.search(r"Used (\d+) registers", code.log)[1])
        assert (
            at_entry * (config.consumers + 1)
            >= config.producer_registers + config.consumers * config.consumer_registers
        )
        assert {"UTMALDG", "UTMASTG", "USETMAXREG"} <= set(re.findall(r"\b[A-Z]+\b", code.text))
        assert not registers_touched_in_flight(code.text)


def test_the_search_for_registers_in_flight_can_fail():
    plan = plan_for("sm_90", *KINDS["int4 groups"], sparse=True)
    weakened = machine_code(plan.config, plan.target).text.replace("gsb0, 0x0", "gsb0, 0x1")
    assert registers_touched_in_flight(weakened)


@pytest.mark.parametrize(
    ("target", "kind", "sparse"),
    [
        swept_unless(sparse and (kind == "f16" or target == "sm_90"), target, kind, sparse)
        for target in TARGETS
        for kind in KINDS
        for sparse in (False, True)
        if target != "cpu"
    ],
)
def test_the_default_plan(target, kind, sparse):
    plan = plan_for(target, *KINDS[kind], sparse)
    if plan is None:
        pytest.skip("XLA runs this product")
    check(plan.config, plan.target)


@pytest.mark.sweep
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", sorted(set(TARGETS) - {"cpu", "sm_90"}))
def test_every_tile_of_the_tiled_kernel(request, target, kind, sparse):
    if target == "sm_100" and (kind, sparse) in SPILLING_ON_SM_100:
        request.applymarker(pytest.mark.xfail(strict=True, reason="a tile spills a few registers"))
    plan = plan_for(target, *KINDS[kind], sparse)
    if plan is None:
        pytest.skip("XLA runs this product")
    for config in tiled_configs(plan.config.product):
        check(config, plan.target)


@pytest.mark.parametrize(
    ("row", "target"),
    [pytest.param(*each.values, id=each.id, marks=pytest.mark.sweep) for each in ROWS],
)
def test_every_row_of_the_catalog(row, target):
    options = {"instruction": row.name, "precision": "ANY_F8_ANY_F8_F32_FAST_ACCUM"}
    plan = plan_for(
        target, row.b_type.stored.name, row.a_type.stored.name, None, options, row.sparse
    )
    check(plan.config, plan.target)
