"""Every legal tiling of a product as a peer of the planner's pick, to fit the cost model to."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import jax_mma
from benchmarks.job import OURS
from benchmarks.rows import Row
from benchmarks.workloads import Workload, ours, shapes_of, workload_for
from jax_mma.bench import FORMATS, Contender
from jax_mma.ops.arguments import pinned_tiling
from jax_mma.plan.config import Plan
from jax_mma.plan.hopper import cost
from jax_mma.plan.sm90 import TILES
from jax_mma.plan.tiling import Sizes, Tiling


def tuning_workload(row: Row) -> Workload:
    chosen = FORMATS[row.case]
    operands = shapes_of(row, chosen)
    pick = jax_mma.explain(*operands, backend="mma", **chosen.options).plan

    def pinned(tiling: Tiling) -> Contender:
        with pinned_tiling(tiling):
            return ours(row, chosen)

    plans = {_name(plan.tiling): plan for plan in _legal_plans(row, operands, pick)}
    workload = workload_for(row)
    entrants = {name: partial(pinned, plan.tiling) for name, plan in plans.items()}
    cycles = {name: _modelled_cycles(row, plan) for name, plan in plans.items()}
    return replace(
        workload,
        entrants={OURS: workload.entrants[OURS], **entrants},
        details={"pick": _name(pick.tiling), "modelled_cycles": cycles},
    )


def _extents(row: Row, tiling: Tiling) -> tuple[int, int]:
    return (row.m, row.n) if tiling.weight_is_a else (row.n, row.m)


def _legal_plans(row: Row, operands: tuple[Any, Any], pick: Plan) -> Iterator[Plan]:
    rows, tokens = _extents(row, pick.tiling)
    for tile, *cluster, splits in product(TILES, (1, 2), (1, 2), range(1, 9)):
        tiling = Tiling(pick.tiling.weight_is_a, *tile, *cluster, splits)
        # These could not win: a block would have no work, or three quarters of a tile.
        wasteful = (
            (tiling.cluster_rows - 1) * tiling.rows >= rows
            or (tiling.cluster_tokens - 1) * tiling.tokens >= tokens
            or tiling.tokens > 4 * max(tokens, 16)
        )
        if wasteful:
            continue
        with pinned_tiling(tiling):
            plan = jax_mma.explain(*operands, **FORMATS[row.case].options).plan
        if plan and splits * plan.config.depth <= row.k:
            yield plan


def _modelled_cycles(row: Row, plan: Plan) -> int:
    sizes = Sizes(1, *_extents(row, plan.tiling), row.k, 1, 1)
    step = cost.step_cycles(plan.config)
    return round(cost.cycles(plan.config, step, plan.tiling, sizes, plan.target.cores))


def _name(tiling: Tiling) -> str:
    return (
        f"{tiling.rows}x{tiling.tokens} cluster {tiling.cluster_rows}x{tiling.cluster_tokens} "
        f"split {tiling.splits}"
    )
