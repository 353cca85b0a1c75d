// The order in which a warp issues its MMAs and loads its fragments.
//
// A slice is the stretch of K that one set of fragments covers. Its MMAs run over one quarter of
// the warp's grid of accumulators at a time. The lower two quarters are put off until the next
// slice begins, even across a barrier. So the matrix unit has work while fragments load, and each
// load goes into the registers that the previous quarter has freed:
//
//   MMAs                          meanwhile the warp loads
//   lower left  (previous slice)  the upper fragments of A
//   lower right (previous slice)  the left fragments of B
//   upper left                    the right fragments of B
//   upper right                   the lower fragments of A
//
// An issue slot holds the MMAs of one row of fragments in one quarter. Slots are numbered from the
// start of an iteration of the main loop.
#pragma once

#include "warp_mma/stage.cuh"

namespace jax_mma {

struct IssueSlot {
  uint32_t fragment_m;
  Range fragments_n;
  bool ends_interval;
};

// The fragments of A and B that a slot loads, and their k within the stage.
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
  // This many slots at the start of a slice finish the previous one.
  static constexpr uint32_t kLate = 2 * kLower;

  static JAX_MMA_DEVICE constexpr IssueSlot at(uint32_t slot) {
    // Without the delay, a slice would run upper left, upper right, lower left, lower right.
    const uint32_t undelayed = slot + kPerIteration - kLate;
    const uint32_t in_slice = undelayed % kPerSlice;
    const bool upper = in_slice < 2 * kUpper;
    const uint32_t slots_per_quarter = upper ? kUpper : kLower;
    const uint32_t in_half = upper ? in_slice : in_slice - 2 * kUpper;
    const bool left = in_half < slots_per_quarter;
    return {(upper ? 0 : kUpper) + in_half % slots_per_quarter,
            left ? Range{0, kLeft} : Range{kLeft, kFragmentsN},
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
    // With one row of fragments there are no lower quarters, and the first slot loads all of B.
    const Range b = in_slice < kLate
                        ? due(in_slice, kLower, kLower, {0, kLeft})
                        : due(in_slice, kLate, kUpper, {kLate ? kLeft : 0, kFragmentsN});
    return {a, b, slice * kSliceK % Config::kTileK, ends_interval(slice)};
  }

  // Counts the slots before `in_stage` that take a range of the pipeline's staging ops. The last
  // slot of a stage takes none, so that the stores are done when the barrier comes. Slots that
  // promote are busy already, so they are exempt too, unless they make up half of the others or
  // more.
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

  // Which of the fragments `all` are loaded in `slot`, for a quarter of `slots` slots that begins
  // at `first`. The quarter's last slot loads none, which gives the others time to arrive.
  static JAX_MMA_DEVICE constexpr Range due(uint32_t slot, uint32_t first, uint32_t slots,
                                            Range all) {
    if (slot < first) return {0, 0};
    const uint32_t each = ceil_div(all.end - all.begin, max(slots, 2) - 1);
    const uint32_t begin = all.begin + (slot - first) * each;
    return {begin, min(begin + each, all.end)};
  }
};

}  // namespace jax_mma
