// The arrays that the epilogue reads beside the sum: bias, c, alpha, beta and scales.
#pragma once

#include "arch/memory.cuh"
#include "tile/math.cuh"
#include "tile/schedule.cuh"

namespace jax_mma {

// A contiguous array that broadcasts against the result.
template <class Stored, bool kVariesByRow, bool kVariesByToken>
struct Term {
  using Element = Stored;
  static constexpr bool kByRow = kVariesByRow, kByToken = kVariesByToken;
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

// Turns one thread's sums in one row of a tile into results.
template <class Config, class... Terms>
class Epilogue<Config, TermList<Terms...>> {
  using Value = typename Config::EpilogueValue;
  static constexpr uint32_t kSlots = larger(sizeof...(Terms), 1);  // C++ has no empty arrays

 public:
  using Arrays = TermArray<Config::kBatchAxes>[kSlots];

  // Reads the terms that are constant along the row. Called before the main loop, which then hides
  // the latency.
  JAX_MMA_DEVICE void start_row(const Arrays& arrays, const Schedule& schedule, uint32_t batch,
                                uint32_t row) {
    read<false>(arrays, schedule, {batch, row, 0});
  }

  template <class Sum>
  JAX_MMA_DEVICE auto operator()(Sum sum, const Arrays& arrays, const Schedule& schedule,
                                 Tile element) {
    read<true>(arrays, schedule, element);
    return Config::epilogue(widen<Value>(sum), values_);
  }

 private:
  template <bool kByToken>
  JAX_MMA_DEVICE void read(const Arrays& arrays, const Schedule& schedule, Tile element) {
    uint32_t slot = 0;
    ((read_term<Terms, kByToken>(values_[slot], arrays[slot], schedule, element), ++slot), ...);
  }

  template <class Term, bool kByToken>
  static JAX_MMA_DEVICE void read_term(Value& value, const TermArray<Config::kBatchAxes>& array,
                                       const Schedule& schedule, Tile element) {
    if constexpr (Term::kByToken == kByToken) {
      const uint32_t rows = Term::kByRow ? schedule.rows : 1;
      const uint32_t tokens = Term::kByToken ? schedule.tokens : 1;
      // Elements past the edge are never stored, so any readable value serves them.
      const uint32_t row = smaller(element.row, rows - 1);
      const uint32_t token = smaller(element.token, tokens - 1);
      const uint64_t matrix = array.batch.matrix(element.batch);
      const uint64_t index = Config::kOutputRowsContiguous ? (matrix * tokens + token) * rows + row
                                                           : (matrix * rows + row) * tokens + token;
      const auto* data = static_cast<const typename Term::Element*>(array.data);
      value = widen<Value>(arch::load_global(data + index));
    }
  }

  Value values_[kSlots];
};

}  // namespace jax_mma
