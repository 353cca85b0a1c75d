// The order of a warp's products.
//
// A slice is one load of all fragments, and its products run a quarter of the grid at a time. The
// lower two quarters wait for the next slice, even across a barrier. So the matrix unit has work
// while fragments load, and each loads into the registers that the last quarter has freed:
//
//   products                  meanwhile it loads
//   lower left  (last slice)  the upper rows
//   lower right (last slice)  the left tokens
//   upper left                the right tokens
//   upper right               the lower rows
//
// A beat is one row of fragments in one quarter. Beats count from the start of a step.
#pragma once

#include "warp_mma/stage.cuh"

namespace jax_mma {

struct IssueSlot {
  uint32_t fragment_m;
  Range fragments_n;
  bool ends_interval;
};

// The fragments that a beat loads, at `depth` in its stage.
struct FragmentLoads {
  Range a, b;
  uint32_t k;
  bool ends_interval;
};

template <class Config, uint32_t kFragmentsM, uint32_t kFragmentsN>
class IssueOrder {
  static constexpr uint32_t kSliceK = Config::Fragments::kK, kPerSlice = 2 * kFragmentsM;
  static constexpr uint32_t kLower = kFragmentsM / 2, kUpper = kFragmentsM - kLower;
  static constexpr uint32_t kPerIteration = Config::kIterationK / kSliceK * kPerSlice;

 public:
  static constexpr uint32_t kLeft = ceil_div(kFragmentsN, 2);
  static constexpr uint32_t kPerStage = Config::kTileK / kSliceK * kPerSlice;
  static constexpr uint32_t kLate = 2 * kLower;  // those that belong to the last slice

  static JAX_MMA_DEVICE constexpr IssueSlot at(uint32_t slot) {
    const uint32_t undelayed = slot + kPerIteration - kLate, in_slice = undelayed % kPerSlice;
    const bool upper = in_slice < 2 * kUpper;
    const uint32_t rows = upper ? kUpper : kLower,
                   in_half = upper ? in_slice : in_slice - 2 * kUpper;
    return {(upper ? 0 : kUpper) + in_half % rows,
            in_half < rows ? Range{0, kLeft} : Range{kLeft, kFragmentsN},
            ends_interval(undelayed / kPerSlice)};
  }

  static JAX_MMA_DEVICE constexpr IssueSlot before(uint32_t slot) {
    return at(slot + kPerIteration - 1);
  }

  static JAX_MMA_DEVICE constexpr FragmentLoads loads(uint32_t slot) {
    const uint32_t slice = slot / kPerSlice, in_slice = slot % kPerSlice;
    const Range a = in_slice < kLate + kUpper
                        ? due(in_slice, 0, kLower, {0, kUpper})
                        : due(in_slice, kLate + kUpper, kUpper, {kUpper, kFragmentsM});
    // With one row of fragments there are no lower quarters, and the first beat loads all tokens.
    const Range b = in_slice < kLate
                        ? due(in_slice, kLower, kLower, {0, kLeft})
                        : due(in_slice, kLate, kUpper, {kLate ? kLeft : 0, kFragmentsN});
    return {a, b, slice * kSliceK % Config::kTileK, ends_interval(slice)};
  }

  // How many of a stage's beats before this one take a share of the pipeline's chores. The last
  // takes none, so that stores are done when the barrier comes. Nor do those that promote, if
  // they are under half of the rest.
  static JAX_MMA_DEVICE constexpr uint32_t op_ranges_before(uint32_t stage, uint32_t in_stage) {
    const uint32_t end = min(in_stage, kPerStage - 1);
    const bool few_promote = 2 * promoting_before(stage, kPerStage - 1) < kPerStage - 1;
    return few_promote ? end - promoting_before(stage, end) : end;
  }

 private:
  static JAX_MMA_DEVICE constexpr uint32_t promoting_before(uint32_t stage, uint32_t in_stage) {
    uint32_t count = 0;
    if constexpr (Config::kPromotes) {
      for (uint32_t i = 0; i < in_stage; ++i) count += before(stage * kPerStage + i).ends_interval;
    }
    return count;
  }

  static JAX_MMA_DEVICE constexpr bool ends_interval(uint32_t slice) {
    return Config::kPromotes && (slice + 1) * kSliceK % Config::kIntervalK == 0;
  }

  // Spreads `all` over the beats of a quarter but the last, in which they arrive.
  static JAX_MMA_DEVICE constexpr Range due(uint32_t slot, uint32_t first, uint32_t slots,
                                            Range all) {
    if (slot < first) return {0, 0};
    const uint32_t each = ceil_div(all.end - all.begin, max(slots, 2) - 1);
    const uint32_t begin = all.begin + (slot - first) * each;
    return {begin, min(begin + each, all.end)};
  }
};

}  // namespace jax_mma
