"""Layers that the formats' own writers made run on the GPU kernels, as they are loaded."""

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jax_mma
from tests.support.backends import running_on
from tests.support.oracle import f64, small_integers
from tests.support.reference_data import QUANTIZED_CHECKPOINTS, reference_path

# The tokens are bf16, except on the targets that lack it.
TARGETS = {"sm_90": "bfloat16", "sm_80": "bfloat16", "gfx942": "bfloat16", "sm_75": "float16"}


@pytest.mark.parametrize("place", ["emulator", "gpu"])
@pytest.mark.parametrize(
    ("target", "folder"),
    [
        pytest.param(
            target,
            folder,
            marks=[] if (target, folder) == ("sm_90", "gptq_asym_actorder") else pytest.mark.sweep,
        )
        for target in TARGETS
        for folder in QUANTIZED_CHECKPOINTS
    ],
)
def test_a_kernel_multiplies_by_the_writers_weights(place, target, folder, random):
    path = reference_path("checkpoints", "quantized", folder)
    expected = load_file(path / "expected" / "dense.safetensors")
    layers = {k: w for k, w in jax_mma.load(path).items() if isinstance(w, jax_mma.Quantized)}
    assert layers
    for name, w in layers.items():
        # A token of the identity reads one column of the weight back.
        k = w.shape[-1]
        x = np.vstack([np.eye(k), f64(small_integers(random, (8, k)))])
        tokens = jnp.asarray(x, TARGETS[target])
        options = {"transpose_b": True, "preferred_element_type": jnp.float32}
        with running_on(place, target) as backend:
            result = backend.matmul(tokens, w, **options)
            passes = jax_mma.explain(tokens, w, backend="mma", **options).passes
        weight = f64(expected[name]).swapaxes(-1, -2)
        # The writer rounded its weights, and the kernel's scaling and sums round in f32.
        bound = (QUANTIZED_CHECKPOINTS[folder] + 2**-21) * (np.abs(x) @ np.abs(weight))
        assert np.all(np.abs(f64(result) - x @ weight) <= bound), name
        over_the_weight = [each for each in passes if each.startswith("b ") or "scales" in each]
        # Only rows that are no multiple of 16 bytes may be copied, to align them.
        assert not over_the_weight or (k % 32 and all("padded" in each for each in over_the_weight))
