"""Checks a product, element by element, against float64."""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jax_mma import isa
from jax_mma.api import matmul
from jax_mma.arrays.base import bits_of, todense
from jax_mma.arrays.quantized import Quantized, as_operand
from jax_mma.ops.dtypes import is_inexact, precision_of
from jax_mma.plan.arithmetic import MAX_TOKENS_WITH_EXACT_SCALES
from jax_mma.plan.problem import Precision
from jax_mma.runtime.device import current_device

__all__ = ["assert_matmul_close"]

Array = np.ndarray[Any, Any]

# These precisions may cut an operand to so many significant bits. The others keep them all.
_OPERAND_BITS = {
    Precision.BF16: 8,
    Precision.DEFAULT: 11,
    Precision.FAST_FP8: 11,
    Precision.F16: 11,
    Precision.F16_SUMS: 11,
    Precision.TF32: 11,
    Precision.BF16_X3: 16,
}
_MIN_NORMAL_F16 = 2.0**-14
_FP8_SUM_UNIT = 2.0**-13
_FP8_PROMOTION_K = 128


# The reference is calculated on the host.
@jax.transfer_guard("allow")
def assert_matmul_close(actual: Any, a: Any, b: Any, **options: Any) -> None:
    """Asserts that `actual` is `jax_mma.matmul(a, b, **options)`, as closely as its types allow.

    Each element has its own bound, which grows with K and with the sum of the magnitudes of its
    products. Integer results must be exact. Shape and type must match too.
    """
    # pytest then points at the caller's line.
    __tracebackhide__ = True
    a, b = as_operand(a), as_operand(b)
    plain: dict[str, Any] = options | {"backend": "xla", "instruction": None}
    promised = jax.eval_shape(lambda: matmul(a, b, **plain))
    actual = np.asarray(actual)
    if (actual.shape, actual.dtype) != (promised.shape, promised.dtype):
        raise AssertionError(
            f"The result is {actual.dtype}{list(actual.shape)}, but should be "
            f"{promised.dtype}{list(promised.shape)}."
        )
    with np.errstate(all="ignore"):
        exact, error = _before_activation(a, b, actual.dtype, options)
        if activation := options.get("activation"):
            exact, error = _through_activation(activation, exact, error)
        wrong = ~_could_round_to(_widened(actual), exact, error, actual.dtype)
    if wrong.any():
        first = tuple(int(index) for index in np.argwhere(wrong)[0])
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong. The first, at {list(first)}, is "
            f"{actual[first]}, but float64 gives {exact[first]} and the arithmetic explains at "
            f"most {error[first]:.3g} beside the final rounding."
        )


def _widened(array: Any) -> Array:
    array = np.asarray(array)
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _matrix(operand: Any, transpose: bool) -> Array:
    """The operand in float64. It is a copy, which the caller may overwrite."""
    if isinstance(operand, Quantized):
        with jax.enable_x64(True):
            dense = _widened(operand.dequantized(np.float64))
    else:
        dense = _widened(todense(operand))
    return dense.swapaxes(-1, -2) if transpose and dense.ndim > 1 else dense


def _before_activation(
    a: Any, b: Any, result: np.dtype[Any], options: dict[str, Any]
) -> tuple[Array, Array]:
    """The exact values, and how far each may be off."""
    left = _matrix(a, options.get("transpose_a", False))
    right = _matrix(b, options.get("transpose_b", False))
    alpha, beta = (_widened(options.get(name, 1)) for name in ("alpha", "beta"))
    c, bias = (
        _widened(0 if options.get(name) is None else options[name]) for name in ("c", "bias")
    )
    addend = np.where(beta == 0, 0, beta * c)
    exact = np.asarray(alpha * (left @ right) + addend + bias)

    # This is done in place, because a large weight takes gigabytes in float64.
    left, right = (np.abs(each, out=each).real for each in (left, right))
    magnitudes = np.abs(alpha) * (left @ right)
    unit = 2.0**-53 if bits_of(result) > 32 and result != np.complex64 else 2.0**-24
    scaled = isinstance(a, Quantized) or isinstance(b, Quantized)
    exact_sums = not (scaled or is_inexact(a.dtype) or is_inexact(b.dtype)) and (
        not is_inexact(result) or max(bits_of(a.dtype), bits_of(b.dtype)) <= 8
    )
    whole_terms = all(np.all(term == np.round(term)) for term in (alpha, addend, bias))
    if exact_sums and whole_terms and not is_inexact(result):
        return exact, np.zeros_like(magnitudes)
    relative = 0 if exact_sums else _sum_error(a.dtype, b.dtype, left.shape[-1], unit, options)
    if _may_round_weight(a, b, left.shape[-1], options):
        relative += 2.0**-8
    error = (relative + 8 * unit) * magnitudes + 4 * unit * (np.abs(addend) + np.abs(bias))
    asks_for_f16 = precision_of(options.get("precision")).allows_f16 or options.get("instruction")
    if asks_for_f16 and jnp.float16 in (a.dtype, b.dtype) and current_device().target.flushes_f16:
        small_left, small_right = (each * (each < _MIN_NORMAL_F16) for each in (left, right))
        error += np.abs(alpha) * (small_left @ right + left @ small_right)
    if unit > 2.0**-53:  # Backends may flush subnormal f32 values.
        error += left.shape[-1] * float(np.finfo(np.float32).tiny)
    return exact, np.asarray(error)


def _may_round_weight(a: Any, b: Any, k: int, options: dict[str, Any]) -> bool:
    """Whether a kernel may round the codes times their group scales to the tokens' bf16."""

    def has_groups(weight: Any, axis: int) -> bool:
        if not isinstance(weight, Quantized):
            return False
        return weight.block_shape[max(axis, -weight.ndim)] < k or weight.zero_point is not None

    def is_many_in_bf16(tokens: Any) -> bool:
        return (
            tokens.dtype == jnp.bfloat16 and prod(tokens.shape) > MAX_TOKENS_WITH_EXACT_SCALES * k
        )

    return precision_of(options.get("precision")) is Precision.DEFAULT and (
        (has_groups(a, -2 if options.get("transpose_a") else -1) and is_many_in_bf16(b))
        or (has_groups(b, -1 if options.get("transpose_b") else -2) and is_many_in_bf16(a))
    )


def _sum_error(
    a: np.dtype[Any], b: np.dtype[Any], k: int, unit: float, options: dict[str, Any]
) -> float:
    """How far a sum may be off, as a share of the sum of its products' magnitudes."""
    precision = precision_of(options.get("precision"))
    # Tensor cores truncate, so errors add up in one direction: half a unit for each product.
    error = k / 2 * unit
    if unit > 2.0**-53 and (kept := _OPERAND_BITS.get(precision)):
        for dtype in (a, b):
            if is_inexact(dtype) and ml_dtypes.finfo(dtype).nmant >= kept:
                error += 2.0 ** (1 - kept)
    pinned = [each for each in isa.instructions() if each.name == options.get("instruction")]
    if precision is Precision.F16_SUMS or (pinned and pinned[0].c_type.bits == 16):
        # The sum is rounded after each instruction, and the smallest adds four products.
        sum_bits = pinned[0].c_type.significant_bits if pinned else 11
        error += (k / 4 + 1) * 2.0 ** (1 - sum_bits)
    if all(dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2) for dtype in (a, b)):
        summed = {Precision.DEFAULT: min(k, _FP8_PROMOTION_K), Precision.FAST_FP8: k}
        error += summed.get(precision, 0) * _FP8_SUM_UNIT
    return error


def _through_activation(
    activation: Callable[[jax.Array], jax.Array], exact: Array, error: Array
) -> tuple[Array, Array]:
    def apply(values: Array, dtype: Any = None) -> Array:
        with jax.enable_x64(dtype is None):
            return _widened(activation(jnp.asarray(values, dtype)))

    result = apply(exact)
    # The sums are shifted up, down and, for functions like softmax, differently from their
    # neighbours.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), exact.shape)
    error = np.nan_to_num(error)
    moves = (np.abs(apply(exact + error * sign) - result) for sign in (1, -1, signs, -signs))
    spread = reduce(np.fmax, moves)
    # This allows for the function's own f32 arithmetic, in XLA's version or any as good.
    own = 4 * np.abs(apply(exact, np.complex64 if np.iscomplexobj(exact) else np.float32) - result)
    argument = np.minimum(np.abs(exact), 8) if exact.shape == result.shape else 0
    own += 2.0**-21 * (np.abs(result) + argument)
    return result, np.nan_to_num(spread + own)


def _could_round_to(actual: Array, exact: Array, error: Array, dtype: np.dtype[Any]) -> Array:
    if np.iscomplexobj(exact):
        return np.abs(actual - exact) <= error + np.abs(exact) * float(np.finfo(dtype).eps)
    error = np.where(np.isfinite(exact), error, 0)
    lowest, highest = _rounded(exact - error, dtype), _rounded(exact + error, dtype)
    return ((lowest <= actual) & (actual <= highest)) | (np.isnan(actual) & np.isnan(lowest))


def _rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    if dtype == np.bool_:
        return _widened(values != 0)
    if jnp.issubdtype(dtype, jnp.integer):
        info = ml_dtypes.iinfo(dtype)
        return np.clip(np.round(np.nan_to_num(values)), info.min, info.max)
    if bits_of(dtype) <= 8:
        largest = float(ml_dtypes.finfo(dtype).max)
        values = np.clip(values, -largest, largest)
    return _widened(np.asarray(values).astype(dtype))
