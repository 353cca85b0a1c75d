// How K is cut up for the loops.
#pragma once

#include <algorithm>

#include "product.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

// A span is up to kSteps steps along K, which are cut into segments where a group or an iteration
// ends.
template <int kSteps>
struct Span {
  static_assert(kSteps % kIterationSteps == 0 && kSteps <= 64);

  explicit Span(const Product& product) : group_end_(product.group_size) { advance(product); }

  // The one after the last is empty.
  void advance(const Product& product) {
    k = {k.end, std::min(k.end + kSteps * kStepK, product.k)};
    segments = 0;
    last_steps = 0;
    for (const Range iteration : Pieces{k, kIterationK}) {
      if (group_end_ == iteration.begin) next_group(product);
      for (; group_end_ < iteration.end; next_group(product)) end_segment(group_end_);
      end_segment(iteration.end);
    }
  }

  Range k = {0, 0};
  int segments;
  uint64_t last_steps;  // a bit for each step that ends a segment
  // These are for each segment.
  int segment_ends[kSteps];
  int64_t groups[kSteps];

 private:
  void next_group(const Product& product) {
    ++group_;
    group_end_ += product.group_size;
  }

  void end_segment(int64_t end) {
    const int last_step = uint64_t(end - k.begin - 1) / kStepK;
    last_steps |= uint64_t{1} << last_step;
    segment_ends[segments] = last_step + 1;
    groups[segments++] = group_;
  }

  int64_t group_ = 0, group_end_;
};

using Iteration = Span<kIterationSteps>;

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
