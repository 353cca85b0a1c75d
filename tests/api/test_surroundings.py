"""Other libraries and JAX's settings neither change a product nor break it."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.emulator import emulate
from tests.support.oracle import W, X, assert_exact

INNER = (((1,), (1,)), ((), ()))


@contextmanager
def globally(name, value):
    """Unlike JAX's context managers, this reaches other threads too."""
    before = getattr(jax.config, name)
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


@pytest.mark.parametrize("operand", [np.asarray, jax_mma.quantize])
def test_a_library_that_replaces_jaxs_products_does_not_reach_ours(monkeypatch, operand):
    def replaced(*_, **__):
        raise AssertionError("a replaced function was traced")

    x, w = jnp.ones((3, 52)), jnp.ones((7, 52))
    w = w if operand is np.asarray else operand(w, jnp.int8, -1)
    # Qwix replaces the code of a plain function, which reaches every name that it has.
    monkeypatch.setattr(jax.lax.dot_general, "__code__", replaced.__code__)
    for name in ("einsum", "dot", "matmul"):
        monkeypatch.setattr(jnp, name, replaced)
    np.testing.assert_allclose(jax_mma.dot_general(x, w, INNER), 52, 1e-6)
    np.testing.assert_allclose(jax_mma.matmul(x, w.T, backend="xla"), 52, 1e-6)


def test_strict_promotion_allows_what_lax_allows(backend):
    x, w = jnp.asarray(X, jnp.bfloat16).reshape(1, 8), jnp.asarray(W, jnp.float32)
    with jax.numpy_dtype_promotion("strict"):
        assert_exact(jax_mma.dot_general(x, w, INNER, None, jnp.float32), [[57, 122]])


@pytest.mark.parametrize(
    "setting",
    [
        ("jax_numpy_dtype_promotion", "strict"),
        ("jax_numpy_rank_promotion", "raise"),
        ("jax_transfer_guard", "disallow"),
    ],
)
def test_the_first_use_proof_works_under_a_strict_setting(tmp_path, monkeypatch, setting):
    monkeypatch.setenv("JAX_MMA_CACHE_DIR", str(tmp_path))
    x, bias = jnp.ones((4, 128), jnp.bfloat16), jnp.ones(32)
    w = jax_mma.quantize(jax_mma.prune(jnp.full((128, 32), 7.0)), jnp.int4, group_size=32)
    jax.clear_caches()
    with emulate("sm_90", prove=True), globally(*setting):
        result = jax_mma.matmul(x, w, bias=bias, activation=jax.nn.relu, backend="mma")
    assert_exact(result, np.full((4, 32), 449))
    assert list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("backend_name", ["auto", "xla"])
def test_an_eager_epilogue_in_plain_jax_moves_no_constant_to_the_device(backend_name, dtype):
    # The result is too large for the jitted route, and no kernel can run this activation.
    x, w, c = jnp.ones((2100, 4), dtype), jnp.ones((4, 32), dtype), jnp.ones((2100, 32), dtype)
    options = {"c": c, "beta": jnp.asarray(125, dtype), "activation": lambda v: jax.lax.rev(v, [1])}
    with jax.transfer_guard("disallow"):
        y = jax_mma.matmul(x, w, **options, preferred_element_type="int8", backend=backend_name)
    assert_exact(y, np.full((2100, 32), 127), "int8")
