"""AWQ, version `gemm`: `W[n, k] = scales[g, n] * (q[k, n] - zeros[g, n])`.

The codes, in `qweight`, and the zero points, in `qzeros`, are both packed along N.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_mma.arrays.quantized import Quantized
from jax_mma.checkpoint.config import Config
from jax_mma.checkpoint.layer import FLOAT_TYPES, WORD, Layer, affine, unless_centred
from jax_mma.checkpoint.packing import BYTE, bytes_of, fields_of, map_rows, transposed
from jax_mma.plan.problem import ceil_div

# The field of a word that holds each of its eight outputs.
_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)


def check(config: Config) -> bool:
    config.choice(("gemm",), "version", "checkpoint_format", "format")
    if (backend := config.get(str, "backend")) == "llm-awq":
        raise config.unsupported(backend)
    config.refuse("rotation")
    return True


def ignores(config: Config, layer: str) -> bool:
    return config.lists(layer, "modules_to_not_convert")


def read(layer: Layer, config: Config) -> Quantized:
    layer.allow("AWQ", "qweight", "qzeros", "scales")
    if (bits := config.require(int, "bits", "w_bit")) != 4:
        raise config.unsupported(f"AWQ with {bits} bits")
    qweight, scales = layer.matrix("qweight", WORD), layer.matrix("scales", *FLOAT_TYPES)
    k, words = qweight.shape
    group_size = config.group_size(k, "q_group_size")
    groups = ceil_div(k, group_size)
    because = f"the layer has {k} inputs, in groups of {group_size}, and {8 * words} outputs"
    scales.expect(scales.dtype, (groups, 8 * words), because)
    layer["qzeros"].expect(WORD, (groups, words), because)

    is_symmetric = config.get(bool, "zero_point") is False
    zeros = fields_of(_rows(layer["qzeros"].read()), 4, groups)
    zero_point = unless_centred(layer["qzeros"], zeros, 8, is_symmetric)
    data, scale = _rows(qweight.read()), transposed(scales.read())
    return affine(data, 4, k, scale, (1, group_size), zero_point)


def _rows(words: NDArray[Any]) -> NDArray[np.uint8]:
    """From [length, N / 8] words to N packed rows of that length."""
    length, count = words.shape
    row_bytes = ceil_div(length, 2)

    def eight_rows(columns: NDArray[Any]) -> NDArray[Any]:
        fields = np.empty((len(columns), 8, length), BYTE)
        for row, field in enumerate(_FIELDS):
            fields[:, row] = columns >> 4 * field
        return bytes_of(fields, 4).reshape(-1, 8 * row_bytes)

    rows = map_rows(eight_rows, 8 * row_bytes, BYTE, transposed(words))
    return rows.reshape(8 * count, row_bytes)
