"""cuBLASLt, cuSPARSELt, and the int4 and grouped kernels, by PyTorch 2.11's private operators.

They work on the very buffers that our kernel gets, or on their own packing of the same numbers.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import torch

from benchmarks.model_workloads import group_sizes, in_bf16, stack_of
from benchmarks.rows import Row
from benchmarks.workloads import Entrants, format_of, tokens_for, weights_for, with_zeros
from jax_mma.bench import FORMATS, Format
from jax_mma.timing import Contender, rotation, sums_per_call

_INT4_INNER_TILES = 8


def start() -> None:
    if jax.default_backend() == "gpu":
        torch.cuda.init()
        torch.backends.cuda.preferred_blas_library("cublaslt")
        # Or split sums would be added in bf16, where ours are f32.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def profiler_clock(call: Callable[[], object], calls: int) -> list[float]:
    """The records of `kernel_clock`, by a slower way, for where JAX's access to them fails."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            call()
    with TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    kernels = sorted((each["ts"], each["dur"]) for each in events if each.get("cat") == "kernel")
    return sums_per_call([duration for _, duration in kernels], calls)


def entrants_for(row: Row) -> Entrants:
    if row.case.startswith("grouped_"):
        return {"torch_grouped": partial(_grouped, row)}
    chosen = format_of(row.case)
    if chosen is None:
        return {}
    peers: dict[str, Callable[..., Contender]] = {}
    if chosen.weight == "int4" and not chosen.act_order:
        peers = {"torch_int4": _int4}
    elif chosen.tokens == chosen.weight and not (chosen.sparse or chosen.group_size):
        peers = {"cublaslt": _cublaslt}
    # cuSPARSELt has only 1:2 for f32, no accurate mode for fp8, and no odd sizes.
    elif row.case in ("sparse_bf16", "sparse_fp8", "sparse_int8"):
        # It is allowed to leave its result as [n, m], and its search sees only a warm L2, so
        # that any of these may be the fastest.
        peers = {
            "cusparselt": partial(_cusparselt, search=True, tokens_first=True),
            "cusparselt_nm": partial(_cusparselt, search=True, tokens_first=False),
            "cusparselt_nm_unsearched": partial(_cusparselt, search=False, tokens_first=False),
        }
    tokens = tokens_for(chosen, row.m, row.k)
    weight = next(weights_for(chosen, row.n, row.k))
    return {name: partial(peer, chosen, tokens, weight) for name, peer in peers.items()}


def _to_torch(array: jax.Array) -> torch.Tensor:
    return torch.from_dlpack(array.block_until_ready())


def _finished(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cuda:
        torch.cuda.synchronize()
    return tensor


def _contender(
    run: Callable[[Any], torch.Tensor],
    weight: Any,
    as_result: Callable[[torch.Tensor], torch.Tensor] = lambda result: result,
) -> Contender:
    def to_jax(result: torch.Tensor) -> jax.Array:
        return jnp.from_dlpack(_finished(as_result(result).contiguous()))

    return Contender(lambda each: _finished(run(each)), rotation(weight, torch.clone), to_jax)


def _grouped(row: Row) -> Contender:
    chosen = FORMATS[row.case.removeprefix("grouped_")]
    x = _to_torch(tokens_for(chosen, row.m, row.k))
    ends = _to_torch(jnp.cumsum(group_sizes(row)))
    # It is fastest with K contiguous.
    experts = _to_torch(in_bf16(stack_of(chosen, row.groups, row.n, row.k)).mT)
    return _contender(lambda w: torch._grouped_mm(x, w.transpose(1, 2), ends), experts)


def _cublaslt(chosen: Format, tokens: jax.Array, weight: jax.Array) -> Contender:
    x, w = _to_torch(tokens), _to_torch(weight)
    if not chosen.transposed:
        return _contender(lambda w: torch.mm(x, w), w)
    if chosen.weight == "int8":
        return _contender(lambda w: torch._int_mm(x, w.t()), w)
    one = torch.ones((), device=x.device)
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": chosen.precision is not None}
    return _contender(lambda w: torch._scaled_mm(x, w.t(), one, one, **options), w)


def _cusparselt(
    chosen: Format, tokens: jax.Array, weight: Any, *, search: bool, tokens_first: bool
) -> Contender:
    # Its dense operand needs a multiple of 16 bytes along both axes. The padding is not timed.
    m, itemsize = tokens.shape[0], tokens.dtype.itemsize
    x = _to_torch(jnp.pad(tokens, ((0, -m % (16 // itemsize)), (0, 0))))
    dense = _to_torch(with_zeros(weight))
    # JAX would reuse the memory of `dense` without waiting for PyTorch's stream.
    packed = _finished(torch._cslt_compress(dense))

    # After the weight: the dense operand, bias, alpha, the result's type, and its transposition.
    arguments = (x.t(), None, None, torch.bfloat16 if itemsize == 1 else None, tokens_first)
    algorithm = torch._C._cusparselt.mm_search(packed, *arguments)[:3] if search else ()
    return _contender(
        lambda packed: torch._cslt_sparse_mm(packed, *arguments, *algorithm),
        packed,
        lambda result: (result if tokens_first else result.t())[:m],
    )


def _int4(chosen: Format, tokens: jax.Array, weight: Any) -> Contender:
    """PyTorch's only weight-only int4 kernel. It computes (nibble - 8) * scale + offset."""
    dense = with_zeros(weight) if chosen.sparse else weight
    x, scale = _to_torch(tokens), _to_torch(dense.scale).t()
    nibbles = (_to_torch(dense.values.astype(jnp.int8)) + 8).to(torch.uint8)
    if x.is_cuda:
        pairs = nibbles[:, ::2] << 4 | nibbles[:, 1::2]
        packed = torch._convert_weight_to_int4pack(pairs.contiguous(), _INT4_INNER_TILES)
        multiply = torch._weight_int4pack_mm
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(nibbles.int(), _INT4_INNER_TILES)
        multiply = torch._weight_int4pack_mm_for_cpu
    scales_and_offsets = torch.stack([scale, torch.zeros_like(scale)], dim=-1).contiguous()
    return _contender(
        lambda parts: multiply(x, parts[0], chosen.group_size, parts[1]),
        (packed, _finished(scales_and_offsets)),
    )
