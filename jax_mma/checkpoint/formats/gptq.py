"""GPTQ: `W[n, k] = scales[g, n] * (q[k, n] - zeros[g, n])`, where `g = g_idx[k]`.

The codes are packed along K, in `qweight`, and the zero points along N, in `qzeros`.
"""

import re
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_mma.arrays.quantized import Quantized
from jax_mma.checkpoint.config import Config
from jax_mma.checkpoint.container import StoredTensor
from jax_mma.checkpoint.layer import FLOAT_TYPES, WORD, Layer, affine, unless_centred
from jax_mma.checkpoint.packing import BYTE, fields_of, transposed
from jax_mma.plan.problem import ceil_div

_FORMAT_KEYS = ("checkpoint_format", "format")
_FIRST_GPTQMODEL_WITH_BORROWS = (0, 9)


def check(config: Config) -> bool:
    config.choice(("gptq", "gptq_v2"), *_FORMAT_KEYS)
    config.choice(("int32",), "pack_dtype")
    config.refuse("is_marlin_format", "rotation")
    return True


def ignores(config: Config, layer: str) -> bool:
    return _rule_for(config, layer).startswith("-:")


def read(layer: Layer, config: Config) -> Quantized:
    layer.allow("GPTQ", "qweight", "qzeros", "scales", "g_idx")
    if rule := _rule_for(config, layer.name):
        config = config.overridden_by(config.child("dynamic").child(rule))
    bits = config.require(int, "bits")
    if bits not in (4, 8):
        raise config.unsupported(f"GPTQ with {bits} bits")

    qweight, scales = layer.matrix("qweight", WORD), layer.matrix("scales", *FLOAT_TYPES)
    words, n = qweight.shape
    is_reordered = config.get(bool, "desc_act")
    has_groups = is_reordered or "g_idx" in layer
    k = prod(layer["g_idx"].shape) if has_groups else words * 32 // bits
    group_size = config.group_size(k)
    groups = ceil_div(k, group_size)
    because = f"the layer has {k} inputs of {bits} bits, in groups of {group_size}"
    qweight.expect(WORD, (ceil_div(k * bits, 32), n), because)
    scales.expect(scales.dtype, (groups, n), because)
    layer["qzeros"].expect(WORD, (groups, ceil_div(n * bits, 32)), because)

    order = layer.column_order("g_idx", k, group_size) if has_groups else None
    if order is not None and is_reordered is False:
        raise config.error("'desc_act' is false, but g_idx reorders the columns. Correct it.")
    zeros = _zero_points(layer["qzeros"], bits, n, config)
    zero_point = unless_centred(layer["qzeros"], zeros, 2 ** (bits - 1), config.get(bool, "sym"))
    data, scale = transposed(qweight.read()), transposed(scales.read())
    return affine(data, bits, k, scale, (1, group_size), zero_point, order)


def _rule_for(config: Config, layer: str) -> str:
    """The first key of `dynamic` that matches the layer, or nothing."""
    rules = (rule for rules in config.all(dict, "dynamic") for rule in rules)
    return next((rule for rule in rules if config.matches(re.sub("^[+-]:", "", rule), layer)), "")


def _zero_points(qzeros: StoredTensor, bits: int, n: int, config: Config) -> NDArray[Any]:
    """As [N, groups]. Format `gptq` stores each less one, and writers disagree about 0 less one.

    GPTQModel subtracts from the whole word, so that the borrow goes into the next field. AutoGPTQ
    lets the -1 overwrite the higher fields, and others wrap within the field.
    """
    words = qzeros.read().view(np.uint32)
    if config.get(str, *_FORMAT_KEYS) != "gptq_v2":
        is_all_ones = fields_of(words.view(BYTE), bits, n) == 2**bits - 1
        is_all_ones[:, 32 // bits - 1 :: 32 // bits] = False  # a word's last field harms no other
        if is_all_ones[:, :-1].any() and not _borrows(config):
            raise qzeros.error(
                "holds zero points of 0, which only GPTQModel 0.9 or later stores without loss in "
                "format 'gptq', and the config names no such writer. Quantize the model again, "
                "symmetrically or in format 'gptq_v2'."
            )
        words += 0x11111111 if bits == 4 else 0x01010101
    return transposed(fields_of(words.view(BYTE), bits, n))


def _borrows(config: Config) -> bool:
    writers = str(config.child("meta").all(object, "quantizer"))  # a string, or a list of them
    versions = re.findall(r"gptqmodel:(\d+)\.(\d+)", writers)
    return any(tuple(map(int, each)) >= _FIRST_GPTQMODEL_WITH_BORROWS for each in versions)
