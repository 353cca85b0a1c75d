"""jit, vmap, derivatives, remat, scan and export, against the same code on dense f32 arrays."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.support.operands import f32, plain, trainable, weight_of
from tests.support.oracle import assert_exact, f64, small_integers

F32 = {"preferred_element_type": jnp.float32}


def count_products(function, *arguments):
    return str(jax.make_jaxpr(function)(*arguments)).count("jax_mma_matmul")


KINDS = ["dense", "sparse", "channel scales", "groups", "sparse groups"]


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["dense", "sparse", "sparse groups"])
@pytest.mark.parametrize("axes", list(product([None, 0], repeat=3))[1:])
def test_vmap_over_any_operands(backend, random, kind, axes):
    x_batch, w_batch, bias_batch = ([] if axis is None else [3] for axis in axes)
    x, w = small_integers(random, (*x_batch, 5, 64)), weight_of(kind, random, (*w_batch, 64, 8))
    bias = small_integers(random, (*bias_batch, 8))

    def layer(matmul, **options):
        one = lambda x, w, bias: matmul(x, w, bias=bias, activation=jax.nn.relu, **options)  # noqa: E731
        return jax.vmap(one, axes)(x, w, bias)

    assert_exact(layer(backend.matmul, **F32), layer(plain))


def test_nested_vmap_over_inner_axes(backend, random):
    x, w = small_integers(random, (5, 3, 64)), weight_of("sparse", random, (2, 64, 8))
    alphas = jnp.asarray([1.0, 2.0, -1.0])

    def layer(matmul, **options):
        over_x = jax.vmap(lambda x, w, alpha: matmul(x, w, alpha=alpha, **options), (1, None, 0), 1)
        return jax.vmap(over_x, (None, 0, None))(x, w, alphas)

    assert_exact(layer(backend.matmul, **F32), layer(plain))


def test_vmap_over_values_alone(backend, random):
    x, w = small_integers(random, (5, 64)), weight_of("sparse", random, (64, 8))
    values = jnp.stack([w.values, -w.values])
    result = jax.vmap(lambda each: backend.matmul(x, w.with_values(each), **F32))(values)
    assert_exact(result, [plain(x, w), -plain(x, w)])


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_reach_every_float_input(backend, random, kind):
    w = weight_of(kind, random, (64, 16))
    leaf, rebuild = trainable(w)
    x, c = small_integers(random, (2, 4, 64)), small_integers(random, (4, 16), "float32")
    arguments = (jnp.asarray(x), leaf, jnp.arange(16.0) + 0.125, jnp.asarray(c), 0.5, 0.0)
    weights = np.float32(random.integers(-1, 2, (2, 4, 16)))

    def gradients(matmul):
        def loss(x, leaf, bias, c, alpha, beta):
            terms = {"bias": bias, "c": c, "alpha": alpha, "beta": beta}
            return jnp.sum(weights * matmul(x, rebuild(leaf), activation=jax.nn.relu, **terms))

        return jax.jit(jax.grad(loss, range(6)))(*arguments)

    for actual, expected in zip(gradients(backend.matmul), gradients(plain), strict=True):
        assert_exact(actual, f64(expected), expected.dtype.name)


def test_gradients_of_broadcast_and_transposed_operands(backend, random):
    a, b = small_integers(random, (2, 1, 16, 8)), small_integers(random, (3, 8, 16))

    def gradients(matmul):
        return jax.grad(lambda a, b: jnp.sum(f32(matmul(a, b)) * np.arange(8)), (0, 1))(a, b)

    ours = gradients(lambda a, b: backend.matmul(a, b, transpose_a=True, transpose_b=True))
    for actual, expected in zip(ours, gradients(lambda a, b: plain(a.mT, b.mT)), strict=True):
        assert_exact(actual, f64(expected), "bfloat16")


def test_gradients_pass_through_prune(backend, random):
    x, w = small_integers(random, (4, 20)), random.permutation(160).reshape(20, 8) + 1.0
    gradient = jax.grad(lambda w: backend.matmul(x, jax_mma.prune(w), **F32).sum())
    kept = f64(jax_mma.prune(w).todense()) != 0
    assert_exact(gradient(jnp.asarray(w, jnp.bfloat16)), kept * f64(x).sum(0)[:, None])


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options", [{}, {"alpha": -2.0}, {"beta": 0.5}, {"activation": lambda x: x * 4}]
)
def test_transposing_a_linear_call_keeps_its_epilogue(backend, random, kind, options):
    w = weight_of(kind, random, (64, 8))
    x, c, cotangent = (small_integers(random, (4, size), "float32") for size in (64, 8, 8))

    def layer(matmul, x, c):
        return matmul(x, w, c=c, **options)

    ours = jax.linear_transpose(partial(layer, backend.matmul), x, c)(cotangent)
    expected = jax.vjp(partial(layer, plain), x, c)[1](cotangent)
    for actual, each in zip(ours, expected, strict=True):
        assert_exact(actual, each)


def test_a_jvp_rule_may_multiply_its_tangent_by_scaled_weights(backend, random):
    x, w = small_integers(random, (4, 64), "float32"), weight_of("channel scales", random, (64, 8))
    layer = jax.custom_jvp(lambda x: backend.matmul(jnp.sign(x), w))
    layer.defjvps(lambda tangent, *_: backend.matmul(tangent, w))
    gradient = jax.grad(lambda x: layer(x).sum())(x)
    assert_exact(gradient, np.ones((4, 8)) @ f64(w.todense()).T)


@pytest.mark.parametrize(("weight", "scale"), [(2.0**10, 2.0**-26), (2.0**-14, 2.0**17)])
def test_a_scale_in_the_activation_keeps_an_f16_gradient_in_range(backend, weight, scale):
    x, w = jnp.ones(8, jnp.float16), jnp.full(8, weight, jnp.float16)
    gradient = jax.grad(lambda x: backend.matmul(x, w, activation=lambda y: y * scale))(x)
    assert_exact(gradient, [weight * scale] * 8, "float16")


def test_the_activations_own_derivative_rule_is_used(backend):
    straight_through = jax.custom_jvp(lambda x: jnp.round(x))
    straight_through.defjvps(lambda tangent, *_: 5 * tangent)
    reversed_gradient = jax.custom_vjp(lambda x: x)
    reversed_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
    ones = jnp.ones((1, 8), jnp.bfloat16)

    def slope(activation):
        def layer(bias):
            return backend.matmul(0 * ones, ones.T, bias=bias, activation=activation, **F32).sum()

        return jax.grad(layer)(0.0)

    assert [slope(each) for each in (straight_through, reversed_gradient, jax.nn.relu)] == [
        5,
        -1,
        0,
    ]


@pytest.mark.parametrize("kind", ["sparse", "groups"])
def test_jvp_and_second_order(backend, random, kind):
    w = weight_of(kind, random, (64, 8))
    leaf, rebuild = trainable(w)
    x = jnp.asarray(small_integers(random, (2, 64)))

    def derivatives(matmul):
        def loss(x, leaf):
            return matmul(x, rebuild(leaf), activation=jnp.square).sum()

        tangent = jax.jvp(loss, (x, leaf), (jnp.ones_like(x), jnp.ones_like(leaf)))[1]
        return tangent, jax.hessian(lambda x: loss(x[None], leaf))(x[0])

    actual = jax.jit(lambda: derivatives(lambda *a, **k: backend.matmul(*a, **k, **F32)))()
    for each, expected in zip(actual, derivatives(plain), strict=True):
        assert_exact(each, f64(expected))


@pytest.mark.parametrize("kind", ["sparse", "channel scales", "sparse groups"])
def test_scan_over_stacked_weights(backend, random, kind):
    weights, x = weight_of(kind, random, (3, 64, 64)), jnp.asarray(small_integers(random, (4, 64)))

    def network(matmul):
        def layer(x, w):
            return matmul(x, w, activation=jnp.sign).astype(x.dtype), None

        return jax.lax.scan(layer, x, weights)[0]

    assert_exact(network(backend.matmul), f64(network(plain)))


def test_remat_with_and_without_our_policy(backend, random):
    x, w = jnp.asarray(small_integers(random, (4, 64))), weight_of("sparse", random, (64, 8))

    def gradient(matmul, policy=None):
        def loss(x):
            return matmul(x, w, activation=jax.nn.relu).astype(jnp.float32).sum()

        return jax.grad(jax.checkpoint(loss, policy=policy))

    saving = gradient(backend.matmul, jax_mma.products_saveable)
    assert (count_products(saving, x), count_products(gradient(backend.matmul), x)) == (2, 3)
    for each in (saving, gradient(backend.matmul)):
        assert_exact(each(x), f64(gradient(plain)(x)))


@pytest.mark.parametrize("symbolic", [False, True])
def test_export(backend, random, symbolic):
    x, w = small_integers(random, (4, 64)), weight_of("sparse groups", random, (64, 8))
    leaves, structure = jax.tree.flatten(w)

    @jax.jit
    def layer(x, leaves):
        return jax_mma.matmul(x, structure.unflatten(leaves), bias=1.0, **F32)

    shape = jax.export.symbolic_shape("tokens, 64") if symbolic else x.shape
    platform = "cuda" if backend.platform == "gpu" else "cpu"
    exported = jax.export.export(
        layer, platforms=[platform], disabled_checks=jax_mma.export_checks()
    )
    serialized = exported(jax.ShapeDtypeStruct(shape, x.dtype), leaves).serialize()
    assert_exact(jax.export.deserialize(serialized).call(x, leaves), plain(x, w, bias=1))


def test_with_jit_disabled(backend, random):
    x, w = small_integers(random, (4, 64)), weight_of("sparse", random, (64, 8))
    with jax.disable_jit():
        assert_exact(backend.matmul(x, w, bias=1.0, **F32), plain(x, w, bias=1))
