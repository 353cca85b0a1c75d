// Facts about the input types of matrix instructions. instructions.h declares their conversions.
#pragma once

#include <cstdint>

#include "instructions.h"

namespace jax_mma::emulator {

constexpr bool is_integer(Type type) { return type == Type::s8 || type == Type::u8; }
constexpr bool is_fp8(Type type) { return type == Type::e4m3 || type == Type::e5m2; }

constexpr uint32_t bytes_of(Type type) {
  return type == Type::tf32 ? 4 : is_integer(type) || is_fp8(type) ? 1 : 2;
}

constexpr uint32_t per_word(Type type) { return 4 / bytes_of(type); }

// Decodes the elements of `word`, from its low bits up, to every `stride`th place of `values`.
void decode_packed(Type type, uint32_t word, double* values, uint32_t stride);

}  // namespace jax_mma::emulator
