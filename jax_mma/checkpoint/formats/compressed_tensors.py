"""compressed-tensors: `W = (q - weight_zero_point) * weight_scale / weight_global_scale`.

Each group of `config_groups` gives a format and a scheme, `weights`, to the layers that it targets.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.checkpoint.config import UNSUPPORTED, Config
from jax_mma.checkpoint.container import DType, Shape
from jax_mma.checkpoint.layer import (
    E4M3,
    E8M0,
    FLOAT_TYPES,
    FP8_TYPES,
    VALUE_PARTS,
    WORD,
    Layer,
    affine,
    check_type,
    holds_codes,
    read_per_block,
    scaled,
    tensor_or_channel_block,
    unless_centred,
)
from jax_mma.checkpoint.packing import BYTE, fields_of, transposed
from jax_mma.plan.problem import ceil_div

_INT8 = np.dtype(np.int8)
# The tensor that holds each format's codes, and their possible types.
_STORAGE: dict[str, tuple[str, tuple[DType, ...]]] = {
    "int-quantized": ("weight", (_INT8,)),
    "float-quantized": ("weight", FP8_TYPES),
    "naive-quantized": ("weight", (_INT8, *FP8_TYPES)),
    "mxfp8-quantized": ("weight", FP8_TYPES),
    "pack-quantized": ("weight_packed", (WORD,)),
    "nvfp4-pack-quantized": ("weight_packed", (BYTE,)),
    "mxfp4-pack-quantized": ("weight_packed", (BYTE,)),
}
_FORMATS = (*_STORAGE, "mixed-precision", "dense", "sparse-24-bitmask")
_UNCOMPRESSED_STATES = ("initialized", "calibration", "frozen", "decompressed")
_SCALE_PARTS = ("weight_scale", "weight_global_scale", "weight_zero_point", "weight_g_idx")


def check(config: Config) -> bool:
    groups = config.children("config_groups").values()
    formats = [each.choice(_FORMATS, "format") for each in (config, *groups)]
    config.child("sparsity_config").choice(_FORMATS, "format")
    config.refuse("transform_config", "moe_sparsity_config")  # the first rotates a layer's inputs
    return any(each in _STORAGE for each in formats) or any(g.child("weights") for g in groups)


def ignores(config: Config, layer: str) -> bool:
    return any(_names(config, target, layer) for target in config.strings("ignore"))


def read(layer: Layer, config: Config) -> Any:
    if not holds_codes(layer.main.dtype):
        return _read_uncompressed(layer, config)
    # A group may target a class, which a file does not record. Then the tensors must decide.
    readings, errors = {}, []
    for group in _groups_for(layer.name, config):
        try:
            weight = _read_quantized(layer, config, group)
            readings[weight.dtype, weight.scale.dtype, weight.block_shape] = weight
        except ValueError as error:
            errors.append(error)
    if len(readings) > 1:
        raise config.error("several of its groups fit the layer. Name it in the targets of one.")
    if not readings:
        raise errors[0]
    return readings.popitem()[1]


def _names(config: Config, target: str, layer: str) -> bool:
    return config.matches(target[3:], layer) if target.startswith("re:") else target == layer


def _groups_for(layer: str, config: Config) -> list[Config]:
    """The groups that target the layer by its name, else by a pattern, else by some class."""
    groups = config.children("config_groups").values()
    if not groups:
        return [Config()]
    for is_target in (
        lambda target: target == layer,
        lambda target: _names(config, target, layer),
        lambda target: target.isidentifier() and target[0].isupper(),
    ):
        if found := [group for group in groups if any(map(is_target, group.strings("targets")))]:
            return found
    raise config.error(f"no group targets {layer!r}. Check that the config belongs to this file.")


def _read_uncompressed(layer: Layer, config: Config) -> Any:
    """A model that is saved before its compression has real weights, beside unused scales."""
    layer.allow("an uncompressed layer", *VALUE_PARTS, *_SCALE_PARTS)
    is_dense = config.get(str, "format") == "dense" or not check(config)
    is_early = config.get(str, "quantization_status") in _UNCOMPRESSED_STATES
    if not config or not (is_dense or is_early or ignores(config, layer.name)):
        raise layer.main.error(
            f"is {layer.main.dtype}, so it may hold the weight or codes for its scale, and no "
            "config says that it is uncompressed. Fetch the config.json that belongs to it."
        )
    return layer.values()


def _read_quantized(layer: Layer, config: Config, group: Config) -> Quantized:
    scheme = group.child("weights")
    if group and not scheme:
        raise config.error("the layer's group quantizes no weights. Check that it belongs here.")
    format_name = group.get(str, "format") or config.get(str, "format") or ""
    if format_name == "dense" and config.get(str, "quantization_status") != "compressed":
        raise config.error("the format 'dense' stores no codes. Check that it belongs here.")
    if format_name in _STORAGE:
        part, dtypes = _STORAGE[format_name]
        check_type(
            layer.main if part == "weight" and "compressed" in layer else layer[part], *dtypes
        )

    is_integer = layer.main.dtype in (_INT8, WORD)
    if scheme.get(str, "type") not in (None, "int" if is_integer else "float"):
        raise config.error(f"its 'type' is not that of {layer.main.dtype} codes. Correct it.")
    if is_integer and "weight_packed" in layer:
        return _read_packed_integers(layer, scheme or config)
    return _read_integers(layer, scheme) if is_integer else _read_floats(layer, scheme, format_name)


def _read_packed_integers(layer: Layer, scheme: Config) -> Quantized:
    """Each field holds a code plus half the range. Codes run along K, zero points along N."""
    parts = ("weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx")
    layer.allow("pack-quantized", *parts)
    bits = scheme.require(int, "num_bits")
    if bits not in (4, 8):
        raise scheme.unsupported(f"pack-quantized with {bits} bits")
    n, k = shape = layer.sizes("weight_shape")
    because = f"the layer has shape {shape} and {bits} bits"
    layer["weight_packed"].expect(WORD, (n, ceil_div(k * bits, 32)), because)
    block = _block(layer, scheme, shape)
    scale = layer.scale("weight_scale", shape, block, *FLOAT_TYPES)
    zero_point = _zero_point(layer, scheme, shape, block, bits)
    data, order = layer["weight_packed"].read(), _column_order(layer, scheme, k, block)
    return affine(data, bits, k, scale, block, zero_point, order)


def _read_integers(layer: Layer, scheme: Config) -> Quantized:
    parts = (*VALUE_PARTS, "weight_scale", "weight_zero_point", "weight_g_idx")
    layer.allow("int-quantized", *parts)
    codes = layer.codes(_INT8)
    block = _block(layer, scheme, codes.shape)
    scale = layer.scale("weight_scale", codes.shape, block, *FLOAT_TYPES)
    zero_point = _zero_point(layer, scheme, codes.shape, block, 8)
    if zero_point is not None:
        if isinstance(codes, SparseMatrix):
            raise layer["weight_zero_point"].error(f"is not zero. With 2:4 that {UNSUPPORTED}")
        zero_point = (zero_point ^ 0x80).view(_INT8)
    return _reordered(layer, scheme, codes, scale, block, zero_point=zero_point)


def _read_floats(layer: Layer, scheme: Config, format_name: str) -> Quantized:
    is_packed = "weight_packed" in layer
    if is_packed:
        layer.allow("a packed fp4 format", "weight_packed", *_SCALE_PARTS)
    else:
        layer.allow("float-quantized", *VALUE_PARTS, *_SCALE_PARTS)
    if (bits := scheme.get(int, "num_bits")) not in (None, 4 if is_packed else 8):
        raise scheme.unsupported(f"{layer.main.dtype} that holds {bits}-bit floats")
    codes = layer.fp4_codes("weight_packed") if is_packed else layer.codes(*FP8_TYPES)
    block = _block(layer, scheme, codes.shape)
    if "weight_zero_point" in layer and layer["weight_zero_point"].read().astype(bool).any():
        raise layer["weight_zero_point"].error(f"is not zero. For floats that {UNSUPPORTED}")

    is_two_level = format_name.startswith("nvfp4") or scheme.get(str, "strategy") == "tensor_group"
    if is_two_level or "weight_global_scale" in layer:
        if not is_two_level and format_name in _STORAGE:
            layer.allow(format_name, *layer.parts.keys() - {"weight_global_scale"})
        scale = layer.scale("weight_scale", codes.shape, block, E4M3, *FLOAT_TYPES)
        return _reordered(layer, scheme, codes, scale, block, global_scale=_global_scale(layer))
    # The scales of the MX formats are exponents. In no other format may a scale be a byte.
    scale_type = scheme.get(str, "scale_dtype") or ""
    is_mx = is_packed or format_name.startswith("mx") or scale_type.endswith("uint8")
    scale_types = (E8M0, BYTE) if is_mx else (E8M0, *FLOAT_TYPES)
    scale = layer.scale("weight_scale", codes.shape, block, *scale_types)
    return _reordered(layer, scheme, codes, scale, block)


def _block(layer: Layer, scheme: Config, shape: Shape) -> Shape:
    """The elements that share a scale."""
    n, k = (max(size, 1) for size in shape)
    strategy = scheme.choice(("tensor", "channel", "group", "tensor_group", "block"), "strategy")
    if strategy in ("tensor", "channel"):
        return (n if strategy == "tensor" else 1, k)
    block = scheme.block_shape("block_structure")
    if block and strategy in ("block", None):
        return block
    if strategy == "block":
        raise scheme.error("the config lacks 'block_structure'. Fetch it again.")
    if strategy or scheme.get(int, "group_size"):
        return 1, scheme.group_size(k)
    # No scheme came with the file. Groups, unlike blocks, are never short, so the shapes tell.
    match layer["weight_scale"].shape:
        case rows, groups if rows == n and groups and k % groups == 0:
            return 1, k // groups
    return tensor_or_channel_block(layer["weight_scale"], shape)


def _zero_point(
    layer: Layer, scheme: Config, shape: Shape, block: Shape, bits: int
) -> NDArray[np.uint8] | None:
    """The zero points with half the range added, as it is to the packed codes."""
    is_symmetric, centre = scheme.get(bool, "symmetric"), 2 ** (bits - 1)
    if is_symmetric is not False and "weight_zero_point" not in layer:
        return None
    tensor = layer["weight_zero_point"]
    if tensor.dtype == WORD and "weight_packed" in layer:
        rows, groups = map(ceil_div, shape, block)
        tensor.expect(WORD, (ceil_div(rows * bits, 32), groups), "it is packed along the outputs")
        biased = transposed(fields_of(transposed(tensor.read()).view(BYTE), bits, rows))
    else:
        check_type(tensor, _INT8)
        if tensor.shape in ((), (1,)) and not tensor.read().any():  # one zero may stand for all
            return None
        biased = read_per_block(tensor, shape, block).view(BYTE) + centre
        if (biased >= 2**bits).any():
            raise tensor.error(f"does not fit in {bits} bits. Check the config's 'num_bits'.")
    return unless_centred(tensor, biased, centre, is_symmetric)


def _global_scale(layer: Layer) -> NDArray[np.float32]:
    with np.errstate(divide="ignore", over="ignore"):
        reciprocal = np.asarray(1 / layer.global_scale("weight_global_scale"), np.float32)
    if np.isinf(reciprocal):
        raise layer["weight_global_scale"].error("is too small to divide by. Quantize it again.")
    return reciprocal


def _column_order(layer: Layer, scheme: Config, k: int, block: Shape) -> NDArray[np.int32] | None:
    actorder = scheme.get(object, "actorder")
    is_reordered = actorder in ("group", "dynamic", True)
    if not is_reordered and "weight_g_idx" not in layer:
        return None
    if set(layer["weight_g_idx"].read().flat) == {-1}:  # the writer's mark for an unused one
        return None
    order = layer.column_order("weight_g_idx", k, block[1])
    if order is not None and actorder is not None and not is_reordered:
        raise scheme.error(f"'actorder' is {actorder!r}, but g_idx reorders columns. Correct it.")
    return order


def _reordered(
    layer: Layer, scheme: Config, codes: Any, scale: NDArray[Any], block: Shape, **others: Any
) -> Quantized:
    order = _column_order(layer, scheme, codes.shape[1], block)
    if order is not None and isinstance(codes, SparseMatrix):
        raise layer["weight_g_idx"].error(f"reorders the columns. With 2:4 that {UNSUPPORTED}")
    return scaled(codes, scale, block, order, **others)
