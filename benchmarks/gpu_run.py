"""Builds, tests and benchmarks on a GPU machine that has no network, in under eight minutes.

Each stage is a process group with a time limit. Results reach the folder as they come.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.run import results_name, table_name, write_json

_ROOT = Path(__file__).resolve().parents[1]
_INSTALLED = _ROOT / "build" / "installed"

# In order, with the most seconds that each may take. The last one chosen gets all that remain.
_LIMITS = {
    "build": 120,
    "card": 40,
    "lane_maps": 60,
    "first_use": 30,
    "conformance": 150,
    "benchmarks": 300,
    "tuning": 200,
    "memcheck": 200,
    "racecheck": 200,
}
_DEFAULT_STAGES = ("build", "card", "lane_maps", "first_use", "conformance", "benchmarks")
_CONFORMANCE = (
    "tests/kernels/test_at_full_size.py",
    "tests/kernels/test_sm90_weight_only.py",
    "tests/kernels/test_sm90_groups_and_gates.py",
    "tests/conformance",
)
_SUITES = {
    "lane_maps": ("tests/kernels/test_lane_maps.py",),
    "conformance": _CONFORMANCE,
    "memcheck": _CONFORMANCE,
    "racecheck": _CONFORMANCE,
}
_RESULT_NAMES = {"benchmarks": results_name, "tuning": table_name}
_SANITIZERS = ("memcheck", "racecheck")
_SANITIZER_FINDING = re.compile(r"========= (?!COMPUTE-SANITIZER)(\S.*)")
_MAX_TEST_PROCESSES = 16
_TEST_SECONDS = 30
_SLOW_TEST_SECONDS = 120  # under a sanitizer or the emulator
_WIND_DOWN_SECONDS = 4
_MAX_LISTED = 8
_LOG_TAIL_CHARACTERS = 800


class Run:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.folder = arguments.folder.resolve()
        self.log = self.folder / "run.log"
        self.summary: dict[str, Any] = {"rehearsal": arguments.emulate, "stages": {}}

    def all_stages(self) -> bool:
        """Whether they passed."""
        deadline = time.monotonic() + self.arguments.seconds
        self.folder.mkdir(parents=True, exist_ok=True)
        stages = [stage for stage in _LIMITS if stage in self.arguments.stages]
        records = self.summary["stages"] = {stage: {"status": "not run"} for stage in stages}
        for stage in stages:
            left = deadline - time.monotonic()
            unlimited = stage == stages[-1] or self.arguments.emulate
            if left > _WIND_DOWN_SECONDS:
                records[stage] = self._stage(
                    stage, left if unlimited else min(left, _LIMITS[stage])
                )
            write_json(self.folder / "summary.json", self.summary)
            print(_describe(stage, records[stage]), flush=True)
            if stage == "build" and records[stage]["status"] != "passed":
                break
        if "seconds" in records.get("benchmarks", {}) and self._results("benchmarks").exists():
            print("\n" + report.table(json.loads(self._results("benchmarks").read_text())))
        return all(record["status"] == "passed" for record in records.values())

    def _stage(self, stage: str, seconds: float) -> dict[str, Any]:
        self._results(stage).unlink(missing_ok=True)
        command = self._command(stage, seconds)
        start = time.monotonic()
        with self.log.open("a") as log:
            print(f"\n==== {stage}: {shlex.join(command)}", file=log, flush=True)
            first_byte = log.tell()
            status = _run_limited(command, self._environment(stage), seconds, log)
        record: dict[str, Any] = {"status": status, "seconds": round(time.monotonic() - start)}
        if stage in _SUITES:
            record |= count_outcomes(self._results(stage))
            if status == "passed" and not record["tests"].get("passed"):
                record["status"] = "every test was skipped"
        output = self.log.read_bytes()[first_byte:].decode(errors="replace")
        if stage in _SANITIZERS:
            # From the log, since a sanitizer that runs out of time gives no verdict.
            record["findings"] = list(dict.fromkeys(_SANITIZER_FINDING.findall(output)))
        if stage == "card" or (status != "passed" and not self._results(stage).exists()):
            record["output"] = output.strip()[-_LOG_TAIL_CHARACTERS:]
        return record

    def _results(self, stage: str) -> Path:
        if stage in _RESULT_NAMES:
            return self.folder / _RESULT_NAMES[stage](self.arguments.emulate)
        return self.folder / f"{stage}.jsonl"

    def _command(self, stage: str, seconds: float) -> list[str]:
        arguments, module = self.arguments, [sys.executable, "-m"]
        emulate = ["--emulate"] * arguments.emulate
        if stage == "build":
            offline = ["--no-index", "--no-deps", "--no-build-isolation"]
            return [*module, "pip", "install", *offline, "--upgrade", f"--target={_INSTALLED}", "."]
        if stage in ("card", "first_use"):
            return [*module, f"benchmarks.{stage}", *emulate]
        if stage in ("benchmarks", "tuning"):
            options = [f"--seconds={seconds - _WIND_DOWN_SECONDS:.0f}", *emulate]
            options += shlex.split(arguments.benchmark_options)
            program = "benchmarks.tuning" if stage == "tuning" else "benchmarks.run"
            return [*module, program, str(self.folder), *options]

        slow = arguments.emulate or stage in _SANITIZERS
        backend = "emulator" if arguments.emulate else "gpu"
        command = pytest_command(
            self._results(stage), _SLOW_TEST_SECONDS if slow else _TEST_SECONDS
        )
        command += [*_SUITES[stage], "-k", f"{backend} and ({arguments.k or backend})"]
        return _sanitizer_command(stage) + command if stage in _SANITIZERS else command

    def _environment(self, stage: str) -> dict[str, str]:
        # An earlier run's build may be stale, and must not hide an installed launcher.
        built = [str(_INSTALLED)] * ("build" in self.arguments.stages)
        paths = [str(_ROOT), *built, os.environ.get("PYTHONPATH")]
        environment = {
            "JAX_MMA_CACHE_DIR": str(_ROOT / "build" / "kernels"),  # shared by all stages
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        if self.arguments.emulate:
            environment["JAX_PLATFORMS"] = "cpu"
        if stage in _SUITES:
            # Tuning XLA's own products would take seconds for each.
            environment["XLA_FLAGS"] = (
                f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
            )
        if stage == "memcheck":
            # In XLA's pool, a stray access would land in valid memory.
            environment["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
        return environment


def pytest_command(outcomes: Path, test_seconds: float) -> list[str]:
    processes = min(len(os.sched_getaffinity(0)), _MAX_TEST_PROCESSES)
    return [
        *(sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"),
        # Small shares keep all processes busy to the end.
        *(f"--numprocesses={processes}", "--maxschedchunk=4", "--max-worker-restart=1000"),
        *("-p", "benchmarks.pytest_plugin", f"--outcomes={outcomes}"),
        # This watchdog is a C thread, so it needs neither the GIL nor the hung call to return.
        *("-o", f"faulthandler_timeout={test_seconds}", "-o", "faulthandler_exit_on_timeout=true"),
    ]


def _sanitizer_command(tool: str) -> list[str]:
    return [
        shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer",
        *("--tool", tool, "--target-processes", "all", "--error-exitcode", "9"),
        *("--kernel-name", "kns=jax_mma_kernel", "--print-limit", "20", "--launch-timeout", "0"),
        *("--report-api-errors", "no"),  # XLA probes for features by trying them
        *("--max-connections", "1000"),  # the default of 10 is fewer than the test processes
        *(["--padding", "4096"] * (tool == "memcheck")),  # or an overrun could hit the next buffer
    ]


def _run_limited(command: list[str], environment: dict[str, str], seconds: float, log: Any) -> str:
    try:
        process = subprocess.Popen(
            command,
            cwd=_ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    except OSError as error:
        return f"could not start: {error}"
    try:
        code = process.wait(seconds)
        return f"failed with code {code}" if code else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        # Also after a clean end: no process of this stage may share the GPU with the next.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def count_outcomes(path: Path) -> dict[str, Any]:
    outcomes = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with suppress(json.JSONDecodeError):  # the last line of a killed stage
            record = json.loads(line)
            outcomes[record["test"]] = record["outcome"]
    failures = [test for test, outcome in outcomes.items() if outcome == "failed"]
    return {"tests": dict(Counter(outcomes.values())), "failures": failures}


def _describe(stage: str, record: dict[str, Any]) -> str:
    facts = [record["status"], *([f"{record['seconds']} s"] if "seconds" in record else [])]
    facts += [f"{count} {outcome}" for outcome, count in record.get("tests", {}).items()]
    details = [
        *record.get("failures", [])[:_MAX_LISTED],
        *record.get("findings", [])[:_MAX_LISTED],
    ]
    details += record.get("output", "").splitlines()
    return "\n    ".join([f"{stage}: {', '.join(facts)}", *details])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_run", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="for the results and the log")
    add("--stages", nargs="+", choices=_LIMITS, default=_DEFAULT_STAGES)
    add("--seconds", type=float, default=470, help="for all stages together")
    add("-k", metavar="EXPRESSION", help="only the tests that match, as for pytest")
    add("--benchmark-options", default="", metavar="TEXT", help="for python -m benchmarks.run")
    add("--emulate", action="store_true", help="rehearse on the emulator")
    arguments = parser.parse_args()
    # So that a stage's processes are killed too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The run was stopped."))
    sys.exit(0 if Run(arguments).all_stages() else 1)


if __name__ == "__main__":
    main()
