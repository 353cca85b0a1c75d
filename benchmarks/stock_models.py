"""GPT-2 and a BERT classifier, in Flax's own layers. They know nothing of compressed weights.

The default sizes are those of distilgpt2 and of cross-encoder/ms-marco-MiniLM-L6-v2.
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx


class Gpt2Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Gpt2(nnx.Module):
    """The blocks are scanned, and the embedding is the output layer too."""

    def __init__(
        self,
        rngs: nnx.Rngs,
        words: int = 50257,
        positions: int = 1024,
        width: int = 768,
        heads: int = 12,
        layers: int = 6,
    ) -> None:
        self.words = nnx.Embed(words, width, rngs=rngs)
        self.positions = nnx.Embed(positions, width, rngs=rngs)
        self.blocks = nnx.vmap(partial(Gpt2Block, width, heads))(rngs.split(layers))
        self.norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def run_blocks(x: jax.Array, block: Gpt2Block) -> jax.Array:
            return block(x)

        x = self.words(ids) + self.positions(jnp.arange(ids.shape[-1]))
        return self.words.attend(self.norm(run_blocks(x, self.blocks)))


class BertClassifier(nn.Module):
    """The blocks are unrolled. `batch` holds the ids of the words and of their segments."""

    words: int = 30522
    positions: int = 512
    width: int = 384
    heads: int = 12
    layers: int = 6
    classes: int = 1

    @nn.compact
    def __call__(self, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        ids, segments = batch
        norm = partial(nn.LayerNorm, epsilon=1e-12)
        x = nn.Embed(self.words, self.width, name="words")(ids)
        x += nn.Embed(2, self.width, name="segments")(segments)
        x += nn.Embed(self.positions, self.width, name="positions")(jnp.arange(ids.shape[-1]))
        x = norm(name="norm")(x)
        for i in range(self.layers):
            attended = nn.MultiHeadDotProductAttention(self.heads, name=f"attention_{i}")(x)
            x = norm(name=f"attention_norm_{i}")(x + attended)
            hidden = nn.gelu(nn.Dense(4 * self.width, name=f"up_{i}")(x), approximate=False)
            x = norm(name=f"mlp_norm_{i}")(x + nn.Dense(self.width, name=f"down_{i}")(hidden))
        pooled = jnp.tanh(nn.Dense(self.width, name="pooler")(x[:, 0]))
        return nn.Dense(self.classes, name="classifier")(pooled)
