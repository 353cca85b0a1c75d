"""Fills the kernel cache on all cores, so that the rows need not compile one after another."""

import os
import time
from multiprocessing import get_context

from benchmarks.rows import Row

_MAX_SECONDS = 25


def precompile(rows: list[Row]) -> None:
    """What fails or is not reached here is compiled by its row, which also reports the error."""
    deadline = time.monotonic() + _MAX_SECONDS
    cores = min(len(os.sched_getaffinity(0)), len(rows))
    with get_context("spawn").Pool(cores, _stay_off_the_gpu) as pool:
        pending = [pool.apply_async(_compile, (row,)) for row in rows]
        for each in pending:
            each.wait(max(deadline - time.monotonic(), 0))


def _stay_off_the_gpu() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"


def _compile(row: Row) -> None:
    import jax_mma
    from benchmarks.workloads import format_of

    if chosen := format_of(row.case):
        operands = chosen.shapes(row.m, row.n, row.k)
        jax_mma.explain(*operands, target="sm_90", backend="mma", **chosen.options).compile()
