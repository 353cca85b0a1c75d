"""Models in Flax's own layers are compressed and run with no edit."""

import re
from functools import partial
from math import prod
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jax_mma
from jax_mma import pruning, rewrite
from tests.support.described_gpu import compile_for_gpu, described_h100s, operations
from tests.support.jaxprs import products
from tests.support.trees import expanded, is_matrix

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
from benchmarks.stock_models import BertClassifier, Gpt2  # noqa: E402

SMALL = {"words": 200, "positions": 16, "width": 64, "heads": 2, "layers": 2}
INT4 = {"dtype": jnp.uint4, "group_size": 64, "symmetric": False}
GPTQ = partial(pruning.gptq, **INT4)
compress_model = partial(pruning.compress_model, progress=False)


def rounding(weight, statistics, axis):
    return jax_mma.quantize(weight, axis=axis, **INT4)


def gpt2(**sizes):
    graph, state = nnx.split(nnx.eval_shape(lambda: Gpt2(nnx.Rngs(0), **sizes)))
    return lambda state, ids: nnx.merge(graph, state)(ids), state


def bert(**sizes):
    model, ids = BertClassifier(**sizes), np.zeros((1, 1), np.int32)
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), (ids, ids))


def small(name, random):
    """The function, random parameters, a batch, and how many weights are those of products."""
    ids = random.integers(0, SMALL["words"], (3, 5))
    if name == "gpt2":
        (f, shapes), batch, count = gpt2(**SMALL), ids, 6 + 1
    else:
        (f, shapes), batch, count = bert(**SMALL, classes=8), (ids, ids % 2), 2 * 6 + 2
    params = jax.tree.map(lambda x: random.normal(0, 0.2, x.shape).astype(x.dtype), shapes)
    return f, params, batch, count


def assert_matches_expanded(f, compressed, batch):
    result, expected = (
        jax.jit(rewrite(f))(compressed, batch),
        jax.jit(f)(expanded(compressed), batch),
    )
    # Both sum in float32, in different orders.
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    return result


@pytest.mark.parametrize(("name", "method"), [("gpt2", rounding), ("bert", pruning.wanda)])
def test_a_small_model_matches_itself_on_the_expanded_weights(random, name, method):
    f, params, batch, count = small(name, random)
    compressed, report = compress_model(f, params, [batch], method)
    assert len(report) == len(products(rewrite(f), compressed, batch)) == count
    assert not any("kernel" in path for path in report.dense)
    assert_matches_expanded(f, compressed, batch)


@pytest.mark.share
@pytest.mark.parametrize(("name", "method"), [("gpt2", rounding), ("bert", pruning.wanda)])
def test_on_an_h100_no_weight_is_expanded(random, name, method):
    f, params, batch, count = small(name, random)
    compressed, _ = compress_model(f, params, [batch], method)
    assert_nothing_is_expanded(f, compressed, batch, count)


def assert_nothing_is_expanded(f, compressed, batch, count):
    sharding = jax.sharding.SingleDeviceSharding(described_h100s()[0])
    shapes = jax.eval_shape(lambda *each: each, compressed, batch)
    program = compile_for_gpu(jax.jit(rewrite(f), in_shardings=sharding).lower(*shapes))
    assert program.as_text().count('custom_call_target="jax_mma_launch"') == count
    matrices = filter(is_matrix, jax.tree.leaves(compressed, is_leaf=is_matrix))
    sizes = {prod(shape) for w in matrices for shape in (w.shape, w.stored_shape[-2:])}
    floats = {
        prod(map(int, dimensions.split(",")))
        for _, result in operations(program)
        for dimensions in re.findall(r"f\d+\[([\d,]+)\]", result)
    }
    assert floats and not floats & sizes


def published(name):
    try:
        files = [hf_hub_download(name, file) for file in ("model.safetensors", "tokenizer.json")]
    except LocalEntryNotFoundError:
        pytest.skip(f"{name} cannot be downloaded")
    return load_file(files[0]), Tokenizer.from_file(files[1]).compile()


def filled(shapes, tensor_at):
    def tensor(keys, shape):
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        return tensor_at(path.removesuffix(".value").removeprefix("params.")).reshape(shape.shape)

    return jax.tree.map_with_path(tensor, shapes)


def distilgpt2_tensor(tensors, path):
    layer, _, kind = path.removeprefix("blocks.").rpartition(".")
    kind, roles = "bias" if kind == "bias" else "weight", ["query", "key", "value"]
    if outer := {"words": "wte", "positions": "wpe", "norm": "ln_f"}.get(layer):
        return tensors[f"transformer.{outer}.{kind}"]
    names = {"attention_norm": "ln_1", "attention.out": "attn.c_proj", "mlp_norm": "ln_2"}
    name = (names | {"up": "mlp.c_fc", "down": "mlp.c_proj"}).get(layer, "attn.c_attn")
    stack = np.stack([tensors[f"transformer.h.{i}.{name}.{kind}"] for i in range(6)])
    role = layer.removeprefix("attention.")
    return np.split(stack, 3, -1)[roles.index(role)] if role in roles else stack


def minilm_tensor(tensors, path):
    layer, _, kind = path.rpartition(".")
    number = "".join(filter(str.isdigit, layer))
    block = f"bert.encoder.layer.{number}."
    name = {
        "words": "bert.embeddings.word_embeddings",
        "segments": "bert.embeddings.token_type_embeddings",
        "positions": "bert.embeddings.position_embeddings",
        "norm": "bert.embeddings.LayerNorm",
        "pooler": "bert.pooler.dense",
        "classifier": "classifier",
        f"attention_{number}.out": block + "attention.output.dense",
        f"attention_norm_{number}": block + "attention.output.LayerNorm",
        f"up_{number}": block + "intermediate.dense",
        f"down_{number}": block + "output.dense",
        f"mlp_norm_{number}": block + "output.LayerNorm",
    }.get(layer, f"{block}attention.self.{layer.rpartition('.')[2]}")
    tensor = tensors[f"{name}.{'bias' if kind == 'bias' else 'weight'}"]
    return tensor.T if kind == "kernel" else tensor


def prose():
    return " ".join(" ".join(topics[name] for name in ("types", "objects", "execmodel")).split())


@pytest.mark.sweep
def test_distilgpt2():
    tensors, tokenizer = published("distilbert/distilgpt2")
    f, shapes = gpt2()
    params = filled(shapes, partial(distilgpt2_tensor, tensors))
    *batches, ids = np.reshape(tokenizer.encode(prose()).ids[: 9 * 256], (9, 1, 256))
    compressed, report = compress_model(f, params, batches, GPTQ)
    assert len(report) == 7

    def perplexity(logits):
        return np.exp(-jax.nn.log_softmax(logits[0])[np.arange(255), ids[0, 1:]].mean())

    dense = perplexity(jax.jit(f)(params, ids))
    int4 = perplexity(assert_matches_expanded(f, compressed, ids))
    print(dense, int4)
    assert dense < 150 and int4 < 1.3 * dense
    assert_nothing_is_expanded(f, compressed, ids[:, :16], 7)


@pytest.mark.sweep
def test_a_bert_that_ranks_passages():
    tensors, tokenizer = published("cross-encoder/ms-marco-MiniLM-L6-v2")
    f, shapes = bert()
    params = filled(shapes, partial(minilm_tensor, tensors))
    words = prose().split()

    def pair(question, passage):
        first, second = (tokenizer.encode(text).ids for text in (question, passage))
        segments = [0] * len(first) + [1] * len(second[1:])
        return np.array([(first + second[1:])[:64]]), np.array([segments[:64]])

    starts = range(0, 48 * 64, 64)
    batches = [pair(" ".join(words[i : i + 6]), " ".join(words[i + 6 : i + 70])) for i in starts]
    compressed, report = compress_model(f, params, batches, GPTQ)
    assert len(report) == 6 * 6 + 1

    question = "How many people live in Berlin?"
    answer = pair(question, "About 3.7 million people live in Berlin.")
    other = pair(question, "A tuple is a sequence that never changes.")
    assert assert_matches_expanded(f, compressed, answer) > 5
    assert assert_matches_expanded(f, compressed, other) < -5
    assert_nothing_is_expanded(f, compressed, batches[0], len(report))
