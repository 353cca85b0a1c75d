"""Properties of every plan, and what `explain` says about one."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_mma
from jax_mma.compiler.render import render
from jax_mma.isa import dtypes
from jax_mma.isa.target import TARGETS
from jax_mma.ops.proof import plan_for_proof
from jax_mma.plan.expression import identity
from jax_mma.plan.launch import TensorMap
from jax_mma.plan.problem import GroupScales, Layout, Operand, Precision, Problem, Unsupported
from jax_mma.plan.select import select
from jax_mma.runtime import record

DENSE = [Layout.DEPTH_MAJOR, Layout.TRANSPOSED]


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


@st.composite
def problems(draw):
    sizes = st.one_of(st.integers(1, 300), st.integers(1, 2**17), st.integers(1, 2**32))
    group, batch = (
        draw(st.sampled_from([4, 16, 32, 96, 128])),
        draw(st.sampled_from([1, 1, 7, 2**20])),
    )
    types = st.sampled_from([each for each in dtypes.OPERAND_TYPES if each != dtypes.F64])

    def operand(may_be_weight):
        element = draw(types)
        layouts = [Layout.PACKED] if element.bits == 6 else DENSE
        layout = draw(st.sampled_from(layouts + [Layout.SPARSE] * may_be_weight))
        scales = (
            GroupScales(dtypes.F32, group, DENSE[1])
            if may_be_weight and draw(st.booleans())
            else None
        )
        return Operand(element, layout, draw(sizes), (int(batch > 1),), scales)

    a, b = draw(st.permutations([operand(False), operand(True)]))
    precision = draw(st.sampled_from([each for each in Precision if each is not Precision.F64]))
    return Problem(
        a, b, group * draw(sizes), (batch,), (), identity("float32"), dtypes.F32, precision
    )


@settings(max_examples=600)
@given(problems(), st.sampled_from(list(TARGETS.values())))
def test_any_problem_gets_a_legal_plan_or_a_reason(problem, target):
    try:
        plan = select(problem, target)
    except Unsupported as reason:
        assert len(str(reason).split()) > 4
        return
    launch = plan.launch
    assert target.name in plan.config.instruction.targets
    assert launch.shared_bytes <= target.shared_bytes
    assert 0 < launch.blocks < 2**31 and launch.blocks % launch.cluster_blocks == 0
    assert launch.threads <= 1024 and launch.cluster_blocks <= 8
    for tensor in launch.arguments:
        if isinstance(tensor, TensorMap) and tensor.buffer:
            assert max(tensor.box_columns, tensor.box_lines) <= 256
            assert tensor.columns * tensor.element_bytes % 16 == 0
            assert tensor.box_columns * tensor.element_bytes % 16 == 0
    assert record.encode(launch, b"", ["weight", "indices", "scales", "tokens", "result"])
    assert "struct Config" in render(plan.config, target).main
    assert plan_for_proof(plan).config == plan.config


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "gfx950"])
def test_the_proof_has_a_step_for_every_split(target):
    x, w = array(8, 16384, dtype="int8"), array(256, 16384, dtype="int8")
    plan = jax_mma.explain(x, w, transpose_b=True, target=target).plan
    assert plan_for_proof(plan).tiling.splits == plan.tiling.splits == 16


@pytest.mark.parametrize("weight_is_a", [False, True])
@pytest.mark.parametrize("layout", [Layout.SPARSE, Layout.TRANSPOSED])
@pytest.mark.parametrize(("rows", "depth"), [(4096, 4096), (28672, 4096), (768, 3072)])
def test_all_token_counts_share_twelve_binaries(rows, depth, layout, weight_is_a):
    def config(count):
        transposed = weight_is_a and count > 1
        tokens = Operand(dtypes.BF16, DENSE[transposed], count, (0,))
        weight = Operand(dtypes.BF16, layout, rows, (0,))
        a, b = (weight, tokens) if weight_is_a else (tokens, weight)
        problem = Problem(a, b, depth, (1,), (), identity("float32"), dtypes.BF16)
        return select(problem, TARGETS["sm_90"]).config

    # A plan changes little between the multiples of a tile's width.
    counts = {*range(1, 20), *range(24, 256, 8), *range(256, 4097, 64), *range(257, 4097, 64)}
    assert 4 <= len({config(count) for count in counts}) <= 12


def test_decoding_fills_the_machine_and_a_large_product_multicasts():
    w = jax.eval_shape(jax_mma.prune, array(4096, 4096))
    decoding, large = (
        jax_mma.explain(array(count, 4096), w, target="sm_90").plan for count in (1, 8192)
    )
    assert decoding.config.tokens == 8 and decoding.launch.blocks >= 120
    assert large.tiling.splits == 1 < large.tiling.cluster_blocks and large.launch.blocks <= 132


def test_explain_shows_the_plan_the_evidence_and_each_extra_pass():
    x, w = array(8, 4096), jax.eval_shape(jax_mma.prune, array(4096, 4096))
    e = jax_mma.explain(x, w, activation=jax.nn.softmax, target="sm_90")
    assert (e.backend, e.instruction) == ("mma", "wgmma.sp.m64n8k32.f32.bf16.bf16")
    assert e.compile()[:4] == b"\x7fELF"
    for words in ("8 tokens", "not yet run on hardware", "proof is skipped", "uses reduce_max"):
        assert words in str(e)


@pytest.mark.parametrize(
    ("dtype", "options", "words"),
    [
        ("bfloat16", {"target": "cpu"}, "dense"),
        ("bfloat16", {"target": "sm_90", "backend": "xla"}, "was asked for"),
        ("float32", {"target": "sm_90"}, "XLA is faster, because one tf32 product"),
        ("complex64", {"target": "gfx942"}, "complex64"),
    ],
)
def test_explain_says_why_xla_runs(dtype, options, words):
    e = jax_mma.explain(jnp.ones((8, 8), dtype), jnp.ones((8, 8), dtype), **options)
    assert (e.backend, e.instruction) == ("xla", None)
    assert words in e.reason and e.reason.endswith(".")


@pytest.mark.parametrize(
    ("shape", "target", "dtype", "name"),
    [
        ("M64xN64xK4_B2", "gfx908", "int8", "v_mfma_i32_32x32x4_2b_i8"),
        ("M32xN32xK8_B1", "gfx942", "float16", "v_mfma_f32_32x32x8_f16"),
        ("M8xN32xK16_B1", "sm_70", "float16", "wmma.m8n32k16.f32.f16.f16"),
        ("M16xN16xK8_B1", "sm_90", "float32", "wmma.m16n16k8.f32.tf32.tf32"),
    ],
)
def test_a_pin_by_shape(shape, target, dtype, name):
    x = array(128, 128, dtype=dtype)
    assert jax_mma.explain(x, x, instruction=shape, target=target).instruction == name


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_the_narrower_operand_is_the_one_that_the_kernel_widens(target):
    narrow, wide = array(512, 512, dtype="int8"), array(512, 512)
    for a, b in [(narrow, wide), (wide, narrow)]:
        assert not jax_mma.explain(a, b, target=target).passes


def test_f32_runs_in_bf16_parts_only_where_that_is_much_faster():
    def instruction(target, precision):
        x = array(512, 512, dtype="float32")
        return jax_mma.explain(x, x, target=target, precision=precision).instruction

    assert instruction("gfx950", None).endswith("bf16")
    assert (
        instruction("gfx950", "highest") == instruction("gfx90a", None) == "v_mfma_f32_16x16x4_f32"
    )
