"""Whatever is done to a file, it loads as usable matrices or raises an error that names it."""

import copy
import json
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_mma
from tests.support.checkpoints import WRITERS
from tests.support.oracle import assert_exact, dtype_named
from tests.support.paths import VERSION_1, VERSION_2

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
        shutil.copyfile(data.draw(st.sampled_from([VERSION_1, VERSION_2])), path)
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


SETTINGS = VALUES | st.sampled_from(
    [
        *("gptq", "awq", "fp8", "modelopt", "mxfp4", "compressed-tensors", "FP8", "NVFP4"),
        *("pack-quantized", "int-quantized", "float-quantized", "mixed-precision", "frozen"),
        *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "int", "float"),
        *("tensor", "channel", "group", "tensor_group", "block", "p", "re:.*", "re:("),
    ]
)
# Another size of group that gives as many scales, or the other convention for asymmetric zero
# points, makes a sound checkpoint of another weight.
DEFINING_KEYS = {"group_size", "block_structure", "weight_block_size", "checkpoint_format"}


def change_the_config(sample, data):
    """Also says whether the weight must stay the same."""
    config = copy.deepcopy(sample.config)
    container, key = data.draw(st.sampled_from(list(places(config))))
    container[key] = data.draw(SETTINGS)
    is_a_size = isinstance(container, list) and type(container[key]) is int
    return sample._replace(config=config), not (key in DEFINING_KEYS or is_a_size)


def change_a_tensor(sample, data):
    """Gives a tensor's bytes another type or shape."""
    name = data.draw(st.sampled_from(sorted(sample.tensors)))
    tensor = np.ascontiguousarray(sample.tensors[name])
    if tensor.itemsize == 1:
        others = [tensor.view(each) for each in ("u1", "i1", "?", dtype_named("float8_e8m0fnu"))]
    else:
        others = [
            tensor.view(each) for each in ("u1", f"u{tensor.itemsize}", f"i{tensor.itemsize}")
        ]
    others += [
        tensor.ravel(),
        tensor[None],
        tensor[1:],
        tensor[..., 1:],
        tensor[:0],
        tensor.flat[0],
    ]
    changed = data.draw(st.sampled_from(others))
    # Fewer rows or columns may make a smaller layer, and e4m3 bytes are also sound e8m0 ones.
    is_same = changed.size >= tensor.size and changed.dtype.name != "float8_e8m0fnu"
    return sample._replace(tensors=sample.tensors | {name: changed}), is_same


@pytest.mark.parametrize("examples", [100, pytest.param(5000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("damage", [change_the_config, change_a_tensor])
def test_a_damaged_checkpoint_gives_its_weight_or_is_named(tmp_path, random, damage, examples):
    samples = [writer(random) for writer in WRITERS.values()]

    @settings(max_examples=examples)
    @given(st.integers(0, len(samples) - 1), st.data())
    def check(number, data):
        sample, is_same = damage(samples[number], data)
        try:
            weight = jax_mma.load(sample.write(tmp_path))[sample.name]
        except ValueError as error:
            assert str(tmp_path) in str(error)
            return
        assert isinstance(weight, jax_mma.Quantized)
        if is_same:
            assert_exact(weight.todense(), sample.weight)

    check()
