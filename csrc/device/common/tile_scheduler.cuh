// Hands out a product's tiles. Those of a ragged product depend on sizes that lie on the device.
#pragma once

#include "arch/memory.cuh"
#include "common/schedule.cuh"

namespace jax_mma {

// Of `listed` groups, `at_hand` have a matrix here, from number `*first_number` on. The sizes come
// straight from a router, so they may be anything.
struct GroupArray {
  const int32_t* sizes;
  const int32_t* first_number;
  uint32_t listed, at_hand, tokens;
};

struct Work {
  OutputCoord tile;
  // The tokens of the tile's group, in a ragged product. Along N the tile starts at one of them, or
  // for the second CTA of a pair maybe past them, and only they may be stored. Along K only they
  // may enter the sum, and a tile that has none is zero, whatever the epilogue.
  Range tokens;
};

// The groups, dealt to a warp's lanes in consecutive runs. A scan tells each lane where its run
// begins, so that all lanes can then search their own few groups at once.
class GroupRuns {
 public:
  JAX_MMA_DEVICE explicit GroupRuns(const GroupArray& array) : array_(array) {
    uint32_t own_tokens = 0;
    for_each([&](uint32_t, Range tokens) { own_tokens = tokens.end; });
    first_token_ = scan(own_tokens, array.tokens).before;
  }

  // Calls `visit(batch, tokens)` for the lane's own groups. One that is not at hand has a `batch`
  // that is negative as a signed number, or too large.
  template <class Visit>
  JAX_MMA_DEVICE void for_each(Visit visit) const {
    const uint32_t first_number = arch::load_global(array_.first_number);
    const uint32_t run = ceil_div(array_.listed, arch::kWarpThreads);
    uint32_t begin = first_token_;
#pragma unroll 4
    for (uint32_t i = 0; i < run; ++i) {
      const uint32_t number = arch::lane_index() * run + i;
      // The load has no condition, so that those of a run are in flight together.
      const int32_t size = arch::load_global(array_.sizes + min(number, array_.listed - 1));
      const uint32_t counted = number < array_.listed && size > 0 ? size : 0;
      const uint32_t end = min(begin + counted, array_.tokens);
      visit(number - first_number, Range{begin, end});
      begin = end;
    }
  }

  struct Sums {
    uint32_t before, all;
  };

  // The sums of `own` over the earlier lanes and over all, which stop growing at `limit`.
  static JAX_MMA_DEVICE Sums scan(uint32_t own, uint32_t limit) {
    const uint32_t lane = arch::lane_index();
    const auto of_earlier_lane = [&](uint32_t distance) {
      const uint32_t other = arch::shuffle(own, (lane - distance) % arch::kWarpThreads);
      return lane >= distance ? other : 0;
    };
#pragma unroll
    for (uint32_t distance = 1; distance < arch::kWarpThreads; distance *= 2) {
      own = min(own + of_earlier_lane(distance), limit);
    }
    return {of_earlier_lane(1), of_lane(own, arch::kWarpThreads - 1)};
  }

  static JAX_MMA_DEVICE uint32_t of_lane(uint32_t value, uint32_t lane) {
    return arch::same_in_all_lanes(arch::shuffle(value, lane));
  }

 private:
  const GroupArray& array_;
  uint32_t first_token_ = 0;
};

// Cluster tiles are numbered from 0 to cluster_tiles(), which is at most the Schedule's number.
// Whole warps call every member, the constructor included, with arguments on which their lanes
// agree. Config has kRagged, kTileM and kTileN.
template <class Config, Ragged kRagged = Config::kRagged>
class TileScheduler {
 public:
  JAX_MMA_DEVICE TileScheduler(const Schedule& schedule, const GroupArray&) : schedule_(schedule) {}

  JAX_MMA_DEVICE uint32_t cluster_tiles() const { return schedule_.cluster_tiles; }

  JAX_MMA_DEVICE Work work(uint32_t cluster_tile, CtaCoord cta) const {
    return {schedule_.tile<Config::kTileM, Config::kTileN>(cluster_tile, cta), {0, 0}};
  }

 private:
  const Schedule& schedule_;
};

// Every group has the same tiles, and its own stretch of K.
template <class Config>
class TileScheduler<Config, Ragged::kK> {
 public:
  JAX_MMA_DEVICE TileScheduler(const Schedule& schedule, const GroupArray& groups)
      : schedule_(schedule), runs_(groups) {}

  JAX_MMA_DEVICE uint32_t cluster_tiles() const { return schedule_.cluster_tiles; }

  JAX_MMA_DEVICE Work work(uint32_t cluster_tile, CtaCoord cta) const {
    const OutputCoord tile = schedule_.tile<Config::kTileM, Config::kTileN>(cluster_tile, cta);
    Range found{0, 0};
    runs_.for_each([&](uint32_t batch, Range tokens) {
      if (batch == tile.batch && tokens.end > tokens.begin) found = tokens;
    });
    const uint32_t lane = arch::first_lane_where(found.end > 0);
    return {tile, {GroupRuns::of_lane(found.begin, lane), GroupRuns::of_lane(found.end, lane)}};
  }

 private:
  const Schedule& schedule_;
  GroupRuns runs_;
};

// A group has as many columns of cluster tiles as cover its tokens, starting at its first token.
template <class Config>
class TileScheduler<Config, Ragged::kN> {
 public:
  JAX_MMA_DEVICE TileScheduler(const Schedule& schedule, const GroupArray& groups)
      : schedule_(schedule), groups_(groups), runs_(groups) {
    uint32_t own_columns = 0;
    runs_.for_each([&](uint32_t batch, Range tokens) { own_columns += columns_of(batch, tokens); });
    const GroupRuns::Sums columns = GroupRuns::scan(own_columns, groups.tokens);
    first_tile_of_run_ = columns.before * schedule.cluster_tiles_m;
    cluster_tiles_ = columns.all * schedule.cluster_tiles_m;
  }

  JAX_MMA_DEVICE uint32_t cluster_tiles() const { return cluster_tiles_; }

  JAX_MMA_DEVICE Work work(uint32_t cluster_tile, CtaCoord cta) const {
    uint32_t first_tile = first_tile_of_run_, found_batch = 0, in_group = 0;
    Range found{0, 0};
    runs_.for_each([&](uint32_t batch, Range tokens) {
      const uint32_t tiles = columns_of(batch, tokens) * schedule_.cluster_tiles_m;
      if (cluster_tile - first_tile < tiles) {
        found_batch = batch;
        in_group = cluster_tile - first_tile;
        found = tokens;
      }
      first_tile += tiles;
    });
    const uint32_t lane = arch::first_lane_where(found.end > 0);
    const uint32_t batch = GroupRuns::of_lane(found_batch, lane);
    const Range tokens{GroupRuns::of_lane(found.begin, lane), GroupRuns::of_lane(found.end, lane)};
    const OutputCoord tile = schedule_.tile_in_matrix<Config::kTileM, Config::kTileN>(
        batch, GroupRuns::of_lane(in_group, lane), columns_of(batch, tokens), cta);
    return {{batch, tile.m, tokens.begin + tile.n}, tokens};
  }

  // No tile covers the tokens before and after the groups at hand. Some `warps` warps of the grid
  // must call this, each with its own `warp`, and they write those tokens' results as zeros.
  template <class Element>
  JAX_MMA_DEVICE void clear_other_tokens(Element* output, uint32_t warp, uint32_t warps) const {
    static_assert(Config::kOutputMMajor, "a token's results must lie together");
    uint32_t own_before = 0, own_at_hand = 0;
    runs_.for_each([&](uint32_t batch, Range tokens) {
      if (static_cast<int32_t>(batch) < 0) own_before += tokens.end - tokens.begin;
      if (batch < groups_.at_hand) own_at_hand += tokens.end - tokens.begin;
    });
    const uint32_t before = GroupRuns::scan(own_before, groups_.tokens).all;
    const uint32_t at_hand = GroupRuns::scan(own_at_hand, groups_.tokens).all;
#pragma unroll 1
    for (uint32_t other = warp; other < groups_.tokens - at_hand; other += warps) {
      const uint32_t token = other < before ? other : other + at_hand;
      Element* const results = output + uint64_t{token} * schedule_.m;
      constexpr uint32_t kRun = sizeof(Words<4>) / sizeof(Element);
      if (schedule_.m % kRun == 0) {
        clear(reinterpret_cast<Words<4>*>(results), schedule_.m / kRun);
      } else {
        clear(results, schedule_.m);
      }
    }
  }

 private:
  // A cluster tile is one or two tiles wide.
  JAX_MMA_DEVICE uint32_t columns_of(uint32_t batch, Range tokens) const {
    const uint32_t tiles = ceil_div(tokens.end - tokens.begin, Config::kTileN);
    const uint32_t pair = schedule_.cluster_n - 1;
    return batch < groups_.at_hand ? (tiles + pair) >> pair : 0;
  }

  template <class Unit>
  static JAX_MMA_DEVICE void clear(Unit* units, uint32_t count) {
#pragma unroll 1
    for (uint32_t i = arch::lane_index(); i < count; i += arch::kWarpThreads) {
      arch::store_global(units + i, Unit{});
    }
  }

  const Schedule& schedule_;
  const GroupArray& groups_;
  GroupRuns runs_;
  uint32_t first_tile_of_run_, cluster_tiles_;
};

}  // namespace jax_mma
