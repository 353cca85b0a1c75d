"""Every tile and cluster shape of the Hopper kernel, and not only the planner's favourites."""

import jax
import jax.numpy as jnp
import pytest

import jax_mma
from jax_mma.plan.sm90 import TILES
from tests.support.backends import pinned_tile
from tests.support.experts import WEIGHTS, expanded
from tests.support.oracle import assert_exact, f64, masked, small_integers


def check(
    backend,
    random,
    tiling,
    *,
    sparse,
    rows,
    tokens,
    depth,
    swap_ab=True,
    dtype="bfloat16",
    batch=(),
):
    w = small_integers(random, (*batch, depth, rows), dtype)
    w = masked(random, w) if sparse else w
    x = small_integers(random, (*batch, tokens, depth), "bfloat16" if dtype == "int4" else dtype)
    bias = small_integers(random, rows, "float32")
    weight = jax_mma.compress(w) if sparse else w
    options = {"activation": jax.nn.relu, "preferred_element_type": jnp.float16}
    with pinned_tile(*tiling, swap_ab=swap_ab):
        if not swap_ab:
            transposes = {"transpose_a": True, "transpose_b": True}
            result = backend.matmul(weight, x, bias=bias[:, None], **transposes, **options).mT
        else:
            result = backend.matmul(x, weight, bias=bias, **options)
    assert_exact(result, (f64(x) @ f64(w) + bias).clip(0))


@pytest.mark.sampled
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("rows", "tokens"), TILES)
def test_tiles(kernel_backend, random, rows, tokens, sparse):
    tiling = rows, tokens
    cases = [
        (rows - 1, tokens + 1, 64),  # fewer steps than stages, and no TMA store
        (rows + 8, tokens - 1, 1600),  # the ring wraps
        (6 * rows, 3 * tokens, 200),  # more tiles than blocks
    ]
    for each_rows, each_tokens, depth in cases:
        check(
            kernel_backend,
            random,
            tiling,
            sparse=sparse,
            rows=each_rows,
            tokens=each_tokens,
            depth=depth,
        )


@pytest.mark.sampled
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("swap_ab", [False, True])
@pytest.mark.parametrize(
    "cluster",
    [(2, 1, 1), (1, 2, 1), (2, 2, 1), (2, 1, 3), (2, 2, 2), *((1, 1, k) for k in (3, 5, 7, 8))],
)
@pytest.mark.parametrize("tile", [(128, 16), (256, 128)])
def test_clusters(kernel_backend, random, tile, cluster, swap_ab, sparse):
    # The last cluster has a block with no tile at all, and some splits have no step.
    sizes = {"rows": 2 * tile[0] + 8, "tokens": 2 * tile[1] + 8, "depth": 456, "batch": (2,)}
    check(kernel_backend, random, (*tile, *cluster), swap_ab=swap_ab, sparse=sparse, **sizes)


@pytest.mark.sampled
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "int4", "float32"])
@pytest.mark.parametrize("shape", [(64, 64, 2, 2, 2), (128, 128, 2, 2, 1), (128, 32, 1, 1, 2)])
def test_other_types(kernel_backend, random, shape, dtype, sparse):
    sizes = {"rows": 2 * shape[0] + 32, "tokens": 2 * shape[1] + 8, "depth": 576}
    check(kernel_backend, random, shape, sparse=sparse, dtype=dtype, **sizes)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["bf16", "2:4", "zero points"])
@pytest.mark.parametrize(
    ("tiling", "dtype"),
    [
        ((128, 256, 2, 1, 1), "bfloat16"),
        ((256, 128, 2, 2, 1), "float32"),
        ((128, 128, 1, 1, 1), "float16"),
    ],
    ids=["128x256", "256x128", "128x128"],
)
@pytest.mark.parametrize("swap_ab", [False, True])
def test_a_residual_comes_through_the_stages(kernel_backend, random, kind, tiling, dtype, swap_ab):
    """Each CTA has several tiles, of which some lie past the edge."""
    rows, tokens, depth = 2 * tiling[0] + 8, tiling[1] + 8, 192
    x, w = small_integers(random, (3, tokens, depth)), WEIGHTS[kind](random, (3, depth, rows))
    c = small_integers(random, (3 if swap_ab else 1, tokens, rows), dtype)
    options = {"beta": 2, "preferred_element_type": dtype}
    if not swap_ab:
        options |= {"transpose_a": True, "transpose_b": True}
    operands = (x, w) if swap_ab else (w, x)
    options["c"] = c if swap_ab else c.mT
    with pinned_tile(*tiling, swap_ab=swap_ab):
        result = kernel_backend.matmul(*operands, **options)
        config = jax_mma.explain(*operands, backend="mma", **options).config
    assert_exact(result if swap_ab else result.mT, f64(x) @ expanded(w) + 2 * f64(c))
    assert config.family != "sm90" or config.members()["kStagesResidual"]
