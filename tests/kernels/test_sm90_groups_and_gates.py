"""Ragged products and gates on Hopper's kernel: its tilings, its bounds and its first-use proof."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from jax_mma.plan.sm90 import TILES
from tests.emulator import Fault, bytes_read, emulate, launch_count
from tests.support.backends import pinned_tile
from tests.support.experts import WEIGHTS, ragged, rows_of_groups
from tests.support.oracle import assert_exact, f64, small_integers

HUGE = 2**31 - 1
ragged_dot = partial(jax_mma.ragged_dot, backend="mma", preferred_element_type=jnp.float32)
SCHEDULER = "common/tile_scheduler.cuh"


def lopsided(gate, up):
    return abs(gate) - 2 * up


def check_forward(random, tiling, kind="2:4", *, gated=False, sizes=None, offset=1, n=None):
    tile_m, tile_n = tiling[:2]
    sizes = np.int32(sizes or [5, 2 * tile_n + 3, 0, 1, tile_n, 9])
    tokens, k, n = 3 * tile_n + 30, 320, n or 2 * tile_m + 8
    x = small_integers(random, (tokens, k))
    weights = tuple(WEIGHTS[kind](random, (4, k, n)) for _ in range(1 + gated))
    biases = tuple(small_integers(random, (len(weights), 4, n)))
    w, bias = (each if gated else each[0] for each in (weights, biases))
    activation = lopsided if gated else abs
    with pinned_tile(*tiling):
        result = ragged_dot(x, w, sizes, group_offset=offset, bias=bias, activation=activation)
    assert_exact(result, ragged(x, weights, sizes, offset, biases, activation))


def check_gradient(random, tiling, dtype="bfloat16"):
    """The tokens that no group has are NaN."""
    tokens, k, n, sizes = 700, 136, 200, np.int32([5, 1, 0, 64, 531, 9])
    x, g = (small_integers(random, (tokens, size), dtype) for size in (k, n))
    for each in (x, g):
        each[:5] = each[601:] = np.nan
    w = jnp.zeros((4, k, n), dtype)
    with pinned_tile(*tiling):
        product = partial(jax_mma.ragged_dot, x, group_sizes=sizes, group_offset=1, backend="mma")
        [result] = jax.jit(jax.linear_transpose(product, w))(g)
    expected = [f64(x[rows]).T @ f64(g[rows]) for rows in rows_of_groups(sizes, tokens, 4, 1)]
    assert_exact(result, expected)


CLUSTERS = [(2, 1, 1), (1, 2, 1), (2, 2, 2), (1, 1, 3)]


@pytest.mark.sweep
@pytest.mark.parametrize("tile", TILES)
def test_every_tile(kernel_backend, random, tile):
    check_forward(random, tile)
    if tile[0] * tile[1] <= 128 * 128:
        check_forward(random, tile, "bf16", gated=True)
    if tile[1] % 64 == 0:
        check_gradient(random, tile)


@pytest.mark.sampled
@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_gated_groups_in_clusters(kernel_backend, random, kind, cluster):
    check_forward(random, (128, 16, *cluster), kind, gated=True)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.share)])
def test_the_gradient_in_clusters(kernel_backend, random, dtype):
    for cluster in CLUSTERS:
        check_gradient(random, (64, 64, *cluster), dtype)


def test_sizes_cannot_lead_out_of_the_buffers(kernel_backend, random):
    for sizes in ([HUGE] * 6, [-HUGE - 1, -1, HUGE, -HUGE, 3, 3], [0] * 6, [70, 7, 7, 0, 0, 0]):
        for offset in (0, 2):
            check_forward(random, (128, 16), sizes=sizes, offset=offset)
    check_forward(random, (128, 16), n=131)  # TMA cannot store these rows.


FORWARD = partial(check_forward, tiling=(128, 16), sizes=[5, 40, -3, 2, HUGE, HUGE])
GRADIENT = partial(check_gradient, tiling=(64, 64))
FAULTS = {
    "no limit at the last token": (
        FORWARD,
        Fault(SCHEDULER, "min(begin + counted, array_.tokens)", "begin + min(counted, 200)"),
    ),
    "negative sizes count": (FORWARD, Fault(SCHEDULER, " && size > 0", "")),
    "a store past the group's end": (
        FORWARD,
        Fault("sm90/output.cuh", "kMMajor ? end_n : lines", "lines"),
    ),
    "no zeros for other tokens": (FORWARD, Fault("sm90/kernel.cuh", "== kClearingWarp", "== 99")),
    "stray tokens in A": (
        GRADIENT,
        Fault("sm90/stage.cuh", "ATile::template clear_from<kThreads>(stage, k);", ""),
    ),
    "stray tokens in B": (
        GRADIENT,
        Fault("sm90/stage.cuh", "BTile::kBytes, k);", "BTile::kBytes, Config::kTileK);"),
    ),
    "no proxy fence after clearing": (
        GRADIENT,
        Fault("sm90/kernel.cuh", "arch::fence_async_proxy();", ""),
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.share] * (i > 0)) for i, name in enumerate(FAULTS)],
)
def test_a_planted_fault_is_caught(random, name):
    check, fault = FAULTS[name]
    with emulate("sm_90", cores=2):
        check(random)
    caught = (AssertionError, ValueError, jax.errors.JaxRuntimeError)
    with emulate("sm_90", cores=2, fault=fault), pytest.raises(caught, match=r"Launch|[Mm]ismatch"):
        check(random)


def test_an_expert_without_tokens_is_not_read(random):
    x, w = small_integers(random, (4, 512)), WEIGHTS["2:4"](random, (16, 512, 128))
    sizes, before = np.int32([0] * 5 + [1] + [0] * 9 + [3]), bytes_read()
    with emulate("sm_90", cores=2), pinned_tile(128, 8):
        assert_exact(ragged_dot(x, w, sizes), ragged(x, [w], sizes))
    assert 2 <= (bytes_read() - before) / w[0].nbytes < 3


@pytest.mark.parametrize(("mean", "tile_n"), [(2, {8}), (20, {32}), (2000, {128, 192, 256})])
def test_tiles_suit_the_mean_group(mean, tile_n):
    shapes = (64 * mean, 4096), (64, 4096, 4096)
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
    sizes = jax.ShapeDtypeStruct((64,), "int32")
    assert jax_mma.explain(x, w, group_sizes=sizes, target="sm_90").ranking[0].tile_n in tile_n


@pytest.mark.share
@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (FORWARD, FAULTS["a store past the group's end"][1]),
        (GRADIENT, Fault("sm90/kernel.cuh", "own_tokens == 0 ||", "true ||")),
        (
            partial(check_forward, tiling=(128, 16), kind="zero points", gated=True),
            Fault("sm90/stage.cuh", "maps[weight].values", "maps[0].values"),
        ),
    ],
    ids=["groups", "gradient", "gate"],
)
def test_the_first_use_proof(random, tmp_path, monkeypatch, check, fault):
    monkeypatch.setenv("JAX_MMA_CACHE_DIR", str(tmp_path))
    launches = launch_count()
    with emulate("sm_90", prove=True):
        check(random)
    assert launch_count() - launches == 2
    with emulate("sm_90", prove=True, fault=fault), pytest.raises(RuntimeError, match="wrong"):
        check(random)
