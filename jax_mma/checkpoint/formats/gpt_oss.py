"""The MXFP4 experts of gpt-oss: `STEM_blocks` holds 32 fp4 codes for each byte of `STEM_scales`."""

import re
from collections.abc import Callable, Collection
from typing import NoReturn

from jax_mma.arrays.quantized import Quantized
from jax_mma.checkpoint import matrices, packing
from jax_mma.checkpoint.config import Config
from jax_mma.checkpoint.container import StoredTensor
from jax_mma.checkpoint.layer import E8M0, FP4, Layer, check_type
from jax_mma.checkpoint.packing import BYTE

_PARTS = ("blocks", "scales")
_BLOCK_BYTES = 16


def check(config: Config) -> bool:
    return True


def ignores(config: Config, layer: str) -> bool:
    return config.lists(layer, "modules_to_not_convert")


def read(layer: Layer, config: Config) -> NoReturn:
    raise config.error("it names 'mxfp4', which has no such layers. Check that it belongs here.")


def experts_of(
    tensor: StoredTensor, names: Collection[str], find: Callable[[str], StoredTensor]
) -> Layer | None:
    """The stack that `tensor` is a part of. It needs no config, which OpenAI's own files lack."""
    # Those files also have a dot where others have the underscore.
    if not (match := re.fullmatch(r"(.+[._])(blocks|scales)", tensor.name)):
        return None
    prefix = match[1]
    layer = Layer(prefix, {part: find(prefix + part) for part in _PARTS if prefix + part in names})
    if "blocks" not in layer or layer["blocks"].dtype.itemsize != 1:
        return None
    return layer if "scales" in layer or tensor.shape[-1:] == (_BLOCK_BYTES,) else None


def read_experts(layer: Layer) -> Quantized:
    blocks, scales = layer["blocks"], layer["scales"]
    check_type(scales, BYTE, E8M0)
    if len(scales.shape) < 2:
        raise scales.error(f"has shape {scales.shape}, which is no matrix. The file is damaged.")
    blocks.expect(BYTE, (*scales.shape, _BLOCK_BYTES), f"its scales have shape {scales.shape}")
    *rows, groups = scales.shape
    data = blocks.read().reshape(*rows, groups * _BLOCK_BYTES)
    codes = packing.unpack(data, FP4, (*rows, 2 * data.shape[-1]))
    return matrices.quantized(codes, scale=scales.read().view(E8M0))
