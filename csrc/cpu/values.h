// The weight's values of one step, for as many rows as there are lanes, and their conversions.
//
// A lane is a row. The accumulators then need no reduction across lanes, and with 2:4 all lanes
// choose among the same four activations.
#pragma once

#include <bit>

#include "product.h"
#include "vectors.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

// Rearranges the four bytes of every lane. Each byte of kPositions is 0 to 3, or 0x80 for zero.
template <uint32_t kPositions>
inline Words within_lanes(Words bytes) {
  constexpr Words kInVector = kPositions + kLaneNumbers % 4 * 0x04040404;
  return shuffle_bytes(bytes, kInVector);
}

// Moves one byte of every lane to the place kTo, and clears the others.
template <int kTo>
inline Words moved_byte(Words bytes, int from) {
  constexpr uint32_t kMask = 0xffu << 8 * kTo;
  constexpr Words kPositions = (0x80808080 & ~kMask) + (kLaneNumbers % 4 * 4 << 8 * kTo);
  if (kShufflesFast && from != kTo) return shuffle_bytes(bytes, kPositions + (from << 8 * kTo));
  return (from < kTo ? bytes << 8 * (kTo - from) : bytes >> 8 * (from - kTo)) & kMask;
}

// Widens the high byte of each half of a lane. It goes through f16, which has its sign in the same
// place and no fewer bits in either field.
template <Type kType>
inline EvenAndOdd<Floats> widen_fp8(Words pairs) {
  if constexpr (kType == Type::kE5M2) return widen_f16(pairs & 0xff00ff00);
  const Words magnitudes = pairs >> 1 & 0x3f803f80;
  // Only NaN, whose magnitude is all ones, carries this far.
  const Words nans = (magnitudes + 0x00800080) & 0x40004000;
  const auto [even, odd] = widen_f16((pairs & 0x80008000) | nans | magnitudes);
  constexpr float kBiasDifference = 1 << (15 - 7);
  return {even * kBiasDifference, odd * kBiasDifference};
}

// The 4-bit types share the code of kS4, and int8 with zero points shares that of kU8. This is what
// tells them apart: a table of the 16 values, or the bits that make a byte unsigned.
inline Words code_book(Type type) {
  switch (type) {
    case Type::kS4: return repeated({0x03020100, 0x07060504, 0xfbfaf9f8, 0xfffefdfc});
    case Type::kU4: return repeated({0x03020100, 0x07060504, 0x0b0a0908, 0x0f0e0d0c});
    case Type::kE2M1: return repeated({0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc});
    default: return Words{} + (type == Type::kS8 ? 0x80808080 : 0);
  }
}

// No 4-bit value is larger in magnitude, as it is decoded and less its zero point.
inline constexpr int kLargest4BitValue = 15;

// e2m1 is decoded to twice its value, which is an integer.
inline float unit_of(Type type) { return type == Type::kE2M1 ? 0.5f : 1.0f; }

// The zero points as Values subtracts them: in each byte or in each half of a lane.
template <Type kType>
inline Words spread_zero_points(Words codes, Words code_book) {
  if constexpr (kType == Type::kS4) return shuffle_bytes(code_book, within_lanes<0>(codes & 15));
  return within_lanes<0x80008000>(codes ^ code_book);
}

// An integer in the highest byte of a lane is so much larger than it should be.
inline constexpr float kAmplification = 0x1p24f;

// kCount values of each row. A 4-bit value is the low nibble of a byte of its own. If kAmplified,
// `value` leaves signed integers in the highest byte.
template <Type kType, int kCount, bool kAmplified>
struct Values {
  static constexpr int kWords = kCount * (kType == Type::kS4 ? 8 : bits_of(kType)) / 32;

  std::array<Words, kWords> words;
  Words code_book, zero_points;

  Floats value(int i) const {
    if constexpr (kType == Type::kF32) {
      return Floats(words[i]);
    } else if constexpr (kType == Type::kBF16) {
      return Floats(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else if constexpr (kType == Type::kF16) {
      const auto [even, odd] = widen_f16(words[i / 2]);
      return i % 2 ? odd : even;
    } else if constexpr (kType == Type::kU8) {
      const Words byte = moved_byte<0>(words[i / 4] ^ code_book, i % 4);
      return to_floats(Integers(byte - (zero_points >> 16)));
    } else if constexpr (kType == Type::kS8 || kType == Type::kS4) {
      return to_floats(Integers(moved_byte<3>(int8_quad(i / 4), i % 4)) >> (kAmplified ? 0 : 24));
    } else {
      const auto [even, odd] = widen_fp8<kType>(words[i / 4] << (i % 2 ? 0 : 8));
      return i / 2 % 2 ? odd : even;
    }
  }

#ifdef JAX_MMA_HAS_BF16_DOTS
  // Values 2i and 2i + 1.
  Words bf16_pair(int i) const {
    if constexpr (kType == Type::kBF16) {
      return words[i];
    } else if constexpr (kType == Type::kS4) {
      constexpr Words kSmallIntegers = for_each_lane([](int lane) {
        const float even = 2 * lane - (lane < 8 ? 0 : 32);
        return std::bit_cast<uint32_t>(even) >> 16 | std::bit_cast<uint32_t>(even + 1);
      });
      return look_up_halves(kSmallIntegers, pair_of(int8_quad(i / 2), i % 2));
    } else {
      static_assert(bits_of(kType) == 8, "the low half of the value as f32 must be zero");
      return Words(value(2 * i)) >> 16 | Words(value(2 * i + 1));
    }
  }
#endif

  // Values 2i and 2i + 1 of an 8-bit integer type.
  Words int16_pair(int i) const {
    if constexpr (kType == Type::kS8) {
      const Words quad = words[i / 2];
      const Words high = i % 2 ? within_lanes<0x03800280>(quad) : within_lanes<0x01800080>(quad);
      return Words(Shorts(high) >> 8);
    }
    return Words(Shorts(pair_of(words[i / 2] ^ code_book, i % 2)) - Shorts(zero_points));
  }

  // Values 4i to 4i + 3 of a 4-bit type, or of kS8.
  Words int8_quad(int i) const {
    if constexpr (kType == Type::kS8) return words[i];
    return Words(Bytes(shuffle_bytes(code_book, words[i] & 0x0f0f0f0f)) - Bytes(zero_points));
  }

  // Two of a lane's bytes, each in a half of the lane.
  static Words pair_of(Words bytes, int pair) {
    return pair ? within_lanes<0x80038002>(bytes) : within_lanes<0x80018000>(bytes);
  }
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
