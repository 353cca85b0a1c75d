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
    import jax

    import jax_mma
    from benchmarks.model_workloads import stack_of
    from benchmarks.workloads import format_of
    from jax_mma.bench import FORMATS

    if chosen := format_of(row.case):
        operands = chosen.shapes(row.m, row.n, row.k)
        jax_mma.explain(*operands, target="sm_90", backend="mma", **chosen.options).compile()
    elif row.case.startswith("grouped_"):
        chosen = FORMATS[row.case.removeprefix("grouped_")]
        x = jax.ShapeDtypeStruct((row.m, row.k), chosen.tokens)
        experts = jax.eval_shape(lambda: stack_of(chosen, row.groups, row.n, row.k))
        sizes = jax.ShapeDtypeStruct((row.groups,), "int32")
        jax_mma.explain(x, experts, group_sizes=sizes, target="sm_90", backend="mma").compile()
