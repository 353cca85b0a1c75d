"""The types in which a product is summed and returned, and the precision that was asked for."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mma.arrays.base import Operand, bits_of
from jax_mma.arrays.quantized import Quantized
from jax_mma.plan.problem import Precision

DType = np.dtype[Any]

_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
_WIDE_UNSIGNED = (np.uint32, np.uint64)

# A preset that is missing here, such as one that a later JAX adds, gets full f32.
_PRESETS = {
    "DEFAULT": Precision.DEFAULT,
    "ANY_F8_ANY_F8_F32": Precision.DEFAULT,
    "ANY_F8_ANY_F8_ANY": Precision.DEFAULT,
    "ANY_F8_ANY_F8_F32_FAST_ACCUM": Precision.FAST_FP8,
    "ANY_F8_ANY_F8_ANY_FAST_ACCUM": Precision.FAST_FP8,
    "F16_F16_F16": Precision.F16_SUMS,
    "F16_F16_F32": Precision.F16,
    "BF16_BF16_BF16": Precision.BF16,
    "BF16_BF16_F32": Precision.BF16,
    "BF16_BF16_F32_X3": Precision.BF16_X3,
    "BF16_BF16_F32_X9": Precision.BF16_X9,
    "TF32_TF32_F32": Precision.TF32,
    "F64_F64_F64": Precision.F64,
}

_LEVELS = {
    lax.Precision.DEFAULT: Precision.DEFAULT,
    lax.Precision.HIGH: Precision.TF32,
    lax.Precision.HIGHEST: Precision.F32,
}


def precision_of(precision: Any) -> Precision:
    """Accepts every spelling that `lax.dot_general` does."""
    if isinstance(precision, Precision):
        return precision
    if precision is None:
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        precision = lax.DotAlgorithmPreset[precision]
    if isinstance(precision, lax.DotAlgorithmPreset):
        return _PRESETS.get(precision.name, Precision.F32)
    if isinstance(precision, lax.DotAlgorithm):
        return Precision.F64 if bits_of(precision.accumulation_type) == 64 else Precision.F32
    try:
        each = precision if isinstance(precision, tuple | list) else [precision]
        return _LEVELS[max(map(lax.Precision, each), key=lambda level: level.value)]
    except (ValueError, TypeError):
        raise ValueError(
            f"Unknown precision {precision!r}. Use a lax.Precision or a lax.DotAlgorithmPreset, or "
            'the name of one, such as "highest".'
        ) from None


def has_x64() -> bool:
    return jax.config.jax_enable_x64  # type: ignore[attr-defined]


def is_narrow(dtype: DType) -> bool:
    return bits_of(dtype) <= 8


def is_inexact(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact) or bits_of(dtype) == 6


def has_wide_range(dtype: DType) -> bool:
    """Whether the type's largest values could overflow f32 when they are multiplied."""
    return dtype in (jnp.bfloat16, jnp.float32)


def _is_wide_float(dtype: DType) -> bool:
    return is_inexact(dtype) and bits_of(dtype) > 32


def _is_unsigned(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.unsignedinteger) or dtype == np.bool_


def _integer(*, unsigned: bool, bits: int) -> DType:
    return np.dtype(f"{'uint' if unsigned else 'int'}{max(bits, 32)}")


def _promoted(*types: Any) -> DType:
    """A product widens its operands itself, so strict promotion has nothing to forbid here."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*types)


def preferred_dtype(asked_for: Any) -> DType | None:
    if asked_for is None:
        return None
    dtype = jax.dtypes.canonicalize_dtype(asked_for)
    if bits_of(dtype) == 6:
        raise ValueError(
            f"JAX has no arrays of {dtype}. Ask for a wider result, and `quantize` that."
        )
    return dtype


def result_dtype(
    natural: DType, preferred: DType | None, epilogue: DType, returned: DType, *, activated: bool
) -> DType:
    """The result's type. The epilogue calculates in `epilogue`, and its last step gives `returned`.

    Unless the caller names a type, nothing that the epilogue adds is cut off: no fraction of an
    integer product, and no imaginary part of a real one.
    """
    if preferred is not None:
        return preferred
    is_complex = "c" in (returned.kind, epilogue.kind)
    outgrows_integers = not is_inexact(natural) and (activated or is_inexact(returned))
    return returned if is_complex or outgrows_integers else natural


def natural_dtype(a: Operand, b: Operand) -> DType:
    """The result's type if the caller names none and the epilogue keeps integers whole."""
    if a.dtype == b.dtype == np.bool_:
        return a.dtype
    scaled = isinstance(a, Quantized) or isinstance(b, Quantized)
    wide = [
        each for each in (a, b) if not is_narrow(each.dtype) and not isinstance(each, Quantized)
    ]
    if wide:
        dtype = _promoted(*(each if isinstance(each, jax.Array) else each.dtype for each in wide))
        if is_inexact(dtype):
            return dtype
    if scaled or is_inexact(a.dtype) or is_inexact(b.dtype):
        return _FLOAT32
    if not wide:
        return _INT32
    if _is_unsigned(dtype) and not (_is_unsigned(a.dtype) and _is_unsigned(b.dtype)):
        return _promoted(dtype, jnp.int8)  # the narrow operand's sign needs room too
    return dtype


def may_overflow(a: DType, b: DType, k: int) -> bool:
    """Whether int32 is too small for some sum of `k` products of these types."""

    def magnitude(dtype: DType) -> int:
        return 1 if dtype == np.bool_ else max(-jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)

    return not isinstance(k, int) or k * magnitude(a) * magnitude(b) >= 2**31


def sum_dtype(left: Operand, right: Operand, k: int, result: DType, precision: Precision) -> DType:
    """The type for sums of `k` products: at least 32 bits, and as wide as operands and result."""
    if precision is Precision.F64 and not has_x64():
        raise ValueError("f64 precision needs `jax.config.update('jax_enable_x64', True)`.")
    a, b = left.dtype, right.dtype
    scaled = isinstance(left, Quantized) or isinstance(right, Quantized)
    integers = not (scaled or is_inexact(a) or is_inexact(b))
    narrow = is_narrow(a) and is_narrow(b)
    # An integer result wraps with its sums, as in JAX, but a float has room for the true value.
    if integers and narrow:
        int32_serves = not may_overflow(a, b, k) if is_inexact(result) else bits_of(result) < 32
        if int32_serves:
            return _INT32
    # Under a float result, wide integers are summed as floats, which cannot wrap.
    if integers and not is_inexact(result):
        # Sums are unsigned only if both operands are. Narrow operands otherwise keep signed sums,
        # the only kind that kernels have.
        unsigned = _is_unsigned(a) and _is_unsigned(b) and (not narrow or _is_unsigned(result))
        return _integer(unsigned=unsigned, bits=max(map(bits_of, (a, b, result))))
    least = np.dtype(np.float64) if precision is Precision.F64 else _FLOAT32
    return np.result_type(least, *filter(_is_wide_float, (a, b, result)))


def epilogue_dtype(
    sums: DType, terms: Sequence[jax.Array], result: DType, *, activated: bool
) -> DType:
    """The epilogue calculates in integers unless the sums, a term or the result are floats.

    A term that is a Python number never widens that type.
    """
    if any(is_inexact(each) for each in (sums, result, *(term.dtype for term in terms))):
        least = sums if is_inexact(sums) else np.dtype(f"float{bits_of(sums)}")
        wide: list[Any] = [term for term in terms if _is_wide_float(term.dtype)]
        return _promoted(least, *wide, *filter(_is_wide_float, [result]))
    if not terms:
        return sums
    # The terms saturate in this type, so it has the result's range, or else what the activation
    # may need.
    unsigned = result in _WIDE_UNSIGNED and (sums in _WIDE_UNSIGNED or not activated)
    if not (unsigned or _is_unsigned(sums)) and any(term.dtype in _WIDE_UNSIGNED for term in terms):
        raise TypeError(
            f"{sums} sums cannot hold every value of a wide unsigned bias, c, alpha or beta. "
            "Convert it to a signed integer or a float."
        )
    strong = [term.dtype for term in terms if not jax.typeof(term).weak_type]
    return _integer(unsigned=unsigned, bits=max(map(bits_of, (sums, *strong))))
