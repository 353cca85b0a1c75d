// The ways to multiply the weight by a token's activations.
//
// A step is consumed in fragments, each of which is what one instruction multiplies. A fragment of
// a 2:4 weight comes with the positions of the activations that face its values. Those at pruned
// positions are never picked, so Inf or NaN there has no effect.
//
// In each arithmetic, `weights` and `positions` decode fragment i, `picked` reads the activations
// for a 2:4 fragment, and `add` adds the products of a bundle of fragments to an accumulator.
// `packed` makes an Activation of a token's element.
#pragma once

#include <concepts>

#include "values.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

struct Bf16 {
  uint16_t bits;

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// Bits 2i and 2i + 1 of a step's indices are the position of value i within its quad. They are
// stored XOR this.
inline constexpr uint32_t kIndexFlips = 0x4444;

template <size_t kFragments = 1>
using Bundle = std::array<Words, kFragments>;

// The activations that face fragment i of a dense weight, in every lane.
inline Words broadcast_fragment(const auto* step, int i) {
  return Words{} + load<uint32_t>(step + i * 4 / sizeof *step);
}

// What holds for an arithmetic unless it says otherwise.
struct Defaults {
  // Whether a bundle is all of a step's fragments, and not just one.
  static constexpr bool kBundlesSteps = false;

  // Which of the eight values in a step of a 2:4 weight the fragments take as their i-th.
  static constexpr int kept_value(int i) { return i; }

  // The positions as a tile keeps them for many tokens.
  static Words staged(Words positions) { return positions; }
};

// This multiplies a weight of any type, widened to f32.
struct FloatArithmetic : Defaults {
  using Activation = float;
  using Accumulator = Floats;

  static Activation packed(auto element) { return float(element); }
  static Words weights(const auto& values, int i) { return Words(values.value(i)); }
  static Words positions(Words indices, int i) { return (indices ^ kIndexFlips) >> 2 * i; }
  // A shuffle of bytes competes less with the multiply-adds, but its positions cost more to decode.
  static Words staged(Words positions) {
    return kShufflesFast ? within_lanes<0>((positions & 3) << 2) | 0x03020100 : positions;
  }
  template <bool kStaged>
  static Words picked(const Activation* step, Words positions, int i) {
    const Activation* quad = step + i / 2 * 4;
    if (kStaged && kShufflesFast) return shuffle_bytes(broadcast_16_bytes(quad), positions);
    return Words(pick(quad, positions));
  }
  static Accumulator add(Accumulator sum, Bundle<> activations, Bundle<> weights) {
    return multiply_add(Floats(activations[0]), Floats(weights[0]), sum);
  }
  static Words scaled(Words weights, float factor) { return Words(Floats(weights) * factor); }
};

#ifdef JAX_MMA_HAS_INTEGER_DOTS

// What the arithmetics of 16-bit pairs share. A fragment has both kept values of a quad, which is
// four elements along K.
struct Pairs : Defaults {
  // Position p is bytes 2p and 2p + 1 of the quad.
  static Words positions(Words indices, int i) {
    indices ^= kIndexFlips;
    if constexpr (kLanes == 16) {
      constexpr Words kTable = (kLaneNumbers % 4 | kLaneNumbers / 4 << 16) * 0x0202 + 0x01000100;
      return look_up(kTable, indices >> 4 * i);
    }
    // Each nibble has twice a first position in the low half, and twice a second in the high half.
    const Words doubled = indices << 1 | indices << 15;
    const Words bytes =
        i < 2 ? within_lanes<0x02020000>(doubled) : within_lanes<0x03030101>(doubled);
    return (bytes >> i % 2 * 4 & 0x06060606) | 0x01000100;
  }
  template <bool>
  static Words picked(const auto* step, Words positions, int i) {
    return shuffle_bytes(broadcast_8_bytes(step + 4 * i), positions);
  }
};

// This takes any 8-bit integers, and their zero points.
struct Int16Arithmetic : Pairs {
  using Activation = int16_t;
  using Accumulator = Integers;

  static Activation packed(std::integral auto element) { return element; }
  static Words weights(const auto& values, int i) { return values.int16_pair(i); }
  static Accumulator add(Accumulator sum, Bundle<> activations, Bundle<> weights) {
    return dot_int16(activations[0], weights[0], sum);
  }
};

// Adds both halves of each lane.
inline Integers add_pairs(Shorts pairs, Integers sum) {
  return dot_int16(Words(pairs), Words{} + 0x00010001, sum);
}

// This takes int8 tokens. Without VNNI it sums in 16 bits at first, and takes only 4-bit weights.
struct Int8Arithmetic : Defaults {
  using Activation = uint8_t;
  using Accumulator = Integers;

  static constexpr bool kBundlesSteps = !kHasVnni;
  static_assert(kStepK / 2 * 255 * kLargest4BitValue < 1 << 15,
                "half of a step's products must fit 16 bits");

  // The instruction wants one unsigned operand, so 128 is added to the activations. The kernel then
  // subtracts what `add_offset` has summed, which is the result for a token of zeros.
  static Activation packed(std::same_as<int8_t> auto element) { return element + 128; }

  template <size_t kCount>
  static Accumulator add_offset(Accumulator sum, Bundle<kCount> weights) {
    Bytes total = {};
    unrolled<kCount>([&](int i) { total += Bytes(weights[i]); });
    return add<1>(sum, {Words{} + 0x80808080}, {Words(total)});
  }

  // Fragment i has value i of the quads 0, 2, 1 and 3, whose positions are the cheapest to decode.
  static constexpr int kept_value(int i) { return std::array{0, 4, 2, 6, 1, 5, 3, 7}[i]; }
  static Words positions(Words indices, int i) {
    const uint32_t flips = (kIndexFlips >> 2 * i & 3) * 0x01010101;
    return ((indices | indices << 12) >> 2 * i & 0x03030303) ^ (flips | 0x0c040800);
  }
  static Words weights(const auto& values, int i) { return values.int8_quad(i); }
  template <bool>
  static Words picked(const Activation* step, Words positions, int) {
    return shuffle_bytes(broadcast_16_bytes(step), positions);
  }

  template <size_t kCount>
  static Accumulator add(Accumulator sum, Bundle<kCount> activations, Bundle<kCount> weights) {
#ifdef JAX_MMA_HAS_VNNI
    return dot_bytes(activations[0], weights[0], sum);
#else
    Shorts pairs = {};
    unrolled<kCount>([&](int i) { pairs += dot_byte_pairs(activations[i], weights[i]); });
    return add_pairs(pairs, sum);
#endif
  }
};

#endif
#ifdef JAX_MMA_HAS_BF16_DOTS

struct Bf16Arithmetic : Pairs {
  using Activation = Bf16;
  using Accumulator = Floats;

  static Activation packed(std::same_as<Bf16> auto element) { return element; }
  static Words weights(const auto& values, int i) { return values.bf16_pair(i); }
  static Accumulator add(Accumulator sum, Bundle<> activations, Bundle<> weights) {
    return dot_bf16(activations[0], weights[0], sum);
  }
  static Words scaled(Words weights, float factor) {
    return Words(Floats(weights << 16) * factor) >> 16 |
           Words(Floats(weights & 0xffff0000) * factor);
  }
};

#endif

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
