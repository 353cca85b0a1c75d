// One iteration of two vectors of rows, decoded, and its product with any number of tokens. Nothing
// here depends on how the weight is stored.
#pragma once

#include <algorithm>
#include <type_traits>

#include "memory.h"
#include "span.h"
#include "tokens.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

// A tile has this many vectors of rows, which share each load of an activation.
inline constexpr int kTileVectors = 2;
inline constexpr int kTileRows = kTileVectors * kLanes;
static_assert(kTaskRowMultiple % kTileRows == 0);

static_assert(kIterationK * 255 * 255 < 1 << 24, "f32 must hold an iteration's 8-bit sums exactly");

// Codes are far larger than the numbers for which they stand, so huge tokens can overflow before
// the scales come. Outputs that are not finite are therefore computed again, with sums that are
// smaller by this factor. What that flushes to zero is nothing beside a sum that overflowed.
inline constexpr float kHeadroom = 0x1p48f;

// Adds the sums of a token's group to its total.
template <class Accumulator>
inline void accumulate(Words& total, Accumulator sum, Floats scale, const Product& product,
                       int64_t token, int64_t group) {
  if (product.sum_type == Type::kS32) {
    total += Words(__builtin_convertvector(sum, Integers));
    return;
  }
  Floats term = __builtin_convertvector(sum, Floats);
  if (product.token_scales) {
    // The product of two small scales could underflow.
    term *= scale;
    scale = Floats{} + product.token_scales[token * product.group_count + group];
  }
  total = Words(multiply_add(term, scale, Floats(total)));
}

template <class Arithmetic, bool kSparse>
struct Tile {
  using Activation = typename Arithmetic::Activation;
  using Accumulator = typename Arithmetic::Accumulator;

  static constexpr int kStepValues = kSparse ? kStepK / 2 : kStepK;
  static constexpr int kStepFragments = kStepValues * sizeof(Activation) / 4;
  static constexpr int kBundleFragments = Arithmetic::kBundlesSteps ? kStepFragments : 1;
  static constexpr int kStepBundles = kStepFragments / kBundleFragments;
  using Fragments = Bundle<kBundleFragments>;
  static constexpr bool kHasOffset =
      requires { Arithmetic::add_offset(Accumulator{}, Fragments{}); };

  // Those that face fragment i of a step.
  template <bool kStaged>
  static Words activations_of(const Activation* step, Words positions, int i) {
    if constexpr (kSparse) return Arithmetic::template picked<kStaged>(step, positions, i);
    return broadcast_fragment(step, i);
  }

  // Adds the products of one of a step's bundles.
  static Accumulator add(Accumulator sum, const Activation* step, const Fragments& weights,
                         const Fragments& positions, int bundle) {
    Fragments activations;
    unrolled<kBundleFragments>([&](int i) {
      activations[i] = activations_of<true>(step, positions[i], bundle * kBundleFragments + i);
    });
    return in_register(Arithmetic::add(sum, activations, weights));
  }

  // Multiplies as many tokens at once as the registers hold.
  template <int kTokens = kTileTokens>
  [[gnu::noinline, gnu::flatten]] void multiply(const Product& product, const Iteration& iteration,
                                                Range tokens, Words* __restrict totals) const {
    for (; tokens.size() >= kTokens; tokens.begin += kTokens, totals += kTokens * kTileVectors) {
      const auto* packed = packed_at<Activation>(product, tokens.begin, iteration.k.begin);
      for (int segment = 0, step = 0; segment < iteration.segments; ++segment) {
        Accumulator sums[kTokens][kTileVectors];
        for_each<kTokens>([&](int token, int vector) {
          sums[token][vector] = kHasOffset ? -offsets[segment][vector] : Accumulator{};
        });
        do {
          prefetch_tokens<kTokens>(packed, step);
          unrolled<kStepBundles>([&](int i) {
            for_each<kTokens>([&](int token, int vector) {
              Accumulator& sum = sums[token][vector];
              sum = add(sum, packed + token * kIterationK + step * kStepK, weights[step][i][vector],
                        positions[kSparse ? step : 0][i][vector], i);
            });
          });
        } while (++step < iteration.segment_ends[segment]);
        for_each<kTokens>([&](int token, int vector) {
          accumulate(totals[token * kTileVectors + vector], sums[token][vector],
                     scales[segment][vector], product, tokens.begin + token,
                     iteration.groups[segment]);
        });
      }
    }
    if constexpr (kTokens > 1) {
      constexpr int kFewer = kTokens > 4 ? kTokens - 2 : kTokens - 1;
      if (tokens.size() > 0) multiply<kFewer>(product, iteration, tokens, totals);
    }
  }

  // Many tokens outgrow the caches. Each step fetches its share of those two rounds ahead.
  template <int kTokens>
  [[gnu::always_inline]] static void prefetch_tokens(const Activation* packed, int step) {
    constexpr int kStepBytes = kTokens * kStepK * sizeof(Activation);
    for (int byte = 0; kTokens == kTileTokens && byte < kStepBytes; byte += kCacheLineBytes) {
      prefetch_line(packed, (2 * kIterationSteps + step) * kStepBytes + byte);
    }
  }

  template <int kTokens>
  static void for_each(auto body) {
    unrolled<kTokens * kTileVectors>([&](int i) { body(i / kTileVectors, i % kTileVectors); });
  }

  [[gnu::noinline]] void make_headroom(int segments) {
    if constexpr (std::is_same_v<Accumulator, Floats>) {
      for (auto& step : weights) {
        for (auto& bundle : step) {
          for (Fragments& each : bundle) each[0] = Arithmetic::scaled(each[0], 1 / kHeadroom);
        }
      }
    } else {
      for (int segment = 0; segment < segments; ++segment) {
        for (Floats& each : scales[segment]) each *= 1 / kHeadroom;
      }
    }
  }

  Fragments weights[kIterationSteps][kStepBundles][kTileVectors];
  Fragments positions[kSparse ? kIterationSteps : 1][kStepBundles][kTileVectors];
  // These are for each segment.
  Floats scales[kIterationSteps][kTileVectors];
  Accumulator offsets[kIterationSteps][kTileVectors];
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
