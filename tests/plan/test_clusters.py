"""Hopper's plans for real layers, replayed on chips whose SMs lie differently in their GPCs."""

import pytest

from jax_mma.isa import dtypes
from jax_mma.isa.target import TARGETS
from jax_mma.plan.problem import GroupScales, Layout, Operand, Problem, ceil_div, identity
from jax_mma.plan.select import rank

CHIPS = [[16] * 6 + [18] * 2, [10] + [16] * 2 + [18] * 5]
# Outputs and inputs of layers of Llama and Qwen models.
WEIGHTS = [
    (4096, 4096),
    (4096, 14336),
    (8192, 8192),
    *(
        pytest.param(*shape, marks=pytest.mark.share)
        for shape in [
            (1024, 4096),
            (6144, 4096),
            (14336, 4096),
            (28672, 4096),
            (10240, 8192),
            (8192, 28672),
            (57344, 8192),
            (3584, 3584),
            (3584, 18944),
            (37888, 3584),
            (5120, 13824),
            (2048, 8192),
        ]
    ),
]
GROUPS = GroupScales(dtypes.BF16, 128, Layout.K_MAJOR)
FORMATS = [
    (dtypes.BF16, Layout.K_MAJOR, None),
    (dtypes.BF16, Layout.SPARSE, None),
    (dtypes.E4M3, Layout.SPARSE, None),
    (dtypes.S4, Layout.K_MAJOR, GROUPS),
    (dtypes.S4, Layout.SPARSE, GROUPS),
]


def rankings(m, k):
    for element, layout, scales in FORMATS:
        weight = Operand(element, layout, m, k, scales=scales, holds_codes=bool(scales))
        for count in (1, 16, 32, 64, 129, 256, 512, 1024, 4096):
            tokens = Operand(dtypes.BF16 if scales else element, Layout.K_MAJOR, count, k)
            steps = identity("float32")
            problem = Problem(weight, tokens, dtypes.F32, steps, dtypes.BF16, output_m_major=True)
            yield rank(problem, TARGETS["sm_90"])


@pytest.mark.parametrize(("m", "k"), WEIGHTS)
def test_no_chip_needs_a_wave_more_than_was_planned(m, k):
    for config, *others in rankings(m, k):
        size = config.cluster_ctas
        clusters = config.launch().ctas // size
        # The CTAs of an unsplit product are persistent, and a second wave would double its time.
        planned = ceil_div(clusters, config.resident_clusters) if config.split_k > 1 else 1
        for chip in CHIPS:
            assert (
                ceil_div(clusters, sum(sms * config.ctas_per_sm // size for sms in chip)) <= planned
            )

        for rival in others:
            has_same_tile = (rival.tile_m, rival.tile_n) == (config.tile_m, config.tile_n)
            if (
                has_same_tile
                and rival.problem == config.problem
                and rival.cluster_ctas in (1, 2, 4)
            ):
                margin = (
                    1.09 if size not in (1, 2, 4) else 1.002 if rival.cluster_ctas < size else 0
                )
                assert margin * config.cycles < rival.cycles
