"""Times `jax_mma.matmul` beside `jnp.matmul`, on any device. docs/performance.md has the method."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mma.api import explain, matmul
from jax_mma.arrays.base import Operand, bits_of, todense
from jax_mma.arrays.quantized import Quantized, quantize
from jax_mma.arrays.sparse import prune
from jax_mma.timing import (
    Contender,
    best_clock,
    kernel_clock,
    random_array,
    rotation,
    turns,
    wall_clock,
)

_FAST_FP8 = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM


@dataclass(frozen=True)
class Format:
    """The operands and options of `tokens[m, k] @ weight[k, n]`.

    Two 8-bit operands without groups have no scales, which is the one form that every library
    takes. With groups, narrow tokens have scales in the same ones as the weight.
    """

    tokens: str
    weight: str
    result: str = "bfloat16"
    sparse: bool = False
    group_size: int | None = None
    scale: str = "float32"
    precision: lax.PrecisionLike = None
    symmetric: bool = True
    group_rows: int = 1  # how many of the weight's rows share a scale
    act_order: bool = False

    @property
    def has_scaled_tokens(self) -> bool:
        return bits_of(self.tokens) <= 8 and self.group_size is not None

    @property
    def transposed(self) -> bool:
        """Whether the weight is stored as [n, k], as the matrix units want narrow types."""
        return self.sparse or bits_of(self.weight) <= 8

    @property
    def plain(self) -> "Format":
        """What `jnp.matmul` would be given instead."""
        if self.tokens == "float32":
            return Format("float32", "float32", "float32", precision=self.precision)
        return Format("bfloat16", "bfloat16")

    @property
    def options(self) -> dict[str, Any]:
        return {
            "transpose_b": self.transposed,
            "precision": self.precision,
            "preferred_element_type": jnp.dtype(self.result),
        }

    def tolerance(self, k: int) -> float:
        """For `check`. A misplaced tile gives more than 1."""
        if self.precision == "highest" and self.result == "float32":
            return 2**-12
        # Fast fp8 sums are cut to 13 bits at every step.
        return 2**-5 + (k * 2**-17 if self.precision is _FAST_FP8 else 0)

    def shapes(self, m: int, n: int, k: int) -> tuple[Any, Any]:
        """The operands as `jax.eval_shape` gives them."""
        dense = jax.ShapeDtypeStruct((n, k) if self.transposed else (k, n), self.plain.weight)
        tokens = jax.ShapeDtypeStruct((m, k), self.tokens)
        if self.has_scaled_tokens:
            plain_tokens = jax.ShapeDtypeStruct((m, k), self.plain.tokens)
            tokens = jax.eval_shape(partial(self._quantized, dtype=self.tokens), plain_tokens)
        return tokens, jax.eval_shape(self.store, dense)

    def random_tokens(self, m: int, k: int) -> Operand:
        if self.has_scaled_tokens:
            return self._quantized(self.plain.random_tokens(m, k), self.tokens)
        return random_array((m, k), self.tokens, 32 if self.tokens == "int8" else 1, seed=1)

    def random_weight(self, n: int, k: int) -> Operand:
        shape = (n, k) if self.transposed else (k, n)
        return self.store(random_array(shape, self.plain.weight, k**-0.5, seed=2))

    def store(self, weight: jax.Array) -> Operand:
        stored = prune(weight, axis=-1) if self.sparse else weight
        if bits_of(self.weight) > 8:
            return stored
        quantized = self._quantized(stored, self.weight)
        if bits_of(self.tokens) <= 8 and not self.has_scaled_tokens:
            return quantized.values
        if self.group_rows == 1 and not self.act_order:
            return quantized
        # The weight is random, so it need not stay the same matrix.
        k = weight.shape[-1]
        return Quantized(
            quantized.values,
            quantized.scale[:: self.group_rows],
            block_shape=(self.group_rows, self.group_size or k),
            permutation=np.random.default_rng(0).permutation(k)[None] if self.act_order else None,
        )

    def _quantized(self, matrix: Any, dtype: str) -> Quantized:
        return quantize(
            matrix,
            dtype,
            -1,
            group_size=self.group_size,
            scale_dtype=self.scale,
            symmetric=self.symmetric,
        )

    @partial(jax.jit, static_argnums=0)
    def expand(self, weight: Operand) -> jax.Array:
        """The same numbers as a weight of the plain format."""
        dense = todense(weight).astype(self.plain.weight)
        return dense.T if self.transposed else dense


_BF16, _FP8, _FP4 = "bfloat16", "float8_e4m3fn", "float4_e2m1fn"
_MX: dict[str, Any] = {"group_size": 32, "scale": "float8_e8m0fnu"}
_ZERO_POINTS: dict[str, Any] = {"group_size": 128, "scale": _BF16, "symmetric": False}
FORMATS = {
    "dense_bf16": Format(_BF16, _BF16),
    "sparse_bf16": Format(_BF16, _BF16, sparse=True),
    "dense_fp8": Format(_FP8, _FP8, precision=_FAST_FP8),
    "sparse_fp8": Format(_FP8, _FP8, sparse=True, precision=_FAST_FP8),
    "dense_fp8_accurate": Format(_FP8, _FP8),
    "sparse_fp8_accurate": Format(_FP8, _FP8, sparse=True),
    "dense_int8": Format("int8", "int8", "int32"),
    "sparse_int8": Format("int8", "int8", sparse=True),
    "dense_int4": Format(_BF16, "int4", group_size=128, scale=_BF16),
    "sparse_int4": Format(_BF16, "int4", sparse=True, group_size=128, scale=_BF16),
    "dense_int8_weight": Format(_BF16, "int8"),
    "sparse_int8_weight": Format(_BF16, "int8", sparse=True),
    "dense_fp8_weight": Format(_BF16, _FP8),
    "dense_fp6_weight": Format(_BF16, "float6_e2m3fn"),
    "dense_mxfp4_weight": Format(_BF16, _FP4, **_MX),
    "dense_nvfp4_weight": Format(_BF16, _FP4, group_size=16, scale=_FP8),
    "dense_uint4": Format(_BF16, "uint4", **_ZERO_POINTS),
    "sparse_uint4": Format(_BF16, "uint4", sparse=True, **_ZERO_POINTS),
    "dense_uint8_weight": Format(_BF16, "uint8", **_ZERO_POINTS),
    "dense_int4_act_order": Format(_BF16, "int4", group_size=128, scale=_BF16, act_order=True),
    "dense_block_fp8_weight": Format(_BF16, _FP8, group_size=128, group_rows=128),
    "dense_block_fp8": Format(_FP8, _FP8, group_size=128, group_rows=128),
    "dense_mxfp8": Format(_FP8, _FP8, **_MX),
    "dense_mxfp4": Format(_FP4, _FP4, **_MX),
    "dense_f32": Format("float32", "float32", "float32", precision="highest"),
    "sparse_f32": Format("float32", "float32", "float32", sparse=True, precision="highest"),
}
DEFAULT_FORMATS = ("dense_bf16", "sparse_bf16")


@jax.jit
def _worst_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """As a share of the element's own magnitude plus the typical one."""
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    size = jnp.abs(expected) + jnp.sqrt(jnp.mean(expected**2))
    errors = jnp.where(actual == expected, 0, jnp.abs(actual - expected) / size)
    return jnp.where(jnp.isnan(errors), inf, errors).max()


def check(actual: Any, expected: Any, tolerance: float) -> None:
    error = max(map(float, jax.tree.leaves(jax.tree.map(_worst_error, actual, expected))))
    if error > tolerance:
        raise RuntimeError(
            f"The result is wrong: an element is off by {error:.3g} of its size, and rounding "
            f"explains {tolerance:.3g}."
        )


class Comparison(NamedTuple):
    format: str
    backend: str  # "mma" for our kernel, or "xla"
    ours_us: float
    jnp_us: float  # on dense operands: f32 for the f32 formats, otherwise bf16
    device_time: bool  # or else wall time, which includes JAX's dispatch

    @property
    def speedup(self) -> float:
        return self.jnp_us / self.ours_us


def compare(m: int, n: int, k: int, *formats: str) -> list[Comparison]:
    """Checks and times `x[m, k] @ w[k, n]` in the named `FORMATS`, on the default device."""
    formats = formats or DEFAULT_FORMATS
    check_sizes(m, n, k, formats)
    return [_compare(m, n, k, name) for name in formats]


def check_sizes(m: int, n: int, k: int, formats: Iterable[str]) -> None:
    if min(m, n, k) < 1:
        raise ValueError(f"Sizes must be positive, but {m=}, {n=} and {k=}.")
    for name in formats:
        if name not in FORMATS:
            raise ValueError(f"Unknown format {name!r}. Use one of {', '.join(FORMATS)}.")
        group = FORMATS[name].group_size or (4 if FORMATS[name].sparse else 1)
        if k % group:
            raise ValueError(f"{name} has groups of {group} along k. Use k={k + -k % group}.")


def _compare(m: int, n: int, k: int, name: str) -> Comparison:
    chosen, plain = FORMATS[name], FORMATS[name].plain
    tokens, weight = chosen.random_tokens(m, k), chosen.random_weight(n, k)
    in_jnp = partial(jnp.matmul, precision=plain.precision)
    ours = Contender.compiled(partial(matmul, **chosen.options), tokens, rotation(weight))
    theirs = Contender.compiled(
        in_jnp, plain.random_tokens(m, k), rotation(plain.random_weight(n, k))
    )
    expected = in_jnp(todense(tokens).astype(plain.tokens), chosen.expand(weight))
    check(ours.result(), expected, chosen.tolerance(k))

    explanation = explain(tokens, weight, **chosen.options)
    [device] = expected.devices()
    clock = best_clock() if device.platform == "gpu" else wall_clock
    contenders = {"ours": ours, "jnp": theirs}
    for turn in turns(contenders):
        contenders[turn].take_turn(clock)
    return Comparison(
        name, explanation.backend, ours.microseconds, theirs.microseconds, clock is kernel_clock
    )
