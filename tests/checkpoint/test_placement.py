"""What `load` reads, where it puts it, and the memory that loading and saving take."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mma
from jax_mma.checkpoint.container import StoredTensor
from tests.support import checkpoints
from tests.support.checkpoints import WRITERS, write_tensors
from tests.support.oracle import W, assert_exact, dtype_named, f64, normal
from tests.support.paths import ROOT, VERSION_1, VERSION_2


@pytest.fixture
def mesh():
    auto = jax.sharding.AxisType.Auto
    return jax.make_mesh((2, 2), ("n", "k"), (auto, auto), devices=jax.devices("cpu")[:4])


def test_only_the_wanted_layers_are_read_and_each_is_whole(tmp_path, random, monkeypatch):
    sample = checkpoints.gptq(random)
    damaged = sample.with_tensors(qzeros=None).renamed("q")
    sample._replace(tensors=sample.tensors | damaged | {"p.bias": W}).write(tmp_path)
    was_read, offered, read = set(), [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda self: was_read.add(self.name) or read(self))

    loaded = jax_mma.load(tmp_path, names=lambda name: offered.append(name) or name == "p.weight")
    assert offered == ["p.bias", "p.weight", "q.weight"]
    assert was_read == sample.tensors.keys()
    assert list(loaded) == ["p.weight"]
    assert_exact(loaded["p.weight"].todense(), sample.weight)


@pytest.mark.parametrize(
    "writer",
    ["gptq act-order", "awq symmetric", "ct fp8 by block", "modelopt nvfp4", "gpt-oss"],
)
def test_a_layer_goes_straight_to_its_shards(tmp_path, random, mesh, monkeypatch, writer):
    sample = WRITERS[writer](random)
    sharding = NamedSharding(mesh, P(*[None] * (sample.weight.ndim - 2), "n", "k"))
    by_name_and_shape = {(sample.name, sample.weight.shape): sharding}
    with monkeypatch.context() as patches:
        patches.delattr(jax, "device_put")  # which would use the default device
        loaded = jax_mma.load(sample.write(tmp_path), shardings=lambda *x: by_name_and_shape[x])
    weight = loaded[sample.name]
    assert jax.tree.leaves(weight)[0].sharding == sharding
    expected = jax.tree.leaves(jax_mma.shardings(weight, sharding))
    assert [leaf.sharding for leaf in jax.tree.leaves(weight)] == expected
    assert_exact(weight.todense(), sample.weight)


def test_sparse_and_plain_tensors_are_sharded_or_go_to_the_default_device(tmp_path, mesh):
    dense, path = np.tile(W, (2, 4)).astype(np.float32), tmp_path / "w.safetensors"
    jax_mma.save(path, {"sparse": jax_mma.compress(dense, -1), "plain": dense, "default": dense})
    sharding, device = NamedSharding(mesh, P("n", "k")), jax.devices("cpu")[5]
    with jax.default_device(device):
        loaded = jax_mma.load(path, shardings=lambda name, _: None if "d" in name else sharding)
    assert loaded["default"].devices() == {device}
    assert loaded["plain"].sharding == sharding
    assert loaded["sparse"].values.sharding.spec == P("k", "n", None)
    for array in (loaded["default"], loaded["plain"], loaded["sparse"].todense()):
        assert_exact(array, dense)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
@pytest.mark.parametrize("length", [36, 34, 33])
def test_a_4_bit_array_keeps_its_values_in_place(tmp_path, random, dtype, length):
    """Shards of 34 end inside a byte, and rows of 33 do. The caller has set a mesh of its own."""
    values = random.integers(0, 16, (2, 3, length), np.uint8).view(dtype_named(dtype))
    jax_mma.save(tmp_path / "host", {"w": values})
    mesh, own_mesh = jax.make_mesh((2,), ("x",)), jax.make_mesh((4,), ("y",))
    sharding = NamedSharding(mesh, P("x") if length % 2 else P(None, None, "x"))
    for each in (None, sharding):
        with jax.set_mesh(own_mesh if length == 36 else None), jax.transfer_guard("disallow"):
            loaded = jax_mma.load(tmp_path / "host", shardings=lambda *_, each=each: each)
            jax_mma.save(tmp_path / "device", loaded)
        assert each is None or loaded["w"].sharding == each
        assert_exact(loaded["w"], f64(values), dtype)
        assert (tmp_path / "device").read_bytes() == (tmp_path / "host").read_bytes()


def test_a_sparse_4_bit_matrix_round_trips(tmp_path, random):
    w = jax_mma.quantize(jax_mma.prune(normal(random, (76, 5), "float32")), "int4")
    jax_mma.save(tmp_path / "w.safetensors", {"w": w})
    assert_exact(jax_mma.load(tmp_path)["w"].todense(), w.todense())


def test_a_traced_function_may_load(tmp_path, random):
    sample = checkpoints.gptq(random)
    dense = jax.jit(lambda: jax_mma.load(sample.write(tmp_path))["p.weight"].todense())()
    assert_exact(dense, sample.weight)


def test_faulty_arguments_are_named(tmp_path, mesh):
    write_tensors(tmp_path / "w.safetensors", {"w": np.ones(3, np.float32)})
    with pytest.raises(TypeError, match="names must be a function, not a list"):
        jax_mma.load(tmp_path, names=["w"])
    with pytest.raises(TypeError, match=r"gave a P.* for 'w'. Give a NamedSharding"):
        jax_mma.load(tmp_path, shardings=lambda *_: P())
    for spec in (P("n"), P(None, "n")):
        with pytest.raises(ValueError, match=r"Cannot shard 'w', of shape \(3,\)"):
            jax_mma.load(tmp_path, shardings=lambda *_, spec=spec: NamedSharding(mesh, spec))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_strict_settings_change_nothing(tmp_path, random, mesh, is_sharded):
    paths = [VERSION_1, VERSION_2]
    for number, writer in enumerate(WRITERS.values()):
        (tmp_path / str(number)).mkdir()
        paths.append(writer(random).write(tmp_path / str(number)))
    sharding = NamedSharding(mesh, P()) if is_sharded else None

    def saved_again():
        tensors = [jax_mma.load(path, shardings=lambda *_: sharding) for path in paths]
        jax_mma.save(tmp_path / "all.safetensors", dict(enumerate(tensors)))
        return (tmp_path / "all.safetensors").read_bytes()

    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.transfer_guard("disallow"),
    ):
        strict = saved_again()
    assert strict == saved_again()


def test_64_bit_arrays_keep_their_values_when_a_sharding_is_given(tmp_path, mesh):
    jax_mma.save(tmp_path / "w.safetensors", {"w": np.int64([2**32 + 5])})
    for has_x64, kind in [(False, np.ndarray), (True, jax.Array)]:
        with jax.enable_x64(has_x64):
            [array] = jax_mma.load(tmp_path, shardings=lambda *_: NamedSharding(mesh, P())).values()
            assert isinstance(array, kind) and array.tolist() == [2**32 + 5]


_MEASURE_GROWTH = r"""
import pathlib, re, sys, jax, jax_mma

def resident(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(field + r":\s+(\d+)", status)[1])

def growth(function):
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    result = function()
    print(resident("VmHWM") - before)
    return result

jax.jit(lambda x: x + 1)(1).block_until_ready()  # starts the compiler
tensors = growth(lambda: jax_mma.load(sys.argv[1]))
growth(lambda: jax_mma.save(sys.argv[2], tensors))
"""


@pytest.mark.share
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_and_saving_hold_no_second_copy_of_a_model(tmp_path, random):
    sample = checkpoints.gptq(random, (1024, 2048), group=128, reorder=True)
    layers = {k: v for number in range(128) for k, v in sample.renamed(str(number)).items()}
    size = (sample._replace(tensors=layers).write(tmp_path) / "model.safetensors").stat().st_size
    output = subprocess.check_output(
        [sys.executable, "-c", _MEASURE_GROWTH, tmp_path, tmp_path / "saved.safetensors"],
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    loading, saving = map(int, output.split())
    assert loading < 1.25 * size
    assert saving < 0.25 * size
