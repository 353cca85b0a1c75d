// The loops for a single token and a 2:4 or a [row, k] weight. They take a vector of rows through a
// span of K, and multiply each fragment as it is decoded.
#pragma once

#include <utility>

#include "decoder.h"
#include "single_token.h"
#include "totals.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

template <Layout kLayout, Type kWeight, class Arithmetic, bool kHasZeroPoints>
class RowLoop {
  static constexpr bool kSparse = kLayout == Layout::kSparse;
  // Memory gives up a dense row quickly only in runs of many cache lines.
  static constexpr int kSteps = kSparse ? kIterationSteps : 64;
  using Weights = Decoder<kLayout, kWeight, Arithmetic, kSteps, kHasZeroPoints>;
  using Panel = typename Weights::Panel;
  using Token = SingleToken<kWeight, Arithmetic, kSparse, kSteps>;
  using Decoded = Tile<Arithmetic, kSparse>;
  using Accumulator = typename Arithmetic::Accumulator;
  // Short chains add small integers, which is so quick that one at a time will do.
  static constexpr bool kHasShortChains = Token::kChainSteps < kIterationSteps;
  static_assert(!kHasShortChains || Weights::kBlockSteps % Token::kChainSteps == 0);

 public:
  [[gnu::noinline]] static void sum(const Product& product, const Totals& totals) {
    RowLoop loop(product);
    loop.decoder_.for_each_strip(totals.task, [&](const Span<kSteps>& span, Range strip) {
      const Token token(product, span);
      for (int vector = 0; vector * kLanes < strip.size();) {
        const Panel panel = loop.decoder_.panel(vector);
        loop.multiply(token, span.last_steps, panel, vector);
        vector += panel.vectors;
      }
      for (int segment = 0; segment < span.segments; ++segment) {
        add_segment(product, span, segment, strip, loop.sums_[segment], totals.at(0, strip.begin));
      }
    });
  }

 private:
  explicit RowLoop(const Product& product) : decoder_(product) {}

  [[gnu::noinline, gnu::flatten]] void multiply(const Token& token, uint64_t last_steps,
                                                Panel panel, int64_t vector) {
    const auto* const activations = token.activations;
    const Words book = token.book;
    for (const int64_t end = vector + panel.vectors; vector < end; ++vector, panel.advance()) {
      // Independent chains take turns, to hide the latency of each. GCC would keep an array of them
      // in memory.
      typename Token::Chain first, second, third, fourth;
      Accumulator carried = {};
      const auto use = [&](int64_t step, int in_block, const auto& values, Words indices) {
        // It is empty by now, but GCC cannot see that across the blocks.
        if (kHasShortChains && in_block == 0) first = {};
        const auto* own = activations + step * kStepK;
        unrolled<Decoded::kStepFragments>([&](int i) {
          const int turn = kHasShortChains ? 0 : i % 4;
          auto& chain = turn == 0 ? first : turn == 1 ? second : turn == 2 ? third : fourth;
          const Words positions = Arithmetic::positions(indices, i);
          chain.add(Decoded::template activations_of<false>(own, positions, i),
                    Arithmetic::weights(values, i));
        });
        if (kHasShortChains && (in_block + 1) % Token::kChainSteps == 0) {
          carried += std::exchange(first, {}).total();
        }
      };
      const auto end_segment = [&](int64_t segment) {
        const Accumulator others =
            kHasShortChains ? carried : second.total() + (third.total() + fourth.total());
        sums_[segment][vector] = token.corrected(first.total() + others, segment);
        first = second = third = fourth = {};
        carried = Accumulator{};
      };
      decoder_.template decode<Token::kAmplifies>(panel, vector, last_steps, book, use,
                                                  end_segment);
    }
  }

  Weights decoder_;
  Accumulator sums_[kSteps][kStripVectors];  // for each segment
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
