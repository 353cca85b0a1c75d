"""A rewritten function gives what the function itself gives for the expanded weights."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import jax_mma
from jax_mma import rewrite
from tests.support.jaxprs import primitives, products
from tests.support.oracle import f64, normal
from tests.support.weights import formats

FORMATS = formats(int4_group=16)
IDS = np.array([[2, 0, 1], [1, 1, -1]])


@jax.custom_jvp
def doubled_jvp(x, w):
    return x @ w


@doubled_jvp.defjvp
def _(primals, tangents):
    (x, w), (x_dot, w_dot) = primals, tangents
    return x @ w, 2 * (x_dot @ w) + 3 * (x @ w_dot)


@jax.custom_vjp
def doubled_vjp(x, w):
    return x @ w


doubled_vjp.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda saved, g: (2 * g @ saved[1].T, 3 * saved[0].T @ g)
)


def scanned(x, w):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w.reshape(64, 64) / 8), x[0]), x, w, reverse=True)


def returns_its_weights(x, w):
    x, w = lax.scan(lambda x, w: (x @ w / 8, w.T), x, w)
    return x @ w[0].T


def carries_its_weight(x, w):
    def body(state):
        i, x, w = state
        return i + 1, jnp.tanh(x @ w[i] / 8), lax.stop_gradient(w)

    return lax.while_loop(lambda state: state[0] < 3, body, (0, x, w))[1]


@jax.jit
def deep_layer(x, w):
    for _ in range(8):
        x = jnp.sin(x @ w / 8)
    return x


# The weight's shape, its contracted axes, and a function of [5, 64] tokens and the weight.
FUNCTIONS = {
    "matmul": ((64, 24), 0, lambda x, w: x @ w),
    "transposed": ((24, 64), 1, lambda x, w: x @ w.T),
    "on the left": ((24, 64), 1, lambda x, w: jax.vmap(lambda row: w @ row)(x)),
    "heads out": ((64, 3, 8), 0, lambda x, w: jnp.einsum("tm,mhd->htd", x, w)),
    "heads in": (
        (4, 16, 8),
        (0, 1),
        lambda x, w: jnp.einsum("dth,hdm->tm", x.reshape(16, 5, 4), w),
    ),
    "heads as batch": (
        (16, 4, 8),
        0,
        lambda x, w: jnp.einsum("thm,mhd->thd", x.reshape(5, 4, 16), w),
    ),
    "split": ((64, 24), 0, lambda x, w: jnp.tensordot(x.reshape(5, 2, 32), w.reshape(2, 32, 3, 8))),
    "merged": ((64, 3, 8), 0, lambda x, w: x @ w.transpose(0, 2, 1).reshape(64, 24)),
    "flat": ((64, 24), 0, lambda x, w: x @ w.ravel().reshape(1, 64, 24)[0]),
    "experts": ((5, 64, 8), 1, lambda x, w: jnp.einsum("em,emn->en", x, w)),
    "summed experts": (
        (2, 32, 8),
        1,
        lambda x, w: jnp.einsum("tem,emn->tn", x.reshape(5, 2, 32), w),
    ),
    "ragged": ((3, 64, 8), 1, lambda x, w: lax.ragged_dot(x, w, np.array([2, 0, 2])) + 1),
    "ragged layer": (
        (2, 3, 8, 64),
        3,
        lambda x, w: lax.ragged_dot(x, w[1].mT, np.array([1, 3, 1])),
    ),
    "our matmul": (
        (2, 8, 64),
        2,
        lambda x, w: jax_mma.matmul(x, w.mT, bias=x[0, :8], activation=jax.nn.relu, alpha=2),
    ),
    "our experts": (
        (2, 3, 64, 8),
        2,
        lambda x, w: jax_mma.ragged_dot(
            x, (w[0], w[1]), np.array([1, 2, 0, 1]), group_offset=1, activation=jnp.subtract
        ),
    ),
    "one branch": (
        (2, 64, 64),
        1,
        lambda x, w: lax.cond(x.max() > 0, lambda: jnp.sin(x @ w[1]), lambda: x),
    ),
    "chosen in a branch": (
        (2, 64, 8),
        1,
        lambda x, w: x @ lax.cond(x.max() > 0, lambda: w[1], lambda: w[0]),
    ),
    "broadcast": ((64, 8), 0, lambda x, w: x[:, None] @ jnp.broadcast_to(w, (5, 64, 8))),
    "layer": ((3, 64, 8), 1, lambda x, w: x @ w[1] + x @ w[jnp.argmax(x[0, :3])]),
    "layers": ((3, 64, 8), 1, lambda x, w: sum(x @ each for each in w)),
    "chosen experts": ((3, 64, 8), 1, lambda x, w: jnp.einsum("tm,abmn->tabn", x, w[IDS])),
    "taken experts": ((3, 64, 8), 1, lambda x, w: x @ jnp.take(w, np.array([1, 7]), axis=0)),
    "columns": ((64, 24), 0, lambda x, w: (x @ w[:, ::2]) * (x @ jnp.split(w, 2, axis=1)[1])),
    "one head": ((64, 3, 8), 0, lambda x, w: x @ w[:, 1] + x @ w[:, 2, :]),
    "lookup": ((7, 64), 1, lambda x, w: (w[IDS] + w[3]) @ w.T * x[0, 0]),
    "take": ((7, 64), 1, lambda x, w: jnp.take(w, np.array([1, 7, -2]), axis=0)),
    "mapped lookup": ((7, 64), 1, lambda x, w: jax.vmap(lambda i: w[i])(IDS[0]) * x[0]),
    "marked": ((64, 8), 0, lambda x, w: x @ jnp.array(checkpoint_name(lax.stop_gradient(w), "w"))),
    "scan": ((3, 64, 4, 16), 1, scanned),
    "scan of a later axis": ((64, 3, 64), 0, lambda x, w: scanned(x, w.swapaxes(0, 1))),
    "scan of merged axes": ((2, 2, 64, 64), 2, lambda x, w: scanned(x, w.reshape(4, 64, 64))),
    "scan of one": ((1, 64, 64), 1, scanned),
    "scan's results": ((2, 64, 64), 1, returns_its_weights),
    "while": ((3, 64, 64), 1, carries_its_weight),
    "cond": ((2, 64, 8), 1, lambda x, w: lax.cond(x[0, 0] > 0, lambda: x @ w[0], lambda: x @ w[1])),
    "platform": (
        (64, 8),
        0,
        lambda x, w: lax.platform_dependent(x, cpu=lambda x: x @ w, default=lambda x: -x @ w),
    ),
    "jit": ((64, 64), 0, lambda x, w: deep_layer(deep_layer(x, w), w)),
    "reversed": ((5, 64, 3, 8), 1, lambda x, w: jnp.einsum("tm,lmhd->lthd", x, w[::-2, :, ::-1])),
    "remat": ((64, 8), 0, jax.checkpoint(lambda x, w: jnp.sin(x @ w))),
    "custom_jvp": ((64, 8), 0, doubled_jvp),
    "custom_vjp": ((64, 8), 0, doubled_vjp),
}


def operands(random, name, kind):
    shape, axis, function = FUNCTIONS[name]
    x, dense = (jnp.asarray(normal(random, each, "float32")) for each in ((5, 64), shape))
    return function, x, FORMATS[kind](dense, axis)


def assert_close(actual, expected, tolerance=1e-4):
    def check(actual, expected):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        size = np.nanmax(np.abs(f64(expected)), initial=1e-30)
        np.testing.assert_allclose(f64(actual), f64(expected), rtol=0, atol=tolerance * size)

    jax.tree.map(check, actual, expected)


def total(results):
    return sum(jnp.nansum(each**2) for each in jax.tree.leaves(results))


@pytest.mark.sampled
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_weight_is_followed(name, kind, random):
    function, x, w = operands(random, name, kind)
    assert_close(jax.jit(rewrite(function))(x, w), jax.jit(function)(x, w.todense()))
    assert not {"dot_general", "ragged_dot_general"} & primitives(rewrite(function), x, w)


DIFFERENTIABLE = [
    "heads out",
    "ragged",
    "our experts",
    "one branch",
    "lookup",
    "scan",
    "remat",
    "custom_jvp",
    "custom_vjp",
]


@pytest.mark.sampled
@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("kind", ["2:4", "int8", "int4"])
@pytest.mark.parametrize("where", ["outside", "inside"])
def test_gradients_reach_the_tokens(name, kind, where, random):
    function, x, w = operands(random, name, kind)

    def loss(x, w):
        return total(function(x, w))

    gradient = jax.grad(rewrite(loss)) if where == "outside" else rewrite(jax.grad(loss))
    assert_close(jax.jit(gradient)(x, w), jax.jit(jax.grad(loss))(x, w.todense()))


@pytest.mark.parametrize("name", DIFFERENTIABLE[1:])
def test_gradients_reach_the_kept_values(name, random):
    function, x, w = operands(random, name, "2:4")
    actual = jax.jit(jax.grad(lambda v: total(rewrite(function)(x, w.with_values(v)))))
    expected = jax.jit(jax.grad(lambda v: total(function(x, w.with_values(v).todense()))))
    assert_close(actual(w.values), expected(w.values))


@pytest.mark.parametrize("name", ["heads in", "scan", "lookup"])
def test_it_works_eagerly_and_under_vmap(name, random):
    function, x, w = operands(random, name, "2:4 int4")
    assert_close(rewrite(function)(x, w=w), function(x, w.todense()))
    xs, ws = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), (x, w))
    expected = jax.jit(jax.vmap(function))(xs, ws.todense())
    assert_close(jax.jit(jax.vmap(rewrite(function)))(xs, ws), expected)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("heads in", marks=pytest.mark.sweep),
        pytest.param("scan", marks=pytest.mark.share),
        pytest.param("custom_jvp", marks=pytest.mark.sweep),
        "custom_vjp",
    ],
)
def test_no_tracer_leaks(name, random):
    function, x, w = operands(random, name, "int8")
    loss = rewrite(lambda x, w: total(jax.tree.map(jax.nn.silu, function(x, w))))
    with jax.checking_leaks():
        assert jax.eval_shape(loss, x, w).shape == ()
        assert jax.eval_shape(jax.grad(loss), x, w).shape == x.shape


def test_other_arguments_and_results_may_be_anything(random):
    _, x, w = operands(random, "heads out", "int8")

    def function(params, x, *, name, train):
        assert train is False
        assert isinstance(params["w"], jax.Array)
        return name, params, params["w"].mT, x @ x.T

    name, params, swapped, square = rewrite(function)({"w": w, "n": 3}, x, name="a", train=False)
    assert (name, params["n"]) == ("a", 3)
    assert_close((params["w"].todense(), swapped.todense()), (w.todense(), w.todense().mT), 0)
    assert_close(square, x @ x.T, 0)
    assert not products(lambda x: rewrite(function)({"w": w}, x, name=1, train=False)[3], x)


@pytest.mark.parametrize("kind", ["2:4", "int8"])
def test_a_bfloat16_model_stays_in_bfloat16(kind, random):
    x, dense = normal(random, (5, 64)), normal(random, (3, 64, 4, 16))
    w = FORMATS[kind](dense, 1)
    result, _ = rewrite(scanned)(x, w)
    assert_close(result, scanned(x, w.todense().astype(jnp.bfloat16))[0], 0.03)


def test_a_bfloat16_model_may_use_lax_and_a_quantized_table(random):
    table, scale = FORMATS["int8"](normal(random, (7, 64)), 1), normal(random, 64)
    model = rewrite(lambda params: lax.dot(params[0][IDS[0]] * params[1], params[0].T))
    assert model((table, scale)).dtype == jnp.bfloat16


def test_a_layer_of_a_stack_can_be_returned(random):
    _, _, w = operands(random, "scan", "int4")
    assert_close(rewrite(lambda w: w[1])(w).todense(), w.todense()[1], 0)


def test_the_type_of_quantized_weights_can_be_named(random):
    x, w = normal(random, (5, 64)), FORMATS["int8"](normal(random, (64, 8)), 0)
    assert rewrite(lambda w: x.astype(w.dtype) @ w)(w).dtype == jnp.float32
    assert rewrite(lambda w: x.astype(w.dtype) @ w, dtype=jnp.float16)(w).dtype == jnp.float16
    with pytest.raises(ValueError, match="own type"):
        rewrite(abs, dtype=jnp.int8)


def test_a_cast_of_a_sparse_weight_reaches_the_kernel(random):
    _, x, w = operands(random, "matmul", "2:4")

    def function(x, w):
        return x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)

    assert_close(rewrite(function)(x, w), function(x, w.todense()), 2**-8)
    *_, product = jax.make_jaxpr(rewrite(function))(x, w).eqns
    assert [each.aval.dtype for each in product.invars[:2]] == [jnp.bfloat16] * 2


ACTIVATIONS = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "exact gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "leaky": jax.nn.leaky_relu,
}
LAYERS = {
    "linear": ((64, 24), 0, lambda x, w, b: x @ w + b),
    "heads": ((64, 3, 8), 0, lambda x, w, b: jnp.einsum("tm,mhd->thd", x, w) + b.reshape(3, 8)),
    "mapped": ((24, 64), 1, lambda x, w, b: jax.vmap(lambda row: w @ row + b)(x)),
    "reshaped": ((64, 24), 0, lambda x, w, b: (b + x @ w).reshape(1, 5, 24)),
    "jitted": ((64, 24), 0, lambda x, w, b: jax.jit(jnp.dot)(x, w).reshape(5, 1, 24) + b),
}


@pytest.mark.sampled
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bias_and_activation_are_fused(layer, activation, dtype, random, backend):
    shape, axis, linear = LAYERS[layer]
    x, b = normal(random, (5, 64), dtype), normal(random, 24, dtype)
    w = jax_mma.prune(normal(random, shape, dtype), axis)

    def function(x, w, b):
        return ACTIVATIONS[activation](linear(x, w, b))

    with jax.default_matmul_precision("highest"):
        [spec] = products(rewrite(function), x, w, b)
        assert (spec.epilogue.term_names, bool(spec.epilogue.activation)) == (("bias",), True)
        assert not primitives(rewrite(function), x, w, b) & {"add", "mul", "max", "select_n"}
        wide = function(*(each.astype(jnp.float32) for each in (x, w.todense(), b)))
        tolerance = 1e-5 if dtype == "float32" else 2**-7
        assert_close(jax.jit(rewrite(function))(x, w, b), wide.astype(dtype), tolerance)


ROUNDINGS = {
    "overflow is replaced": lambda y: jnp.nan_to_num(y.astype(jnp.float16)),
    "overflow is compared": lambda y: jnp.where(y.astype(jnp.float16) < jnp.inf, 1.0, 2.0),
    "round trip": lambda y: y.astype(jnp.bfloat16).astype(jnp.float32),
    "rounding error": lambda y: y - y.astype(jnp.bfloat16).astype(jnp.float32),
    "in a call": jax.jit(lambda y: 2 * y.astype(jnp.bfloat16).astype(jnp.float32)),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_rounding_that_the_function_looks_at_stays(name):
    x, w = jnp.full((1, 16), 100.0), jax_mma.prune(jnp.full((16, 4), 100.0))
    result = rewrite(lambda w: ROUNDINGS[name](x @ w))(w)
    assert_close(result, ROUNDINGS[name](jnp.full((1, 4), 80_000.0)), 0)


def test_a_fused_activation_keeps_its_own_derivative():
    w = jax_mma.prune(jnp.ones((64, 8), jnp.bfloat16))
    loss = rewrite(lambda x, w: jax.nn.relu(x @ w).sum())
    assert not jax.grad(loss)(jnp.zeros((2, 64), jnp.bfloat16), w).any()


UNFUSED = {
    "sums are returned": lambda y, b: (jnp.tanh(y + b), y),
    "sums are reduced": lambda y, b: jnp.tanh(y) / y.sum(),
    "sums are transposed too": lambda y, b: (y.T.T + b) * y,
    "bias needs the sums": lambda y, b: y + y.max(0),
    "result grows": lambda y, b: y + jnp.stack([b, b])[:, None],
}


@pytest.mark.parametrize("name", UNFUSED)
def test_sums_that_are_needed_are_not_fused_away(name, random):
    _, x, w = operands(random, "matmul", "2:4")

    def function(x, w):
        return UNFUSED[name](x @ w, x[0, :24])

    assert_close(jax.jit(rewrite(function))(x, w), function(x, w.todense()))
    [spec] = products(rewrite(function), x, w)
    assert not (spec.epilogue and spec.epilogue.activation)


EXPANDING = {
    "`mul` at .*test_rewrite.py": lambda x, w: x @ (w * 2),
    "`add`": lambda x, w: jnp.ones((64, 64)) @ w + w,
    "`reduce_sum`": lambda x, w: lax.map(jnp.sum, w[None]),
    "`slice`.*compressed along that axis": lambda x, w: x[:, :32] @ w[:32],
    "`rev`.*compressed along that axis": lambda x, w: x @ w[::-1],
    "`concatenate` (at [^ ]|inside)": lambda x, w: x @ jnp.roll(w, 1, 1),
    "`reshape`.*cuts across": lambda x, w: x[:, :48] @ w.reshape(48, 32),
    "`dot_general`.*not the contracted one": lambda x, w: x[:, :24] @ w.T,
    "`convert_element_type`.*int8": lambda x, w: x @ w.astype(jnp.int8),
    "Returning from a branch": lambda x, w: (
        x @ lax.cond(True, lambda: w, lambda: jnp.ones(w.shape))
    ),
    "Returning it": lambda x, w: w.ravel(),
}


@pytest.mark.parametrize("message", EXPANDING)
def test_an_operation_that_would_expand_a_weight_is_named(message, random):
    _, x, w = operands(random, "matmul", "2:4")
    with pytest.raises(ValueError, match=message) as raised:
        rewrite(lambda x, params: EXPANDING[message](x, params["mlp"][0]))(x, {"mlp": [w]})
    assert "'mlp.0' in argument 1" in str(raised.value)


def test_an_operation_that_nothing_needs_expands_nothing(random):
    function, x, w = operands(random, "matmul", "2:4")
    result = rewrite(lambda x, w: [w.sum(), x @ w][1])(x, w)
    assert_close(result, function(x, w.todense()))


def test_layers_share_one_trace(random):
    _, x, w = operands(random, "jit", "int8")
    model = rewrite(lambda x, first, second: deep_layer(deep_layer(x, first), second))
    first, second = (each.params["jaxpr"] for each in jax.make_jaxpr(model)(x, w, w).eqns)
    assert first is second


def test_equal_products_are_described_once(random):
    _, x, w = operands(random, "jit", "int8")

    def model(x, weights):
        for w in weights:
            x = jax.nn.silu(jax.nn.gelu(x @ w + x[0]))
        return x

    first, second = products(rewrite(model), x, [w, w])
    assert first.epilogue.activation
    assert first is second


def test_products_whose_activations_differ_a_little_share_no_trace(random):
    _, x, w = operands(random, "matmul", "int8")
    activations = [
        lambda y: y * 2,
        lambda y: y * 3,
        lambda y: y + 3,
        lambda y: y**2,
        lambda y: y**3,
        lambda y: jnp.tanh(y) - y,
        lambda y: y - jnp.tanh(y),
        lambda y: jnp.tanh(1 / (jnp.abs(y) * 0.0)),
        lambda y: jnp.tanh(1 / (jnp.abs(y) * -0.0)),
        jax.jit(lambda y: y * 4),
        jax.jit(lambda y: y * 5),
    ]

    def model(x, w):
        return [activation(x @ w) for activation in activations]

    assert all(spec.epilogue.activation for spec in products(rewrite(model), x, w))
    assert_close(jax.jit(rewrite(model))(x, w), model(x, w.todense()))


def attention(x, qkv, out):
    q, k, v = jnp.einsum("tm,mchd->cthd", x, qkv)
    return jnp.einsum("thd,hdm->tm", q * k + v, out)


def attention_operands(random, kind):
    shapes = (8, 64), (64, 3, 4, 32), (4, 32, 64)
    x, qkv, out = (jnp.asarray(normal(random, shape, "float32")) for shape in shapes)
    return x, FORMATS[kind](qkv, 0), FORMATS[kind](out, (0, 1))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["2:4", "int8", "int4"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_weights_enter_shard_map(kind, axis_type, random):
    x, qkv, out = attention_operands(random, kind)
    specs = (P(), P(None, None, "heads"), P("heads"))

    def sharded(*arguments):
        if axis_type == AxisType.Explicit:
            arguments = jax.reshard(arguments, specs)
        summed = jax.shard_map(
            lambda *shards: lax.psum(attention(*shards), "heads"), in_specs=specs, out_specs=P()
        )
        return summed(*arguments)

    with jax.set_mesh(jax.make_mesh((2,), ("heads",), (axis_type,))):
        result = jax.jit(rewrite(sharded))(x, qkv, out)
    assert_close(result, attention(x, qkv.todense(), out.todense()))


@pytest.mark.parametrize("how", ["constraint", "explicit", "around"])
def test_a_sharded_model_gathers_no_weight(how, random):
    x, up, down = (
        normal(random, shape, "float32") for shape in ((8, 64), (64, 4, 32), (4, 32, 64))
    )
    up, down = FORMATS["2:4"](up, 0), FORMATS["int4"](down, (0, 1))
    specs = P(None, "heads"), P("heads")

    def mlp(x, up, down):
        if how == "constraint":
            up, down = lax.with_sharding_constraint((up, down), specs)
        hidden = jax.nn.relu(jnp.einsum("tm,mhd->thd", x, up))
        return jnp.einsum(
            "thd,hdm->tm", hidden, down, out_sharding=P() if how == "explicit" else None
        )

    expected = np.tensordot(np.maximum(np.tensordot(x, up.todense(), 1), 0), down.todense(), 2)
    axis_type = AxisType.Explicit if how == "explicit" else AxisType.Auto
    with jax.set_mesh(jax.make_mesh((4,), ("heads",), (axis_type,))):
        leaf_specs = (P(), *map(jax_mma.shardings, (up, down), specs))
        arguments, model = jax.device_put((x, up, down), leaf_specs), rewrite(mlp)
        if how == "around":
            model = jax.shard_map(
                lambda *shards: lax.psum(rewrite(mlp)(*shards), "heads"),
                in_specs=leaf_specs,
                out_specs=P(),
            )
        compiled = jax.jit(model).lower(*arguments).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(jax.jit(model)(*arguments), expected)


def test_a_sharded_lookup_fills_in_for_missing_rows(random):
    table, ids = FORMATS["int4"](normal(random, (7, 64)), 1), 3 * np.arange(4)
    expected = jnp.take(table.todense(), ids, axis=0)
    lookup = rewrite(lambda table, ids: table.at[ids].get(mode="fill", out_sharding=P("ids")))
    with jax.set_mesh(jax.make_mesh((2,), ("ids",), (AxisType.Explicit,))):
        assert_close(jax.jit(lookup)(table, jax.device_put(ids, P("ids"))), expected, 0)
