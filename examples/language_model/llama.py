"""A Llama-style language model on the tensors of its Hugging Face checkpoint, by their own names.

It is plain JAX for dense arrays. `jax_mma.rewrite` runs it on compressed weights.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp

Params = dict[str, jax.Array]
Cache = tuple[jax.Array, jax.Array]  # one block's keys and values, as [position, head, channel]

EMBEDDING = "model.embed_tokens.weight"
FINAL_GAIN = "model.norm.weight"
# The only values that this code implements, which are also the defaults.
_FIXED_SETTINGS = {
    "model_type": "llama",
    "hidden_act": "silu",
    "rope_scaling": None,
    "rope_type": "default",
    "attention_bias": False,
    "mlp_bias": False,
}


@dataclass(frozen=True)
class Config:
    blocks: int
    key_heads: int
    head_size: int
    norm_epsilon: float
    rope_base: float

    @classmethod
    def read(cls, path: Path) -> Self:
        settings = json.loads(path.read_bytes())
        settings |= settings.get("rope_parameters", {})  # where transformers 5 keeps them
        for name, supported in _FIXED_SETTINGS.items():
            if settings.get(name, supported) != supported:
                raise ValueError(
                    f"{path} has {name}={settings[name]!r}, but this example implements only "
                    f"{supported!r}."
                )
        heads = settings["num_attention_heads"]
        return cls(
            blocks=settings["num_hidden_layers"],
            key_heads=settings.get("num_key_value_heads", heads),
            head_size=settings.get("head_dim") or settings["hidden_size"] // heads,
            norm_epsilon=settings["rms_norm_eps"],
            rope_base=settings.get("rope_theta", 10000.0),
        )


def empty_caches(config: Config, params: Params, length: int) -> list[Cache]:
    shape, dtype = (length, config.key_heads, config.head_size), params[FINAL_GAIN].dtype
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.blocks)]


def forward(
    config: Config, params: Params, tokens: jax.Array, caches: list[Cache], start: jax.Array | int
) -> tuple[jax.Array, list[Cache]]:
    """The logits after each of `tokens`, the first of which has position `start`."""
    hidden = params[EMBEDDING][tokens].astype(params[FINAL_GAIN].dtype)
    new_caches = []
    for index, cache in enumerate(caches):
        prefix = f"model.layers.{index}."
        weights = {name.removeprefix(prefix): params[name] for name in params if prefix in name}
        hidden, cache = _block(config, weights, hidden, cache, start)
        new_caches.append(cache)
    hidden = _normalize(config, hidden, params[FINAL_GAIN])
    head = params["lm_head.weight" if "lm_head.weight" in params else EMBEDDING]
    return jnp.matmul(hidden, head.T, preferred_element_type=jnp.float32), new_caches


def logits(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """For a text that starts with `tokens`."""
    return forward(config, params, tokens, empty_caches(config, params, len(tokens)), 0)[0]


@partial(jax.jit, static_argnums=0)  # so that it is traced once, not for every block
def _block(
    config: Config, weights: Params, hidden: jax.Array, cache: Cache, start: jax.Array | int
) -> tuple[jax.Array, Cache]:
    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T

    x = _normalize(config, hidden, weights["input_layernorm.weight"])
    queries, keys, values = (
        linear(f"self_attn.{role}_proj", x).reshape(len(x), -1, config.head_size) for role in "qkv"
    )
    positions = start + jnp.arange(len(x))
    queries, keys = (_rotate(config, each, positions) for each in (queries, keys))
    cache = cache[0].at[positions].set(keys), cache[1].at[positions].set(values)
    visible = jnp.arange(len(cache[0])) <= positions[:, None]
    attended = jax.nn.dot_product_attention(queries, *cache, mask=visible[None])
    hidden += linear("self_attn.o_proj", attended.reshape(len(x), -1))

    x = _normalize(config, hidden, weights["post_attention_layernorm.weight"])
    gated = jax.nn.silu(linear("mlp.gate_proj", x)) * linear("mlp.up_proj", x)
    return hidden + linear("mlp.down_proj", gated), cache


def _normalize(config: Config, x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    mean_square = jnp.mean(wide**2, axis=-1, keepdims=True)
    return (wide * jax.lax.rsqrt(mean_square + config.norm_epsilon) * gain).astype(x.dtype)


def _rotate(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary positions, which pair each channel of a head's first half with one of its second."""
    frequencies = config.rope_base ** -(jnp.arange(0, config.head_size, 2) / config.head_size)
    angles = positions[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)
