"""What other tools write: plain tensors, compressed-tensors' bitmasks and ModelOpt's masks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.checkpoint import matrices
from jax_mma.checkpoint.container import StoredTensor
from jax_mma.checkpoint.folder import read_json_object

Unread = dict[str, StoredTensor]

_READABLE_FORMATS = (
    *(None, "dense", "sparse-24-bitmask"),
    *("float-quantized", "int-quantized", "naive-quantized"),
)
# A file that comes without its config.json shows its format only by the names in it.
_UNSUPPORTED_FORMATS_BY_PART = {
    "scale_packed": "marlin-24",
    "weight_packed": "pack-quantized",
    "row_offsets": "sparse-bitmask",
    "qweight": "GPTQ or AWQ",
}
_REMEDY = "Have the tool that wrote it export dense weights or sparse-24-bitmask."


def declares_scales(config_path: Path) -> bool:
    """Whether `weight_scale` belongs to its weight. Refuses a format that we cannot read."""
    if not config_path.exists():
        return False
    config = read_json_object(config_path)
    settings = config.get("quantization_config") or config.get("compression_config")
    if not settings:
        return False
    try:
        method = settings.get("quant_method", "compressed-tensors")
        groups = (settings.get("config_groups") or {}).values()
        sections = [settings, settings.get("sparsity_config") or {}, *groups]
        formats = [section.get("format") for section in sections]
    except AttributeError as error:
        raise ValueError(f"{config_path}: quantization_config is malformed ({error}).") from error
    unsupported = [each for each in formats if each not in _READABLE_FORMATS]
    if method != "compressed-tensors":
        unsupported.insert(0, method)
    if settings.get("transform_config"):  # the weights would need their inputs rotated
        unsupported.append("transform_config")
    if unsupported:
        raise ValueError(f"{config_path}: the format {unsupported[0]!r} is unsupported. {_REMEDY}")
    return True


def decode(stored: Mapping[str, StoredTensor], has_scales: bool) -> dict[str, Any]:
    unread = dict(stored)
    for part, format_name in _UNSUPPORTED_FORMATS_BY_PART.items():
        for prefix in _prefixes(unread, part):
            raise unread[prefix + part].error(
                f"belongs to the format {format_name!r}, which is unsupported. {_REMEDY}"
            )

    weights: dict[str, Any] = {
        prefix: _bitmask_weight(unread, prefix)
        for prefix in _prefixes(unread, "compressed", "bitmask")
    }
    has_scales |= bool(weights)
    weights |= {
        prefix: _masked_weight(unread, prefix) for prefix in _prefixes(unread, "_weight_mask")
    }
    for prefix in _prefixes(unread, "weight_scale") if has_scales else ():
        if prefix not in weights:  # a layer that was quantized but not pruned
            [weight, _] = _layer(unread, prefix, "weight", "weight_scale")
            weights[prefix] = matrices.to_device(unread.pop(weight.name).read())
        weights[prefix] = _scaled_weight(unread, prefix, weights[prefix])

    plain = {name: matrices.to_device(tensor.read()) for name, tensor in unread.items()}
    return plain | {f"{prefix}weight": weight for prefix, weight in weights.items()}


def _prefixes(unread: Unread, *parts: str) -> list[str]:
    """Of the layers that have any of `parts`. A prefix ends with its dot, or is empty."""
    split = (name.rpartition(".") for name in unread)
    return sorted({layer + dot for layer, dot, part in split if part in parts})


def _layer(unread: Unread, prefix: str, *parts: str) -> list[StoredTensor]:
    """Tensors that make sense only together, of which at least one is there."""
    present = [unread[prefix + part] for part in parts if prefix + part in unread]
    for part in parts:
        if prefix + part not in unread:
            raise present[0].error(
                f"needs the tensor {prefix + part!r}, which is missing. If this file is one shard, "
                "load its folder."
            )
    return present


def _take_layer(unread: Unread, prefix: str, *parts: str) -> list[StoredTensor]:
    return [unread.pop(tensor.name) for tensor in _layer(unread, prefix, *parts)]


def _bitmask_weight(unread: Unread, prefix: str) -> SparseMatrix:
    values, bitmask, shape = _take_layer(unread, prefix, "compressed", "bitmask", "shape")
    if f"{prefix}weight" in unread:
        raise values.error(f"and {prefix + 'weight'!r} both hold the same weight. Remove one.")
    sizes = shape.read().ravel()
    if sizes.dtype.kind != "i" or len(sizes) != 2 or sizes.min() < 0:
        raise shape.error(
            f"must hold a matrix's two sizes, but holds {sizes}. The file is damaged."
        )
    return matrices.read_sparse(values, bitmask, values.dtype, tuple(sizes.tolist()))


def _masked_weight(unread: Unread, prefix: str) -> Any:
    weight, mask = _take_layer(unread, prefix, "weight", "_weight_mask")
    mask.expect(np.dtype(bool), weight.shape, f"it masks {weight.name!r}")
    return matrices.read_masked(weight, mask)


def _scaled_weight(unread: Unread, prefix: str, values: Any) -> Quantized:
    stored_scale = unread.pop(f"{prefix}weight_scale")
    zero_point = unread.pop(f"{prefix}weight_zero_point", None)
    if zero_point and zero_point.read().any():
        raise zero_point.error("is not zero. Asymmetric quantization is unsupported.")
    if order := unread.get(f"{prefix}weight_g_idx"):
        raise order.error("reorders the groups of scales, which is unsupported.")
    scale = stored_scale.read()
    if scale.size == 1:
        scale = scale.reshape(())
    elif scale.ndim != values.ndim or len(scale) != values.shape[0]:
        # Blocks of rows may be ragged, which their count alone does not show.
        raise stored_scale.error(
            f"has shape {scale.shape}, but a weight of shape {values.shape} needs one scale, or a "
            "row of scales for each of its rows. Scales for blocks of rows are unsupported."
        )
    return matrices.quantized(values, matrices.to_device(scale), stored_scale)
