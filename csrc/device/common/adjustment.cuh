// What conversion does to a quantized operand's codes beside widening them.
#pragma once

#include "arch/packed.cuh"
#include "common/numbers.cuh"

namespace jax_mma {

JAX_MMA_DEVICE constexpr uint32_t in_both_halves(uint32_t bits) { return bits * 0x00010001u; }

// Codes can be far larger than the numbers for which they stand, and their products with huge
// values would overflow where the scaled products do not. So the codes take over a small scale's
// power of two, which changes no other bit and keeps every sum near its true size.
//
// This returns the largest power of four up to the scale's magnitude, within `min_power` and 1. A
// power of four has an even exponent, on which the conversion of 8-bit integers relies.
JAX_MMA_DEVICE float power_below(float scale, float min_power) {
  constexpr uint32_t kUpperExponent = 0x7F000000, kExponentUnit = 0x00800000;
  // With f32's odd bias, setting the exponent's last bit makes it even. That may double the number,
  // which is therefore halved first.
  const uint32_t half = arch::bit_cast<uint32_t>(fmaf(fabsf(scale), 0.5f, min_power));
  const uint32_t limited = min(half, arch::bit_cast<uint32_t>(1.0f));
  return arch::bit_cast<float>(arch::mask_and_flip(limited, kUpperExponent, kExponentUnit));
}

JAX_MMA_DEVICE float inverse_of_power(float power) {
  return arch::bit_cast<float>(2 * arch::bit_cast<uint32_t>(1.0f) -
                               arch::bit_cast<uint32_t>(power));
}

// The smallest code times this is still a normal bf16. An operand has at most two scales that are
// constant along K, and each of them may give half of it.
constexpr float kMinPower = 0x1p-100f, kMinOuterPower = 0x1p-50f;

// Makes `(code - zero point) * power` of the codes in one row and group, which is exact.
template <bool kHasZeroPoint, bool kHasPower>
struct CodeAdjustment {
  static constexpr bool kSubtracts = kHasZeroPoint, kMultiplies = kHasPower;
  static constexpr bool kIsNeeded = kSubtracts || kMultiplies;

  static JAX_MMA_DEVICE CodeAdjustment of(uint32_t zero_point, float power) {
    const uint32_t exponent = kMultiplies ? arch::bit_cast<uint32_t>(power) << kSubtracts : 0;
    return {arch::permute_bytes(exponent, zero_point, kSubtracts ? 0x3434 : 0x3232)};
  }

  // The power as a pair of bf16 values.
  JAX_MMA_DEVICE uint32_t powers() const {
    return kSubtracts ? halves >> 1 & in_both_halves(0x7F80) : halves;
  }

  JAX_MMA_DEVICE float power() const {
    return kMultiplies ? arch::bit_cast<float>(powers() & 0xFFFF0000) : 1;
  }

  // Each half has any zero point in its low byte, like a Pair, and the power's exponent above that.
  uint32_t halves;
};

using NoAdjustment = CodeAdjustment<false, false>;

}  // namespace jax_mma
