// The arithmetic of one matrix instruction.
#pragma once

#include <cstdint>

#include "instructions.h"

namespace jax_mma::emulator {

// Decoded operands. Dense and sparse products differ only in which rows of B the elements of A
// face.
struct Product {
  static constexpr uint32_t kMaxM = 64, kMaxN = 256, kMaxDepth = 32;

  // Adds A times B to the m by n matrix `d`, whose words are int32 for integer inputs, else floats.
  void accumulate(uint32_t* d) const;

  Type type;  // of A, which suffices to tell the arithmetic
  uint32_t m, n;
  uint32_t depth;  // elements stored in a row of A
  double a[kMaxM][kMaxDepth];
  uint8_t k[kMaxM][kMaxDepth];
  double b[2 * kMaxDepth * kMaxN];  // rows of n
};

}  // namespace jax_mma::emulator
