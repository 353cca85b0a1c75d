"""Runs the benchmarks, and writes each row as it arrives.

A hung CUDA call ends only with its process. So a worker measures, and when one of its steps hangs,
crashes or breaks the device, a new worker carries on without that step.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.job import IMPORT_SECONDS, OURS, SETUP, Job
from benchmarks.precompile import precompile
from benchmarks.rows import Row, Weight, benchmark_rows, weight_shapes

_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # PyTorch needs memory too
    "CUBLASLT_WORKSPACE_SIZE": "32768",  # KiB, as NVIDIA recommends for Hopper
}


def results_name(emulate: bool) -> str:
    return "rehearsal_h100.json" if emulate else "h100.json"


def table_name(emulate: bool) -> str:
    return "rehearsal_tuning.json" if emulate else "tuning.json"


def main() -> None:
    parser = argument_parser("python -m benchmarks.run", __doc__)
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    rows = chosen_rows(parser, arguments, benchmark_rows)
    if arguments.plant_hang and not arguments.emulate:
        parser.error("--plant-hang needs --emulate")
    os.environ.update(_ENVIRONMENT)
    # Graphs save only host time, which is not counted, and complicate CUPTI's records.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_command_buffer= {os.environ.get('XLA_FLAGS', '')}"
    if arguments.emulate:
        os.environ["JAX_PLATFORMS"] = "cpu"
    else:
        precompile(rows)

    results = {
        "device": None,
        "commit": arguments.commit or _commit(),
        "rehearsal": arguments.emulate,
        "seed": arguments.seed,
        "planned_rows": len(rows),
        "clock": None,
        "errors": {},
        "rows": [],
    }
    path = arguments.folder / results_name(arguments.emulate)
    job = Job(
        {row: {} for row in rows},
        arguments.emulate,
        arguments.plant_hang,
        arguments.kernel_seconds,
    )
    while job.rows and SETUP not in job.start_errors and time.monotonic() < deadline:
        with closing(_news_from_worker(job, deadline)) as news:
            for kind, content in news:
                _apply(kind, content, job, results)
                write_json(path, results)
    print(report.table(results))
    passed = results["rows"] and all(row["ours_us"] for row in results["rows"])
    sys.exit(0 if passed else 1)


def write_json(path: Path, content: Any) -> None:
    """The file is whole whenever this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=1) + "\n")
    partial.replace(path)


def argument_parser(program: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, description=description)
    add = parser.add_argument
    add("folder", type=Path, help="for the results")
    add("--seconds", type=float, default=float("inf"), help="stop after this long")
    add("--cases", nargs="+", help="only these, such as sparse_bf16")
    add("--tokens", nargs="+", type=int, help="only these token counts")
    add("--weights", nargs="+", type=_weight, metavar="NxK", help="instead of the standard ones")
    add("--seed", type=int, default=random.randrange(10**6), help="for the two drawn weights")
    add("--commit", help="to record, where git cannot tell")
    add("--kernel-seconds", type=float, default=10, help="after which a kernel counts as hung")
    add("--emulate", action="store_true", help="rehearse on the emulator, with tiny weights")
    add("--plant-hang", metavar="CASE", help="in a rehearsal, make this case's kernels hang")
    return parser


def _weight(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


def chosen_rows(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    rows_for: Callable[[list[Weight]], list[Row]],
) -> list[Row]:
    rows = [
        row
        for row in rows_for(arguments.weights or weight_shapes(arguments.seed, arguments.emulate))
        if row.case in (arguments.cases or [row.case]) and row.m in (arguments.tokens or [row.m])
    ]
    if not rows:
        parser.error("no row has these cases and token counts; benchmarks/rows.py lists them")
    return rows


def _commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _work(job: Job, connection: Connection) -> None:
    from benchmarks.worker import work

    work(job, connection)


def _news_from_worker(job: Job, deadline: float) -> Iterator[tuple[str, Any]]:
    """Ends with the job, at the deadline, or after the news that the worker was lost."""
    context = get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(job, sender))
    worker.start()
    sender.close()
    row, step, seconds = None, SETUP, IMPORT_SECONDS
    try:
        while job.rows:
            if not receiver.poll(min(seconds, deadline - time.monotonic())):
                if time.monotonic() < deadline:
                    yield "lost", (row, step, f"It hung: there was no answer in {seconds:g} s.")
                return
            try:
                kind, content = receiver.recv()
            except EOFError:
                worker.join(5)
                yield "lost", (row, step, f"It ended its process, with code {worker.exitcode}.")
                return
            if kind == "step":
                row, step, seconds = content
            elif kind == "device lost":
                yield "lost", (row, step, content)
                return
            else:
                yield kind, content
    finally:
        worker.kill()
        worker.join(10)


def _apply(kind: str, content: Any, job: Job, results: dict[str, Any]) -> None:
    if kind == "started":
        results.update(content)
    elif kind == "row":
        del job.rows[Row(*(content[name] for name in Row._fields))]
        results["rows"].append(content)
        print(report.line(content), flush=True)
    else:
        row, step, error = content
        print(f"The worker was lost at {step} of {row or 'its start'}. {error}", flush=True)
        if row is None:
            job.start_errors[step] = results["errors"][step] = error
        elif row in job.rows:
            avoid(job, row, step, error)


def avoid(job: Job, failed: Row, step: str, error: str) -> None:
    """The same step would likely fail on like rows too, and each loss costs many seconds."""
    job.rows[failed][step] = error
    for row in [row for row in job.rows if row != failed and row[:2] == failed[:2]]:
        if step in (OURS, SETUP):
            job.rows[row] = job.rows.pop(row)  # to the end
        else:
            job.rows[row][step] = (
                f"Skipped, because it lost a worker at n={failed.n}, k={failed.k}."
            )


if __name__ == "__main__":
    main()
