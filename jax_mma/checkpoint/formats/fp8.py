"""DeepSeek's and Qwen's fp8: `W = weight * weight_scale_inv`. Despite the name, it multiplies."""

import numpy as np

from jax_mma.arrays.quantized import Quantized
from jax_mma.checkpoint.config import Config
from jax_mma.checkpoint.layer import (
    E8M0,
    FLOAT_TYPES,
    FP8_TYPES,
    VALUE_PARTS,
    Layer,
    scaled,
    tensor_or_channel_block,
)
from jax_mma.checkpoint.packing import BYTE

_SCALE_PARTS = ("weight_scale_inv", "weight_scale", "scale")
_INT8 = np.dtype(np.int8)


def check(config: Config) -> bool:
    config.choice(("float", "ue8m0"), "scale_fmt")
    return True


def ignores(config: Config, layer: str) -> bool:
    return config.lists(layer, "modules_to_not_convert", "ignored_layers")


def read(layer: Layer, config: Config) -> Quantized:
    part = next((part for part in _SCALE_PARTS if part in layer), _SCALE_PARTS[0])
    layer.allow("fp8", *VALUE_PARTS, part)
    if layer.main.dtype == _INT8 and layer[part].dtype == E8M0:
        # DeepSeek V4 keeps its experts in MXFP4. Pairs of codes have twice the scales of bytes.
        layer.allow("fp4", "weight", part)
        pairs = layer.fp4_codes("weight", _INT8)
        return scaled(pairs, layer.scale(part, pairs.shape, (1, 32), E8M0), (1, 32))

    codes = layer.codes(*FP8_TYPES)
    # The last block may be short, so the ratio of the shapes would not tell the block's size.
    block = config.block_shape("weight_block_size")
    block_shape = block or tensor_or_channel_block(layer[part], codes.shape)
    exponent_types = (E8M0, BYTE) if config.get(str, "scale_fmt") == "ue8m0" else (E8M0,)
    scale = layer.scale(part, codes.shape, block_shape, *FLOAT_TYPES, *exponent_types)
    return scaled(codes, scale, block_shape)
