"""Measures rows, in a process that run.py can kill. It announces each step before it takes it."""

import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import groupby
from multiprocessing.connection import Connection
from typing import Any

import jax

from benchmarks import hardware
from benchmarks.job import BASELINE, IMPORT_SECONDS, OURS, SETUP, SLOW_STEP_SECONDS, Errors, Job
from benchmarks.model_workloads import WORKLOADS
from benchmarks.rows import Row
from benchmarks.workloads import Workload, can_compile_ahead, workload_for
from jax_mma import bench, timing

_MAX_ERROR_CHARACTERS = 600


class Steps:
    """A step that fails is recorded under its name, and later steps of that name are skipped."""

    def __init__(self, connection: Connection, row: Row | None, errors: Errors) -> None:
        self.connection, self.row, self.errors = connection, row, dict(errors)

    def take(self, name: str, step: Callable[[], Any], seconds: float = SLOW_STEP_SECONDS) -> Any:
        if name in self.errors:
            return None
        self.connection.send(("step", (self.row, name, seconds)))
        try:
            return step()
        except Exception as error:
            self.errors[name] = f"{type(error).__name__}: {error}"[:_MAX_ERROR_CHARACTERS]
            if name in (OURS, SETUP):
                print(traceback.format_exc()[-4000:], flush=True)
        if not hardware.device_works():
            self.connection.send(("device lost", self.errors[name]))
            os._exit(1)
        return None


def work(job: Job, connection: Connection) -> None:
    hardware.skip_proofs()
    steps = Steps(connection, None, job.start_errors)
    device = steps.take(SETUP, partial(_device, job), IMPORT_SECONDS)
    if device is None:
        connection.send(("device lost", steps.errors[SETUP]))
        return
    torch_peers = steps.take("torch", _torch_peers, IMPORT_SECONDS)
    clock_name, clock = _clock(job, steps)
    connection.send(("started", {"device": device, "clock": clock_name, "errors": steps.errors}))

    def workload(row: Row) -> Workload:
        kind, _, rest = row.case.partition("_")
        own = WORKLOADS[kind](row, bench.FORMATS[rest]) if kind in WORKLOADS else workload_for(row)
        peers = torch_peers.entrants_for(row) if torch_peers else {}
        # A fault in making the operands must not be blamed on the first contender.
        jax.block_until_ready(own.expected)
        return replace(own, entrants=own.entrants | peers)

    def prepared(row: Row) -> Workload | None:
        with _backend(job, row), suppress(Exception):  # The row tries again, and reports it.
            return workload(row).compiled_ahead()
        return None

    # Compiling takes far longer than timing, so the rows of one weight compile side by side. The
    # device is left alone afterwards, for the libraries that search and for the clock.
    for _, group in groupby(job.rows, key=lambda row: (row.n, row.k, row.groups)):
        rows = list(group)
        early = [row for row in rows if can_compile_ahead(row) and not job.rows[row]]
        connection.send(("step", (rows[0], SETUP, 2 * SLOW_STEP_SECONDS)))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            ready = dict(zip(early, threads.map(prepared, early), strict=True))
        for row in rows:
            steps = Steps(connection, row, job.rows[row])
            with _backend(job, row):
                own = ready.pop(row, None) or steps.take(SETUP, partial(workload, row))
                connection.send(("row", _measure(job, steps, own, clock)))


def _device(job: Job) -> str:
    if job.emulate:
        with import_module("tests.emulator").emulate("sm_90"):  # which builds it
            return "the emulator, on a CPU"
    return jax.devices("gpu")[0].device_kind


def _torch_peers() -> Any:
    module = import_module("benchmarks.torch_peers")
    module.start()
    return module


def _clock(job: Job, steps: Steps) -> tuple[str, timing.Clock]:
    """One clock for all contenders: only one profiler can hold CUPTI."""
    candidates = {
        "kernel time, through JAX": lambda: timing.try_clock(timing.kernel_clock),
        "kernel time, through PyTorch": lambda: timing.try_clock(_torch_peers().profiler_clock),
    }
    for name, candidate in () if job.emulate else candidates.items():
        if clock := steps.take(name, candidate):
            return name, clock
    return "wall time, which includes host overhead", timing.wall_clock


def _backend(job: Job, row: Row) -> AbstractContextManager[None]:
    if not job.emulate:
        return nullcontext()
    from tests.emulator import Fault, emulate

    entry = "void wait_until_full() const {"
    hang = Fault("sm90/pipeline.cuh", entry, entry + ' for (;;) asm volatile("");')
    return emulate("sm_90", fault=hang if row.case == job.planted_hang else None)


def _measure(
    job: Job, steps: Steps, workload: Workload | None, clock: timing.Clock
) -> dict[str, Any]:
    start = time.monotonic()
    contenders = {}
    for name, enter in workload.entrants.items() if workload else ():
        contenders[name] = steps.take(name, enter)
        # A library may load its kernels at the first call, but ours is ready.
        seconds = job.kernel_seconds if name == OURS else SLOW_STEP_SECONDS
        result = steps.take(name, lambda name=name: contenders[name].result(), seconds)
        if name != BASELINE:
            steps.take(name, partial(bench.check, result, workload.expected, workload.tolerance))

    clock = timing.wall_clock if workload and workload.by_wall_clock else clock
    for name in timing.turns(contenders, 1 if job.emulate else timing.ROUNDS):
        steps.take(name, lambda name=name: contenders[name].take_turn(clock), job.kernel_seconds)
    times = {
        name: round(contender.microseconds, 2)
        for name, contender in contenders.items()
        if name not in steps.errors
    }
    return {
        **steps.row._asdict(),
        "ours_us": times.pop(OURS, None),
        "jnp_bf16_us": times.pop(BASELINE, None),
        "peers_us": times,
        "errors": steps.errors,
        **(workload.details if workload else {}),
        "seconds": round(time.monotonic() - start, 1),
    }
