"""Finding a checkpoint's tensors and config: a file, an index and a folder agree."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.support.checkpoints import (
    E4M3,
    INDEX,
    WRITERS,
    bitmask_layer,
    ct_config,
    write_config,
    write_shards,
    write_tensors,
)
from tests.support.oracle import W, X, assert_exact

FILE = "model.safetensors"
LAYER = {"p.weight": W.astype(E4M3), "p.weight_scale": np.float32([[0.5], [0.25]])}
CONFIG = ct_config("float-quantized", (1, 8), W.shape, type="float", num_bits=8)
UNSCALED, SCALED = [57, 122], [28.5, 30.5]


def assert_product(path, expected):
    [(name, weight)] = jax_mma.load(path).items()
    assert name == "p.weight"
    assert_exact(jnp.asarray(X, jnp.float32) @ weight.T, expected)


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def shards(tmp_path):
    write_config(tmp_path, CONFIG)
    return write_shards(tmp_path, LAYER)


@pytest.mark.parametrize("write", [write_tensors, jax_mma.save])
@pytest.mark.parametrize("file", [FILE, "weights.safetensors"])
@pytest.mark.parametrize(
    "config",
    [
        {"quantization_config": CONFIG},
        {"text_config": {"quantization_config": CONFIG}},
        {"compression_config": {"quantization_config": CONFIG}},
    ],
)
def test_the_scale_applies_wherever_the_config_lies(tmp_path, write, file, config):
    write(tmp_path / file, LAYER)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_product(tmp_path, SCALED)
    assert_product(tmp_path / file, SCALED)
    write_index(tmp_path, dict.fromkeys(LAYER, file))
    assert_product(tmp_path / INDEX, SCALED)


def test_modelopt_may_have_only_its_own_config(tmp_path):
    write_tensors(tmp_path / FILE, LAYER | {"p.weight_scale": np.float32(0.5)})
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert_product(tmp_path, [28.5, 61])


def test_a_shard_gives_its_layers_whole(tmp_path, shards, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (".", INDEX, shards["p.weight"].name):
        assert_product(path, SCALED)
    assert jax_mma.load(shards["p.weight_scale"]) == {}


def test_a_shard_needs_only_the_shards_that_its_layers_use(tmp_path):
    write_config(tmp_path, CONFIG)
    shards = write_shards(tmp_path, LAYER | {"q.weight": W})
    shards["q.weight"].unlink()
    assert_product(shards["p.weight"], SCALED)
    shards["p.weight_scale"].unlink()
    with pytest.raises(FileNotFoundError, match=r"'p.weight_scale' lies in the shard .* missing"):
        jax_mma.load(shards["p.weight"])


@pytest.mark.parametrize("lost", [[INDEX], [INDEX, "config.json"], ["config.json"]])
def test_a_shard_never_gives_bare_codes(tmp_path, shards, lost):
    for file in lost:
        (tmp_path / file).unlink()
    with pytest.raises(ValueError, match=r"'p.weight' .*(scale is missing|no config says)"):
        jax_mma.load(shards["p.weight"])


def test_a_layer_that_the_config_ignores_comes_as_stored(tmp_path):
    write_tensors(tmp_path / FILE, {"p.weight": LAYER["p.weight"]})
    write_config(tmp_path, CONFIG | {"ignore": ["p"]})
    assert_exact(jax_mma.load(tmp_path)["p.weight"], W, "float8_e4m3fn")


def test_a_rotated_checkpoint_is_refused_by_every_path(tmp_path):
    shards = write_shards(tmp_path, {"p.weight": W})
    write_config(tmp_path, CONFIG | {"transform_config": {"config_groups": {}}})
    for path in (tmp_path, tmp_path / INDEX, shards["p.weight"]):
        with pytest.raises(ValueError, match="'transform_config' is unsupported"):
            jax_mma.load(path)


@pytest.mark.parametrize("stored", [lambda dense: {"p.weight": dense}, bitmask_layer])
def test_uncompressed_weights_are_not_scaled_again(tmp_path, stored):
    write_tensors(tmp_path / FILE, LAYER | {"p.weight": None} | stored(W.astype(jnp.bfloat16)))
    config = ct_config("dense", (1, 8), W.shape, type="float", num_bits=8)
    write_config(tmp_path, config | {"quantization_status": "frozen"})
    assert_product(tmp_path, UNSCALED)


def test_without_a_config_real_weights_and_a_scale_are_two_arrays(tmp_path):
    write_tensors(tmp_path / FILE, LAYER | {"p.weight": W.astype(np.float32)})
    assert list(jax_mma.load(tmp_path)) == ["p.weight", "p.weight_scale"]


@pytest.mark.parametrize("file", [FILE, "model-00001-of-00001.safetensors"])
def test_a_tensor_that_the_index_does_not_list_is_stale(tmp_path, file):
    sparse = bitmask_layer(W.astype(np.int8))
    write_tensors(tmp_path / file, sparse | {"p.weight_scale": LAYER["p.weight_scale"]})
    write_index(tmp_path, dict.fromkeys(sparse, file))
    for path in (tmp_path, tmp_path / INDEX, tmp_path / file):
        assert_product(path, UNSCALED)


def test_the_index_chooses_between_two_copies_of_a_tensor(tmp_path, shards):
    write_tensors(shards["p.weight"], LAYER | {"p.weight_scale": np.float32([[9], [9]])})
    assert_product(tmp_path, SCALED)


def test_an_index_may_add_shards_to_model_safetensors(tmp_path):
    for file, name in [(FILE, "a"), ("more.safetensors", "b")]:
        write_tensors(tmp_path / file, {name: X})
    write_index(tmp_path, {"a": FILE, "b": "more.safetensors"})
    assert list(jax_mma.load(tmp_path)) == ["a", "b"]


def test_a_cache_of_symbolic_links_is_an_ordinary_folder(tmp_path, shards):
    files, snapshot = list(tmp_path.iterdir()), tmp_path / "snapshot"
    snapshot.mkdir()
    for number, file in enumerate(files):
        file.rename(tmp_path / str(number))
        (snapshot / file.name).symlink_to(f"../{number}")
    for name in ("", INDEX, shards["p.weight"].name):
        assert_product(snapshot / name, SCALED)
    (snapshot / "config.json").resolve().unlink()
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        jax_mma.load(snapshot)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_checkpoint_loads_however_its_json_was_saved(tmp_path, random, encoding):
    sample = WRITERS["gptq act-order"](random)
    write_shards(tmp_path, sample.tensors)
    write_config(tmp_path, sample.config)
    (tmp_path / "quantize_config.json").write_text(json.dumps(sample.config, indent=2))
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_exact(jax_mma.load(tmp_path)["p.weight"].todense(), sample.weight)


def test_our_own_files_may_be_shards(tmp_path):
    for name in "ab":
        jax_mma.save(tmp_path / name, {name: jax_mma.compress(W.astype("f4"), axis=-1)})
    write_index(tmp_path, {"a:values": "a", "b": "b"})
    assert [type(each) for each in jax_mma.load(tmp_path).values()] == [jax_mma.SparseMatrix] * 2


def test_our_own_matrices_need_no_config_and_take_no_second_scale(tmp_path):
    weight = jax_mma.Quantized(*LAYER.values())
    jax_mma.save(tmp_path / "mine.safetensors", {"p.weight": weight})
    write_config(tmp_path, {"quant_method": "bitsandbytes"})
    assert_product(tmp_path / "mine.safetensors", SCALED)
    jax_mma.save(tmp_path / "mine.safetensors", LAYER | {"p.weight": weight})
    write_config(tmp_path, CONFIG)
    with pytest.raises(ValueError, match="both hold the same weight"):
        jax_mma.load(tmp_path)


def test_a_file_of_our_own_may_lie_in_a_models_folder(tmp_path, shards):
    jax_mma.save(tmp_path / "samples.safetensors", {"tokens": W.astype(np.int8)})
    assert_exact(jax_mma.load(tmp_path / "samples.safetensors")["tokens"], W, "int8")


def test_a_missing_shard_or_index_is_named(tmp_path, shards):
    shards["p.weight_scale"].unlink()
    with pytest.raises(FileNotFoundError, match=r"'p.weight_scale'.*00002-of-00002.*missing"):
        jax_mma.load(tmp_path)
    (tmp_path / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=r"index.*is missing"):
        jax_mma.load(tmp_path)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (INDEX, '{"weight_map": {', "index.json is not valid JSON"),
        (INDEX, "[]", "index.json must hold a JSON object"),
        (INDEX, "{}", "index.json has no 'weight_map'"),
        (INDEX, '{"weight_map": {"w": "../other"}}', "'w' has the illegal shard '../other'"),
        (INDEX, '{"weight_map": {"w": "model-00001-of-00002.safetensors"}}', "02.*'w' is missing"),
        ("config.json", "", "config.json is not valid JSON"),
        ("config.json", '{"quantization_config": "fp8"}', "config.json: .* not of type dict"),
        ("config.json", '{"quantization_config": {"bits": 4}}', "names no 'quant_method'"),
    ],
)
def test_faulty_json_is_named(tmp_path, shards, file, text, message):
    (tmp_path / file).write_text(text)
    with pytest.raises(ValueError, match=message):
        jax_mma.load(tmp_path)


def test_a_folder_with_several_files_needs_a_choice(tmp_path):
    write_tensors(tmp_path / "a.safetensors", {"x": X})
    (tmp_path / "._a.safetensors").touch()
    assert list(jax_mma.load(tmp_path)) == ["x"]
    write_tensors(tmp_path / "b.safetensors", {"x": X})
    with pytest.raises(ValueError, match=r"a\.safetensors, b\.safetensors. Pass the path of one"):
        jax_mma.load(tmp_path)
