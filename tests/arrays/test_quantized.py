"""Zero points, short blocks, global scales and permutations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mma
from jax_mma import Quantized, prune, quantize
from jax_mma.testing import assert_matmul_close
from tests.support.oracle import assert_exact, f64, masked, normal


def with_every_part(random, k=192, n=6, block=(128, 4), *, sparse=False, permuted=True):
    """A uint4 matrix, and the small whole numbers that it stands for."""
    grid = (-(-k // block[0]), -(-n // block[1]))
    codes, zero_point = random.integers(0, 16, (k, n)), random.integers(0, 16, grid)
    scale = random.choice([1.0, 2.0, 4.0], grid)
    order = random.permutation(k) if permuted else np.arange(k)
    kept = masked(random, np.ones((k, n))) if sparse else 1
    values = codes.astype(jnp.uint4)
    q = Quantized(
        prune(values, scores=kept) if sparse else values,
        scale.astype(jnp.float8_e4m3fn),
        zero_point,
        block_shape=block,
        global_scale=3.0,
        permutation=order[:, None] if permuted else None,
    )
    rows, columns = np.ogrid[:k, :n]
    owner = rows // block[0], columns // block[1]
    dense = np.empty((k, n))
    dense[order] = kept * (codes - zero_point[owner]) * scale[owner] * 3
    return q, dense


@pytest.mark.parametrize("sparse", [False, True])
def test_every_part_has_its_meaning(random, sparse):
    q, dense = with_every_part(random, sparse=sparse)
    assert (q.block_shape, q.T.block_shape, q.zero_point.dtype) == ((128, 4), (4, 128), jnp.uint4)
    assert_exact(q.todense(), dense, "float32")
    assert_exact(q.T.todense(), dense.T)
    x = np.float32(random.integers(-2, 3, (3, 192)))
    assert_exact(jax_mma.matmul(x, q), x @ dense)
    assert_exact(jax.grad(lambda x: (x @ q).sum())(x), np.tile(dense.sum(1), (3, 1)))
    assert_matmul_close(np.float32(x @ dense), x, q)


def test_every_part_stacks_and_scans(random):
    layers, dense = zip(*(with_every_part(random) for _ in range(3)), strict=True)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    assert stacked.block_shape == (1, 128, 4)
    assert_exact(stacked.mT.todense(), np.stack(dense).mT)
    assert_exact(jax.vmap(Quantized.todense)(stacked), np.stack(dense))
    assert_exact(jax.lax.scan(lambda _, q: (None, q.todense()), None, stacked)[1], np.stack(dense))


def test_a_stack_of_vectors_with_scalar_scales_transposes():
    stacked = jax.vmap(Quantized)(jnp.ones((2, 2), "int8"), jnp.array([2.0, 3.0]))
    assert_exact(stacked.T.todense(), [[2, 3], [2, 3]])


def test_only_what_is_there_is_stored(random):
    values, scale = np.ones((8, 4), np.int8), np.ones((2, 1), np.float16)
    plain, spelled_out = Quantized(values, scale), Quantized(values, scale, block_shape=(4, 128))
    assert jax.tree.structure(plain) == jax.tree.structure(spelled_out)
    assert spelled_out.is_plain
    assert spelled_out.block_shape == (4, 4)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(plain)]
    assert paths == [".values", ".scale"]
    q, _ = with_every_part(random)
    assert q.nbytes == 192 * 6 // 2 + 4 + 4 // 2 + 4 + 192 * 4
    assert "zero_point=uint4[2, 2]" in repr(q)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"zero_point": 16}, "uint4 holds 0 to 15"),
        ({"zero_point": -1}, "uint4 holds 0 to 15"),
        ({"zero_point": 1.0}, "are integers"),
        ({"zero_point": 1, "values": np.ones((6, 2), np.float32)}, "are integers"),
        ({"zero_point": np.ones(2, int)}, "one for each scale"),
        ({"scale": np.ones((4, 2))}, "pass a block_shape"),
        ({"block_shape": (2, 1)}, "in blocks of"),
        ({"block_shape": (6, 1)}, "in blocks of"),
        ({"block_shape": (3,)}, "in blocks of"),
        ({"global_scale": np.ones((6, 2))}, "size 1 along the contracted"),
        ({"permutation": np.arange(6)}, r"\[K, 1\]"),
        ({"permutation": np.arange(6), "values": np.ones(6), "scale": 1.0}, r"\[K, 1\]"),
        ({"permutation": np.zeros((6, 1), int)}, "each of 0 to 5 once"),
    ],
)
def test_parts_that_do_not_fit_are_refused(arguments, message):
    fitting = {"values": np.ones((6, 2), jnp.uint4), "scale": np.ones((2, 2))}
    with pytest.raises((TypeError, ValueError), match=message):
        jax.jit(lambda: Quantized(**fitting | arguments))()


def test_traced_parts_that_do_not_fit_give_nan():
    values = np.ones((2, 2), jnp.uint4)
    shifted = jax.jit(lambda zero_point: Quantized(values, 1.0, zero_point).todense())
    assert_exact(shifted(np.int32([[3, 16]])), [[-2, np.nan]] * 2)
    permuted = jax.jit(lambda order: Quantized(values, 1.0, permutation=order).todense())
    assert np.isnan(permuted(np.int32([[1], [1]]))).all()


@pytest.mark.parametrize(
    ("dtype", "axis", "group", "sparse"),
    [
        ("uint4", -2, 32, False),
        ("uint4", -1, 32, True),
        ("int4", -1, 24, False),
        ("uint8", -2, None, True),
        ("int8", -2, 100, False),
    ],
)
def test_zero_points_use_the_whole_range(random, dtype, axis, group, sparse):
    dense = normal(random, (2, 72, 8), "float32") + np.float32([0, 1, 9, -9, 0, 0, 0, 0])
    dense[..., 4] = dense[:, ::5] = 0
    dense = masked(random, dense) if sparse else dense
    x = np.moveaxis(dense, -2, axis)
    x = jax_mma.compress(x, axis) if sparse else x
    q = quantize(x, dtype, axis, group_size=group, symmetric=False)
    restored = np.moveaxis(f64(q.todense()), axis, -2)
    assert not restored[dense == 0].any()
    for start in range(0, 72, group or 72):
        rows = slice(start, start + (group or 72))
        width = dense[:, rows].max(1, initial=0) - dense[:, rows].min(1, initial=0)
        step = width / (2 ** jnp.iinfo(dtype).bits - 1)
        assert np.all(np.abs(restored - dense)[:, rows] <= step[:, None] * 0.5001)


@pytest.mark.parametrize("sparse", [False, True])
def test_nvfp4_scales_are_the_least_that_fit(random, sparse):
    dense = normal(random, (2, 40, 8), "float32") * np.float32(10.0 ** np.arange(-4, 4))
    dense = masked(random, dense * np.float32([1e-12, 1e12])[:, None, None])
    x = jax_mma.compress(dense) if sparse else dense
    q = quantize(x, "float4_e2m1fn", group_size=16, scale_dtype=jnp.float8_e4m3fn)
    assert (q.scale.dtype, q.block_shape) == (jnp.float8_e4m3fn, (1, 16, 1))
    largest = np.maximum.reduceat(np.abs(f64(dense)), [0, 16, 32], axis=1)
    np.testing.assert_allclose(q.global_scale, largest.max((1, 2), keepdims=True) / 2688, 1e-6)
    e4m3 = f64(np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn))
    assert_exact(q.scale, e4m3[np.searchsorted(e4m3, largest / 6 / f64(q.global_scale) * 0.999999)])
    step = np.repeat(f64(q.scale) * f64(q.global_scale), 16, axis=1)[:, :40]
    assert np.all(np.abs(f64(q.todense()) - dense) <= step * 1.0001)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("block", "sparse", "permuted"), [((128, 1), True, False), ((96, 3), False, True)]
)
def test_a_split_that_cuts_groups_replicates_their_scales(
    random, axis_type, block, sparse, permuted
):
    q, dense = with_every_part(random, 256, 8, block, sparse=sparse, permuted=permuted)
    mesh = jax.make_mesh((4, 2), ("k", "n"), (axis_type,) * 2)
    placed = jax.device_put(q, jax_mma.shardings(q, NamedSharding(mesh, P("k", "n"))))
    assert placed.scale.sharding.spec == placed.zero_point.sharding.spec
    assert placed.scale.sharding.spec == P(None, "n" if block[1] == 1 else None)
    assert_exact(placed.todense(), dense)
    with jax.set_mesh(mesh):
        placed = jax.device_put(q, jax_mma.shardings(q, P("k", "n")))
        assert_exact(jnp.ones(256) @ placed, dense.sum(0))


@pytest.mark.parametrize("group_size", [128, 96])
def test_quantize_takes_shards_that_cut_its_groups(random, group_size):
    dense = normal(random, (256, 8), "float32")
    expected = quantize(prune(dense), "int8", group_size=group_size).todense()
    with jax.set_mesh(jax.make_mesh((4, 2), ("k", "n"))):
        q = quantize(prune(jax.device_put(dense, P("k", "n"))), "int8", group_size=group_size)
        assert q.values.values.sharding.spec == P("k", "n", None)
        assert_exact(q.todense(), expected)


def test_quantize_takes_symbolic_sizes(random):
    def restored(x):
        return quantize(x, "uint8", -1, group_size=4, symmetric=False).todense()

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, m, 4 * groups"), "float32")
    x = normal(random, (2, 3, 8), "float32")
    assert_exact(jax.export.export(jax.jit(restored))(shape).call(x), restored(x))


def test_shard_map_takes_whole_groups_alone(random):
    q, dense = with_every_part(random, 256, 8, (96, 1))
    plain = Quantized(np.ones((256, 8), np.int8), np.float32([[1], [2]]))

    def local_todense(q, spec):
        specs = (jax_mma.shardings(q, spec),)
        return jax.shard_map(Quantized.todense, in_specs=specs, out_specs=spec)(q)

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Auto,))):
        assert_exact(local_todense(q, P(None, "x")), dense)
        for each in (q, plain):
            with pytest.raises(TypeError, match="PartitionSpec"):
                local_todense(each, P("x"))
