"""What XLA's CUDA compiler makes of a call. Nothing runs."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, SingleDeviceSharding

import jax_mma
from jax_mma import compat
from tests.support.described_gpu import compile_for_gpu, described_h100s, operations

FREE = {"parameter", "bitcast", "constant"}


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def sparse(*shape, axis=-2):
    return jax.eval_shape(lambda w: jax_mma.prune(w, axis), array(*shape))


def quantized(w, dtype, **options):
    return jax.eval_shape(lambda w: jax_mma.quantize(w, dtype, **options), w)


def compiled(function, *arguments, **options):
    sharding = SingleDeviceSharding(described_h100s()[0])
    placed = jax.tree.map(
        lambda leaf: array(*leaf.shape, dtype=leaf.dtype).update(sharding=sharding), arguments
    )
    return compile_for_gpu(jax.jit(function).lower(*placed), **options)


def layer(x, w, bias):
    return jax_mma.matmul(x, w, bias=bias, activation=jax.nn.gelu)


CALLS = {
    "sparse": lambda: (layer, array(512, 1024), sparse(1024, 2048), array(2048)),
    "split K": lambda: (layer, array(1, 4096), sparse(4096, 1024), array(1024)),
    "dense": lambda: (layer, array(4, 128, 1024), array(1024, 2048), array(2048)),
    "batched": lambda: (layer, array(2, 1, 64, 256), sparse(3, 256, 128), array(3, 1, 128)),
    "w.T": lambda: (lambda x, w, b: layer(x, w.T, b), array(8, 256), array(128, 256), array(128)),
    "cast": lambda: (
        lambda x, w: jax_mma.matmul(x, w.astype("bfloat16"), backend="mma"),
        array(8, 1024),
        array(1024, 512, dtype="float32"),
    ),
    "cast and transposed": lambda: (
        lambda x, w: jax_mma.matmul(x, w.astype("bfloat16").T, backend="mma"),
        array(8, 1024),
        array(512, 1024, dtype="float32"),
    ),
    "transposed and cast": lambda: (
        lambda x, w: jax_mma.matmul(w.T.astype("bfloat16"), x, backend="mma"),
        array(1024, 8),
        array(1024, 512, dtype="float32"),
    ),
    "x.T": lambda: (lambda x, w: jax_mma.matmul(x.T, w), array(256, 64), sparse(256, 128)),
    "sparse left": lambda: (jax_mma.matmul, sparse(128, 256, axis=-1), array(256, 64)),
    "vmap": lambda: (
        jax.vmap(layer, (0, None, None)),
        array(3, 8, 256),
        sparse(256, 128),
        array(128),
    ),
    "sparse int4": lambda: (
        layer,
        array(8, 1024),
        quantized(sparse(1024, 512), "int4", group_size=128),
        array(512),
    ),
    "int4 w.T": lambda: (
        lambda x, w: x @ w.T,
        array(8, 1024),
        quantized(array(512, 1024), "int4", axis=-1, group_size=128),
    ),
    "fp6": lambda: (jax_mma.matmul, array(8, 1024), quantized(array(1024, 512), "float6_e2m3fn")),
    "fp8": lambda: (
        layer,
        quantized(array(64, 256), "float8_e4m3fn", axis=-1),
        quantized(array(256, 128), "float8_e4m3fn"),
        array(128),
    ),
    "whole equation": lambda: (
        lambda x, w, c, alpha: jax_mma.matmul(
            x, w, c=c, alpha=alpha, beta=0.5, activation=lambda y: y * jax.nn.sigmoid(y)
        ),
        array(64, 256),
        sparse(256, 128),
        array(64, 128),
        array(dtype="float32"),
    ),
}


@pytest.mark.share
@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_one_custom_call_and_nothing_else(name):
    program = compiled(*CALLS[name]())
    assert [each for each, _ in operations(program) if each not in FREE] == ["custom-call"]
    assert 'custom_call_target="jax_mma_launch"' in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes == 0


SIZE = 2048
MX = {"group_size": 32, "scale_dtype": "float8_e8m0fnu"}
# Whether it is 2:4, and its type and options for `quantize`.
FORMATS = {
    "bf16": (False, None, {}),
    "2:4 bf16": (True, None, {}),
    "int8": (False, "int8", {}),
    "2:4 fp8": (True, "float8_e4m3fn", {"axis": None}),
    "fp8 groups": (False, "float8_e4m3fn", {"group_size": 128}),
    "fp6": (False, "float6_e2m3fn", MX),
    "int4 channels": (False, "int4", {}),
    "int4": (False, "int4", {"group_size": 128}),
    "uint4": (False, "uint4", {"group_size": 128, "symmetric": False}),
    "2:4 int4": (True, "int4", {"group_size": 128}),
    "2:4 uint4": (True, "uint4", {"group_size": 128, "symmetric": False}),
    "mxfp4": (False, "float4_e2m1fn", MX),
    "nvfp4": (False, "float4_e2m1fn", {"group_size": 16, "scale_dtype": "float8_e4m3fn"}),
}


def in_format(name, *batch, axis):
    is_sparse, dtype, options = FORMATS[name]
    w = sparse(*batch, SIZE, SIZE, axis=axis) if is_sparse else array(*batch, SIZE, SIZE)
    return quantized(w, dtype, **{"axis": axis} | options) if dtype else w


def assert_copies_no_weight(program):
    """Room for a few copies of one token is less than the smallest leaf of groups takes."""
    assert 'custom_call_target="jax_mma_launch"' in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 3 * (2 * SIZE)


@pytest.mark.share
@pytest.mark.parametrize("axis", [-2, -1], ids=["w", "w.T"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_scan_over_stacked_layers_copies_no_weight(name, axis):
    def layer(x, w):
        return jax_mma.matmul(x, w if axis == -2 else w.T, backend="mma"), None

    def model(x, layers):
        return jax.lax.scan(layer, x, layers)[0]

    options = {} if compat.SCAN_READS_IN_PLACE else {compat.SCAN_FLAG: True}
    layers = in_format(name, 3, axis=axis)
    assert_copies_no_weight(compiled(model, array(1, SIZE), layers, **options))


@pytest.mark.share
def test_the_flag_for_scans_is_asked_for_exactly_where_xla_needs_it():
    def model(x, layers):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, layers)[0]

    layers = in_format("int4", 3, axis=-2)
    temporary = compiled(model, array(1, SIZE), layers).memory_analysis().temp_size_in_bytes
    assert (temporary < layers.nbytes // 3) == compat.SCAN_READS_IN_PLACE


@pytest.mark.share
@pytest.mark.parametrize("name", ["int4", "mxfp4", "2:4 int4"])
def test_a_weight_that_was_transposed_beforehand_is_not_copied(name):
    w = jax.eval_shape(lambda w: w.T, in_format(name, axis=-1))
    assert_copies_no_weight(compiled(jax_mma.matmul, array(1, SIZE), w))


@pytest.mark.share
def test_an_unaligned_call_pads_only_what_explain_names():
    x, w = array(8, 100), sparse(100, 50)
    padded = {
        result for name, result in operations(compiled(jax_mma.matmul, x, w)) if name == "pad"
    }
    assert {each.replace("1,", "") for each in padded} == {"bf16[8,104]", "u16[7,56]"}
    assert jax_mma.explain(x, w, target="sm_90").passes == (
        "a is copied: padded from 100 to 104 along the contracted axis",
        "b is copied: the padding of its last block is cleared, its indices padded from 50 to 56 "
        "along the free axis",
    )


@pytest.mark.share
def test_a_training_step_runs_all_three_products_on_our_kernels():
    def step(x, w, bias):
        return jax.grad(lambda *each: layer(*each).astype(jnp.float32).sum(), (0, 1, 2))(x, w, bias)

    program = compiled(step, array(256, 512), array(512, 1024), array(1024))
    names = [name for name, _ in operations(program)]
    assert (
        program.as_text().count('custom_call_target="jax_mma_launch"')
        == names.count("custom-call")
        == 3
    )
    assert not {"dot", "transpose", "copy"} & set(names)


@pytest.mark.parametrize(
    ("platform", "kind", "has_kernel"),
    [
        ("cuda", "NVIDIA A100-SXM4-80GB", True),
        ("rocm", "AMD Instinct MI300X", True),
        ("rocm", "AMD Instinct MI250X/MI250", True),
        ("rocm", "AMD Instinct MI308X", True),
        ("rocm", "AMD Radeon RX 9070 XT", True),
        ("rocm", "AMD Radeon AI PRO R9700", True),
        ("rocm", "AMD Radeon RX 9060 XT", True),
        ("rocm", "NVIDIA H100 PCIe", False),
        ("cuda", "Some Future GPU", False),
        ("tpu", "TPU v5", False),
    ],
)
def test_lowering_for_a_device_that_a_mesh_names(platform, kind, has_kernel):
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(kind, None, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(layer).trace(array(256, 512), sparse(512, 256), array(256))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("@jax_mma_launch(" in text, "dot_general" in text) == (has_kernel, not has_kernel)


@pytest.mark.share
def test_equal_layers_share_one_copy_of_the_binary():
    def network(x, w, bias):
        for _ in range(6):
            x = layer(x, w, bias)
        return x

    sharding = SingleDeviceSharding(described_h100s()[0])
    lowered = jax.jit(network, in_shardings=sharding).lower(
        array(8, 256), sparse(256, 256), array(256)
    )
    assert lowered.as_text().count("@jax_mma_launch(") == 1
