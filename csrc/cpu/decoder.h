// Walks through a task's part of the weight, and hands out its values step by step.
#pragma once

#include "groups.h"
#include "readers.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

// Unless kHasZeroPoints, the product must have none.
template <Layout kLayout, Type kWeight, class Arithmetic, int kSteps, bool kHasZeroPoints>
class Decoder {
  static constexpr bool kSparse = kLayout == Layout::kSparse;
  using Weights = Reader<kLayout, kWeight, Arithmetic, kSteps>;

 public:
  using Panel = typename Weights::Panel;
  static constexpr int kBlockSteps = Weights::kBlockSteps;

  explicit Decoder(const Product& product) : product_(product), weights_(product) {}

  // Calls `body(span, strip)`, in which `panel` and `decode` then read that part.
  void for_each_strip(const Task& task, auto body) {
    for (const Range band : Pieces{task.rows, Weights::band_rows(task)}) {
      for (Span<kSteps> span(product_); span.k.size() > 0; span.advance(product_)) {
        for (const Range strip : Pieces{band, kStripRows}) {
          if constexpr (kHasZeroPoints) {
            for (int segment = 0; segment < span.segments; ++segment) {
              load_zero_points<kWeight>(product_, span, segment, strip, zero_points_[segment]);
            }
          }
          weights_.begin_strip(band, strip, span.k);
          body(span, strip);
        }
      }
    }
  }

  Panel panel(int vector) { return weights_.panel(vector); }

  // Calls `use(step, step in its block, values, indices)` for every step of one of the strip's
  // vectors, and `end(segment)` after each segment. The last block may go on beyond the last one.
  template <bool kAmplified>
  void decode(const Panel& panel, int64_t vector, uint64_t last_steps, Words book, auto use,
              auto end) const {
    using Step = Values<kWeight, kSparse ? kStepK / 2 : kStepK, kAmplified>;
    const Words* zero_points = &zero_points_[0][vector];
    for (int64_t block = 0, segment = 0; last_steps; ++block, last_steps >>= kBlockSteps) {
      const auto words = panel.block(block);
      unrolled<kBlockSteps>([&](int in_block) {
        const int64_t step = block * kBlockSteps + in_block;
        panel.prefetch(block, in_block);
        Step values{{}, book, kHasZeroPoints ? *zero_points : Words{}};
        unrolled<Step::kWords>(
            [&](int i) { values.words[i] = words[in_block * Step::kWords + i]; });
        Words indices = {};
        if constexpr (kSparse) indices = panel.indices_of(step);
        use(step, in_block, values, indices);
        if (last_steps >> in_block & 1) [[unlikely]] {
          end(segment++);
          if (kHasZeroPoints && last_steps >> in_block > 1) {
            zero_points = &zero_points_[segment][vector];
          }
        }
      });
    }
  }

 private:
  const Product& product_;
  Weights weights_;
  Words zero_points_[kHasZeroPoints ? kSteps : 1][kStripVectors];  // for each segment
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
