"""An expert layer of gpt-oss, from an MXFP4 checkpoint: on one device, and with experts over four.

Without arguments it writes a small checkpoint of random weights. To run it on a CPU:

    JAX_NUM_CPU_DEVICES=4 python examples/mixture_of_experts.py [FOLDER]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

import jax_mma

PREFIX = "model.layers.0.mlp."
EXPERTS_PER_TOKEN = 4
TOKENS = 16


class Experts(NamedTuple):
    """The weights are [experts, in, out], and the biases [experts, out]."""

    gate_and_up: tuple[jax_mma.Quantized, jax_mma.Quantized]
    gate_and_up_bias: tuple[jax.Array, jax.Array]
    down: jax_mma.Quantized
    down_bias: jax.Array


class Router(NamedTuple):
    weight: jax.Array
    bias: jax.Array


def load_layer(path: Path) -> tuple[Router, Experts]:
    tensors = jax_mma.load(path, names=lambda name: name.startswith(PREFIX))
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}
    # The file's outputs alternate between gate and up. Parting them copies the 4-bit weight once.
    both, biases = tensors["experts.gate_up_proj"], tensors["experts.gate_up_proj_bias"]
    experts = Experts(
        gate_and_up=(both[:, 0::2].mT, both[:, 1::2].mT),
        gate_and_up_bias=(biases[:, 0::2], biases[:, 1::2]),
        down=tensors["experts.down_proj"].mT,
        down_bias=tensors["experts.down_proj_bias"],
    )
    return Router(tensors["router.weight"].T, tensors["router.bias"]), experts


def clamped_swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    gate, up = jnp.minimum(gate, 7), jnp.clip(up, -7, 7)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


def layer(x: jax.Array, router: Router, experts: Experts, first: Any = 0) -> jax.Array:
    """What `experts` add to each token. The first of them has the number `first`."""
    logits = jnp.matmul(x, router.weight, preferred_element_type=jnp.float32) + router.bias
    best, chosen = jax.lax.top_k(logits, min(EXPERTS_PER_TOKEN, len(router.bias)))

    # Each token is copied for each of its experts, and the copies are sorted by expert.
    order = jnp.argsort(chosen.ravel())
    copies = x[order // chosen.shape[1]]
    sizes = jnp.bincount(chosen.ravel(), length=len(router.bias))

    hidden = jax_mma.ragged_dot(
        copies,
        experts.gate_and_up,
        sizes,
        group_offset=first,
        bias=experts.gate_and_up_bias,
        activation=clamped_swiglu,
    )
    outputs = jax_mma.ragged_dot(
        hidden, experts.down, sizes, group_offset=first, bias=experts.down_bias
    )
    unsorted = outputs[jnp.argsort(order)].reshape(*chosen.shape, -1)
    return jnp.einsum("te,tem->tm", jax.nn.softmax(best), unsorted.astype(jnp.float32))


def on_a_mesh(x: jax.Array, router: Router, experts: Experts) -> jax.Array:
    """Each device holds some experts, and gives zeros for the others' tokens."""

    def shard(x: jax.Array, router: Router, own: Experts) -> jax.Array:
        first = jax.lax.axis_index("experts") * own.down.shape[0]
        return jax.lax.psum(layer(x, router, own, first), "experts")

    return jax.shard_map(shard, in_specs=(P(), P(), P("experts")), out_specs=P())(
        x, router, experts
    )


def write_random_checkpoint(folder: Path, experts: int = 8, width: int = 192) -> None:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray[Any, Any]:
        return (random.standard_normal(shape) / 8).astype(jnp.bfloat16)

    tensors = {"router.weight": normal(experts, width), "router.bias": normal(experts)}
    for name, outputs in (("experts.gate_up_proj", 2 * width), ("experts.down_proj", width)):
        groups = (experts, outputs, width // 32)
        tensors[f"{name}_blocks"] = random.integers(0, 256, (*groups, 16), np.uint8)
        tensors[f"{name}_scales"] = random.integers(120, 123, groups, np.uint8)  # 2^-7 to 2^-5
        tensors[f"{name}_bias"] = normal(experts, outputs)
    save_file({PREFIX + name: each for name, each in tensors.items()}, folder / "model.safetensors")


def main(arguments: list[str]) -> None:
    with TemporaryDirectory() as scratch:
        if not arguments:
            write_random_checkpoint(Path(scratch))
        router, experts = load_layer(Path(arguments[0] if arguments else scratch))
    width, count = router.weight.shape
    x = jax.random.normal(jax.random.key(0), (TOKENS, width), jnp.bfloat16)
    on_one_device = jax.device_get(jax.jit(layer)(x, router, experts))

    devices = jax.devices()[: np.gcd(count, min(jax.device_count(), 4))]
    with jax.set_mesh(jax.make_mesh((len(devices),), ("experts",), devices=devices)):
        x, router = jax.device_put((x, router), P())
        spread = jax.jit(on_a_mesh)(x, router, jax.device_put(experts, P("experts")))

    print(f"experts: {count}")
    print(f"bits for each weight: {8 * experts.down.nbytes / np.prod(experts.down.shape)}")
    print(f"devices: {len(devices)}")
    print(
        f"largest difference from one device: {abs(jax.device_get(spread) - on_one_device).max()}"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
