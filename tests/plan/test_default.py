"""Without a table, `auto` takes our kernel only where nothing speaks for XLA."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import pytest

import jax_mma
from tests.emulator import emulate
from tests.support.oracle import assert_exact, f64, small_integers


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def stored(compress, k=4096, n=4096):
    return jax.eval_shape(compress, array(k, n))


MXFP4 = partial(
    jax_mma.quantize, dtype="float4_e2m1fn", group_size=32, scale_dtype="float8_e8m0fnu"
)
INT4 = partial(jax_mma.quantize, dtype="int4", group_size=128)


@pytest.mark.parametrize(
    ("target", "a", "b", "reason"),
    [
        *(
            ("sm_100", array(n, 8192, dtype=dtype), array(8192, 8192, dtype=dtype), "fastest instr")
            for n in (1, 8192)
            for dtype in ("bfloat16", "float32", "int8", "float8_e4m3fn")
        ),
        *(
            (target, *case)
            for target in ("sm_90", "sm_80", "gfx942")
            for case in [
                (array(8, 768), array(768, 50257), "padded copy of the weight"),
                (array(2048, 768), array(768, 50257), "padded copy of the weight"),
                (array(100_000, 4, 4), array(100_000, 4, 4), "small matrices"),
                (array(4096, 16, 16), array(4096, 16, 16), "small matrices"),
                (array(128, 2**20), array(2**20, 128), "SMs busy"),
            ]
        ),
        ("sm_90", array(2**24), array(2**24), "SMs busy"),
        ("sm_100", array(8192, 4096), stored(jax_mma.prune), "repay expanding"),
        ("sm_100", array(8192, 4096), stored(partial(jax_mma.quantize, dtype="int8")), "repay"),
        ("sm_100", array(8192, 4096), stored(MXFP4), "repay expanding"),
    ],
)
def test_what_goes_to_xla(target, a, b, reason):
    explanation = jax_mma.explain(a, b, target=target)
    assert (explanation.backend, explanation.source) == ("xla", "model")
    assert explanation.reason.startswith("XLA is faster") and reason in explanation.reason
    assert jax_mma.explain(a, b, target=target, backend="mma").backend == "mma"


# The [k, n] weights of SmolLM2-135M, GPT-2, Llama 3 at 8B and 70B, and DeepSeek V3.
LAYERS = [
    *[(576, 192), (576, 1536), (1536, 576), (768, 2304), (3072, 768), (4096, 1024), (4096, 4096)],
    *[(4096, 14336), (14336, 4096), (4096, 128256), (8192, 1024), (28672, 8192), (7168, 576)],
]


@pytest.mark.parametrize("compress", [jnp.asarray, jax_mma.prune, INT4])
def test_ordinary_layers_stay_on_the_hopper_kernel(compress):
    for (k, n), tokens in product(LAYERS, (1, 33, 256, 8192)):
        explanation = jax_mma.explain(array(tokens, k), stored(compress, k, n), target="sm_90")
        assert explanation.backend == "mma" or (compress is INT4 and k % 128), (tokens, k, n)


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "gfx942"])
@pytest.mark.parametrize("compress", [jax_mma.prune, INT4, MXFP4])
def test_decoding_never_expands_a_weight(target, compress):
    assert jax_mma.explain(array(16, 4096), stored(compress), target=target).backend == "mma"


def test_xla_gets_fp8_and_mx_weights_in_types_that_are_fast_and_exact(random):
    x, w = (small_integers(random, shape, "float8_e4m3fn") for shape in [(8, 64), (64, 16)])
    with emulate("sm_100"):
        assert jax_mma.explain(x, w).passes == ()
        assert_exact(jax_mma.matmul(x, w), f64(x) @ f64(w))
    x, w = small_integers(random, (8, 64)), MXFP4(random.normal(size=(64, 16)) * 1e-20)
    options = {"backend": "xla", "preferred_element_type": jnp.float32}
    assert jax_mma.explain(x, w, **options).passes == ("b is expanded to bfloat16",)
    assert_exact(jax_mma.matmul(x, w, **options), f64(x) @ f64(w.todense()))
