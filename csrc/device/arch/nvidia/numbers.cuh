// Storage types, and conversions between them and float. Narrowing rounds to nearest even.
#pragma once

#include "arch/base.cuh"

namespace jax_mma {

struct bf16 {
  uint16_t bits;
};
struct f16 {
  uint16_t bits;
};

namespace arch {

JAX_MMA_DEVICE float to_float(float value) { return value; }
JAX_MMA_DEVICE float to_float(bf16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
JAX_MMA_DEVICE float to_float(f16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

// Two 16-bit values in one register.
template <class T>
JAX_MMA_DEVICE uint32_t pack(float low, float high);

template <>
JAX_MMA_DEVICE uint32_t pack<bf16>(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <>
JAX_MMA_DEVICE uint32_t pack<f16>(float low, float high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

// 1 / (1 + e^-value) in four instructions. The error is about |value| + 3 units in the last place.
JAX_MMA_DEVICE float logistic(float value) {
  constexpr float kLog2E = 1.4426950408889634f;
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-kLog2E * value));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
  return result;
}

// Tensor cores ignore the last 13 bits of a tf32 operand. Adding half an ulp first makes that a
// rounding to nearest, with ties away from zero. The addition itself rounds towards zero, so unlike
// cvt.rna.tf32 it never turns a finite value into an infinity. Subnormals are only truncated.
JAX_MMA_DEVICE uint32_t round_to_tf32(uint32_t value) {
  const float signed_power_of_two = bit_cast<float>(value & 0xFF800000);
  return bit_cast<uint32_t>(__fmaf_rz(signed_power_of_two, 0x1p-11f, bit_cast<float>(value)));
}

// The nearest value from -limit to limit. For NaN it may be anything.
JAX_MMA_DEVICE float limit_magnitude(float value, float limit) {
  return fminf(fmaxf(value, -limit), limit);
}

// Unlike fmaxf and fminf, and like JAX, these return NaN if either argument is NaN.
JAX_MMA_DEVICE float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a != a || b != b ? a + b : fmaxf(a, b);
#endif
}

JAX_MMA_DEVICE float minimum(float a, float b) { return -maximum(-a, -b); }

}  // namespace arch
}  // namespace jax_mma
