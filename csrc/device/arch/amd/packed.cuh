// Arithmetic on several narrow values in one register, and conversion to integers.
#pragma once

#include "arch/numbers.cuh"

namespace jax_mma::arch {

// Each byte of `indices` is from 0 to 7, and selects one of the eight bytes of low and high.
JAX_MMA_DEVICE uint32_t look_up_bytes(uint32_t low, uint32_t high, uint32_t indices) {
  return __builtin_amdgcn_perm(high, low, indices);
}

// Result byte i is byte number `selector >> 4 * i & 7` of the eight bytes of low and high.
JAX_MMA_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint32_t byte_for_each_nibble = (selector & 0x7) | (selector & 0x70) << 4 |
                                        (selector & 0x700) << 8 | (selector & 0x7000) << 12;
  return look_up_bytes(low, high, byte_for_each_nibble);
}

JAX_MMA_DEVICE uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flip) {
  return (value & mask) ^ flip;
}

// a * b + c on pairs of 16-bit floats, whose result must be exact. Subnormals are kept.
template <class T>
JAX_MMA_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c);

template <>
JAX_MMA_DEVICE uint32_t multiply_add_pairs<bf16>(uint32_t a, uint32_t b, uint32_t c) {
  // There is no bf16 arithmetic, but an exact result needs no rounding on its way back from f32.
  const auto half = [&](uint32_t shift) {
    const auto widened = [&](uint32_t pair) { return to_float(bf16{uint16_t(pair >> shift)}); };
    return bit_cast<uint32_t>(fmaf(widened(a), widened(b), widened(c)));
  };
  return permute_bytes(half(0), half(16), 0x7632);
}

template <>
JAX_MMA_DEVICE uint32_t multiply_add_pairs<f16>(uint32_t a, uint32_t b, uint32_t c) {
  using Halves = Vector<Half, 2>;
  return bit_cast<uint32_t>(
      __builtin_elementwise_fma(bit_cast<Halves>(a), bit_cast<Halves>(b), bit_cast<Halves>(c)));
}

// Byte kByte as an 8-bit float, in the family that the target's matrix instructions read.
template <uint32_t kExponentBits, uint32_t kByte>
JAX_MMA_DEVICE float fp8_to_float(uint32_t bytes) {
  if constexpr (kExponentBits == 4) {
    return __builtin_amdgcn_cvt_f32_fp8(bytes, kByte);
  } else {
    return __builtin_amdgcn_cvt_f32_bf8(bytes, kByte);
  }
}

// The low byte's two e2m1 values, low nibble first, times two to the exponent of `power`. An
// exponent field of 0 means 2^-127, and one of 255 gives NaN, as in an MX scale.
template <class T>
JAX_MMA_DEVICE uint32_t fp4_pair_times_power(uint32_t byte, float power) {
  if constexpr (__is_same(T, bf16)) {
    return bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(byte, power, 0));
  } else {
    return bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp4(byte, power, 0));
  }
}

// These are never defined, because target::kConvertsFp8 is false.
uint32_t e4m3_pair_to_f16(uint16_t bytes);
uint8_t float_to_e4m3(float value);
uint8_t float_to_e5m2(float value);

// Rounds to nearest even and saturates. NaN becomes 0.
JAX_MMA_DEVICE int32_t float_to_int32(float value) {
  int32_t result;
  asm("v_cvt_i32_f32 %0, %1" : "=v"(result) : "v"(rintf(value)));  // C++ leaves overflow undefined
  return result;
}

}  // namespace jax_mma::arch
