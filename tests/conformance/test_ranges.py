"""Sums and values stay in range wherever the true result is ordinary."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from jax_mma.settings import pinned
from tests.support.backends import running_on
from tests.support.operands import dense
from tests.support.oracle import assert_exact, dtype_named, f64

INNER = (((1,), (0,)), ((), ()))
DEEP = 150_528  # an image of 224 x 224 x 3


@pytest.mark.parametrize(
    "options",
    [
        {"preferred_element_type": jnp.float32},
        {"alpha": 0.5},
        {"bias": np.float32(0)},
        {"activation": lambda sums: sums * 0.5},
    ],
)
def test_integer_sums_under_a_float_result_do_not_wrap(backend, options):
    x = np.full((1, DEEP), 200, np.uint8)
    factor = 0.5 if options.keys() & {"alpha", "activation"} else 1
    np.testing.assert_allclose(backend.matmul(x, x.T, **options), factor * 200**2 * DEEP, 1e-3)


def test_dot_general_gives_what_lax_gives_for_deep_integer_sums(backend):
    x = np.full((1, DEEP), 200, np.uint8)
    np.testing.assert_allclose(jax_mma.dot_general(x, x.T, INNER, None, "float32"), 6.02112e9, 1e-3)
    wrapped = jax.lax.dot_general(x, x.T, INNER, None, "int32")
    assert_exact(jax_mma.dot_general(x, x.T, INNER, None, "int32"), f64(wrapped))


@pytest.mark.parametrize("sparse", [False, True])
def test_quantized_sums_do_not_wrap(backend, random, sparse):
    column = random.random((600_000, 1), np.float32)
    tokens = jax_mma.quantize(column, jnp.int8).T
    weight = jax_mma.quantize(jax_mma.prune(column) if sparse else column, jnp.int8)
    expected = f64(tokens.todense()) @ f64(weight.todense())
    np.testing.assert_allclose(backend.matmul(tokens, weight), expected, 1e-3)


def test_shallow_integer_sums_stay_exact_under_a_float_result(backend):
    x = np.int8([[127] * 2048 + [1] + [127] * 2048])
    w = np.int8([[127] * 2048 + [1] + [-127] * 2048]).T
    assert_exact(backend.matmul(x, jax_mma.Quantized(w, 0.5)), [[0.5]])


@pytest.mark.parametrize("place", ["emulator", "gpu"])
@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("weight_type", ["float16", "int8", "2:4"])
def test_gfx90a_keeps_subnormal_f16(place, precision, weight_type):
    x = np.full((1, 64), 5e-5, np.float16)
    w = np.full((64, 8), 100, "float16" if weight_type == "2:4" else weight_type)
    w = jax_mma.prune(w) if weight_type == "2:4" else w
    with running_on(place, "gfx90a") as backend:
        result = backend.matmul(x, w, precision=precision)
    np.testing.assert_allclose(result, 0.16 if weight_type == "2:4" else 0.32, 2e-3)


@pytest.mark.parametrize("place", ["emulator", "gpu"])
def test_gfx90a_keeps_small_f16_gradients(place):
    x, w = jnp.ones((128, 64), jnp.float16), jnp.ones((64, 256), jnp.float16)
    with running_on(place, "gfx90a") as backend:
        gradient = jax.grad(lambda w: backend.matmul(x, w).mean())(w)
    assert_exact(gradient, np.full((64, 256), 1 / 256))


@pytest.mark.parametrize("backend_name", ["xla", "auto"])
@pytest.mark.parametrize("token_type", ["float32", "bfloat16"])
@pytest.mark.parametrize(("token", "weight"), [(1e33, 0.01), (1e-33, 0.01), (1e-33, 1e20)])
def test_xla_scales_codes_before_their_sums_overflow(backend_name, token_type, token, weight):
    x = jnp.full((1, 4096), token, token_type)
    w = jax_mma.quantize(jnp.full((4096, 8), weight), jnp.int8)

    def product(x):
        return jax_mma.matmul(x, w, backend=backend_name, preferred_element_type=jnp.float32)

    for result in (product(x), jax.vjp(product, x)[0]):
        np.testing.assert_allclose(result, f64(x) @ f64(w.todense()), 1e-4)


HUGE, TINY = 1e33, 1e-33
# In each, the first is a token and the second a weight. Their products are ordinary.
EXTREMES = [(HUGE, 0.01), (3e38, 1e-9), (TINY, 0.01), (TINY, 1e20), (TINY, 1e36)]
NVFP4 = {"group_size": 16, "scale_dtype": "float8_e4m3fn"}
# The tokens' type, the weight's, and the arguments of `quantize`.
CODES = {
    "channels": ("bfloat16", "int8", {}),
    "2:4 groups": ("float32", "int4", {"group_size": 128}),
    # CI's share ends here.
    "f32 channels": ("float32", "int8", {}),
    "2:4 tensor": ("bfloat16", "float8_e4m3fn", {"axis": None}),
    "nvfp4": ("bfloat16", "float4_e2m1fn", NVFP4),
    "two outer scales": ("bfloat16", "int8", {"scale_dtype": "float8_e4m3fn"}),
    "e5m2 groups": ("bfloat16", "float8_e5m2", {"group_size": 64}),
    "fnuz": ("float32", "float8_e4m3fnuz", {}),
    "mxfp6": ("bfloat16", "float6_e3m2fn", {"group_size": 32, "scale_dtype": "float8_e8m0fnu"}),
    "zero points": ("bfloat16", "uint8", {"symmetric": False}),
    "2:4 zero points": ("bfloat16", "uint4", {"symmetric": False, "group_size": 64}),
}


def codes_on_targets():
    for target, name in itertools.product(("sm_90", "sm_80", "gfx942", "gfx90a", "gfx950"), CODES):
        is_in_share = name in list(CODES)[:2] and target in ("sm_90", "sm_80", "gfx942")
        mark = pytest.mark.share if is_in_share else pytest.mark.sweep
        is_quick = (target, name) in (("sm_90", "2:4 groups"), ("gfx942", "channels"))
        yield pytest.param(target, name, marks=[] if is_quick else [mark])


def extreme_operands(random, name, k=1024):
    """Positive tokens and weights, with one pair of EXTREMES in each matrix of a batch."""
    token_type, weight_type, options = CODES[name]
    tokens, weights = np.float32(EXTREMES).T[..., None, None]
    x = (tokens * random.uniform(0.5, 1, (len(EXTREMES), 8, k))).astype(dtype_named(token_type))
    w = np.float32(weights * random.uniform(0.5, 1, (len(EXTREMES), k, 32)))
    # Neighbouring channels and groups get different powers of two.
    w *= 2.0 ** -(np.arange(32) % 5 + np.arange(k)[:, None] // 128 % 3)
    w = jax_mma.prune(w) if "2:4" in name else w
    return x, jax_mma.quantize(w, weight_type, **options)


@pytest.mark.parametrize("place", ["emulator", "gpu"])
@pytest.mark.parametrize(("target", "name"), list(codes_on_targets()))
@pytest.mark.parametrize("split_k", [1, 2])
def test_kernels_scale_codes_before_their_sums_overflow(place, target, name, split_k, random):
    x, w = extreme_operands(random, name)
    options = {"alpha": 0.5, "precision": "highest", "preferred_element_type": jnp.float32}
    with running_on(place, target) as backend, pinned(split_k=split_k):
        result = backend.matmul(x, w, **options)
    np.testing.assert_allclose(result, f64(x) @ f64(w.todense()) / 2, 2e-5)


@pytest.mark.parametrize("sparse_partner", [False, True])
def test_codes_on_the_left_of_huge_values(kernel_backend, random, sparse_partner):
    x, w = extreme_operands(random, "channels")
    x = jax_mma.prune(x.swapaxes(1, 2)) if sparse_partner else x.swapaxes(1, 2)
    result = kernel_backend.matmul(w.mT, x, preferred_element_type=jnp.float32)
    np.testing.assert_allclose(result, f64(w.mT.todense()) @ f64(dense(x)), 2e-5)


@pytest.mark.parametrize("axis", [None, -2])
def test_huge_tokens_and_cotangents_under_grad(kernel_backend, axis):
    x = jnp.full((1, 512), 10 * HUGE)
    w = jax_mma.quantize(jnp.full((512, 512), 0.01), jnp.int8, axis)
    result, pull_back = jax.vjp(lambda x: kernel_backend.matmul(x, w), x)
    np.testing.assert_allclose(result, 5.12e34, 1e-3)
    np.testing.assert_allclose(pull_back(x)[0], 5.12e34, 1e-3)


# The tokens' and the weight's type and group size. In each, both operands have scales.
BOTH_SCALED = {
    "channels": (("int8", None), ("int8", None)),
    "token groups": (("int8", 128), ("int8", None)),
    "fp8 channels": (("float8_e4m3fn", None), ("float8_e4m3fn", None)),
    "weight groups": (("int8", None), ("int4", 128)),
    "groups": (("int8", 64), ("int8", 128)),
}


@pytest.mark.parametrize(
    "name",
    ["channels", *(pytest.param(each, marks=pytest.mark.share) for each in list(BOTH_SCALED)[1:])],
)
def test_quantized_tokens_of_any_size(backend, random, name):
    (token_type, token_group), (weight_type, weight_group) = BOTH_SCALED[name]
    extremes = [(HUGE, 0.01), (3e38, 1e-9), (TINY, 0.01), (TINY, 10), (TINY, 1e36), (1e-18, 1e-12)]
    if not token_group and not weight_group:
        extremes += [(TINY, 1e-4)]
    tokens, weights = np.float32(extremes).T[..., None, None]
    x = np.float32(tokens * random.uniform(0.5, 1, (len(extremes), 8, 8192)))
    w = np.float32(weights * random.uniform(0.5, 1, (len(extremes), 8192, 16)))
    x = jax_mma.quantize(x, token_type, -1, group_size=token_group)
    w = jax_mma.quantize(w, weight_type, group_size=weight_group)
    for matmul in (backend.matmul, partial(jax_mma.matmul, backend="xla")):
        result = matmul(x, w, precision="highest")
        np.testing.assert_allclose(result, f64(x.todense()) @ f64(w.todense()), 2e-5)


@pytest.mark.parametrize("place", ["emulator", "gpu"])
@pytest.mark.parametrize(
    ("target", "split_k"), [("sm_90", 1), pytest.param("gfx942", 2, marks=pytest.mark.sweep)]
)
def test_huge_token_groups_before_a_small_global_scale(place, target, split_k, random):
    x = np.float32(HUGE * random.uniform(0.5, 1, (8, 1024)))
    x = jax_mma.quantize(x, "float8_e4m3fn", -1, group_size=128)
    w = jax_mma.quantize(np.float32(random.uniform(0, 0.01, (1024, 16))), "float4_e2m1fn", **NVFP4)
    with running_on(place, target) as backend, pinned(split_k=split_k):
        result = backend.matmul(x, w)
    np.testing.assert_allclose(result, f64(x.todense()) @ f64(w.todense()), 2e-5)
