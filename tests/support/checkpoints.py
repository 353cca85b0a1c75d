"""Writers of other tools' checkpoints, from the formats' definitions. None uses the package.

Each gives one layer, `p`, with random codes and scales whose products are exact in float32.
"""

import json
from functools import partial
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from tests.support.oracle import dtype_named, f64, masked

INDEX = "model.safetensors.index.json"
E4M3 = dtype_named("float8_e4m3fn")
_FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Sample(NamedTuple):
    tensors: dict
    config: dict  # the quantization_config
    weight: np.ndarray  # what the layer means, as [out, in]
    name: str = "p.weight"

    def write(self, folder):
        write_tensors(folder / "model.safetensors", self.tensors)
        write_config(folder, self.config)
        return folder

    def with_tensors(self, **parts):
        return self._replace(tensors=self.tensors | _layer(**parts))

    def with_config(self, **keys):
        return self._replace(config=self.config | keys)

    def with_scheme(self, **keys):
        group = self.config["config_groups"]["group_0"]
        group = group | {"weights": group["weights"] | keys}
        return self.with_config(config_groups={"group_0": group})

    def renamed(self, layer):
        return {layer + name[1:]: tensor for name, tensor in self.tensors.items()}


def write_tensors(path, tensors):
    """A tensor that is None is left out."""
    save_file({k: np.asarray(v, order="C") for k, v in tensors.items() if v is not None}, path)


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}, indent=2))


def write_shards(folder, tensors):
    """Puts each tensor in a shard of its own, and returns the shards by their tensors."""
    shards = {
        name: f"model-{number:05}-of-{len(tensors):05}.safetensors"
        for number, name in enumerate(tensors, 1)
    }
    for name, shard in shards.items():
        write_tensors(folder / shard, {name: tensors[name]})
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}, indent=2))
    return {name: folder / shard for name, shard in shards.items()}


def _layer(**parts):
    return {f"p.{part}": tensor for part, tensor in parts.items()}


def _words(fields, bits):
    """Packs the last axis into int32 words, lowest field first."""
    per_word = 32 // bits
    fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % per_word)]).astype(np.int64)
    words = fields.reshape(len(fields), -1, per_word) << np.arange(0, 32, bits)
    return words.sum(-1).astype(np.uint32).view(np.int32)


def _grid(shape, block):
    return tuple(-(-size // length) for size, length in zip(shape, block, strict=True))


def _spread(per_block, shape, block):
    return f64(per_block).repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]


def _scales(random, shape, dtype):
    return (random.integers(1, 16, shape) / 64).astype(dtype_named(dtype))


def _fp8(random, shape):
    return (random.integers(-15, 16, shape) * 2.0 ** random.integers(-3, 4, shape)).astype(E4M3)


def _fp4(random, shape):
    """The packed pairs, and their values."""
    codes = random.integers(0, 16, shape).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, _FP4_VALUES[codes]


def _affine(random, shape, bits, group, symmetric, reorder):
    """Unsigned codes, zero points, scales, each column's group, and the weight."""
    grid = _grid(shape, (1, group))
    codes, zeros = random.integers(0, 2**bits, shape), random.integers(0, 2**bits, grid)
    zeros.flat[:2] = (0, 2**bits - 1)[: zeros.size]
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else zeros
    scales, groups = _scales(random, grid, "float16"), np.arange(shape[1], dtype=np.int32) // group
    groups = random.permutation(groups) if reorder else groups
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * f64(scales)[:, groups]


def gptq(random, shape=(16, 64), group=16, bits=4, symmetric=False, reorder=False, version=1):
    codes, zeros, scales, groups, weight = _affine(random, shape, bits, group, symmetric, reorder)
    qzeros = _words(zeros.T, bits)
    if version == 1:  # as GPTQModel does it, on whole words
        qzeros -= _words(np.ones((1, 32 // bits)), bits)
    config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": -1 if group == shape[1] else group,
        "sym": symmetric,
        "desc_act": reorder,
        "checkpoint_format": "gptq" if version == 1 else "gptq_v2",
        "meta": {"quantizer": ["gptqmodel:7.7.0"]},
    }
    tensors = _layer(qweight=_words(codes, bits).T, qzeros=qzeros, scales=scales.T, g_idx=groups)
    return Sample(tensors, config, weight)


def awq(random, shape=(16, 64), group=16, symmetric=False):
    codes, zeros, scales, _, weight = _affine(random, shape, 4, group, symmetric, False)
    outputs = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    qweight, qzeros = _words(codes[outputs].T, 4), _words(zeros[outputs].T, 4)
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    config["zero_point"] = not symmetric
    return Sample(_layer(qweight=qweight, qzeros=qzeros, scales=scales.T), config, weight)


def ct_config(format_name, block, shape, **scheme):
    if block[0] > 1 and block != shape:
        scheme = {"strategy": "block", "block_structure": list(block)} | scheme
    elif block[1] != shape[1]:
        scheme = {"strategy": "group", "group_size": block[1]} | scheme
    else:
        scheme = {"strategy": "channel" if block[0] == 1 else "tensor"} | scheme
    group = {"targets": ["Linear"], "format": format_name, "weights": {"symmetric": True} | scheme}
    return {
        "quant_method": "compressed-tensors",
        "format": format_name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def ct_int(random, shape=(12, 64), group=16, bits=4, symmetric=False, reorder=False, packed=True):
    codes, zeros, scales, groups, weight = _affine(random, shape, bits, group, symmetric, reorder)
    if packed:
        tensors = _layer(weight_packed=_words(codes, bits), weight_shape=np.int64(shape))
        zeros = _words(zeros.T, bits).T
    else:
        tensors = _layer(weight=(codes - 2 ** (bits - 1)).astype(np.int8))
        zeros = (zeros - 2 ** (bits - 1)).astype(np.int8)
    tensors |= _layer(weight_scale=scales.astype(dtype_named("bfloat16")))
    tensors |= {} if symmetric else _layer(weight_zero_point=zeros)
    tensors |= _layer(weight_g_idx=groups) if reorder else {}
    scheme = {"type": "int", "num_bits": bits, "symmetric": symmetric}
    scheme["actorder"] = "group" if reorder else None
    format_name = "pack-quantized" if packed else "int-quantized"
    return Sample(tensors, ct_config(format_name, (1, group), shape, **scheme), weight)


def ct_fp8(random, shape=(12, 24), block=(8, 16)):
    codes, scales = _fp8(random, shape), _scales(random, _grid(shape, block), "bfloat16")
    tensors = _layer(weight=codes, weight_scale=scales.ravel() if block == shape else scales)
    config = ct_config("float-quantized", block, shape, type="float", num_bits=8)
    return Sample(tensors, config, f64(codes) * _spread(scales, shape, block))


def ct_bitmask(random, shape=(6, 44)):
    dense = masked(random, random.integers(1, 100, shape).astype(np.int8), axis=-1)
    scales = _scales(random, (shape[0], 1), "bfloat16")
    config = ct_config("int-quantized", (1, shape[1]), shape, type="int", num_bits=8)
    config["sparsity_config"] = {"format": "sparse-24-bitmask"}
    return Sample(bitmask_layer(dense) | _layer(weight_scale=scales), config, dense * f64(scales))


def bitmask_layer(dense):
    """As compressed-tensors writes a weight that has exactly two non-zeros in each group."""
    return _layer(
        compressed=dense[dense != 0].reshape(len(dense), -1),
        bitmask=np.packbits(dense != 0, axis=1, bitorder="little"),
        shape=np.int64(dense.shape)[:, None],
    )


def ct_mx(random, shape=(6, 64), bits=4):
    exponents = random.integers(120, 134, _grid(shape, (1, 32))).astype(np.uint8)
    codes, values = _fp4(random, shape) if bits == 4 else [_fp8(random, shape)] * 2
    tensors = _layer(**{"weight_packed" if bits == 4 else "weight": codes}, weight_scale=exponents)
    format_name = "mxfp4-pack-quantized" if bits == 4 else "mxfp8-quantized"
    scheme = {"type": "float", "num_bits": bits, "scale_dtype": "torch.uint8"}
    weight = f64(values) * 2 ** (_spread(exponents, shape, (1, 32)) - 127)
    return Sample(tensors, ct_config(format_name, (1, 32), shape, **scheme), weight)


def nvfp4(random, shape=(6, 48), writer="modelopt"):
    pairs, values = _fp4(random, shape)
    scales = _scales(random, _grid(shape, (1, 16)), "float8_e4m3fn")
    weight = values * _spread(scales, shape, (1, 16)) / 8
    if writer == "modelopt":
        tensors = _layer(weight=pairs, weight_scale=scales, weight_scale_2=np.float32(1 / 8))
        config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
        return Sample(tensors, config, weight)
    tensors = _layer(weight_packed=pairs, weight_scale=scales, weight_global_scale=np.float32([8]))
    scheme = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    return Sample(tensors, ct_config("nvfp4-pack-quantized", (1, 16), shape, **scheme), weight)


def modelopt_fp8(random, shape=(6, 24)):
    codes = _fp8(random, shape)
    config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    return Sample(_layer(weight=codes, weight_scale=np.float32(0.75)), config, f64(codes) * 0.75)


def block_fp8(random, shape=(12, 24), block=(8, 16), part="weight_scale_inv", dtype="float32"):
    """By default the scales' shape divides the weight's, though both last blocks are short."""
    codes, scales = _fp8(random, shape), _scales(random, _grid(shape, block), dtype)
    config = {"quant_method": "fp8", "weight_block_size": None if block == shape else list(block)}
    weight = f64(codes) * _spread(scales, shape, block)
    return Sample(_layer(weight=codes, **{part: scales}), config, weight)


def deepseek_fp4(random, shape=(6, 64)):
    pairs, values = _fp4(random, shape)
    scales = _scales(random, _grid(shape, (1, 32)), "float8_e8m0fnu")
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    weight = values * _spread(scales, shape, (1, 32))
    return Sample(_layer(weight=pairs.view(np.int8), scale=scales), config, weight)


def gpt_oss(random, shape=(6, 64), separator="_"):
    pairs, values = _fp4(random, (2, shape[0], shape[1] // 32, 32))
    exponents = random.integers(120, 134, pairs.shape[:-1]).astype(np.uint8)
    weight = (values * 2 ** (f64(exponents)[..., None] - 127)).reshape(2, *shape)
    tensors = {f"p{separator}blocks": pairs, f"p{separator}scales": exponents}
    return Sample(tensors, {"quant_method": "mxfp4"}, weight, "p")


WRITERS = {
    "gptq": gptq,
    "gptq symmetric": partial(gptq, symmetric=True),
    "gptq act-order": partial(gptq, reorder=True, shape=(12, 40)),
    "gptq 8 bits": partial(gptq, bits=8, reorder=True),
    "gptq 8 bits by channel": partial(gptq, bits=8, symmetric=True, group=64),
    "gptq v2": partial(gptq, version=2),
    "awq": partial(awq, shape=(16, 40)),
    "awq symmetric": partial(awq, symmetric=True),
    "ct packed": partial(ct_int, shape=(12, 37)),
    "ct packed symmetric act-order": partial(ct_int, symmetric=True, reorder=True),
    "ct packed 8 bits": partial(ct_int, bits=8, shape=(6, 38), group=38),
    "ct int8": partial(ct_int, bits=8, packed=False, symmetric=True, group=64),
    "ct int8 asymmetric act-order": partial(ct_int, bits=8, packed=False, reorder=True),
    "ct fp8 by block": ct_fp8,
    "ct fp8 by tensor": partial(ct_fp8, block=(12, 24)),
    "ct bitmask": ct_bitmask,
    "ct nvfp4": partial(nvfp4, writer="compressed-tensors"),
    "ct mxfp4": ct_mx,
    "ct mxfp8": partial(ct_mx, bits=8),
    "block fp8": block_fp8,
    "block fp8 with exponents": partial(block_fp8, part="scale", dtype="float8_e8m0fnu"),
    "fp8 by tensor": partial(block_fp8, block=(12, 24), part="weight_scale"),
    "deepseek fp4": deepseek_fp4,
    "modelopt fp8": modelopt_fp8,
    "modelopt nvfp4": nvfp4,
    "gpt-oss": gpt_oss,
    "gpt-oss original": partial(gpt_oss, separator="."),
}
