"""Fits the constants of the kernel families' cost models to the times in tuning tables."""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from types import ModuleType
from unittest.mock import patch

import numpy as np

from jax_mma import Tuning
from jax_mma.isa.target import TARGETS
from jax_mma.plan.config import GpuConfig
from jax_mma.plan.select import rank
from jax_mma.runtime.table import XLA

# A family's module names the constants of its cost model by their unit.
_CONSTANT = re.compile(r"_[A-Z0-9_]+_(RATE|LATENCY|CYCLES|PER_CYCLE)")
_ITERATIONS = 60
# How strongly a constant is held to its present value, which is all that some data says about it.
_PRIOR = 0.05

Sample = tuple[GpuConfig, float]  # a config, and its microseconds


def samples_by_device(table: Tuning) -> dict[tuple[str, ModuleType], list[Sample]]:
    found = defaultdict(list)
    for entry in table:
        if entry.target == "cpu":
            continue
        target = replace(TARGETS[entry.target], sms=entry.sms)
        for choices, microseconds in entry.timings:
            if choices != XLA:
                [config] = rank(entry.problem, target, None, choices)
                family = sys.modules[type(config).__module__]
                found[entry.device_kind, family].append((config, microseconds))
    return found


def fit(family: ModuleType, samples: Iterable[Sample]) -> tuple[dict[str, float], float, float]:
    """The constants, and the typical relative error before and after.

    A time is cycles over a clock rate, plus the cost of a launch, and those two are fitted too.
    This is damped Gauss-Newton on logarithms, which keeps every value positive.
    """
    configs, times = zip(*samples, strict=True)
    present = {name: value for name, value in vars(family).items() if _CONSTANT.fullmatch(name)}
    cycles_per_microsecond = np.median([config.cycles for config in configs] / np.array(times))
    start = np.log([cycles_per_microsecond, 0.1 * min(times), *present.values()])

    def errors(point: np.ndarray) -> np.ndarray:
        rate, launch, *constants = np.exp(point)
        with patch.multiple(family, **dict(zip(present, constants, strict=True))):
            # A config caches parts of its cost, and `replace` drops those.
            cycles = np.array([replace(config).cycles for config in configs])
        return np.log(cycles / rate + launch) - np.log(times)

    def residuals(point: np.ndarray) -> np.ndarray:
        return np.concatenate([errors(point), _PRIOR * (point - start)])

    point, damping, steps = start, 1.0, 1e-3 * np.eye(len(start))
    for _ in range(_ITERATIONS):
        here = residuals(point)
        jacobian = np.stack([residuals(point + step) - here for step in steps], axis=1) / 1e-3
        curvature = jacobian.T @ jacobian + damping * np.eye(len(point))
        trial = point - np.linalg.solve(curvature, jacobian.T @ here)
        improves = np.sum(residuals(trial) ** 2) < np.sum(here**2)
        point, damping = (trial, damping / 3) if improves else (point, damping * 4)
    before, after = (float(np.sqrt(np.mean(errors(each) ** 2))) for each in (start, point))
    return dict(zip(present, np.exp(point[2:]).tolist(), strict=True)), before, after


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("tables", nargs="+", help="files that Tuning.save wrote")
    found = samples_by_device(Tuning.load(*parser.parse_args().tables))
    if not found:
        parser.error("these tables have no time of a GPU kernel")
    for (kind, family), samples in found.items():
        constants, before, after = fit(family, samples)
        print(f"# {family.__name__} on {kind}, from {len(samples)} times.")
        print(f"# The typical error is {after:.0%} with these, and {before:.0%} at present.")
        for name, value in constants.items():
            print(f"{name} = {value:.4g}")


if __name__ == "__main__":
    main()
