"""The scheduler of ragged products, on its own: which tiles it hands out, for any sizes."""

import numpy as np
import pytest

from jax_mma.plan.config import divisor
from tests.emulator.harness import launch
from tests.support.experts import rows_of_groups

HUGE = 2**31 - 1
TILE_M, TILE_N, TILES_M, TOKENS, M = 4, 8, 3, 100, 12
_HEADER = f"""
#include "common/tile_scheduler.cuh"
struct Config {{
  static constexpr unsigned kTileM = {TILE_M}, kTileN = {TILE_N};
  static constexpr bool kOutputMMajor = true;
}};
"""
_DIVISORS = ", ".join(
    "{{{value}, {multiplier}, {shift}}}".format(**divisor(each))
    for each in (1, 1, TILES_M, 2 * TILES_M, 2, 1)
)
# The first operand is the number of groups listed, those at hand, and the first one's number.
_BODY = f"""
const int32_t* const sizes = reinterpret_cast<int32_t*>(buffers[1]);
const int32_t* const first = reinterpret_cast<int32_t*>(buffers[0] + 2);
const GroupArray groups{{sizes, first, buffers[0][0], buffers[0][1], {TOKENS}}};
const Schedule schedule{{{M}, {TOKENS}, 1, 1, 1, 1, {TILES_M}, 1, 0, 2, {_DIVISORS}}};
const TileScheduler<Config, Ragged::kN> along_n(schedule, groups);
const TileScheduler<Config, Ragged::kK> along_k(schedule, groups);
for (uint32_t i = 0; i < {TOKENS * TILES_M}; ++i) {{
  const auto [tile, tokens] = i < along_n.cluster_tiles() ? along_n.work(i, {{}}) : Work{{}};
  const uint32_t row[] = {{tile.batch, tile.m, tile.n, tokens.begin, tokens.end}};
  if (lane < 5) store_global(buffers[2] + 5 * i + lane, row[lane]);
}}
for (uint32_t group = 0; group < groups.at_hand; ++group) {{
  const Range tokens = along_k.work(group * {TILES_M}, {{}}).tokens;
  if (lane < 2) store_global(buffers[3] + 2 * group + lane, lane ? tokens.end : tokens.begin);
}}
for (uint32_t i = lane; i < {TOKENS * M}; i += kWarpThreads) store_global(buffers[4] + i, 1u);
sync_warp();
for (uint32_t i = 0; i < 3; ++i) along_n.clear_other_tokens(buffers[4], i, 3);
"""


@pytest.mark.parametrize(("target", "threads"), [("sm_90", 32), ("gfx942", 64)])
def test_tiles_cover_each_group_at_hand_once(target, threads, random):
    few_of_many = random.permuted([*random.integers(1, 20, 8), *[0] * 249])
    for sizes, first, at_hand in [
        (few_of_many, 0, 257),
        (few_of_many, 100, 90),
        (random.integers(-3, 5, 70), 60, 20),
        ([-HUGE - 1, 30, HUGE, *[HUGE] * 130], 0, 4),
        ([9, 17], -1, 2),
        ([9, 17], HUGE, 2),
        ([9, 17], -HUGE - 1, 2),
    ]:
        shapes = (TOKENS * TILES_M, 5), (at_hand, 2), (TOKENS, M)
        tiles, ranges, output = results = [np.zeros(shape, np.uint32) for shape in shapes]
        operands = [np.int32([len(sizes), at_hand, first]), np.int32(sizes)]
        options = {"instruction": _HEADER, "target": target, "threads": threads}
        launch(_BODY, operands=operands, results=results, **options)

        listed = enumerate(rows_of_groups(sizes, TOKENS, len(sizes)), -first)
        groups = {i: rows for i, rows in listed if 0 <= i < at_hand and rows.stop > rows.start}
        assert sorted(row for row in tiles.tolist() if any(row)) == [
            [group, m, n, rows.start, rows.stop]
            for group, rows in groups.items()
            for m in range(0, M, TILE_M)
            for n in range(rows.start, rows.stop, TILE_N)
        ]
        assert {i: slice(*each) for i, each in enumerate(ranges.tolist()) if any(each)} == groups
        has_group = np.zeros(TOKENS, bool)
        for rows in groups.values():
            has_group[rows] = True
        assert (output == has_group[:, None]).all()


def test_a_divisor_is_exact_below_two_to_the_31(random):
    for value in [1, 2, 3, 7, 641, 2**28 - 1, 2**28, *random.integers(1, 2**31, 50).tolist()]:
        last = HUGE // value * value
        by = divisor(value)
        assert by["multiplier"] < 2**32
        for number in (0, value - 1, value, last - 1, last, HUGE):
            assert ((number * by["multiplier"] >> 32) + number) >> by["shift"] == number // value
