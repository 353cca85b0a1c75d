"""Checkpoints of other tools: small ones written here, and those of the makers' own libraries."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save_file

import jax_mma
from jax_mma import Quantized, SparseMatrix
from jax_mma.checkpoint import slabs
from tests.support.oracle import W, X, assert_exact, dtype_named, f64, masked, normal
from tests.support.reference_data import reference_path

INDEX = "model.safetensors.index.json"


def bitmask_layer(dense):
    """As compressed-tensors writes a weight that has exactly two non-zeros in each group."""
    return {
        "p.compressed": dense[dense != 0].reshape(len(dense), -1),
        "p.bitmask": np.packbits(dense != 0, axis=1, bitorder="little"),
        "p.shape": np.int64(dense.shape)[:, None],
    }


LAYER = bitmask_layer(W.astype(np.int8)) | {"p.weight_scale": np.float32([[1], [2]])}


def load_arrays(folder, arrays):
    save_file({k: v for k, v in arrays.items() if v is not None}, folder / "model.safetensors")
    return jax_mma.load(folder)


def write_config(folder, **settings):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))


@pytest.fixture
def sharded(tmp_path):
    """Each tensor of the layer lies in a shard of its own."""
    shards = {name: f"model-0000{i}-of-00004.safetensors" for i, name in enumerate(LAYER, 1)}
    for name, shard in shards.items():
        save_file({name: LAYER[name]}, tmp_path / shard)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": shards}, indent=2))
    return tmp_path


def read_with_the_library(path):
    names = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "I8": "int8"}
    return {
        name: np.frombuffer(each["data"], dtype_named(names[each["dtype"]])).reshape(each["shape"])
        for name, each in deserialize(path.read_bytes())
    }


def test_masked_dense_comes_as_stored():
    folder = reference_path("checkpoints", "masked_dense")
    loaded, expected = jax_mma.load(folder), read_with_the_library(folder / "model.safetensors")
    assert loaded.keys() == expected.keys()
    for name, array in expected.items():
        assert (loaded[name].dtype, loaded[name].shape) == (array.dtype, array.shape)
        assert np.asarray(loaded[name]).tobytes() == array.tobytes()
    for name, axis in [("fp8.weight", -1), ("h.0.mlp.c_fc.weight", -2)]:
        assert_exact(jax_mma.compress(loaded[name], axis).todense(), f64(expected[name]))


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("ct_bitmask_bf16", [jax.Array, jax.Array, SparseMatrix, SparseMatrix]),
        ("ct_bitmask_fp8", [jax.Array, jax.Array, Quantized, Quantized]),
        ("ct_bitmask_int8", [jax.Array, jax.Array, Quantized, Quantized]),
        ("modelopt", [jax.Array, SparseMatrix, jax.Array, jax.Array]),
    ],
)
def test_the_makers_files_give_their_dense_originals(name, kinds):
    folder = reference_path("checkpoints", name)
    expected = read_with_the_library(folder / "expected" / "dense.safetensors")
    for (name, tensor), kind in zip(jax_mma.load(folder).items(), kinds, strict=True):
        assert isinstance(tensor, kind) and tensor.dtype == expected[name].dtype
        scale = f64(expected.get(f"{name}_scale", 1))
        dense = tensor if kind is jax.Array else tensor.todense()
        assert_exact(f64(dense), f64(expected[name]) * scale)


@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_marlin_is_refused_by_name(file):
    with pytest.raises(ValueError, match=r"ct_marlin24_int4_g128.*'marlin-24'"):
        jax_mma.load(reference_path("checkpoints", "ct_marlin24_int4_g128", file))


@pytest.mark.parametrize("depth", [4, 12, 44])
def test_a_bitmask_row_may_end_inside_a_byte(tmp_path, random, depth):
    dense = masked(random, normal(random, (5, depth)), axis=-1)
    [weight] = load_arrays(tmp_path, bitmask_layer(dense)).values()
    assert weight.axis == -1
    assert_exact(weight.todense(), f64(dense), "bfloat16")


@pytest.mark.parametrize("scale", [[2], [[1, 2], [4, 8]]], ids=["tensor", "group"])
def test_scales_of_other_strategies(tmp_path, scale):
    extras = {"p.weight_zero_point": np.int8([0]), "p.input_scale": np.float32([3])}
    loaded = load_arrays(tmp_path, LAYER | extras | {"p.weight_scale": np.float32(scale)})
    assert list(loaded) == ["p.input_scale", "p.weight"]
    assert_exact(loaded["p.weight"].todense(), W * np.repeat(scale, 8 // len(scale), axis=-1))


def test_a_dense_weight_takes_its_scale_only_in_a_quantized_checkpoint(tmp_path):
    arrays = {"q.weight": W.astype(np.int8), "q.weight_scale": np.float32([0.5])}
    assert load_arrays(tmp_path, arrays).keys() == arrays.keys()
    assert_exact(load_arrays(tmp_path, arrays | LAYER)["q.weight"].todense(), W / 2)
    write_config(tmp_path, quant_method="compressed-tensors", format="int-quantized")
    assert_exact(load_arrays(tmp_path, arrays)["q.weight"].todense(), W / 2)


@pytest.mark.parametrize(
    ("last_group", "kind"),
    [([0, 1, 0, 1], SparseMatrix), ([0, 0, 0, 1], SparseMatrix), ([1, 1, 0, 1], jax.Array)],
)
def test_a_modelopt_mask_is_applied(tmp_path, random, monkeypatch, last_group, kind):
    monkeypatch.setattr(slabs, "_SLAB_ELEMENTS", 32)
    mask = masked(random, np.ones((5, 16), bool), axis=-1)
    mask[-1, -4:] = last_group
    weight = np.where(mask, normal(random, mask.shape), np.nan).astype(jnp.bfloat16)
    [loaded] = load_arrays(tmp_path, {"0.weight": weight, "0._weight_mask": mask}).values()
    assert isinstance(loaded, kind)
    dense = loaded if kind is jax.Array else loaded.todense()
    assert_exact(dense, np.where(mask, f64(weight), 0), "bfloat16")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"p.bitmask": np.uint8([[0xA5], [0x3D]])},
            r"'p.bitmask'.*row \[1\] keeps 3 of columns 0:4",
        ),
        ({"p.bitmask": None}, "needs the tensor 'p.bitmask'"),
        ({"p.compressed": None}, "needs the tensor 'p.compressed'"),
        ({"p.shape": np.int64([[2], [16]])}, r"'p.compressed'.*must be int8 of shape \(2, 8\)"),
        ({"p.shape": np.int64([2, 8, 1])}, "'p.shape' must hold a matrix's two sizes"),
        ({"p.weight": W}, "both hold the same weight"),
        ({"p.weight_scale": np.ones((2, 3), "f4")}, "'p.weight_scale'.*does not divide"),
        ({"p.weight_scale": np.ones((1, 2), "f4")}, "'p.weight_scale'.*blocks of rows"),
        ({"p.weight_zero_point": np.int8([0, 3])}, "'p.weight_zero_point'.*Asymmetric"),
        ({"p.weight_g_idx": np.int32([1, 0])}, "'p.weight_g_idx' reorders"),
        ({"p.row_offsets": np.int64([0, 4])}, "'p.row_offsets'.*'sparse-bitmask'"),
        ({"q._weight_mask": W != 0}, "needs the tensor 'q.weight'"),
        ({"q._weight_mask": W[:1] != 0, "q.weight": W}, r"must be bool of shape \(2, 8\)"),
    ],
)
def test_a_faulty_layer_is_named_with_its_file(tmp_path, changes, message):
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{message}"):
        load_arrays(tmp_path, LAYER | changes)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"format": "pack-quantized"}, "pack-quantized"),
        ({"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ({"config_groups": {"group_0": {"format": "marlin-24"}}}, "marlin-24"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unsupported_format_is_named(sharded, settings, name):
    write_config(sharded, **settings)
    with pytest.raises(ValueError, match=rf"config\.json: the format '{name}' is unsupported"):
        jax_mma.load(sharded)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_layer_spread_over_shards_loads_however_the_json_was_saved(sharded, encoding):
    write_config(sharded, format="int-quantized")
    for path in sharded.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    for path in (sharded, sharded / INDEX):
        [(name, weight)] = jax_mma.load(path).items()
        assert name == "p.weight"
        assert_exact(X @ weight.T, [57, 244])


def test_our_own_files_may_be_shards(tmp_path):
    for name in "ab":
        jax_mma.save(tmp_path / name, {name: jax_mma.compress(W.astype("f4"), axis=-1)})
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a:values": "a", "b:values": "b"}}))
    assert [type(each) for each in jax_mma.load(tmp_path).values()] == [SparseMatrix] * 2


def test_a_missing_shard_or_index_is_named(sharded):
    (sharded / "model-00002-of-00004.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"'p.bitmask'.*00002-of-00004.*missing"):
        jax_mma.load(sharded)
    (sharded / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=r"index.*is missing"):
        jax_mma.load(sharded)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {', "index.json is not valid JSON"),
        ("[]", "index.json must hold a JSON object"),
        ("{}", "index.json has no 'weight_map'"),
        ('{"weight_map": {"w": "../other"}}', "'w' has the illegal shard '../other'"),
        ('{"weight_map": {"w": "model-00001-of-00004.safetensors"}}', "00004.*'w' is missing"),
    ],
)
def test_a_faulty_index_is_named(sharded, text, message):
    (sharded / INDEX).write_text(text)
    with pytest.raises(ValueError, match=message):
        jax_mma.load(sharded)


def test_a_tensor_in_two_shards_is_refused(sharded):
    save_file(LAYER, sharded / "model-00001-of-00004.safetensors")
    with pytest.raises(ValueError, match=r"'p.bitmask' lies in two shards"):
        jax_mma.load(sharded)


def test_a_folder_with_several_files_needs_a_choice(tmp_path):
    save_file({"x": X}, tmp_path / "a.safetensors")
    (tmp_path / "._a.safetensors").touch()
    assert list(jax_mma.load(tmp_path)) == ["x"]
    save_file({"x": X}, tmp_path / "b.safetensors")
    with pytest.raises(ValueError, match=r"a\.safetensors, b\.safetensors. Pass the path of one"):
        jax_mma.load(tmp_path)
