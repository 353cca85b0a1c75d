"""Each matrix is compressed along the axes, and for the inputs, that the model gives it."""

import weakref
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jax_mma
from jax_mma import pruning, rewrite
from jax_mma.pruning import Statistics
from tests.support.oracle import assert_exact, f64
from tests.support.trees import expanded, is_matrix

K, TOKENS = 16, 8
compress_model = partial(pruning.compress_model, progress=False)


def integers(random, *shape):
    """Sums of these are exact, so that every Gram matrix is."""
    return random.integers(-1, 2, shape).astype(np.float32)


def in_share(*cases):
    return [pytest.param(case, marks=pytest.mark.share) for case in cases]


def by_magnitude(weight, statistics, axis):
    return jax_mma.prune(weight, axis)


class Spy(list):
    """A method that notes its arguments."""

    def __call__(self, weight, statistics, axis):
        self.append((np.array(weight), statistics, axis))
        return jax_mma.prune(weight, axis)

    def assert_saw(self, weight, inputs):
        [statistics] = [s for w, s, _ in self if np.array_equal(w.ravel(), weight.ravel())]
        rows = f64(np.concatenate(inputs)).reshape(-1, len(statistics.gram))
        assert_exact(statistics.gram, rows.T @ rows)
        assert statistics.tokens == len(rows)


def layer(x, w):
    return jnp.clip(x @ w, -2, 2)


def scanned(w, x):
    return lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]


def in_branches(w, x):
    def step(i, x):
        return lax.cond(i < 3, lambda: layer(x, w[i]), lambda: layer(-x, w[0]))

    return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, step(*s)), (0, x))[1]


def with_custom_derivative(w, x):
    function = jax.custom_vjp(scanned)
    function.defvjp(lambda w, x: (scanned(w, x), None), lambda _, g: (None, g))
    return function(w, x)


# How three [K, K] layers are stored, and how they are run.
STACKS = {
    "scan": (lambda w: w, scanned),
    "layers second": (lambda w: w.swapaxes(0, 1), lambda w, x: scanned(w.swapaxes(0, 1), x)),
    "unrolled": (lambda w: w, lambda w, x: layer(layer(layer(x, w[0]), w[1]), w[2])),
    "while and cond": (lambda w: w, in_branches),
    "remat": (lambda w: w, jax.checkpoint(jax.jit(scanned))),
    "custom_vjp": (lambda w: w, with_custom_derivative),
    "heads": (lambda w: w.reshape(3, 2, 8, K), lambda w, x: scanned(w.reshape(3, K, K), x)),
}


@pytest.mark.parametrize("name", ["scan", "layers second", *in_share(*list(STACKS)[2:])])
def test_each_layer_of_a_stack_gets_its_own_inputs(random, name):
    stored, f = STACKS[name]
    w, batches, spy = integers(random, 3, K, K), integers(random, 2, TOKENS, K), Spy()
    result, report = compress_model(f, jnp.asarray(stored(w)), iter(batches), spy)
    x = batches
    for each in w:
        spy.assert_saw(each, x)
        x = layer(x, each)
    assert len(spy) == 3 and report[""].tokens == 2 * TOKENS
    pruned = jax_mma.prune(w).todense()
    assert_exact(result.todense(), stored(pruned))
    assert_exact(jax.jit(rewrite(f))(result, batches[0]), scanned(pruned, batches[0]))


def test_experts_get_their_own_tokens(random):
    def f(w, batch):
        x, choice = batch
        dispatched = jnp.einsum("etk,ekn->etn", jnp.stack([x, -x[::-1] * x, x * x]), w["batched"])
        return dispatched, jnp.einsum("tk,tkn->tn", x, w["picked"][choice])

    w, spy = {name: integers(random, 3, K, 4) for name in ("batched", "picked")}, Spy()
    x, choice = integers(random, TOKENS, K), np.array([0, 2, 2, 0, 0, 0, 2, 0])
    _, report = compress_model(f, w, [(x, choice)], spy)
    for expert, inputs in enumerate([x, -x[::-1] * x, x * x]):
        spy.assert_saw(w["batched"][expert], [inputs])
        spy.assert_saw(w["picked"][expert], [x[choice == expert]])
    assert report["picked"].tokens == 0


def test_ragged_experts_get_their_own_tokens(random):
    def f(w, batch):
        x, sizes = batch
        return lax.scan(lambda x, w: (jnp.sign(lax.ragged_dot(x, w, sizes)), None), x, w)[0]

    w, x, spy = integers(random, 2, 3, K, K), integers(random, TOKENS, K), Spy()
    batch = x, np.array([2, 0, 5])  # The last token is in no group.
    result, report = compress_model(f, w, [batch], spy)
    for experts in w:
        runs = np.split(x, [2, 2, 7])[:3]
        for expert, tokens in zip(experts, runs, strict=True):
            spy.assert_saw(expert, [tokens])
        x = np.sign(np.concatenate(list(map(np.matmul, runs, experts))))
    assert report[""].tokens == 0
    assert_exact(jax.jit(rewrite(f))(result, batch), f(result.todense(), batch))


def test_a_model_may_call_our_own_products(random):
    def f(w, x):
        hidden = jax_mma.matmul(x, (w["gate"], w["up"]), activation=jnp.multiply)
        return jax_mma.matmul(hidden, w["down"], transpose_b=True, c=x)

    w, spy = {name: integers(random, K, K) for name in ("gate", "up", "down")}, Spy()
    x = integers(random, TOKENS, K)
    result, _ = compress_model(f, w, [x], spy)
    spy.assert_saw(w["up"], [x])
    spy.assert_saw(w["down"], [(x @ w["gate"]) * (x @ w["up"])])
    assert_exact(jax.jit(f)(result, x), f(expanded(result), x))


def test_weights_with_one_input_share_their_statistics(random):
    def f(w, x):
        return x @ w["q"], w["k"] @ x.T, x @ w["v"][:, :4], x @ w["v"][:, 4:], (x * x) @ w["other"]

    w, spy = {name: integers(random, K, K) for name in ("q", "k", "v", "other")}, Spy()
    batches = [integers(random, TOKENS, K), integers(random, 3, K)]
    compress_model(f, w, batches, spy)
    assert [axis for _, _, axis in spy] == [-2, -1, -2, -2]
    assert [statistics is spy[0][1] for _, statistics, _ in spy] == [True, True, True, False]
    spy.assert_saw(w["v"], batches)


@pytest.mark.parametrize("matrices", [0.5, 2])
def test_statistics_stay_within_the_budget(random, matrices):
    w, spy, most = integers(random, 5, K, K), Spy(), []
    # In the first batch all layers have the same inputs, which no later pass may count on.
    batches = [np.zeros((TOKENS, K), np.float32), integers(random, TOKENS, K)]
    before = [weakref.ref(each) for each in jax.live_arrays()]

    def counting(weight, statistics, axis):
        known = {id(each()) for each in before}
        grams = [a for a in jax.live_arrays() if a.shape == (K, K) and id(a) not in known]
        most.append(len({each.unsafe_buffer_pointer() for each in grams}))
        return spy(weight, Statistics(np.array(statistics.gram), statistics.tokens), axis)

    compress_model(scanned, w, batches, counting, memory_budget=matrices * 4 * K * K)
    assert max(most) == max(matrices, 1)
    x = np.stack(batches)
    for each in w:
        spy.assert_saw(each, x)
        x = np.clip(x @ each, -2, 2)


def test_the_report_says_why_a_weight_stays_dense(random):
    def f(w, ids):
        x = w["table"][ids] + w["tied"][ids] + w["added"]
        x = x @ w["done"] @ w["left out"] @ w["both ways"] @ w["both ways"].T @ (w["a"] @ w["b"])
        x = x[:, :6] @ w["odd"] @ w["decayed"] + jnp.sum(w["decayed"] ** 2)
        return x @ w["tied"].T, x[:, :8] @ w["cut"][2:10], x @ w["vector"], x + w["bias"]

    square = ["table", "tied", "done", "left out", "both ways", "a", "b", "decayed", "cut", "idle"]
    w = {name: integers(random, K, K) for name in square}
    w |= {"added": integers(random, 1, K), "odd": integers(random, 6, K), "bias": np.ones(K, "f4")}
    w |= {"done": jax_mma.prune(w["done"]), "vector": integers(random, K, 1)}
    ids = np.arange(TOKENS)
    result, report = compress_model(f, w, [ids], by_magnitude, select=lambda p: p != "left out")
    reasons = {
        "table": "only looked up",
        "added": "`add` at",
        "left out": "`select`",
        "both ways": "different axes",
        "a": "another parameter",
        "b": "another parameter",
        "odd": "multiple of 4",
        "decayed": "`integer_pow` at",
        "cut": "would have to expand it",
        "vector": "as a vector",
        "idle": "No product",
    }
    assert list(report) == ["tied"] and report.dense.keys() == reasons.keys()
    for name, reason in reasons.items():
        assert reason in report.dense[name] and result[name] is w[name]
        assert f"{name} stays dense. {report.dense[name]}" in str(report)
    assert result["done"] is w["done"] and result["tied"].sparse_axes == -1
    got, expected = jax.jit(rewrite(f))(result, ids), jax.jit(f)(expanded(result), ids)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5), got, expected)


def tensor_parallel(w, x):
    return lax.psum(layer(x, w["up"]) @ w["down"], "model")


@pytest.mark.parametrize("kind", ["shard_map", *in_share("auto", "explicit")])
def test_results_keep_their_sharding(random, kind):
    types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu")[:4])
    specs = {"up": P(None, "model"), "down": P("model")}
    w, x = (
        {"up": integers(random, K, 256), "down": integers(random, 256, K)},
        integers(random, 8, K),
    )

    def f(w, x):
        if kind == "shard_map":
            return jax.shard_map(tensor_parallel, in_specs=(specs, P("data")), out_specs=P("data"))(
                w, x
            )
        out_sharding = P("data") if kind == "explicit" else None
        return jnp.dot(layer(x, w["up"]), w["down"], out_sharding=out_sharding)

    with jax.set_mesh(mesh):
        spy, placed, batch = Spy(), jax.device_put(w, specs), jax.device_put(x, P("data"))
        result, _ = compress_model(f, placed, [batch], spy)
        assert_exact(jax.jit(rewrite(f))(result, batch), f(expanded(result), batch))
    for name, matrix in result.items():
        wanted = jax_mma.shardings(matrix, NamedSharding(mesh, specs[name]))
        assert matrix.values.sharding.is_equivalent_to(wanted.values, matrix.values.ndim)
    spy.assert_saw(w["up"], [x])
    hidden = f64(layer(x, w["up"]))
    assert_exact(spy[1][1].gram, hidden.T @ hidden)
    assert spy[1][1].tokens == len(x)


def linen_with_boxes():
    model = nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.normal(1), (None, "x")))
    return model.apply, model.init(jax.random.key(0), np.ones(K))


def nnx_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    graph, state = nnx.split(nnx.Linear(K, 8, rngs=nnx.Rngs(0)))
    return lambda state, x: nnx.merge(graph, state)(x), state


def nnx_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
    return lambda model, x: model(x), nnx.Sequential(nnx.Linear(K, 8, rngs=rngs), dropout)


def equinox_module():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.Sequential([eqx.nn.Linear(K, 8, key=jax.random.key(0)), eqx.nn.Lambda(jnp.sin)])
    return lambda model, x: jax.vmap(model)(x), model


@pytest.mark.parametrize("make", [linen_with_boxes, nnx_state, nnx_module, equinox_module])
def test_each_framework_gets_its_own_kind_of_tree_back(random, make):
    (f, params), x = make(), integers(random, TOKENS, K)
    result, report = compress_model(f, params, [x], pruning.wanda)
    assert len(report) == 1 and not report.dense
    assert jax.tree.structure(result, is_leaf=is_matrix) == jax.tree.structure(params)
    assert not any(map(is_matrix, jax.tree.leaves(params, is_leaf=is_matrix)))
    np.testing.assert_allclose(rewrite(f)(result, x), f(expanded(result), x), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"f": {}}, TypeError, "f must be a function"),
        ({"method": "gptq"}, TypeError, "method must be a function"),
        ({"select": ["w"]}, TypeError, "select must be a function"),
        ({"select": lambda path: False}, ValueError, r"none of the 1 paths.*'w'"),
        ({"params": {"w": np.ones(K)}}, ValueError, "no dense float array"),
        ({"batches": iter([])}, ValueError, "empty or used up"),
        ({"batches": {"ids": np.ones(K)}}, TypeError, r"pass `\[batch\]`"),
        ({"batches": [np.full((1, K), np.nan)]}, ValueError, r"(?s)inputs held NaN.*layer is 'w'"),
        ({"memory_budget": 0}, ValueError, "number of bytes"),
        ({"method": lambda w, s, axis: w}, TypeError, "must return a sparse or a quantized"),
        ({"method": partial(pruning.gptq, dtype="uint4")}, ValueError, "symmetric=False"),
    ],
)
def test_misuse_is_explained(changes, error, message):
    arguments = {
        "f": lambda w, x: x @ w["w"],
        "params": {"w": np.ones((K, K), np.float32)},
        "batches": [np.ones((1, K))],
        "method": by_magnitude,
    }
    with pytest.raises(error, match=message):
        compress_model(**arguments | changes)
