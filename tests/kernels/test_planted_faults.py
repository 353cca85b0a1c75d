"""The checks can fail: each fault here is caught, by the emulator or by the first-use proof."""

import jax
import numpy as np
import pytest

import jax_mma
from jax_mma.ops import proof
from jax_mma.plan import evidence
from tests.emulator import Fault, emulate, launch_count
from tests.support.backends import pinned_tile
from tests.support.oracle import assert_exact, f64, masked, small_integers

SWAPPED_LANES = {
    "sm_90": Fault(
        "sm90/operands.cuh",
        "run = arch::lane_index() % 8;",
        "run = arch::lane_index() % 8 ^ 2;",
    ),
    "gfx942": Fault(
        "warp_mma/stage.cuh",
        "run_offset(arch::lane_index(), 0)",
        "run_offset(arch::lane_index() ^ 16, 0)",
    ),
}
ASYNC, REGISTER = "warp_mma/async_pipeline.cuh", "warp_mma/register_pipeline.cuh"

# The target, whether the weight is sparse, and the fault.
RACES = {
    "no wait for a full stage": (
        "sm_90",
        True,
        Fault("sm90/pipeline.cuh", "arch::mbarrier_wait(full(index_), phase_);", ""),
    ),
    "no wait for an empty stage": (
        "sm_90",
        True,
        Fault("sm90/pipeline.cuh", "arch::mbarrier_wait(empty(index_), phase_ ^ 1);", ""),
    ),
    "a wait one group short": (
        "sm_90",
        False,
        Fault(
            "sm90/stage.cuh",
            "wgmma_wait<kCommitsInFlight>",
            "wgmma_wait<kCommitsInFlight + 1>",
        ),
    ),
    "no proxy fence": ("sm_90", True, Fault("sm90/output.cuh", "arch::fence_async_proxy();", "")),
    "no barrier before split-K's reduction": (
        "sm_90",
        True,
        Fault("sm90/kernel.cuh", "arch::sync_cluster_relaxed();\n#", "\n#"),
    ),
    "no wait for the other splits' sums": (
        "sm_90",
        True,
        Fault("sm90/kernel.cuh", "sums.reduction.wait_until_received();", ""),
    ),
    "a wait one stage short": (
        "sm_80",
        True,
        Fault(ASYNC, "wait<Config::kStages - 2>", "wait<Config::kStages - 1>"),
    ),
    "no barrier in the loop": (
        "gfx942",
        True,
        Fault(REGISTER, "arch::sync_cta();\n        stage = other;", "stage = other;"),
    ),
    "a store past the edge": (
        "gfx942",
        True,
        Fault("warp_mma/output.cuh", "line >= output.end_line || ", ""),
    ),
}


def multiply(random, target, sparse=True, **emulation):
    x, w = small_integers(random, (40, 2048)), masked(random, small_integers(random, (2048, 128)))
    with (
        emulate(target, **emulation),
        pinned_tile(128, 64, split_k=2 if target == "sm_90" else 1),
    ):
        result = jax_mma.matmul(
            x, jax_mma.compress(w) if sparse else w, backend="mma", activation=jax.nn.gelu
        )
    jax_mma.testing.assert_matmul_close(result, x, w, activation=jax.nn.gelu)


@pytest.mark.parametrize("name", RACES)
def test_the_emulator_reports(random, name):
    target, sparse, fault = RACES[name]
    with pytest.raises(
        (jax.errors.JaxRuntimeError, ValueError), match=r"jax_mma: (cu|hip).*Launch.*block"
    ):
        multiply(random, target, sparse, fault=fault)


@pytest.mark.parametrize("target", SWAPPED_LANES)
def test_swapped_lanes_give_wrong_numbers(random, target):
    with pytest.raises(AssertionError, match="elements are wrong"):
        multiply(random, target, fault=SWAPPED_LANES[target])


@pytest.mark.parametrize("target", SWAPPED_LANES)
def test_the_first_use_proof_refuses_a_wrong_lane_map_every_time(random, target):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r'test product wrong.*backend="xla"'):
            multiply(random, target, fault=SWAPPED_LANES[target], prove=True)


def test_a_kernel_that_fails_its_proof_gives_way_to_xla_with_one_warning(random, monkeypatch):
    monkeypatch.setattr(proof, "_failures", {})
    # Evidence from an earlier version of the kernel spares it nothing.
    monkeypatch.setattr(evidence, "RUN_ON", {("wgmma", "sm_90"): ("H100",)})
    x = small_integers(random, (8, 128))
    with emulate("sm_90", fault=SWAPPED_LANES["sm_90"], prove=True), pytest.warns() as caught:
        for columns in (64, 56):
            w = masked(random, small_integers(random, (128, columns)))
            assert_exact(x @ jax_mma.compress(w), f64(x) @ f64(w))
    [warning] = caught
    assert "Please report this as a bug" in str(warning.message)


def test_the_first_use_proof_sees_the_higher_orders_of_f32():
    fault = Fault(
        "warp_mma/warp_tile.cuh",
        "promote(sum, value_of(correction_), 1, /*only_if_finite=*/true);",
        ";",
    )
    x = np.ones((8, 64), np.float32)
    with emulate("gfx950", prove=True):
        assert_exact(jax_mma.matmul(x, x.T), np.full((8, 8), 64))
    with emulate("gfx950", fault=fault, prove=True), pytest.raises(RuntimeError, match="wrong"):
        jax_mma.matmul(x, x.T, backend="mma")


@pytest.mark.parametrize(
    ("target", "token_type", "weight_type", "group", "options"),
    [
        (
            "sm_90",
            "bfloat16",
            "int4",
            128,
            {"activation": jax.nn.silu, "c": np.float32([[1], [2]])},
        ),
        (
            "sm_90",
            "float8_e4m3fn",
            "float8_e4m3fn",
            None,
            {"preferred_element_type": "float8_e4m3fn"},
        ),
        ("sm_90", "float32", "float6_e2m3fn", 32, {"alpha": 0.5, "precision": "highest"}),
        (
            "gfx950",
            "int8",
            "int8",
            None,
            {"preferred_element_type": "int8", "activation": jax.nn.relu},
        ),
    ],
)
def test_a_sound_kernel_is_proved_once(
    random, tmp_path, monkeypatch, target, token_type, weight_type, group, options
):
    monkeypatch.setenv("JAX_MMA_CACHE_DIR", str(tmp_path))
    x = small_integers(random, (2, 256), token_type)
    launches = launch_count()
    for columns in (128, 96):  # the second has the same binary
        w = jax_mma.quantize(
            jax_mma.prune(small_integers(random, (256, columns))), weight_type, group_size=group
        )
        with emulate(target, prove=True):
            assert "proves itself" in str(jax_mma.explain(x, w, **options))
            result = jax_mma.matmul(x, w, **options)
        jax_mma.testing.assert_matmul_close(result, x, w, **options)
    assert launch_count() - launches == 2 + 1


def test_the_emulated_target_is_part_of_jits_key_and_outlives_its_block(random):
    x = small_integers(random, (8, 64))
    product = jax.jit(lambda x: jax_mma.matmul(x, x, transpose_b=True))
    launches = launch_count()
    product(x)
    with emulate("sm_90"):
        compiled = product.lower(x).compile()
        product(x).block_until_ready()
    product(x)
    assert_exact(compiled(x), f64(x) @ f64(x).T)
    assert launch_count() - launches == 2
