"""What `rewrite` adds to tracing and lowering a model. It needs NVRTC and Flax, but no GPU.

Each figure is the least CPU time among several new processes, which other load changes little.
"""

import gc
import os
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_mma
from benchmarks.overheads import least, start_jax, trace_and_lower
from benchmarks.stock_models import BertClassifier, Gpt2

_IDS = jax.ShapeDtypeStruct((1, 16), jnp.int32)


def gpt2() -> tuple[Callable[..., jax.Array], Any, Any]:
    graph, state = nnx.split(nnx.eval_shape(lambda: Gpt2(nnx.Rngs(0))))
    return lambda state, ids: nnx.merge(graph, state)(ids), state, _IDS


def bert() -> tuple[Callable[..., jax.Array], Any, Any]:
    model, batch = BertClassifier(), (_IDS, _IDS)
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), batch), batch


def _in_int4(keys: Any, weight: jax.Array) -> Any:
    path = jax.tree_util.keystr(keys, simple=True, separator=".")
    if "words" in path:
        axis: Any = -1
    elif "kernel" not in path or "classifier" in path:
        return weight
    elif "attention" in path:
        axis = (-3, -2) if ".out." in path else -3
    else:
        axis = -2
    return jax_mma.quantize(weight, jnp.int4, axis, group_size=128)


def lower(model: Callable[[], Any], platform: str, is_compressed: bool) -> list[float]:
    f, params, batch = model()
    if is_compressed:
        params = jax.eval_shape(lambda params: jax.tree.map_with_path(_in_int4, params), params)
        f = jax_mma.rewrite(f)
    # Making the parameters has traced parts of the model.
    jax.clear_caches()
    start_jax()
    gc.collect()  # Otherwise a full collection, of 80 ms, falls into some runs and not others.
    return [sum(trace_and_lower(f, params, batch, platform=platform))]


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    print(f"JAX {jax.__version__}")
    with TemporaryDirectory() as cache:  # the first of the processes fills it
        for model in (gpt2, bert):
            for platform in ("cpu", "cuda"):
                [dense] = least(cache, lower, model, platform, False)
                [int4] = least(cache, lower, model, platform, True)
                print(
                    f"{model.__name__}, {platform}: dense {dense:.0f} ms, int4 through rewrite "
                    f"{int4:.0f} ms, {int4 / dense:.2f} times"
                )


if __name__ == "__main__":
    main()
