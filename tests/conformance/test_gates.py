"""A pair of weights, whose sums one activation takes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.support.experts import WEIGHTS, expanded, lopsided, ragged
from tests.support.jaxprs import products
from tests.support.oracle import assert_exact, f64, normal, small_integers

K, N = 192, 136


def gpt_oss(gate, up):
    gate, up = jnp.minimum(gate, 7), jnp.clip(up, -7, 7)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


GATES = {
    "swiglu": lambda gate, up: jax.nn.silu(gate) * up,
    "geglu": lambda gate, up: jax.nn.gelu(gate) * up,
    "gpt-oss": gpt_oss,
}
matmul = partial(jax_mma.matmul, preferred_element_type=jnp.float32)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("tokens", [3, 200])
def test_each_weight_keeps_its_own_scales_and_bias(kind, tokens, backend, random):
    x, biases = small_integers(random, (tokens, K)), tuple(small_integers(random, (2, N)))
    pair = tuple(WEIGHTS[kind](random, (K, N)) for _ in range(2))
    options = {"activation": lopsided, "alpha": 2, "preferred_element_type": jnp.float32}
    result = jax.jit(partial(backend.matmul, **options))(x, pair, bias=biases)
    sums = (2 * f64(x) @ expanded(w) + f64(bias) for w, bias in zip(pair, biases, strict=True))
    assert_exact(result, lopsided(*sums))


@pytest.mark.parametrize("kind", ["bf16", "2:4 int4", "mxfp4"])
def test_experts_have_gates_too(kind, backend, random):
    x, biases = small_integers(random, (90, K)), tuple(small_integers(random, (2, 3, N)))
    pair, sizes = tuple(WEIGHTS[kind](random, (3, K, N)) for _ in range(2)), [2, 0, 75]
    product = partial(backend.ragged_dot, activation=lopsided)
    result = jax.jit(product)(x, pair, np.int32(sizes), bias=biases)
    assert_exact(result, ragged(x, pair, sizes, biases=biases, activation=lopsided))


@pytest.mark.parametrize("name", GATES)
def test_the_usual_gates_fuse(name, backend, random):
    x, gate, up = (normal(random, shape) for shape in ((2, 5, K), (N, K), (N, K)))

    def layer(x, gate, up):
        return backend.matmul(x, (gate.T, up.T), activation=GATES[name], alpha=0.25)

    [spec] = products(layer, x, gate, up)
    assert spec.epilogue.is_gate
    result = jax.jit(layer)(x, gate, up)
    assert result.dtype == jnp.bfloat16
    expected = GATES[name](*(np.float32(f64(x) @ f64(w).T / 4) for w in (gate, up)))
    np.testing.assert_allclose(f64(result), expected, 2**-8, 1e-4)


@pytest.mark.parametrize("backend_name", ["auto", "xla"])
def test_derivatives_and_vmap_follow_the_two_products(backend_name, random):
    shapes = (5, 16), (16, 8), (16, 8), (8,)
    arguments = [jnp.asarray(normal(random, shape, "float32")) for shape in shapes]

    def ours(x, gate, up, bias):
        pair = {"bias": (None, bias), "activation": gpt_oss, "backend": backend_name}
        return jax_mma.matmul(x, (gate, up), **pair)

    def transformed(f):
        results = [jax.grad(lambda *each: (f(*each) ** 2).sum(), range(4))(*arguments)]
        for place, argument in enumerate(arguments):
            stack = [*arguments[:place], jnp.stack([argument, -argument]), *arguments[place + 1 :]]
            results.append(jax.vmap(f, [0 if i == place else None for i in range(4)])(*stack))
        return results

    def plain(x, gate, up, bias):
        return gpt_oss(x @ gate, x @ up + bias)

    results = (jax.jit(partial(transformed, f))() for f in (ours, plain))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), *results)


def test_an_activation_that_cannot_fuse_runs_after_two_products(random):
    x, gate, up = (small_integers(random, shape) for shape in ((5, K), (K, N), (K, N)))

    def joined(gate, up):
        return jnp.concatenate([gate, up], -1)

    expected = f64(x) @ np.concatenate([f64(gate), f64(up)], -1)
    assert_exact(matmul(x, (gate, up), activation=joined), expected)
    passes = jax_mma.explain(x, (gate, up), activation=joined, target="sm_90").passes
    assert any("concatenate" in each for each in passes)


def test_a_mismatched_pair_names_its_remedy():
    x, w = jnp.ones((2, 64)), jnp.ones((64, 8))
    int8 = partial(jax_mma.quantize, w, jnp.int8)
    for pair in [(w, w[:, :4]), (w, jax_mma.prune(w)), (int8(), int8(group_size=32))]:
        with pytest.raises(ValueError, match="Compress both alike"):
            matmul(x, pair, activation=lopsided)
    for activation in (None, jax.nn.silu, jax.nn.leaky_relu):
        with pytest.raises(TypeError, match="takes both sums"):
            matmul(x, (w, w), activation=activation)
    with pytest.raises(TypeError, match="pair of biases"):
        matmul(x, (w, w), activation=lopsided, bias=w[0])
    with pytest.raises(TypeError, match="Add it to the result"):
        matmul(x, (w, w), activation=lopsided, c=w[0])
