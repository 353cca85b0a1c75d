"""The planner's candidates for a product as peers of its pick, to fit the cost model to."""

from dataclasses import replace
from functools import partial

import jax_mma
from benchmarks.job import OURS
from benchmarks.rows import Row
from benchmarks.workloads import Workload, ours, shapes_of, workload_for
from jax_mma.bench import FORMATS, Contender
from jax_mma.plan.config import GpuConfig
from jax_mma.settings import pinned


def tuning_workload(row: Row) -> Workload:
    chosen = FORMATS[row.case]
    ranking = jax_mma.explain(*shapes_of(row, chosen), backend="mma", **chosen.options).ranking

    def contender(config: GpuConfig) -> Contender:
        with pinned(**config.choices):
            return ours(row, chosen)

    # A tile that is three quarters empty could not win.
    configs = {
        _name(config): config
        for config in ranking
        if config.problem == ranking[0].problem and config.tile_n <= 4 * max(config.problem.n, 16)
    }
    workload = workload_for(row)
    entrants = {name: partial(contender, config) for name, config in configs.items()}
    cycles = {name: round(config.cycles) for name, config in configs.items()}
    return replace(
        workload,
        entrants={OURS: workload.entrants[OURS], **entrants},
        details={"pick": _name(ranking[0]), "modelled_cycles": cycles},
    )


def _name(config: GpuConfig) -> str:
    return (
        f"{config.tile_m}x{config.tile_n} cluster {config.cluster_m}x{config.cluster_n} "
        f"split {config.split_k}"
    )
