"""Fills the kernel cache on all cores, so that the rows need not compile one after another."""

import os
import time
from multiprocessing import get_context

from benchmarks.rows import Row

_MOST_SECONDS = 25


def precompile(rows: list[Row], every_tile: bool) -> None:
    """What fails or is not reached here is compiled by its row, which also reports the error."""
    deadline = time.monotonic() + _MOST_SECONDS
    cores = min(len(os.sched_getaffinity(0)), len(rows))
    with get_context("spawn").Pool(cores, _stay_off_the_gpu) as pool:
        pending = [pool.apply_async(_compile, (row, every_tile)) for row in rows]
        for each in pending:
            each.wait(max(deadline - time.monotonic(), 0))


def _stay_off_the_gpu() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"


def _compile(row: Row, every_tile: bool) -> None:
    import jax_mma
    from benchmarks.workloads import format_of, shapes_of
    from jax_mma.ops.arguments import pinned_tiling
    from jax_mma.plan.sm90 import TILES
    from jax_mma.plan.tiling import Tiling

    if chosen := format_of(row.case):
        operands = shapes_of(row, chosen)
        for tiling in [Tiling(False, *tile) for tile in TILES] if every_tile else [None]:
            with pinned_tiling(tiling):
                explanation = jax_mma.explain(*operands, target="sm_90", **chosen.options)
            if explanation.plan:
                explanation.compile()
