"""A compressed operand reaches the kernel as it is stored, or the caller hears why not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.emulator import emulate
from tests.support.oracle import assert_exact, f64, masked, small_integers


@pytest.fixture
def with_a_scale_for_each_element(random):
    values = jax_mma.prune(small_integers(random, (64, 16), "int8"))
    return jax_mma.Quantized(values, np.float32(2.0 ** random.integers(-2, 3, (64, 16))))


def test_an_expansion_is_listed_or_refused(random, with_a_scale_for_each_element):
    x, w = small_integers(random, (8, 64), "float16"), with_a_scale_for_each_element
    reason = "it has a scale for each element along the contracted axis"
    for target in ("sm_90", "sm_80", "cpu"):
        assert f"b is expanded, because {reason}" in jax_mma.explain(x, w, target=target).passes
    assert_exact(jax_mma.matmul(x, w), f64(x) @ f64(w.todense()))
    with emulate("sm_90"), pytest.raises(ValueError, match=reason):
        jax_mma.matmul(x, w, backend="mma")


@pytest.mark.parametrize("options", [{"backend": "xla"}, {"target": "sm_90"}, {"target": "cpu"}])
def test_a_weight_that_xla_expands_is_listed(options):
    x, w = jnp.ones((8, 64), jnp.bfloat16), jnp.ones((64, 16))
    explanation = jax_mma.explain(x, jax_mma.quantize(w, jnp.int4, group_size=4), **options)
    assert explanation.backend == "xla"
    assert "b is expanded to float32" in explanation.passes


def test_dot_general_refuses_to_expand():
    w = jax_mma.quantize(jnp.ones((64, 4, 8)), jnp.int8)
    with pytest.raises(ValueError, match=r"because it has a scale for each element.*todense"):
        jax_mma.dot_general(jnp.ones((2, 64)), w, (((1,), (0,)), ((), ())))
    w = jax_mma.prune(jnp.ones((64, 4, 8)))
    with pytest.raises(ValueError, match="because its last block is short"):
        jax_mma.dot_general(jnp.ones((2, 4, 64)), w, (((1, 2), (1, 0)), ((), ())))


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_sparse_weight_stays_sparse_over_two_contracted_axes(backend, random, dtype):
    x = small_integers(random, (5, 3, 32))
    dense = masked(random, small_integers(random, (3, 32, 24), dtype))
    w, numbers = jax_mma.compress(dense), (((1, 2), (0, 1)), ((), ()))
    explanation = jax_mma.explain(x, w, dimension_numbers=numbers)
    assert (explanation.backend, explanation.config.a.sparse) == ("mma", True)
    assert not any("b is" in each for each in explanation.passes)
    assert_exact(jax_mma.dot_general(x, w, numbers), np.tensordot(f64(x), f64(dense), 2))


def test_channel_scales_on_the_first_of_three_axes_stay_compressed():
    w = jax_mma.Quantized(jnp.ones((64, 4, 16), jnp.int8), jnp.ones((1, 4, 16)))
    x, numbers = jnp.ones((8, 64), jnp.bfloat16), (((1,), (0,)), ((), ()))
    explanation = jax_mma.explain(x, w, dimension_numbers=numbers, target="sm_90")
    assert (explanation.config.a.type.name, explanation.passes) == ("int8", ())


@pytest.mark.parametrize("stacked", [False, True])
def test_a_permutation_is_applied_to_the_tokens(backend, random, stacked):
    batch = (2,) if stacked else ()
    positions = np.broadcast_to(np.arange(128), (*batch, 1, 128))
    w = jax_mma.Quantized(
        small_integers(random, (*batch, 32, 128), "int4"),
        np.float32(2.0 ** random.integers(-2, 3, (*batch, 32, 4))),
        global_scale=0.5,
        permutation=random.permuted(positions, axis=-1),
    )
    x, exact = small_integers(random, (5, 128), "float32"), f64(w.todense()).mT
    result, pull_back = jax.vjp(lambda x: backend.matmul(x, w.mT), x)
    assert_exact(result, f64(x) @ exact)
    expected = (np.ones(result.shape) @ exact.mT).reshape(-1, 5, 128).sum(0)
    assert_exact(pull_back(jnp.ones_like(result))[0], expected)
    assert "a is put into the order in which b is stored" in jax_mma.explain(x, w.mT).passes
