"""Runs a suite on a GPU under xdist, so that a hung or faulting kernel loses only its own test.

The test's process ends, and xdist starts another for the rest.
"""

import faulthandler
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

_MOST_FAILURE_CHARACTERS = 3000


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, required=True, help="gets a JSON line for each test")
    parser.addoption("--test-seconds", type=float, required=True, help="when a test counts as hung")


def pytest_configure(config: pytest.Config) -> None:
    in_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(_Guard(config) if in_worker else _Recorder(config))


class _Guard:
    def __init__(self, config: pytest.Config) -> None:
        self.seconds = config.getoption("--test-seconds")
        self.stderr = os.dup(sys.__stderr__.fileno())  # which pytest redirects during a test
        self.failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.failed |= report.failed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        # Not before conftest.py, which configures JAX.
        from benchmarks import hardware

        hardware.skip_proofs()
        self.failed = False
        self._watch()
        result = yield
        if self.failed and not hardware.device_works():
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        return result

    @pytest.hookimpl(trylast=True)
    def pytest_exception_interact(self) -> None:
        self._watch()  # pytest stops the watchdog at every failure

    def _watch(self) -> None:
        # This watchdog is a C thread: it needs neither the GIL nor the hung call to return.
        faulthandler.dump_traceback_later(self.seconds, exit=True, file=self.stderr)


class _Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.path = config.getoption("--outcomes")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report, seconds=round(report.duration, 2))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._record(report)

    def _record(self, report: pytest.TestReport | pytest.CollectReport, **more: float) -> None:
        record = {"test": report.nodeid, "outcome": report.outcome, **more}
        if report.failed:
            record["failure"] = report.longreprtext[-_MOST_FAILURE_CHARACTERS:]
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)
