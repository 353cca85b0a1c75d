// The arithmetic of one matrix instruction.
#pragma once

#include <cstdint>

#include "instructions.h"

namespace jax_mma::emulator {

// Whether a nibble names two different elements, and where `ordered`, the earlier one first.
constexpr bool is_legal_nibble(Type type, uint32_t nibble, bool ordered) {
  const uint32_t first = nibble % 4, second = nibble / 4;
  if (type == Type::tf32) return nibble == 0x4 || nibble == 0xE;
  return ordered ? first < second : first != second;
}

// Decoded operands. Dense and sparse products differ only in which rows of B the elements of A
// face.
struct Product {
  static constexpr uint32_t kMaxA = 64 * 32, kMaxB = 64 * 256, kMaxD = 64 * 256, kMaxN = 256;

  // The host thread's own. One is too large for a fiber's stack, so never switch fibers with it.
  static Product& scratch();

  // For a dense A, made of blocks of `block_rows`. Each has `depth` rows of B to itself.
  void face_densely(uint32_t block_rows);
  // For a sparse A: one group of a row keeps the two elements that `nibble` names.
  void face_sparsely(uint32_t row, uint32_t group, uint32_t nibble);

  // Adds A times B to D, and cuts the sums as `arithmetic` does. Rounding to nearest is left to
  // the conversion to `d_type`.
  void accumulate();

  Arithmetic arithmetic;
  Type a_type, d_type;
  uint32_t m, n;
  uint32_t depth;  // elements stored in a row of A
  double a[kMaxA];
  uint8_t k[kMaxA];                       // for each element of A
  alignas(64) double b[kMaxB], d[kMaxD];  // rows of n
};

}  // namespace jax_mma::emulator
