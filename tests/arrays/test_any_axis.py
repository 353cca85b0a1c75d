"""Weights of any rank, compressed along any axes, and how they are indexed and joined."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

import jax_mma
from jax_mma.arrays.view import NeedsExpanding, View
from tests.support.oracle import assert_exact, f64, normal, pruned, small_integers
from tests.support.weights import formats

# The shape of a weight, and its contracted axes.
WEIGHTS = {
    "query": ((64, 3, 8), 0),
    "out": ((4, 24, 16), (0, 1)),
    "stacked query": ((2, 64, 3, 8), 1),
    "stacked out": ((2, 4, 24, 16), (1, 2)),
    "out first": ((16, 4, 24), (-2, -1)),
    "apart": ((6, 3, 16, 8), (0, 2)),
    "one head": ((64, 1, 8), 0),
    "all": ((8, 12), (0, 1)),
}
FORMATS = formats(int4_group=64)


def axes_of(axis, ndim):
    return [each % ndim for each in np.atleast_1d(axis)]


def as_matrix(array, axis):
    axes = axes_of(axis, array.ndim)
    moved = np.moveaxis(array, axes, range(len(axes)))
    return moved.reshape(np.prod(moved.shape[: len(axes)]), -1)


@pytest.mark.sampled
@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("kind", FORMATS)
def test_any_axes_compress_as_the_matrix_that_they_make(weight, kind, random, tmp_path):
    shape, axis = WEIGHTS[weight]
    dense = normal(random, shape, "float32")
    w = FORMATS[kind](dense, axis)
    assert isinstance(w, jax_mma.SparseMatrix | jax_mma.Quantized)
    assert w.shape == w.todense().shape == shape
    expected = FORMATS[kind](as_matrix(dense, axis), 0).todense()
    assert_exact(as_matrix(np.asarray(w.todense()), axis), expected)
    assert_exact(w.mT.todense(), w.todense().mT)

    jax_mma.save(tmp_path / "w.safetensors", {"w": w, "mT": w.mT})
    loaded = jax_mma.load(tmp_path / "w.safetensors")
    assert jax.tree.structure(loaded["w"]) == jax.tree.structure(w)
    assert_exact(loaded["w"].todense(), w.todense())
    assert_exact(loaded["mT"].todense(), w.todense().mT)


@pytest.mark.sampled
@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_dot_general_takes_them_compressed(weight, kind, side, random):
    shape, axis = WEIGHTS[weight]
    axes = axes_of(axis, len(shape))
    w = FORMATS[kind](normal(random, shape), axis)
    # The tokens have the contracted axes in the opposite order.
    x = normal(random, (5, *(shape[each] for each in reversed(axes))))
    pairs = [(x, list(range(len(axes), 0, -1))), (w, axes)][:: 1 if side == "right" else -1]
    (a, b), numbers = zip(*pairs, strict=True)
    result = jax_mma.dot_general(a, b, (numbers, ((), ())), preferred_element_type=jnp.float32)
    dense = [f64(each.todense() if each is w else each) for each in (a, b)]
    np.testing.assert_allclose(result, np.tensordot(*dense, numbers), atol=1e-4, strict=False)
    explanation = jax_mma.explain(
        a, b, dimension_numbers=(numbers, ((), ())), target="sm_90", backend="mma"
    )
    assert not [each for each in explanation.passes if "expanded" in each or "unpacked" in each]


def test_heads_may_be_a_batch_axis(kernel_backend, random):
    x, dense = small_integers(random, (5, 3, 64)), small_integers(random, (64, 3, 8))
    w = jax_mma.prune(dense, 0)
    result = jax_mma.dot_general(x, w, (((2,), (0,)), ((1,), (1,))))
    assert_exact(result, np.einsum("thm,mhd->htd", f64(x), pruned(dense, 0)))


def test_a_sparse_weight_keeps_its_shape_through_its_methods(random):
    dense, other = small_integers(random, (2, 16, 3, 8))
    w = jax_mma.prune(dense, 0, scores=other)
    assert_exact(w.todense(), pruned(dense, 0, other))
    assert_exact(w.astype(jnp.int8).todense(), w.todense())
    assert_exact(w.with_dense(other).todense(), np.where(w.mask(), f64(other), 0))
    assert_exact(jax_mma.compress(w.todense(), 0).todense(), w.todense())
    assert "axis=-3" in repr(w)


def test_a_stack_of_them_scans_and_exports(random):
    w = FORMATS["2:4 int4"](normal(random, (3, 64, 2, 32)), 1)
    x = normal(random, (4, 64), "float32")

    def layers(x, w):
        def layer(x, w):
            return jax_mma.dot_general(x, w, (((1,), (0,)), ((), ()))).reshape(x.shape), None

        return jax.lax.scan(layer, x, w)[0]

    first, second, third = f64(w.todense()).reshape(3, 64, 64)
    exported = jax.export.export(jax.jit(layers), disabled_checks=jax_mma.export_checks())(x, w)
    result = jax.export.deserialize(exported.serialize()).call(x, w)
    np.testing.assert_allclose(result, f64(x) @ first @ second @ third, atol=0.01)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("weight", ["query", "out"])
def test_heads_shard_and_no_weight_is_gathered(weight, axis_type, random):
    shape, axis, spec, x_shape, x_spec = {
        "query": ((64, 4, 16), (0,), jax.P(None, "heads"), (8, 64), jax.P()),
        "out": ((4, 16, 32), (0, 1), jax.P("heads"), (8, 4, 16), jax.P(None, "heads")),
    }[weight]
    dense, x = small_integers(random, shape), small_integers(random, x_shape)
    numbers = ((tuple(range(1, x.ndim)), axis), ((), ()))
    product = jax.jit(lambda x, w: jax_mma.dot_general(x, w, numbers))
    with jax.set_mesh(jax.make_mesh((4,), ("heads",), (axis_type,))):
        w = jax_mma.prune(dense, axis)
        placed = jax.device_put((x, w), (x_spec, jax_mma.shardings(w, spec)))
        assert "all-gather" not in product.lower(*placed).compile().as_text()
        assert_exact(product(*placed), np.tensordot(f64(x), pruned_as_one(dense, axis), len(axis)))


def pruned_as_one(dense, axis):
    return pruned(as_matrix(dense, axis), 0).reshape(dense.shape)


def test_what_the_stored_form_cannot_do_is_refused():
    dense = jnp.ones((4, 16, 8))
    w = jax_mma.prune(dense, (0, 1))
    with pytest.raises(ValueError, match="dot_general"):
        jnp.ones((4, 2, 16)) @ w
    with pytest.raises(ValueError, match="exactly its contracted axes"):
        jax_mma.dot_general(jnp.ones((2, 16)), w, (((1,), (1,)), ((), ())))
    with pytest.raises(ValueError, match="Shard that one"):
        jax_mma.shardings(w, jax.P(None, "model"))
    with pytest.raises(ValueError, match=r"axis=\(-3, -2\)"):
        jax_mma.quantize(w, jnp.int8, 1)
    for axis in (3, (0, 0), ()):
        with pytest.raises(ValueError, match="each once"):
            jax_mma.prune(dense, axis)
    with pytest.raises(ValueError, match=r"not 2:4 along axis \(0, 1\)"):
        jax_mma.compress(dense, (0, 1))


@pytest.mark.parametrize("fold", [[[-2, 16, None], [-2, 1, 8], [-1, 1, None]], [[-2, 1, None]], 3])
def test_a_damaged_fold_is_refused(fold, tmp_path):
    path = tmp_path / "w.safetensors"
    jax_mma.save(path, {"w": jax_mma.prune(jnp.ones((4, 16, 8)), (0, 1))})
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    manifest = json.loads(header["__metadata__"]["jax_mma"])
    assert manifest["version"] == 2
    manifest["tensors"]["w"]["fold"] = fold
    header["__metadata__"]["jax_mma"] = json.dumps(manifest)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    with pytest.raises(ValueError, match="damaged"):
        jax_mma.load(path)


@settings(max_examples=300)
@given(st.data())
def test_a_view_does_what_numpy_does(data):
    stored = expected = np.arange(144).reshape(
        data.draw(st.sampled_from([(12, 12), (2, 1, 6, 12)]))
    )
    view = View.of(stored.shape)
    for _ in range(2):
        shape = data.draw(st.sampled_from([(144,), (2, 6, 12), (12, 1, 3, 4), (6, 24), (9, 16)]))
        try:
            view = view.reshaped(shape)
        except NeedsExpanding:
            assert shape == (9, 16) or not np.array_equal(expected.ravel(), stored.ravel())
            return
        order = data.draw(st.permutations(range(len(shape))))
        view, expected = view.transposed(order), expected.reshape(shape).transpose(order)
    np.testing.assert_array_equal(view.seen(stored), expected, strict=True)


IDS = np.array([[2, 0], [-1, 1]])
KEYS = {
    "integer": np.s_[1],
    "integers": np.s_[-1, 2],
    "slice": np.s_[:, 1:],
    "array": np.s_[:, IDS],
    "array and integer": np.s_[0, IDS],
    "rows": np.s_[..., IDS, :],
    "rows of a layer": np.s_[1, :, IDS],
    "one row": np.s_[1, 1, 3],
    "every other row": np.s_[..., ::2, :],
}


def table_formats(random):
    dense = normal(random, (2, 3, 12, 96))
    codes = small_integers(random, dense.shape, "float8_e4m3fn")
    blocks = random.uniform(1, 2, (2, 1, 2, 2)).astype(np.float32)
    order = random.permutation(96).reshape(1, 1, 1, 96)
    return {
        **{name: lambda make=make: make(dense, -1) for name, make in FORMATS.items()},
        "fp6": lambda: jax_mma.quantize(dense, "float6_e2m3fn", -1, group_size=32),
        "blocks": lambda: jax_mma.Quantized(
            codes, blocks, block_shape=(1, 3, 8, 64), global_scale=0.5, permutation=order
        ),
    }


@pytest.mark.sampled
@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("kind", [*FORMATS, "fp6", "blocks"])
def test_indexing_agrees_with_the_expanded_matrix(key, kind, random):
    w = table_formats(random)[kind]()
    picked = w[KEYS[key]]
    assert isinstance(picked, jax.Array) == (key in ("rows", "rows of a layer", "one row"))
    picked = picked if isinstance(picked, jax.Array) else picked.todense()
    assert_exact(picked, np.asarray(w.todense())[KEYS[key]])


@pytest.mark.parametrize("key", [np.s_[1], np.s_[:, :, 1:], np.s_[0, :, :, 2:6]], ids=str)
def test_a_folded_weight_is_indexed_too(key, random):
    w = FORMATS["2:4 int4"](normal(random, (2, 64, 3, 8)), 1)
    assert_exact(w[key].todense(), np.asarray(w.todense())[key])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_lookup_reads_only_its_rows(kind):
    table = jax.eval_shape(lambda: FORMATS[kind](jnp.ones((20_000, 256), jnp.bfloat16), -1))
    lookup = jax.jit(lambda w, ids: w[ids]).lower(table, np.zeros((2, 4), np.int32))
    assert lookup.compile().memory_analysis().temp_size_in_bytes < table.nbytes / 20


def test_bad_indices_are_refused():
    w = jax_mma.quantize(jnp.ones((3, 64, 8)), jnp.int8, group_size=16)
    assert len(list(w)) == 3
    for key in (3, (0, 0, 0, 0), None, 0.5, np.s_[2:1], (IDS, IDS), np.ones(3, bool)):
        with pytest.raises(IndexError):
            w[key]
    with pytest.raises(ValueError, match="groups of scales"):
        w[:, :32]
    with pytest.raises(ValueError, match="compressed along that axis"):
        jax_mma.prune(jnp.ones((64, 8)))[IDS]


@pytest.mark.sampled
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("contracted", "axis"), [(1, 0), (1, 2), (1, -1), (2, -1), (3, 2), ((1, 2), 3)], ids=str
)
def test_concatenation_changes_no_number(kind, contracted, axis, random):
    def weight(size):
        shape = [2, 36, 4, 8]
        shape[axis] = size
        return FORMATS[kind](size * normal(random, shape, "float32"), contracted)

    parts = [weight(size) for size in (4, 1, 3)]
    joined = jax_mma.concatenate(parts, axis)
    assert_exact(joined.todense(), np.concatenate([each.todense() for each in parts], axis))
    assert joined.nbytes == sum(each.nbytes for each in parts)


def test_concatenated_matrices_keep_their_own_scales(random):
    codes = small_integers(random, (96, 12), "int8")
    parts = [
        jax_mma.Quantized(codes, 0.5),
        jax_mma.Quantized(codes, np.float32([[1, 2], [3, 4]]), 1, block_shape=(64, 8)),
        jax_mma.Quantized(codes, normal(random, (3, 12)), global_scale=3.0),
    ]
    expected = np.concatenate([each.todense() for each in parts], 1)
    assert_exact(jax.jit(lambda each: jax_mma.concatenate(each, 1))(parts).todense(), expected)


def test_what_cannot_be_joined_is_refused(random):
    dense = jnp.ones((96, 8))
    sparse, quantized = jax_mma.prune(dense), jax_mma.quantize(dense, jnp.int8, group_size=32)
    permuted = jax_mma.Quantized(quantized.values, 1.0, permutation=random.permutation(96)[:, None])
    for parts, axis, message in [
        ([sparse, sparse], 0, "compressed along that axis"),
        ([jax_mma.quantize(dense, jnp.int8)] * 2, 0, "the contracted one"),
        ([sparse, quantized], 1, "one format"),
        ([sparse, sparse.astype(jnp.bfloat16)], 1, "one format"),
        ([sparse, jax_mma.prune(dense[:64])], 1, "same sizes"),
        ([quantized, jax_mma.quantize(dense, jnp.int8, group_size=48)], 1, "one group size"),
        ([quantized, permuted], 1, "different orders"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax_mma.concatenate(parts, axis)
    with pytest.raises(TypeError, match=r"jnp\.concatenate"):
        jax_mma.concatenate([dense, sparse], 1)
