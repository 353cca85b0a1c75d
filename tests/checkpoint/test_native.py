"""Our own file format."""

import json
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jax_mma
from jax_mma import Quantized, SparseMatrix
from jax_mma.arrays.base import bits_of
from jax_mma.checkpoint import container, packing
from tests.support.oracle import INDEX_PAIRS, W, X, assert_exact, dtype_named, f64, normal
from tests.support.paths import VERSION_1, VERSION_2, VERSION_2_FOLDS


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def any_bits(random, shape, dtype):
    """Every bit pattern is as likely as another, so NaNs with payloads and -0.0 are among them."""
    dtype = dtype_named(dtype)
    limit = 2 if dtype == np.bool_ else 2 ** min(bits_of(dtype), 8)
    return random.integers(0, limit, (*shape, dtype.itemsize), np.uint8).view(dtype).reshape(shape)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        one, other = map(np.asarray, leaves)
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert one.tobytes() == other.tobytes()


def assert_round_trip(path, tensors):
    jax_mma.save(path, tensors)
    loaded = jax_mma.load(path)
    assert_same_bits(loaded, tensors)
    return loaded


def rewrite(path, change):
    """Calls `change(arrays, manifest)` on the file's contents."""
    with safe_open(path, "numpy") as file:
        manifest = json.loads(file.metadata()["jax_mma"])
    arrays = load_file(path)
    change(arrays, manifest)
    save_file(arrays, path, {"jax_mma": json.dumps(manifest)})


@pytest.mark.parametrize("dtype", packing.TYPES_BY_NAME)
def test_arrays_of_every_type_keep_their_bits(path, random, dtype):
    shapes = [(), (7,), (0, 3), (3, 0), (2, 33, 5)]
    tensors = {str(shape): any_bits(random, shape, dtype) for shape in shapes}
    tensors["strided"] = any_bits(random, (6, 5), dtype)[::2].T
    loaded = assert_round_trip(path, tensors)
    jax_lacks_it = dtype.startswith("float6") or dtype in (
        "int64",
        "uint64",
        "float64",
        "complex128",
    )
    assert all(isinstance(x, np.ndarray if jax_lacks_it else jax.Array) for x in loaded.values())


def test_big_endian_arrays_keep_their_values(path):
    jax_mma.save(path, {"x": X.astype(">f4")})
    assert_exact(jax_mma.load(path)["x"], X, "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e5m2", "int8"])
def test_sparse_values_keep_their_bits(path, random, monkeypatch, dtype):
    monkeypatch.setattr(packing, "_SLAB_BYTES", 2**13)
    pattern = jax_mma.prune(normal(random, (2, 64, 201), "float32")).astype(dtype)
    w = pattern.with_values(jnp.asarray(any_bits(random, pattern.values.shape, dtype)))
    assert dtype == "int8" or np.isnan(w.values).sum() > 10
    assert_round_trip(path, {"w": w})


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fnuz", "int4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]
)
def test_narrow_matrices_with_padding_round_trip_in_slabs(path, random, monkeypatch, dtype):
    monkeypatch.setattr(packing, "_SLAB_BYTES", 200)
    dense = normal(random, (2, 76, 5), "float32")
    sparse = jax_mma.quantize(jax_mma.prune(dense), dtype_named(dtype), group_size=4)
    quantized = jax_mma.quantize(dense, dtype_named(dtype))
    assert_round_trip(path, {"sparse": sparse, "transposed": sparse.mT, "dense": quantized})


@pytest.mark.parametrize("limit", [1, 24, 60, 100, 10**6])
def test_slabs_of_any_size_cover_a_stack(path, random, monkeypatch, limit):
    monkeypatch.setattr(packing, "_SLAB_BYTES", limit)
    assert_round_trip(path, {"w": jax_mma.prune(normal(random, (2, 3, 3, 12)), axis=-1)})


def test_empty_sparse_matrices_round_trip(path):
    shapes = [(0, 3), (8, 0), (0, 8, 3)]
    assert_round_trip(path, {str(shape): jax_mma.prune(jnp.zeros(shape)) for shape in shapes})


def test_every_kind_of_scale_round_trips(path, random):
    values = any_bits(random, (2, 8, 6), "int8")
    assert_round_trip(
        path,
        {
            "scalar": Quantized(values, np.float32(-0.0)),
            "blocks": Quantized(values, any_bits(random, (1, 2, 3), "bfloat16")),
            "powers of two": Quantized(values, any_bits(random, (2, 1, 6), "float8_e8m0fnu")),
            "four bits": Quantized(values, any_bits(random, (2, 1, 3), "float4_e2m1fn")),
            "vector": Quantized(values[0, 0], np.float16([1, 2])),
            "stacked scalar": jax.vmap(Quantized)(values, np.float32([1, 2])),
        },
    )


def test_64_bit_matrices_are_never_rounded(path):
    with jax.enable_x64():
        assert_round_trip(path, {"w": jax_mma.prune(W / 3, axis=-1)})
    with pytest.raises(ValueError, match=r"'w:values' .*float64.*jax_enable_x64"):
        jax_mma.load(path)


def test_the_file_does_not_depend_on_sharding_or_blocks(path, random):
    w = jax_mma.prune(normal(random, (40, 8)))
    mesh = jax.make_mesh((2,), ("x",))
    sharding = jax.NamedSharding(mesh, PartitionSpec(None, "x"))
    reblocked = w.with_values(w.values.astype(jnp.int8))
    for same in [
        (w, jax.device_put(w, jax_mma.shardings(w, sharding))),
        (reblocked, w.astype("i1")),
    ]:
        contents = set()
        for each in same:
            jax_mma.save(path, {"w": each})
            contents.add(path.read_bytes())
        assert len(contents) == 1


def test_names_that_other_formats_use_are_only_names(path):
    names = ["a.bitmask", "a.compressed", "b._weight_mask", "c.qweight", "d:values", "", "größe"]
    assert_round_trip(path, {name: jnp.ones(2) for name in names})
    assert_round_trip(path, {})


def test_the_documented_example_has_the_documented_bytes(path):
    w = Quantized(jax_mma.compress(W.T.astype("f4")).astype(jnp.uint4), np.float32([[0.5, 2]]))
    jax_mma.save(path, {"w": w})
    assert {name: array.tolist() for name, array in load_file(path).items()} == {
        "w:values": [[0x21, 0x43], [0x65, 0x87]],
        "w:bitmask": [[0xA5], [0x3C]],
        "w:scale": [[0.5, 2]],
    }


def test_six_bit_values_are_packed_lowest_bit_first(path):
    codes = np.uint8([0b000001, 0b100010, 0b110011, 0b111100, 0b101010])
    jax_mma.save(path, {"x": codes.view(dtype_named("float6_e2m3fn"))})
    expected = [0b10_000001, 0b0011_1000, 0b111100_11, 0b00_101010]
    assert load_file(path)["x:values"].tolist() == expected


def test_version_1_opens():
    """The file was written by release 0.1. Never write it again."""
    loaded = jax_mma.load(VERSION_1)
    every_pair = np.zeros((6, 4))
    np.put_along_axis(every_pair, np.array(INDEX_PAIRS), np.array([[1, -2]]), axis=1)
    fp6 = [[0.125, -7.5, 1, 2, 3], [0, -0.0, 0.5, -1, 6]]
    expected = {
        "array_bf16": (jax.Array, "bfloat16", X),
        "array_int4": (jax.Array, "int4", [[-8, 7, 1], [0, -1, 3]]),
        "array_e3m4": (jax.Array, "float8_e3m4", [0.5, -3]),
        "sparse_bf16": (SparseMatrix, "bfloat16", W.T),
        "sparse_e4m3": (SparseMatrix, "float8_e4m3fn", every_pair),
        "sparse_e3m2": (SparseMatrix, "float6_e3m2fn", W),
        "stacked_int8": (Quantized, "int8", [W.T / 2, -2 * W.T]),
        "grouped_int4": (Quantized, "int4", -W.T * np.repeat([[1, 2], [4, 8]], 4, axis=0)),
        "dense_e2m3": (Quantized, "float6_e2m3fn", 2 * np.array(fp6)),
        "dense_e2m1": (Quantized, "float4_e2m1fn", [[0.25, -3, 0.75]]),
    }
    assert loaded.keys() == expected.keys()
    for name, (kind, dtype, values) in expected.items():
        tensor = loaded[name]
        assert isinstance(tensor, kind) and tensor.dtype == dtype_named(dtype), name
        assert_exact(f64(tensor if kind is jax.Array else tensor.todense()), values)
    assert_exact(X @ loaded["sparse_bf16"], [57, 122])


def version_2_matrices():
    """Each with its exact value."""
    codes, steps = np.arange(12).reshape(2, 6), np.float16([[0.5, 2], [1, 4]])
    uint4, order = dtype_named("uint4"), np.int32([[5, 0, 3, 1, 4, 2]])
    fp4 = np.float32([[0.5, -6, 1.5, 3]]).astype(dtype_named("float4_e2m1fn"))
    fp8 = np.float32([[3, 0.25]]).astype(dtype_named("float8_e4m3fn"))
    return {
        "zero_point": (
            Quantized(codes.astype(uint4), steps, np.array([[1, 15], [0, 9]], uint4)),
            [[-0.5, 0, 0.5, -24, -22, -20], [6, 7, 8, 0, 4, 8]],
        ),
        "short_block": (
            Quantized(codes.astype(np.int8), steps, block_shape=(1, 4)),
            [[0, 0.5, 1, 1.5, 8, 10], [6, 7, 8, 9, 40, 44]],
        ),
        "permutation": (
            Quantized(codes.astype(np.int8), steps, permutation=order),
            [[0.5, 6, 10, 1, 8, 0], [7, 36, 44, 8, 40, 6]],
        ),
        "global_scale": (
            Quantized(fp4, fp8, global_scale=np.float32(0.5)),
            [[0.75, -9, 0.1875, 0.375]],
        ),
        "sparse": (
            Quantized(jax_mma.compress(W.T.astype(np.uint8)), np.float32([[1, 2]]), np.uint8(3)),
            np.where(W, (W - 3) * [[1], [2]], 0).T,
        ),
    }


def test_version_2_opens():
    """The file was written when version 2 was new. Never write it again."""
    loaded, expected = jax_mma.load(VERSION_2), version_2_matrices()
    assert_same_bits(loaded, {name: matrix for name, (matrix, _) in expected.items()})
    for name, (_, values) in expected.items():
        assert_exact(loaded[name].todense(), values)


def folded_matrices():
    """Each with its exact value."""
    dense = np.float32(np.arange(48) % 7 + 1).reshape(2, 4, 6)
    kept = np.where(np.arange(4)[:, None] % 2, dense, 0)
    # Each channel's largest value is 7, so the scales are 1.
    codes = np.minimum(dense.transpose(1, 0, 2) + 7 * np.eye(4, 1)[..., None], 7)
    return {
        "two contracted": (jax_mma.compress(kept, (0, 1)), kept),
        "two free": (jax_mma.quantize(codes, "int4", 0), codes),
    }


def test_version_2_opens_with_folds():
    """The file was written when folds were new. Never write it again."""
    loaded = jax_mma.load(VERSION_2_FOLDS)
    for name, (matrix, values) in folded_matrices().items():
        assert loaded[name].fold == matrix.fold is not None
        assert_exact(loaded[name].todense(), values)


def version_of(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["jax_mma"])["version"]


def test_a_file_takes_version_2_only_if_it_needs_to(path):
    assert_round_trip(path, jax_mma.load(VERSION_1))
    assert version_of(path) == 1
    for matrix, _ in version_2_matrices().values():
        stacked = jax.tree.map(lambda leaf: np.stack([leaf] * 3), matrix)
        assert_round_trip(path, {"w": matrix, "stacked": stacked})
        assert version_of(path) == 2
        # A file has the logical order, where `.mT` of 4-bit values only flips a flag.
        jax_mma.save(path, {"w": matrix.mT})
        assert_same_bits(jax_mma.load(path)["w"], matrix.mT.repacked())


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("zero_point", lambda _, manifest: manifest.update(version=1), "invalid description"),
        ("permutation", lambda arrays, _: arrays["w:permutation"].fill(0), "is no permutation"),
        ("short_block", lambda _, m: m["tensors"]["w"].update(block_shape=[1, 2]), "do not fit"),
        ("zero_point", lambda _, m: m["tensors"]["w"]["zero_point"].update(dtype="int4"), "uint4"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(path, kind, change, message):
    jax_mma.save(path, {"w": version_2_matrices()[kind][0]})
    rewrite(path, change)
    with pytest.raises(ValueError, match=f"{path.name}: tensor 'w.*{message}"):
        jax_mma.load(path)


def test_a_matrix_that_would_not_load_is_not_saved(path):
    matrix, _ = version_2_matrices()["zero_point"]
    with pytest.raises(ValueError, match=r"parts of 'w' do not fit.*zero_point is float32"):
        jax_mma.save(path, {"w": matrix.replace(zero_point=np.ones((2, 2), np.float32))})
    matrix, _ = version_2_matrices()["permutation"]
    with pytest.raises(ValueError, match="permutation of 'w' is none"):
        jax_mma.save(path, {"w": matrix.replace(permutation=2 * matrix.permutation)})


def set_field(field, value):
    return lambda _, manifest: manifest["tensors"]["w"].update({field: value})


def set_array(name, array):
    return lambda arrays, _: arrays.update({name: array})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, manifest: manifest.update(version=3, tensors=7), "version 3.*Upgrade"),
        (lambda _, manifest: manifest.clear(), "metadata is malformed"),
        (lambda arrays, _: arrays.pop("w:scale"), "'w:scale' is missing"),
        (set_array("w", np.zeros(1)), "'w' is stored both whole and in parts"),
        (set_array("w:bitmask", np.uint8([[0xA5], [0x7C]])), r"row \[1\] keeps 3 of columns 4:8"),
        (set_array("w:bitmask", np.uint8([[0xA0], [0x3C]])), r"row \[0\] keeps 0 of columns 0:4"),
        (set_array("w:bitmask", np.uint8([[0xA5]])), r"'w:bitmask' is uint8 of shape \(1, 1\)"),
        (set_array("w:values", np.zeros((2, 4), "u1")), "'w:values' is uint8.*must be int8"),
        (set_array("w:scale", np.zeros(2, "f4")), r"'w:scale'.*must be float32 of shape \(1, 2\)"),
        (set_field("shape", [12, 2]), r"'w:values'.*must be int8 of shape \(2, 6\)"),
        (set_field("shape", [9, 2]), "'w:values'.*not a multiple of 4"),
        (set_field("shape", [8, -2]), "'w' has the invalid description"),
        (set_field("dtype", "object"), "'w' has the invalid description"),
        (set_field("layout", "4:8"), "'w' has the invalid description"),
        (set_field("axis", 0), "'w' has the invalid description"),
        (set_field("scale", 2), "'w' has the invalid description"),
        (set_field("block_shape", [8, 1]), "'w' has the invalid description"),
        (lambda _, manifest: manifest["tensors"]["w"].pop("scale"), "'w:scale' is not in the desc"),
        (set_field("zero_point", 2), "'w' has the invalid description"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(path, change, message):
    values = jax_mma.compress(W.T.astype(np.int8))
    jax_mma.save(path, {"w": Quantized(values, np.float32([[1, 2]]))})
    rewrite(path, change)
    with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
        jax_mma.load(path)


def test_an_illegal_bitmask_in_a_later_slab_is_located(path, random, monkeypatch):
    monkeypatch.setattr(packing, "_SLAB_BYTES", 24)
    jax_mma.save(path, {"w": jax_mma.prune(normal(random, (2, 3, 3, 12)), axis=-1)})
    rewrite(path, lambda arrays, _: arrays["w:bitmask"][1, 2, 2].fill(0x33))
    with pytest.raises(ValueError, match=r"row \[1, 2, 2\] keeps 2 of columns 12:16, not 0"):
        jax_mma.load(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", " is truncated"),
        (lambda data: data[:30], " is truncated"),
        (lambda data: data[:-1], " is truncated: tensor 'b'"),
        (lambda data: data + b"0", " is truncated, damaged"),
        (lambda data: data.replace(b"[2,8]", b"[3,8]"), r": tensor 'a', F64 of shape \[3, 8\]"),
        (lambda data: data.replace(b'"U8","shape":[4]', b'"F4","shape":[8]'), ": tensor 'b'.*F4"),
    ],
)
def test_a_file_that_disagrees_with_its_header_is_refused(path, damage, message):
    jax_mma.save(path, {"a": W, "b": np.zeros(4, np.uint8)})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=path.name + message):
        jax_mma.load(path)


def test_saving_over_a_file_that_is_being_read_does_not_mix_the_two(path):
    jax_mma.save(path, {"x": np.zeros(2**14)})
    with path.open("rb") as early, path.open("rb") as late:
        file = container.read_header(early)
        jax_mma.save(path, {"x": np.ones(2**14)})
        assert not file.tensors["x"].read().any()
        with pytest.raises(ValueError, match="was replaced"):
            container.read_header(late)


def test_a_pickle_is_never_opened(tmp_path):
    (tmp_path / "model.bin").write_bytes(pickle.dumps({"w": W}))
    with pytest.raises(ValueError, match=r"model\.bin.*pickle"):
        jax_mma.load(tmp_path / "model.bin")
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors file.*pickle"):
        jax_mma.load(tmp_path)


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        (W, TypeError, "takes a dict"),
        ({"layers": {"w": [W]}}, TypeError, "'layers.w' is a list"),
        ({"a.b": W, "a": {"b": W}}, ValueError, "'a.b'. Rename"),
        ({0.5: W}, TypeError, "name must be a string"),
        ({"__metadata__": W}, TypeError, "name must be a string other than"),
        ({"words": np.array(["a"])}, TypeError, "'words' has the type <U1"),
        ({"w": np.zeros(2, jnp.int4), "w:values": X}, ValueError, "'w:values'. Rename"),
    ],
)
def test_what_cannot_be_saved_is_named(path, tensors, error, message):
    with pytest.raises(error, match=message):
        jax_mma.save(path, tensors)
    assert not any(path.parent.iterdir())


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError("No space left on device")

    jax_mma.save(path, {"x": X})
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match=f"Nothing was written to .*{path.name}"):
        jax_mma.save(path, {"w": W})
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_illegal_indices_are_refused_before_they_replace_a_file(path):
    w = jax_mma.prune(jnp.tile(jnp.float32([0, 0, 1, 1])[:, None], (4, 2)))
    jax_mma.save(path, {"w": w})
    with pytest.raises(ValueError, match="indices of 'w' are no 2:4 pattern"):
        jax_mma.save(path, {"w": jax.tree.map(lambda leaf: 2 * leaf, w)})
    np.testing.assert_array_equal(jax_mma.load(path)["w"].todense(), w.todense())


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(path):
    previous = os.umask(0o027)
    try:
        jax_mma.save(path, {})
    finally:
        os.umask(previous)
    assert path.stat().st_mode & 0o777 == 0o640
    path.chmod(0o604)
    jax_mma.save(path, {})
    assert path.stat().st_mode & 0o777 == 0o604


def test_the_keys_of_nested_dicts_are_joined_with_dots(path):
    jax_mma.save(path, {"layers": {0: {"w": W, "b": X}, "empty": {}}, "x": X})
    assert_same_bits(jax_mma.load(path), {"layers.0.b": X, "layers.0.w": W, "x": X})


def test_saving_to_a_symbolic_link_writes_its_target(path):
    link = path.with_name("latest.safetensors")
    link.symlink_to(path.name)
    for tensors in ({"x": X}, {"w": W}):  # first the target is absent
        jax_mma.save(link, tensors)
        assert link.is_symlink()
        assert_same_bits(jax_mma.load(path), tensors)


def test_a_tilde_is_the_home_folder(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    assert_round_trip(f"~/{path.name}", {"x": X})
    assert path.exists()


def test_only_a_file_is_replaced(path):
    os.mkfifo(path)
    with pytest.raises(FileExistsError, match="Name a file"):
        jax_mma.save(path, {"x": X})


@pytest.mark.parametrize("shape", [(0, 2**36), (2**36, 0)])
@pytest.mark.parametrize("dtype", ["int4", "float16"])
def test_an_empty_matrix_of_any_size_takes_no_memory(path, shape, dtype):
    rows, k = shape
    values = np.ones((rows, k // 4), "u1") if dtype == "int4" else np.ones((rows, k // 2), "f2")
    description = {"layout": "2:4", "dtype": dtype, "shape": shape, "axis": -1}
    manifest = {"jax_mma": json.dumps({"version": 1, "tensors": {"w": description}})}
    save_file({"w:values": values, "w:bitmask": np.ones((rows, k // 8), "u1")}, path, manifest)
    assert assert_round_trip(path, jax_mma.load(path))["w"].shape == shape
