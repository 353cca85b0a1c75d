"""The support table, made by asking the planner."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithmPreset

from jax_mma.api import explain
from jax_mma.arrays.quantized import quantize
from jax_mma.arrays.sparse import prune
from jax_mma.bench import FORMATS

_SIZE = 4096

# The tokens and the weight, as `jax.eval_shape` gives them.
Operands = tuple[Any, Any]


class _Kind(NamedTuple):
    tokens: str
    weight: str
    group_size: int | None = None
    precision: Any = None

    def __str__(self) -> str:
        groups = f", groups of {self.group_size}" if self.group_size else ""
        precision = (
            f", `{getattr(self.precision, 'name', self.precision)}`" if self.precision else ""
        )
        return f"{self.tokens} x {self.weight}{groups}{precision}"

    def shapes(self, *, sparse: bool) -> Operands:
        def stored(dense: jax.Array) -> Any:
            weight = prune(dense, axis=-1) if sparse else dense
            if self.group_size:
                return quantize(weight, self.weight, axis=-1, group_size=self.group_size)
            return weight.astype(self.weight)

        weight = jax.eval_shape(stored, jax.ShapeDtypeStruct((_SIZE, _SIZE), jnp.float32))
        return jax.ShapeDtypeStruct((_SIZE, _SIZE), self.tokens), weight


_KINDS = (
    _Kind("bfloat16", "bfloat16"),
    _Kind("float16", "float16"),
    _Kind("float16", "float16", precision=DotAlgorithmPreset.F16_F16_F16),
    _Kind("float32", "float32"),
    _Kind("float32", "float32", precision="highest"),
    _Kind("float64", "float64"),
    _Kind("int8", "int8"),
    _Kind("uint8", "int8"),
    _Kind("int8", "int4"),
    _Kind("float8_e4m3fn", "float8_e4m3fn"),
    _Kind("float8_e5m2", "float8_e4m3fn"),
    _Kind("float8_e4m3fn", "float8_e4m3fn", precision="highest"),
    _Kind("float8_e4m3fnuz", "float8_e4m3fnuz"),
    _Kind("float4_e2m1fn", "float4_e2m1fn"),
    _Kind("bfloat16", "int8"),
    _Kind("float16", "float8_e4m3fn"),
    _Kind("float16", "int4", 128),
    _Kind("bfloat16", "float6_e2m3fn", 32),
    _Kind("bfloat16", "float4_e2m1fn", 32),
)

# The benchmark's formats for the checkpoints that are published, by the label of their line.
_PUBLISHED = {
    "bfloat16 x uint4, groups of 128 with zero points (GPTQ, AWQ)": "dense_uint4",
    "bfloat16 x uint8, groups of 128 with zero points": "dense_uint8_weight",
    "bfloat16 x int4, groups of 128 in act-order": "dense_int4_act_order",
    "bfloat16 x NVFP4": "dense_nvfp4_weight",
    "bfloat16 x MXFP4": "dense_mxfp4_weight",
    "bfloat16 x float8_e4m3fn, blocks of 128 x 128": "dense_block_fp8_weight",
    "float8_e4m3fn, groups of 128 x blocks of 128 x 128 (DeepSeek)": "dense_block_fp8",
    "MXFP8 x MXFP8": "dense_mxfp8",
    "MXFP4 x MXFP4": "dense_mxfp4",
}


def support_table(target_names: Sequence[str]) -> str:
    """Markdown: what `backend="mma"` runs for 4096 tokens and a 4096 x 4096 [out, in] weight."""
    header = [f"{name} {form}" for name in target_names for form in ("dense", "2:4")]
    rows = [["tokens x weight", *header], ["---"] * (len(header) + 1)]
    with jax.enable_x64():
        for label, dense, sparse, precision in _lines():
            cells = [
                _choice(*operands, precision, target)
                for target in target_names
                for operands in (dense, sparse)
            ]
            rows.append([label, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _lines() -> Iterator[tuple[str, Operands, Operands, Any]]:
    """Each has a label, the operands with a dense and with a 2:4 weight, and the precision."""
    for kind in _KINDS:
        yield str(kind), kind.shapes(sparse=False), kind.shapes(sparse=True), kind.precision
    for label, name in _PUBLISHED.items():
        dense, sparse = (
            replace(FORMATS[name], sparse=sparse).shapes(_SIZE, _SIZE, _SIZE)
            for sparse in (False, True)
        )
        yield label, dense, sparse, None


def _choice(tokens: Any, weight: Any, precision: Any, target: str) -> str:
    options = {"transpose_b": True, "precision": precision, "target": target}
    try:
        choice = explain(tokens, weight, backend="mma", **options)
    except ValueError:
        return "XLA"
    return f"`{choice.instruction}`" if choice.instruction else "kernel"
