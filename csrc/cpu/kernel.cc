// The product, for 2:4 and dense weights. This file is compiled once for each instruction set.
//
// These are the loops, from the outside in:
//
//   band       rows that are worked on together, so that memory is read in long runs
//   iteration  128 elements along K
//   strip      128 rows, whose scales and zero points are read at once
//   tile       two vectors of rows, decoded once into fragments that stay in the L1 cache
//   tokens     a tile's worth; its accumulators are in registers from here on
//   segment    the steps that share a scale, after which the accumulators go into the totals
//
// A single token multiplies each fragment as it is decoded. The order of the additions depends on K
// and on whether there is one token, so any division of the work gives the same bits.
#include <algorithm>
#include <type_traits>

#include "epilogue.h"
#include "readers.h"
#include "tile.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {
namespace {

template <Layout kLayout, Type kWeight, class Arithmetic>
class MainLoop {
  static constexpr bool kSparse = kLayout == Layout::kSparse;
  static constexpr bool kHasZeroPoints = kWeight == Type::kU8 || kWeight == Type::kS4;
  // The single token's decoding spares a shift for each value, by leaving it kAmplification larger.
  static constexpr bool kAmplifies =
      std::is_same_v<Arithmetic, FloatArithmetic> && (kWeight == Type::kS8 || kWeight == Type::kS4);
  using Weights = Reader<kLayout, kWeight, Arithmetic>;
  using Decoded = Tile<Arithmetic, kSparse>;
  using Fragments = typename Decoded::Fragments;
  using Activation = typename Arithmetic::Activation;
  using Accumulator = typename Arithmetic::Accumulator;

 public:
  MainLoop(const Product& product, const Totals& totals)
      : product_(product), task_(totals.task), totals_(totals), weights_(product) {}

  void sum(bool with_headroom) {
    const bool is_single = product_.token_count == 1 && !with_headroom;
    totals_.clear();
    // The last tile may lack a vector of rows.
    if (!is_single) tile_ = {};
    if (!product_.scales.buffer) std::fill_n(scales_[0], kStripVectors, Floats{} + 1);
    if (kHasZeroPoints && !product_.zero_points.buffer) {
      const Words zeros = spread_zero_points<kWeight>(Words{}, code_book_);
      for (auto& each : zero_points_) std::fill_n(each, kStripVectors, zeros);
    }
    for (const Range band : Pieces{task_.rows, Weights::band_rows(task_)}) {
      for (Iteration each(product_); each.k.size() > 0; each.advance(product_)) {
        for (const Range strip : Pieces{band, kStripRows}) {
          load_groups(each, strip);
          weights_.begin_strip(band, strip, each.k);
          is_single ? sum_single(each, strip) : sum_tiles(each, strip, with_headroom);
        }
      }
    }
  }

 private:
  void load_groups(const Iteration& iteration, Range strip) {
    if (!product_.scales.buffer) return;
    for (int segment = 0; segment < iteration.segments; ++segment) {
      const int64_t group = iteration.first_group + segment;
      load_floats(product_.scales, strip, group, iteration.segments, scales_[segment]);
      if (!kHasZeroPoints || !product_.zero_points.buffer) continue;
      Words* codes = zero_points_[segment];
      load_codes(product_.zero_points, strip, group, iteration.segments, codes);
      for (int vector = 0; vector * kLanes < strip.size(); ++vector) {
        codes[vector] = spread_zero_points<kWeight>(codes[vector], code_book_);
      }
    }
  }

  // Calls `use(step, bundle, weights, positions)` for every bundle of one of the strip's vectors,
  // and `end(segment)` after each segment.
  template <bool kAmplified>
  void decode(const Iteration& iteration, int vector, auto use, auto end) {
    using Step = Values<kWeight, Decoded::kStepValues, kAmplified>;
    auto panel = weights_.panel(vector);
    const Words code_book = code_book_;
    const Words* zero_points = &zero_points_[0][vector];
    for (int block = 0, segment = 0; segment < iteration.segments; ++block) {
      const auto words = panel.block(block);
      unrolled<Weights::kBlockSteps>([&](int in_block) {
        const int step = block * Weights::kBlockSteps + in_block;
        if (in_block > 0 && segment == iteration.segments) return;
        panel.prefetch(block, in_block);
        Step values{{}, code_book, kHasZeroPoints ? *zero_points : Words{}};
        unrolled<Step::kWords>(
            [&](int i) { values.words[i] = words[in_block * Step::kWords + i]; });
        Words indices = {};
        if constexpr (kSparse) indices = panel.positions(step);
        unrolled<Decoded::kStepBundles>([&](auto bundle) {
          Fragments weights, positions;
          unrolled<Decoded::kBundleFragments>([&](int in_bundle) {
            const int i = bundle * Decoded::kBundleFragments + in_bundle;
            weights[in_bundle] = Arithmetic::weights(values, i);
            positions[in_bundle] = kSparse ? Arithmetic::positions(indices, i) : Words{};
          });
          use(step, bundle, weights, positions);
        });
        if (step + 1 == iteration.segment_ends[segment]) [[unlikely]] {
          end(segment++);
          if (kHasZeroPoints && segment < iteration.segments)
            zero_points = &zero_points_[segment][vector];
        }
      });
    }
  }

  [[gnu::noinline, gnu::flatten]] void sum_tiles(const Iteration iteration, Range strip,
                                                 bool with_headroom) {
    const int vectors = ceil_div(strip.size(), kLanes);
    for (int vector = 0; vector < vectors; ++vector) {
      const int in_tile = vector % kTileVectors;
      Accumulator offset = {};
      const auto use = [&](int step, int i, const Fragments& weights, const Fragments& positions) {
        unrolled<Decoded::kBundleFragments>([&](int j) {
          tile_.weights[step][i][in_tile][j] = weights[j];
          if constexpr (kSparse) {
            tile_.positions[step][i][in_tile][j] = Arithmetic::staged(positions[j]);
          }
        });
        if constexpr (Decoded::kHasOffset) offset = Arithmetic::add_offset(offset, weights);
      };
      decode<false>(iteration, vector, use, [&](int segment) {
        tile_.scales[segment][in_tile] = scales_[segment][vector];
        if constexpr (Decoded::kHasOffset) tile_.offsets[segment][in_tile] = offset;
        offset = Accumulator{};
      });
      if (in_tile + 1 < kTileVectors && vector + 1 < vectors) continue;
      if (with_headroom) tile_.make_headroom(iteration.segments);
      Words* totals = totals_.at(task_.tokens.begin, strip.begin + (vector - in_tile) * kLanes);
      tile_.multiply(product_, iteration, task_.tokens, totals);
    }
  }

  [[gnu::noinline, gnu::flatten]] void sum_single(const Iteration iteration, Range strip) {
    const auto* token = packed_at<Activation>(product_, 0, iteration.k.begin);
    Words* totals = totals_.at(0, strip.begin);
    const int vectors = ceil_div(strip.size(), kLanes);
    for (int vector = 0; vector < vectors; ++vector) {
      // Independent chains of additions take turns, to hide the latency of each. GCC would keep an
      // array of them in memory.
      Accumulator first = {}, second = {}, third = {}, fourth = {}, offset = {};
      const auto use = [&](int step, int i, const Fragments& weights, const Fragments& positions) {
        Accumulator& chain = i % 4 == 0 ? first : i % 4 == 1 ? second : i % 4 == 2 ? third : fourth;
        chain = Decoded::template add<false>(chain, token + step * kStepK, weights, positions, i);
        if constexpr (Decoded::kHasOffset) offset = Arithmetic::add_offset(offset, weights);
      };
      decode<kAmplifies>(iteration, vector, use, [&](int segment) {
        Accumulator sum = (first + second) + (third + fourth);
        if constexpr (Decoded::kHasOffset) sum -= offset;
        if constexpr (kAmplifies) sum *= 1 / kAmplification;
        first = second = third = fourth = offset = Accumulator{};
        Decoded::accumulate(totals[vector], sum, scales_[segment][vector], product_, 0,
                            iteration.first_group + segment);
      });
    }
  }

  const Product& product_;
  const Task task_;
  const Totals totals_;
  const Words code_book_ = code_book(product_.weight_type);
  // These are for each segment of the strip.
  Floats scales_[kIterationSteps][kStripVectors];
  Words zero_points_[kHasZeroPoints ? kIterationSteps : 1][kStripVectors];
  Weights weights_;
  Decoded tile_;
};

template <Layout kLayout, Type kWeight, class Arithmetic>
void sum(const Product& product, const Totals& totals, bool with_headroom) {
  MainLoop<kLayout, kWeight, Arithmetic>(product, totals).sum(with_headroom);
}

template <Layout kLayout, Type kWeight, class Arithmetic>
constexpr Kernel kKernel{pack<Arithmetic, kSplitsEvenAndOdd<kLayout, kWeight>>,
                         [](const Problem& problem, const Task& task) {
                           run_task(problem, task, sum<kLayout, kWeight, Arithmetic>);
                         }};

template <Layout kLayout, Type kWeight>
Kernel kernel_for(Type packed) {
  using enum Type;
#ifdef JAX_MMA_HAS_BF16_DOTS
  if constexpr (kWeight == kBF16 || bits_of(kWeight) <= 8) {
    if (packed == kBF16) return kKernel<kLayout, kWeight, Bf16Arithmetic>;
  }
#endif
#ifdef JAX_MMA_HAS_INTEGER_DOTS
  if constexpr (kWeight == kS4 || (kWeight == kS8 && kHasVnni)) {
    if (packed == kS8) return kKernel<kLayout, kWeight, Int8Arithmetic>;
  }
  if constexpr (kWeight == kS8 || kWeight == kU8) {
    if (packed == kS16) return kKernel<kLayout, kWeight, Int16Arithmetic>;
  }
#endif
  return packed == kF32 ? kKernel<kLayout, kWeight, FloatArithmetic> : Kernel{};
}

template <Layout kLayout>
Kernel kernel_for(Variant variant) {
  using enum Type;
  const auto [layout, weight, has_zero_points, packed] = variant;
  if (weight == kF32) return kernel_for<kLayout, kF32>(packed);
  if (weight == kF16) return kernel_for<kLayout, kF16>(packed);
  if (weight == kBF16) return kernel_for<kLayout, kBF16>(packed);
  if (weight == kE4M3) return kernel_for<kLayout, kE4M3>(packed);
  if (weight == kE5M2) return kernel_for<kLayout, kE5M2>(packed);
  if (weight == kS8 && !has_zero_points) return kernel_for<kLayout, kS8>(packed);
  if (weight == kS8 || weight == kU8) return kernel_for<kLayout, kU8>(packed);
  return bits_of(weight) == 4 ? kernel_for<kLayout, kS4>(packed) : Kernel{};
}

}  // namespace

Kernel kernel_for(Variant variant) {
  using enum Layout;
  if (variant.layout == kSparse) return kernel_for<kSparse>(variant);
  return variant.layout == kKMajor ? kernel_for<kKMajor>(variant) : kernel_for<kMMajor>(variant);
}

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
