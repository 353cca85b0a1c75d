// Group scales travel in the pipeline's stages, so that the main loop never waits for global
// memory. TMA cannot bring them, because their lines need not be aligned. The spare warps of the
// producer's warpgroup do, and decode them on the way, once for all consumers.
#pragma once

#include "common/group_scales.cuh"
#include "sm90/layouts.cuh"

namespace jax_mma {

// The scales' part of a stage. A line has one interval's scales of a weight, or of B.
template <class Config>
class StageScales {
 public:
  using AScales = RowScales<typename Config::AScales>;
  using BScales = RowScales<typename Config::BScales>;
  using Group = typename AScales::Group;

  static constexpr bool kOfA = Config::AScales::kGroupSize != 0;
  static constexpr bool kOfB = Config::BScales::kGroupSize != 0;
  static_assert(kOfA || !kOfB);

 private:
  static constexpr bool kAdjusts = AScales::Adjustment::kIsNeeded;
  using Entry = conditional_t<kAdjusts, Group, float>;

  static constexpr uint32_t kWeights = Config::kWeights;
  static constexpr uint32_t kIntervals = Config::kTileK / Config::kIntervalK;
  static constexpr uint32_t kRowsPerLane = Config::kTileM / arch::kWarpThreads;
  static constexpr uint32_t kColumnsPerLane = ceil_div(Config::kTileN, arch::kWarpThreads);
  static constexpr uint32_t kALineBytes = Config::kTileM * sizeof(Entry);
  static constexpr uint32_t kBLineBytes = kColumnsPerLane * arch::kWarpThreads * sizeof(float);
  static constexpr uint32_t kBOffset = kOfA ? kIntervals * kWeights * kALineBytes : 0;

 public:
  static constexpr uint32_t kBytes = kBOffset + (kOfB ? kIntervals * kBLineBytes : 0);

  // Where a consumer's thread finds its rows in a line. The consumer's rows start at `first_row`.
  static JAX_MMA_DEVICE uint32_t own_offset(uint32_t first_row) {
    const uint32_t slot = first_row + arch::thread_index() % arch::kWarpgroupThreads / 4 * 2;
    return kOfA ? arch::computed_once(slot * sizeof(Entry)) : 0;
  }

  // The groups of the thread's two rows that lie `rows_on` beyond those. `scales` has its offset.
  static JAX_MMA_DEVICE Array<Group, 2> of_rows(arch::SmemAddress scales, uint32_t interval,
                                                uint32_t weight, uint32_t rows_on) {
    const uint32_t offset = (interval * kWeights + weight) * kALineBytes + rows_on * sizeof(Entry);
    const auto entries = arch::load_smem<Array<Entry, 2>>(scales + offset);
    if constexpr (kAdjusts) {
      return entries;
    } else {
      return {Group{{}, entries[0]}, Group{{}, entries[1]}};
    }
  }

  // The scale of an accumulator's column. Neighbouring columns share one load.
  static JAX_MMA_DEVICE float of_column(arch::SmemAddress scales, uint32_t interval,
                                        uint32_t value) {
    const uint32_t offset = interval * kBLineBytes + accumulator_column(value / 2 * 2) * 4;
    return arch::load_smem<Array<float, 2>>(scales + kBOffset + offset)[value % 2];
  }

  // What one warp keeps while it fills stages of a tile.
  class Filler {
   public:
    // `powers_of(row)` gives a row's OuterPowers.
    template <class PowersOf>
    JAX_MMA_DEVICE Filler(const ScaleArray& a, const ScaleArray& up, const ScaleArray& b,
                          uint32_t a_matrix, uint32_t b_matrix, uint32_t m, uint32_t n,
                          PowersOf powers_of)
        : a_(a), up_(up), b_(b) {
#pragma unroll
      for (uint32_t i = 0; i < kRowsPerLane; ++i) {
        const uint32_t row = m + row_of_slot(slot(i));
        const auto powers = powers_of(row);
        rows_[0][i] = {a, a_matrix, row, powers.a};
        if constexpr (kWeights == 2) rows_[1][i] = {a, a_matrix, row, powers.up};
      }
#pragma unroll
      for (uint32_t i = 0; i < kColumnsPerLane; ++i) columns_[0][i] = {b, b_matrix, n + slot(i)};
    }

    // Fills the stage that starts at `k`. `wait` returns when the stage is free.
    template <class Wait>
    JAX_MMA_DEVICE void fill(arch::SmemAddress scales, uint32_t k, Wait wait) const {
      // Both weights have the same shape, and so share their indices.
      ScaleArray arrays[2] = {a_, a_};
      arrays[1].data = up_.data;
      arrays[1].zero_points = up_.zero_points;
      copy<Entry, kALineBytes>(rows_, arrays, scales, k, wait);
      if constexpr (kOfB) copy<float, kBLineBytes>(columns_, &b_, scales + kBOffset, k, [] {});
    }

   private:
    static JAX_MMA_DEVICE uint32_t slot(uint32_t i) {
      return i * arch::kWarpThreads + arch::lane_index();
    }

    // A consumer thread finds its two rows side by side.
    static JAX_MMA_DEVICE uint32_t row_of_slot(uint32_t slot) {
      const uint32_t thread = slot % kSubtileM / 2 * 4;
      return slot / kSubtileM * kSubtileM + subtile_row<Config::ATile::kRowRun>(slot % 2, thread);
    }

    // As many loads as there are registers for are in flight together, and the first of them start
    // before the stage is free.
    template <class Stored, uint32_t kLineBytes, class Scales, uint32_t kSets, uint32_t kPerLane,
              class Wait>
    static JAX_MMA_DEVICE void copy(const Scales (&rows)[kSets][kPerLane], const ScaleArray* arrays,
                                    arch::SmemAddress destination, uint32_t first_k, Wait wait) {
      constexpr bool kIsCrowded = Config::AScales::kZeroPointBits || kOfB || kRowsPerLane > 4;
      constexpr uint32_t kLoads = kIsCrowded ? 8 : 16;
      constexpr uint32_t kAtOnce = intervals_within(kLoads / (kSets * kPerLane));
#pragma unroll 1
      for (uint32_t first = 0; first < kIntervals; first += kAtOnce) {
        const auto for_each_entry = [&](auto body) {
#pragma unroll
          for (uint32_t entry = 0; entry < kAtOnce * kSets * kPerLane; ++entry) {
            const uint32_t interval = first + entry / (kSets * kPerLane);
            const uint32_t set = entry / kPerLane % kSets, i = entry % kPerLane;
            const uint32_t offset =
                (interval * kSets + set) * kLineBytes + slot(i) * sizeof(Stored);
            body(entry, rows[set][i], arrays[set], first_k + interval * Config::kIntervalK, offset);
          }
        };
        typename Scales::Loaded loaded[kAtOnce * kSets * kPerLane];
        for_each_entry([&](uint32_t entry, const Scales& row, const ScaleArray& array, uint32_t k,
                           uint32_t) { loaded[entry] = row.load(array, k); });
        if (first == 0) wait();
        for_each_entry([&](uint32_t entry, const Scales& row, const ScaleArray& array, uint32_t k,
                           uint32_t offset) {
          const auto group = row.decode(Scales::unless_past_end(loaded[entry], array, k), array, k);
          if constexpr (is_same_v<Stored, float>) {
            arch::store_smem(destination + offset, group.factor);
          } else {
            arch::store_smem(destination + offset, group);
          }
        });
      }
    }

    // The most intervals up to `limit` that divide a stage, and at least one.
    static JAX_MMA_DEVICE constexpr uint32_t intervals_within(uint32_t limit) {
      uint32_t count = kIntervals;
      while (count > max(limit, 1)) count /= 2;
      return count;
    }

    const ScaleArray &a_, &up_, &b_;
    AScales rows_[kWeights][kRowsPerLane];
    BScales columns_[1][kColumnsPerLane];
  };
};

}  // namespace jax_mma
