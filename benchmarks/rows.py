"""What is measured, in order of importance, and the speeds that the project aims at."""

import random
from collections.abc import Sequence
from typing import NamedTuple


class Row(NamedTuple):
    """`x[m, k] @ w[k, n]`. A case is a format of jax_mma.bench, or a workload with a format."""

    case: str
    m: int
    n: int
    k: int
    groups: int = 1  # the experts of a grouped case, among which the m tokens are spread


class Target(NamedTuple):
    case: str
    least_tokens: int
    most_tokens: int
    times_jnp_bf16: float
    times_fastest_peer: float

    def covers(self, case: str, m: int) -> bool:
        return case == self.case and self.least_tokens <= m <= self.most_tokens


Weight = tuple[int, int]  # n and k

TARGETS = (
    Target("dense_bf16", 1, 512, 1.1, 1.05),
    Target("dense_bf16", 2048, 4096, 1.0, 1.0),
    Target("sparse_bf16", 1, 128, 1.7, 1.5),
    Target("sparse_bf16", 2048, 4096, 1.5, 1.25),
    Target("dense_fp8", 2048, 4096, 1.8, 1.0),
    Target("dense_int8", 2048, 4096, 1.8, 1.0),
    Target("dense_int4", 1, 64, 3.2, 1.1),
    Target("sparse_fp8", 1, 256, 2.8, 1.3),
    Target("sparse_fp8", 2048, 4096, 2.8, 1.3),
    Target("sparse_int8", 1, 256, 2.8, 1.3),
    Target("sparse_int8", 2048, 4096, 2.8, 1.3),
    Target("sparse_int4", 1, 64, 4.0, 2.0),
    Target("sparse_int4", 128, 512, 1.6, 2.0),
    Target("grouped_dense_bf16", 8192, 8192, 4.0, 1.0),
    Target("grouped_sparse_bf16", 8192, 8192, 5.0, 1.3),
    Target("grouped_sparse_int4", 1, 512, 4.0, 3.0),
)
MIN_SPEEDUP = 0.9  # for every row of a target

# Small and large weights alternate, so that a run which is cut short leans neither way.
_WEIGHTS = ((8192, 8192), (4096, 4096), (28672, 4096), (6144, 4096), (4096, 14336), (8192, 28672))
# XLA tunes every new shape for seconds, so all weights get the first token counts before the rest.
_FIRST_TOKENS = (1, 64, 256, 4096)
_LATER_TOKENS = (16, 128, 512, 2048)
_WEIGHTS_BEFORE_OTHER_PATHS = 3

# Each is (n, k, groups): Mixtral, an eighth of DeepSeek V3's experts, Qwen3 30B and 235B,
# gpt-oss-20b, and a layer of 64 experts.
_EXPERTS = (
    (14336, 4096, 8),
    (2048, 7168, 32),
    (768, 2048, 128),
    (1536, 4096, 128),
    (2880, 2880, 32),
    (1280, 2560, 64),
)
_GROUPED_TOKENS = (8, 64, 512, 8192)

_OTHER_PATHS = {
    "dense_fp8_accurate": 4096,
    "sparse_fp8_accurate": 4096,
    "dense_int8_weight": 64,
    "sparse_int8_weight": 64,
    "dense_fp8_weight": 64,
    "dense_mxfp4_weight": 64,
    "dense_fp6_weight": 64,
    "dense_nvfp4_weight": 64,
    "dense_uint4": 64,
    "sparse_uint4": 64,
    "dense_uint8_weight": 64,
    "dense_int4_act_order": 64,
    "dense_block_fp8_weight": 64,
    "dense_block_fp8": 4096,
    "dense_mxfp8": 4096,
    "dense_mxfp4": 4096,
    "dense_f32": 4096,
    "sparse_f32": 4096,
    "fused_dense_bf16": 4096,
    "fused_sparse_bf16": 4096,
    "training_dense_bf16": 4096,
    "training_sparse_bf16": 4096,
    "gated_dense_bf16": 4096,
    "gated_sparse_int4": 16,
    "decoding_dense_bf16": 1,
    "decoding_sparse_int4": 1,
    "batched_dense_bf16": 256,
    "batched_sparse_bf16": 256,
    "transposed_a": 4096,
    "transposed_b": 4096,
    "prune": 0,
    "quantize": 0,
}
_TUNED_CASES = ("sparse_bf16", "dense_bf16", "sparse_fp8", "sparse_int4")


def weight_shapes(seed: int, rehearsal: bool) -> list[Weight]:
    """The fixed ones, and those drawn afresh so that no planner can be fitted to the list."""
    draw = random.Random(seed).randrange
    if rehearsal:
        return [(128, 256), (draw(192, 320, 64), 128)]
    return [*_WEIGHTS, *((draw(3072, 16385, 256), draw(3072, 16385, 256)) for _ in range(2))]


def benchmark_rows(weights: list[Weight]) -> list[Row]:
    n, k = weights[0]
    # Other weights than the usual ones are asked for to keep a run small.
    experts = _EXPERTS if weights[0] == _WEIGHTS[0] and len(weights) > 1 else [(n, k, 4)]
    return [
        *_target_rows(weights[:_WEIGHTS_BEFORE_OTHER_PATHS], _FIRST_TOKENS),
        *(Row(case, m, n, k) for case, m in _OTHER_PATHS.items()),
        Row("odd_dense_bf16", 1001, n + 3, k + 1),
        Row("odd_sparse_bf16", 1001, n + 3, k + 4),
        *_target_rows(experts, _GROUPED_TOKENS, grouped=True),
        *_target_rows(weights[_WEIGHTS_BEFORE_OTHER_PATHS:], _FIRST_TOKENS),
        *_target_rows(weights, _LATER_TOKENS),
    ]


def rows_behind(target: Target) -> int:
    """In a whole run."""
    rows = benchmark_rows(weight_shapes(seed=0, rehearsal=False))
    return sum(target.covers(row.case, row.m) for row in rows)


def tuning_rows(weights: list[Weight]) -> list[Row]:
    return [
        Row(case, m, *each) for each in weights for case in _TUNED_CASES for m in (16, 256, 4096)
    ]


def _target_rows(
    weights: Sequence[tuple[int, ...]], tokens: tuple[int, ...], *, grouped: bool = False
) -> list[Row]:
    return [
        Row(target.case, m, *weight)
        for weight in weights
        for target in TARGETS
        for m in tokens
        if target.covers(target.case, m) and target.case.startswith("grouped") == grouped
    ]
