"""The kernel for CPUs, with each instruction set that this processor has."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import _jax_mma_cpu
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_mma
from jax_mma.plan.cpu import INSTRUCTION_SETS
from jax_mma.plan.cpu_epilogue import OPERATIONS
from jax_mma.runtime.cpu import CPU_CALL, register_cpu_call, supported_instruction_sets
from jax_mma.settings import cpu_vectors
from tests.support.experts import ragged
from tests.support.formats import E4M3, FP4, Format, asymmetric, matrix_of, mx
from tests.support.oracle import (
    W,
    X,
    assert_exact,
    dtype_named,
    f64,
    masked,
    normal,
    small_integers,
)
from tests.support.paths import ROOT
from tests.support.reference_data import reference_path

# As (tokens, weight). They are for 2:4 weights without scales.
TYPE_PAIRS = [
    ("float32", "float32"),
    ("float16", "float16"),
    ("bfloat16", "bfloat16"),
    ("float32", "bfloat16"),
    ("int8", "int8"),
    ("uint8", "int8"),
    ("bfloat16", "int8"),
    ("float16", "int8"),
    ("int8", "int4"),
    ("uint8", "int4"),
    ("bfloat16", "int4"),
    ("float32", "int4"),
    ("uint8", "uint8"),
    ("int8", "uint4"),
    ("float32", "float4_e2m1fn"),
    ("bfloat16", "float8_e4m3fn"),
    ("float32", "float8_e4m3fn"),
    ("bfloat16", "float8_e5m2"),
    ("float16", "float8_e5m2"),
]
FLOAT_PAIRS = [pair for pair in TYPE_PAIRS if "float" in pair[0]]

BF16, FP32, INT8 = map(Format, ("bfloat16", "float32", "int8"))
# The tokens and the weight. With each layout, these reach every kernel for narrow weights.
FORMATS = {
    "gptq": (Format("float16"), asymmetric("uint4", 128, scale="float16")),
    "int4": (BF16, Format("int4", (1, 96), "bfloat16")),
    "int8 by int4": (Format("int8", (1, 0)), asymmetric("int4", 48)),
    "int8 groups": (Format("int8", (1, 64)), Format("int8", (1, 64))),
    "int8 channels": (BF16, Format("int8", (1, 0))),
    "int8 zero points": (BF16, asymmetric("int8", 160)),
    "uint8": (INT8, asymmetric("uint8", 32)),
    "uint8 in f32": (FP32, asymmetric("uint8", 0)),
    "odd blocks": (Format("uint8"), Format("int8", (3, 16), has_zero_points=True)),
    "nvfp4": (BF16, Format(FP4, (1, 16), E4M3, has_global_scale=True)),
    "int8 by mxfp4": (INT8, mx(FP4)),
    "deepseek": (Format(E4M3, (1, 128)), Format(E4M3, (128, 128))),
    "fp8 in f32": (FP32, Format(E4M3, (0, 0))),
    "e5m2": (FP32, mx("float8_e5m2")),
    "plain int4": (INT8, Format("int4")),
    "e5m2 in bf16": (BF16, Format("float8_e5m2")),
}
LAYOUTS = ("2:4", "in, out", "out, in")


@pytest.fixture(params=INSTRUCTION_SETS)
def vectors(request):
    if request.param not in supported_instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    return request.param


@pytest.fixture
def multiply(vectors):
    """Only the product is in the setting's scope, so that the sets share all other compilations."""

    def multiply(a, b, **options):
        with cpu_vectors(vectors):
            return jax_mma.matmul(a, b, backend="mma", **options)

    return multiply


@cache
def integer_weight(dtype, depth=548, rows=531):
    """By default, several steps and a part of a block deep, and too wide for one task."""
    random = np.random.default_rng(1)
    dense = masked(random, small_integers(random, (depth, rows), dtype))
    return dense, jax_mma.compress(dense)


def sum_type(token_type):
    return "int32" if "int" in token_type else "float32"


def in_out(weight):
    """The transpose, with its bytes moved. `.mT` leaves those of 4-bit values as they are."""
    if not isinstance(weight, jax_mma.Quantized):
        return weight.mT
    return weight.mT.replace(values=weight.mT.values, zero_point=weight.mT.zero_point)


def stored(weight, layout):
    """An [out, in] weight in that layout, and what turns it into the right operand of `x @ w`."""
    if layout == "in, out":
        return in_out(weight), lambda each: each
    return weight, lambda each: each.mT


def call_directly(weight, tokens, *scales, sums=None, packed_type=np.float32, **changes):
    """The custom call itself, for what the planner would never ask of it."""
    register_cpu_call()
    sums = sums or jax.ShapeDtypeStruct((1, len(tokens), weight.shape[1]), jnp.float32)
    packed = jax.ShapeDtypeStruct((1, -(-tokens.shape[-1] // 128), len(tokens), 128), packed_type)
    attributes = {
        "operand_counts": np.int64([1, len(scales), 0, 0, 0]),
        "instruction_set": "portable",
        "layout": "SPARSE",
        "weight_type": "f32",
        "has_integer_sums": False,
        "scale_terms": np.int64([0]),
        "steps": np.int32([0, 0, 0, 0, 0]),
        "group_size": np.int64(16),
        "group_rows": np.int64(1),
        "has_k_major_groups": False,
        "batch": np.int64([1]),
        "batch_strides": np.int64([0, 0]),
        "max_threads": np.int64(1),
    }
    operands = (tokens[None], weight.values[None], weight.indices[None], *scales)
    call = jax.ffi.ffi_call(CPU_CALL, (sums, packed))
    return np.asarray(call(*operands, **attributes | changes)[0])


@pytest.mark.sampled
@pytest.mark.parametrize(
    "shape", [(141, 332), (288, 512), (7, 131), (277, 259), (45, 2100), (8200, 140)]
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", FORMATS)
def test_quantized_weights(multiply, random, name, layout, shape):
    tokens, form = FORMATS[name]
    rows, k = shape[0], shape[1] // 4 * 4 if layout == "2:4" else shape[1]
    weight, exact = matrix_of(random, (2, rows, k), form._replace(sparse=layout == "2:4"))
    weight, as_operand = stored(weight, layout)
    batches = [matrix_of(random, (2, count, k), tokens) for count in (1, 7, 22)]

    @jax.jit
    def products(batches, weight):
        return [multiply(x, as_operand(weight), preferred_element_type="float32") for x in batches]

    for (_, x), result in zip(batches, products([x for x, _ in batches], weight), strict=True):
        assert_exact(result, x @ exact.swapaxes(1, 2))


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["gptq", "int8 groups", "int8 channels", "deepseek"])
def test_one_token_divides_a_deep_k(multiply, random, name):
    tokens, form = FORMATS[name]
    x, exact_x = matrix_of(random, (2, 1, 4096), tokens)
    weight, exact = matrix_of(random, (2, 141, 4096), form)
    weight, bias = in_out(weight), small_integers(random, (141,), "float32")
    assert "4 partial sums are added up" in jax_mma.explain(x, weight, backend="mma").passes
    result = multiply(x, weight, bias=bias, preferred_element_type="float32")
    assert_exact(result, exact_x @ exact.swapaxes(1, 2) + bias)
    # Here 4-bit values lie the other way round from their scales.
    result = multiply(x, weight.mT, transpose_b=True, preferred_element_type="float32")
    assert_exact(result, exact_x @ exact.swapaxes(1, 2))


@pytest.mark.sampled
@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("name", ["gptq", "int8 channels", "nvfp4", "deepseek"])
@pytest.mark.parametrize("size", [512, 511])
def test_a_quantized_weight_is_not_copied(random, name, layout, size):
    tokens, form = FORMATS[name]
    weight, _ = matrix_of(random, (size, size), form)
    weight, as_operand = stored(weight, layout)
    x, _ = matrix_of(random, (1, size), tokens)
    product = jax.jit(lambda x, weight: jax_mma.matmul(x, as_operand(weight)))
    assert product.lower(x, weight).compile().memory_analysis().temp_size_in_bytes < 4 * 512 * 4


@pytest.mark.sampled
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("weight_type", ["int8", "uint8", "int4", "uint4"])
def test_the_extreme_integers_do_not_saturate(multiply, weight_type, layout, tokens):
    limits = jnp.iinfo(weight_type)
    ends = np.array([limits.min, limits.max], limits.dtype)
    kept = np.arange(256) % 4 < (2 if layout == "2:4" else 4)
    codes = np.repeat(np.repeat(ends, 2)[:, None], 256, 1)
    values = codes
    if layout == "2:4":
        values = jax_mma.prune(f64(codes), -1, scores=np.tile(1.0 * kept, (4, 1)))
        values = values.astype(codes.dtype)
    x = np.broadcast_to(np.int8([-128, 127])[:, None, None], (2, tokens, 256))
    for zero_point in (None, np.tile(ends, 2)[:, None].repeat(2, 1)):
        weight = jax_mma.Quantized(values, np.ones((4, 2), np.float32), zero_point)
        weight, as_operand = stored(weight, layout)
        exact = kept * (f64(codes) - (0 if zero_point is None else f64(zero_point[:, :1])))
        product = jax.jit(
            lambda x, w, as_operand=as_operand: [multiply(i, as_operand(w)) for i in x]
        )
        assert_exact(product(x, weight), f64(x) @ exact.T)


@pytest.mark.sampled
@pytest.mark.parametrize("tokens", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("weight_type", "group"), [("int8", None), ("int4", 128), (FP4, 32), ("float8_e5m2", None)]
)
def test_huge_and_tiny_tokens_before_a_small_scale(multiply, tokens, sparse, weight_type, group):
    dense = np.full((4096, 9), 0.01, np.float32)
    weight = jax_mma.quantize(
        jax_mma.prune(dense) if sparse else dense, weight_type, group_size=group
    )
    for values in ([1e33], [1e-33], [1e33, 1e-33, 1]):
        x = np.repeat(np.float32(values)[:, None], 4096, 1)
        x = jax_mma.quantize(x, tokens, -1) if tokens == "int8" else x.astype(dtype_named(tokens))
        exact = f64(x.todense() if tokens == "int8" else x) @ f64(weight.todense())
        np.testing.assert_allclose(
            multiply(x, weight, preferred_element_type="float32"), exact, 1e-4
        )


MX = {"group_size": 32, "scale_dtype": "float8_e8m0fnu"}


@pytest.mark.parametrize(
    ("tokens", "weight"),
    [
        ({"dtype": E4M3, "group_size": 128},) * 2,
        ({"dtype": E4M3, **MX},) * 2,
        ({"dtype": "uint8", "symmetric": False}, {"dtype": "int8"}),
    ],
)
def test_two_small_scales_do_not_underflow(multiply, tokens, weight):
    sizes = np.float32([[1e-33, 0.01, 1e-33], [0.01, 1e-33, 1e33]])[..., None, None]
    x = jax_mma.quantize(np.broadcast_to(sizes[0], (3, 8, 4096)), axis=-1, **tokens)
    w = jax_mma.quantize(np.broadcast_to(sizes[1], (3, 4096, 16)), **weight)
    result = multiply(x, w, preferred_element_type="float32")
    np.testing.assert_allclose(result, f64(x.todense()) @ f64(w.todense()), 2e-5)


@pytest.mark.parametrize("weight_type", ["float32", "bfloat16", E4M3])
def test_the_padding_of_the_last_block_is_ignored(multiply, random, weight_type):
    dense = masked(random, np.ones((132, 40), dtype_named(weight_type)))
    sparse = jax_mma.compress(dense)
    values = np.asarray(sparse.values).copy()
    values[f64(values) == 0] = np.nan
    poisoned = sparse.with_values(jnp.asarray(values))
    for count in (1, 3):
        x = small_integers(random, (count, 132))
        assert_exact(multiply(x, poisoned), f64(x) @ f64(dense))
        assert jax_mma.explain(x, poisoned).passes == ()


@pytest.mark.parametrize("tokens", [FP32, Format("int8", (1, 0))])
def test_scales_and_terms_need_no_pass(multiply, random, tokens):
    x, exact_x = matrix_of(random, (2, 5, 64), tokens)
    w, exact_w = matrix_of(random, (139, 64), Format("int8", (1, 0)))
    bias = small_integers(random, (139,), "float16")
    options = {"transpose_b": True, "alpha": 0.5, "bias": bias}
    expected = exact_x @ exact_w.T / 2 + f64(bias)
    assert jax_mma.explain(x, w, backend="mma", activation=jax.nn.relu, **options).passes == ()
    assert_exact(multiply(x, w, **options), expected)
    assert_exact(multiply(x, w, activation=jax.nn.relu, **options), np.maximum(expected, 0))


def custom_calls(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count(f"@{CPU_CALL}")


def lopsided(gate, up):
    return abs(gate) - 2 * up


WIDE_FORMATS = {
    "f32": (FP32, FP32),
    "f16": (FP32, Format("float16")),
    "bf16": (BF16, BF16),
    "bf16 in f32": (FP32, BF16),
}


@pytest.mark.sampled
@pytest.mark.parametrize("is_gate", [False, True])
@pytest.mark.parametrize("shape", [(141, 332), (1100, 256), (7, 131)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", FORMATS | WIDE_FORMATS)
def test_experts_are_one_call_for_any_sizes(vectors, random, name, layout, shape, is_gate):
    tokens, form = (FORMATS | WIDE_FORMATS)[name]
    rows, k = shape[0], shape[1] // 4 * 4 if layout == "2:4" else shape[1]
    form, count = form._replace(sparse=layout == "2:4"), 1 + is_gate
    weights, exact = zip(
        *(matrix_of(random, (3, rows, k), form) for _ in range(count)), strict=True
    )
    weights, (as_operand, *_) = zip(*(stored(each, layout) for each in weights), strict=True)
    x, exact_x = matrix_of(random, (150, k), tokens)
    biases = tuple(small_integers(random, (count, 3, rows), "float32"))
    activation = lopsided if is_gate else abs

    @jax.jit
    def layer(x, weights, sizes, offset):
        rhs, bias = tuple(map(as_operand, weights)), biases
        rhs, bias = (rhs, bias) if is_gate else (rhs[0], bias[0])
        options = {"bias": bias, "activation": activation, "preferred_element_type": "float32"}
        with cpu_vectors(vectors):
            return jax_mma.ragged_dot(x, rhs, sizes, group_offset=offset, backend="mma", **options)

    assert custom_calls(layer, x, weights, np.zeros(5, np.int32), 0) == 1
    exact = [each.swapaxes(1, 2) for each in exact]
    for sizes, offset in [
        ([1, 131, 7, 0, 2], 0),
        ([5, 0, 22, 1, 9], 1),
        ([-(2**31), 149, -1, 2**31 - 1, 2**31 - 1], 2),
        ([2**31 - 1] * 5, 1),
    ]:
        expected = ragged(exact_x, exact, sizes, offset, biases, activation)
        assert_exact(layer(x, weights, np.int32(sizes), offset), expected)
    for outside in (-1, -(2**31), 5, 2**31 - 1):
        assert not np.any(layer(x, weights, np.full(5, 30, np.int32), outside))


def test_an_expert_without_tokens_is_not_read():
    """Its pages cannot be read, so the test runs in a process that may crash."""
    code = """if True:
        import ctypes, mmap, jax, jax_mma, numpy as np
        memory = np.frombuffer(mmap.mmap(-1, 3 * 2**18), np.float32).reshape(3, 256, 256)
        memory[:] = 1
        w = jax.device_put(memory, may_alias=True).block_until_ready()
        assert w.unsafe_buffer_pointer() == memory.ctypes.data
        for idle in memory[::2]:
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(idle.ctypes.data), 2**18, 0) == 0
        both = jax.jit(lambda x, w, sizes: [jax_mma.ragged_dot(x, i, sizes) for i in (w, w.mT)])
        for tokens in (1, 9):
            for y in both(np.ones((9, 256), np.float32), w, np.int32([0, tokens, 0])):
                assert np.sum(y) == tokens * 256 * 256
    """
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def comparisons(x):
    tests = [x == 1, x != 2, x < 1, x <= 2, x > 1, x >= 2, jnp.isfinite(x)]
    tests += [(x > 0) & (x < 3), ~(x > 0) | (x > 3), (x > 0) & np.True_]
    return sum(2.0**place * each.astype(x.dtype) for place, each in enumerate(tests))


ACTIVATIONS = {
    "arithmetic": lambda x: -lax.square(x) / (abs(x) + 3) - 1.5,
    "powers": lambda x: jnp.where(x > 0, x**7, x**-2),
    "limits": lambda x: lax.clamp(-2.0, x, 5.0) + jnp.maximum(x, 1) * jnp.minimum(3, x),
    "comparisons": comparisons,
    "exp": jnp.exp,
    "logistic": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "erf": lax.erf,
    "erfc": lambda x: lax.erfc(jnp.minimum(x, 5)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_step_agrees_with_xla(multiply, name):
    magnitudes = [0, 1, 2, 88.7, 1e30, np.inf, np.nan, *np.geomspace(1e-20, 200, 300)]
    magnitudes += [*np.linspace(0, 10, 500)]
    values = np.float32([*magnitudes, *np.negative(magnitudes)]) + 0
    x, w = np.ones((1, 4), np.float32), jax_mma.prune(np.pad(values[None], [(0, 3), (0, 0)]))
    assert jax_mma.explain(x, w, activation=ACTIVATIONS[name]).passes == ()
    expected = jax.jit(ACTIVATIONS[name])(values)
    np.testing.assert_allclose(
        multiply(x, w, activation=ACTIVATIONS[name])[0], expected, 5e-6, 1e-37
    )


@pytest.mark.parametrize("tokens", ["float32", "int8"])
def test_a_gate_sees_no_overflow_before_the_scales(multiply, tokens):
    pair = tuple(
        jax_mma.quantize(np.full((4096, 200), each, np.float32), "int8") for each in (0.01, -0.02)
    )
    x = np.repeat(np.float32([1e33, 1e-33, 1] * 30)[:, None], 4096, 1)
    operand = jax_mma.quantize(x, tokens, -1) if tokens == "int8" else x
    result = multiply(operand, pair, activation=lambda gate, up: jnp.minimum(gate, 1e35) - up)
    np.testing.assert_allclose(result, np.repeat(x[:, :1] * 4096 * 0.03, 200, 1), 1e-4)


@pytest.mark.parametrize("form", [Format("int8", (1, 0)), Format("int4", (1, 32), sparse=True)])
def test_a_gate_with_a_step_that_the_kernel_lacks_is_two_calls(random, form):
    x, exact_x = matrix_of(random, (5, 64), Format("int8", (1, 0)))
    (gate, exact_gate), (up, exact_up) = (matrix_of(random, (24, 64), form) for _ in range(2))
    options = {"transpose_b": True, "activation": lambda gate, up: jnp.floor(gate) - 2 * up}
    layer = partial(jax_mma.matmul, **options)
    assert_exact(layer(x, (gate, up)), np.floor(exact_x @ exact_gate.T) - 2 * exact_x @ exact_up.T)
    compiled = jax.jit(layer).lower(x, (gate, up)).compile().as_text()
    assert compiled.count(f'custom_call_target="{CPU_CALL}"') == 2
    passes = jax_mma.explain(x, (gate, up), **options).passes
    assert passes == ("the epilogue is applied to the kernel's sums",)


@pytest.mark.parametrize(
    "folder",
    [
        "gptq_sym_g128",
        "gptq_asym_actorder",
        "gptq_8bit",
        "awq_gemm",
        "ct_w4a16_sym",
        "ct_w4a16_asym",
        "ct_w4a16_actorder",
        "ct_w8a8_int",
        "ct_fp8_block",
        "ct_nvfp4",
        "ct_mxfp4",
        "fp8_block_scale_inv",
        "modelopt_nvfp4",
        "gpt_oss_mxfp4",
    ],
)
def test_the_published_formats_run_on_the_kernel(random, folder):
    loaded = jax_mma.load(reference_path("checkpoints", "quantized", folder))
    weights = [each for each in loaded.values() if isinstance(each, jax_mma.Quantized)]
    assert weights
    for weight in weights[:2]:
        x = normal(random, (3, weight.shape[-1]), "float32")
        explanation = jax_mma.explain(x, weight, transpose_b=True)
        assert explanation.backend == "mma"
        assert not [each for each in explanation.passes if "scales" in each or each[:2] == "b "]
        result = jax.jit(lambda x, weight: jax_mma.matmul(x, weight.mT))(x, weight)
        jax_mma.testing.assert_matmul_close(result, x, weight.mT)


@pytest.mark.parametrize(("token_type", "weight_type"), TYPE_PAIRS)
def test_every_size_of_tile_is_exact(multiply, random, token_type, weight_type):
    dense, sparse = integer_weight(weight_type)
    batches = [small_integers(random, (count, 548), token_type) for count in (1, 2, 3, 7, 11, 77)]
    product = partial(multiply, preferred_element_type=sum_type(token_type))
    results = jax.jit(lambda batches, weight: [product(x, weight) for x in batches])(
        batches, sparse
    )
    for x, result in zip(batches, results, strict=True):
        assert_exact(result, f64(x) @ f64(dense))


@pytest.mark.parametrize(("tokens", "depth", "rows"), [(1, 4, 1), (1, 8, 32771), (129, 260, 17)])
def test_extreme_shapes_on_either_side(multiply, random, tokens, depth, rows):
    dense, sparse = integer_weight("bfloat16", depth, rows)
    x = small_integers(random, (tokens, depth))
    assert_exact(multiply(x, sparse), f64(x) @ f64(dense), "bfloat16")
    assert_exact(multiply(sparse.T, x.T), (f64(x) @ f64(dense)).T, "bfloat16")


@pytest.mark.parametrize(("token_type", "weight_type"), FLOAT_PAIRS)
def test_a_pruned_position_is_absent(multiply, random, token_type, weight_type):
    dense = masked(random, np.ones((36, 19), dtype_named(weight_type)))
    for poison in (np.inf, np.nan):
        x = np.where(np.eye(36), poison, 1).astype(dtype_named(token_type))
        assert_exact(multiply(x, jax_mma.compress(dense)), np.where(dense, poison, 18))


def test_every_f16_weight_is_widened_exactly(multiply):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    dense = np.zeros((4, values.size), np.float16)
    dense[0, ::2], dense[1, 1::2] = values[::2], values[1::2]
    result = multiply(np.ones(4, np.float32), jax_mma.prune(dense))
    with np.errstate(invalid="ignore"):  # signalling NaNs
        assert_exact(result, f64(values))


@pytest.mark.parametrize(
    ("token_type", "weight_type"),
    [pair for pair in TYPE_PAIRS if pair[1] in ("float8_e4m3fn", "float8_e5m2", "int4")],
)
def test_every_narrow_value_is_read_exactly_at_every_place(multiply, token_type, weight_type):
    values = np.arange(16 if weight_type == "int4" else 256, dtype=np.uint8)
    values = values.view(dtype_named(weight_type))
    # A column has one value, so that Inf and NaN spoil no other.
    places = np.flatnonzero(np.arange(64) % 4 < 2)
    dense = np.zeros((64, len(places), len(values)), values.dtype)
    dense[places, np.arange(len(places))] = values
    x = np.arange(1, 65).astype(dtype_named(token_type))
    sparse = jax_mma.prune(dense.reshape(64, -1))
    result = multiply(x, sparse, preferred_element_type=sum_type(token_type))
    with np.errstate(invalid="ignore"):  # signalling NaNs
        assert_exact(result, np.outer(places + 1, f64(values)).ravel())


@pytest.mark.parametrize("token_type", ["int8", "uint8"])
def test_integer_sums_stay_exact_beyond_the_range_of_f32(multiply, random, token_type):
    limits = np.iinfo(token_type)
    x = random.choice([limits.min, limits.max], (3, 16388)).astype(token_type)
    x[0], x[1] = limits.min, limits.max
    dense = masked(random, random.choice(np.int8([-128, -127, -127, 127]), (16388, 5)))
    assert_exact(multiply(x, jax_mma.compress(dense)), f64(x) @ f64(dense), "int32")


def test_sums_are_rounded_to_bf16_as_xla_rounds_them(multiply, random):
    ties = 1 + np.arange(8) * 2.0**-8
    special = [np.inf, -np.inf, np.nan, np.finfo(np.float32).max, 0]
    values = np.float32([*ties, *-ties, *special, *random.standard_normal(200)])
    sparse = jax_mma.prune(np.pad(values[None], [(0, 3), (0, 0)]))
    result = multiply(np.ones(4, np.float32), sparse, preferred_element_type=jnp.bfloat16)
    np.testing.assert_array_equal(f64(result), f64(jnp.asarray(values).astype(jnp.bfloat16)))


@pytest.mark.parametrize(
    ("token_type", "weight_type", "group"),
    [
        ("bfloat16", "int8", 32),
        ("int8", "int8", 96),
        ("float32", "int8", 288),
        # These groups and their steps start in either half of a stored block.
        ("bfloat16", "int4", 32),
        ("int8", "int4", 96),
        ("float32", "int4", 288),
        ("bfloat16", "float8_e4m3fn", 32),
        ("bfloat16", "float8_e4m3fn", 16),
    ],
)
def test_group_scales_on_either_side(multiply, random, token_type, weight_type, group):
    dense, sparse = integer_weight(weight_type, 576, 37)
    scale = np.float32(2.0 ** random.integers(-2, 3, (576 // group, 37)))
    weight, x = jax_mma.Quantized(sparse, scale), small_integers(random, (5, 576), token_type)
    expected = f64(x) @ (f64(dense) * np.repeat(scale, group, 0))
    assert_exact(multiply(x, weight), expected)
    assert_exact(multiply(weight.T, x.T), expected.T)


@pytest.mark.parametrize("weight_type", ["int8", "int4"])
def test_batches_of_scaled_weights_broadcast(multiply, random, weight_type):
    dense = masked(random, small_integers(random, (3, 96, 21), weight_type))
    scale = np.float32(2.0 ** random.integers(-2, 3, (3, 3, 21)))
    x = small_integers(random, (2, 1, 5, 96), "float32")
    result = multiply(x, jax_mma.Quantized(jax_mma.compress(dense), scale))
    assert_exact(result, f64(x) @ (f64(dense) * np.repeat(scale, 32, 1)))


def test_the_number_of_threads_changes_no_bit(vectors, random):
    weight = jax_mma.prune(normal(random, (548, 531), "float32"))
    x = normal(random, (3, 548), "float32")
    x[2] *= 2.0**-126  # threads that differed in flushing subnormals would show here
    first, *rest = (
        call_directly(weight, x, instruction_set=vectors, max_threads=np.int64(threads))
        for threads in (1, 2, 7)
    )
    assert all(each.tobytes() == first.tobytes() for each in rest)
    jax_mma.testing.assert_matmul_close(first[0], x, weight)


def test_more_callers_than_threads_all_finish(random):
    dense, sparse = integer_weight("float32")
    x = small_integers(random, (200, 548), "float32")
    product = jax.jit(lambda x, weight: [jax_mma.matmul(x * i, weight) for i in (1, 2, 3)])
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda _: np.asarray(product(x, sparse)[2]), range(32)))
    for result in results:
        assert_exact(result, 3 * f64(x) @ f64(dense))


@pytest.mark.parametrize(("token_type", "weight_type"), TYPE_PAIRS)
def test_scratch_is_only_the_size_of_tokens_and_sums(token_type, weight_type):
    x = jax.ShapeDtypeStruct((16, 4096), dtype_named(token_type))
    weight = jax.eval_shape(
        jax_mma.prune, jax.ShapeDtypeStruct((4096, 4096), dtype_named(weight_type))
    )
    if "int" in weight_type and "float" in token_type:
        groups = 64 if weight_type == "int4" else 1
        weight = jax_mma.Quantized(weight, np.ones((groups, 4096), np.float32))
    memory = jax.jit(jax_mma.matmul).lower(x, weight).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 16 * 4096 * 4


def test_explain_describes_the_kernel(vectors):
    _, sparse = integer_weight("float16")
    with cpu_vectors(vectors):
        explanation = jax_mma.explain(sparse.T, np.ones((548, 2), np.float16), bias=1.0)
    assert (explanation.backend, explanation.instruction) == ("mma", None)
    assert f"{vectors}\n" in str(explanation) and "f32 multiply-adds" in str(explanation)
    assert explanation.passes == (
        "b is copied: converted to float32, transposed",
        "the sums are transposed",
        "the result is converted from float32 to float16",
    )
    with pytest.raises(ValueError, match="compiled when jax_mma was installed"):
        explanation.compile()


def _in_groups(values, groups):
    return jax_mma.Quantized(values, np.ones(groups, np.float32))


@pytest.mark.parametrize(
    ("weight_type", "copied"),
    [(E4M3, False), (FP4, False), ("float8_e4m3fnuz", True), ("float8_e3m4", True)],
)
def test_which_narrow_weights_are_copied(multiply, random, weight_type, copied):
    dense, sparse = integer_weight(weight_type, 64, 8)
    x = small_integers(random, (3, 64))
    passes = jax_mma.explain(x, sparse, backend="mma").passes
    assert ("b is copied: converted to bfloat16" in passes) == copied
    assert_exact(multiply(x, sparse), f64(x) @ f64(dense))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            lambda x, w: (np.float32(x), np.float32(w.todense())),
            "leaves other dense products to XLA",
        ),
        (lambda x, w: (x, _in_groups(w, (8, 8))), "multiple of 16, not 8"),
        (lambda x, w: (_in_groups(x, (2, 2)), _in_groups(w, (4, 8))), "in the weight's groups"),
    ],
)
def test_what_the_kernel_lacks_runs_on_xla(change, reason):
    a, b = change(np.ones((2, 64), np.int8), integer_weight("int8", 64, 8)[1])
    explanation = jax_mma.explain(a, b)
    assert explanation.backend == "xla" and reason in explanation.reason
    jax_mma.testing.assert_matmul_close(jax_mma.matmul(a, b), a, b)
    with pytest.raises(ValueError, match=reason):
        jax_mma.matmul(a, b, backend="mma")


def test_a_slow_instruction_set_leaves_many_tokens_to_xla():
    _, sparse = integer_weight("float32")
    few, many = (jax.ShapeDtypeStruct((count, 548), jnp.float32) for count in (4, 4096))
    with cpu_vectors("portable"):
        assert jax_mma.explain(few, sparse).backend == "mma"
        assert jax_mma.explain(many, sparse).reason.startswith("XLA is faster")
        assert jax_mma.explain(many, sparse, backend="mma").backend == "mma"


@pytest.mark.parametrize("devices", [1, 2])
def test_the_setting_does_not_go_stale_in_jit(devices):
    mesh = jax.make_mesh((devices,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    _, sparse = integer_weight("float32", 64, 8)
    columns = NamedSharding(mesh, PartitionSpec(None, "rows"))
    sparse = jax.device_put(sparse, jax_mma.shardings(sparse, columns))
    product = jax.jit(jax_mma.matmul)
    for name in supported_instruction_sets():
        with cpu_vectors(name):
            lowered = product.lower(np.ones((2, 64), np.float32), sparse)
        assert f'instruction_set = "{name}"' in lowered.compile().as_text()


def test_the_environment_names_the_default():
    code = "from jax_mma.settings import cpu_vectors; print(cpu_vectors.value)"
    environment = os.environ | {"JAX_MMA_CPU_VECTORS": "portable"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=ROOT)
    assert printed.split() == [b"portable"]


def test_a_set_that_the_processor_lacks_is_refused():
    with cpu_vectors("sve"), pytest.raises(ValueError, match=r"'sve'.* runs only .*portable"):
        jax_mma.matmul(X, jax_mma.compress(W.T))


@pytest.mark.parametrize("fault", ["missing", "stale"])
def test_an_unusable_extension_warns_and_is_not_called(monkeypatch, fault):
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "_jax_mma_cpu", None)
    else:
        monkeypatch.setattr(_jax_mma_cpu, "INTERFACE_VERSION", 0)
    with pytest.warns(RuntimeWarning, match="install jax_mma again"):
        assert jax_mma.explain(X, jax_mma.compress(W.T)).backend == "xla"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"instruction_set": "sve"}, "compiled for sve, which this processor lacks"),
        ({"tokens": np.ones((2, 128), np.float32)}, "do not fit each other"),
        ({"tokens": np.ones(64, np.float32)}, "wrong rank"),
        ({"tokens": np.ones((2, 64), np.float16)}, "does not multiply these types"),
        ({"tokens": np.ones((2, 64), np.uint32)}, "type that it does not know"),
        ({"weight_type": "bf16"}, "do not fit each other"),
        ({"packed_type": np.int8}, "does not multiply these types"),
        ({"operand_counts": np.int64([1, 0, 0, 1, 0])}, "is missing"),
        ({"scale_terms": np.int64([1])}, "terms .* do not fit"),
        ({"steps": np.int32([0, 0, 0, 0, 1])}, "steps .* do not fit"),
        ({"steps": np.int32([0, 0, 0, 0, 0, 3, 0, 1, 0, 0])}, "steps .* do not fit"),
        ({"steps": np.int32([len(OPERATIONS), 0, 0, 0, 0])}, "steps .* do not fit"),
        ({"scales": [np.ones((1, 8, 8), np.float32)]}, "scales .* do not fit"),
        ({"sums": jax.ShapeDtypeStruct((1, 2, 9), np.float32)}, "do not fit each other"),
        ({"batch": np.int64([2])}, "batch .* does not fit"),
        (
            {
                "sums": jax.ShapeDtypeStruct((2, 2, 8), np.float32),
                "batch": np.int64([2]),
                "batch_strides": np.int64([1, 0]),
            },
            "batch .* does not fit",
        ),
    ],
)
def test_a_malformed_call_raises(changes, message):
    arguments = {"tokens": np.ones((2, 64), np.float32), "scales": []} | changes
    tokens, scales = arguments.pop("tokens"), arguments.pop("scales")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call_directly(integer_weight("float32", 64, 8)[1], tokens, *scales, **arguments)


@pytest.fixture(scope="module")
def sanitized_environment(tmp_path_factory):
    """One in which Python imports a build of the extension with ASan. It needs GCC."""
    import nanobind

    build = tmp_path_factory.mktemp("sanitized")
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    settings = {
        # Watching the scope of every variable in the unrolled loops takes minutes to compile.
        "CMAKE_CXX_FLAGS": "-fsanitize=address -fno-sanitize-address-use-after-scope",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": build / "modules",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", ROOT, "-B", build, *definitions], check=True)
    subprocess.run(["cmake", "--build", build, "--target", "_jax_mma_cpu", "-j2"], check=True)

    # Python itself has no C++ runtime, and ASan must find one at start-up to intercept `throw`.
    runtimes = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "PYTHONPATH": str(build / "modules"),
    }
    where = [sys.executable, "-c", "import _jax_mma_cpu; print(_jax_mma_cpu.__file__)"]
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(build))
    return environment


@pytest.mark.sweep
def test_under_asan(sanitized_environment, vectors):
    """The conformance suite, and the tests above."""
    others = [name for name in INSTRUCTION_SETS if name != vectors and vectors in name]
    chosen = " and not ".join([vectors, "asan", "every_pair_of_types", *others])
    command = [sys.executable, "-m", "pytest", "-xq", "--capture=sys", "-m", "", "-k", chosen]
    subprocess.run(
        [*command, "tests/conformance", __file__], env=sanitized_environment, cwd=ROOT, check=True
    )
