// Facts about the types of matrix instructions. instructions.h declares their conversions.
#pragma once

#include <cstddef>
#include <cstdint>

#include "instructions.h"

namespace jax_mma::emulator {

constexpr bool is_integer(Type type) {
  return type == Type::s32 || type == Type::s8 || type == Type::u8;
}

constexpr uint32_t bits_of(Type type) {
  using enum Type;
  if (type == f64) return 64;
  if (type == f32 || type == tf32 || type == s32) return 32;
  if (type == f16 || type == bf16) return 16;
  return type == e2m1 ? 4 : type == e2m3 || type == e3m2 ? 6 : 8;
}

constexpr uint32_t bytes_of(Type type) { return bits_of(type) / 8; }
constexpr bool is_fp8(Type type) { return bits_of(type) == 8 && !is_integer(type); }

// A register for f64 has 64 bits, and any other has 32.
constexpr uint32_t per_register(Type type) { return type == Type::f64 ? 1 : 32 / bits_of(type); }

// Element `index` of those that fill `registers` from the low bits up.
double read_element(Type type, const void* registers, size_t index);

// For the types of accumulators. Floats round to nearest even, and integers wrap.
void write_element(Type type, void* registers, size_t index, double value);

// Zero if the value is subnormal in `type`, which is f16, bf16 or f32.
double flushed(Type type, double value);

}  // namespace jax_mma::emulator
