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
    from jax_mma.compiler.binary import binary_for
    from jax_mma.compiler.render import render

    if chosen := format_of(row.case):
        ranking = jax_mma.explain(*shapes_of(row, chosen), target="sm_90", **chosen.options).ranking
        for config in ranking if every_tile else ranking[:1]:
            binary_for(render(config), config.target)
