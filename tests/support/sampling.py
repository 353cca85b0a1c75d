"""Divides a test's cases among the default run, CI's share of the sweep, and the rest of it."""

from collections import defaultdict
from itertools import combinations

import pytest

# The parameters that say where a case runs.
_PLACES = {"backend", "kernel_backend", "matmul", "place"}
_MAX_CASES_IN_SHARE = 2  # for each test and place


def examples(few, many):
    """Parametrizes a property test by its number of examples: few by default, and many in CI."""
    return pytest.mark.parametrize("count", [few, pytest.param(many, marks=pytest.mark.share)])


def thin_out(items):
    """Moves most cases of each test that is marked `sampled` to the sweep.

    In each place, the default run still has every value of every parameter. The share adds the few
    cases that have the most new pairs of values. A GPU keeps all its cases.
    """
    groups = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("sweep"):
            places = tuple(item.callspec.params.get(name) for name in _PLACES)
            if "gpu" not in places:
                groups[item.function, places].append(item)
    for cases in groups.values():
        default = _covering(cases, 1, [])
        in_ci = _covering(cases, 2, default)[: len(default) + _MAX_CASES_IN_SHARE]
        for case in cases:
            if case not in default:
                case.add_marker("share" if case in in_ci else "sweep")


def _covering(cases, strength, chosen):
    """`chosen` and a few more cases, which have every combination of `strength` values."""

    def combinations_in(case):
        values = [(name, repr(value)) for name, value in case.callspec.params.items()]
        return set(combinations(values, strength))

    chosen = list(chosen)
    covered = set().union(*map(combinations_in, chosen))
    uncovered = {case: combinations_in(case) - covered for case in cases}
    while any(uncovered.values()):
        chosen.append(max(cases, key=lambda case: len(uncovered[case])))
        covered = uncovered[chosen[-1]]
        uncovered = {case: own - covered for case, own in uncovered.items()}
    return chosen
