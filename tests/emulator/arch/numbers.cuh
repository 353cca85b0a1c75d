// The host's version of csrc/device/arch/*/numbers.cuh.
#pragma once

#include "arch/base.cuh"

namespace jax_mma {

struct bf16 {
  static constexpr emulator::Type kType = emulator::Type::bf16;
  uint16_t bits;
};
struct f16 {
  static constexpr emulator::Type kType = emulator::Type::f16;
  uint16_t bits;
};

namespace arch {

JAX_MMA_DEVICE float to_float(float value) { return value; }
JAX_MMA_DEVICE float to_float(bf16 value) { return emulator::decode(value.kType, value.bits); }
JAX_MMA_DEVICE float to_float(f16 value) { return emulator::decode(value.kType, value.bits); }

template <class T>
JAX_MMA_DEVICE uint32_t pack(float low, float high) {
  return emulator::encode(T::kType, low) | emulator::encode(T::kType, high) << 16;
}

JAX_MMA_DEVICE float logistic(float value) { return 1.0f / (1.0f + expf(-value)); }

// The device adds half a tf32 ulp, and rounds that sum towards zero.
JAX_MMA_DEVICE uint32_t round_to_tf32(uint32_t value) {
  const double exact =
      double{bit_cast<float>(value & 0xFF800000)} * 0x1p-11 + bit_cast<float>(value);
  if (__builtin_isnan(exact)) return 0x7FFFFFFF;
  const float nearest = static_cast<float>(exact);
  const bool rounded_away = __builtin_fabs(nearest) > __builtin_fabs(exact);
  return bit_cast<uint32_t>(nearest) - rounded_away;
}

JAX_MMA_DEVICE float limit_magnitude(float value, float most) {
  return fminf(fmaxf(value, -most), most);
}

// PTX orders -0 below +0.
JAX_MMA_DEVICE float maximum(float a, float b) {
  if (__builtin_isunordered(a, b)) return __builtin_nanf("");
  return a > b || (a == b && __builtin_signbit(b)) ? a : b;
}

JAX_MMA_DEVICE float minimum(float a, float b) { return -maximum(-a, -b); }

}  // namespace arch
}  // namespace jax_mma
