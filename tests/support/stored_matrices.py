"""A matrix of every kind, as the Orbax checkpoint in tests/data holds them. Never change one."""

import numpy as np

from jax_mma import Quantized, compress
from tests.support.oracle import dtype_named

_ROW, _COLUMN = np.indices((40, 6))
# Every type holds these, and no two neighbours are equal.
_DENSE = np.float32([1, 2, 3, 4, 6])[(_ROW + 2 * _COLUMN) % 5]
_SPARSE = _DENSE * ((_ROW + _ROW // 4 + _COLUMN) % 4 < 2)
_SCALE = np.float32([0.5, 1, 2, 4])[(_ROW + _COLUMN) % 4][:3]
_ZERO_POINT = (5 * _ROW + _COLUMN)[:3] % 16
_ORDER = 7 * _ROW[:, :1] % 40


def _in_groups(dtype, *, sparse=False, scale="float32", zero_point=None, **parts):
    """Groups of 16 along K, of which the last is short."""
    codes = _SPARSE if sparse else _DENSE
    values = compress(codes).astype(dtype) if sparse else codes.astype(dtype_named(dtype))
    scales = _SCALE.astype(dtype_named(scale))
    matrix = Quantized(values, scales, zero_point, block_shape=(16, 1), **parts)
    if zero_point is not None:
        codes = codes - (codes != 0) * zero_point.repeat(16, 0)[:40]
    exact = codes * _SCALE.repeat(16, 0)[:40] * parts.get("global_scale", 1)
    return matrix, exact[np.argsort(_ORDER[:, 0])] if "permutation" in parts else exact


def stored_matrices():
    """Each with its exact value."""
    with_zero_points, exact = _in_groups("uint4", zero_point=_ZERO_POINT)
    heads = _SPARSE.reshape(5, 8, 6)
    return {
        "sparse_bf16": (compress(_SPARSE).astype("bfloat16"), _SPARSE),
        "sparse_out_in": (compress(_SPARSE.T, -1).astype("float16"), _SPARSE.T),
        "sparse_folded": (compress(heads, (0, 1)), heads),
        "sparse_fp8": _in_groups("float8_e4m3fn", sparse=True),
        "sparse_fp6": _in_groups("float6_e3m2fn", sparse=True),
        "sparse_uint4": _in_groups("uint4", sparse=True, zero_point=_ZERO_POINT),
        "int8": _in_groups("int8", scale="bfloat16", zero_point=_ZERO_POINT),
        "fp8_scalar": (Quantized(_DENSE.astype(dtype_named("float8_e4m3fnuz")), 2.0), 2 * _DENSE),
        "fp6": _in_groups("float6_e2m3fn"),
        "int4_act_order": _in_groups("int4", scale="float16", permutation=_ORDER),
        "uint4_transposed": (with_zero_points.T, exact.T),
        "uint4_odd_groups": (with_zero_points.T.repacked(), exact.T),
        "mxfp4": _in_groups("float4_e2m1fn", scale="float8_e8m0fnu"),
        "nvfp4": _in_groups("float4_e2m1fn", scale="float8_e4m3fn", global_scale=0.25),
    }
