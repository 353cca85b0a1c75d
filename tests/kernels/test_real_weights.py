"""Layers of real models, times the activations that those models really give them."""

import runpy
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.emulator import launch_count
from tests.support.oracle import dtype_named, f64, pruned
from tests.support.paths import ROOT

TEXT = (
    "A matrix unit multiplies small tiles, and a kernel keeps it fed with as few bytes as it can."
)


def downloaded(model, *names):
    """The tokens of TEXT, and then the paths of the model's files."""
    pytest.importorskip("tokenizers", minversion="1")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from tokenizers import Tokenizer

    try:
        tokenizer, *paths = (hf_hub_download(model, name) for name in ("tokenizer.json", *names))
    except LocalEntryNotFoundError:
        pytest.skip(f"{model} cannot be downloaded")
    return Tokenizer.from_file(tokenizer).compile().encode(TEXT).ids, *map(Path, paths)


@pytest.fixture(scope="module")
def first_mlp():
    """Its input, weight and bias."""
    tokens, weights = downloaded("distilbert/distilgpt2", "model.safetensors")
    from safetensors import safe_open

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


class Watched:
    """A weight that keeps the input of `x @ weight.T`."""

    def __init__(self, weight):
        self.weight, self.T = weight, self

    def __rmatmul__(self, x):
        self.input = x
        return x @ self.weight.T


@pytest.fixture(scope="module")
def llama_layers():
    """The linear layers of SmolLM2's first block, in lists of one shape."""
    files = "config.json", "model.safetensors"
    tokens, config, path = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", *files)
    from safetensors import safe_open

    llama = runpy.run_path(str(ROOT / "examples" / "language_model" / "llama.py"))
    prefix = "model.layers.0."
    with safe_open(path, "numpy") as file:
        hidden = jnp.asarray(file.get_tensor(llama["EMBEDDING"])[tokens])
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
        weights = {name.removeprefix(prefix): jnp.asarray(file.get_tensor(name)) for name in names}
    layers = {name: Watched(weight) for name, weight in weights.items() if weight.ndim == 2}
    config = llama["Config"].read(config)
    cache = (jnp.zeros((len(tokens), config.key_heads, config.head_size), hidden.dtype),) * 2
    llama["_block"].__wrapped__(config, weights | layers, hidden, cache, 0)

    assert len(layers) == 7
    shapes = {layer.weight.shape for layer in layers.values()}
    return [[each for each in layers.values() if each.weight.shape == shape] for shape in shapes]


int4 = partial(jax_mma.quantize, dtype=jnp.int4, axis=-1, group_size=64)
FORMS = {
    "dense bf16": lambda w: w,
    "2:4 bf16": partial(jax_mma.prune, axis=-1),
    "int4": int4,
    "2:4 int4": lambda w: int4(jax_mma.prune(w, -1)),
}


@pytest.mark.share
@pytest.mark.parametrize("form", FORMS)
def test_a_scanned_block_matches_float64(kernel_backend, llama_layers, form):
    def layer(_, operands):
        x, w = operands
        return None, kernel_backend.matmul(x, w.T)

    launches = launch_count()
    for layers in llama_layers:
        inputs = jnp.stack([each.input for each in layers])
        stack = FORMS[form](jnp.stack([each.weight for each in layers]))
        _, results = jax.jit(partial(jax.lax.scan, layer, None))((inputs, stack))

        stored = stack.dequantized(np.float32) if "int4" in form else stack
        x, w = f64(inputs), f64(stored.todense() if form == "2:4 bf16" else stored).mT
        assert results.dtype == jnp.bfloat16
        # This is the result's own rounding, and a few units of f32 for the sums.
        bound = 2.0**-8 * np.abs(x @ w) + 2.0**-19 * (np.abs(x) @ np.abs(w))
        np.testing.assert_array_less(np.abs(f64(results) - x @ w), bound + 1e-30)
    if kernel_backend.name == "emulator":
        assert launch_count() == launches + 7
