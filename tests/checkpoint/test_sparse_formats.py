"""2:4 checkpoints of other tools: small ones written here, and those of the makers' libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import deserialize

import jax_mma
from jax_mma import Quantized, SparseMatrix
from jax_mma.checkpoint import packing
from tests.support.checkpoints import bitmask_layer, write_config, write_tensors
from tests.support.oracle import W, assert_exact, dtype_named, f64, masked, normal
from tests.support.reference_data import reference_path

LAYER = bitmask_layer(W.astype(np.int8)) | {"p.weight_scale": np.float32([[1], [2]])}


def load_arrays(folder, arrays):
    write_tensors(folder / "model.safetensors", arrays)
    return jax_mma.load(folder)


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
    with pytest.raises(ValueError, match="no config says what its weight_scale mean"):
        load_arrays(tmp_path, arrays)
    assert_exact(load_arrays(tmp_path, arrays | LAYER)["q.weight"].todense(), W / 2)
    write_config(tmp_path, {"quant_method": "compressed-tensors", "format": "int-quantized"})
    assert_exact(load_arrays(tmp_path, arrays)["q.weight"].todense(), W / 2)


@pytest.mark.parametrize(
    ("last_group", "kind"),
    [([0, 1, 0, 1], SparseMatrix), ([0, 0, 0, 1], SparseMatrix), ([1, 1, 0, 1], jax.Array)],
)
def test_a_modelopt_mask_is_applied(tmp_path, random, monkeypatch, last_group, kind):
    monkeypatch.setattr(packing, "_SLAB_BYTES", 32)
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
        ({"p.compressed": None}, "belongs to a weight that is missing"),
        ({"p.shape": np.int64([[2], [16]])}, r"'p.compressed'.*must be int8 of shape \(2, 8\)"),
        ({"p.shape": np.int64([2, 8, 1])}, "'p.shape' must hold a matrix's two sizes"),
        ({"p.weight": W}, "both hold the same weight"),
        ({"p.weight_scale": np.ones((2, 3), "f4")}, "'p.weight_scale'.*has shape"),
        ({"p.weight_scale": np.ones((1, 2), "f4")}, "'p.weight_scale'.*has shape"),
        ({"p.weight_zero_point": np.int8([0, 3])}, "'p.weight_zero_point'.*With 2:4"),
        (
            {"p.weight_g_idx": np.int32([1, 0] * 4), "p.weight_scale": np.ones((2, 2), "f4")},
            "reorders",
        ),
        ({"p.compressed": np.ones((2, 4), "f2")}, "the weight or codes"),
        ({"p.row_offsets": np.int64([0, 4])}, "'p.row_offsets'.*'sparse-bitmask'"),
        ({"q._weight_mask": W != 0}, "needs the tensor 'q.weight'"),
        ({"q._weight_mask": W[:1] != 0, "q.weight": W}, r"must be bool of shape \(2, 8\)"),
    ],
)
def test_a_faulty_layer_is_named_with_its_file(tmp_path, changes, message):
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{message}"):
        load_arrays(tmp_path, LAYER | changes)


def test_an_empty_matrix_of_any_width_takes_no_memory(tmp_path):
    arrays = {"p.compressed": np.ones((0, 2**35), "f2"), "p.bitmask": np.ones((0, 2**33), "u1")}
    [weight] = load_arrays(tmp_path, arrays | {"p.shape": np.int64([0, 2**36])}).values()
    assert weight.shape == (0, 2**36)
