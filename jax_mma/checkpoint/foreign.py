"""Grouping other tools' tensors into layers, and choosing each layer's reader.

Codes never come back as if they were the weight: a layer is read whole, or refused.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

from jax_mma.arrays.quantized import Quantized
from jax_mma.checkpoint.config import UNSUPPORTED, Config, ConfigError
from jax_mma.checkpoint.container import Entry, StoredTensor
from jax_mma.checkpoint.formats import awq, compressed_tensors, fp8, gpt_oss, gptq, modelopt
from jax_mma.checkpoint.layer import (
    FETCH_THE_REST,
    MAIN_PARTS,
    VALUE_PARTS,
    Layer,
    holds_codes,
    main_part,
)


class Format(Protocol):
    """A module of `formats`."""

    def check(self, config: Config) -> bool:
        """Whether any weight is quantized. Refuses the variants that `read` does not know."""

    def ignores(self, config: Config, layer: str) -> bool:
        """Whether the config says that this layer is not quantized."""

    def read(self, layer: Layer, config: Config) -> Any:
        """The layer's weight, as [out, in]."""


_FORMATS: dict[str, Format] = {
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "gptq": gptq,
    "modelopt": modelopt,
    "mxfp4": gpt_oss,
}
# A file that comes without its config shows these formats only by the names in it.
_UNSUPPORTED_FORMATS_BY_PART = {
    "scale_packed": "marlin-24",
    "row_offsets": "sparse-bitmask",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "W_q": "HQQ",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "_data": "quanto",
    "_weight_qdata": "torchao",
    "pre_quant_scale": "ModelOpt AWQ or SmoothQuant",
    "_pre_quant_scale": "ModelOpt AWQ or SmoothQuant",
}
# Any of these parts shows that a layer is compressed.
_TELLTALE_PART = re.compile(
    r"qweight|qzeros|compressed|bitmask|_weight_mask|weight_(packed|scale.*|global_scale|zero_point)"
)
# In a compressed layer these parts belong to the weight. Those of activations and caches do not.
_WEIGHT_PART = re.compile(
    r"(?!(input|output|activation|[qkv]|kv|prob)_)"
    r"(weight(_.*)?|qweight|g_idx|compressed|bitmask|shape|_weight_mask|.*(scale|zero|offset).*)"
)
# The scale of a tensor that is not named `weight`, such as a stack of experts.
_COMPANION = re.compile(r"(.+?)[._](weight_)?scale(s|_inv|_2)?")


def may_be_quantized(tensor: StoredTensor) -> bool:
    """Whether a config could give the tensor another meaning."""
    part = _split(tensor.name)[1]
    is_codes = (part == "weight" or part.endswith("blocks")) and holds_codes(tensor.dtype)
    return is_codes or _TELLTALE_PART.fullmatch(part) is not None


class Checkpoint:
    """All tensors and their config. `is_partial` says that there are shards that we cannot see."""

    def __init__(
        self,
        names: Collection[str],
        find: Callable[[str], StoredTensor],
        config: Config,
        is_partial: bool,
    ) -> None:
        self.names, self.find, self.config, self.is_partial = names, find, config, is_partial
        if config and config.method not in _FORMATS:
            raise config.unsupported(config.method)
        self.format = _FORMATS[config.method] if config else None
        self.is_quantized = self.format is not None and self.format.check(config)

        self.parts: dict[str, set[str]] = defaultdict(set)  # of each layer's weight, by prefix
        for name in sorted(names):
            prefix, part = _split(name)
            if writer := _UNSUPPORTED_FORMATS_BY_PART.get(part):
                raise find(name).error(f"belongs to the format {writer!r}, which {UNSUPPORTED}")
            if _WEIGHT_PART.fullmatch(part):
                self.parts[prefix].add(part)
            if part == "compressed" and not config:
                self.format = compressed_tensors  # the only writer of bitmasks
        self.companions = {
            match[1]: name for name in names if (match := _COMPANION.fullmatch(name))
        }

    def entries(self, tensors: Iterable[StoredTensor]) -> Iterator[tuple[str, Entry]]:
        """The results whose main tensors are among these."""
        for tensor in tensors:
            prefix, part = _split(tensor.name)
            parts = self.parts[prefix]
            if experts := gpt_oss.experts_of(tensor, self.names, self.find):
                if experts.main is tensor:
                    yield experts.name, self._entry(experts, gpt_oss.read_experts)
            elif part not in parts or not self._is_compressed(prefix, parts):
                yield tensor.name, Entry(tensor, partial(self._read_plain, tensor))
            elif part == main_part(parts):
                layer = Layer(prefix, {each: self.find(prefix + each) for each in parts})
                yield f"{prefix}weight", self._entry(layer, self._read_layer)

    def _is_compressed(self, prefix: str, parts: set[str]) -> bool:
        telltales = set(filter(_TELLTALE_PART.fullmatch, parts))
        if "weight" not in parts or len(parts) == 1:
            return bool(telltales)
        weight = self.find(f"{prefix}weight")
        if holds_codes(weight.dtype):
            return True
        if self.format is fp8 and "scale" in parts and len(weight.shape) == 2:
            return True
        # Without a config, real weights and a `weight_scale` are two parameters of some model.
        return bool(telltales if self.format else telltales - {"weight_scale"})

    def _entry(self, layer: Layer, read: Callable[[Layer], Any]) -> Entry:
        def checked_read() -> Any:
            try:
                weight = read(layer)
                if isinstance(weight, Quantized) and self._is_ignored(layer.name):
                    raise self.config.error(
                        "it lists the layer as not quantized. Check that it belongs to this file."
                    )
            except ConfigError as error:
                raise layer.main.error(f"cannot be read. {error}") from error
            return weight

        return Entry(layer.main, checked_read)

    def _read_layer(self, layer: Layer) -> Any:
        if layer.parts.keys() <= set(VALUE_PARTS):
            self._refuse_bare_codes(layer.main)
            return layer.values()
        if main_part(layer.parts) not in MAIN_PARTS:
            raise layer.main.error(f"belongs to a weight that is missing. {FETCH_THE_REST}")
        if self.format is None:
            others = ", ".join(sorted(layer.parts.keys() - MAIN_PARTS)) or "codes"
            raise layer.main.error(
                f"belongs to a quantized layer, but no config says what its {others} mean. Put the "
                "checkpoint's config.json, with its quantization_config, in the same folder."
            )
        return self.format.read(layer, self.config)

    def _read_plain(self, tensor: StoredTensor) -> Any:
        self._refuse_bare_codes(tensor)
        return tensor.read()

    def _refuse_bare_codes(self, tensor: StoredTensor) -> None:
        if len(tensor.shape) < 2 or not holds_codes(tensor.dtype):
            return
        if scale := self.companions.get(tensor.name):
            raise tensor.error(f"has its scales in {scale!r}. That layout {UNSUPPORTED}")
        prefix, part = _split(tensor.name)
        # Models also have tables of integers: wide ones of positions, and masks of four axes.
        is_narrow = tensor.dtype.itemsize == 1 and len(tensor.shape) < 4
        is_weight = is_narrow or "weight" in part or part.endswith("packed")
        is_expected = self.is_quantized and not self._is_ignored(prefix.removesuffix("."))
        if is_weight and (is_expected or self.is_partial):
            raise tensor.error(
                f"holds {tensor.dtype} codes, but their scale is missing. {FETCH_THE_REST}"
            )

    def _is_ignored(self, layer: str) -> bool:
        return self.format is not None and self.format.ignores(self.config, layer)


def _split(name: str) -> tuple[str, str]:
    """The layer's prefix, with its dot, and the part."""
    layer, dot, part = name.rpartition(".")
    return layer + dot, part
