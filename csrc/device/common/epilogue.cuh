// Applies the epilogue, and reads its terms: the arrays that it needs beside the accumulator, such
// as bias, c, alpha, beta and scales.
#pragma once

#include "arch/memory.cuh"
#include "common/adjustment.cuh"
#include "common/math.cuh"
#include "common/schedule.cuh"

namespace jax_mma {

// Whose codes take over a term's power: those of A or of a gate's up weight, if it is their scale.
enum class Folded { kNo, kIntoA, kIntoUp };

// The powers that a row's codes must take over.
struct OuterPowers {
  float a, up;
};

// A contiguous array that broadcasts against the result.
template <class Stored, bool kVariesWithM, bool kVariesWithN, Folded kWhereFolded>
struct Term {
  using Element = Stored;
  static constexpr bool kByM = kVariesWithM, kByN = kVariesWithN;
  static constexpr Folded kFolded = kWhereFolded;
};

template <class... Each>
struct TermList {};

template <uint32_t kBatchAxes>
struct TermArray {
  const void* data;
  BatchMap<kBatchAxes> batch;
};

template <class Config, class Terms = typename Config::Terms>
class Epilogue;

// Turns one thread's accumulators in one row of a tile into results.
template <class Config, class... Terms>
class Epilogue<Config, TermList<Terms...>> {
  using Value = typename Config::EpilogueValue;
  static constexpr uint32_t kCount = max(sizeof...(Terms), 1);  // C++ has no empty arrays

 public:
  using Arrays = TermArray<Config::kBatchAxes>[kCount];

  // Reads the terms that are constant along N. A kernel may call this before its main loop, which
  // then hides the latency.
  JAX_MMA_DEVICE OuterPowers start_row(const Arrays& arrays, const Schedule& schedule,
                                       uint32_t batch, uint32_t m) {
    read</*kByN=*/false>(arrays, schedule, {batch, m, 0});
    OuterPowers powers{1, 1};
    uint32_t term = 0;
    (take_power<Terms>(values_[term++], powers), ...);
    return powers;
  }

  template <class Accumulator>
  JAX_MMA_DEVICE auto operator()(Accumulator accumulator, const Arrays& arrays,
                                 const Schedule& schedule, OutputCoord element) {
    static_assert(!Config::kGated);
    return (*this)(accumulator, Accumulator{}, arrays, schedule, element);
  }

  // In a gate, `accumulator` is the gate weight's and `up` is the up weight's.
  template <class Accumulator>
  JAX_MMA_DEVICE auto operator()(Accumulator accumulator, Accumulator up, const Arrays& arrays,
                                 const Schedule& schedule, OutputCoord element) {
    read</*kByN=*/true>(arrays, schedule, element);
    return Config::epilogue(widen<Value>(accumulator), widen<Value>(up), values_);
  }

  // For a kernel that has its own way to the value of term number kGiven.
  template <uint32_t kGiven, class Element, class Accumulator>
  JAX_MMA_DEVICE auto with_term(Element given, Accumulator accumulator, const Arrays& arrays,
                                const Schedule& schedule, OutputCoord element) {
    static_assert(!Config::kGated);
    // The compiler drops that term's load, whose result is not used.
    read</*kByN=*/true>(arrays, schedule, element);
    values_[kGiven] = widen<Value>(given);
    return Config::epilogue(widen<Value>(accumulator), 0, values_);
  }

 private:
  template <class Term>
  static JAX_MMA_DEVICE void take_power(Value& value, OuterPowers& powers) {
    if constexpr (Term::kFolded != Folded::kNo) {
      const float power = power_below(static_cast<float>(value), kMinOuterPower);
      value *= inverse_of_power(power);
      (Term::kFolded == Folded::kIntoA ? powers.a : powers.up) *= power;
    }
  }

  template <bool kByN>
  JAX_MMA_DEVICE void read(const Arrays& arrays, const Schedule& schedule, OutputCoord element) {
    uint32_t term = 0;
    ((read_term<Terms, kByN>(values_[term], arrays[term], schedule, element), ++term), ...);
  }

  template <class Term, bool kByN>
  static JAX_MMA_DEVICE void read_term(Value& value, const TermArray<Config::kBatchAxes>& array,
                                       const Schedule& schedule, OutputCoord element) {
    if constexpr (Term::kByN == kByN) {
      const uint32_t size_m = Term::kByM ? schedule.m : 1;
      const uint32_t size_n = Term::kByN ? schedule.n : 1;
      // Elements past the edge are never stored, so any readable value serves them.
      const uint32_t m = min(element.m, size_m - 1);
      const uint32_t n = min(element.n, size_n - 1);
      const uint64_t matrix = array.batch.matrix(element.batch);
      const uint64_t index = Config::kOutputMMajor ? (matrix * size_n + n) * size_m + m
                                                   : (matrix * size_m + m) * size_n + n;
      const auto* data = static_cast<const typename Term::Element*>(array.data);
      value = widen<Value>(arch::load_global(data + index));
    }
  }

  Value values_[kCount];
};

}  // namespace jax_mma
