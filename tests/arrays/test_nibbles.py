"""4-bit values, whose leaves are bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mma
from jax_mma import Quantized, prune, quantize
from tests.support.oracle import assert_exact, dtype_named, f64, normal, small_integers

TYPES = ["int4", "uint4", "float4_e2m1fn"]


def affine(random, shape, groups):
    """A uint4 matrix in groups along its last axis, and what it stands for."""
    grid = (*shape[:-1], groups)
    codes, zero_point = random.integers(0, 16, shape), random.integers(0, 16, grid)
    scale = random.choice(np.float32([1, 2]), grid)
    dense = (codes.reshape(*grid, -1) - zero_point[..., None]) * scale[..., None]
    return Quantized(codes.astype(jnp.uint4), scale, zero_point), dense.reshape(shape)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("length", [16, 15])
def test_the_first_value_of_a_pair_is_the_low_nibble(dtype, length):
    values = np.arange(length, dtype=np.uint8)[None].view(dtype_named(dtype))
    q = Quantized(values, 1.0)
    last = 0xFE if length == 16 else 0x0E
    assert jax.tree.leaves(q)[0].tolist() == [[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, last]]
    assert jax.tree.leaves(q.T)[0] is jax.tree.leaves(q)[0]
    assert np.asarray(q.values).tobytes() == values.tobytes()
    assert_exact(q.T.values, f64(values).T, dtype)


def test_paths_are_the_same_for_every_type(random):
    def leaves(w):
        described = jax.tree.leaves_with_path(w)
        return {jax.tree_util.keystr(path): (x.dtype.name, x.shape) for path, x in described}

    dense = normal(random, (128, 6))
    sides = {".scale": ("float32", (2, 6)), ".zero_point": ("uint8", (2, 3))}
    options = {"dtype": "uint4", "group_size": 64, "symmetric": False}
    assert leaves(quantize(dense, **options)) == {".values": ("uint8", (128, 3)), **sides}
    assert leaves(quantize(prune(dense), **options)) == {
        ".values.values": ("uint8", (2, 6, 16)),
        ".values.indices": ("uint16", (8, 6)),
        **sides,
    }


def test_parts_are_shown_as_4_bit_arrays_and_packed_when_they_come_back(random):
    q, dense = affine(random, (6, 8), 2)
    assert_exact(Quantized(q.values, q.scale, q.zero_point).todense(), dense)
    replaced = q.T.replace(values=q.values.T, zero_point=q.zero_point.T)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(replaced)} == {"uint8", "float32"}
    assert_exact(replaced.todense(), dense.T)
    assert jax.eval_shape(lambda: q).values == jax.ShapeDtypeStruct((6, 8), jnp.uint4)
    assert jax_mma.shardings(q, P("x")).values == P("x", None)
    assert repr(q) == "Quantized(values=uint4[6, 8], scale=float32[6, 2], zero_point=uint4[6, 2])"

    w = prune(small_integers(random, (64, 2), "float32")).astype("int4")
    assert (w.values.dtype, w.values.shape) == (jnp.int4, (1, 2, 32))
    negated = w.with_values((-w.values.astype("int8")).astype("int4"))
    assert jax.tree.leaves(negated)[0].dtype == jnp.uint8
    assert_exact(negated.todense(), -f64(w.todense()))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_cast_of_every_leaf_raises(random, sparse):
    dense = normal(random, (64, 4))
    q = quantize(prune(dense) if sparse else dense, "float4_e2m1fn")
    with pytest.raises(ValueError, match="packed values are bfloat16"):
        jax.tree.map(jnp.bfloat16, q)


@pytest.mark.parametrize(("n", "groups"), [(32, 2), (5, 3)])
def test_a_transposed_weight_is_multiplied_as_it_lies(backend, random, n, groups):
    q, dense = affine(random, (n, 32 * groups), groups)
    x = small_integers(random, (3, 32 * groups), "bfloat16")

    def product(x, w):
        return backend.matmul(x, w, preferred_element_type=jnp.float32)

    assert_exact(product(x, q.T), f64(x) @ dense.T)
    assert_exact(jax.jit(lambda x, q: product(x, q.T))(x, q), f64(x) @ dense.T)


def test_indexing_and_mapping_follow_the_flag(random):
    q, dense = affine(random, (2, 5, 6), 3)
    for w, expected in ((q, dense), (q.mT, dense.mT)):
        assert_exact(w[1].todense(), expected[1])
        assert_exact(w[:, np.array([3, 0])], expected[:, [3, 0]])
        assert_exact(w[..., 3], expected[..., 3])
        assert_exact(jax.vmap(Quantized.todense)(w), expected)
    with pytest.raises(ValueError, match="packed in pairs"):
        jax.vmap(Quantized.todense, 1)(
            Quantized(q.values[0], 1.0).T.replace(scale=jnp.ones((1, 3)))
        )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("groups", [4, 6])
def test_a_program_compiled_ahead_of_time_takes_sharded_weights(random, axis_type, groups):
    """Half of six zero points end within a byte."""
    q, dense = affine(random, (8, 32 * groups), groups)
    x = small_integers(random, (3, 32 * groups), "float32")
    mesh = jax.make_mesh((2, 2), ("n", "k"), (axis_type,) * 2)
    with jax.set_mesh(mesh):
        placed = jax.device_put(q, jax_mma.shardings(q, NamedSharding(mesh, P("n", "k"))))
        assert jax.tree.leaves(placed)[-1].sharding.spec == P("n", "k" if groups == 4 else None)
        compiled = jax.jit(lambda w: x @ w.T).lower(placed).compile()
        assert_exact(compiled(placed), f64(x) @ dense.T)
        sharded = jax.device_put(np.float32(dense), P("n", "k"))
        again = quantize(sharded, "uint4", -1, group_size=32, symmetric=False)
        expected = quantize(np.float32(dense), "uint4", -1, group_size=32, symmetric=False)
        assert_exact(again.todense(), f64(expected.todense()))
