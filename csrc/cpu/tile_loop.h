// The loops for several tokens, and any layout. From the outside in, they are:
//
//   band       rows that are worked on together, so that memory is read in long runs
//   iteration  128 elements along K
//   strip      128 rows, whose scales and zero points are read at once
//   tile       two vectors of rows, decoded once into fragments that stay in the L1 cache
//   tokens     a tile's worth; its accumulators are in registers from here on
//   segment    the steps that share a scale, after which the accumulators go into the totals
#pragma once

#include "decoder.h"
#include "totals.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

template <Layout kLayout, Type kWeight, class Arithmetic>
class TileLoop {
  static constexpr bool kSparse = kLayout == Layout::kSparse;
  using Decoded = Tile<Arithmetic, kSparse>;
  using Accumulator = typename Arithmetic::Accumulator;

 public:
  [[gnu::noinline]] static void sum(const Product& product, const Totals& totals,
                                    bool with_headroom) {
    TileLoop loop(product, totals);
    loop.decoder_.for_each_strip(totals.task, [&](const Iteration& iteration, Range strip) {
      for (int segment = 0; segment < iteration.segments; ++segment) {
        load_scales(product, iteration, segment, strip, loop.scales_[segment]);
      }
      loop.add_strip(iteration, strip, with_headroom);
    });
  }

 private:
  TileLoop(const Product& product, const Totals& totals)
      : product_(product), totals_(totals), decoder_(product) {}

  [[gnu::noinline, gnu::flatten]] void add_strip(const Iteration& iteration, Range strip,
                                                 bool with_headroom) {
    const Range tokens = totals_.task.tokens;
    const int vectors = ceil_div(strip.size(), kLanes);
    for (int vector = 0; vector < vectors; ++vector) {
      const int in_tile = vector % kTileVectors;
      Accumulator offset = {};
      const auto use = [&](int64_t step, int, const auto& values, Words indices) {
        unrolled<Decoded::kStepBundles>([&](int bundle) {
          typename Decoded::Fragments weights;
          unrolled<Decoded::kBundleFragments>([&](int j) {
            const int i = bundle * Decoded::kBundleFragments + j;
            tile_.weights[step][bundle][in_tile][j] = weights[j] = Arithmetic::weights(values, i);
            if constexpr (kSparse) {
              tile_.positions[step][bundle][in_tile][j] =
                  Arithmetic::staged(Arithmetic::positions(indices, i));
            }
          });
          if constexpr (Decoded::kHasOffset) offset = Arithmetic::add_offset(offset, weights);
        });
      };
      const auto end = [&](int64_t segment) {
        tile_.scales[segment][in_tile] = scales_[segment][vector];
        if constexpr (Decoded::kHasOffset) tile_.offsets[segment][in_tile] = offset;
        offset = Accumulator{};
      };
      decoder_.template decode<false>(decoder_.panel(vector), vector, iteration.last_steps,
                                      code_book_, use, end);
      if (in_tile + 1 < kTileVectors && vector + 1 < vectors) continue;
      if (with_headroom) tile_.make_headroom(iteration.segments);
      Words* totals = totals_.at(tokens.begin, strip.begin + (vector - in_tile) * kLanes);
      tile_.multiply(product_, iteration, tokens, totals);
    }
  }

  const Product& product_;
  const Totals totals_;
  const Words code_book_ = code_book(product_.weight_type);
  Floats scales_[kIterationSteps][kStripVectors];  // for each segment
  Decoder<kLayout, kWeight, Arithmetic, kIterationSteps, kTakesZeroPoints<kWeight>> decoder_;
  Decoded tile_ = {};  // The last one may lack a vector of rows.
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
