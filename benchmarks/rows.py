"""What is measured, in order of importance, and the speeds that the project aims at."""

import random
from typing import NamedTuple


class Row(NamedTuple):
    """`x[m, k] @ w[k, n]`. A case is a format of jax_mma.bench, or one of workloads.py's others."""

    case: str
    m: int
    n: int
    k: int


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
    Target("sparse_bf16", 1, 256, 1.8, 1.6),
    Target("sparse_bf16", 2048, 4096, 1.5, 1.25),
    Target("dense_fp8", 2048, 4096, 1.8, 1.0),
    Target("dense_int8", 2048, 4096, 1.8, 1.0),
    Target("sparse_fp8", 1, 256, 2.8, 1.3),
    Target("sparse_fp8", 2048, 4096, 2.8, 1.3),
    Target("sparse_int8", 1, 256, 2.8, 1.3),
    Target("sparse_int8", 2048, 4096, 2.8, 1.3),
    Target("sparse_int4", 1, 64, 4.0, 2.0),
    Target("sparse_int4", 128, 512, 1.6, 2.0),
)
MIN_SPEEDUP = 0.9  # for every row of a target

# Small and large weights alternate, so that a run which is cut short leans neither way.
_WEIGHTS = ((8192, 8192), (4096, 4096), (28672, 4096), (6144, 4096), (4096, 14336), (8192, 28672))
# XLA tunes every new shape for seconds, so all weights get the first token counts before the rest.
_FIRST_TOKENS = (1, 64, 256, 4096)
_LATER_TOKENS = (16, 128, 512, 2048)
_WEIGHTS_BEFORE_OTHER_PATHS = 3

_OTHER_PATHS = {
    "dense_fp8_accurate": 4096,
    "sparse_fp8_accurate": 4096,
    "dense_int4": 64,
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
    return [
        *_target_rows(weights[:_WEIGHTS_BEFORE_OTHER_PATHS], _FIRST_TOKENS),
        *(Row(case, m, n, k) for case, m in _OTHER_PATHS.items()),
        Row("odd_dense_bf16", 1001, n + 3, k + 1),
        Row("odd_sparse_bf16", 1001, n + 3, k + 4),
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


def _target_rows(weights: list[Weight], tokens: tuple[int, ...]) -> list[Row]:
    return [
        Row(target.case, m, *weight)
        for weight in weights
        for target in TARGETS
        for m in tokens
        if target.covers(target.case, m)
    ]
