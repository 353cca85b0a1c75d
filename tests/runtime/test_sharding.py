"""Sharded products: right results on eight host devices, and the collectives that XLA compiles."""

import re
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mma
from tests.emulator import emulate, launch_count
from tests.support.activations import FUSED
from tests.support.described_gpu import compile_for_gpu, described_h100s, operations
from tests.support.operands import dense, plain, trainable, weight_of
from tests.support.oracle import W, X, assert_exact, f64, masked, small_integers

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
TOKENS, DEPTH, COLUMNS = 16, 256, 64

# The shardings of tokens, weight and result over ("data", "model"), and the collectives they need.
LAYOUTS = {
    "tokens": (P(("data", "model")), P(), P(("data", "model")), set()),
    "columns": (P(), P(None, "model"), P(None, "model"), set()),
    "tokens and columns": (P("data"), P(None, "model"), P("data", "model"), set()),
    "depth": (P(None, "model"), P("model"), P(), {"all-reduce"}),
    "depth of the weight alone": (P(), P("model"), P(), {"all-reduce"}),
    "depth, scattered": (P("data", "model"), P("model"), P("data", "model"), {"reduce-scatter"}),
    "fsdp": (P("data"), P("data"), P("data"), {"all-gather"}),
    "fsdp and columns": (P("data"), P("data", "model"), P("data", "model"), {"all-gather"}),
    "fsdp and depth": (
        P("data", "model"),
        P("model", "data"),
        P("data"),
        {"all-gather", "all-reduce"},
    ),
}


def mesh_of(axis_type, devices=None):
    types = axis_type if isinstance(axis_type, tuple) else (axis_type,) * 2
    devices = np.reshape(devices or jax.devices("cpu"), (2, 4))
    return Mesh(devices, ("data", "model"), axis_types=types)


def placed(tree, mesh, spec):
    shardings = jax_mma.shardings(tree, NamedSharding(mesh, spec))
    if mesh.devices.flat[0].platform == "cpu":
        return jax.device_put(tree, shardings)
    return jax.tree.map(
        lambda leaf, each: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=each),
        tree,
        shardings,
    )


def collectives(compiled):
    found = ((name.removesuffix("-start"), result) for name, result in operations(compiled))
    return [(name, result) for name, result in found if name in COLLECTIVES]


def sharded_layer(mesh, result_spec):
    options = {"out_sharding": result_spec} if mesh.explicit_axes else {}

    @partial(jax.jit, out_shardings=NamedSharding(mesh, result_spec))
    def layer(x, w, bias):
        return jax_mma.matmul(x, w, bias=bias, activation=jax.nn.relu, **options)

    return layer


def check_collectives(compiled, expected):
    found = collectives(compiled)
    assert {name for name, _ in found} == expected
    sums = [result for name, result in found if name != "all-gather"]
    assert len(sums) <= 1
    assert all("f32" in result for result in sums), "partial sums travel unrounded"
    return [result for name, result in found if name == "all-gather"]


@pytest.mark.sampled
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "emulated"),
    [("sparse", False), ("sparse groups", True), ("dense", True), ("channel scales", False)],
)
def test_layouts(random, kind, emulated, layout, axis_type):
    mesh, (x_spec, w_spec, result_spec, expected) = mesh_of(axis_type), LAYOUTS[layout]
    x, w = (
        jnp.asarray(small_integers(random, (TOKENS, DEPTH))),
        weight_of(kind, random, (DEPTH, COLUMNS)),
    )
    bias = jnp.arange(COLUMNS, dtype=jnp.float32)
    arguments = placed(x, mesh, x_spec), placed(w, mesh, w_spec), placed(bias, mesh, P())
    with emulate("sm_90") if emulated else nullcontext(), jax.set_mesh(mesh):
        layer, launches = sharded_layer(mesh, result_spec), launch_count()
        compiled, result = layer.lower(*arguments).compile(), layer(*arguments)
    assert_exact(result, plain(x, w, bias=bias, activation=jax.nn.relu))
    assert launch_count() - launches == 8 * emulated
    gathered = check_collectives(compiled, expected)
    if "sparse" in kind:
        assert not any(re.search(rf"\[(\d+,)?{DEPTH},", each) for each in gathered), (
            "FSDP moves the compressed form"
        )


@pytest.mark.share
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_on_described_gpus(random, layout, axis_type):
    mesh, (x_spec, w_spec, result_spec, expected) = (
        mesh_of(axis_type, described_h100s()),
        LAYOUTS[layout],
    )
    x, w = jnp.zeros((TOKENS, DEPTH), jnp.bfloat16), weight_of("sparse", random, (DEPTH, COLUMNS))
    arguments = placed(x, mesh, x_spec), placed(w, mesh, w_spec), placed(x[0, :COLUMNS], mesh, P())
    with jax.set_mesh(mesh):
        compiled = compile_for_gpu(sharded_layer(mesh, result_spec).lower(*arguments))
    assert not any(f"{DEPTH}," in each for each in check_collectives(compiled, expected))

    # The kernel is planned for what one device computes.
    [shape] = [result for name, result in operations(compiled) if name == "custom-call"]
    rows = TOKENS // {None: 1, "data": 2, ("data", "model"): 8}[[*x_spec, None][0]]
    columns = COLUMNS // (4 if [*w_spec, None, None][1] == "model" else 1)
    assert shape.endswith(f"{rows},{columns}]")


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_integer_partial_sums_travel_as_int32(random, axis_type):
    mesh = mesh_of(axis_type)
    x, w = (
        small_integers(random, (8, 128), "int8"),
        masked(random, small_integers(random, (128, 8), "int8")),
    )
    arguments = (
        placed(jnp.asarray(x), mesh, P(None, "model")),
        placed(jax_mma.compress(w), mesh, P("model")),
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(partial(jax_mma.matmul, alpha=0.5)).lower(*arguments).compile()
    assert collectives(compiled) == [("all-reduce", "s32[8,8]")]
    assert_exact(compiled(*arguments), f64(x) @ f64(w) / 2)


@pytest.mark.sampled
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT, (AUTO, EXPLICIT), (EXPLICIT, AUTO)])
@pytest.mark.parametrize("layout", ["tokens and columns", "depth", "fsdp", "fsdp and depth"])
@pytest.mark.parametrize("kind", ["sparse", "sparse groups", "channel scales"])
def test_gradients(random, kind, layout, axis_type):
    mesh, (x_spec, w_spec, _, _) = mesh_of(axis_type), LAYOUTS[layout]
    x, w = (
        jnp.asarray(small_integers(random, (TOKENS, DEPTH))),
        weight_of(kind, random, (DEPTH, COLUMNS)),
    )
    bias = jnp.arange(COLUMNS, dtype=jnp.float32) + 0.125

    def gradients(matmul, x, w, bias):
        leaf, rebuild = trainable(w)

        def loss(x, leaf, bias):
            return (
                matmul(x, rebuild(leaf), bias=bias, activation=jax.nn.relu)
                .astype(jnp.float32)
                .sum()
            )

        return jax.grad(loss, (0, 1, 2))(x, leaf, bias)

    arguments = placed(x, mesh, x_spec), placed(w, mesh, w_spec), placed(bias, mesh, P())
    with jax.set_mesh(mesh):
        actual = jax.jit(partial(gradients, jax_mma.matmul))(*arguments)
    for each, expected in zip(actual, gradients(plain, x, w, bias), strict=True):
        assert_exact(each, f64(expected))


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize("with_set_mesh", [False, True])
@pytest.mark.parametrize("backend_name", ["auto", "xla"])
def test_eager_calls_with_a_bare_spec_and_k_of_576(random, axis_type, with_set_mesh, backend_name):
    mesh = mesh_of(axis_type)
    x, w = small_integers(random, (4, 576)), weight_of("sparse", random, (576, 8))
    sharded = jax.device_put(w, NamedSharding(mesh, P("model", "data")))
    assert sharded.values.addressable_shards[0].data.shape == (9, 4, 8)
    with jax.set_mesh(mesh) if with_set_mesh else nullcontext():
        assert_exact(
            jax_mma.matmul(x, sharded, bias=1.0, backend=backend_name), plain(x, w, bias=1)
        )
        assert_exact(sharded.todense(), dense(w))


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize("spec", [P("model"), P(None, "model")])
def test_a_sharded_call_can_be_mapped(axis_type, spec):
    mesh = mesh_of(axis_type)
    weights = jax_mma.compress(jnp.asarray(np.tile([W, 2 * W], (2, 2, 1)), jnp.bfloat16), axis=-1)
    with jax.set_mesh(mesh):
        result = jax.jit(jax.vmap(lambda w: w @ jnp.asarray(X, jnp.bfloat16)))(
            placed(weights, mesh, spec)
        )
    assert_exact(result, np.tile([[57, 122], [114, 244]], (2, 2)))


def test_dot_general_can_put_off_its_sum_over_devices(random):
    mesh, x = mesh_of(EXPLICIT), small_integers(random, (TOKENS, DEPTH), "float32")
    numbers = (((1,), (0,)), ((), ()))

    @jax.jit
    def forward(x, w):
        sums = jax_mma.dot_general(x, w, numbers, out_sharding=P(unreduced={"model"}))
        return jax.reshard(sums, P())

    @jax.jit
    @partial(jax.grad, argnums=1)
    def backward(x, w):
        return jax_mma.dot_general(x, jax.reshard(w, P(reduced={"data"})), numbers).sum()

    with jax.set_mesh(mesh):
        result = forward(placed(x, mesh, P(None, "model")), placed(x.T, mesh, P("model")))
        gradient = backward(placed(x, mesh, P("data")), placed(x.T, mesh, P()))
    assert_exact(result, f64(x) @ f64(x).T)
    assert_exact(gradient, f64(x).T @ np.ones((TOKENS, TOKENS)))


def test_an_unreduced_operand_is_refused():
    """Each device would add the bias to its part of the sum."""

    @jax.jit
    @partial(jax.shard_map, in_specs=P("data"), out_specs=P())
    def layer(x):
        part = jax.lax.pcast(x, "data", to="unreduced")
        return jax.lax.psum(jax_mma.matmul(part, jnp.ones((8, 8)), bias=1.0), "data")

    with jax.set_mesh(mesh := mesh_of(EXPLICIT)), pytest.raises(ValueError, match="psum"):
        layer(placed(np.ones((8, 8), np.float32), mesh, P("data")))


def test_fewer_heads_than_devices(random):
    """The reshape leaves half of a mesh axis on the heads, and the other half on the tokens."""
    mesh = mesh_of(AUTO)
    x, w = small_integers(random, (2 * TOKENS, DEPTH)), weight_of("sparse", random, (2, DEPTH, 8))

    def per_head(matmul, x, w):
        return matmul(x.reshape(2, TOKENS, DEPTH), w)

    with jax.set_mesh(mesh):
        ours = jax.jit(partial(per_head, jax_mma.matmul))
        result = ours(placed(x, mesh, P("model")), placed(w, mesh, P()))
    assert_exact(result, per_head(plain, x, w))


@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize("emulated", [False, True])
def test_inside_shard_map(random, check_vma, emulated):
    mesh = mesh_of(EXPLICIT)
    x, w = (
        jnp.asarray(small_integers(random, (TOKENS, DEPTH))),
        weight_of("sparse groups", random, (DEPTH, COLUMNS)),
    )
    specs = (P("data"), jax_mma.shardings(w, P(None, "model")))

    def loss(matmul, x, w):
        return matmul(x, w, bias=0.125, activation=jax.nn.relu).astype(jnp.float32).sum()

    @partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=check_vma)
    def total(x, w):
        return jax.lax.psum(
            loss(partial(jax_mma.matmul, preferred_element_type="float32"), x, w), mesh.axis_names
        )

    with emulate("sm_90") if emulated else nullcontext(), jax.set_mesh(mesh):
        arguments = placed(x, mesh, P("data")), placed(w, mesh, P(None, "model"))
        value, gradient = jax.jit(jax.value_and_grad(total))(*arguments)
        assert jax.jit(total)(*arguments) == value
    expected_value, expected_gradient = jax.value_and_grad(partial(loss, plain))(x, w)
    assert value == expected_value
    np.testing.assert_allclose(
        f64(gradient), f64(expected_gradient), atol=2.0**-7 * np.abs(f64(expected_gradient)).max()
    )


@pytest.mark.sampled
@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("name", FUSED)
def test_activations_stay_fused_on_a_mesh(name, manual):
    mesh = mesh_of(EXPLICIT)
    layer = partial(jax_mma.matmul, bias=1.0, activation=FUSED[name])
    if manual:
        layer = jax.shard_map(layer, in_specs=(P("data"), P()), out_specs=P("data"))
    with jax.set_mesh(mesh):
        x, w = placed(np.ones((8, 8), np.float32), mesh, P("data")), jnp.ones((8, 8))
        program = jax.make_jaxpr(layer)(x, w).jaxpr
        gradient = jax.eval_shape(jax.grad(lambda x: jax.jit(layer)(x, w).sum()), x)
    program = program.eqns[-1].params["jaxpr"] if manual else program
    assert program.eqns[-1].primitive.name == "jax_mma_matmul"
    assert gradient.sharding.spec == P("data", None)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize(("manual", "free"), [("data", "model"), ("model", "data")])
@pytest.mark.parametrize("along_depth", [False, True])
def test_inside_a_partly_manual_shard_map(random, axis_type, manual, free, along_depth):
    mesh = mesh_of(axis_type)
    x = jnp.asarray(small_integers(random, (TOKENS, DEPTH)))
    w = weight_of("sparse", random, (DEPTH, COLUMNS))
    specs = {"in_specs": (P(manual), P()), "out_specs": P(manual)}
    layer = jax.shard_map(jax_mma.matmul, axis_names={manual}, **specs)
    arguments = (
        placed(x, mesh, P(manual)),
        placed(w, mesh, P(free) if along_depth else P(None, free)),
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(layer).lower(*arguments).compile()
    assert_exact(compiled(*arguments), plain(x, w))
    if axis_type is AUTO or jax.__version_info__ >= (0, 11):  # before, shard_map itself gathers
        check_collectives(compiled, {"all-reduce"} if along_depth else set())


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize("spec", [P("model", "data"), P("data", "model")])
@pytest.mark.parametrize(
    ("prepare", "needed"),
    [
        (jax_mma.prune, set()),
        (lambda w: jax_mma.quantize(jax_mma.prune(w), "int4", group_size=64), set()),
        (lambda w: jax_mma.quantize(w, "float6_e2m3fn", group_size=32), set()),
        (lambda w: jax_mma.quantize(w, "int8"), {"all-reduce"}),  # of each channel's largest value
    ],
    ids=["prune", "sparse groups", "fp6", "channel scales"],
)
def test_preparing_a_sharded_weight_adds_no_needless_collective(
    random, prepare, needed, spec, axis_type
):
    mesh, w = mesh_of(axis_type), jnp.asarray(random.standard_normal((DEPTH, COLUMNS)), jnp.float32)
    with jax.set_mesh(mesh):
        compiled = jax.jit(prepare).lower(placed(w, mesh, spec)).compile()
        result = compiled(placed(w, mesh, spec))
    assert {name for name, _ in collectives(compiled)} == needed
    wanted = jax_mma.shardings(result, NamedSharding(mesh, spec))
    for leaf, sharding, expected in zip(
        *map(jax.tree.leaves, (result, wanted, prepare(w))), strict=True
    ):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
        assert_exact(leaf, f64(expected))


def test_shardings_follow_the_logical_axes(random):
    w = jax_mma.quantize(
        jax_mma.prune(small_integers(random, (2, 8, 64)), axis=-1), "int8", axis=-1
    )
    specs = jax_mma.shardings(w, P(None, "data", "model"))
    assert specs.values.values == P(None, "model", "data", None)
    assert specs.values.indices == P(None, "model", "data")
    assert specs.scale == P(None, "data", None)


@pytest.mark.parametrize("k", [48, 120])
def test_a_split_that_the_format_cannot_hold_is_refused(random, k):
    w = jax_mma.prune(small_integers(random, (k, 8)))
    with pytest.raises(ValueError, match="whole blocks"):
        jax_mma.shardings(w, NamedSharding(mesh_of(AUTO), P("model")))


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize(("depth", "w_spec"), [(48, P()), (120, P("model"))])
def test_a_split_that_the_format_cannot_hold_is_resharded(random, axis_type, depth, w_spec):
    """The second weight's eight blocks divide over four devices, but not as the tokens' 120 do."""
    mesh = mesh_of(axis_type)
    x, w = jnp.asarray(small_integers(random, (4, depth))), weight_of("sparse", random, (depth, 8))
    with jax.set_mesh(mesh):
        result = jax.jit(jax_mma.matmul)(
            placed(x, mesh, P(None, "model")), jax.device_put(w, w_spec)
        )
    assert_exact(result, plain(x, w))


def test_an_explicit_mesh_lowers_and_exports_without_devices(random):
    mesh, w = mesh_of(EXPLICIT), weight_of("sparse", random, (DEPTH, COLUMNS))
    x = jnp.asarray(small_integers(random, (TOKENS, DEPTH)))
    arguments = placed(x, mesh, P(None, "model")), placed(w, mesh, P("model"))
    abstract = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=jax.typeof(leaf).sharding
        ),
        arguments,
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        exported = jax.export.export(
            jax.jit(jax_mma.matmul), platforms=["cpu"], disabled_checks=jax_mma.export_checks()
        )(*abstract)
    with jax.set_mesh(mesh):
        assert_exact(exported.call(*arguments), plain(x, w))


def test_the_first_use_proof_runs_under_a_mesh(random, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_MMA_CACHE_DIR", str(tmp_path))
    x = jnp.asarray(small_integers(random, (TOKENS, DEPTH)))
    for axis_type, columns in ((AUTO, 32), (EXPLICIT, 2048)):
        mesh, w = mesh_of(axis_type), weight_of("sparse", random, (DEPTH, columns))
        launches = launch_count()
        with emulate("sm_80" if axis_type is AUTO else "sm_90", prove=True), jax.set_mesh(mesh):
            result = jax.jit(jax_mma.matmul)(
                placed(x, mesh, P("data")), placed(w, mesh, P(None, "model"))
            )
        assert_exact(result, plain(x, w))
        assert launch_count() - launches == 8 + 1


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize(
    ("k", "block", "extras"),
    [(384, (128, 1), {}), (320, (128, 24), {"zero_point": 1}), (384, (128, 1), {"permuted": True})],
)
@pytest.mark.parametrize("spec", [P("model"), P("data", "model")])
def test_shards_that_cut_groups_gather_no_weight(random, axis_type, k, block, extras, spec):
    mesh, groups = mesh_of(axis_type), (-(-k // block[0]), -(-COLUMNS // block[1]))
    w = jax_mma.Quantized(
        small_integers(random, (k, COLUMNS), "int8"),
        np.float32(2.0 ** random.integers(-2, 3, groups)),
        extras.get("zero_point"),
        block_shape=block,
        permutation=random.permutation(k)[:, None] if "permuted" in extras else None,
    )
    x = small_integers(random, (TOKENS, k), "float32")
    expected = f64(x) @ f64(w.todense())
    with jax.set_mesh(mesh):
        operands = placed(x, mesh, P(None, spec[0])), placed(w, mesh, spec)
        compiled = jax.jit(jax_mma.matmul).lower(*operands).compile()
        assert_exact(compiled(*operands), expected)
    moved = [result for name, result in collectives(compiled) if name != "all-reduce"]
    assert not any(re.match(rf"s8|\w+\[\d\d\d,({COLUMNS}|{COLUMNS // 4})]", each) for each in moved)
