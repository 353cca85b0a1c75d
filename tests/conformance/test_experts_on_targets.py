"""Gates and ragged products in the warp_mma kernel, on every target."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from jax_mma.settings import pinned
from tests.emulator import Fault, bytes_read, emulate
from tests.support.backends import pinned_tile, running_on
from tests.support.experts import SIZES, WEIGHTS, expanded, lopsided, ragged, rows_of_groups
from tests.support.oracle import assert_exact, f64, small_integers
from tests.support.refusals import lacks_tile
from tests.support.targets import lacks_bf16, on_targets, on_tiles

TOKENS, K, N = 150, 200, 77
_USUAL_KINDS = ("bf16", "2:4 int4", "zero points")
KINDS = [
    pytest.param(kind, marks=() if kind in _USUAL_KINDS else pytest.mark.sweep)
    for kind in WEIGHTS
    if kind != "act-order"  # Each weight has its own order, so such a gate is two products.
]
ON_KERNEL = {"backend": "mma", "preferred_element_type": jnp.float32}
ragged_dot = partial(jax_mma.ragged_dot, **ON_KERNEL)


@pytest.fixture(params=["emulator", "gpu"])
def place(request, target):
    with running_on(request.param, target):
        yield


def tokens_for(target, random, shape):
    return jnp.asarray(
        small_integers(random, shape, "float16" if lacks_bf16(target) else "bfloat16")
    )


def weights_for(target, random, kind, shape):
    w = WEIGHTS[kind](random, shape)
    return w.astype(jnp.float16) if lacks_bf16(target) and w.dtype == jnp.bfloat16 else w


@pytest.mark.sampled
@on_targets()
@pytest.mark.parametrize("kind", KINDS)
def test_gated_experts_of_any_sizes(place, random, target, kind):
    x, biases = tokens_for(target, random, (TOKENS, 192)), tuple(small_integers(random, (2, 4, N)))
    pair = tuple(weights_for(target, random, kind, (4, 192, N)) for _ in range(2))
    product = jax.jit(partial(ragged_dot, bias=biases, activation=lopsided))
    for sizes in SIZES.values():
        expected = ragged(x, pair, sizes, biases=biases, activation=lopsided)
        assert_exact(product(x, pair, np.int32(sizes)), expected)


@pytest.mark.sampled
@on_targets(["gfx950"])
@pytest.mark.parametrize("kind", ["bf16", "2:4"])
@on_tiles((128, 16), (64, 64))
def test_a_gate_on_every_tile(place, random, target, kind, tile):
    rows, tokens = tile[0] // 2, tile[1]
    x = small_integers(random, (tokens + 3, K), "float16")
    pair = tuple(WEIGHTS[kind](random, (K, rows + 8)).astype(jnp.float16) for _ in range(2))
    with pinned_tile(rows, tokens):
        if lacks_tile(target, tile, sparse=kind == "2:4", groups=False):
            assert "No legal tiling" in jax_mma.explain(x, pair, activation=lopsided).reason
            return
        result = jax_mma.matmul(x, pair, activation=lopsided, **ON_KERNEL)
    assert_exact(result, lopsided(*(f64(x) @ expanded(w) for w in pair)))


@pytest.mark.share
@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("sm_80", "int8"),
        ("sm_90", "float64"),
        ("sm_120", "float8_e4m3fn"),
        ("gfx908", "bfloat16"),
        ("gfx950", "float32"),
        ("gfx950", "float4_e2m1fn"),
        ("gfx1201", "int4"),
    ],
)
def test_gated_experts_in_other_types(place, random, target, dtype):
    x, *pair = (small_integers(random, s, dtype) for s in [(40, K), (3, N, K), (3, N, K)])
    sizes = np.int32([3, 0, 30])

    def layer(x, gate, up):
        return ragged_dot(x, (gate.mT, up.mT), sizes, activation=lopsided)

    with jax.enable_x64(dtype == "float64"):
        result = jax.jit(layer)(x, *pair)
    assert_exact(result, ragged(x, [w.mT for w in pair], sizes, activation=lopsided))


@pytest.mark.share
@pytest.mark.parametrize("target", ["sm_80"])
def test_a_gate_needs_no_lane_layout(place, random, target):
    x, *pair = (small_integers(random, s, "float16") for s in [(40, K), (K, N), (K, N)])
    options = {"instruction": "wmma.m16n16k16.f32.f16.f16", "activation": lopsided}
    result = jax_mma.matmul(x, tuple(pair), **options, **ON_KERNEL)
    assert_exact(result, lopsided(*(f64(x) @ f64(w) for w in pair)))


@on_targets(["gfx942"])
def test_each_weight_of_a_gate_takes_its_own_power(place, random, target):
    """Without its scale's power, a sum of codes would overflow."""
    if lacks_bf16(target):
        pytest.skip("it has no bf16")
    x, codes = jnp.full((8, 64), 2.0**126, jnp.bfloat16), jnp.full((64, 16), 64, jnp.int8)
    pair = tuple(jax_mma.Quantized(codes, np.float32(scale)) for scale in (2.0**-20, 2.0**-30))
    result = jax_mma.matmul(x, pair, activation=lopsided, **ON_KERNEL)
    assert_exact(result, np.full((8, 16), lopsided(2.0**118, 2.0**108)))


@pytest.mark.sampled
@on_targets(["sm_80", "gfx942"])
@pytest.mark.parametrize("kind", ["bf16", "zero points"])
@pytest.mark.parametrize("split_k", [1, 2])
def test_experts_at_an_offset(place, random, target, kind, split_k):
    x, w = tokens_for(target, random, (TOKENS, 512)), weights_for(target, random, kind, (2, 512, N))
    sizes, bias = np.int32([9, 0, 70, 21, 40]), small_integers(random, (2, N))
    product = jax.jit(partial(ragged_dot, bias=bias))
    with pinned(split_k=split_k):
        for offset in range(4):
            result = product(x, w, sizes, group_offset=jnp.array([offset]))
            assert_exact(result, ragged(x, [w], sizes, offset, [bias]))
        for outside in (-2, 5, 2**31 - 1):
            assert not product(x, w, sizes, group_offset=jnp.array([outside])).any()


def gradients(x, w, sizes, g):
    product = partial(jax_mma.ragged_dot, backend="mma", preferred_element_type=g.dtype)
    return jax.vjp(lambda x, w: product(x, w, sizes), x, w)[1](g)


@pytest.mark.sampled
@on_targets(["sm_80", "gfx942"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("split_k", [1, 2])
def test_both_gradients_keep_nan_in_its_group(place, random, target, dtype, split_k):
    if dtype == "float32" and lacks_bf16(target):
        pytest.skip("its tensor cores cannot reach f32's range")
    shapes = (2 * TOKENS, 40), (4, 40, 3 * N), (2 * TOKENS, 3 * N)
    x, w, g = (np.sign(small_integers(random, shape, dtype)) for shape in shapes)
    x[45] = g[45] = np.nan
    compiled = jax.jit(gradients)
    with pinned(split_k=split_k):
        for sizes in (SIZES["negative"], SIZES["huge"], [45, 1, 0, 250]):
            dx, dw = compiled(x, w, np.int32(sizes), g)
            groups = rows_of_groups(sizes, len(x), 4)
            assert_exact(dx, ragged(g, [w.mT], sizes))
            assert_exact(dw, [f64(x)[rows].T @ f64(g)[rows] for rows in groups])


def test_an_expert_without_tokens_is_not_read(random):
    x, w = small_integers(random, (4, 512)), WEIGHTS["bf16"](random, (16, 512, 128))
    sizes, before = np.int32([0] * 5 + [1] + [0] * 9 + [3]), bytes_read()
    with emulate("sm_80"), pinned_tile(128, 8):
        assert_exact(ragged_dot(x, w, sizes), ragged(x, [w], sizes))
    assert 2 <= (bytes_read() - before) / w[0].nbytes < 3


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize(("mean", "widths"), [(2, {8, 16}), (2000, {128, 256})])
def test_tiles_suit_the_mean_group(target, mean, widths):
    x, w = (jax.ShapeDtypeStruct(s, "bfloat16") for s in [(64 * mean, 4096), (64, 4096, 4096)])
    sizes = jax.ShapeDtypeStruct((64,), "int32")
    assert jax_mma.explain(x, w, group_sizes=sizes, target=target).ranking[0].tile_n in widths


KERNEL = "warp_mma/kernel.cuh"
FAULTS = {
    "a store into the next group": Fault(KERNEL, "? work.tokens.end : lines", "? lines : lines"),
    "no zeros for tokens without a group": Fault(
        KERNEL, "return clear_other_tokens(parameters, scheduler);", "return;"
    ),
    "a size that is not cut off": Fault(
        "common/tile_scheduler.cuh", "min(begin + counted, array_.tokens)", "begin + counted"
    ),
    "the next group's tokens in the sum": Fault(
        "warp_mma/thread_tiles.cuh", "slice.k.end - slice.k.begin", "array.k - slice.k.begin"
    ),
    "no zeros for an empty group": Fault(
        KERNEL, "Strip::write_zeros(origin_of(strip), output, schedule);", ""
    ),
    "the gate weight twice": Fault("warp_mma/stage.cuh", "is_up ? up_values", "false ? up_values"),
}


def check_a_training_step(random, **emulation):
    x, w, g = (small_integers(random, s) for s in [(TOKENS, 64), (4, 64, 192), (TOKENS, 192)])
    # This target's CTAs take the tiles out of order, so a stray store is not simply overwritten.
    with emulate("gfx942", **emulation), pinned_tile(64, 64):
        for sizes in (np.int32(SIZES["too few"]), np.int32(SIZES["too many"])):
            result = ragged_dot(x, (w, -w), sizes, activation=lopsided)
            assert_exact(result, ragged(x, (w, -w), sizes, activation=lopsided))
            dw = jax.jit(lambda *each: gradients(*each)[1])(x, w, sizes, g)
            groups = rows_of_groups(sizes, TOKENS, 4)
            assert_exact(dw, [f64(x)[rows].T @ f64(g)[rows] for rows in groups], "bfloat16")


@pytest.mark.share
def test_a_training_step_passes_its_first_use_proofs(random):
    check_a_training_step(random, prove=True)


@pytest.mark.share
@pytest.mark.parametrize(
    ("target", "kind", "gated", "pin"),
    [
        ("sm_80", "2:4", False, {"split_k": 2}),
        ("gfx950", "mxfp4", True, {}),
        ("gfx942", "2:4 int4", True, {"tile_m": 64, "tile_n": 128}),
    ],
)
def test_experts_pass_their_first_use_proof(random, target, kind, gated, pin):
    x, sizes = small_integers(random, (TOKENS, 256)), np.int32(SIZES["too few"])
    weights = tuple(WEIGHTS[kind](random, (4, 256, N)) for _ in range(1 + gated))
    options = {"activation": lopsided} if gated else {}
    with emulate(target, prove=True), pinned(**pin):
        result = ragged_dot(x, weights if gated else weights[0], sizes, **options)
    assert_exact(result, ragged(x, weights, sizes, **options))


@pytest.mark.share
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(random, name):
    with pytest.raises(
        (AssertionError, ValueError, jax.errors.JaxRuntimeError), match=r"not equal|Launch"
    ):
        check_a_training_step(random, fault=FAULTS[name])
