"""Stock layers and tools of other libraries, on compressed weights."""

import subprocess
import sys
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import jax_mma
from jax_mma import Quantized, SparseMatrix, rewrite
from tests.support.jaxprs import products
from tests.support.oracle import assert_exact, f64, normal
from tests.support.paths import ORBAX_CHECKPOINT
from tests.support.stored_matrices import stored_matrices

WIDTH = 32
TOKENS = np.array([[3, 0, 7, 7], [1, 9, 2, 4]])


def int4(w, axis):
    return jax_mma.quantize(w, jnp.uint4, axis, group_size=16, symmetric=False)


formats = pytest.mark.parametrize(
    "method", [int4, pytest.param(jax_mma.prune, marks=pytest.mark.sweep)], ids=["int4", "2:4"]
)


def is_matrix(node):
    return isinstance(node, SparseMatrix | Quantized)


def compressed(tree, method, axes):
    """`axes` has the contracted axes of each weight, by a part of its path. The first fits."""

    def of_leaf(path, leaf):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return next((method(leaf, axis) for part, axis in axes.items() if part in name), leaf)

    return jax.tree.map_with_path(of_leaf, tree)


def expanded(tree):
    return jax.tree.map(lambda x: x.todense() if is_matrix(x) else x, tree, is_leaf=is_matrix)


def assert_close(actual, expected):
    check = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(check, actual, expected)


def assert_runs_compressed(f, params, *arguments, count):
    """It has so many products on compressed weights, and gives what the expanded ones do."""
    assert len(products(rewrite(f), params, *arguments)) == count
    assert_close(jax.jit(rewrite(f))(params, *arguments), jax.jit(f)(expanded(params), *arguments))


def call(model, *arguments):
    return model(*arguments)


# Attention's kernels are [layer, model, heads, depth] and [layer, heads, depth, model].
TRANSFORMER_AXES = {"embedding": -1, "out.kernel": (1, 2), "kernel": 1}


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        return x + nn.gelu(nn.Dense(WIDTH)(x)), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        table = nn.Embed(10, WIDTH)
        layers = nn.scan(
            nn.remat(LinenBlock), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return table.attend(layers()(table(tokens), None)[0])


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x += self.attention(x)
        return x + nnx.gelu(self.linear(x))


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Embed(10, WIDTH, rngs=rngs)
        self.layers = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(rngs(), 2))

    def __call__(self, tokens):
        layers = nnx.scan(nnx.remat(call), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return self.table.attend(layers(self.layers, self.table(tokens)))


def random_like(abstract, random):
    return jax.tree.map(
        lambda leaf: jnp.asarray(normal(random, leaf.shape, "float32")) / 8, abstract
    )


@formats
def test_a_scanned_linen_transformer(random, method):
    model = LinenModel()
    dense = random_like(jax.eval_shape(model.init, jax.random.key(0), TOKENS), random)
    assert_runs_compressed(
        model.apply, compressed(dense, method, TRANSFORMER_AXES), TOKENS, count=6
    )


@formats
def test_a_scanned_nnx_transformer(random, method):
    dense = random_like(nnx.eval_shape(lambda: NnxModel(nnx.Rngs(0))), random)
    model = compressed(dense, method, TRANSFORMER_AXES)
    assert_runs_compressed(call, model, TOKENS, count=6)


def test_nnx_transformations_go_inside_or_outside(random):
    model, x = nnx.Linear(WIDTH, 8, rngs=nnx.Rngs(0)), normal(random, (3, WIDTH), "float32")
    model.kernel.set_value(int4(model.kernel[...], 0))
    graph, state = nnx.split(model)
    expected = expanded(model)(x)
    assert_close(nnx.jit(rewrite(call))(model, x), expected)
    assert_close(rewrite(nnx.jit(call))(model, x), expected)
    assert_close(rewrite(lambda state: nnx.merge(graph, state)(x))(state), expected)
    with pytest.raises(TypeError, match=r"Pass it as an argument to `jax_mma\.rewrite"):
        model(x)


STATEFUL_CALLS = {
    "argument": lambda model, x: rewrite(lambda model: model(x))(model),
    "module": lambda model, x: rewrite(model)(x),
    "method": lambda model, x: rewrite(partial(model.__call__, x))(),
    "inner jit": rewrite(nnx.jit(lambda model, x: model(x))),
    "outer jit": nnx.jit(lambda model, x: rewrite(model)(x)),
}


@pytest.mark.parametrize("call", STATEFUL_CALLS)
def test_an_nnx_model_gets_its_new_state_and_keeps_its_compressed_weights(call, random):
    rngs, x = nnx.Rngs(0), normal(random, (3, WIDTH), "float32")
    layers = (
        nnx.Linear(WIDTH, 8, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    model = compressed(nnx.Sequential(*layers), int4, {"kernel": 0})
    dense, structure = expanded(model), jax.tree.structure(model)
    for _ in range(2):
        assert_close(STATEFUL_CALLS[call](model, x), dense(x))
    assert jax.tree.structure(model) == structure
    assert_close(model.layers[1], dense.layers[1])


@pytest.mark.share
@formats
def test_linen_sharding_annotations(random, method):
    """The annotation has three axes, and the leaves have other ones."""
    initializer = nn.with_partitioning(nn.initializers.lecun_normal(), ("data", "model", None))
    layer = nn.Einsum((64, 2, 8), "tm,mhd->thd", kernel_init=initializer)
    x = normal(random, (4, 64), "float32")
    params = compressed(layer.init(jax.random.key(0), x), method, {"kernel": 0})
    expected = layer.apply(expanded(params), x)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    with jax.set_mesh(mesh):
        params = jax.device_put(params, jax_mma.shardings(params, nn.get_sharding(params, mesh)))
        assert params["params"]["kernel"].value.sharding.spec == P("data", "model", None)
        assert_close(jax.jit(rewrite(layer.apply))(params, x), expected)


@pytest.mark.share
@formats
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_an_abstract_nnx_model_is_restored_into_its_annotated_shards(
    tmp_path, random, method, axis_type
):
    def build():
        initializer = nnx.with_partitioning(nnx.initializers.normal(), ("model", None))
        table = nnx.Embed(10, WIDTH, embedding_init=initializer, rngs=nnx.Rngs(0))
        return compressed(table, method, {"embedding": -1})

    mesh, x = jax.make_mesh((2,), ("model",), (axis_type,)), normal(random, (3, WIDTH), "float32")
    with jax.set_mesh(mesh), ocp.StandardCheckpointer() as checkpointer:
        original = nnx.jit(build)()
        checkpointer.save(tmp_path / "model", nnx.state(original))
        graph, abstract = nnx.split(nnx.eval_shape(build))
        shardings = jax_mma.shardings(abstract, nnx.get_named_sharding(abstract, mesh))
        target = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), abstract, shardings)
        model = nnx.merge(graph, checkpointer.restore(tmp_path / "model", target))
        assert model.embedding.sharding.spec == P("model", None)
        result = nnx.jit(rewrite(nnx.Embed.attend))(model, x)
        assert_close(result, x @ f64(original.embedding.todense()).T)


def test_a_split_that_fits_no_leaf_names_the_weight():
    params = {"layer": {"kernel": jax_mma.prune(jnp.ones((20, 4))), "bias": jnp.ones(4)}}
    assert jax_mma.shardings(params, None)["layer"] == {"kernel": None, "bias": None}
    with pytest.raises(ValueError, match=r"Cannot shard 'layer\.kernel'.* whole blocks"):
        jax_mma.shardings(params, {"layer": P("x")})


@pytest.mark.share
@formats
def test_equinox_layers(random, method):
    first, second, third = jax.random.split(jax.random.key(0), 3)
    dense = (
        eqx.nn.Embedding(10, WIDTH, key=first),
        eqx.nn.MultiheadAttention(2, WIDTH, key=second),
        eqx.nn.MLP(WIDTH, 8, WIDTH, 1, jax.nn.gelu, key=third),
    )

    @partial(jax.vmap, in_axes=(None, 0))
    def forward(model, tokens):
        table, attention, mlp = model
        x = jax.vmap(table)(tokens)
        return jax.vmap(mlp)(attention(x, x, x))

    model = compressed(dense, method, {"weight": -1})
    assert len(products(lambda: rewrite(forward)(model, TOKENS))) == 6
    result = eqx.filter_jit(rewrite(forward))(model, TOKENS)
    assert_close(result, eqx.filter_jit(forward)(expanded(model), TOKENS))


@pytest.mark.share
def test_orbax_restores_the_committed_checkpoint_and_a_new_one(tmp_path):
    """The committed one was written when the leaves were settled. Never write it again."""
    expected = stored_matrices()
    matrices = {name: matrix for name, (matrix, _) in expected.items()}
    target = jax.tree.map(ocp.utils.to_shape_dtype_struct, matrices)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "new", matrices)
        for path in (ORBAX_CHECKPOINT, tmp_path / "new"):
            for name, matrix in checkpointer.restore(path, target).items():
                assert_exact(matrix.todense(), expected[name][1])


def test_orbax_does_not_restore_4_bit_values_transposed(tmp_path, random):
    w = jax_mma.quantize(normal(random, (8, 8)), jnp.int4, axis=None).T
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "w", {"w": w})
        with pytest.raises(ValueError, match="transposed_values"):
            checkpointer.restore(tmp_path / "w", {"w": w.repacked()})


_RUN_EXPORTED = """
import sys, jax, jax_mma, numpy
from pathlib import Path
jax_mma.export_checks()
folder = Path(sys.argv[1])
tensors = jax_mma.load(folder)
exported = jax.export.deserialize((folder / "program").read_bytes())
x = tensors.pop("x")
numpy.save(folder / "result", exported.call(tensors, x))
"""


@pytest.mark.share
def test_a_serialized_program_takes_new_weights_in_another_process(tmp_path, random):
    def f(params, x):
        heads = jax.nn.relu(jnp.einsum("tm,mhd->thd", x, params["up"]))
        return jnp.einsum("thd,hdm->tm", heads, params["down"])

    x = normal(random, (3, WIDTH), "float32")
    params = {
        "up": int4(normal(random, (WIDTH, 2, 8), "float32"), 0),
        "down": jax_mma.prune(normal(random, (2, 8, WIDTH), "float32"), (0, 1)),
    }
    export = jax.export.export(jax.jit(rewrite(f)), disabled_checks=jax_mma.export_checks())
    (tmp_path / "program").write_bytes(export(jax.eval_shape(lambda: params), x).serialize())
    jax_mma.save(tmp_path / "tensors.safetensors", params | {"x": x})
    subprocess.run([sys.executable, "-c", _RUN_EXPORTED, tmp_path], check=True)
    assert_close(np.load(tmp_path / "result.npy"), f(expanded(params), x))


class Adapted(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, rngs=rngs)
        self.second = nnx.LoRALinear(WIDTH, 8, lora_rank=2, rngs=rngs)

    def __call__(self, x):
        return self.second(nnx.gelu(self.first(x)))


def assert_same_matrices(actual, expected):
    def leaves(tree):
        return jax.tree.leaves([x for x in jax.tree.leaves(tree, is_matrix) if is_matrix(x)])

    assert leaves(expected)
    jax.tree.map(np.testing.assert_array_equal, leaves(actual), leaves(expected))


@pytest.mark.share
@formats
def test_lora_with_nnx_learns_as_on_the_expanded_model_and_leaves_the_rest_alone(random, method):
    x = normal(random, (4, WIDTH), "float32")
    frozen = compressed(Adapted(nnx.Rngs(0)), method, {"kernel": 0})

    @nnx.jit
    def step(model, optimizer):
        loss = rewrite(lambda model: jnp.mean(model(x) ** 2))
        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model))

    def trained(model):
        descent = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.5))
        optimizer = nnx.Optimizer(model, descent, wrt=nnx.LoRAParam)
        for _ in range(2):
            step(model, optimizer)
        return model

    model = trained(nnx.clone(frozen))
    assert np.any(model.first.lora.lora_b[...])
    assert_close(expanded(model), trained(expanded(frozen)))
    assert_same_matrices(model, frozen)


@pytest.mark.share
def test_lora_with_an_equinox_filter_leaves_the_scales_alone(random):
    """The optimizer decays every float that it gets."""
    x, a, b, w = (normal(random, shape, "float32") for shape in [(4, 32), (32, 2), (2, 8), (32, 8)])
    params = {"w": int4(w, 0), "a": jnp.asarray(a), "b": jnp.asarray(b)}
    adapter, frozen = eqx.partition(params, eqx.is_inexact_array, is_leaf=is_matrix)
    loss = rewrite(lambda p: jnp.mean((x @ p["w"] + x @ p["a"] @ p["b"]) ** 2))
    optimizer = optax.adamw(0.1)

    @jax.jit
    def step(adapter, frozen):
        def whole(adapter):
            return eqx.combine(adapter, frozen, is_leaf=is_matrix)

        gradients = jax.grad(lambda adapter: loss(whole(adapter)))(adapter)
        updates, _ = optimizer.update(gradients, optimizer.init(adapter), adapter)
        return whole(optax.apply_updates(adapter, updates))

    stepped = step(adapter, frozen)
    assert loss(stepped) < loss(params)
    assert_same_matrices(stepped, params)
