// How operands lie in global memory.
#pragma once

#include "common/numbers.cuh"

namespace jax_mma {

enum class Layout { kKMajor, kMnMajor, kSparse, kPacked };

// An element of an operand. `mn` is its m in A, and its n in B.
struct Coord {
  uint32_t mn, k;
};

// Where a block of a sparse or 6-bit operand keeps its values.
template <class Element>
struct Block {
  static constexpr uint32_t kBits = kBitsOf<Element>;
  static constexpr uint32_t kValues = kBits == 4 ? 32 : kBits <= 8 ? 16 : 8;
  static constexpr uint32_t kBytes = kValues * kBits / 8;

  // 4-bit values are interleaved so that one word holds a lane's pairs for four registers of a
  // 16-bit instruction: value 8i + 2t + j is nibble 4j + i of word t.
  static JAX_MMA_DEVICE constexpr uint32_t word_of_4_bit(uint32_t value) { return value % 8 / 2; }
  static JAX_MMA_DEVICE constexpr uint32_t shift_of_4_bit(uint32_t value) { return value / 8 * 4; }
};

// Metadata gives the positions of a 2:4 operand's kept values, in four bits for each quad of
// elements. Each nibble is stored XOR 4, which turns zero fill into a legal pattern.
constexpr uint32_t kMetadataFlip = 0x44444444;
constexpr uint32_t kMetadataWordK = 16;

}  // namespace jax_mma
