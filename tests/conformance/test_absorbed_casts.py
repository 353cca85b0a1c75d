"""A product reads `w.astype(bf16)` from the float32 `w`, and gives what the cast would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from jax_mma.isa.dtypes import BF16
from jax_mma.isa.target import TARGETS
from tests.emulator import emulate
from tests.support.oracle import assert_exact, f64


@pytest.mark.parametrize("backend", ["mma", "xla"])
@pytest.mark.parametrize(
    "target",
    ["sm_90", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("sm_80", "gfx90a", "gfx942"))],
)
def test_the_weight_is_rounded_as_by_the_cast(random, target, backend):
    w = random.standard_normal((32, 64), np.float32)
    # These are two ties, and a finite number that the cast makes infinite.
    w[0, :3] = 1 + 2.0**-8, 1 + 3 * 2.0**-8, np.finfo(np.float32).max
    x = np.eye(32, dtype=jnp.bfloat16)[:8]

    def product(x, w):
        options = {"preferred_element_type": jnp.float32, "precision": "highest"}
        return jax_mma.matmul(x, w.astype(jnp.bfloat16), backend=backend, **options)

    with emulate(target):
        result = jax.jit(product)(x, w)
    with np.errstate(invalid="ignore"):
        assert_exact(result, f64(x) @ f64(w.astype(jnp.bfloat16)))


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "cpu"])
def test_no_kernel_keeps_more_bits_than_bf16_has(target):
    x, w = jax.ShapeDtypeStruct((8, 256), "bfloat16"), jax.ShapeDtypeStruct((256, 256), "float32")
    ranking = jax_mma.explain(x, w, precision="BF16_BF16_F32", target=target).ranking
    for config in ranking:
        assert config.arithmetic[:4] == (BF16, BF16, 1, 1)
