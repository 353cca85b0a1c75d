"""The types in which a product is summed and returned, and the precision that was asked for."""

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
    """From any of the spellings that `lax.dot_general` takes."""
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


def is_narrow(dtype: DType) -> bool:
    return bits_of(dtype) <= 8


def is_inexact(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact) or bits_of(dtype) == 6


def natural_dtype(a: Operand, b: Operand) -> DType:
    """The result's type if the caller names none and the epilogue keeps integers whole."""
    if a.dtype == b.dtype == np.bool_:
        return a.dtype
    scaled = isinstance(a, Quantized) or isinstance(b, Quantized)
    wide = [
        each for each in (a, b) if not is_narrow(each.dtype) and not isinstance(each, Quantized)
    ]
    if wide:
        dtype = jnp.result_type(
            *(each if isinstance(each, jax.Array) else each.dtype for each in wide)
        )
        if is_inexact(dtype):
            return dtype
    if scaled or is_inexact(a.dtype) or is_inexact(b.dtype):
        return _FLOAT32
    return dtype if wide else _INT32


def sum_dtype(a: DType, b: DType, result: DType, precision: Precision, *, grouped: bool) -> DType:
    """Never narrower than 32 bits, an operand or the result."""
    if precision is Precision.F64 and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise ValueError("f64 precision needs `jax.config.update('jax_enable_x64', True)`.")
    integers = not (grouped or is_inexact(a) or is_inexact(b))
    # Wide integers would overflow where a float result has room.
    if integers and ((is_narrow(a) and is_narrow(b)) or not is_inexact(result)):
        wide = [each for each in (a, b, result) if bits_of(each) >= 32 and not is_inexact(each)]
        return jnp.result_type(*wide) if wide else _INT32
    least = np.dtype(np.float64) if precision is Precision.F64 else _FLOAT32
    wide = [each for each in (a, b, result) if bits_of(each) > 32 and is_inexact(each)]
    return np.result_type(least, *wide)


def epilogue_dtype(sums: DType, terms: list[jax.Array], result: DType) -> DType:
    """Integers, unless a term or the result is a float. A Python number widens nothing."""
    if not any(is_inexact(each) for each in (sums, result, *(term.dtype for term in terms))):
        if sums.kind == "i" and any(term.dtype in (np.uint32, np.uint64) for term in terms):
            raise TypeError(
                f"{sums} sums cannot hold every value of a wide unsigned bias, c, alpha or beta. "
                "Convert it to a signed integer or a float."
            )
        return jnp.result_type(sums, *(term for term in terms if term.dtype == np.int64))
    wide: list[Any] = [
        term for term in terms if is_inexact(term.dtype) and bits_of(term.dtype) > 32
    ]
    wide += [result] if is_inexact(result) and bits_of(result) > 32 else []
    return jnp.result_type(sums if is_inexact(sums) else _FLOAT32, *wide)
