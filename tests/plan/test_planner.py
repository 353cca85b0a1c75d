"""Properties of every plan, and what `explain` says about one."""

import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_mma
from jax_mma.compiler.render import render
from jax_mma.isa import dtypes
from jax_mma.isa.target import TARGETS
from jax_mma.ops import call, flatten
from jax_mma.ops.proof import shrunk
from jax_mma.plan.launch import TensorMap
from jax_mma.plan.problem import (
    GroupScales,
    Layout,
    Operand,
    Precision,
    Problem,
    Unsupported,
    identity,
)
from jax_mma.plan.select import rank
from jax_mma.runtime import record

DENSE = [Layout.K_MAJOR, Layout.MN_MAJOR]
GPUS = [target for target in TARGETS.values() if target.vendor != "cpu"]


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
    k = group * draw(sizes) - draw(st.sampled_from([0, 0, group - 4]))

    def operand(may_be_weight, may_have_scales):
        element = draw(types)
        layouts = [Layout.PACKED] if element.bits == 6 else DENSE
        layout = draw(st.sampled_from(layouts + [Layout.SPARSE] * may_be_weight))
        scales = None
        if may_have_scales and draw(st.booleans()):
            scale_type = draw(st.sampled_from(dtypes.GROUP_SCALE_TYPES))
            has_zero_points = may_be_weight and element.integer and draw(st.booleans())
            group_rows = draw(st.sampled_from([1, 128]))
            scales = GroupScales(scale_type, group, DENSE[1], has_zero_points, group_rows)
        return Operand(element, layout, draw(sizes), k, (int(batch > 1),), scales)

    weight = operand(may_be_weight=True, may_have_scales=True)
    tokens = operand(may_be_weight=False, may_have_scales=weight.scales is not None)
    if weight.scales and weight.type.bits <= 8 and tokens.type in (dtypes.BF16, dtypes.F32):
        weight = replace(weight, holds_codes=True)
    a, b = draw(st.permutations([tokens, weight]))
    precision = draw(st.sampled_from([each for each in Precision if each is not Precision.F64]))
    exact = all(each.type.integer and not each.scales for each in (a, b))
    sums = dtypes.S32 if exact else dtypes.F32
    return Problem(a, b, sums, identity(sums.name), sums, batch=(batch,), precision=precision)


def may_be_refused(problem, target):
    """By the limits that docs/hardware.md and docs/operands.md state."""
    types = {problem.a.type, problem.b.type}
    groups = problem.a.group_size or problem.b.group_size
    too_large = max(problem.m, problem.n, problem.k) >= 2**21
    too_many_tiles = problem.batch_size * -(-problem.m // 64) * -(-problem.n // 64) >= 2**23
    needs_bf16 = types & {dtypes.BF16, dtypes.F32, dtypes.E5M2, dtypes.E5M2_FNUZ}
    lacks_types = needs_bf16 and target.name in ("sm_70", "sm_75")
    too_many_scales = groups and max(problem.m, problem.n) * problem.k // groups >= 2**32
    return too_large or too_many_tiles or too_many_scales or groups % 16 or lacks_types


@settings(max_examples=600)
@given(problems(), st.sampled_from(GPUS))
def test_any_problem_within_the_limits_gets_legal_configs(problem, target):
    try:
        ranking = rank(problem, target)
    except Unsupported as reason:
        assert may_be_refused(problem, target), reason
        return
    for config in (ranking[0], ranking[-1]):
        launch = config.launch()
        assert target.name in config.instruction.targets
        assert launch.smem_bytes <= target.smem_bytes
        assert 0 < launch.ctas < 2**31 and launch.ctas % launch.cluster_ctas == 0
        assert launch.threads <= 1024 and launch.cluster_ctas <= 8
        for tensor in launch.parameters.values():
            if isinstance(tensor, TensorMap) and tensor.buffer:
                assert max(tensor.box_columns, tensor.box_lines) <= 256
                assert tensor.columns * tensor.element_bytes % 16 == 0
                assert tensor.box_columns * tensor.element_bytes % 16 == 0
        buffers = ["a", "metadata", "scales", "zero_points", "b", "b_scales", "output"]
        assert record.encode(launch, b"", buffers)
        assert render(shrunk(config)) == render(config)


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "gfx950"])
def test_the_proof_has_an_iteration_for_every_split(target):
    x, w = array(8, 16384, dtype="int8"), array(256, 16384, dtype="int8")
    config = jax_mma.explain(x, w, transpose_b=True, target=target, backend="mma").config
    assert shrunk(config).k_iterations >= config.split_k == 16


@pytest.mark.parametrize("weight_is_left", [False, True])
@pytest.mark.parametrize("layout", [Layout.SPARSE, Layout.MN_MAJOR])
@pytest.mark.parametrize(
    ("m", "k"),
    [
        (4096, 4096),
        pytest.param(28672, 4096, marks=pytest.mark.share),
        pytest.param(768, 3072, marks=pytest.mark.share),
    ],
)
def test_all_token_counts_share_ten_binaries(m, k, layout, weight_is_left):
    def source(count):
        tokens = Operand(dtypes.BF16, DENSE[weight_is_left and count > 1], count, k)
        weight = Operand(dtypes.BF16, layout, m, k)
        a, b = (weight, tokens) if weight_is_left else (tokens, weight)
        problem = Problem(a, b, dtypes.F32, identity("float32"), dtypes.BF16)
        return render(rank(problem, TARGETS["sm_90"])[0])

    # A config changes little between the multiples of a tile's width.
    counts = {*range(1, 20), *range(24, 256, 8), *range(256, 4097, 64), *range(257, 4097, 64)}
    # A narrow weight stays on the 64 x 64 tile for all few tokens, to fill the chip.
    least = 3 if m < 1024 else 4
    assert least <= len({source(count) for count in counts}) <= 10


def test_decoding_fills_the_machine_and_a_large_product_multicasts():
    w = jax.eval_shape(jax_mma.prune, array(4096, 4096))
    decoding, large = (
        jax_mma.explain(array(count, 4096), w, target="sm_90").config for count in (1, 8192)
    )
    assert decoding.tile_n == 8 and decoding.launch().ctas >= 120
    assert large.split_k == 1 < large.cluster_ctas and large.launch().ctas <= 132


def test_planning_one_product_enters_few_files_and_classes():
    x, w = array(16, 2048), jax.eval_shape(jax_mma.prune, array(2048, 1024))
    package = str(Path(jax_mma.__file__).parent)
    files, classes = set(), set()

    def note(frame, event, _):
        if frame.f_code.co_filename.startswith(package):
            files.add(frame.f_code.co_filename)
        owner = type(frame.f_locals.get("self"))
        if event == "call" and owner.__module__.startswith("jax_mma."):
            classes.add(owner)

    sys.setprofile(note)
    try:
        jax_mma.explain(x, w, bias=array(1024), activation=jax.nn.gelu, target="sm_90")
    finally:
        sys.setprofile(None)
    assert 10 < len(files) <= 24 and 10 < len(classes) <= 20


def test_explain_lists_a_pass_that_nobody_described(monkeypatch):
    def with_a_copy(config, inputs):
        return {name: -buffer for name, buffer in flatten.kernel_buffers(config, inputs).items()}

    monkeypatch.setattr(call, "kernel_buffers", with_a_copy)
    passes = jax_mma.explain(array(16, 4096), array(4096, 4096), target="sm_90").passes
    assert passes == (
        "XLA computes bfloat16[1,16,4096] by neg",
        "XLA computes bfloat16[1,4096,4096] by neg",
    )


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
        return jax_mma.explain(x, x, target=target, precision=precision, backend="mma").instruction

    assert instruction("gfx950", None).endswith("bf16")
    assert (
        instruction("gfx950", "highest") == instruction("gfx90a", None) == "v_mfma_f32_16x16x4_f32"
    )


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_100", "gfx942"])
@pytest.mark.parametrize("sparse", [False, True])
def test_one_token_draws_the_weight_through_most_sms(target, sparse):
    w = jax.eval_shape(jax_mma.prune, array(4096, 4096)) if sparse else array(4096, 4096)
    config = jax_mma.explain(array(1, 4096), w, target=target, backend="mma").ranking[0]
    assert config.launch().ctas >= 0.8 * config.target.sms
