"""Compressed matrices under JAX's strict settings, in exported programs and in other libraries."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from jax_mma import Quantized, compress, prune, pruning, quantize
from tests.support.oracle import assert_exact, f64, normal


@contextmanager
def strict_settings():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        yield


def rebuilt(w):
    q = quantize(w, "int8", group_size=8, symmetric=False)
    order = jax.device_put(np.arange(20)[None, ::-1, None])
    zero_point = q.zero_point.astype("int32")
    return Quantized(q.values, q.scale, zero_point, block_shape=(1, 8, 1), permutation=order)


def pruned_tree(w, method):
    statistics = pruning.calibrate(lambda x: {"w": x}, [w.mT, w.mT], progress=False)
    return pruning.prune_tree({"w": w}, statistics, method, progress=False)[0]["w"]


MAKERS = {
    "compress": lambda w: compress(prune(w, scores=w).todense()).mT,
    "with_dense": lambda w: prune(w).with_dense(w, "float6_e3m2fn"),
    "mxfp6": partial(quantize, dtype="float6_e2m3fn", group_size=8, scale_dtype="float8_e8m0fnu"),
    "nvfp4": partial(quantize, dtype="float4_e2m1fn", group_size=16, scale_dtype="float8_e4m3fn"),
    "zero points": lambda w: quantize(prune(w), "uint4", group_size=8, symmetric=False),
    "constructor": rebuilt,
    "wanda": partial(pruned_tree, method=pruning.wanda),
    "sparsegpt": partial(pruned_tree, method=partial(pruning.sparsegpt, dtype="i1", group_size=8)),
}


@pytest.mark.parametrize("name", MAKERS)
def test_strict_settings_change_nothing(random, name):
    w = jnp.asarray(normal(random, (2, 20, 6)))
    with strict_settings():
        dense = MAKERS[name](w).todense()
    assert_exact(dense, f64(MAKERS[name](w).todense()))


def test_checks_work_under_strict_settings():
    x, w = jnp.ones((2, 4)), quantize(prune(jnp.ones((4, 3))), "uint4", symmetric=False)
    options = {"bias": jnp.ones(3), "activation": jax.nn.relu}
    right = jnp.full((2, 3), 3.0)
    with strict_settings():
        jax_mma.testing.assert_matmul_close(right, x, w, **options)
        with pytest.raises(ValueError, match="4 non-zeros"):
            compress(x, -1)


def test_a_program_with_compressed_arguments_is_exported(random, tmp_path):
    dense, x = normal(random, (20, 6), "float32"), jnp.ones(20)
    weights = [
        prune(dense),
        quantize(dense, "float6_e2m3fn"),
        quantize(prune(dense), "uint8", group_size=8, symmetric=False),
    ]
    function = jax.jit(lambda x, weights: [x @ w for w in weights])
    exported = jax.export.export(function, disabled_checks=jax_mma.export_checks())(x, weights)
    (tmp_path / "program").write_bytes(exported.serialize())
    restored = jax.export.deserialize(exported.serialize())
    assert_exact(restored.call(x, weights), function(x, weights))

    np.savez(tmp_path / "leaves.npz", x, *jax.tree.leaves(weights))
    script = """
import pathlib, jax, jax_mma, numpy as np
jax_mma.export_checks()
program = jax.export.deserialize(pathlib.Path("program").read_bytes())
arguments, _ = program.in_tree.unflatten(np.load("leaves.npz").values())
np.save("result.npy", program.call(*arguments))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_exact(np.load(tmp_path / "result.npy"), function(x, weights))
