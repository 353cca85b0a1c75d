// Carries one operand's scales from global memory to smem, one row for each thread.
//
// A stage's factors are stored with its values. Its adjustments are stored one stage earlier, so
// that a barrier separates them from the threads that convert those values. Loads come one stage
// earlier still. Factors that scale the codes go with the adjustments.
#pragma once

#include "warp_mma/stage.cuh"

namespace jax_mma {

// Tile is the operand's SmemScaleTile.
template <class Config, class Scales, class Tile>
class StagedScales {
  using Stage = WarpMmaStage<Config>;
  using Row = RowScales<Scales>;
  static constexpr bool kHasGroups = Scales::kGroupSize != 0;
  // This many threads with the same row each take a share of a stage's intervals.
  static constexpr uint32_t kSharers = Tile::kScalesCodes ? Config::kScaleSharers : 1;
  static constexpr uint32_t kOwnIntervals = Tile::kIntervals / kSharers;

 public:
  // What a thread has loaded for one stage.
  struct Held {
    StageNumber stage;
    typename Row::Loaded intervals[kOwnIntervals];
  };

  JAX_MMA_DEVICE StagedScales(const ScaleArray& array, uint32_t matrix, uint32_t row,
                              float outer_power = 1)
      : array_(array), row_(array, matrix, row, outer_power) {}

  // Requests the first three stages. Only the first two can reach past the end of K.
  JAX_MMA_DEVICE void start(StageNumber first, StageNumber second, StageNumber third) {
    first_ = load(first);
    second_ = load(second);
    held_ = load(third);
  }

  // Stores all that the first stage needs, and the adjustments of the second.
  JAX_MMA_DEVICE void store_start(arch::SmemAddress first_stage, arch::SmemAddress second_stage) {
    clear_past_end(first_);
    clear_past_end(second_);
    store_adjustments(first_stage, first_);
    store_adjustments(second_stage, second_);
    keep_factors(first_);
    store_factors(first_stage);
    keep_factors(second_);
  }

  // The warps multiply stage kStage of an iteration in `current`, while `other` is being filled.
  // `ahead` comes three stages after `current`. An interval's factors travel with its last stage.
  template <uint32_t kStage>
  JAX_MMA_DEVICE void advance(arch::SmemAddress current, arch::SmemAddress other,
                              StageNumber ahead) {
    if constexpr (kHasGroups) {
      if constexpr ((kStage + 2) % Stage::kPerInterval == 0) store_factors(other);
      store_adjustments(current, held_);
      keep_factors(held_);
      if constexpr ((kStage + 3) % Stage::kPerInterval == 0) held_ = load(ahead);
    }
  }

 private:
  static JAX_MMA_DEVICE uint32_t share() {
    return kSharers > 1 ? arch::thread_index() / Config::A::kTileMn % kSharers : 0;
  }

  // Where one of the thread's intervals of a stage begins, which may be in an earlier stage.
  static JAX_MMA_DEVICE uint32_t k_of(StageNumber stage, uint32_t interval) {
    const uint32_t first_stage =
        (stage.base + stage.further) / Stage::kPerInterval * Stage::kPerInterval;
    return first_stage * Config::kTileK + (share() * kOwnIntervals + interval) * Config::kIntervalK;
  }

  JAX_MMA_DEVICE Held load(StageNumber stage) const {
    Held held{stage};
#pragma unroll
    for (uint32_t i = 0; i < kOwnIntervals; ++i) {
      held.intervals[i] = row_.load(array_, k_of(stage, i));
    }
    return held;
  }

  JAX_MMA_DEVICE void clear_past_end(Held& held) const {
#pragma unroll
    for (uint32_t i = 0; i < kOwnIntervals; ++i) {
      held.intervals[i] = Row::unless_past_end(held.intervals[i], array_, k_of(held.stage, i));
    }
  }

  JAX_MMA_DEVICE auto decode(const Held& held, uint32_t interval) const {
    return row_.decode(held.intervals[interval], array_, k_of(held.stage, interval));
  }

  JAX_MMA_DEVICE void store_adjustments(arch::SmemAddress stage, const Held& held) const {
    const uint32_t row = arch::thread_index() - share() * Config::A::kTileMn;
#pragma unroll
    for (uint32_t i = 0; i < kOwnIntervals; ++i) {
      const auto [adjustment, factor] = decode(held, i);
      const uint32_t interval = share() * kOwnIntervals + i;
      if constexpr (Row::Adjustment::kIsNeeded) {
        arch::store_smem(stage + Tile::adjustment_offset(interval, row), adjustment);
      }
      if constexpr (Tile::kScalesCodes) {
        arch::store_smem(stage + Tile::factor_offset(interval, row), factor);
      }
    }
  }

  // An instruction that applies the scales itself takes their codes in place of factors.
  JAX_MMA_DEVICE void keep_factors(const Held& held) {
#pragma unroll
    for (uint32_t i = 0; i < kOwnIntervals; ++i) {
      if constexpr (Config::kMmaScales) {
        factors_[i] = held.intervals[i].scale.bits;
      } else {
        factors_[i] = arch::bit_cast<uint32_t>(decode(held, i).factor);
      }
    }
  }

  JAX_MMA_DEVICE void store_factors(arch::SmemAddress stage) const {
    if constexpr (kHasGroups && !Tile::kScalesCodes) {
#pragma unroll
      for (uint32_t i = 0; i < kOwnIntervals; ++i) {
        arch::store_smem(stage + Tile::factor_offset(i, arch::thread_index()), factors_[i]);
      }
    }
  }

  ScaleArray array_;
  Row row_;
  Held first_, second_, held_;
  uint32_t factors_[kOwnIntervals];
};

}  // namespace jax_mma
