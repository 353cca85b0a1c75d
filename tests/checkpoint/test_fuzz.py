"""Whatever is done to a file, it loads as usable matrices or raises an error that names it."""

import json
import shutil

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_mma
from tests.support.paths import VERSION_1

SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-3, 40)
    | st.sampled_from(
        [2**31, 2**64, 1.5, "", "2:4", "dense", "int4", "int64", "float6_e2m3fn", "bool"]
    )
)
VALUES = (
    SCALARS
    | st.lists(SCALARS, max_size=4)
    | st.dictionaries(st.sampled_from(["shape", "dtype"]), SCALARS)
)


def places(tree):
    """Each container in a JSON value, with each of its keys."""
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places(tree[key])


def change_a_field(path, data):
    contents = path.read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:end])
    manifest = json.loads(header["__metadata__"]["jax_mma"])
    container, key = data.draw(st.sampled_from(list(places(manifest))))
    container[key] = data.draw(VALUES)
    header["__metadata__"]["jax_mma"] = json.dumps(manifest)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + contents[end:])


def change_a_byte(path, data):
    contents = bytearray(path.read_bytes())
    contents[data.draw(st.integers(0, len(contents) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(contents)


@pytest.mark.parametrize("examples", [40, pytest.param(3000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("damage", [change_a_field, change_a_byte])
def test_a_damaged_file_loads_or_is_named(tmp_path, damage, examples):
    path = tmp_path / "damaged.safetensors"

    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        shutil.copyfile(VERSION_1, path)
        damage(path, data)
        try:
            loaded = jax_mma.load(path)
        except ValueError as error:
            assert path.name in str(error)
            return
        for tensor in loaded.values():
            if isinstance(tensor, jax_mma.SparseMatrix | jax_mma.Quantized):
                assert jax.eval_shape(type(tensor).todense, tensor).shape == tensor.shape

    check()
