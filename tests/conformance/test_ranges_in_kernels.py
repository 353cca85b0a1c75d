"""Values at the ends of float32's range come through every kernel's conversions and padding."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from jax_mma import fragment
from tests.support.backends import running_on

FLT_MAX = np.finfo(np.float32).max
TF32_MAX = float.fromhex("0x1.ffcp127")

on_each_place = pytest.mark.parametrize("place", ["emulator", "gpu"])


@on_each_place
@pytest.mark.parametrize(
    ("target", "sparse", "options"),
    [
        ("sm_80", False, {}),
        ("sm_80", False, {"instruction": "wmma.m16n16k8.f32.tf32.tf32"}),
        ("gfx942", False, {}),
        # These split each value into two bf16 parts, or three at the highest precision.
        ("sm_80", True, {"precision": "BF16_BF16_F32_X3"}),
        ("sm_90", True, {}),
        ("sm_90", False, {"precision": "highest"}),
        ("gfx942", True, {}),
        ("gfx950", False, {}),
        ("gfx1201", True, {}),
    ],
)
def test_the_largest_float_stays_finite(place, target, sparse, options):
    extremes = np.float32([FLT_MAX, -FLT_MAX, np.inf, np.nan, 3])
    factors = np.float32([1, 0.5, 0])
    for first, second in ((extremes, factors), (factors, extremes)):
        x, w = np.zeros((len(first), 64), np.float32), np.zeros((64, len(second)), np.float32)
        x[:, 0], w[0] = first, second
        with running_on(place, target) as backend:
            result = backend.matmul(x, jax_mma.compress(w) if sparse else w, **options)
        with np.errstate(invalid="ignore"):
            expected = np.outer(first, second)
        np.testing.assert_allclose(result, expected, rtol=2**-10)


@on_each_place
@pytest.mark.parametrize("name", ["mma.m16n8k8.f32.tf32.tf32", "wmma.m16n16k8.f32.tf32.tf32"])
@pytest.mark.parametrize("target", ["sm_80", "sm_75"])  # sm_75 lacks tf32, and follows the catalog
def test_a_fragment_rounds_to_the_largest_tf32(place, target, name):
    instruction = fragment.instruction(name)
    a = np.zeros((instruction.m, instruction.k), np.float32)
    a[:4, 0] = FLT_MAX, -FLT_MAX, np.inf, 1 + 3 * 2**-12
    b = np.ones((instruction.k, instruction.n), np.float32)
    c = np.zeros((instruction.m, instruction.n), np.float32)
    with running_on(place, target):
        operands = [
            fragment.load(each, name, role) for each, role in zip((a, b, c), "ABC", strict=True)
        ]
        result = fragment.store(fragment.mma(*operands))
    assert result[:4, 0].tolist() == [TF32_MAX, -TF32_MAX, np.inf, 1 + 2**-10]


def with_an_infinite_last_scale(group, sparse):
    """Ones in three groups. Only the first column has the infinite scale."""
    ones = np.ones((3 * group, 16), np.float32)
    values = (jax_mma.prune(ones) if sparse else ones).astype(jnp.int8)
    scale = np.ones((3, 16), np.float32)
    scale[-1, 0] = np.inf
    expected = np.full((8, 16), 3 * group / (2 if sparse else 1))
    expected[:, 0] = np.inf
    return jax_mma.Quantized(values, scale), expected


@on_each_place
@pytest.mark.parametrize(
    ("target", "dtype", "group", "sparse"),
    [
        ("sm_90", "bfloat16", 32, False),
        ("sm_90", "bfloat16", 32, True),
        ("sm_90", "float32", 128, True),  # The product of ones has no terms above order 0.
        ("sm_80", "bfloat16", 16, False),
        ("sm_80", "float32", 32, True),
        ("gfx942", "bfloat16", 32, True),
        ("gfx950", "int8", 32, False),
        ("gfx1201", "float16", 16, False),
    ],
)
def test_an_infinite_scale_in_the_last_group(place, target, dtype, group, sparse):
    w, expected = with_an_infinite_last_scale(group, sparse)
    with running_on(place, target) as backend:
        result = backend.matmul(jnp.ones((8, 3 * group), dtype), w)
    np.testing.assert_array_equal(np.float64(result), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_infinite_scale_in_the_cpu_kernel(dtype):
    w, expected = with_an_infinite_last_scale(32, sparse=True)
    result = jax_mma.matmul(jnp.ones((8, 96), dtype), w, backend="mma")
    np.testing.assert_array_equal(np.float64(result), expected)
