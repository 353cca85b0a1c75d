"""Times `load` from the page cache for each format, for the figures in docs/file-format.md.

Run it as `python -m benchmarks.files`, on an idle Linux machine. Arguments choose formats by name.
"""

import json
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import jax_mma

N, K, GROUP = 4096, 8192, 128
_FILE_BYTES = 400e6
_ROUNDS = 3

_random = np.random.default_rng(0)


def _bits(dtype: str, *shape: int) -> np.ndarray:
    return np.frombuffer(_random.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(
        shape
    )


def _bitmask() -> np.ndarray:
    groups = _random.choice(np.uint8([3, 5, 6, 9, 10, 12]), (2, N, K // 8))
    return groups[0] | groups[1] << 4


def _gptq(bits: int, is_reordered: bool) -> tuple[dict, dict]:
    groups = np.arange(K, dtype=np.int32) // GROUP
    layer = {
        "qweight": _bits("int32", K * bits // 32, N),
        "qzeros": _bits("int32", K // GROUP, N * bits // 32),
        "scales": _bits("float16", K // GROUP, N),
        "g_idx": _random.permutation(groups) if is_reordered else groups,
    }
    return layer, {"quant_method": "gptq", "format": "gptq_v2", "bits": bits, "group_size": GROUP}


def _awq() -> tuple[dict, dict]:
    layer, _ = _gptq(4, False)
    del layer["g_idx"]
    layer["qweight"] = layer["qweight"].reshape(K, N // 8)
    return layer, {"quant_method": "awq", "bits": 4, "group_size": GROUP}


def _packed() -> tuple[dict, dict]:
    layer = {
        "weight_packed": _bits("int32", N, K // 8),
        "weight_scale": _bits("bfloat16", N, K // GROUP),
        "weight_shape": np.int64([N, K]),
    }
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": GROUP}}
    return layer, {"format": "pack-quantized", "config_groups": {"all": group}}


def _block_fp8() -> tuple[dict, dict]:
    layer = {
        "weight": _bits("float8_e4m3fn", N, K),
        "weight_scale_inv": _bits("float32", N // GROUP, K // GROUP),
    }
    return layer, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}


def _nvfp4() -> tuple[dict, dict]:
    layer = {
        "weight": _bits("uint8", N, K // 2),
        "weight_scale": _bits("float8_e4m3fn", N, K // 16),
        "weight_scale_2": np.ones((), np.float32),
    }
    return layer, {"quant_algo": "NVFP4"}


def _mxfp4() -> tuple[dict, dict]:
    scales = _bits("uint8", 2, N // 2, K // 32)
    return {"up_blocks": _bits("uint8", *scales.shape, 16), "up_scales": scales}, {}


def _sparse() -> tuple[dict, dict]:
    kept = _bits("bfloat16", N, K // 2)
    return {"compressed": kept, "bitmask": _bitmask(), "shape": np.int64([N, K])}, {}


def _masked() -> tuple[dict, dict]:
    mask = np.unpackbits(_bitmask(), axis=-1, bitorder="little").view(bool)
    return {"weight": _bits("bfloat16", N, K), "_weight_mask": mask}, {}


def _our_sparse_int4() -> tuple[dict, dict]:
    values = jax_mma.prune(_bits("int8", N, K), axis=-1).astype("int4")
    return {"weight": jax_mma.Quantized(values, _bits("bfloat16", N, K // GROUP))}, {}


# Each gives the tensors of one layer, and the quantization_config.
FORMATS: dict[str, Callable[[], tuple[dict, dict]]] = {
    "Plain bf16": lambda: ({"weight": _bits("bfloat16", N, K)}, {}),
    "GPTQ, 4 bits": lambda: _gptq(4, False),
    "GPTQ, 4 bits, act-order": lambda: _gptq(4, True),
    "GPTQ, 8 bits": lambda: _gptq(8, False),
    "AWQ": _awq,
    "compressed-tensors, packed int4": _packed,
    "Block fp8": _block_fp8,
    "NVFP4": _nvfp4,
    "MXFP4": _mxfp4,
    "2:4 bitmask, bf16": _sparse,
    "2:4 mask, bf16": _masked,
    "Our own, 2:4 int4": _our_sparse_int4,
}


def write(folder: Path, name: str) -> None:
    layer, config = FORMATS[name]()
    count = round(_FILE_BYTES / sum(tensor.nbytes for tensor in layer.values()))
    tensors = {f"{number}.{part}": layer[part] for number in range(count) for part in layer}
    if name.startswith("Our own"):
        jax_mma.save(folder / "model.safetensors", tensors)
    else:
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _with_peak_growth(function: Callable[[], Any]) -> tuple[Any, int]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident_bytes("VmRSS")
    return function(), _resident_bytes("VmHWM") - before


def measure(folder: Path) -> str:
    """A row of the table, without its name. Memory is measured first, in a fresh process."""
    jax_mma.load(folder, names=lambda name: name.startswith("0."))  # starts JAX
    tensors, loading = _with_peak_growth(lambda: jax_mma.load(folder))
    loading -= sum(tensor.nbytes for tensor in tensors.values())
    _, saving = _with_peak_growth(lambda: jax_mma.save(folder / "saved", tensors))

    seconds = []
    for _ in range(_ROUNDS):
        tensors.clear()
        start = np.array([time.perf_counter(), time.process_time()])
        tensors = jax_mma.load(folder)
        seconds.append(np.array([time.perf_counter(), time.process_time()]) - start)
    speeds = (folder / "model.safetensors").stat().st_size / np.median(seconds, axis=0)
    return " | ".join(f"{max(figure, 0) / 1e6:,.0f}" for figure in (*speeds, loading, saving))


def main(wanted: list[str]) -> None:
    print("| format | MB/s | MB per second of CPU time | extra MB to load | extra MB to save |")
    print("|---|--:|--:|--:|--:|")
    for name in FORMATS:
        if not wanted or any(each in name for each in wanted):
            with (
                TemporaryDirectory() as scratch,
                multiprocessing.get_context("spawn").Pool(1) as pool,
            ):
                write(Path(scratch), name)
                print(f"| {name} | {pool.apply(measure, [Path(scratch)])} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
