// How a single token meets the fragments of a vector of rows, as they are decoded.
//
// Nothing shares the cost of decoding here, so each kind of weight takes its own short cut. A
// SingleToken stands for one span. It has the `activations`, and the code `book` for Values.
// Products are added up in a Chain, and `corrected` turns the total of a segment's chains into its
// sums. A chain holds a whole segment, unless kChainSteps is shorter.
#pragma once

#include <numeric>

#include "span.h"
#include "tokens.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

template <class Arithmetic>
struct PlainChain {
  typename Arithmetic::Accumulator sum = {};

  void add(Words activations, Words weights) {
    sum = in_register(Arithmetic::add(sum, Bundle<>{activations}, Bundle<>{weights}));
  }
  auto total() const { return sum; }
};

#ifdef JAX_MMA_HAS_VNNI

// The token is packed with 128 added, which a sum of the weights takes off again.
struct OffsetChain {
  Integers sum = {}, offset = {};

  void add(Words activations, Words weights) {
    sum = in_register(dot_bytes(activations, weights, sum));
    offset = in_register(Int8Arithmetic::add_offset<1>(offset, {weights}));
  }
  Integers total() const { return sum - offset; }
};

struct UnsignedWeightChain : PlainChain<Int8Arithmetic> {
  void add(Words activations, Words weights) { PlainChain::add(weights, activations); }
};

#elif defined(JAX_MMA_HAS_INTEGER_DOTS)

// As with VNNI, for up to eight fragments of 4-bit values. The pairs may wrap around, since they
// fit again once the offset is gone.
struct OffsetChain {
  static_assert(8 * kLargest4BitValue < 1 << 7 && 8 * 2 * kLargest4BitValue * 128 < 1 << 15);
  Halves pairs = {};
  Bytes weight_sums = {};

  void add(Words activations, Words weights) {
    pairs = in_register(pairs + Halves(dot_byte_pairs(activations, weights)));
    weight_sums = in_register(weight_sums + Bytes(weights));
  }
  Integers total() const {
    const Shorts offsets = dot_byte_pairs(Words{} + 0x80808080, Words(weight_sums));
    return add_pairs(Shorts(pairs - Halves(offsets)), Integers{});
  }
};

// For up to four fragments of 4-bit values, to which the largest has been added.
struct UnsignedWeightChain {
  static_assert(4 * 2 * 2 * kLargest4BitValue * 128 < 1 << 15);
  Shorts pairs = {};

  void add(Words activations, Words weights) {
    pairs = in_register(pairs + dot_byte_pairs(weights, activations));
  }
  Integers total() const { return add_pairs(pairs, Integers{}); }
};

#endif

template <class Arithmetic, class ChainType, int kMostSteps, bool kAmplified = false>
struct PackedToken {
  using Chain = ChainType;
  static constexpr int kChainSteps = kMostSteps;
  static constexpr bool kAmplifies = kAmplified;

  PackedToken(const Product& product, const auto& span)
      : activations(packed_at<typename Arithmetic::Activation>(product, 0, span.k.begin)),
        book(code_book(product.weight_type)) {}

  auto corrected(typename Arithmetic::Accumulator total, int) const {
    if constexpr (kAmplifies) total *= 1 / kAmplification;
    return total;
  }

  const typename Arithmetic::Activation* activations;
  Words book;
};

// Floats spare a shift for each signed integer, by leaving it kAmplification larger.
template <Type kWeight, class Arithmetic, bool kSparse, int kSteps>
struct SingleToken : PackedToken<Arithmetic, PlainChain<Arithmetic>, kIterationSteps,
                                 std::same_as<Arithmetic, FloatArithmetic> &&
                                     (kWeight == Type::kS8 || kWeight == Type::kS4)> {
  using SingleToken::PackedToken::PackedToken;
};

#ifdef JAX_MMA_HAS_INTEGER_DOTS

template <Type kWeight, bool kSparse, int kSteps>
struct SingleToken<kWeight, Int8Arithmetic, kSparse, kSteps>
    : PackedToken<Int8Arithmetic, OffsetChain, kHasVnni ? kIterationSteps : 4> {
  static_assert(kHasVnni || kSparse, "a dense step has twice the fragments");
  using SingleToken::PackedToken::PackedToken;
};

// All rows of a dense weight face the same activations. So here the 4-bit values are the operand
// that is made unsigned, and one sum of the token takes that offset off every row.
template <int kSteps>
struct SingleToken<Type::kS4, Int8Arithmetic, false, kSteps> {
  using Chain = UnsignedWeightChain;
  static constexpr int kChainSteps = kHasVnni ? kIterationSteps : 1;
  static constexpr bool kAmplifies = false;

  SingleToken(const Product& product, const Span<kSteps>& span)
      : book(Words(Bytes(code_book(product.weight_type)) + kLargest4BitValue)) {
    const uint8_t* packed = packed_at<uint8_t>(product, 0, span.k.begin);
    for (int64_t k = 0; k < round_up(span.k.size(), kIterationK); k += sizeof(Words)) {
      const Words bytes = load<Words>(packed + k) ^ 0x80808080;
      std::memcpy(activations + k, &bytes, sizeof bytes);
    }
    for (int segment = 0, begin = 0; segment < span.segments; ++segment) {
      const int end = span.segment_ends[segment] * kStepK;
      const int sum = std::accumulate(packed + begin, packed + end, -128 * (end - begin));
      offsets[segment] = kLargest4BitValue * sum;
      begin = end;
    }
  }

  Integers corrected(Integers total, int segment) const { return total - offsets[segment]; }

  Words book;
  uint8_t activations[kSteps * kStepK];  // These hold the bits of signed ones.
  int offsets[kSteps];                   // for each segment
};

#endif

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
