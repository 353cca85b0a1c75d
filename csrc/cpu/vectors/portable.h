// The vector layer for any processor, and the definition of what the other layers provide.
#pragma once

#include "lanes.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

// How many tokens' accumulators a tile holds in registers.
inline constexpr int kTileTokens = 8;

// Loads one 16-bit word into each lane.
inline Words load_widened(const uint16_t* source) {
  return Words{source[0], source[1], source[2], source[3]};
}

// The even and the odd lanes of two vectors laid end to end.
inline EvenAndOdd<Words> unzip(Words low, Words high) {
  return {Words{low[0], low[2], high[0], high[2]}, Words{low[1], low[3], high[1], high[3]}};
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
