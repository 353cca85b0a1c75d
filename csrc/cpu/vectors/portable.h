// The vector layer for any processor, and the definition of what the other layers provide.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include <bit>

#include "lanes.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

// How many tokens' accumulators a tile holds in registers, two vectors for each.
inline constexpr int kTileTokens = 4;

// Whether `shuffle_bytes` is as cheap as a shift.
inline constexpr bool kShufflesFast = false;

inline Words broadcast_16_bytes(const void* source) { return load<Words>(source); }

// Loads one 16-bit word into each lane.
inline Words load_widened(const uint16_t* source) {
  return __builtin_convertvector(load<HalfWords>(source), Words);
}

// Loads one byte into each lane.
inline Words load_widened(const uint8_t* source) {
  return Words{source[0], source[1], source[2], source[3]};
}

// Fills each 16 bytes of a vector from the next multiple of `stride`.
inline Words load_strided(const std::byte* source, int64_t) { return load<Words>(source); }

// Puts each word into two lanes. Each 32 bytes of the vector come from the next multiple of
// `stride`.
inline Words load_twice(const std::byte* source, int64_t) {
  const auto first = load<uint32_t>(source), second = load<uint32_t>(source + 4);
  return Words{first, first, second, second};
}

// Within each 16 bytes, these are the lower halves of `a` and `b` in turns of kBytes, and then the
// upper halves.
template <int kBytes>
inline std::array<Words, 2> zip(Words a, Words b) {
  const auto half = [&]<int kFirst, int... kByte>(std::integer_sequence<int, kByte...>) {
    return Words(__builtin_shufflevector(
        Bytes(a), Bytes(b),
        kFirst + kByte / kBytes % 2 * 16 + kByte / kBytes / 2 * kBytes + kByte % kBytes...));
  };
  constexpr std::make_integer_sequence<int, 16> kEachByte;
  return {half.template operator()<0>(kEachByte), half.template operator()<8>(kEachByte)};
}

// For each lane, the lane of `table` that the lowest bits of its key name.
inline Words look_up(Words table, Words keys) {
  keys %= kLanes;
  return Words{table[keys[0]], table[keys[1]], table[keys[2]], table[keys[3]]};
}

// For each byte of `positions`, the byte that it names among the same 16 of `bytes`. The position
// 0x80 gives zero.
inline Words shuffle_bytes(Words bytes, Words positions) {
#ifdef __aarch64__
  return Words(vqtbl1q_u8(uint8x16_t(bytes), uint8x16_t(positions)));
#else
  const auto source = std::bit_cast<std::array<uint8_t, 16> >(bytes);
  return ~Words(Bytes(positions) >= 0x80) & for_each_lane([&](int lane) {
    uint32_t word = 0;
    unrolled<4>([&](int i) { word |= uint32_t{source[positions[lane] >> 8 * i & 15]} << 8 * i; });
    return word;
  });
#endif
}

// The two f16 values in each lane.
inline EvenAndOdd<Floats> widen_f16(Words pairs) {
  const auto low_halves = [](Words words) {
    constexpr uint32_t kBiasDifference = (127 - 15) << 23;
    const Integers magnitude = Integers(words & 0x7fff);
    const Words is_subnormal = Words(magnitude < 0x0400), is_finite = Words(magnitude < 0x7c00);
    const Words normal = (Words(magnitude << 13) + kBiasDifference) | (~is_finite & 0x7f800000);
    // This avoids a subnormal f32, which XLA's threads read as zero.
    const Words subnormal = Words(to_floats(magnitude) * 0x1p-24f);
    return Floats((words & 0x8000) << 16 | (is_subnormal & subnormal) | (~is_subnormal & normal));
  };
  return {low_halves(pairs), low_halves(pairs >> 16)};
}

// For each lane, the one of four floats that the two lowest bits of its position name.
inline Floats pick(const float* quad, Words positions) {
  positions &= 3;
  return Floats{quad[positions[0]], quad[positions[1]], quad[positions[2]], quad[positions[3]]};
}

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
