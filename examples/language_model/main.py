"""Prunes and quantizes a language model, saves and reloads it, and measures each form.

    pip install ".[examples]"
    python examples/language_model/main.py

docs/pruning.md explains the method and gives the results.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tqdm.auto import tqdm

import jax_mma
from jax_mma import pruning

INT4 = {"dtype": jnp.uint4, "group_size": 64, "symmetric": False}
METHODS = {
    "dense": None,
    "rounding-int4": lambda weight, _, axis: jax_mma.quantize(weight, axis=axis, **INT4),
    "gptq-int4": partial(pruning.gptq, **INT4),
    "magnitude": lambda weight, _, axis: jax_mma.prune(weight, axis),
    "wanda": pruning.wanda,
    "sparsegpt": pruning.sparsegpt,
    "sparsegpt-int8": partial(pruning.sparsegpt, dtype=jnp.int8),
    "sparsegpt-fp8": partial(pruning.sparsegpt, dtype=jnp.float8_e4m3fn),
    "sparsegpt-int4": partial(pruning.sparsegpt, **INT4),
}


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))
    config = llama.Config.read(folder / "config.json")
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    text = options.text.read_text("utf-8-sig") if options.text else python_reference_prose()
    calibration, evaluation = split(tokenizer.encode(text).ids, options)
    prompt = np.array(tokenizer.encode(options.prompt).ids)

    dense = jax_mma.load(folder)

    table = ["| form | perplexity | bytes in linear layers | bytes on disk | tokens/s |"]
    table.append("|---|--:|--:|--:|--:|")
    for form in options.forms:
        params = dense
        if method := METHODS[form]:
            params, report = compress(config, dense, calibration, method)
            if options.report:
                print(report)
        with TemporaryDirectory() as scratch:
            path = (options.output or Path(scratch)) / f"{form}.safetensors"
            path.parent.mkdir(parents=True, exist_ok=True)
            jax_mma.save(path, params)
            params, file_bytes = jax_mma.load(path), path.stat().st_size

        generated, speed = generate(config, params, prompt, options.new_tokens)
        print(f"{form}: {tokenizer.decode(generated)!r}", flush=True)
        layer_bytes = sum(params[name].nbytes for name in params if is_linear_layer(name))
        table.append(
            f"| {form} | {perplexity(config, params, evaluation):.2f} | {layer_bytes:,} | "
            f"{file_bytes:,} | {speed:.1f} |"
        )
    print("", *table, sep="\n")


def is_linear_layer(name: str) -> bool:
    return name.endswith("_proj.weight")


def compress(
    config: llama.Config, dense: llama.Params, windows: np.ndarray, method: Callable[..., Any]
) -> tuple[llama.Params, pruning.Report]:
    # The embedding is the output layer too. It suffers most from 2:4 or 4 bits, so it gets 8.
    params = dense | {llama.EMBEDDING: jax_mma.quantize(dense[llama.EMBEDDING], jnp.int8, axis=-1)}
    model = partial(llama.logits, config)
    return pruning.compress_model(model, params, windows, method, select=is_linear_layer)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    add("--text", type=Path, help="a UTF-8 file to use in place of Python's language reference")
    add("--forms", nargs="+", choices=METHODS, default=list(METHODS), help="the table's rows")
    add("--window", type=count, default=512, help="tokens that the model reads at once")
    add("--calibration-windows", type=count, default=32, help="from the start of the text")
    add("--evaluation-windows", type=count, default=8, help="from the end of the text")
    add("--prompt", default="A dictionary in Python is", help="the text to continue")
    add("--new-tokens", type=count, default=32, help="how many to generate and time")
    add("--output", type=Path, help="a folder in which to keep each form's file")
    add("--report", action="store_true", help="print each layer's error and bytes")
    options = parser.parse_args(arguments)
    if not options.prompt or options.window < 2:
        parser.error("nothing to predict from: give a --prompt, and a --window of 2 or more")
    return options


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return int(text)


def python_reference_prose() -> str:
    """The unindented paragraphs that `help()` shows. Its topics overlap, so each is taken once."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    paragraphs = (" ".join(block.split()) for block in blocks if block[:1].isalpha())
    return "\n\n".join(dict.fromkeys(each for each in paragraphs if each.endswith(".")))


def split(tokens: Sequence[int], options: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """Windows for calibration and for evaluation, which share no token."""
    windows = np.reshape(tokens[: len(tokens) - len(tokens) % options.window], (-1, options.window))
    needed = options.calibration_windows + options.evaluation_windows
    if len(windows) < needed:
        raise ValueError(
            f"The text has {len(tokens)} tokens, but {needed} windows take "
            f"{needed * options.window}. Give a longer --text, or ask for fewer windows."
        )
    return windows[: options.calibration_windows], windows[-options.evaluation_windows :]


def perplexity(config: llama.Config, params: llama.Params, windows: np.ndarray) -> float:
    model = jax.jit(jax_mma.rewrite(partial(llama.logits, config)))
    surprises = []
    for tokens in tqdm(windows, "Evaluating", unit="window", leave=False):
        log_chances = jax.nn.log_softmax(model(params, tokens))
        surprises.append(-float(log_chances[np.arange(len(tokens) - 1), tokens[1:]].mean()))
    return float(np.exp(np.mean(surprises)))


@partial(jax.jit, static_argnums=0, donate_argnames="caches")
def likeliest_next(
    config: llama.Config,
    params: llama.Params,
    token: jax.Array,
    caches: list[llama.Cache],
    position: int,
) -> tuple[jax.Array, list[llama.Cache]]:
    logits, caches = jax_mma.rewrite(llama.forward)(config, params, token[None], caches, position)
    return logits[0].argmax(), caches


def generate(
    config: llama.Config, params: llama.Params, prompt: np.ndarray, new_tokens: int
) -> tuple[list[int], float]:
    """The prompt and its greedy continuation, and the tokens per second of the median step."""
    tokens, seconds = prompt.tolist(), []
    steps = len(prompt) + new_tokens - 1
    caches = llama.empty_caches(config, params, steps)
    for position in range(steps):
        start = time.perf_counter()
        token, caches = likeliest_next(config, params, np.int32(tokens[position]), caches, position)
        if position == len(tokens) - 1:
            tokens.append(int(token))
        token.block_until_ready()
        seconds.append(time.perf_counter() - start)
    return tokens, 1 / float(np.median(seconds))


if __name__ == "__main__":
    main()
