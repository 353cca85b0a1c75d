// The host's version of csrc/device/arch/*/packed.cuh.
#pragma once

#include "arch/numbers.cuh"

namespace jax_mma::arch {

JAX_MMA_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (uint32_t i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

JAX_MMA_DEVICE uint32_t look_up_bytes(uint32_t low, uint32_t high, uint32_t indices) {
  // In v_perm_b32, indices 8 to 11 spread an odd byte's sign, 12 gives zeros, and the rest ones.
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (uint32_t i = 0; i < 4; ++i) {
    const uint32_t index = indices >> 8 * i & 0xFF;
    const bool ones =
        index >= 8 && (index < 12 ? bytes >> (16 * (index - 8) + 15) & 1 : index > 12);
    result |= (index < 8 ? bytes >> 8 * index & 0xFF : 0xFF * ones) << 8 * i;
  }
  return result;
}

JAX_MMA_DEVICE uint32_t permute_bytes_or_signs(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = permute_bytes(low, high, selector);
  for (uint32_t i = 0; i < 4; ++i) {
    const uint32_t byte = 0xFFu << 8 * i, sign = 0x80u << 8 * i;
    if (selector >> 4 * i & 8) result = result & sign ? result | byte : result & ~byte;
  }
  return result;
}

JAX_MMA_DEVICE uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flip) {
  return (value & mask) ^ flip;
}

template <class T>
JAX_MMA_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (!emulator::kProcessor.sm && T::kType == emulator::Type::bf16) {
    // AMD's works in f32 and cuts the result short.
    const auto half = [&](uint32_t shift) {
      const auto widened = [&](uint32_t pair) { return bit_cast<float>(pair >> shift << 16); };
      return bit_cast<uint32_t>(fmaf(widened(a), widened(b), widened(c))) >> 16 << shift;
    };
    return half(0) | half(16);
  }
  return emulator::multiply_add(T::kType, a & 0xFFFF, b & 0xFFFF, c & 0xFFFF) |
         emulator::multiply_add(T::kType, a >> 16, b >> 16, c >> 16) << 16;
}

template <uint32_t kExponentBits, uint32_t kByte>
JAX_MMA_DEVICE float fp8_to_float(uint32_t bytes) {
  using enum emulator::Type;
  const bool fnuz = __builtin_strcmp(emulator::kProcessor.name, "gfx942") == 0;
  const auto type = kExponentBits == 4 ? (fnuz ? e4m3fnuz : e4m3) : (fnuz ? e5m2fnuz : e5m2);
  return emulator::decode(type, bytes >> 8 * kByte & 0xFF);
}

template <class T>
JAX_MMA_DEVICE uint32_t fp4_pair_times_power(uint32_t byte, float power) {
  const int exponent = bit_cast<uint32_t>(power) >> 23 & 0xFF;
  const auto widened = [&](uint32_t nibble) {
    const float value = emulator::decode(emulator::Type::e2m1, nibble & 0xF);
    return exponent == 255 ? __builtin_nanf("") : __builtin_ldexpf(value, exponent - 127);
  };
  return pack<T>(widened(byte), widened(byte >> 4));
}

JAX_MMA_DEVICE uint32_t e4m3_pair_to_f16(uint16_t bytes) {
  return pack<f16>(emulator::decode(emulator::Type::e4m3, bytes & 0xFF),
                   emulator::decode(emulator::Type::e4m3, bytes >> 8));
}

JAX_MMA_DEVICE uint8_t float_to_e4m3(float value) {
  return emulator::encode(emulator::Type::e4m3, value);
}

JAX_MMA_DEVICE uint8_t float_to_e5m2(float value) {
  return emulator::encode(emulator::Type::e5m2, value);
}

JAX_MMA_DEVICE int32_t float_to_int32(float value) {
  if (__builtin_isnan(value)) return 0;
  if (value >= 0x1p31f) return __INT32_MAX__;
  return static_cast<int32_t>(rintf(fmaxf(value, -0x1p31f)));
}

}  // namespace jax_mma::arch
