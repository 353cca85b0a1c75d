import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from jax_mma import Quantized, SparseMatrix
from jax_mma.pruning import Statistics, calibrate, gptq, output_error, prune_tree, sparsegpt, wanda
from tests.support.oracle import assert_exact, dtype_named, every_finite_value, f64, normal, pruned

# Three of SparseGPT's blocks. One shape serves most tests, because compiling takes their time.
K, N = 72, 6


@pytest.fixture
def weight(random):
    return normal(random, (K, N), "float32")


@pytest.fixture
def x(random):
    """Channels that are correlated and differ in size, as a model's do."""
    shared = random.standard_normal((256, 8)) @ random.standard_normal((8, K))
    return ((shared + random.standard_normal((256, K))) * random.uniform(0.2, 3, K)).astype("f4")


def optimal_brain_surgeon(weight, x, dtype=None, group_size=None, symmetric=True, sparse=True):
    """SparseGPT by its definition: an inverse for each channel, and no Cholesky or blocks."""
    w, hessian = f64(weight), f64(x).T @ f64(x)
    hessian += 0.01 * np.diag(hessian).mean() * np.eye(len(w))
    first_rows = [np.linalg.inv(hessian[i:, i:])[0] for i in range(len(w))]
    pivots = np.array([row[0] for row in first_rows])[:, None]
    for i in range(len(w)):
        if dtype and i % (group_size or len(w)) == 0:
            grid = grid_of(w[i : i + (group_size or len(w))], dtype, symmetric)
        final = grid[np.abs(w[i] - grid).argmin(0), range(w.shape[1])] if dtype else w[i]
        if sparse and i % 4 == 0:
            kept = pruned(np.ones_like(w[:4]), scores=w[i : i + 4] ** 2 / pivots[i : i + 4])
        final = final * (kept[i % 4] if sparse else 1)
        w[i:] -= np.outer(first_rows[i], (w[i] - final) / pivots[i])
        w[i] = final
    return w


def grid_of(rows, dtype, symmetric):
    """The numbers that each column can hold, as [level, column]."""
    levels = f64(every_finite_value(dtype))[:, None]
    if symmetric:
        return levels[levels[:, 0] >= -levels.max()] * np.abs(rows).max(0) / levels.max()
    lowest, highest = rows.min(0, initial=0), rows.max(0, initial=0)
    scale = (highest - lowest) / np.ptp(levels)
    return (levels - levels.min() + np.round(lowest / scale)) * scale


def relative_error(x, weight, result):
    exact = f64(x) @ f64(weight)
    return np.linalg.norm(exact - f64(x) @ f64(result.todense())) / np.linalg.norm(exact)


def test_statistics_do_not_depend_on_the_batching(random):
    x = random.integers(-300, 300, (10, 3, 8)).astype(np.float16)  # the squares overflow f16
    batches = iter([x[:1], x[1:1], x[1:]])
    totals = calibrate(lambda batch: {"a": batch, "b": Statistics.of(batch)}, batches)
    rows = f64(x).reshape(-1, 8)
    for path in "ab":
        assert totals[path].tokens == 30
        assert_exact(totals[path].gram, rows.T @ rows, "float32")


@pytest.mark.parametrize("axis", [-2, -1])
def test_wanda_ranks_by_magnitude_times_input_norm(weight, x, axis):
    weight = weight.astype(jnp.bfloat16)
    expected = pruned(weight, scores=np.abs(f64(weight)) * np.linalg.norm(f64(x), axis=0)[:, None])
    result = wanda(np.moveaxis(weight, 0, axis), Statistics.of(x), axis)
    assert_exact(result.todense(), np.moveaxis(expected, 0, axis), "bfloat16")


@pytest.mark.parametrize(
    ("dtype", "group_size"),
    [(None, None), ("int8", None), ("float8_e4m3fn", None), ("int4", 16), ("float6_e2m3fn", 36)],
)
def test_sparsegpt_follows_its_definition(weight, x, dtype, group_size):
    options = {"dtype": dtype and dtype_named(dtype), "group_size": group_size}
    result = sparsegpt(weight, Statistics.of(x), **options)
    assert isinstance(result.values if dtype else result, SparseMatrix)
    assert result.dtype == dtype_named(dtype or "float32")
    assert dtype is None or result.scale.shape == (-(-K // (group_size or K)), N)
    # f32 arithmetic on a matrix whose condition number is near 1000.
    expected = optimal_brain_surgeon(weight, x, dtype, group_size)
    np.testing.assert_allclose(result.todense(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("method", "k", "dtype", "group_size", "symmetric"),
    [
        (gptq, 72, "int4", 16, True),
        (gptq, 70, "uint4", 25, False),
        (gptq, 72, "float6_e2m3fn", None, True),
        (sparsegpt, 72, "int4", None, False),
    ],
)
def test_gptq_and_zero_points_follow_their_definition(
    weight, x, method, k, dtype, group_size, symmetric
):
    weight, x, sparse = weight[:k], x[:, :k], method is sparsegpt
    options = {"dtype": dtype_named(dtype), "group_size": group_size, "symmetric": symmetric}
    result = method(weight, Statistics.of(x), **options)
    expected = optimal_brain_surgeon(weight, x, dtype, group_size, symmetric, sparse)
    np.testing.assert_allclose(result.todense(), expected, rtol=0, atol=1e-3)
    rounded = jax_mma.quantize(jax_mma.prune(weight) if sparse else weight, **options)
    assert jax.tree.structure(result) == jax.tree.structure(rounded)
    assert relative_error(x, weight, result) < 0.9 * relative_error(x, weight, rounded)


@pytest.mark.parametrize("method", [wanda, partial(gptq, dtype="int4", group_size=16)])
@pytest.mark.parametrize(
    ("axis", "arranged"),
    [
        (0, lambda w: w.reshape(K, 2, 3)),
        ((0, 2), lambda w: w.reshape(8, 9, N).transpose(0, 2, 1)),
        ((-2, -1), lambda w: w.T.reshape(N, 8, 9)),
    ],
)
def test_any_axes_give_what_the_plain_matrix_gives(weight, x, method, axis, arranged):
    statistics = Statistics.of(x)
    plain, result = method(weight, statistics), method(arranged(weight), statistics, axis)
    np.testing.assert_allclose(result.todense(), arranged(plain.todense()), rtol=1e-5)
    error = output_error(arranged(weight), result, statistics, axis)
    assert error == pytest.approx(relative_error(x, weight, plain), 1e-4)


def test_the_report_estimates_the_error_of_a_wide_weight(random, x):
    weight = (normal(random, (K, 1000), "float32") + 1) * random.uniform(0, 2, 1000).astype("f4")
    [result], report = prune_tree([weight], {"0": Statistics.of(x)}, wanda)
    # With 128 sums, the standard deviation is at most 6% for each of the two norms.
    assert report["0"].error == pytest.approx(relative_error(x, weight, result), 0.1)


def test_each_method_beats_the_simpler_one(weight, x):
    statistics = Statistics.of(x)
    results = [jax_mma.prune(weight), wanda(weight, statistics), sparsegpt(weight, statistics)]
    errors = [float(output_error(weight, each, statistics)) for each in results]
    np.testing.assert_allclose(errors, [relative_error(x, weight, r) for r in results], rtol=1e-4)
    assert all(better < 0.9 * worse for worse, better in itertools.pairwise(errors))


@pytest.mark.parametrize("stacked_statistics", [True, False])
def test_a_stack_of_out_in_weights_is_pruned_matrix_by_matrix(weight, x, stacked_statistics):
    weights = np.stack([weight, weight[::-1]])
    inputs = np.stack([x, x[:, ::-1] if stacked_statistics else x])
    statistics = jax.vmap(Statistics.of)(inputs) if stacked_statistics else Statistics.of(x)
    result = jax.jit(partial(sparsegpt, axis=-1))(weights.mT, statistics)
    expected = [optimal_brain_surgeon(*each) for each in zip(weights, inputs, strict=True)]
    assert result.axis == -1
    np.testing.assert_allclose(result.mT.todense(), expected, rtol=0, atol=1e-3)
    each_alone = [
        wanda(w, Statistics.of(x)).todense() for w, x in zip(weights, inputs, strict=True)
    ]
    assert_exact(wanda(weights.mT, statistics, -1).mT.todense(), each_alone)


def test_sharded_inputs_and_weights_give_the_same_result(weight, x):
    expected = optimal_brain_surgeon(weight, x)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        weight, x = jax.device_put((weight, x), jax.P("x"))
        [result], _ = prune_tree([weight], {"0": Statistics.of(x)})
        np.testing.assert_allclose(result.todense(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", [wanda, sparsegpt])
def test_dead_channels_are_dropped_first(weight, x, method):
    x[:, ::2] = 0
    live_rows = np.where(np.arange(K)[:, None] % 2, weight + np.sign(weight), 0)
    result = method((weight + np.sign(weight)).astype("f4"), Statistics.of(x))
    assert_exact(result.todense(), live_rows)


@pytest.mark.parametrize("method", [wanda, sparsegpt])
def test_without_any_activity_pruning_is_by_magnitude(weight, x, method):
    assert_exact(method(weight, Statistics.of(x[:0])).todense(), pruned(weight))


def test_without_any_activity_gptq_rounds_to_the_nearest(weight, x):
    options = {"dtype": "int4", "group_size": 16}
    result = gptq(weight, Statistics.of(x[:0]), **options)
    np.testing.assert_allclose(
        result.todense(), jax_mma.quantize(weight, **options).todense(), 1e-6
    )


@pytest.mark.parametrize("damping", [0.01, 1e-30])
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_one_token_gives_a_finite_result(weight, x, size, damping):
    token = x[:1] * np.float32(size)
    result = sparsegpt(weight, Statistics.of(token), damping=damping)
    assert np.isfinite(result.todense()).all()
    assert relative_error(token, weight, result) < relative_error(
        token, weight, jax_mma.prune(weight)
    )


def test_a_tree_is_pruned_by_path_and_reported(weight, x, capsys):
    params = {
        "layers": [{"kernel": weight, "bias": weight[0]}, {"kernel": 0 * weight}],
        "head": weight,
    }
    statistics = {f"layers.{i}.kernel": Statistics.of(x) for i in range(2)}
    new, report = prune_tree(params, statistics, partial(sparsegpt, dtype=jnp.int8))
    assert "Pruning" in capsys.readouterr().err
    assert new["head"] is weight and new["layers"][0]["bias"] is params["layers"][0]["bias"]
    assert params["layers"][0]["kernel"] is weight
    kernel = new["layers"][0]["kernel"]
    assert isinstance(kernel, Quantized)
    assert report["layers.0.kernel"].error == pytest.approx(relative_error(x, weight, kernel), 1e-4)
    assert [line.split() for line in str(report).splitlines()[2:]] == [
        ["layers.1.kernel", "256", "0.0%", "1,728", str(kernel.nbytes)],
        ["total", "3,456", str(2 * kernel.nbytes)],
    ]
    prune_tree(params, statistics, wanda, progress=False)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("method", [wanda, sparsegpt])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_layer_that_is_not_finite_is_named(weight, x, method, bad):
    healthy = Statistics.of(x)
    x[0, 0] = bad
    with pytest.raises(ValueError, match=r"(?s)inputs held NaN.*The layer is 'w'"):
        prune_tree({"w": weight}, {"w": Statistics.of(x)}, method)
    weight[0, 0] = bad
    with pytest.raises(ValueError, match="weight holds NaN"):
        prune_tree({"w": weight}, {"w": healthy}, method)


@pytest.mark.parametrize("method", [wanda, sparsegpt, partial(sparsegpt, dtype="int8")])
def test_what_is_not_finite_raises_or_under_jit_gives_nan(weight, x, method):
    @jax.jit
    def outputs(weight, statistics):
        result = method(weight, statistics)
        return jnp.ones(K) @ result, output_error(weight, jax_mma.prune(weight), statistics)

    for bad, spoiled in itertools.product([np.nan, np.inf], [weight, x]):
        spoiled[5, 3] = bad
        statistics = Statistics.of(x)
        with pytest.raises(ValueError, match="NaN"):
            method(weight, statistics)
        with pytest.raises(ValueError, match="NaN"):
            output_error(weight, jax_mma.prune(weight), statistics)
        assert all(np.isnan(each).all() for each in outputs(weight, statistics))
        spoiled[5, 3] = 0


@pytest.mark.parametrize("size", [2.0**-70, 2.0**70])
def test_units_do_not_matter(weight, x, size):
    statistics = Statistics.of(x)
    huge = Statistics(statistics.gram * (1e38 / statistics.gram.max()), statistics.tokens)
    result = sparsegpt(weight * np.float32(size), huge)
    np.testing.assert_allclose(result.todense() / size, optimal_brain_surgeon(weight, x), 0, 1e-3)
    expected = relative_error(x, f64(weight) * size, result)
    assert output_error(weight * np.float32(size), result, huge) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w, s: wanda(w, s, axis=-1), ValueError, "72 channels, which is not axis -1"),
        (lambda w, s: wanda(w, s.gram), TypeError, r"Statistics\.of\(inputs\)"),
        (lambda w, s: wanda(w.astype("i1"), s), TypeError, "int8, but pruning needs floats"),
        (lambda w, s: wanda(jax_mma.prune(w), s), TypeError, "SparseMatrix already"),
        (lambda w, s: wanda(w, jax.tree.map(lambda a: a[None], s)), ValueError, "stacked as"),
        (lambda w, s: sparsegpt(w[:6], Statistics.of(w)), ValueError, "multiple of 4"),
        (lambda w, s: sparsegpt(w, s, group_size=8), ValueError, "needs a type"),
        (lambda w, s: sparsegpt(w, s, dtype="i1", group_size=6), ValueError, "multiple of 4"),
        (lambda w, s: sparsegpt(w, s, dtype="u1"), ValueError, "Cannot quantize"),
        (lambda w, s: sparsegpt(w, s, symmetric=False), ValueError, "needs a type"),
        (lambda w, s: gptq(w, s, dtype=None), ValueError, "needs a type"),
        (lambda w, s: gptq(w, s, (0, 1), dtype="i1"), ValueError, "merge those of the inputs"),
        (lambda w, s: sparsegpt(w, s, damping=0), ValueError, "must be positive"),
        (lambda w, s: sparsegpt(w, s, damping=np.inf), ValueError, "and finite"),
        (lambda w, s: output_error(w, w[:, :1], s), ValueError, "but the pruned one"),
        (lambda w, s: Statistics.of(w * 1j), TypeError, "real numbers"),
        (lambda w, s: s + Statistics.of(w), ValueError, "Cannot add"),
        (lambda w, s: calibrate(dict, []), ValueError, "saw no inputs"),
        (lambda w, s: prune_tree({"a": {"w": w}}, {"a/w": s}), ValueError, r"closest.*'a\.w'"),
    ],
)
def test_misuse_is_explained(weight, x, call, error, message):
    with pytest.raises(error, match=message):
        call(weight, Statistics.of(x))
