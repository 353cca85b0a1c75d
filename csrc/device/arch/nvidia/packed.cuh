// Arithmetic on several narrow values in one register, and conversions to 8-bit and integer types.
#pragma once

#include "arch/numbers.cuh"

namespace jax_mma::arch {

// Result byte i is byte number `selector >> 4 * i & 7` of the eight bytes of low and high.
JAX_MMA_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

// The same, but a selector of 8 or more fills the result's byte with the selected one's sign bit.
JAX_MMA_DEVICE uint32_t permute_bytes_or_signs(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// (value & mask) ^ flip. The compiler would spend two instructions on two constants.
JAX_MMA_DEVICE uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flip) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "r"(mask), "r"(flip));
  return result;
}

// a * b + c on pairs of 16-bit floats, rounded once to nearest. Subnormals are kept.
template <class T>
JAX_MMA_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c);

template <>
JAX_MMA_DEVICE uint32_t multiply_add_pairs<bf16>(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

template <>
JAX_MMA_DEVICE uint32_t multiply_add_pairs<f16>(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// This is never defined, because target::kWidensOcp and kWidensFnuz are false.
template <uint32_t kExponentBits, uint32_t kByte>
__device__ float fp8_to_float(uint32_t bytes);

// This is never defined, because target::kWidensFp4 is false.
template <class T>
__device__ uint32_t fp4_pair_times_power(uint32_t byte, float power);

// Two e4m3 bytes as two f16 values.
JAX_MMA_DEVICE uint32_t e4m3_pair_to_f16(uint16_t bytes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}

// These round to nearest even and saturate. NaN stays NaN, or becomes 0 in an integer.
JAX_MMA_DEVICE uint8_t float_to_e4m3(float value) {
  uint16_t bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(bytes) : "f"(value));
  return static_cast<uint8_t>(bytes);
}

JAX_MMA_DEVICE uint8_t float_to_e5m2(float value) {
  uint16_t bytes;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(bytes) : "f"(value));
  return static_cast<uint8_t>(bytes);
}

JAX_MMA_DEVICE int32_t float_to_int32(float value) { return __float2int_rn(value); }

}  // namespace jax_mma::arch
