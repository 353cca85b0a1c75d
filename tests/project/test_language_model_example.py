"""The example, on a tiny random model."""

import json
from importlib import import_module

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import jax_mma
from tests.support.paths import ROOT

WIDTH, HEADS, KEY_HEADS, HEAD_SIZE, INNER, WORDS = 64, 4, 2, 16, 64, 40
SETTINGS = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "language_model")
    return import_module("main")


@pytest.fixture
def params(random):
    block = {
        "self_attn.q_proj": (WIDTH, WIDTH),
        "self_attn.k_proj": (KEY_HEADS * HEAD_SIZE, WIDTH),
        "self_attn.v_proj": (KEY_HEADS * HEAD_SIZE, WIDTH),
        "self_attn.o_proj": (WIDTH, WIDTH),
        "mlp.gate_proj": (INNER, WIDTH),
        "mlp.up_proj": (INNER, WIDTH),
        "mlp.down_proj": (WIDTH, INNER),
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
    }
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    shapes |= {"embed_tokens": (WORDS, WIDTH), "norm": (WIDTH,)}
    return {
        f"model.{name}.weight": random.normal(len(shape) == 1, 0.125, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


@pytest.fixture
def folder(tmp_path, params):
    save_file(params, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS), "utf-8-sig")
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(tmp_path / "tokenizer.json")
    return tmp_path


def logits_in_float64(params, tokens):
    def weight(name):
        return params[f"model.{name}.weight"].astype(np.float64)

    def normalize(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weight(name)

    def rotate(x):
        half = HEAD_SIZE // 2
        turns = np.exp(1j * np.outer(np.arange(len(x)), 100 ** -(np.arange(half) / half)))
        return (x[..., :half] + 1j * x[..., half:]) * turns[:, None]

    hidden = weight("embed_tokens")[tokens]
    for block in ("layers.0", "layers.1"):
        x = normalize(hidden, f"{block}.input_layernorm")
        q, k, v = (
            (x @ weight(f"{block}.self_attn.{role}_proj").T).reshape(len(x), -1, HEAD_SIZE)
            for role in "qkv"
        )
        k, v = (each.repeat(HEADS // KEY_HEADS, axis=1) for each in (k, v))
        scores = np.einsum("qhc,khc->hqk", rotate(q), rotate(k).conj()).real / HEAD_SIZE**0.5
        shares = np.tril(np.exp(scores))
        attended = np.einsum("hqk,khc->qhc", shares / shares.sum(-1, keepdims=True), v)
        hidden += attended.reshape(len(x), -1) @ weight(f"{block}.self_attn.o_proj").T
        x = normalize(hidden, f"{block}.post_attention_layernorm")
        gate, up = (x @ weight(f"{block}.mlp.{role}_proj").T for role in ("gate", "up"))
        hidden += (gate / (1 + np.exp(-gate)) * up) @ weight(f"{block}.mlp.down_proj").T
    return normalize(hidden, "norm") @ weight("embed_tokens").T


def test_the_table_and_the_text_are_those_of_the_saved_files(example, folder, random, capsys):
    tokens = random.integers(0, WORDS, 4 * 16)
    (folder / "text").write_text("\n".join(f"w{i}" for i in tokens), "utf-8-sig", newline="\r\n")
    forms = ["dense", "gptq-int4"]
    options = "--window 16 --calibration-windows 3 --evaluation-windows 1 --new-tokens 4 --report"
    example.main(
        [
            *options.split(),
            *("--model", str(folder), "--text", str(folder / "text"), "--prompt", "w1 w2"),
            *("--output", str(folder / "out"), "--forms", *forms),
        ]
    )
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("model.layers.1.mlp.up_proj.weight") for line in lines) == 1

    for form, row, kind in zip(forms, lines[-2:], (jnp.ndarray, jax_mma.Quantized), strict=True):
        path = folder / "out" / f"{form}.safetensors"
        saved = jax_mma.load(path)
        layers = [saved[name] for name in saved if "proj" in name]
        assert all(isinstance(layer, kind) for layer in [*layers, saved[example.llama.EMBEDDING]])
        params = {
            name: np.asarray(each if isinstance(each, jnp.ndarray) else each.todense())
            for name, each in saved.items()
        }
        chances = np.exp(logits_in_float64(params, tokens[-16:-1]))
        chances = chances[np.arange(15), tokens[-15:]] / chances.sum(-1)
        name, perplexity, layer_bytes, file_bytes, _ = row.replace("|", " ").split()
        assert name == form
        assert float(perplexity) == pytest.approx(np.exp(-np.log(chances).mean()), abs=0.006)
        assert layer_bytes == f"{sum(layer.nbytes for layer in layers):,}"
        assert file_bytes == f"{path.stat().st_size:,}"

        text = [1, 2]
        for _ in range(4):
            text.append(logits_in_float64(params, text)[-1].argmax())
        assert f"{form}: {' '.join(f'w{i}' for i in text)!r}" in lines


def test_calibration_and_evaluation_never_share_a_token(example):
    options = example.parse(["--window=2", "--calibration-windows=2", "--evaluation-windows=1"])
    calibration, evaluation = example.split(range(9), options)
    assert (calibration.tolist(), evaluation.tolist()) == ([[0, 1], [2, 3]], [[6, 7]])
    with pytest.raises(ValueError, match="has 5 tokens, but 3 windows take 6"):
        example.split(range(5), options)


def test_the_default_text_is_long_enough_and_repeats_no_paragraph(example):
    text, options = example.python_reference_prose(), example.parse([])
    paragraphs = text.split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs)
    windows = options.calibration_windows + options.evaluation_windows
    assert len(text.split()) >= windows * options.window  # a word takes at least one token


def test_another_architecture_is_refused(example, folder):
    (folder / "config.json").write_text(json.dumps(SETTINGS | {"rope_scaling": {"factor": 8}}))
    with pytest.raises(ValueError, match=r"config\.json has rope_scaling="):
        example.main(["--model", str(folder)])
