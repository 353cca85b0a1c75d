"""A row's contenders, and the result that they must give."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_mma
from benchmarks.job import BASELINE, OURS
from benchmarks.rows import Row
from jax_mma.arrays.base import todense
from jax_mma.bench import FORMATS, Format, check
from jax_mma.timing import Contender, random_array, rotation

_BF16 = FORMATS["dense_bf16"]
_BATCH = 8

# A fallback to XLA must not be timed as ours.
matmul = partial(jax_mma.matmul, backend="mma")

Entrants = dict[str, Callable[[], Contender]]


@dataclass(frozen=True)
class Workload:
    """The baseline has dense bf16 operands of its own. All other entrants must give `expected`."""

    entrants: Entrants
    expected: Any
    tolerance: float = _BF16.tolerance(0)
    details: dict[str, Any] = field(default_factory=dict)
    by_wall_clock: bool = False
    untuned: tuple[str, ...] = (OURS,)  # the entrants whose compilation times nothing

    def compiled_ahead(self) -> "Workload":
        """Does the work that a busy device cannot disturb."""
        check(self.expected, self.expected, self.tolerance)
        entrants = {name: cache(enter) for name, enter in self.entrants.items()}
        for name in self.untuned:
            with suppress(Exception):  # The row tries again, and reports it.
                entrants[name]()
        return replace(self, entrants=entrants)


def can_compile_ahead(row: Row) -> bool:
    """Whether the row's expected result comes from `reference`."""
    return bool(format_of(row.case)) or row.case.startswith("grouped_")


def reference(product: Callable[..., jax.Array], dtype: Any) -> Callable[..., jax.Array]:
    """XLA's product without its autotuner.

    Its f32 result keeps it apart from any contender's product in the autotuner's cache.
    """

    def rounded(*operands: Any) -> jax.Array:
        sums = product(*operands, preferred_element_type=jnp.float32)
        return lax.optimization_barrier(sums).astype(dtype)

    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    return jax.jit(rounded, compiler_options=options)


def format_of(case: str) -> Format | None:
    """None unless the case is a plain product."""
    return FORMATS.get(case.removeprefix("odd_"))


def workload_for(row: Row) -> Workload:
    if chosen := format_of(row.case):
        return _product(row, chosen)
    kind, _, rest = row.case.partition("_")
    if rest in FORMATS:
        return {"fused": _fused, "training": _training, "batched": _batched}[kind](
            row, FORMATS[rest]
        )
    return {"transposed": _transposed, "prune": _prune, "quantize": _quantize}[kind](row)


@lru_cache(maxsize=32)
def tokens_for(chosen: Format, m: int, k: int) -> Any:
    return chosen.random_tokens(m, k)


@lru_cache(maxsize=32)
def weights_for(chosen: Format, n: int, k: int) -> Iterator[Any]:
    return rotation(chosen.random_weight(n, k))


def ours(row: Row, chosen: Format) -> Contender:
    return Contender.compiled(
        partial(matmul, **chosen.options),
        tokens_for(chosen, row.m, row.k),
        weights_for(chosen, row.n, row.k),
    )


def _jnp_matmul(plain: Format, row: Row) -> Contender:
    tokens = tokens_for(plain, row.m, row.k)
    run = partial(_jitted_matmul(plain), tokens)
    return Contender(lambda w: run(w).block_until_ready(), weights_for(plain, row.n, row.k))


@cache
def _jitted_matmul(plain: Format) -> Callable[..., jax.Array]:
    """All formats share it, so that XLA compiles each shape once."""
    return jax.jit(partial(jnp.matmul, precision=plain.precision))


@cache
def _reference_matmul(plain: Format) -> Callable[..., jax.Array]:
    return reference(partial(jnp.matmul, precision=plain.precision), plain.result)


def result_bytes(row: Row, chosen: Format) -> int:
    return row.m * row.n * jnp.dtype(chosen.result).itemsize


def _product(row: Row, chosen: Format) -> Workload:
    tokens = tokens_for(chosen, row.m, row.k)
    weight = next(weights_for(chosen, row.n, row.k))
    entrants = {OURS: partial(ours, row, chosen), BASELINE: partial(_jnp_matmul, _BF16, row)}
    # XLA has no 2:4 format. A 2:4 int4 weight has no peer at all, so dense int4 stands in.
    if not chosen.sparse or chosen.weight == "int4":
        entrants["xla"] = partial(_xla, row, chosen)
    explanation = jax_mma.explain(tokens, weight, backend="mma", **chosen.options)
    plain_tokens = todense(tokens).astype(chosen.plain.tokens)
    return Workload(
        entrants,
        _reference_matmul(chosen.plain)(plain_tokens, chosen.expand(weight)),
        chosen.tolerance(row.k),
        {
            "tile": explanation.config.summary["tile"],
            "passes": explanation.passes,
            "bytes": tokens.nbytes + weight.nbytes + result_bytes(row, chosen),
        },
    )


def _xla(row: Row, chosen: Format) -> Contender:
    if chosen == chosen.plain:
        return _jnp_matmul(chosen, row)

    def two_narrow_operands(tokens: jax.Array, weight: jax.Array) -> jax.Array:
        # XLA's fp8 sums are fast unless the highest precision is asked for.
        accurate = chosen.precision is None and chosen.weight != "int8"
        precision = "highest" if accurate else "default"
        return jnp.matmul(
            tokens, weight.T, precision=precision, preferred_element_type=chosen.result
        )

    def weight_only(tokens: jax.Array, weight: jax_mma.Quantized) -> jax.Array:
        # All in bf16. `todense` would give f32, and XLA twice the bytes to move.
        values = weight.values if isinstance(weight.values, jax.Array) else weight.values.todense()
        groups = values.astype(tokens.dtype).reshape(*weight.scale.shape, -1)
        scaled = groups * weight.scale.astype(tokens.dtype)[..., None]
        return tokens @ scaled.reshape(weight.shape).T

    def dequantized(tokens: Any, weight: jax_mma.Quantized) -> jax.Array:
        # XLA fuses the expansion with the rounding, so only bf16 reaches memory.
        return todense(tokens).astype(jnp.bfloat16) @ chosen.expand(weight)

    weights = weights_for(chosen, row.n, row.k)
    if chosen.sparse:
        weights = rotation(with_zeros(next(weights)))
    function: Callable[..., jax.Array] = weight_only
    only_scales_rows = chosen.symmetric and chosen.group_rows == 1 and not chosen.act_order
    if chosen.has_scaled_tokens or not only_scales_rows or chosen.scale == "float8_e4m3fn":
        function = dequantized
    elif chosen.tokens == chosen.weight:
        function = two_narrow_operands
    return Contender.compiled(function, tokens_for(chosen, row.m, row.k), weights)


@jax.jit
def with_zeros(weight: Any) -> Any:
    """A 2:4 weight as a dense one of the same type, with the same scales."""
    if isinstance(weight, jax_mma.Quantized):
        return jax_mma.Quantized(weight.values.todense(), weight.scale)
    return weight.todense()


def _beside_jnp(
    in_ours: Callable[..., Any],
    in_jnp: Callable[..., Any],
    fixed: Any,
    weight: Any,
    dense: jax.Array,
) -> Workload:
    """`dense` is `weight` with zeros where that is pruned."""
    in_jnp = jax.jit(in_jnp)
    # Zeros draw less power, and so would make the baseline faster than on real weights.
    full = random_array(dense.shape, dense.dtype, dense.shape[-2] ** -0.5, seed=2)
    entrants = {
        OURS: lambda: Contender.compiled(in_ours, fixed, rotation(weight)),
        BASELINE: lambda: Contender.compiled(in_jnp, fixed, rotation(full)),
    }
    return Workload(entrants, in_jnp(fixed, dense))


def _layer_inputs(row: Row) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Tokens, a bias, and an array like the result."""
    bias = random_array((row.n,), jnp.bfloat16, 1, seed=3)
    like_result = random_array((row.m, row.n), jnp.bfloat16, 1, seed=4)
    return tokens_for(_BF16, row.m, row.k), bias, like_result


def _fused(row: Row, chosen: Format) -> Workload:
    def in_ours(inputs: Any, weight: Any) -> jax.Array:
        x, bias, residual = inputs
        return matmul(x, weight, bias=bias, c=residual, activation=jax.nn.gelu, **chosen.options)

    def in_jnp(inputs: Any, weight: jax.Array) -> jax.Array:
        x, bias, residual = inputs
        return jax.nn.gelu((x @ weight).astype(jnp.float32) + residual + bias).astype(x.dtype)

    weight = chosen.random_weight(row.n, row.k)
    return _beside_jnp(in_ours, in_jnp, _layer_inputs(row), weight, chosen.expand(weight))


def _training(row: Row, chosen: Format) -> Workload:
    """A layer's result and its three gradients. A 2:4 weight is pruned anew in every step."""

    def step(layer: Callable[..., jax.Array], inputs: Any, weight: jax.Array) -> Any:
        x, bias, cotangent = inputs
        result, backward = jax.vjp(layer, x, weight, bias)
        return result, backward(cotangent)

    def in_ours(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
        stored = jax_mma.prune(weight) if chosen.sparse else weight
        return matmul(x, stored, bias=bias, activation=jax.nn.gelu)

    def in_jnp(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
        return jax.nn.gelu((x @ weight).astype(jnp.float32) + bias).astype(x.dtype)

    weight = _BF16.random_weight(row.n, row.k)
    dense = _pruned_in_jnp(weight) if chosen.sparse else weight
    workload = _beside_jnp(
        partial(step, in_ours), partial(step, in_jnp), _layer_inputs(row), weight, dense
    )
    result, (x_gradient, weight_gradient, bias_gradient) = workload.expected
    if chosen.sparse:
        weight_gradient = jnp.where(dense != 0, weight_gradient, 0)
    return replace(workload, expected=(result, (x_gradient, weight_gradient, bias_gradient)))


def _batched(row: Row, chosen: Format) -> Workload:
    tokens = random_array((_BATCH, row.m, row.k), jnp.bfloat16, 1, seed=1)
    dense = random_array((_BATCH, row.k, row.n), jnp.bfloat16, row.k**-0.5, seed=2)
    weight = jax_mma.prune(dense) if chosen.sparse else dense
    dense = with_zeros(weight) if chosen.sparse else dense
    workload = _beside_jnp(matmul, jnp.matmul, tokens, weight, dense)
    return replace(workload, details={"batch": _BATCH})


def _transposed(row: Row) -> Workload:
    tokens, weight = tokens_for(_BF16, row.m, row.k), _BF16.random_weight(row.n, row.k)
    if row.case == "transposed_a":
        return _beside_jnp(
            partial(matmul, transpose_a=True), lambda x, w: x.T @ w, tokens.T, weight, weight
        )
    return _beside_jnp(
        partial(matmul, transpose_b=True), lambda x, w: x @ w.T, tokens, weight.T, weight.T
    )


def _preparation(row: Row, prepare: Callable[..., Any], expect: Callable[..., Any]) -> Workload:
    """Its baseline is one pass that reads and writes the bf16 weight."""
    weights = weights_for(_BF16, row.n, row.k)

    def in_ours() -> Contender:
        contender = Contender.compiled(lambda _, weight: prepare(weight), None, weights)
        return replace(contender, to_jax=jax.jit(lambda result: result.todense()))

    baseline = partial(Contender.compiled, lambda _, weight: -weight, None, weights)
    return Workload({OURS: in_ours, BASELINE: baseline}, expect(next(weights)))


def _prune(row: Row) -> Workload:
    return replace(_preparation(row, jax_mma.prune, _pruned_in_jnp), tolerance=0)


def _quantize(row: Row) -> Workload:
    return _preparation(row, partial(jax_mma.quantize, dtype=jnp.int8), lambda weight: weight)


@jax.jit
def _pruned_in_jnp(weight: jax.Array) -> jax.Array:
    groups = weight.reshape(-1, 4, weight.shape[1])
    own, other = jnp.abs(groups)[:, :, None], jnp.abs(groups)[:, None]
    wins_tie = jnp.tri(4, k=-1, dtype=bool)[..., None]
    rank = jnp.sum((other > own) | ((other == own) & wins_tie), axis=2)
    return jnp.where(rank < 2, groups, 0).reshape(weight.shape)
