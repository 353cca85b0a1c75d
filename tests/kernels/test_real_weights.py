"""An MLP layer of distilgpt2, pruned, times the activations that the model really gives it."""

import jax
import numpy as np
import pytest

import jax_mma
from tests.emulator import launch_count
from tests.support.oracle import dtype_named, f64, pruned

MODEL = "distilbert/distilgpt2"
TEXT = (
    "A matrix unit multiplies small tiles, and a kernel keeps it fed with as few bytes as it can."
)


@pytest.fixture(scope="module")
def first_mlp():
    """Its input, weight and bias."""
    pytest.importorskip("tokenizers", minversion="1")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from safetensors import safe_open
    from tokenizers import Tokenizer

    try:
        weights, tokenizer = (
            hf_hub_download(MODEL, name) for name in ("model.safetensors", "tokenizer.json")
        )
    except LocalEntryNotFoundError:
        pytest.skip(f"{MODEL} cannot be downloaded")
    tokens = Tokenizer.from_file(tokenizer).compile().encode(TEXT).ids
    with safe_open(weights, "numpy") as file:

        def read(name):
            return file.get_tensor(f"transformer.{name}")

        def affine(x, name, product=np.matmul):
            return product(x, read(f"h.0.{name}.weight")) + read(f"h.0.{name}.bias")

        def normalized(x, name):
            centred = x - x.mean(-1, keepdims=True)
            return affine(centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5), name, np.multiply)

        x = read("wte.weight")[tokens] + read("wpe.weight")[: len(tokens)]
        q, k, v = (
            affine(normalized(x, "ln_1"), "attn.c_attn")
            .reshape(-1, 3, 12, 64)
            .transpose(1, 2, 0, 3)
        )
        scores = np.tril(np.exp(f64(q @ k.mT / 8)))
        attended = (scores / scores.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(x.shape)
        x = normalized(x + affine(attended, "attn.c_proj"), "ln_2")
        return x, read("h.0.mlp.c_fc.weight"), read("h.0.mlp.c_fc.bias")


@pytest.mark.share
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_pruned_layer_matches_float64(kernel_backend, first_mlp, dtype):
    x, dense, bias = (each.astype(dtype_named(dtype)) for each in first_mlp)
    w, options = jax_mma.prune(dense), {"bias": bias, "activation": jax.nn.gelu}
    launches = launch_count()
    result = jax.jit(lambda x, w: kernel_backend.matmul(x, w, **options))(x, w)

    sums = f64(x) @ pruned(dense) + f64(bias)
    exact = sums / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (sums + 0.044715 * sums**3)))
    half_unit = 2.0**-8 if dtype == "bfloat16" else 2.0**-11
    np.testing.assert_allclose(f64(result), exact, rtol=half_unit, atol=1e-5)
    jax_mma.testing.assert_matmul_close(result, x, w, **options)
    if kernel_backend.name == "emulator":
        assert launch_count() == launches + 1
        assert jax_mma.explain(x, w, **options).instruction.startswith("wgmma.sp")
