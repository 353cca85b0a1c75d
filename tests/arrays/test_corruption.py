"""A bad value, or a careless function of every leaf, never becomes a plausible matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jax_mma
from jax_mma import Quantized, compress, prune, quantize
from tests.support.oracle import INDEX_PAIRS, assert_exact, f64, normal

WRAPS = np.int64([[2**32 + 5], [0], [0], [0]])
ONES = np.ones((4, 1), np.int8)


@pytest.mark.parametrize(
    "call",
    [
        lambda: compress(WRAPS),
        lambda: compress(WRAPS.astype(np.uint64)),
        lambda: prune(WRAPS),
        lambda: prune(list(WRAPS)),
        lambda: prune(WRAPS * 1e200),
        lambda: prune(ONES, scores=WRAPS),
        lambda: prune(ONES).with_dense(WRAPS),
        lambda: prune(ONES).with_values(np.full((1, 1, 16), 2**32)),
        lambda: quantize(WRAPS, "int8"),
        lambda: Quantized(WRAPS, 1.0),
        lambda: Quantized(ONES, WRAPS),
        lambda: Quantized(ONES, 1.0, WRAPS),
        lambda: Quantized(ONES, 1.0, permutation=np.int64([[0], [1], [2], [2**32 + 3]])),
        lambda: jax_mma.pruning.Statistics.of(WRAPS),
    ],
)
def test_64_bit_numbers_are_not_changed_silently(call):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        call()


def test_64_bit_numbers_that_fit_are_taken():
    assert_exact(compress(WRAPS - WRAPS // 6 * 6).todense(), WRAPS % 6)
    assert_exact(
        compress(np.float64([[np.nan], [0], [0.5], [0]])).T.todense(), [[np.nan, 0, 0.5, 0]]
    )
    with jax.enable_x64():
        assert_exact(compress(WRAPS).todense(), WRAPS, "int64")


@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "symmetric"),
    [
        ("int8", "float32", True),
        ("int4", "bfloat16", True),
        ("float8_e5m2", "float32", True),
        ("float6_e2m3fn", "float8_e8m0fnu", True),
        ("float4_e2m1fn", "float8_e4m3fn", True),
        ("uint4", "float32", False),
        ("int8", "float8_e4m3fn", False),
    ],
)
def test_quantize_confines_what_is_not_finite_to_its_group(dtype, scale_dtype, symmetric):
    rows = np.float32([[bad, 3, 0, 0, 6, 0, 3, 0] for bad in (np.inf, -np.inf, np.nan)])
    for x in (rows, compress(rows, -1)):
        q = quantize(x, dtype, -1, group_size=4, scale_dtype=scale_dtype, symmetric=symmetric)
        assert np.isnan(q.todense()[:, :4]).all()
        np.testing.assert_allclose(q.todense()[:, 4:], rows[:, 4:], rtol=0.15)
        assert np.isnan(q @ jnp.ones(8)).all()


def test_tiny_values_keep_their_size():
    x = np.float32([[1e-35, -3e-35]])
    np.testing.assert_allclose(quantize(x, "float8_e5m2", -1).todense(), x, rtol=0.13)


def test_a_scale_too_large_to_divide_by_gives_nan_and_not_zeros():
    assert np.isnan(quantize(np.float32([[2e38, 1e38]]), "int2", -1).todense()).all()


def test_nan_does_not_reach_its_6_bit_neighbours():
    w = compress(np.float32([[np.nan, 1, 0, 0, 2, 3, 0, 0]]), -1).astype("float6_e2m3fn")
    assert_exact(w.todense()[0, 1:], [1, 0, 0, 2, 3, 0, 0])


MATRICES_WITH_CODES = {
    "indices": prune,
    "packed values": lambda w: quantize(w, "float6_e2m3fn"),
    "zero points": lambda w: quantize(w, "uint8", symmetric=False),
    "permuted positions": lambda w: Quantized(w, 1.0, permutation=np.arange(32)[:, None]),
}


@pytest.mark.parametrize("codes", MATRICES_WITH_CODES)
def test_an_optimizer_or_a_cast_of_every_leaf_raises(random, codes):
    w = MATRICES_WITH_CODES[codes](normal(random, (32, 8), "float32"))
    optimizer = optax.adamw(1e-3)

    def step(w):
        updates, _ = optimizer.update(jax.tree.map(jnp.zeros_like, w), optimizer.init(w), w)
        return optax.apply_updates(w, updates)

    for change in (step, jax.jit(step), lambda w: jax.tree.map(jnp.bfloat16, w)):
        with pytest.raises(ValueError, match=f"{codes} are .*float"):
            change(w)
    sizes = jax.tree.map(lambda leaf: jnp.float32(leaf.size), w)
    assert jax.tree.leaves(sizes) == [leaf.size for leaf in jax.tree.leaves(w)]


def test_integer_arithmetic_on_the_indices_raises(random):
    w = prune(normal(random, (32, 8)))
    doubled, x = jax.tree.map(jnp.add, w, w), jnp.ones(32)
    for use in (doubled.todense, lambda: x @ doubled, jax.jit(lambda: x @ Quantized(doubled, 2.0))):
        with pytest.raises(ValueError, match="no 2:4 pattern"):
            use()


@pytest.mark.parametrize("shift", [0, 4, 8, 12])
def test_only_the_six_pairs_are_legal(shift):
    w = prune(np.ones((16, 1), np.float32))
    for first, second in np.ndindex(4, 4):
        indices = np.uint16([[((first + 4 * second) ^ 4) << shift]])
        changed = jax.tree.unflatten(jax.tree.structure(w), [w.values, indices])
        assert changed.has_legal_indices() == ((first, second) in INDEX_PAIRS)


@pytest.mark.parametrize(
    ("stored", "dtype", "filler"),
    [
        ("float32", "float32", np.inf),
        ("float8_e4m3fn", "float8_e4m3fn", np.nan),
        ("int4", "bfloat16", np.nan),
        ("int4", "int4", 7),
    ],
)
def test_padding_does_not_matter(backend, stored, dtype, filler):
    clean = prune(jnp.ones((20, 2))).astype(stored)
    w = clean.with_values(jnp.where(f64(clean.values) == 0, filler, 1.0).astype(dtype))
    x = jnp.ones((1, 20), "bfloat16")
    assert_exact(backend.matmul(x, w), [[10, 10]])
    assert_exact(w.with_zero_padding().values, f64(clean.values))
    assert_exact(w.astype("float32").todense(), f64(clean.todense()))


def test_padding_does_not_matter_to_derivatives():
    w, x = prune(jnp.ones((20, 1))), jnp.ones(20)

    def product(x, values):
        return (x @ w.with_values(values / jnp.abs(values))).sum()

    assert_exact(jax.grad(product)(x, w.values), w.todense()[:, 0])
    assert jax.jvp(product, (x, w.values), (x, w.values)) == (10, 10)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float4_e2m1fn"])
def test_a_narrow_gradient_raises_and_that_of_the_scales_does_not(random, dtype):
    q, x = quantize(normal(random, (32, 4)), dtype, group_size=16), jnp.ones(32)
    for use in (lambda q: x @ q, Quantized.todense, jax.jit(lambda q: q.T @ x)):
        with pytest.raises(TypeError, match="underflows"):
            jax.grad(lambda values, use=use: use(q.replace(values=values)).sum())(q.values)

    def loss(scale, q):
        return jax.lax.scan(lambda q, _: (q, x @ q), q.replace(scale=scale), length=1)[1].sum()

    assert_exact(jax.jit(jax.grad(loss))(q.scale, q), f64(q.values).reshape(2, 16, 4).sum(1))
    with pytest.raises(TypeError, match="underflows"):
        jax.grad(loss)(q.scale.astype(jnp.float8_e8m0fnu), q)


def test_shard_map_never_spreads_whole_scales_over_a_shard():
    q = Quantized(np.ones((256, 8), np.int8), np.float32([[1] * 8, [2] * 8]))
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        placed = jax.device_put(q, jax_mma.shardings(q, P("x")))
        with pytest.raises(ValueError, match="their group scales do not"):
            jax.shard_map(Quantized.todense, out_specs=P("x"))(placed)
