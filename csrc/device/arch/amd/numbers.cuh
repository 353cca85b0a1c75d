// Storage types, conversions between them and float, and the functions that the hardware has.
#pragma once

#include "arch/vectors.cuh"

namespace jax_mma {

struct bf16 {
  uint16_t bits;
};
struct f16 {
  uint16_t bits;
};

// The compiler expands these inline. common/math.cuh builds the rest from them.
JAX_MMA_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
JAX_MMA_DEVICE float copysignf(float x, float sign) { return __builtin_copysignf(x, sign); }
JAX_MMA_DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
JAX_MMA_DEVICE float floorf(float x) { return __builtin_floorf(x); }
JAX_MMA_DEVICE float ceilf(float x) { return __builtin_ceilf(x); }
JAX_MMA_DEVICE float rintf(float x) { return __builtin_rintf(x); }
JAX_MMA_DEVICE float sqrtf(float x) { return __builtin_sqrtf(x); }
JAX_MMA_DEVICE float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
JAX_MMA_DEVICE float expf(float x) { return __builtin_expf(x); }
JAX_MMA_DEVICE float exp2f(float x) { return __builtin_exp2f(x); }
JAX_MMA_DEVICE float logf(float x) { return __builtin_logf(x); }

namespace arch {

JAX_MMA_DEVICE float to_float(float value) { return value; }
JAX_MMA_DEVICE float to_float(bf16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
JAX_MMA_DEVICE float to_float(f16 value) { return bit_cast<Half>(value); }

// Two 16-bit values in one register, rounded to nearest even.
template <class T>
JAX_MMA_DEVICE uint32_t pack(float low, float high);

template <>
JAX_MMA_DEVICE uint32_t pack<bf16>(float low, float high) {
  return bit_cast<uint32_t>(Vector<BrainFloat, 2>{BrainFloat(low), BrainFloat(high)});
}

template <>
JAX_MMA_DEVICE uint32_t pack<f16>(float low, float high) {
  return bit_cast<uint32_t>(Vector<Half, 2>{Half(low), Half(high)});
}

// 1 / (1 + e^-value) in four instructions. The error is about |value| + 3 units in the last place.
JAX_MMA_DEVICE float logistic(float value) {
  constexpr float kLog2E = 1.4426950408889634f;
  return __builtin_amdgcn_rcpf(1.0f + __builtin_amdgcn_exp2f(-kLog2E * value));
}

// The nearest value from -limit to limit. For NaN it may be anything.
JAX_MMA_DEVICE float limit_magnitude(float value, float limit) {
  return __builtin_amdgcn_fmed3f(value, -limit, limit);
}

// Like JAX, these return NaN if either argument is NaN.
JAX_MMA_DEVICE float maximum(float a, float b) { return __builtin_elementwise_maximum(a, b); }
JAX_MMA_DEVICE float minimum(float a, float b) { return __builtin_elementwise_minimum(a, b); }

}  // namespace arch
}  // namespace jax_mma
