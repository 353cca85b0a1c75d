"""NVIDIA ModelOpt: `W = weight * weight_scale`, and in NVFP4 also `* weight_scale_2`."""

from jax_mma.arrays.quantized import Quantized
from jax_mma.checkpoint.config import Config
from jax_mma.checkpoint.layer import (
    E4M3,
    FLOAT_TYPES,
    VALUE_PARTS,
    Layer,
    scaled,
    tensor_or_channel_block,
)

_FP8 = ("fp8", "fp8_per_channel_per_token")
_NVFP4 = ("nvfp4", "w4a16_nvfp4")
_MIXED = "mixed_precision"


def check(config: Config) -> bool:
    config.choice((*_FP8, *_NVFP4, _MIXED), "quant_algo")
    return True


def ignores(config: Config, layer: str) -> bool:
    return config.lists(layer, "exclude_modules", "ignore")


def read(layer: Layer, config: Config) -> Quantized:
    if config.require(str, "quant_algo") == _MIXED:
        config = _settings_of(layer.name, config)
    if config.choice((*_FP8, *_NVFP4), "quant_algo") in _FP8:
        layer.allow("ModelOpt's FP8", *VALUE_PARTS, "weight_scale")
        codes = layer.codes(E4M3)
        block = tensor_or_channel_block(layer["weight_scale"], codes.shape)
        return scaled(codes, layer.scale("weight_scale", codes.shape, block, *FLOAT_TYPES), block)

    layer.allow("ModelOpt's NVFP4", "weight", "weight_scale", "weight_scale_2")
    fp4 = layer.fp4_codes("weight")
    block = (1, config.group_size(fp4.shape[1], default=16))
    scale = layer.scale("weight_scale", fp4.shape, block, E4M3)
    return scaled(fp4, scale, block, global_scale=layer.global_scale("weight_scale_2"))


def _settings_of(layer: str, config: Config) -> Config:
    """Those that `quantized_layers` gives for the layer, or for the nearest module around it."""
    layers, module = config.child("quantized_layers"), layer
    while module and not layers.child(module):
        module = module.rpartition(".")[0]
    if not layers.child(module).get(str, "quant_algo"):
        raise config.error(f"'quantized_layers' does not list {layer!r}. Fetch it again.")
    return layers.child(module)
