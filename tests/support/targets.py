"""The targets and tiles of the warp_mma kernel that the default run has, and the others."""

import pytest

from jax_mma.plan.warp_mma import TILES

# Between them: both pipelines, both wave sizes, with and without sparse units, ldmatrix and bf16.
USUAL = ["sm_70", "sm_80", "gfx942"]


OTHERS = [
    "sm_75",
    "sm_86",
    "sm_89",
    "sm_100",
    "sm_120",
    "gfx908",
    "gfx90a",
    "gfx950",
    "gfx1200",
    "gfx1201",
]


def on_targets(usual=USUAL):
    targets = [
        pytest.param(each, marks=() if each in usual else pytest.mark.sweep)
        for each in USUAL + OTHERS
    ]
    return pytest.mark.parametrize("target", targets)


def on_tiles(*usual):
    tiles = [pytest.param(each, marks=() if each in usual else pytest.mark.sweep) for each in TILES]
    return pytest.mark.parametrize("tile", tiles)


def lacks_bf16(target):
    return target in ("sm_70", "sm_75")
