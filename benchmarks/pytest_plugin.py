"""Runs a suite on a GPU under xdist, so that a faulting kernel loses only its own test.

The test's process ends, as it does when pytest's own watchdog finds it hung, and xdist starts
another for the rest.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

_MAX_FAILURE_CHARACTERS = 3000


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, required=True, help="gets a JSON line for each test")


def pytest_configure(config: pytest.Config) -> None:
    in_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(_Guard() if in_worker else _Recorder(config))


class _Guard:
    def pytest_runtest_setup(self) -> None:
        # This import must follow conftest.py, which configures JAX.
        from benchmarks import hardware

        hardware.skip_proofs()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Iterator[None]:
        from benchmarks import hardware

        yield  # The failure is reported first. The watchdog still runs, in case the device hangs.
        if report.failed and not hardware.device_works():
            os._exit(1)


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
            record["failure"] = report.longreprtext[-_MAX_FAILURE_CHARACTERS:]
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)
