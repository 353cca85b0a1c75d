"""`ragged_dot`: each run of tokens by its own expert."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jax_mma
from tests.support.experts import HUGE, SIZES, WEIGHTS, ragged, rows_of_groups
from tests.support.oracle import assert_exact, f64, small_integers

TOKENS, K, N = 150, 192, 72
ragged_dot = partial(jax_mma.ragged_dot, preferred_element_type=jnp.float32)


def operands(random, kind="bf16", groups=4):
    return jnp.asarray(small_integers(random, (TOKENS, K))), WEIGHTS[kind](random, (groups, K, N))


@pytest.mark.parametrize("kind", WEIGHTS)
def test_one_program_serves_all_sizes(kind, backend, random):
    x, w = operands(random, kind)
    bias = small_integers(random, (4, N))
    product = jax.jit(
        partial(backend.ragged_dot, bias=bias, activation=lambda v: jnp.maximum(v, 1))
    )
    for sizes in SIZES.values():
        expected = ragged(x, [w], sizes, biases=[bias], activation=lambda v: np.maximum(v, 1))
        assert_exact(product(x, w, np.int32(sizes)), expected)


@pytest.mark.parametrize("kind", ["bf16", "2:4 int4"])
def test_group_offset_selects_the_experts_at_hand(kind, backend, random):
    x, w = operands(random, kind, groups=2)
    sizes, product = np.int32([9, 0, 50, 21, 60]), jax.jit(backend.ragged_dot)
    for offset in range(4):
        result = product(x, w, sizes, group_offset=jnp.array([offset]))
        assert_exact(result, ragged(x, [w], sizes, offset))
    assert_exact(product(x, w, sizes, group_offset=jnp.array([4])), ragged(x, [w[:1]], sizes, 4))
    for outside in (-1, 5, HUGE):
        assert not product(x, w, sizes, group_offset=jnp.array([outside])).any()


@pytest.mark.parametrize("tokens", ["int8", "float8_e4m3fn"])
def test_tokens_may_be_quantized(tokens, backend, random):
    scale = np.float32(2.0 ** random.integers(-2, 2, (TOKENS, 1)))
    x = jax_mma.Quantized(small_integers(random, (TOKENS, K), tokens), scale)
    w = WEIGHTS["int8" if tokens == "int8" else "2:4 fp8"](random, (4, K, N))
    assert_exact(backend.ragged_dot(x, w, SIZES["too few"]), ragged(x, [w], SIZES["too few"]))


def gradients(product, x, w, sizes, g, **options):
    return jax.vjp(lambda x, w: product(x, w, sizes, **options), x, w)[1](g)


@pytest.mark.parametrize("options", [{}, {"backend": "xla"}], ids=["default", "xla"])
def test_both_gradients(options, backend, random):
    x, w = operands(random)
    g = small_integers(random, (TOKENS, N), "float32")
    compiled = jax.jit(partial(gradients, backend.ragged_dot, **options))
    for sizes in SIZES.values():
        dx, dw = compiled(x, w, np.int32(sizes), g)
        assert_exact(dx, ragged(g, [w.mT], sizes))
        assert_exact(dw, [f64(x)[rows].T @ g[rows] for rows in rows_of_groups(sizes, TOKENS, 4)])


def test_nan_stays_in_its_group(backend, random):
    x, w = operands(random)
    g, sizes = (
        jnp.asarray(small_integers(random, (TOKENS, N), "float32")),
        np.int32([30, 41, 0, 50]),
    )
    clean = backend.ragged_dot(x, w, sizes), *gradients(backend.ragged_dot, x, w, sizes, g)
    is_bad = ((np.arange(TOKENS) >= 30) & (np.arange(TOKENS) < 71))[:, None]
    x, g = (jnp.where(is_bad, jnp.nan, each).at[121:].set(jnp.nan) for each in (x, g))
    w = w.at[1:3].set(jnp.nan)
    y, dx, dw = backend.ragged_dot(x, w, sizes), *gradients(backend.ragged_dot, x, w, sizes, g)
    assert_exact(y, np.where(is_bad, np.nan, clean[0]))
    assert_exact(dx, np.where(is_bad, np.nan, f64(clean[1])))
    assert_exact(dw, clean[2].at[1].set(jnp.nan))


@pytest.mark.parametrize("kind", ["2:4", "int8", "zero points", "act-order"])
def test_gradients_of_tokens_and_bias_pass_a_compressed_weight(kind, random):
    (x, w), sizes = operands(random, kind), np.int32(SIZES["too few"])
    x, bias = x.astype(jnp.float32), jnp.asarray(small_integers(random, (4, N), "float32"))
    groups = np.repeat(np.arange(4), sizes)

    def ours(x, bias):
        return ragged_dot(x, w, sizes, bias=bias, activation=jax.nn.relu).sum()

    def by_lax(x, bias):
        sums = lax.ragged_dot(x, w.todense().astype(x.dtype), sizes)[: len(groups)]
        return jax.nn.relu(sums + bias[groups]).sum()

    jax.tree.map(assert_exact, *(jax.jit(jax.grad(f, (0, 1)))(x, bias) for f in (ours, by_lax)))


@pytest.mark.parametrize("backend_name", ["auto", "xla"])
def test_tokens_of_no_group_add_nothing_to_the_gradient_of_a_shared_bias(backend_name):
    def total(bias):
        options = {"bias": bias, "activation": jnp.sqrt, "backend": backend_name}
        return ragged_dot(jnp.ones((4, 16)), jnp.ones((2, 16, 4)), [2, 1], **options).sum()

    assert_exact(jax.grad(total)(jnp.zeros(4)), np.full(4, 3 / 8))


def test_transformations_compose(random):
    x, w = (jnp.asarray(small_integers(random, shape, "float32")) for shape in ((9, 4), (3, 4, 4)))
    sizes = np.int32([[2, 0, 5], [4, 4, 1]])

    def transformed(product):
        def loss(x, w):
            def layer(x, sizes):
                return jax.checkpoint(product)(x, w, sizes), None

            return (lax.scan(layer, x, sizes)[0] ** 2).sum() / 64

        hessian_times = jax.grad(lambda w: jax.grad(loss, 1)(x, w).sum())(w)
        mapped = jax.vmap(product, (None, None, 0))(x, w, sizes)
        mapped_tokens = jax.vmap(product, (1, None, None))(jnp.stack([x, -x], 1), w, sizes[0])
        return jax.jvp(loss, (x, w), (x, w)), hessian_times, mapped, mapped_tokens

    def by_masks(x, w, sizes):
        group = (jnp.arange(9)[:, None] >= jnp.cumsum(sizes)).sum(1)
        return jnp.einsum("mk,gkn,mg->mn", x, w, jax.nn.one_hot(group, 3))

    results = (jax.jit(partial(transformed, each))() for each in (jax_mma.ragged_dot, by_masks))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), *results)


@pytest.mark.parametrize("types", [("int8", "int8"), ("bfloat16", "float32"), ("float16",) * 2])
def test_plain_arrays_have_the_types_of_lax(types, random):
    x, w = (
        9 * small_integers(random, s, t) for s, t in zip(((7, 16), (2, 16, 3)), types, strict=True)
    )
    expected = lax.ragged_dot(jnp.asarray(x), jnp.asarray(w), np.int32([3, 2]))
    assert_exact(jax_mma.ragged_dot(x, w, np.uint8([3, 2])), expected, expected.dtype.name)


def test_unsigned_sizes_do_not_wrap(random):
    x, w = operands(random)
    assert_exact(ragged_dot(x, w, np.uint32([1, 2**32 - 1, 3, 4])), ragged(x, [w], [1, HUGE, 0, 0]))


@pytest.mark.parametrize(("m", "groups", "k", "n"), [(0, 2, 4, 3), (5, 0, 4, 3), (5, 2, 0, 3)])
def test_empty_shapes(m, groups, k, n):
    sizes, bias = np.full(groups, 2), jnp.ones((groups, n))
    result = ragged_dot(jnp.ones((m, k)), jnp.ones((groups, k, n)), sizes, bias=bias)
    assert_exact(result, np.broadcast_to(np.arange(m)[:, None] < 2 * groups, (m, n)))


SPLITS = {
    "experts": (P(), P("x")),
    "experts and tokens": (P("x"), P("x")),
    "n": (P(), P(None, None, "x")),
    "k": (P(None, "x"), P(None, "x")),
    "tokens": (P("x"), P()),
    "experts and k": (P(None, "y"), P("x", "y")),
    "tokens and experts apart": (P("y"), P("x")),
}


@pytest.mark.sampled
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("kind", ["bf16", "2:4", "zero points"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_split_gathers_no_weight(split, kind, axis_type, random):
    x = jnp.asarray(small_integers(random, (40, 256)))
    pair = tuple(WEIGHTS[kind](random, (4, 256, 24)) for _ in range(2))
    biases, sizes = tuple(small_integers(random, (2, 4, 24))), np.int32([9, 0, 14, 11])

    def gate(gate, up):
        return abs(gate) * up

    def layer(x, pair, sizes):
        return ragged_dot(x, pair, sizes, bias=biases, activation=gate)

    expected = ragged(x, pair, sizes, biases=biases, activation=gate)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)):
        x_spec, spec = SPLITS[split]
        x, pair = jax.device_put(
            (x, pair), (x_spec, tuple(jax_mma.shardings(w, spec) for w in pair))
        )
        assert_exact(jax.jit(layer)(x, pair, sizes), expected)
        lines = jax.jit(layer).lower(x, pair, sizes).compile().as_text().splitlines()
    gathered = [line.split("=")[1].split()[0] for line in lines if " all-gather(" in line]
    assert all(each.count(",") <= 2 for each in gathered), gathered  # Only weights have three axes.


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("split", ["experts", "tokens"])
def test_sharded_gradients(split, axis_type, random):
    (x, w), sizes = operands(random), np.int32(SIZES["too few"])
    expected = jax.grad(lambda x, w: ragged_dot(x, w, sizes).sum(), (0, 1))(x, w)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (axis_type,))):
        gradient = jax.jit(jax.grad(lambda x, w: ragged_dot(x, w, sizes).sum(), (0, 1)))
        jax.tree.map(assert_exact, gradient(*jax.device_put((x, w), SPLITS[split])), expected)


def test_experts_of_one_block_split_on_an_auto_mesh(random):
    x, w = small_integers(random, (9, 48)), WEIGHTS["2:4 int4"](random, (4, 48, 8))
    expected = ragged(x, [w], [1, 2, 3, 3])
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Auto,))):
        placed = jax.device_put(w, jax_mma.shardings(w, P("x")))
        assert_exact(ragged_dot(x, placed, [1, 2, 3, 3]), expected)


@pytest.mark.parametrize("kind", ["bf16", "2:4 int4"])
def test_experts_split_by_shard_map(kind, random):
    (x, w), sizes = operands(random, kind), np.int32(SIZES["too few"])

    def shard(x, w, sizes):
        return lax.psum(ragged_dot(x, w, sizes, group_offset=2 * lax.axis_index("x")), "x")

    expected = ragged(x, [w], sizes), ragged(np.ones((TOKENS, N)), [w.mT], sizes)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Auto,))):
        layer = jax.shard_map(
            shard, in_specs=(P(), jax_mma.shardings(w, P("x")), P()), out_specs=P()
        )
        assert_exact(jax.jit(layer)(x, w, sizes), expected[0])
        x = x.astype(jnp.float32)
        assert_exact(jax.jit(jax.grad(lambda x: layer(x, w, sizes).sum()))(x), expected[1])


def test_wrong_arguments_name_their_remedy():
    x, w, sizes = jnp.ones((6, 8)), jnp.ones((2, 8, 4)), np.array([3, 3])
    for error, message, call in [
        (ValueError, r"rhs\.mT", lambda: ragged_dot(x, w.mT, sizes)),
        (ValueError, r"lhs\[tokens, K\]", lambda: ragged_dot(x, w[0], sizes)),
        (ValueError, "group_offset", lambda: ragged_dot(x, w, [1, 2, 3])),
        (ValueError, "List all", lambda: ragged_dot(x, w, [1, 2, 3], group_offset=2)),
        (TypeError, "one integer", lambda: ragged_dot(x, w, sizes, group_offset=0.0)),
        (TypeError, "bincount", lambda: ragged_dot(x, w, sizes / 1)),
        (ValueError, r"\[groups, N\]", lambda: ragged_dot(x, w, sizes, bias=jnp.ones((6, 4)))),
        (ValueError, "axis=-2", lambda: ragged_dot(x, jax_mma.prune(w, -1), sizes)),
    ]:
        with pytest.raises(error, match=message):
            call()
